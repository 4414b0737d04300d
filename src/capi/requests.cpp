#include "capi/requests.hpp"

#include "capi/descriptions.hpp"

namespace sennit::capi {
namespace {

using Kind = Task::Kind;
using State = Task::State;

/// A wait for an answer from this host ends within these many polls, so they go without a clock.
constexpr unsigned quick_polls = 128;
constexpr sennit_timeout least_for_quick_polls = 1'000'000;

/// Ends an open request now, and takes its result back from one that has ended.
void abort(Core& core, sennit_request& request) {
  Task& task = task_of(request);
  const bool ended = task.ended();
  if (task.kind >= Kind::claimed && task.state.load(std::memory_order_relaxed) != State::parked) {
    if (task.kind == Kind::consumed) {
      core.receives.forget(task);
      return ended ? void() : core.engine().operations().abort(task.id);
    }
    const bool spent = task.kind >= Kind::any_size && request.status == SENNIT_OK && request.data == nullptr;
    if (ended && (task.sequence == 0 || spent || core.closed())) return core.receives.forget(task);
    const State before = task.state.load(std::memory_order_relaxed);
    const bool lined_up = task.linked();
    core.receives.park(request);
    if (ended && !lined_up) {
      request.status = SENNIT_CANCELED;
      return task.state.store(before, std::memory_order_release);
    }
  } else if (ended) {
    if (task.kind == Kind::event) core.events.give_back(request);
    return;
  } else if (task.kind == Kind::connect) {
    core.worker().cancel(*task.dial);
  } else if (task.kind <= Kind::transfer) {
    return core.engine().operations().abort(task.id);
  }
  task.unlink();
  core.completions.finish(request, Errc::canceled);
}

/// Under the lock. True if the results can be read.
bool hand_over(Core& core, sennit_request& request) {
  Task& task = task_of(request);
  if (task.state.load(std::memory_order_relaxed) == State::parked) {
    if (core.closed()) core.completions.finish(request, Errc::canceled);
    if (!core.closed() && core.receives.resume(request)) core.worker().wake_all();
  }
  // With more than its own share, or a window of receives would stay one message behind for ever.
  if (task.matches()) core.receives.settle(task.order, 2);
  if (!task.ended()) return false;
  core.receives.unwatch(task);
  task.state.store(State::handed_over, std::memory_order_release);
  return true;
}

/// The settling that precedes it may line the request up again.
[[gnu::noinline]] bool hand_over_from_line(Core& core, sennit_request& request) {
  if (!hand_over(core, request)) return false;
  task_of(request).unlink();
  return true;
}

[[gnu::noinline]] bool hand_over_by_lock(Core& core, sennit_request& request) {
  const runtime::Worker::Entry entry(core.worker());
  return hand_over(core, request);
}

/// Outside the lock. True if the request has ended, and could be handed over without it.
[[gnu::always_inline]] inline bool hand_over_quickly(const Core& core, Task& task) {
  if (task.state.load(std::memory_order_acquire) != State::done || core.receives.needs_care()) return false;
  task.state.store(State::handed_over, std::memory_order_release);
  return true;
}

/// Outside the lock, which it takes only if it must.
bool look(Core& core, sennit_request& request) {
  Task& task = task_of(request);
  if (hand_over_quickly(core, task)) return true;
  State state = task.state.load(std::memory_order_acquire);
  if (state == State::handed_over) return true;
  if (core.receives.unsettled()) return hand_over_by_lock(core, request);
  if (state == State::open) return false;
  return (state == State::done && !task.watched.load(std::memory_order_relaxed) &&
          task.state.compare_exchange_strong(state, State::handed_over, std::memory_order_acq_rel)) ||
         hand_over_by_lock(core, request);
}

sennit_status status_of(sennit_request& request) {
  if (request.status == SENNIT_OK) [[likely]]
    return SENNIT_OK;
  // A callback may have released it during the wait.
  const bool idle = endpoint_of(request) == nullptr;
  return failed(static_cast<Errc>(request.status), idle ? nullptr : task_of(request).reason.get());
}

[[noreturn, gnu::cold, gnu::noinline]] void fail_as_idle() {
  fail(Errc::invalid_argument, "this request is idle. Post it first.");
}

[[noreturn, gnu::cold, gnu::noinline]] void fail_as_open() {
  fail(Errc::invalid_argument, "this request is still open. Wait for it, or release it.");
}

Core& core_of(sennit_request* request) {
  sennit_endpoint* endpoint = endpoint_of(given(request, "request"));
  if (endpoint == nullptr) [[unlikely]]
    fail_as_idle();
  return *endpoint;
}

bool is_busy(const sennit_request* request) { return request != nullptr && endpoint_of(*request) != nullptr; }

[[gnu::always_inline]] inline bool has_succeeded(sennit_request* request) {
  return is_busy(request) && hand_over_quickly(*endpoint_of(*request), task_of(*request)) &&
         request->status == SENNIT_OK;
}

[[gnu::always_inline]] inline bool is_open(sennit_request* request) {
  return is_busy(request) && task_of(*request).state.load(std::memory_order_relaxed) == State::open &&
         !endpoint_of(*request)->receives.unsettled() && !endpoint_of(*request)->inherited();
}

[[gnu::noinline]] sennit_status test_slowly(sennit_request* request) try {
  Core& core = core_of(request);
  if (look(core, *request)) return status_of(*request);
  core.check_not_inherited();
  return SENNIT_PENDING;
} catch (...) {
  return failed();
}

sennit_status timed_out(Core& core, std::span<sennit_request* const> requests) {
  const runtime::Worker::Entry entry(core.worker());
  std::string first;
  for (sennit_request* request : requests) {
    if (!is_busy(request)) continue;
    core.receives.watch(*request);
    if (first.empty()) first = describe(core, *request);
  }
  return failed(
      Errc::timed_out,
      fmt::format("not done yet: {}. The request stays open: wait again, or cancel it.", first).c_str());
}

bool wait_for(Core& core, sennit_request& request, sennit_timeout timeout) {
  if (timeout >= least_for_quick_polls && !core.completions.any(Completions::callbacks)) {
    const runtime::Worker::Entry entry(core.worker());
    const Task& task = task_of(request);
    for (unsigned polls = 0; polls < quick_polls && !core.closed() && !core.worker().lock().wanted();
         ++polls) {
      if (task.state.load(std::memory_order_relaxed) != State::open) break;
      // Each look at a ring takes away the line that its writer is about to fill.
      if (!core.worker().progress()) relax();
    }
  }
  return hand_over_quickly(core, task_of(request)) || look(core, request) ||
         core.wait(timeout, [&] { return !is_busy(&request) || look(core, request); });
}

[[gnu::noinline]] sennit_status wait_slowly(sennit_request* request, sennit_timeout timeout) try {
  Core& core = core_of(request);
  return look(core, *request) || wait_for(core, *request, timeout) ? status_of(*request)
                                                                   : timed_out(core, {&request, 1});
} catch (...) {
  return failed();
}

/// Waits for its end, and hands over no receive that is in the engine.
bool wait_without_looking(Core& core, sennit_request& request, sennit_timeout timeout) {
  const auto over = [&] {
    if (!is_busy(&request)) return true;
    const State state = task_of(request).state.load(std::memory_order_acquire);
    return state == State::parked ? look(core, request) : state != State::open;
  };
  return over() || core.wait(timeout, over);
}

/// The program may now post any of their buffers again.
sennit_status timed_out_among(sennit_request& late, std::span<sennit_request* const> requests) {
  for (sennit_request* request : requests) {
    if (!is_busy(request)) continue;
    Core& core = core_of(request);
    const runtime::Worker::Entry entry(core.worker());
    if (task_of(*request).state.load(std::memory_order_relaxed) != State::handed_over)
      core.receives.watch(*request);
  }
  return timed_out(core_of(&late), std::array{&late});
}

/// Runs `action` under the lock, unless the request is idle or its endpoint is the parent's.
template <typename Action>
sennit_status change(sennit_request* request, Action&& action) {
  return guarded([&] {
    Core& core = core_of(request);
    const runtime::Worker::Post post(core.worker());
    action(core, task_of(*request));
  });
}

/// Under the lock.
std::size_t take_queued(Core& core, sennit_request** requests, std::size_t capacity) {
  std::size_t count = 0;
  while (count < capacity) {
    sennit_request* request = core.completions.pop(Completions::queue);
    if (request == nullptr) break;
    Task& task = task_of(*request);
    if (!hand_over_quickly(core, task) && !hand_over_from_line(core, *request)) continue;
    requests[count++] = request;
  }
  return count;
}

void retire(Core& core, sennit_request& request) noexcept {
  Task& task = task_of(request);
  if (task.heir != nullptr) core.receives.forget(task);
  if (request.peer != nullptr) core.worker().release(*inner(std::exchange(request.peer, nullptr)));
  task.unlink();
  if (!task.plain) {
    core.receives.unwatch(task);
    sennit_free(std::exchange(request.data, nullptr));
    std::destroy_at(&task);
  }
  store(reinterpret_cast<std::byte*>(request.reserved.bytes), static_cast<void*>(nullptr));
}

}  // namespace

[[gnu::noinline]] void refuse(Core& core, sennit_request& request) noexcept {
  retire(core, request);
  --core.references;
}

[[gnu::noinline]] void renew(sennit_endpoint& endpoint, sennit_request& request) {
  const State state = task_of(request).state.load(std::memory_order_relaxed);
  if (state < State::done) fail_as_open();
  if (state == State::done) abort(endpoint, request);
  retire(endpoint, request);
  attach_task(endpoint, request);
  request.status = SENNIT_PENDING;
}

[[gnu::noinline]] void leave_other_endpoint(sennit_request& request) {
  if (!task_of(request).ended() && !endpoint_of(request)->inherited()) fail_as_open();
  sennit_release(&request);
}

bool Callbacks::run_all() {
  Core& core = core_;
  // A callback that posts a request which ends at once must not keep its caller here for ever.
  constexpr unsigned most_in_a_row = 1024;
  constexpr unsigned most_settled = 16;
  const bool settles = core.receives.unsettled();
  unsigned count = 0;
  for (; count < most_in_a_row; ++count) {
    sennit_request* request = nullptr;
    {
      const runtime::Worker::Entry entry(core.worker());
      if (!std::exchange(holds_, true)) ++core.references;
      if (count == 0) core.receives.settle(0, most_settled);
      request = core.completions.pop(Completions::callbacks);
      if (request == nullptr) break;
      if (!hand_over_from_line(core, *request)) continue;
    }
    status_of(*request);
    request->callback(request);
  }
  // Whoever waits for what a callback has done may be asleep.
  if (count > 0) core.waits.interrupt();
  return count > 0 || settles;
}

}  // namespace sennit::capi

