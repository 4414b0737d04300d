#pragma once

#include <array>
#include <cstdint>
#include <cstdlib>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <unordered_map>

#include "memory/placement.hpp"

namespace sennit::memory {

class SharedRegion;

namespace right {
constexpr std::uint8_t read = 1;
constexpr std::uint8_t write = 2;
}  // namespace right

/// Memory that peers may name by a key. It does not change while it is in a table.
struct Region {
  std::uint64_t key = 0;
  std::byte* memory = nullptr;
  std::uint64_t size = 0;
  std::uint64_t origin = 0;  ///< The address by which peers name the first byte.
  std::uint8_t rights = 0;
  Placement placement;
  SharedRegion* shared = nullptr;  ///< Set if peers on this host may map it.
  void* owner = nullptr;           ///< The front end's.
  bool sole_updater = false;       ///< Atomics need to be so only among those of its own engine.
};

/// Where `size` bytes at a peer's `address` lie in a region. Empty unless they are inside it.
inline std::optional<std::uint64_t> offset_in(const auto& region, std::uint64_t address, std::uint64_t size) {
  const std::uint64_t offset = address - region.origin;
  if (address < region.origin || offset > region.size || size > region.size - offset) return std::nullopt;
  return offset;
}

/// What a peer on this host reads, by cross-memory attach, to find a region with no help from its owner.
struct Listing {
  static constexpr std::size_t ways = 8;
  using Bucket = std::array<Listing, ways>;
  static constexpr std::size_t buckets = 4096;
  static std::size_t bucket_of(std::uint64_t key) { return key * spread >> 52; }

  /// What `check` holds, unless the listing is empty or was read while it changed.
  [[nodiscard]] std::uint64_t sum() const {
    std::uint64_t sum = 1;
    for (const std::uint64_t word : {key, address, size, origin, rights})
      sum = (sum ^ sum >> 29 ^ word) * spread;
    return sum | 1;
  }
  bool operator==(const Listing&) const = default;

  std::uint64_t key;
  std::uint64_t address;
  std::uint64_t size;
  std::uint64_t origin;
  std::uint64_t rights;
  std::uint64_t check;

 private:
  static constexpr std::uint64_t spread = 0x9e3779b97f4a7c15;
};

/// The open regions of some endpoints. Any thread may use it.
///
/// Engines and links keep what they find, so a region must live until each has been told to forget it.
class RegionTable {
 public:
  /// False if the key is taken. A region with no rights has no key.
  bool add(const Region& region);
  /// False if nobody can have found it.
  bool remove(const Region& region);
  /// From here on its owner is to hear of every access, so it is not lent.
  void watch(const Region& region);

  [[nodiscard]] const Region* find(std::uint64_t key) const;
  /// The same, if peers may reach it with no help from this process.
  [[nodiscard]] const Region* find_lendable(std::uint64_t key) const;
  /// A region that holds these bytes, or null.
  [[nodiscard]] const Region* around(const void* start, std::size_t size) const;
  /// Listing::buckets buckets that list the lendable regions of host memory, as far as they have room.
  [[nodiscard]] const Listing::Bucket* listings() const;

 private:
  struct Entry {
    const Region* region;
    bool watched = false;
  };
  struct Free {
    void operator()(void* memory) const { std::free(memory); }
  };

  void list(const Region& region) const;
  void unlist(const Region& region);

  mutable std::mutex mutex_;
  std::unordered_map<std::uint64_t, Entry> by_key_;
  /// The value says whether around() has given the region.
  mutable std::map<std::pair<std::uintptr_t, const Region*>, bool> by_address_;
  mutable std::unique_ptr<Listing::Bucket[], Free> listings_;
};

}  // namespace sennit::memory
