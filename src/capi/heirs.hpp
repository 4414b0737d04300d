#pragma once

#include <map>

#include "base/pool.hpp"
#include "capi/task.hpp"

namespace sennit::capi {

/// A receive's entry in Heirs. It is the endpoint's memory, so no request points to another.
struct Heir : ListHook<> {
  /// The space, the ignored bits, the source and the tag; then the order of posting.
  using Group = std::tuple<engine::Space, std::uint64_t, const engine::Peer*, std::uint64_t>;
  using Key = std::pair<Group, std::uint64_t>;

  Task* task = nullptr;
  std::map<Key, Task*>::iterator place;  ///< If the task is indexed.
  Heir* next_free = nullptr;
  std::uint32_t slot = 0;
};

/// The receives that may inherit a message which an earlier one gives back: all that have not been handed
/// over. They are only listed until that first happens, and then indexed by their patterns.
///
/// In a group of equal patterns only the first that may be concerned is called, and it passes the call on.
class Heirs {
 public:
  explicit Heirs(runtime::Worker& worker) : worker_(worker) {}

  /// Whether add() allocates nothing.
  [[nodiscard]] bool has_room() const { return pool_.has_room(); }
  void make_room() { pool_.make_room(); }
  void add(Task& task) {
    task.heir = &pool_.take_free();
    task.heir->task = &task;
    listed_.push_back(*task.heir);
  }
  /// It passes its call on, if it has one.
  void remove(Task& task) noexcept;

  /// Calls those that match such a message, and were posted after `order`.
  void call(engine::Space space, const engine::Peer& source, std::uint64_t tag, std::uint64_t order);
  /// Calls one that has just been posted.
  void call(Task& task);
  /// The earliest posted of those that are called, or null.
  [[nodiscard]] Task* first() const { return called_.empty() ? nullptr : called_.begin()->second; }
  /// Ends its call, which goes on to the next of its group if a message for that group is aside.
  void answer(Task& task);
  void forget_calls() { called_.clear(); }

  /// Whether it could still exchange its result for a message.
  static bool can_inherit(Task& task);
  /// Of a receive that has been started.
  [[nodiscard]] engine::Pattern pattern_of(Task& task) const;

 private:
  void index_listed();
  void pass_on(Task& task) noexcept;

  runtime::Worker& worker_;
  Pool<Heir> pool_;
  List<Heir> listed_;  ///< Some have been handed over, or are no receives any more.
  std::map<Heir::Key, Task*> index_;
  std::map<std::uint64_t, Task*> called_;  ///< By the order of posting. All are indexed.
};

}  // namespace sennit::capi
