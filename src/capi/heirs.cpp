#include "capi/heirs.hpp"

namespace sennit::capi {

bool Heirs::can_inherit(Task& task) {
  const Task::State state = task.state.load(std::memory_order_relaxed);
  return task.matches() &&
         (state == Task::State::open ||
          (state == Task::State::done && (task.sequence != 0 || request_of(task).status != SENNIT_CANCELED)));
}

engine::Pattern Heirs::pattern_of(Task& task) const {
  const engine::Peer* source = nullptr;
  if (task.directed) {
    const bool open = task.state.load(std::memory_order_relaxed) == Task::State::open;
    source =
        &(open ? worker_.engine().operations().find(task.id)->peer : inner(request_of(task).peer))->actual();
  }
  return {source, task.tag & ~task.ignore, task.ignore};
}

void Heirs::remove(Task& task) noexcept {
  if (task.heir == nullptr) return;
  if (std::exchange(task.indexed, false)) {
    pass_on(task);
    index_.erase(task.heir->place);
  }
  task.heir->unlink();
  pool_.give(*std::exchange(task.heir, nullptr));
}

void Heirs::index_listed() {
  while (Heir* heir = listed_.front()) {
    Task& task = *heir->task;
    assert(task.heir == heir && !task.indexed);
    if (!can_inherit(task)) {
      remove(task);
      continue;
    }
    const auto [source, tag, ignore] = pattern_of(task);
    // A peer that is not connected yet may turn out to be another.
    const bool known = source != nullptr && source->state() >= engine::Peer::State::connected;
    const Heir::Group group{task.space(), ignore, known ? source : nullptr, tag};
    heir->place = index_.emplace(Heir::Key{group, task.order}, &task).first;
    heir->unlink();
    task.indexed = true;
    task.plain = false;
  }
}

void Heirs::call(engine::Space space, const engine::Peer& source, std::uint64_t tag, std::uint64_t order) {
  index_listed();
  // Of the patterns that ignore the same bits, two match a message.
  for (auto shape = index_.lower_bound({{space, 0, nullptr, 0}, 0});
       shape != index_.end() && std::get<0>(shape->first.first) == space;) {
    const std::uint64_t ignore = std::get<1>(shape->first.first);
    for (const engine::Peer* from : std::array<const engine::Peer*, 2>{nullptr, &source}) {
      const Heir::Group group{space, ignore, from, tag & ~ignore};
      const auto next = index_.upper_bound({group, order});
      if (next != index_.end() && next->first.first == group)
        called_.emplace(next->first.second, next->second);
    }
    if (ignore == UINT64_MAX) return;
    shape = index_.lower_bound({{space, ignore + 1, nullptr, 0}, 0});
  }
}

void Heirs::call(Task& task) {
  index_listed();
  if (task.indexed) called_.emplace(task.order, &task);
}

void Heirs::answer(Task& task) {
  assert(task.indexed && first() == &task);
  const auto [space, ignore, source, tag] = task.heir->place->first.first;
  if (worker_.engine().receiver().oldest_aside(space, {source, tag, ignore}) != UINT64_MAX) pass_on(task);
  called_.erase(task.order);
}

void Heirs::pass_on(Task& task) noexcept {
  const auto place = task.heir->place;
  auto call = called_.extract(place->first.second);
  const auto next = std::next(place);
  if (!call || next == index_.end() || next->first.first != place->first.first) return;
  call.key() = next->first.second;
  call.mapped() = next->second;
  called_.insert(std::move(call));
}

}  // namespace sennit::capi
