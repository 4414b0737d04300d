#include "requests.hpp"

#include <cxxabi.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <set>

namespace sennit::python {
namespace {

/// Guarded by the GIL. It is never destroyed, since an endpoint may go after static objects have.
std::set<sennit_endpoint*>& open_endpoints() {
  static auto* endpoints = new std::set<sennit_endpoint*>;
  return *endpoints;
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
  open_endpoints().insert(endpoint.get());
}

PyEndpoint::~PyEndpoint() {
  open_endpoints().erase(endpoint.get());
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
  for (sennit_endpoint* endpoint : open_endpoints()) sennit_close(endpoint);
}

nb::list PyEndpoint::poll() const {
  std::array<sennit_request*, 256> ended{};
  const std::size_t count =
      without_gil([&] { return sennit_poll(endpoint.get(), ended.data(), ended.size(), 0); });
  nb::list keys;
  for (std::size_t i = 0; i < count; ++i) keys.append(reinterpret_cast<std::uintptr_t>(ended[i]));
  return keys;
}

void PyEndpoint::settle(const View& view) const {
  if (view.on_device.is_valid()) settle_on_device(view, devices_known_, synchronize_);
}

void PyEndpoint::adopt(Flight flight) {
  sennit_detach(flight.request.get());
  orphans_.push_back(std::move(flight));
}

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
  // A receive ends with its request, and gives back a message that the program has not seen.
  if (role_ == Role::acts && !ended()) owner_->adopt(std::move(flight_));
}

bool PyRequest::done() {
  if (ended()) return true;
  // A wait that times out tells the library that the program may post the same buffer again.
  const bool tells = role_ == Role::receives && flight_.view && !std::exchange(polled_, true);
  without_gil([&] { return tells ? bool(flight_.request.wait(Timeout(0))) : owner_->endpoint.progress(); });
  if (PyErr_Occurred() != nullptr) throw nb::python_error();
  return ended();
}

void PyRequest::abandon() {
  without_gil([&] {
    // A send that a cancel can still take back fails no receive.
    if (role_ == Role::acts) flight_.request.cancel();
    flight_.request.abort();
    return true;
  });
}

std::uintptr_t PyRequest::enqueue() const {
  sennit_enqueue(flight_.request.get());
  return reinterpret_cast<std::uintptr_t>(flight_.request.get());
}

nb::object PyRequest::wait(std::optional<double> seconds) {
  const Timeout timeout = timeout_of(seconds);
  Request& request = flight_.request;
  Result<Status> result = ended() ? request.wait() : without_gil([&] { return request.wait(timeout); });
  if (PyErr_Occurred() != nullptr) throw nb::python_error();
  // Not by ended(), which would count a receive that has ended just now as seen.
  if (result.code() != Errc::timed_out) flight_.view.reset();
  owner_->reap();
  Status status = unwrap(std::move(result));
  return nb::cast(PyStatus{status.size, status.tag, status.value,
                           status.source ? nb::cast(PyPeer{owner_, std::move(status.source)}) : nb::none(),
                           nb::bytes(status.bytes().data(), status.bytes().size())});
}

}  // namespace sennit::python
