#include "requests.hpp"

#include <cxxabi.h>
#include <fmt/core.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <set>

#include "base/log.hpp"

namespace sennit::python {
namespace {

/// Guarded by the GIL. It is never destroyed, since an endpoint may go after static objects have.
std::set<sennit_endpoint*>& open_endpoints() {
  static auto* endpoints = new std::set<sennit_endpoint*>;
  return *endpoints;
}

/// Python runs signal handlers on this thread only.
bool is_main_thread() { return syscall(SYS_gettid) == getpid(); }

/// Leaves the handler's exception set, for raise() to find.
bool interrupted() {
  if (!is_main_thread()) return false;
  const nb::gil_scoped_acquire gil;
  return PyErr_CheckSignals() != 0;
}

/// For one that has ended, and that the program has dropped unseen.
void note_outcome(Request& request) noexcept try {
  const Result<Status> result = request.wait();
  if (!result && result.code() != Errc::canceled)
    inform(fmt::format("a request that was dropped has failed: {}", result.error().what()).c_str(), false);
} catch (const std::exception&) {
  // With no memory left, the line is dropped.
}

/// The requests of one wait. Its own list keeps them, whatever other threads do to the caller's.
struct Several {
  Several(nb::handle iterable, const char* function) : objects(iterable) {
    for (const nb::handle object : objects) {
      if (!nb::isinstance<PyRequest>(object))
        throw nb::type_error(
            fmt::format("{} takes requests, not {}", function, nb::inst_name(object).c_str()).c_str());
      inner.push_back(requests.emplace_back(nb::cast<PyRequest*>(object))->get());
    }
  }

