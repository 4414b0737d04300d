#pragma once

#include <algorithm>
#include <bit>

#include "engine/operation.hpp"

namespace sennit::engine {

/// Keeps a few large buffers for reuse. The allocator would give their pages back to the kernel, and getting
/// new ones takes several times as long as filling them.
class Spares {
 public:
  static constexpr std::size_t most_bytes = 8 * MiB;

  OwnedBytes take(std::size_t size) {
    if (size == small_.room && small_.bytes) return std::move(small_.bytes);
    if (size < least_size) return std::make_unique_for_overwrite<std::byte[]>(size);
    const std::size_t room = room_for(size);
    // The newest is the likeliest to be in the cache.
    for (std::size_t index = count_; index-- > 0;) {
      if (kept_[index].room == room) return remove(index);
    }
    return std::make_unique_for_overwrite<std::byte[]>(room);
  }

  /// `size` is what take() was asked for.
  void give(OwnedBytes bytes, std::size_t size) noexcept {
    if (size < least_size) small_ = {std::move(bytes), size};
    if (size < least_size || size > most_bytes) return;
    const std::size_t room = room_for(size);
    while (count_ == kept_.size() || total_ + room > most_bytes) remove(0);
    kept_[count_++] = {std::move(bytes), room};
    total_ += room;
  }

 private:
  static constexpr std::size_t least_size = 16 * KiB;

  struct Spare {
    OwnedBytes bytes;
    std::size_t room = 0;
  };

  /// Sizes within an eighth of each other share buffers.
  static std::size_t room_for(std::size_t size) { return round_up(size, std::bit_floor(size) / 8); }

  OwnedBytes remove(std::size_t index) noexcept {
    OwnedBytes bytes = std::move(kept_[index].bytes);
    total_ -= kept_[index].room;
    std::move(kept_.begin() + index + 1, kept_.begin() + count_--, kept_.begin() + index);
    return bytes;
  }

  std::array<Spare, 64> kept_;  ///< The oldest first.
  Spare small_;                 ///< The last, for a program that probes for one message after another.
  std::size_t count_ = 0;
  std::size_t total_ = 0;
};

}  // namespace sennit::engine
