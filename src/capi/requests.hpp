// The life of a request: how a post starts it, and how it becomes idle again.
#pragma once

#include "capi/core.hpp"

namespace sennit::capi {

/// These need the lock. The first opens a request that renew_quickly() cannot, and the second makes it idle.
void renew(sennit_endpoint& endpoint, sennit_request& request);
void refuse(Core& core, sennit_request& request) noexcept;

/// Outside the lock. It releases a request that has ended, and throws for one that is open.
void leave_other_endpoint(sennit_request& request);

/// Opens an idle request, or a plain one that has been handed over, with no call. Its hold on `peer` may
/// stay. `agrees` is asked last, with the task or with null for an idle request. False, with nothing changed,
/// for any other request or if that says no.
template <typename Condition>
bool renew_quickly(sennit_endpoint& endpoint, sennit_request& request, const sennit_peer* peer,
                   Condition&& agrees) {
  if (endpoint_of(request) == &endpoint) [[likely]] {
    Task& task = task_of(request);
    if (task.state.load(std::memory_order_relaxed) != Task::State::handed_over || !task.plain ||
        task.linked() || !agrees(&task))
      return false;
    task.state.store(Task::State::open, std::memory_order_relaxed);
    if (request.peer != peer && request.peer != nullptr) [[unlikely]]
      endpoint.worker().release(*inner(std::exchange(request.peer, nullptr)));
  } else {
    if (endpoint_of(request) != nullptr || request.struct_size < sizeof request || !agrees(nullptr))
      return false;
    ++endpoint.references;
    attach_task(endpoint, request);
  }
  request.status = SENNIT_PENDING;
  return true;
}

/// Under the lock. If the request can be opened quickly and `action()` succeeds, it ends with that.
template <typename Action>
bool end_within_post(sennit_endpoint& endpoint, sennit_request& request, Task::Kind kind, std::size_t size,
                     std::uint64_t tag, Action&& action) {
  if (!renew_quickly(endpoint, request, nullptr, [&](const Task* /*last*/) { return action(); }))
    return false;
  task_of(request).kind = kind;
  task_of(request).directed = false;
  request.tag = tag;
  request.value = 0;
  endpoint.completions.succeed(request, size);
  return true;
}

/// Calls `start(task)` under the lock. If that throws, the request is idle again.
template <typename Start>
sennit_status post(sennit_endpoint* endpoint, sennit_request* request, Task::Kind kind,
                   Start&& start) noexcept {
  try {
    Core& core = given(endpoint, "endpoint");
    const sennit_endpoint* last = endpoint_of(sized(request, "sennit_request"));
    if (last != endpoint && last != nullptr) [[unlikely]]
      leave_other_endpoint(*request);
    const runtime::Worker::Post post(core.worker());
    if (!renew_quickly(*endpoint, *request, nullptr, [](const Task* /*last*/) { return true; })) [[unlikely]]
      renew(*endpoint, *request);
    Task& task = task_of(*request);
    task.kind = kind;
    task.directed = false;
    try {
      core.check_open();
      start(task);
    } catch (...) {
      refuse(core, *request);
      throw;
    }
    return SENNIT_OK;
  } catch (...) {
    return failed();
  }
}

/// Runs callbacks, outside the lock. They may give up every handle, so the core then lasts as long as this.
class Callbacks {
 public:
  explicit Callbacks(Core& core) : core_(core) {}
  Callbacks(const Callbacks&) = delete;
  Callbacks& operator=(const Callbacks&) = delete;
  ~Callbacks() {
    if (holds_) core_.release([] {});
  }

  /// It first settles some receives, since nobody may ever look at those that report their end. True if it
  /// did anything.
  bool run() {
    return (core_.completions.any(Completions::callbacks) || core_.receives.unsettled()) && run_all();
  }

 private:
  bool run_all();

  Core& core_;
  bool holds_ = false;
};

}  // namespace sennit::capi