  nb::tuple objects;
  std::vector<PyRequest*> requests;
  std::vector<sennit_request*> inner;
};

}  // namespace

void restore_thread(PyThreadState* state) {
  try {
    PyEval_RestoreThread(state);
  } catch (const abi::__forced_unwind&) {
    // Python ends a daemon thread by unwinding it, which the frames above would turn into an abort.
    for (;;) pause();
  }
}

PyEndpoint::PyEndpoint(Options options, bool synchronize) : name(options.name), synchronize_(synchronize) {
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
  sennit_set_log(nullptr);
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

void PyEndpoint::settle(const View& view, Waiter waiter) const {
  if (view.pinned && synchronize_) call("sennit._arrays", "wait_for_pinned");
  if (view.on_device.is_valid())
    settle_on_device(view, endpoint, devices_known_, synchronize_ ? waiter : Waiter::nobody);
  for (const std::shared_ptr<View>& part : view.parts) settle(*part, waiter);
}

void PyEndpoint::adopt(std::unique_ptr<Flight> flight) {
  sennit_detach(flight->request.get());
  orphans_.push_back(std::move(flight));
}

void PyEndpoint::reap() {
  // A long list is looked through less often, so that a call's cost does not grow with it.
  if (orphans_.empty() || (calls_to_skip_ > 0 && calls_to_skip_-- > 0)) return;
  const auto ended = std::partition(orphans_.begin(), orphans_.end(),
                                    [](const auto& flight) { return !flight->request.done(); });
  // Freeing a buffer can run Python code that comes back here, so the list must be whole by then.
  const std::vector gone(std::make_move_iterator(ended), std::make_move_iterator(orphans_.end()));
  orphans_.erase(ended, orphans_.end());
  calls_to_skip_ = orphans_.size() / 16;
  for (const std::unique_ptr<Flight>& flight : gone) note_outcome(flight->request);
}

PyRequest::PyRequest(Owner owner, std::unique_ptr<Flight> flight, Role role)
    : owner_(std::move(owner)), flight_(std::move(flight)), role_(role) {
  if (flight_->request.refused()) unwrap(flight_->request.wait());
  owner_->flights.push_back(*flight_);
  owner_->reap();
}

PyRequest::~PyRequest() {
  // A receive ends with its request, and gives back a message that the program has not seen.
  if (!flight_ || role_ != Role::acts || announced) return;
  ended() ? note_outcome(flight_->request) : owner_->adopt(std::move(flight_));
}

sennit_status PyRequest::status() const {
  if (get() == nullptr) return SENNIT_OK;
  sennit_request_info info{.struct_size = sizeof info};
  const sennit_status answer = sennit_request_query(get(), &info);
  sennit_peer_release(owner_.get(), info.peer);
  return answer == SENNIT_OK ? info.status : answer;
}

bool PyRequest::done() {
  if (ended()) return announced = true;
  // A wait that times out tells the library that the program may post the same buffer again.
  const bool tells = role_ == Role::receives && flight_->view && !std::exchange(polled_, true);
  without_gil([&] { return tells ? bool(flight_->request.wait(Timeout(0))) : owner_->endpoint.progress(); });
  if (PyErr_Occurred() != nullptr) throw nb::python_error();
  return announced = ended();
}

bool PyRequest::cancel() {
  flight_->request.cancel();
  return status() == SENNIT_CANCELED;
}

void PyRequest::abandon() {
  without_gil([&] {
    // A send that a cancel can still take back fails no receive.
    if (role_ == Role::acts) flight_->request.cancel();
    flight_->request.abort();
    return true;
  });
  if (test() != SENNIT_PENDING) flight_->view.reset();
}

double PyRequest::duration() const {
  const os::Time end =
      get() == nullptr ? flight_->end : os::Time(std::chrono::nanoseconds(sennit_end_time(get())));
  return std::chrono::duration<double>(end - flight_->start).count();
}

nb::object PyRequest::wait(std::optional<double> seconds) {
  const Timeout timeout = timeout_of(seconds);
  Request& request = flight_->request;
  Result<Status> result = ended() ? request.wait() : without_gil([&] { return request.wait(timeout); });
  if (PyErr_Occurred() != nullptr) throw nb::python_error();
  // Not by ended(), which would count a receive that has ended just now as seen.
  if (result.code() != Errc::timed_out) {
    announced = true;
    flight_->view.reset();
  }
  owner_->reap();
  Status status = unwrap(std::move(result));
  if (role_ == Role::watches)
    return exception_of(detail::error_of(sennit_peer_status(owner_.get(), status.source.get())));
  nb::object source = status.source ? nb::cast(PyPeer{owner_, std::move(status.source)}) : nb::none();
  if (role_ == Role::meets) return source;
  return nb::cast(PyStatus{status.size, status.tag, status.value, duration(), std::move(source),
                           nb::bytes(status.bytes().data(), status.bytes().size())});
}

PyRequest send(const PyPeer& to, const std::shared_ptr<View>& view, std::uint64_t tag) {
  const Buffer bytes = view->bytes;
  if (!view->on_device.is_valid() && !view->pinned) {
    auto flight = std::make_unique<Flight>(nullptr);
    if (sennit_try_send(to.owner.get(), to.peer.get(), bytes.data(), bytes.size(), tag) == SENNIT_OK) {
      flight->request = {bytes.size(), tag};
      flight->end = os::now();
      return {to.owner, std::move(flight), PyRequest::Role::acts};
    }
  }
  return launch(to.owner, PyRequest::Role::acts, view, [&](sennit_request* request) {
    return sennit_send(to.owner.get(), to.peer.get(), bytes.data(), bytes.size(), tag, request);
  });
}

nb::list wait_all(nb::handle requests, std::optional<double> seconds) {
  const Timeout timeout = timeout_of(seconds);
  const Several all(requests, "wait_all");
  const sennit_status status =
      without_gil([&] { return sennit_wait_all(all.inner.data(), all.inner.size(), timeout.count()); });
  if (status == SENNIT_TIMED_OUT) check(status);
  if (status != SENNIT_OK) {
    // The others keep their data for a later wait().
    for (PyRequest* request : all.requests) request->done();
    for (PyRequest* request : all.requests) {
      if (request->test() != SENNIT_OK) request->wait(0);
    }
  }
  nb::list results;
  for (PyRequest* request : all.requests) results.append(request->wait(0));
  return results;
}

nb::object wait_any(nb::handle requests, std::optional<double> seconds) {
  const Timeout timeout = timeout_of(seconds);
  const Several all(requests, "wait_any");
  if (all.inner.empty()) reject("wait_any needs at least one request");
  auto index = static_cast<std::size_t>(std::ranges::find(all.inner, nullptr) - all.inner.begin());
  if (index == all.inner.size()) {
    const sennit_status status = without_gil(
        [&] { return sennit_wait_any(all.inner.data(), all.inner.size(), timeout.count(), &index); });
    if (index == all.inner.size()) check(status);
  }
  all.requests[index]->done();
  return all.objects[index];
}

}  // namespace sennit::python
