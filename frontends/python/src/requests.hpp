// Endpoints and requests as Python sees them: who keeps which buffer alive, and how a wait lets go of the
// GIL.
#pragma once

#include "arguments.hpp"
#include "base/list.hpp"
#include "os/clock.hpp"

namespace sennit::python {

/// Takes the GIL back, or sleeps for ever if the interpreter is gone.
void restore_thread(PyThreadState* state);

/// Runs a call, which must not throw, while other Python threads run.
template <typename Call>
auto without_gil(Call&& call) {
  PyThreadState* state = PyEval_SaveThread();
  auto result = call();
  restore_thread(state);
  return result;
}

/// An operation and its buffer. The request is declared last, so it ends before the buffer goes.
struct Flight : ListHook<> {
  explicit Flight(std::shared_ptr<View> buffer) : view(std::move(buffer)) {}
  Flight(const Flight&) = delete;
  Flight& operator=(const Flight&) = delete;
  ~Flight() { unlink(); }

  const os::Time start = os::now();
  os::Time end;  ///< Only of one that ended within its call.
  std::shared_ptr<View> view;
  Request request;
};

class PyEndpoint {
 public:
  PyEndpoint(Options options, bool synchronize);
  PyEndpoint(const PyEndpoint&) = delete;
  PyEndpoint& operator=(const PyEndpoint&) = delete;
  ~PyEndpoint();

  void close();
  /// For when the interpreter has gone, so that sends whose requests were dropped leave.
  static void close_all();

  /// The keys of the enqueued requests that have ended.
  [[nodiscard]] nb::list poll() const;
  /// Has the next request on the buffer wait for the GPU work that the caller has queued on it, or waits
  /// here.
  void settle(const View& view, Waiter waiter = Waiter::request) const;
  /// Keeps an operation going whose Request object is gone.
  void adopt(std::unique_ptr<Flight> flight);
  /// Lets go of the buffers of those that have ended.
  void reap();

  const std::string name;
  Endpoint endpoint;
  List<Flight> flights;  ///< In the order of posting. The GIL guards it.
  bool closed = false;

 private:
  const bool synchronize_;
  bool devices_known_ = false;
  std::vector<std::unique_ptr<Flight>> orphans_;
  std::size_t calls_to_skip_ = 0;
};

/// An endpoint lives as long as anything that came from it.
class Owner {
 public:
  explicit Owner(nb::handle endpoint) : object_(nb::borrow(endpoint)) {}
  PyEndpoint* operator->() const { return nb::inst_ptr<PyEndpoint>(object_); }
  [[nodiscard]] nb::handle object() const { return object_; }
  [[nodiscard]] sennit_endpoint* get() const { return (*this)->endpoint.get(); }

 private:
  nb::object object_;
};

struct PyPeer {
  Owner owner;
  Peer peer;
};

class PyRequest {
 public:
  enum class Role : std::uint8_t {
    acts,      ///< It goes on if it is dropped, which no other does.
    receives,  ///< Into its buffer, if it has one.
    takes_notification,
    meets,    ///< Its result is a peer.
    watches,  ///< Its result is why a peer has ended.
  };

  /// Raises if the request was refused.
  PyRequest(Owner owner, std::unique_ptr<Flight> flight, Role role);
  PyRequest(PyRequest&&) = default;
  PyRequest& operator=(PyRequest&&) = delete;
  ~PyRequest();

  nb::object wait(std::optional<double> seconds);
  bool done();
  /// True if it has ended as cancelled.
  bool cancel();
  /// For an await that was cancelled. Afterwards nothing touches the buffer.
  void abandon();
  /// Has PyEndpoint::poll() give key() once the request has ended.
  void enqueue() const { sennit_enqueue(get()); }
  void dequeue() const { sennit_dequeue(get()); }
  [[nodiscard]] std::uintptr_t key() const { return reinterpret_cast<std::uintptr_t>(get()); }
  /// SENNIT_PENDING or its final outcome. A message does not count as seen by this.
  [[nodiscard]] sennit_status test() const { return get() == nullptr ? SENNIT_OK : sennit_test(get()); }
  /// The same, as a look that changes nothing.
  [[nodiscard]] sennit_status status() const;

  /// Null if it ended within its call.
  [[nodiscard]] sennit_request* get() const { return flight_->request.get(); }
  [[nodiscard]] const Owner& owner() const { return owner_; }

  // What sennit/_loop.py keeps for a request that is used as a future.
  bool is_future = false;
  bool announced = false;  ///< The program, or its callback, has been told of the end.
  nb::object cancelled_as = nb::none();
  nb::object cancel_message = nb::none();

 private:
  [[nodiscard]] bool ended() const { return flight_->request.done(); }
  [[nodiscard]] double duration() const;

  Owner owner_;
  std::unique_ptr<Flight> flight_;
  Role role_;
  bool polled_ = false;
};

/// Starts a timed request. `post` passes it to a call of sennit.h, and returns that call's status.
template <typename Post>
PyRequest launch(const Owner& owner, PyRequest::Role role, std::shared_ptr<View> view, Post&& post) {
  using Role = PyRequest::Role;
  const Request::Kind kind = role == Role::acts                 ? Request::Kind::acts
                             : role == Role::takes_notification ? Request::Kind::takes_notification
                             : view                             ? Request::Kind::receives_into
                                                                : Request::Kind::receives_whole;
  if (view) owner->settle(*view);
  auto flight = std::make_unique<Flight>(std::move(view));
  flight->request = Request::start(owner.get(), kind, [&](sennit_request* request) {
    request->flags |= SENNIT_TIMED;
    return post(request);
  });
  return {owner, std::move(flight), role};
}

PyRequest send(const PyPeer& to, const std::shared_ptr<View>& view, std::uint64_t tag);

nb::list wait_all(nb::handle requests, std::optional<double> seconds);
nb::object wait_any(nb::handle requests, std::optional<double> seconds);

struct PyStatus {
  std::size_t size;
  std::uint64_t tag;
  std::uint64_t value;
  double duration;
  nb::object source;
  nb::object data;
};

}  // namespace sennit::python
