#include "capi/receives.hpp"

#include "base/log.hpp"

namespace sennit::capi {
namespace {

using State = Task::State;

const void* end_of(iovec buffer) { return static_cast<const std::byte*>(buffer.iov_base) + buffer.iov_len; }

/// It enters the engine only when the program looks at it and a message waits.
bool is_lazy(const sennit_request& request) {
  return (request.flags & SENNIT_LAZY) != 0 && !reports(request);
}

/// Of one that has left the engine.
engine::Peer* source_of(sennit_request& request) {
  return task_of(request).directed ? inner(request.peer) : nullptr;
}

/// If the action throws, the receive fails.
template <typename Action>
void or_fail(Completions& completions, sennit_request& request, Action&& action) {
  try {
    action();
  } catch (...) {
    const Error error = current_error();
    completions.finish(request, error.code(), error.what());
  }
}

}  // namespace

engine::Request request_for(sennit_request& request, engine::Peer* from) {
  Task& task = task_of(request);
  const bool consumed = task.kind == Task::Kind::consumed;
  return {.peer = from,
          .segments = task.segments(),
          .size = memory::total_size(task.segments()),
          .context = &request,
          .tag = task.tag,
          .ignore = task.ignore,
          .options = task.kind >= Task::Kind::any_size ? engine::option::any_size
                     : consumed                        ? engine::option::consumed
                                                       : 0,
          .space = task.space(),
          .placement = consumed ? &memory::host_memory : nullptr,
          .id = &task.id};
}

void Receives::start(sennit_request& request, engine::Peer* from) {
  Task& task = task_of(request);
  if (task.kind == Task::Kind::consumed) {
    has_consumers_ = true;
    settle();
  } else {
    engine::check_pointer(task.buffer.iov_base, task.buffer.iov_len);
  }
  note_usual();
  if (!is_lazy(request)) return post(request, from);
  Completions::hold(request, from);
  request.size = task.sequence = 0;  // They may be those of the request's last post.
  task.state.store(State::parked, std::memory_order_relaxed);
}

void Receives::post(sennit_request& request, engine::Peer* from) {
  Task& task = task_of(request);
  if (!watched_.empty()) {
    heirs_.remove(task);  // It has no pattern in the engine yet.
    for (const iovec& segment : task.segments()) make_way(segment);
  }
  heirs_.make_room();
  if (task.heir == nullptr) enrol(task);
  number(task);
  const Errc answer = worker_.engine().receiver().receive(request_for(request, from));
  if (answer != Errc::ok)
    fail(answer, "{} receives are open, which is the limit. Wait for some of them.", engine::limit::receives);
  if (unsettled()) reorder([&] { heirs_.call(task); });
}

bool Receives::resume(sennit_request& request) {
  Task& task = task_of(request);
  if (is_lazy(request)) {
    settle();
    const engine::Pattern pattern = heirs_.pattern_of(task);
    if ((pattern.source == nullptr || !pattern.source->silent()) &&
        worker_.engine().receiver().oldest_held(task.space(), pattern) == UINT64_MAX) {
      return false;
    }
  }
  unwatch(task);  // Or its own post would park it.
  task.state.store(State::open, std::memory_order_relaxed);
  or_fail(completions_, request, [&] { post(request, source_of(request)); });
  return true;
}

/// Runs what may set messages aside or call their heirs, and ends the settling once no call is left.
template <typename Action>
void Receives::reorder(Action&& action) noexcept {
  unsettled_.store(true, std::memory_order_relaxed);
  const auto attempt = [&](auto&& step) {
    try {
      step();
    } catch (...) {
      heirs_.forget_calls();
      warn_once("give back",
                "for want of memory, the message of a receive that was given up may come late or never");
    }
  };
  attempt(action);
  if (heirs_.first() == nullptr) {
    attempt([&] { worker_.engine().receiver().restore_aside(); });
    unsettled_.store(false, std::memory_order_release);
  }
  note_usual();
}

void Receives::note_usual() {
  const bool calm = watched_.empty() && !unsettled();
  usual_ = calm && !closed_ && !worker_.engine().locates();
  needs_care_.store(shared_ || !calm, std::memory_order_relaxed);
}

void Receives::park(sennit_request& request) {
  Task& task = task_of(request);
  const State before = task.state.exchange(State::parked, std::memory_order_relaxed);
  unwatch(task);
  task.unlink();
  reorder([&] {
    heirs_.remove(task);
    give_back(request, before == State::open);
  });
  if (has_consumers_) settle();
}

/// For a receive that has just been parked. It leaves the engine even if this throws.
void Receives::give_back(sennit_request& request, bool open) {
  Task& task = task_of(request);
  engine::Engine& engine = worker_.engine();
  const std::unique_ptr<char[]> reason = std::move(task.reason);
  const std::unique_ptr<Task::Uncut> uncut = std::move(task.uncut);
  engine::Peer* source = nullptr;
  std::uint64_t tag = request.tag;
  std::exception_ptr failure;
  try {
    if (open) {
      const engine::Operation& receive = *engine.operations().find(task.id);
      if (receive.stage != engine::Stage::posted) source = receive.peer;
      tag = receive.pattern.tag;
      engine.receiver().give_back(task.id);
    } else if (task.sequence != 0) {
      source = &inner(request.peer)->actual();
      engine::OwnedBytes owned(uncut ? uncut->bytes.release()
                                     : static_cast<std::byte*>(std::exchange(request.data, nullptr)));
      engine.receiver().give_back(
          {*source, task.space(), tag, request.value != 0 ? std::optional(request.value) : std::nullopt,
           task.sequence, uncut ? uncut->size : request.size, task.segments(), std::move(owned),
           uncut ? Errc::ok : static_cast<Errc>(request.status), reason ? reason.get() : ""});
    }
    if (source != nullptr) heirs_.call(task.space(), *source, tag, task.order);
  } catch (const std::bad_alloc&) {
    // The message may be gone or late, so its sender is lost too, and receives that name it fail.
    if (source != nullptr) source->queue.note_fault();
    engine.operations().abort(task.id);
    failure = std::current_exception();
  }
  if (!task.directed && request.peer != nullptr)
    worker_.release(*inner(std::exchange(request.peer, nullptr)));
  request.status = SENNIT_PENDING;
  request.size = request.value = task.sequence = 0;
  if (failure) std::rethrow_exception(failure);
}

sennit_message* Receives::claim(const engine::Pattern& pattern) {
  settle();
  messages_.make_room();
  engine::UnexpectedMessage* claimed = worker_.engine().receiver().claim(engine::Space::tagged, pattern);
  if (claimed == nullptr) return nullptr;
  sennit_message& message = messages_.take_free();
  message.claimed = claimed;
  message.sender = claimed->peer;
  runtime::Worker::hold(*message.sender);
  message.order = ++posts_;
  return &message;
}

void Receives::unclaim(sennit_message& message) noexcept {
  if (engine::UnexpectedMessage* claimed = message.claimed; claimed != nullptr && !closed_) {
    reorder([&] {
      const std::uint64_t tag = claimed->envelope.tag;
      worker_.engine().receiver().set_aside(*claimed);
      heirs_.call(engine::Space::tagged, *message.sender, tag, message.order);
    });
    settle();  // Its sender may still wait for a receive.
    worker_.wake_all();
  }
  worker_.release(*message.sender);
  messages_.give(message);
}

void Receives::forget(Task& task) noexcept {
  task.indexed&& unsettled() ? reorder([&] { heirs_.remove(task); }) : heirs_.remove(task);
}

/// Has it exchange its message for the oldest that is aside, if that is older.
void Receives::inherit(sennit_request& request) {
  Task& task = task_of(request);
  engine::MessageReceiver& receiver = worker_.engine().receiver();
  State state = task.state.load(std::memory_order_relaxed);
  if (!Heirs::can_inherit(task)) return;
  std::uint64_t own = task.sequence;
  if (state == State::open) {
    const engine::Operation& receive = *worker_.engine().operations().find(task.id);
    own = receive.stage == engine::Stage::posted ? 0 : receive.matched().sequence;
  }
  if (own != 0 && task.kind == Task::Kind::consumed) return;
  // One that failed for want of a sender gets that sender's message after all.
  if (receiver.oldest_aside(task.space(), heirs_.pattern_of(task)) >= (own == 0 ? UINT64_MAX : own)) return;
  // Another thread may be handing it over. It keeps its place in the line of those that report their end.
  if (!task.state.compare_exchange_strong(state, State::parked, std::memory_order_acq_rel)) return;
  or_fail(completions_, request, [&] {
    give_back(request, state == State::open);
    task.state.store(State::open, std::memory_order_relaxed);
    receiver.receive_aside(request_for(request, source_of(request)));
  });
}

void Receives::settle(std::uint64_t order, unsigned more) noexcept {
  if (!unsettled()) return;
  reorder([&] {
    while (Task* task = heirs_.first()) {
      if (task->order > order && more-- == 0) return;
      inherit(request_of(*task));
      heirs_.answer(*task);
      if (!Heirs::can_inherit(*task)) heirs_.remove(*task);
    }
  });
  worker_.wake_all();
}

void Receives::close() noexcept {
  settle();
  closed_ = true;
  usual_ = false;
}

void Receives::watch(sennit_request& request) {
  Task& task = task_of(request);
  if (task.kind != Task::Kind::receive || task.buffer.iov_len == 0) return;
  unwatch(task);
  watched_.emplace(task.buffer.iov_base, &task);
  task.watched.store(true, std::memory_order_relaxed);
  task.plain = false;
  note_usual();
}

// `watched` stays set, so that a test of this request in another thread still takes the lock.
void Receives::unwatch(Task& task) {
  if (!task.watched.load(std::memory_order_relaxed)) return;
  const auto [first, last] = watched_.equal_range(task.buffer.iov_base);
  const auto found = std::find_if(first, last, [&](const auto& entry) { return entry.second == &task; });
  if (found != last) watched_.erase(found);
  note_usual();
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
