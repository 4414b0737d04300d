#pragma once

#include <cstdint>
#include <mutex>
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
};

/// The regions that the peers of some endpoints may reach. Any thread may use it.
class RegionTable {
 public:
  /// False if the key is taken.
  bool add(const Region& region) {
    const std::lock_guard lock(mutex_);
    return regions_.emplace(region.key, &region).second;
  }

  /// Engines cache what they find, so the region must live until each has been told to forget it.
  void remove(const Region& region) {
    const std::lock_guard lock(mutex_);
    regions_.erase(region.key);
  }

  [[nodiscard]] const Region* find(std::uint64_t key) const {
    const std::lock_guard lock(mutex_);
    const auto found = regions_.find(key);
    return found == regions_.end() ? nullptr : found->second;
  }

 private:
  mutable std::mutex mutex_;
  std::unordered_map<std::uint64_t, const Region*> regions_;
};

}  // namespace sennit::memory
