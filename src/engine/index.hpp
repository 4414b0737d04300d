#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <utility>

#include "base/arena.hpp"

namespace sennit::engine {

class Peer;

/// What a receive asks for. Equal patterns match exactly the same messages.
struct Pattern {
  const Peer* source = nullptr;  ///< Null for any.
  std::uint64_t tag = 0;         ///< With the ignored bits cleared.
  std::uint64_t ignore = 0;

  [[nodiscard]] bool matches(const Peer* from, std::uint64_t message_tag) const {
    return (message_tag & ~ignore) == tag && (source == from || source == nullptr);
  }
  bool operator==(const Pattern&) const = default;
};

/// The patterns that ignore the same bits and agree on whether they name a source. Of each shape, exactly
/// one pattern matches a message, so a lookup for each shape in use replaces a search. Open MPI and MPICH
/// both set ignore bits, so a hash of exact tags would never serve.
struct Shape {
  std::uint64_t ignore = 0;
  bool directed = false;

  static Shape of(const Pattern& pattern) { return {pattern.ignore, pattern.source != nullptr}; }
  [[nodiscard]] Pattern pattern(const Peer* from, std::uint64_t tag) const {
    return {directed ? from : nullptr, tag & ~ignore, ignore};
  }
  bool operator==(const Shape&) const = default;
};

/// An item's place in an Index. The items under one pattern form a circle, and the oldest is in a chain.
template <typename Item>
struct IndexHook {
  Item* next = nullptr;  ///< Null while it is in no index.
  Item* previous = nullptr;
  Item* chain = nullptr;
};

/// A hash table from a pattern to a queue of items. It owns no item, and keeps its links in them:
/// `Access` gives an item's hook() and pattern().
template <typename Item, typename Access>
class Index {
 public:
  Access access{};

  /// The oldest item under the pattern, or null.
  [[nodiscard]] Item* front(const Pattern& pattern) {
    return patterns_ == 0 ? nullptr : *(found_ = place(pattern));
  }

  void push_back(Item& item) {
    if (patterns_ >= buckets_.size()) [[unlikely]]
      grow();
    Item** link = place(access.pattern(item));
    if (*link == nullptr) {
      hook(&item) = {&item, &item, nullptr};
      *link = &item;
      ++patterns_;
      return;
    }
    hook(&item) = {*link, hook(*link).previous, nullptr};
    hook(hook(&item).previous).next = hook(*link).previous = &item;
  }

  void remove(Item& item) {
    Item** link = std::exchange(found_, nullptr);
    if (link == nullptr || *link != &item) link = place(access.pattern(item));
    const IndexHook<Item> old = std::exchange(hook(&item), {});
    if (old.next == &item) {
      *link = old.chain;
      --patterns_;
      return;
    }
    hook(old.previous).next = old.next;
    hook(old.next).previous = old.previous;
    if (*link != &item) return;
    hook(old.next).chain = old.chain;
    *link = old.next;
  }

 private:
  IndexHook<Item>& hook(Item* item) const { return access.hook(*item); }

  /// The link that leads to the pattern's oldest item, or the null one at the end of its chain.
  Item** place(const Pattern& pattern) {
    // Programs count their tags up or down, so neighbouring tags get neighbouring buckets, which the
    // processor fetches ahead. The prime spreads tags with any other step.
    constexpr std::uint64_t golden = 0x9e3779b97f4a7c15;
    const std::uint64_t shape = (reinterpret_cast<std::uintptr_t>(pattern.source) ^ pattern.ignore) * golden;
    const auto key = static_cast<std::uint32_t>(pattern.tag + ((shape + (pattern.tag >> 32) * golden) >> 32));
    // The remainder of a division, which itself would take as long as all the rest.
    Item** link = &buckets_[static_cast<std::size_t>(__uint128_t{key * reciprocal_} * buckets_.size() >> 64)];
    // In a deep queue both of the item's lines miss the cache, and they may as well do so together.
    if (*link != nullptr) __builtin_prefetch(&hook(*link));
    while (*link != nullptr && access.pattern(**link) != pattern) link = &hook(*link).chain;
    return link;
  }

  [[gnu::noinline]] void grow() {
    const auto is_prime = [](std::size_t odd) {
      std::size_t divisor = 3;
      while (divisor * divisor <= odd && odd % divisor != 0) divisor += 2;
      return divisor * divisor > odd;
    };
    std::size_t size = (2 * buckets_.size() + 96) | 1;
    while (!is_prime(size)) size += 2;
    Arena room;
    const std::span larger(static_cast<Item**>(room.take(size * sizeof(void*))), size);
    std::ranges::fill(larger, nullptr);
    std::swap(room, room_);
    reciprocal_ = UINT64_MAX / size + 1;
    found_ = nullptr;
    for (Item* oldest : std::exchange(buckets_, larger)) {
      while (oldest != nullptr) {
        *place(access.pattern(*oldest)) = oldest;
        oldest = std::exchange(hook(oldest).chain, nullptr);
      }
    }
  }

  std::span<Item*> buckets_;
  std::uint64_t reciprocal_ = 0;  ///< Of their number, as a fraction of 2^64.
  Item** found_ = nullptr;        ///< What front() last followed, until an item leaves.
  std::size_t patterns_ = 0;
  Arena room_;
};

}  // namespace sennit::engine
