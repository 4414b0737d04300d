// The two queues of one match space. Both try their oldest entry first, which is all that an orderly program
// needs, and index their entries only when that fails.
#pragma once

#include "engine/operation.hpp"

namespace sennit::engine {

class PostedQueue {
 public:
  void push_back(Operation& receive) { order_.push_back(receive); }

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

  Operation* search(const Peer* from, std::uint64_t tag);
  void unindex(Operation& receive);

  List<Operation> order_;  ///< The indexed receives are a prefix of this.
  Index index_;
  std::vector<Use> shapes_;
  std::uint64_t indexed_ = 0;
};

class UnexpectedQueue {
 public:
  void push_back(Arrival& arrival) { order_.push_back(arrival); }

  /// The oldest message that matches, or null.
  Arrival* find(const Pattern& pattern) {
    Arrival* oldest = order_.front();
    return oldest == nullptr || pattern.matches(oldest->peer, oldest->envelope.tag) ? oldest
                                                                                    : search(pattern);
  }

  void remove(Arrival& arrival);
  [[nodiscard]] const List<Arrival>& all() const { return order_; }

 private:
  /// The index for one shape. It holds a prefix of the queue.
  struct View {
    Shape shape;
    std::uint64_t last_use = 0;
    Index index;
  };

  Arrival* search(const Pattern& pattern);
  std::size_t view_for(const Shape& shape);
  void unindex(Arrival& arrival, std::size_t view);

  List<Arrival> order_;
  std::array<View, Arrival::shapes> views_;
  std::uint64_t searches_ = 0;
};

}  // namespace sennit::engine