using namespace sennit;
using namespace sennit::capi;

sennit_status sennit_test(sennit_request* request) {
  if (has_succeeded(request)) return SENNIT_OK;
  return is_open(request) ? SENNIT_PENDING : test_slowly(request);
}

sennit_status sennit_wait(sennit_request* request, sennit_timeout timeout) {
  return has_succeeded(request) ? SENNIT_OK : wait_slowly(request, timeout);
}

sennit_status sennit_wait_any(sennit_request* const* requests, size_t count, sennit_timeout timeout,
                              size_t* index) try {
  const std::span all(requests, requests == nullptr ? 0 : count);
  const auto first = std::ranges::find_if(all, is_busy);
  if (first == all.end()) fail(Errc::invalid_argument, "none of these {} requests has been posted", count);
  Core& core = core_of(*first);
  if (std::ranges::any_of(all,
                          [&](sennit_request* other) { return is_busy(other) && &core_of(other) != &core; }))
    fail(Errc::invalid_argument,
         "these requests belong to several endpoints. Wait for each endpoint's apart.");
  auto found = all.end();
  const auto ready = [&] {
    found = std::ranges::find_if(all, [&](sennit_request* one) { return is_busy(one) && look(core, *one); });
    return found != all.end() || std::ranges::none_of(all, is_busy);
  };
  if (!ready() && !core.wait(timeout, ready)) return timed_out(core, all);
  if (found == all.end()) fail(Errc::canceled, "callbacks have released all of these {} requests", count);
  if (index != nullptr) *index = static_cast<size_t>(found - all.begin());
  return status_of(**found);
} catch (...) {
  return failed();
}

