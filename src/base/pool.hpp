#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "base/arena.hpp"

namespace sennit {

/// Objects with stable addresses that are built once and reused, so taking one costs a few loads.
/// An item has a `slot` number, by which it can be found again, and a `next_free` pointer.
template <typename Item>
class Pool {
 public:
  Pool() = default;
  Pool(const Pool&) = delete;
  Pool& operator=(const Pool&) = delete;
  ~Pool() {
    for (Item* chunk : chunks_) std::destroy_n(chunk, chunk_size);
  }

  Item& take() {
    make_room();
    return take_free();
  }

  [[nodiscard]] bool has_room() const { return free_ != nullptr; }
  void make_room() {
    if (free_ == nullptr) [[unlikely]]
      grow();
  }
  /// For a pool that has room.
  Item& take_free() {
    Item& item = *free_;
    free_ = item.next_free;
    return item;
  }

  void give(Item& item) {
    item.next_free = free_;
    free_ = &item;
  }

  /// The item with that number, taken or not; null if there is none.
  [[nodiscard]] Item* at(std::uint32_t slot) const {
    return slot < capacity() ? &chunks_[slot / chunk_size][slot % chunk_size] : nullptr;
  }

  [[nodiscard]] std::size_t capacity() const { return chunks_.size() * chunk_size; }

 private:
  static constexpr std::uint32_t chunk_size = 32;

  [[gnu::noinline]] void grow() {
    const auto first = static_cast<std::uint32_t>(capacity());
    auto* chunk = static_cast<Item*>(arena_.take(chunk_size * sizeof(Item)));
    chunks_.push_back(chunk);
    std::uninitialized_value_construct_n(chunk, chunk_size);
    for (std::uint32_t i = chunk_size; i-- > 0;) {
      chunk[i].slot = first + i;
      give(chunk[i]);
    }
  }

  Item* free_ = nullptr;
  std::vector<Item*> chunks_;
  Arena arena_;
};

}  // namespace sennit
