#include "requests.hpp"

#include <cxxabi.h>
#include <unistd.h>

#include <algorithm>
#include <set>

namespace sennit::python {
namespace {

/// Guarded by the GIL. It is never destroyed, since an endpoint may go after static objects have.
struct Process {
  std::set<PyEndpoint*> endpoints;
  bool exiting = false;
};

Process& process() {
  static auto* state = new Process;
  return *state;
}

/// Python runs signal handlers on this thread only.
bool is_main_thread() { return gettid() == getpid(); }

/// Leaves the handler's exception set, for raise() to find.
bool interrupted() {
  if (!is_main_thread()) return false;
  const nb::gil_scoped_acquire gil;
  return PyErr_CheckSignals() != 0;
}

}  // namespace

void restore_thread(PyThreadState* state) {
  try {
    PyEval_RestoreThread(state);
  } catch (const abi::__forced_unwind&) {
    // Python ends a daemon thread by unwinding it, which the frames above would turn into an abort.
    for (;;) pause();
  }
}

PyEndpoint::PyEndpoint(Options options, bool synchronize) : synchronize_(synchronize) {
  options.thread_safe = true;
  options.interrupted = interrupted;
  endpoint = unwrap(without_gil([&] { return Endpoint::open(options); }));
  devices_known_ = devices_are_known();
  process().endpoints.insert(this);
}

PyEndpoint::~PyEndpoint() {
  process().endpoints.erase(this);
  close();
}

void PyEndpoint::close() {
  closed = true;
  without_gil([&] {
    endpoint.close();
    return true;
  });
  std::exchange(orphans_, {});
}

void PyEndpoint::close_all() {
  Process& state = process();
  state.exiting = true;
  while (!state.endpoints.empty()) {
    PyEndpoint* next = state.endpoints.extract(state.endpoints.begin()).value();
    const nb::object kept = nb::find(next);
    next->close();
  }
}

void PyEndpoint::settle(const View& view) const {
  if (view.on_device.is_valid()) settle_on_device(view, devices_known_, synchronize_);
}

void PyEndpoint::adopt(Flight flight) { orphans_.push_back(std::move(flight)); }

void PyEndpoint::reap() {
  // A long list is looked through less often, so that a call's cost does not grow with it.
  if (orphans_.empty() || (calls_to_skip_ > 0 && calls_to_skip_-- > 0)) return;
  const auto ended = std::partition(orphans_.begin(), orphans_.end(),
                                    [](const Flight& flight) { return !flight.request.done(); });
  // Freeing a buffer can run Python code that comes back here, so the list must be whole by then.
  const std::vector<Flight> gone(std::make_move_iterator(ended), std::make_move_iterator(orphans_.end()));
  orphans_.erase(ended, orphans_.end());
  calls_to_skip_ = orphans_.size() / 16;
}

PyRequest::PyRequest(Owner owner, Flight flight, Role role)
    : owner_(std::move(owner)), flight_(std::move(flight)), role_(role) {
  if (flight_.request.refused()) unwrap(flight_.request.wait());
  owner_->reap();
}

PyRequest::~PyRequest() {
  if (!owner_.object().is_valid()) return;
  // A receive ends with its request: it would take a later one's message, or write to a buffer in new use.
  if (role_ == Role::acts && !ended()) owner_->adopt(std::move(flight_));
}

bool PyRequest::done() {
  if (!ended()) without_gil([&] { return owner_->endpoint.progress(); });
  return ended();
}

nb::object PyRequest::wait(std::optional<double> seconds) {
  const Timeout timeout = timeout_of(seconds);
  Request& request = flight_.request;
  Result<Status> result = ended() ? request.wait() : without_gil([&] { return request.wait(timeout); });
  if (PyErr_Occurred() != nullptr) throw nb::python_error();
  if (flight_.view && ended()) flight_.view.reset();
  owner_->reap();
  if (result.code() == Errc::canceled && process().exiting && !is_main_thread()) {
    // A daemon thread whose endpoint was closed at exit should end without a traceback.
    PyErr_SetNone(PyExc_SystemExit);
  }
  Status status = unwrap(std::move(result));
  return nb::cast(PyStatus{status.size, status.tag, status.value,
                           status.source ? nb::cast(PyPeer{owner_, std::move(status.source)}) : nb::none(),
                           nb::bytes(status.bytes().data(), status.bytes().size())});
}

}  // namespace sennit::python
