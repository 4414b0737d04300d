// Endpoints and requests as Python sees them: who keeps which buffer alive, and how a wait lets go of the
// GIL.
#pragma once

#include "arguments.hpp"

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
struct Flight {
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
  /// Waits for the GPU work that the caller has queued on the buffer.
  void settle(const View& view) const;
  /// Keeps an operation going whose Request object is gone.
  void adopt(Flight flight);
  /// Lets go of the buffers of those that have ended.
  void reap();

  Endpoint endpoint;
  bool closed = false;

 private:
  const bool synchronize_;
  bool devices_known_ = false;
  std::vector<Flight> orphans_;
  std::size_t calls_to_skip_ = 0;
};

/// An endpoint lives as long as anything that came from it.
class Owner {
 public:
  explicit Owner(nb::handle endpoint) : object_(nb::borrow(endpoint)) {}
  PyEndpoint* operator->() const { return nb::inst_ptr<PyEndpoint>(object_); }
  [[nodiscard]] nb::handle object() const { return object_; }

 private:
  nb::object object_;
};

struct PyPeer {
  Owner owner;
  Peer peer;
};

class PyRequest {
 public:
  enum class Role : std::uint8_t { receives, acts };

  /// Raises if the request was refused.
  PyRequest(Owner owner, Flight flight, Role role);
  PyRequest(PyRequest&&) = default;
  PyRequest& operator=(PyRequest&&) = delete;
  ~PyRequest();

  nb::object wait(std::optional<double> seconds);
  bool done();
  void cancel() { flight_.request.cancel(); }
  /// For an await that was cancelled. Afterwards nothing touches the buffer.
  void abandon();
  /// Has PyEndpoint::poll() give the key that this returns, once the request has ended.
  [[nodiscard]] std::uintptr_t enqueue() const;
  [[nodiscard]] const Owner& owner() const { return owner_; }

 private:
  [[nodiscard]] bool ended() const { return flight_.request.done(); }

  Owner owner_;
  Flight flight_;
  Role role_;
  bool polled_ = false;
};

struct PyStatus {
  std::size_t size;
  std::uint64_t tag;
  std::uint64_t value;
  nb::object source;
  nb::object data;
};

}  // namespace sennit::python