sennit_status sennit_wait_all(sennit_request* const* requests, size_t count, sennit_timeout timeout) try {
  const os::Time start = os::now();
  const std::span all(requests, requests == nullptr ? 0 : count);
  const auto left = [&] { return timeout <= 0 ? 0 : timeout - (os::now() - start).count(); };
  sennit_request* first_failure = nullptr;
  // First, so that a timeout leaves every message free to be given back.
  for (sennit_request* request : all.first(timeout == SENNIT_FOREVER ? 0 : all.size())) {
    if (!is_busy(request)) continue;
    if (!wait_without_looking(core_of(request), *request, left())) return timed_out_among(*request, all);
    // Its callback may have released it.
    if (first_failure == nullptr && !is_busy(request) && request->status != SENNIT_OK)
      first_failure = request;
  }
  for (sennit_request* request : all) {
    if (!is_busy(request)) continue;
    Core& core = core_of(request);
    if (!look(core, *request) && !wait_for(core, *request, left())) return timed_out(core, {&request, 1});
    if (first_failure == nullptr && request->status != SENNIT_OK) first_failure = request;
  }
  return first_failure == nullptr ? SENNIT_OK : status_of(*first_failure);
} catch (...) {
  return failed();
}

sennit_status sennit_enqueue(sennit_request* request) {
  return change(request, [&](Core& core, const Task& task) {
    request->flags |= SENNIT_QUEUED;
    if (task.state.load(std::memory_order_relaxed) == State::parked) hand_over(core, *request);
    if (task.ended()) core.completions.line_up(*request);
  });
}

