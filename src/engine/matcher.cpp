#include "engine/matcher.hpp"

#include <algorithm>

namespace sennit::engine {
namespace {

/// A few comparisons cost less than keeping an index.
constexpr unsigned short_search = 6;

/// True if a short search settles the matter, with `found` null if nothing matches.
template <typename Item, typename Matches>
bool search_front(const List<Item>& list, Item*& found, Matches matches) {
  found = list.front();
  for (unsigned tried = 0; found != nullptr && !matches(*found); found = list.after(*found)) {
    if (++tried == short_search) return false;
  }
  return true;
}

/// Visits the items after the last indexed one, oldest first.
template <typename Item, typename Indexed, typename Visitor>
void visit_unindexed(const List<Item>& list, Indexed indexed, Visitor visit) {
  Item* first = nullptr;
  for (Item* item = list.back(); item != nullptr && !indexed(*item); item = list.before(*item)) first = item;
  for (; first != nullptr; first = list.after(*first)) visit(*first);
}

}  // namespace

[[gnu::noinline]] Operation* PostedQueue::search(const Peer* from, std::uint64_t tag) {
  Operation* best = nullptr;
  const auto matches = [&](const Operation& receive) { return receive.pattern.matches(from, tag); };
  if (shapes_.empty() && search_front(order_, best, matches)) return best;

  visit_unindexed(
      order_, [](const Operation& receive) { return receive.indexed.next != nullptr; },
      [&](Operation& receive) { index(receive); });
  credit_ = std::min(credit_ + 2, limit::operations);
  best = nullptr;
  for (const Use& use : shapes_) {
    Operation* found = index_.front(use.shape.pattern(from, tag));
    if (found != nullptr && (best == nullptr || found->order < best->order)) best = found;
  }
  return best;
}

void PostedQueue::index(Operation& receive) {
  const Shape shape = Shape::of(receive.pattern);
  auto use = std::ranges::find(shapes_, shape, &Use::shape);
  if (use == shapes_.end()) use = shapes_.insert(use, {shape, 0});
  index_.push_back(receive);
  ++use->count;
  receive.order = ++indexed_;
}

[[gnu::noinline]] void PostedQueue::index_early(Operation& receive) {
  --credit_;
  try {
    if (order_.empty() || order_.back()->indexed.next != nullptr) index(receive);
  } catch (const std::bad_alloc&) {
    credit_ = 0;  // An unindexed receive is still found.
  }
}

[[gnu::noinline]] void PostedQueue::unindex(Operation& receive) {
  index_.remove(receive);
  const auto use = std::ranges::find(shapes_, Shape::of(receive.pattern), &Use::shape);
  if (--use->count == 0) shapes_.erase(use);
}

void PostedQueue::drop_index() {
  order_.for_each([&](Operation& receive) {
    if (receive.indexed.next != nullptr) unindex(receive);
  });
}

[[gnu::noinline]] UnexpectedMessage* UnexpectedQueue::search(const Pattern& pattern) {
  UnexpectedMessage* found = nullptr;
  const auto matches = [&](const UnexpectedMessage& message) {
    return pattern.matches(message.peer, message.envelope.tag);
  };
  if (!order_.first().displaced && search_front(order_, found, matches)) return found;

  const std::size_t number = view_for(Shape::of(pattern));
  View& view = views_[number];
  visit_unindexed(
      order_,
      [&](const UnexpectedMessage& message) {
        return message.displaced || message.indexed[number].next != nullptr;
      },
      [&](UnexpectedMessage& message) { view.index.push_back(message); });
  found = view.index.front(pattern);
  UnexpectedMessage* displaced = search_displaced(view, pattern);
  return displaced != nullptr && (found == nullptr || displaced->sequence < found->sequence) ? displaced
                                                                                             : found;
}

UnexpectedMessage* UnexpectedQueue::search_displaced(View& view, const Pattern& pattern) {
  UnexpectedMessage* missing = nullptr;
  for (UnexpectedMessage* next = order_.front();
       next != nullptr && next->displaced && !view.displaced.contains(view.key(*next));
       next = order_.after(*next))
    missing = next;
  for (; missing != nullptr; missing = order_.before(*missing))
    view.displaced.emplace(view.key(*missing), missing);
  const auto oldest = view.displaced.lower_bound({pattern.source, pattern.tag, 0});
  return oldest != view.displaced.end() && view.index.access.pattern(*oldest->second) == pattern
             ? oldest->second
             : nullptr;
}

std::size_t UnexpectedQueue::view_for(const Shape& shape) {
  auto* view = std::ranges::find_if(
      views_, [&](const View& used) { return used.last_use > 0 && used.index.access.shape == shape; });
  const bool missing = view == views_.end();
  if (missing) view = std::ranges::min_element(views_, {}, &View::last_use);
  const auto number = static_cast<std::size_t>(view - views_.begin());
  if (missing) {
    drop_index(number);
    view->index.access = {shape, number};
  }
  view->last_use = ++searches_;
  return number;
}

void UnexpectedQueue::drop_index(std::size_t view) {
  views_[view].displaced.clear();
  for (UnexpectedMessage* message = order_.front(); message != nullptr; message = order_.after(*message)) {
    if (message->displaced) continue;
    if (message->indexed[view].next == nullptr) return;
    views_[view].index.remove(*message);
  }
}

void UnexpectedQueue::remove(UnexpectedMessage& message) {
  for (std::size_t view = 0; view < views_.size(); ++view) {
    if (message.indexed[view].next != nullptr) views_[view].index.remove(message);
  }
  if (message.displaced) [[unlikely]] {
    for (View& view : views_) view.displaced.erase(view.key(message));
  }
  order_.remove(message);
}

}  // namespace sennit::engine
