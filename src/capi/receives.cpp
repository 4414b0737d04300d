#include "capi/receives.hpp"

#include "base/log.hpp"

namespace sennit::capi {
namespace {

using State = Task::State;

const void* end_of(iovec buffer) { return static_cast<const std::byte*>(buffer.iov_base) + buffer.iov_len; }

/// One that failed for want of a sender gets that sender's message after all.
std::uint64_t age_of(const Task& task) { return task.sequence == 0 ? UINT64_MAX : task.sequence; }

/// It enters the engine only when the program looks at it and a message waits.
bool is_lazy(const sennit_request& request) {
  return (request.flags & SENNIT_LAZY) != 0 && !reports(request);
}

std::uint64_t order_of(void* context) { return task_of(*static_cast<sennit_request*>(context)).order; }

}  // namespace

engine::Pattern Receives::pattern_of(sennit_request& request) {
  const Task& task = task_of(request);
  return {task.directed ? inner(request.peer) : nullptr, task.tag & ~task.ignore, task.ignore};
}

void Receives::start(sennit_request& request, engine::Peer* from) {
  Task& task = task_of(request);
  engine::check_pointer(task.buffer.iov_base, task.buffer.iov_len);
  number(task);
  if (!is_lazy(request)) return post(request, from);
  Completions::hold(request, from);
  request.size = task.sequence = 0;  // They may be those of the request's last post.
  task.state.store(State::parked, std::memory_order_relaxed);
}

void Receives::post(sennit_request& request, engine::Peer* from) {
  Task& task = task_of(request);
  const bool buffered = task.kind == Task::Kind::receive;
  if (buffered) make_way(task.buffer);
  const Errc answer = worker_.engine().receiver().receive({.peer = from,
                                                           .segments = {&task.buffer, 1},
                                                           .size = task.buffer.iov_len,
                                                           .context = &request,
                                                           .tag = task.tag,
                                                           .ignore = task.ignore,
                                                           .options = buffered ? 0 : engine::option::any_size,
                                                           .space = task.space(),
                                                           .id = &task.id});
  if (answer != Errc::ok)
    fail(answer, "{} receives are open, which is the limit. Wait for some of them.", engine::limit::receives);
}

bool Receives::resume(sennit_request& request) {
  number(task_of(request));
  return repost(request);
}

bool Receives::repost(sennit_request& request) {
  Task& task = task_of(request);
  const engine::Pattern pattern = pattern_of(request);
  if (is_lazy(request) && (pattern.source == nullptr || !pattern.source->silent()) &&
      worker_.engine().receiver().oldest_held(task.space(), pattern) == UINT64_MAX) {
    return false;
  }
  unwatch(task);  // Or its own post would park it.
  task.state.store(State::open, std::memory_order_relaxed);
  try {
    post(request, task.directed ? inner(request.peer) : nullptr);
  } catch (...) {
    const Error error = current_error();
    completions_.finish(request, error.code(), error.what());
  }
  return true;
}

void Receives::park(sennit_request& request, Offer offer) {
  Task& task = task_of(request);
  engine::MessageReceiver& receiver = worker_.engine().receiver();
  const State before = task.state.exchange(State::parked, std::memory_order_relaxed);
  unwatch(task);
  task.unlink();
  // Before another receive can end with the message, since tests of that one may take no lock.
  unsettled_.store(true, std::memory_order_relaxed);
  try {
    if (before == State::open) {
      receiver.give_back(task.id, offer);
    } else if (task.sequence != 0) {
      const std::unique_ptr<Task::Uncut> uncut = std::move(task.uncut);
      engine::OwnedBytes owned(uncut ? uncut->bytes.release()
                                     : static_cast<std::byte*>(std::exchange(request.data, nullptr)));
      receiver.give_back({*inner(request.peer),
                          task.space(),
                          request.tag,
                          task.sequence,
                          {task.buffer.iov_base, uncut ? uncut->size : request.size},
                          std::move(owned),
                          uncut ? Errc::ok : static_cast<Errc>(request.status),
                          task.reason ? task.reason.get() : ""},
                         offer);
    }
  } catch (const std::bad_alloc&) {
    worker_.engine().operations().abort(task.id);
    warn_once("give back", "dropped the message of a receive that was given up, for want of memory");
  }
  note_returns();
  if (!task.directed && request.peer != nullptr)
    worker_.release(*inner(std::exchange(request.peer, nullptr)));
  request.status = SENNIT_PENDING;
  request.size = task.sequence = 0;
  task.reason.reset();
}

/// The later receive that has taken the oldest message given back which this one should have had, if any.
sennit_request* Receives::overtaker_of(sennit_request& request) const {
  const Task& task = task_of(request);
  const engine::Pattern pattern = pattern_of(request);
  engine::MessageReceiver& receiver = worker_.engine().receiver();
  const std::uint64_t age = std::min(age_of(task), receiver.oldest_held(task.space(), pattern));
  for (const auto& [sequence, message] : receiver.retaken()) {
    if (sequence >= age) break;
    sennit_request& other = *static_cast<sennit_request*>(message.context);
    if (task_of(other).matches() && task_of(other).order > task.order && message.space == task.space() &&
        pattern.matches(message.source, message.tag)) {
      return &other;
    }
  }
  return nullptr;
}

/// The request takes the overtaker's message. Its own goes to the first receive that matches it, as if the
/// overtaker had never left its place among those posted.
void Receives::swap(sennit_request& request, sennit_request& overtaker) {
  engine::MessageReceiver& receiver = worker_.engine().receiver();
  const engine::Space space = task_of(request).space();
  const engine::Peer* source = task_of(request).sequence != 0 ? inner(request.peer) : nullptr;
  const std::uint64_t tag = request.tag;
  const std::uint64_t order = task_of(overtaker).order;
  park(overtaker, Offer::to_next_post);
  park(request, Offer::to_next_post);
  repost(request);
  if (source != nullptr)
    receiver.offer(space, *source, tag, [=](void* first) { return order_of(first) < order; });
  sennit_request* empty = &overtaker;
  // One that is left with nothing may in turn have been overtaken.
  for (; sennit_request* next = overtaker_of(*empty); empty = next) {
    park(*next, Offer::to_next_post);
    repost(*empty);
  }
  if (repost(*empty) && !task_of(*empty).ended())
    receiver.move_up(task_of(*empty).id, [&](void* other) { return order_of(other) > order_of(empty); });
  if (source != nullptr) receiver.offer(space, *source, tag, [](void* /*first*/) { return true; });
}

void Receives::settle(sennit_request& request) {
  Task& task = task_of(request);
  engine::MessageReceiver& receiver = worker_.engine().receiver();
  if (task.matches() && (task.sequence != 0 || request.status != SENNIT_CANCELED)) {
    if (sennit_request* overtaker = overtaker_of(request)) {
      swap(request, *overtaker);
      worker_.wake_all();
    } else if (receiver.oldest_held(task.space(), pattern_of(request)) < age_of(task)) {
      park(request);
      repost(request);
      worker_.wake_all();
    }
  }
  if (task.ended() && task.gets_message()) receiver.retaken().erase(task.sequence);
  note_returns();
}

void Receives::note_returns() {
  engine::MessageReceiver& receiver = worker_.engine().receiver();
  unsettled_.store(receiver.holds_returned() || !receiver.retaken().empty(), std::memory_order_relaxed);
}

void Receives::watch(sennit_request& request) {
  Task& task = task_of(request);
  if (task.kind != Task::Kind::receive || task.buffer.iov_len == 0) return;
  unwatch(task);
  watched_.emplace(task.buffer.iov_base, &task);
  task.watched.store(true, std::memory_order_relaxed);
  task.plain = false;
}

// `watched` stays set, so that a test of this request in another thread still takes the lock.
void Receives::unwatch(Task& task) {
  if (!task.watched.load(std::memory_order_relaxed)) return;
  const auto [first, last] = watched_.equal_range(task.buffer.iov_base);
  const auto found = std::find_if(first, last, [&](const auto& entry) { return entry.second == &task; });
  if (found != last) watched_.erase(found);
}

void Receives::make_way(iovec buffer) {
  while (buffer.iov_len > 0) {
    const auto after = watched_.lower_bound(end_of(buffer));
    if (after == watched_.begin()) return;
    Task& task = *std::prev(after)->second;
    if (end_of(task.buffer) <= buffer.iov_base) return;
    sennit_request& request = request_of(task);
    const State state = task.state.load(std::memory_order_relaxed);
    const bool unseen = state == State::open || (state == State::done && task.sequence != 0);
    unseen && !reports(request) ? park(request) : unwatch(task);
  }
}

}  // namespace sennit::capi
