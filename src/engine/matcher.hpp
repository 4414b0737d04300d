// The two queues of one match space. Both try their oldest entry first, which is all that an orderly program
// needs, and index their entries only when that fails.
#pragma once

#include <map>

#include "engine/operation.hpp"

namespace sennit::engine {

class PostedQueue {
 public:
  void push_back(Operation& receive) {
    if (credit_ > 0) [[unlikely]]
      index_early(receive);
    order_.push_back(receive);
  }

  /// While this is false, append() does all that push_back() would.
  [[nodiscard]] bool indexes_early() const { return credit_ > 0; }
  void append(Operation& receive) { order_.push_back(receive); }

  /// The oldest receive that matches, or null.
  Operation* find(const Peer* from, std::uint64_t tag) {
    Operation* oldest = order_.front();
    return oldest == nullptr || oldest->pattern.matches(from, tag) ? oldest : search(from, tag);
  }

  void remove(Operation& receive) {
    if (receive.indexed.next != nullptr) [[unlikely]]
      unindex(receive);
    receive.unlink();
  }

  [[nodiscard]] const List<Operation>& all() const { return order_; }
  /// Call before changing the patterns of posted receives.
  void drop_index();

 private:
  struct Use {
    Shape shape;
    std::size_t count;
  };

  struct Access {
    static IndexHook<Operation>& hook(Operation& receive) { return receive.indexed; }
    static const Pattern& pattern(const Operation& receive) { return receive.pattern; }
  };

  Operation* search(const Peer* from, std::uint64_t tag);
  void index(Operation& receive);
  void index_early(Operation& receive);
  void unindex(Operation& receive);

  List<Operation> order_;  ///< The indexed receives are a prefix of this.
  /// Each use of the index pays for indexing later receives as they are posted, while they are in the cache.
  std::size_t credit_ = 0;
  Index<Operation, Access> index_;
  std::vector<Use> shapes_;
  std::uint64_t indexed_ = 0;
};

class UnexpectedQueue {
 public:
  void insert(UnexpectedMessage& message) {
    const UnexpectedMessage* last = order_.back();
    message.displaced = last != nullptr && last->sequence > message.sequence;
    order_.insert(message.displaced ? order_.front() : nullptr, message);
  }

  /// The oldest message that matches, or null.
  UnexpectedMessage* find(const Pattern& pattern) {
    UnexpectedMessage* oldest = order_.front();
    return oldest == nullptr || (!oldest->displaced && pattern.matches(oldest->peer, oldest->envelope.tag))
               ? oldest
               : search(pattern);
  }

  void remove(UnexpectedMessage& message);
  [[nodiscard]] const List<UnexpectedMessage>& all() const { return order_; }

 private:
  struct Access {
    Shape shape;
    std::size_t view = 0;

    IndexHook<UnexpectedMessage>& hook(UnexpectedMessage& message) const { return message.indexed[view]; }
    [[nodiscard]] Pattern pattern(const UnexpectedMessage& message) const {
      return shape.pattern(message.peer, message.envelope.tag);
    }
  };

  /// A pattern's source and tag, and a sequence number.
  using Key = std::tuple<const Peer*, std::uint64_t, std::uint64_t>;

  /// The indexes for one shape. Each holds those of its messages that were inserted first.
  struct View {
    std::uint64_t last_use = 0;
    Index<UnexpectedMessage, Access> index;
    std::map<Key, UnexpectedMessage*> displaced;

    [[nodiscard]] Key key(const UnexpectedMessage& message) const {
      const Pattern pattern = index.access.pattern(message);
      return {pattern.source, pattern.tag, message.sequence};
    }
  };

  UnexpectedMessage* search(const Pattern& pattern);
  UnexpectedMessage* search_displaced(View& view, const Pattern& pattern);
  std::size_t view_for(const Shape& shape);
  void drop_index(std::size_t view);

  /// Those that were given back behind later ones come first, the last inserted in front. The rest are in
  /// order.
  List<UnexpectedMessage> order_;
  std::array<View, UnexpectedMessage::shapes> views_;
  std::uint64_t searches_ = 0;
};

}  // namespace sennit::engine