sennit_status sennit_dequeue(sennit_request* request) {
  return change(request, [&](Core& /*core*/, Task& task) {
    request->flags &= ~std::uint32_t{SENNIT_QUEUED};
    if ((task.ended() || task.matches()) && request->callback == nullptr) task.unlink();
  });
}

size_t sennit_poll(sennit_endpoint* endpoint, sennit_request** requests, size_t capacity,
                   sennit_timeout timeout) {
  size_t count = 0;
  const auto take = [&] {
    if (!endpoint->completions.any(Completions::queue)) return false;
    const runtime::Worker::Entry entry(endpoint->worker());
    count = take_queued(*endpoint, requests, capacity);
    return count > 0;
  };
  guarded([&] {
    if (endpoint == nullptr || requests == nullptr || capacity == 0 || take()) return;
    if (timeout > 0) {
      endpoint->wait(timeout, [&] {
        if (take()) return true;
        const runtime::Worker::Entry entry(endpoint->worker());
        return endpoint->closed();
      });
    } else {
      Callbacks callbacks(*endpoint);
      endpoint->progress();
      callbacks.run();
      take();
    }
  });
  return count;
}

size_t sennit_spin(sennit_endpoint* endpoint, sennit_request** requests, size_t capacity,
                   unsigned rounds) try {
  Core& core = given(endpoint, "endpoint");
  given(requests, "place for the requests");
  size_t count = 0;
  for (;; --rounds) {
    bool worked = false;
    {
      const runtime::Worker::Entry entry(core.worker());
      if (rounds > 0 && !core.completions.any(Completions::queue))
        worked = !core.closed() && core.worker().progress();
      if (core.completions.any(Completions::queue)) count = take_queued(core, requests, capacity);
    }
    worked |= count > 0;
    if (rounds == 0 || core.waits.yield_policy.after_poll(worked) || worked || rounds == 1) break;
    relax();
  }
  Callbacks(core).run();
  return count;
} catch (...) {
  failed();
  return 0;
}

void sennit_cancel(sennit_request* request) {
  change(request, [&](Core& core, const Task& task) {
    if (task.ended()) return;
    const bool in_engine = task.kind != Kind::connect && task.kind != Kind::event &&
                           task.state.load(std::memory_order_relaxed) == State::open;
    in_engine ? void(core.engine().operations().cancel(task.id)) : abort(core, *request);
  });
}

void sennit_abort(sennit_request* request) {
  change(request, [&](Core& core, const Task& /*task*/) { abort(core, *request); });
}

void sennit_detach(sennit_request* request) {
  change(request, [&](Core& core, const Task& task) {
    if (!task.ended() && task.kind <= Kind::transfer)
      core.engine().operations().add_options(task.id, engine::option::detached);
  });
}

void sennit_release(sennit_request* request) {
  if (!is_busy(request)) return;
  Core& core = *endpoint_of(*request);
  core.release([&] {
    Task& task = task_of(*request);
    if (task.state.load(std::memory_order_relaxed) != State::handed_over) [[unlikely]] {
      core.worker().wake_all();
      if (task.kind == Kind::notify && !task.ended()) {
        core.engine().operations().add_options(task.id, engine::option::silent);
      } else {
        guarded([&] { abort(core, *request); });
      }
    }
    retire(core, *request);
  });
  // In the child of a fork, the task stays as it is and is forgotten.
  store(reinterpret_cast<std::byte*>(request->reserved.bytes), static_cast<void*>(nullptr));
}

void* sennit_take_data(sennit_request* request) {
  const bool ready =
      is_busy(request) && task_of(*request).state.load(std::memory_order_acquire) == State::handed_over;
  return ready ? std::exchange(request->data, nullptr) : nullptr;
}

void sennit_free(void* data) { delete[] static_cast<std::byte*>(data); }
