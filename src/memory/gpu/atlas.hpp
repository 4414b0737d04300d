// The device memory that an endpoint has used, so that a long list asks the driver once for each allocation.
//
// What an operation is using cannot be freed. Anything else may have been, and is checked when next used.
#pragma once

#include <algorithm>
#include <map>
#include <memory>
#include <unordered_map>
#include <vector>

#include "base/list.hpp"
#include "memory/region.hpp"

namespace sennit::memory {

class Share;

/// Memory that the driver shares as a whole: a plain allocation, or one handle of virtual memory.
struct Extent {
  std::byte* base = nullptr;
  std::size_t size = 0;
  std::uint64_t buffer = 0;  ///< This and the next differ for later memory at the same address.
  std::uint64_t block = 0;
};

/// The extents under a range of device memory. Throws if the range leaves its allocation or has a hole.
std::vector<Extent> extents_under(Placement placement, std::byte* address, std::size_t size);

/// One extent, or all those under a region of virtual memory.
struct Allocation : ListHook<> {
  Allocation(const Placement& where, std::vector<Extent> parts);
  ~Allocation() { unlink(); }

  [[nodiscard]] bool holds(const std::byte* address) const {
    return reinterpret_cast<std::uintptr_t>(address) - reinterpret_cast<std::uintptr_t>(base) < size;
  }
  /// The bytes from an address inside it to its end.
  [[nodiscard]] std::size_t after(const std::byte* address) const {
    return static_cast<std::size_t>(base + size - address);
  }

  std::byte* base;
  std::size_t size;
  Placement placement;
  std::vector<Extent> extents;
  std::ptrdiff_t shift = 0;      ///< Of pinned host memory: what a device adds to its addresses.
  std::vector<void*> partners;   ///< The other contexts that it has been made ready for copies with.
  std::shared_ptr<Share> share;  ///< Set once a peer has been told of it. Its end has the peers unmap.

  unsigned uses = 0;     ///< By operations.
  unsigned regions = 0;  ///< Those that are open and have been used.
  bool lasting = false;  ///< One of them promises that the memory outlives it.
  bool freed = false;
  std::uint64_t looked_at = 0;  ///< The tick of its last use or check.
};

class Atlas {
 public:
  using Held = std::shared_ptr<Allocation>;

  /// Beside the memory of regions, it remembers `limit` allocations.
  explicit Atlas(std::size_t limit) : limit_(limit) {}

  /// For a region that its memory is sure to outlive, so that a bare pointer into it finds all of it.
  void open(const Region& region) { lasting_[region.memory] = &region; }
  /// For any region. Its memory is forgotten, unless another region has it too.
  void close(const Region& region) noexcept;

  /// Null for host memory. The origin may be `mistaken`. `hint` may describe the memory, or once have.
  Held find(const std::byte* address, const Placement* hint = nullptr);
  /// Null if the region is not device memory any more.
  Held find(const Region& region);

  /// About every 100 ms. Forgets shared memory that has been freed, and returns whether any may yet be.
  bool tick() noexcept;

 private:
  Held find_bare(const std::byte* address, const Placement* hint);
  /// Whether it is still allocated. If not, it is forgotten.
  bool confirm(Allocation& allocation) noexcept;
  void touch(Allocation& allocation) noexcept;
  void forget(const std::byte* from, const std::byte* to, bool with_regions) noexcept;
  void trim() noexcept;

  std::size_t limit_;
  std::uint64_t ticks_ = 0;
  List<Allocation> by_age_;
  std::map<const std::byte*, Held> bare_;  ///< Single extents, which never overlap.
  std::unordered_map<const Region*, Held> regions_;
  std::map<const std::byte*, const Region*> lasting_;
};

/// The allocations that one operation uses.
class Places {
 public:
  /// With `pinned`, pinned host memory counts as an allocation too.
  explicit Places(Atlas& atlas, bool pinned = false) : atlas_(atlas), pinned_(pinned) {}
  Places(const Places&) = delete;
  Places& operator=(const Places&) = delete;
  ~Places();

  void include_pinned() { pinned_ = true; }
  Allocation* hold(Atlas::Held allocation);

  /// Null for host memory. Throws for memory that cannot be used.
  Allocation* find(const std::byte* address, const Placement* hint = nullptr) {
    return last_ != nullptr && last_->holds(address) ? last_ : look_up(address, hint);
  }

 private:
  Allocation* look_up(const std::byte* address, const Placement* hint);

  Atlas& atlas_;
  bool pinned_;
  Allocation* last_ = nullptr;
  std::vector<Atlas::Held> held_;  ///< By address.
};

/// Null unless a GPU's driver has pinned that host memory.
Atlas::Held find_pinned(const std::byte* address);

/// A run of bytes that lies in one allocation, or in host memory.
struct Piece {
  std::byte* address = nullptr;
  std::size_t size = 0;
  Allocation* allocation = nullptr;
};

/// A position in a buffer whose segments may each be in any memory. A GPU copies a block of a cache in some
/// twenty nanoseconds, so the usual step calls nothing.
class Pieces {
 public:
  Pieces(const Buffer& buffer, Places& places)
      : buffer_(buffer), places_(places), next_(buffer.segments.data()), left_(buffer.size) {}

  [[nodiscard]] std::size_t left() const { return left_; }
  [[nodiscard]] std::size_t position() const { return buffer_.size - left_; }

  /// Up to `limit` of the next bytes, without moving. Throws if a segment runs past the end of its
  /// allocation.
  Piece peek(std::size_t limit) {
    enter_segment();
    Allocation* allocation = places_.find(address_, buffer_.placement);
    const Piece piece{address_, std::min(in_segment_, limit), allocation};
    return allocation == nullptr || in_segment_ <= allocation->after(address_) ? piece : cut(piece);
  }
  /// At most what peek() has given.
  void skip(std::size_t size) {
    address_ += size;
    in_segment_ -= size;
    left_ -= size;
  }
  void seek(std::size_t position);

 private:
  void enter_segment() {
    for (; in_segment_ == 0; ++next_) {
      address_ = static_cast<std::byte*>(next_->iov_base);
      in_segment_ = std::min(next_->iov_len, left_);
    }
  }
  [[nodiscard]] Piece cut(Piece piece) const;

  Buffer buffer_;
  Places& places_;
  const iovec* next_;
  std::byte* address_ = nullptr;
  std::size_t in_segment_ = 0;
  std::size_t left_;
};

}  // namespace sennit::memory
