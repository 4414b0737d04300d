#pragma once

#include <atomic>
#include <memory>
#include <vector>

namespace sennit {

/// A vector that leaves its room to the next long one of its type. Getting the pages of a long list anew
/// would be most of the time of posting it.
template <typename Item>
class RecycledVector : public std::vector<Item> {
  using Plain = std::vector<Item>;

 public:
  RecycledVector() = default;
  RecycledVector(const RecycledVector&) = delete;
  RecycledVector& operator=(const RecycledVector&) = delete;
  ~RecycledVector() {
    if (this->capacity() < least || this->capacity() > most) return;
    this->clear();
    delete spare.exchange(new (std::nothrow) Plain(std::move(*this)));
  }

  /// For one that is empty.
  void make_room(std::size_t count) {
    const std::unique_ptr<Plain> kept(count < least ? nullptr : spare.exchange(nullptr));
    // A prepared transfer may live long, so it does not get much more than it needs.
    if (kept && kept->capacity() <= 4 * count) this->swap(*kept);
    this->reserve(count);
  }

 private:
  static constexpr std::size_t least = 4096;
  static constexpr std::size_t most = 256 * 1024;
  static inline std::atomic<Plain*> spare{nullptr};
};

}  // namespace sennit
