#pragma once

namespace sennit {

/// Derive from this to be a member of a List. The tag tells several hooks of one type apart.
template <typename Tag = void>
class ListHook {
 public:
  ListHook() = default;
  ListHook(const ListHook&) = delete;
  ListHook& operator=(const ListHook&) = delete;

  [[nodiscard]] bool linked() const { return next_ != this; }

  /// Leaves whichever list holds it; harmless if none does.
  void unlink() {
    previous_->next_ = next_;
    next_->previous_ = previous_;
    next_ = previous_ = this;
  }

 private:
  template <typename, typename>
  friend class List;
  ListHook* next_ = this;
  ListHook* previous_ = this;
};

/// An intrusive doubly linked list. It owns nothing and never allocates.
template <typename Item, typename Tag = void>
class List {
  using Hook = ListHook<Tag>;

 public:
  [[nodiscard]] bool empty() const { return !head_.linked(); }
  [[nodiscard]] Item* front() const { return item(head_.next_); }
  /// For a list that is not empty.
  [[nodiscard]] Item& first() const { return static_cast<Item&>(*head_.next_); }
  [[nodiscard]] Item* back() const { return item(head_.previous_); }
  [[nodiscard]] Item* after(const Hook& hook) const { return item(hook.next_); }
  [[nodiscard]] Item* before(const Hook& hook) const { return item(hook.previous_); }

  void push_back(Hook& hook) { insert(nullptr, hook); }

  /// Before `next`, or at the back if that is null.
  void insert(Hook* next, Hook& hook) {
    if (next == nullptr) next = &head_;
    hook.next_ = next;
    hook.previous_ = next->previous_;
    next->previous_->next_ = &hook;
    next->previous_ = &hook;
  }

  Item* pop_front() {
    Item* first = front();
    if (first != nullptr) remove(*first);
    return first;
  }

  static void remove(Hook& hook) { hook.unlink(); }
  static bool holds(const Hook& hook) { return hook.linked(); }

  /// Visits each item in order. The visitor may remove the item that it is given, but no other.
  template <typename Visitor>
  void for_each(Visitor&& visit) const {
    for (Item* current = front(); current != nullptr;) {
      Item* next = after(*current);
      visit(*current);
      current = next;
    }
  }

 private:
  Item* item(Hook* hook) const { return hook == &head_ ? nullptr : static_cast<Item*>(hook); }
  Hook head_;
};

}  // namespace sennit
