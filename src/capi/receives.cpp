#include "capi/receives.hpp"

#include "base/log.hpp"

namespace sennit::capi {
namespace {

using State = Task::State;

const void* end_of(iovec buffer) { return static_cast<const std::byte*>(buffer.iov_base) + buffer.iov_len; }

/// One that failed for want of a sender gets that sender's message after all.
std::uint64_t age_of(const Task& task) { return task.sequence == 0 ? UINT64_MAX : task.sequence; }

}  // namespace

engine::Pattern Receives::pattern_of(sennit_request& request) {
  const Task& task = task_of(request);
  return {task.directed ? inner(request.peer) : nullptr, task.tag & ~task.ignore, task.ignore};
}

void Receives::start(sennit_request& request, engine::Peer* from) {
  Task& task = task_of(request);
  engine::check_pointer(task.buffer.iov_base, task.buffer.iov_len);
  if ((request.flags & (SENNIT_LAZY | SENNIT_QUEUED)) != SENNIT_LAZY || request.callback != nullptr)
    return post(request, from);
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
  Task& task = task_of(request);
  const engine::Pattern pattern = pattern_of(request);
  const bool lazy =
      (request.flags & (SENNIT_LAZY | SENNIT_QUEUED)) == SENNIT_LAZY && request.callback == nullptr;
  if (lazy && (pattern.source == nullptr || !pattern.source->silent()) &&
      !worker_.engine().receiver().holds(task.space(), pattern)) {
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
      engine::OwnedBytes owned(static_cast<std::byte*>(std::exchange(request.data, nullptr)));
      receiver.give_back({*inner(request.peer),
                          task.space(),
                          request.tag,
                          task.sequence,
                          {task.buffer.iov_base, request.size},
                          std::move(owned),
                          static_cast<Errc>(request.status),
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

/// The receive of the same pattern that has taken the oldest message given back, if that is older than ours.
sennit_request* Receives::overtaker_of(sennit_request& request) const {
  const Task& task = task_of(request);
  const engine::Pattern ours = pattern_of(request);
  for (const auto& [sequence, context] : worker_.engine().receiver().retaken()) {
    if (sequence >= age_of(task)) break;
    sennit_request& other = *static_cast<sennit_request*>(context);
    const engine::Pattern theirs = pattern_of(other);
    if (task_of(other).matches() && task_of(other).space() == task.space() && theirs.source == ours.source &&
        theirs.tag == ours.tag && theirs.ignore == ours.ignore) {
      return &other;
    }
  }
  return nullptr;
}

void Receives::settle(sennit_request& request) {
  Task& task = task_of(request);
  engine::MessageReceiver& receiver = worker_.engine().receiver();
  const auto may_swap = [&] {
    return task.matches() && task.ended() && (task.sequence != 0 || request.status != SENNIT_CANCELED);
  };
  if (may_swap() && receiver.holds(task.space(), pattern_of(request), age_of(task))) {
    park(request);
    resume(request);
    worker_.wake_all();
  }
  if (sennit_request* other = may_swap() ? overtaker_of(request) : nullptr) {
    park(*other, Offer::to_next_post);
    park(request, Offer::to_next_post);
    resume(request);
    resume(*other);
    worker_.wake_all();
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
    // Nobody would look at one that reports its own end.
    const bool reports = request.callback != nullptr || (request.flags & SENNIT_QUEUED) != 0;
    const State state = task.state.load(std::memory_order_relaxed);
    const bool unseen = state == State::open || (state == State::done && task.sequence != 0);
    unseen && !reports ? park(request) : unwatch(task);
  }
}

}  // namespace sennit::capi
