#pragma once

#include <cstdint>
#include <memory>
#include <vector>

namespace sennit {

/// Objects with stable addresses that are built once and reused, so taking one costs a few loads.
/// An item has a `slot` number, by which it can be found again, and a `next_free` pointer.
template <typename Item>
class Pool {
 public:
  Item& take() {
    if (free_ == nullptr) [[unlikely]]
      grow();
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
    Item* chunk = chunks_.emplace_back(std::make_unique<Item[]>(chunk_size)).get();
    for (std::uint32_t i = chunk_size; i-- > 0;) {
      chunk[i].slot = first + i;
      give(chunk[i]);
    }
  }

  Item* free_ = nullptr;
  std::vector<std::unique_ptr<Item[]>> chunks_;
};

}  // namespace sennit
