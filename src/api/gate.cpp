#include "api/gate.hpp"

#include <pthread.h>

#include <chrono>
#include <thread>

#include "base/error.hpp"
#include "os/barrier.hpp"

namespace sennit::api {
namespace {

// These have no destructors, since an endpoint may outlive static objects.
std::mutex gates_mutex;
List<Gate> gates;

}  // namespace

Gate::Gate(bool shared) : shared_(shared || !os::can_fence_threads()) {
  [[maybe_unused]] static const int registered =
      pthread_atfork([] { gates_mutex.lock(); }, [] { gates_mutex.unlock(); }, bar_all_in_child);
  barred_.store(shared_);
  const std::lock_guard lock(gates_mutex);
  gates.push_back(*this);
}

Gate::~Gate() {
  const std::lock_guard lock(gates_mutex);
  unlink();
}

void Gate::bar_all_in_child() {
  gates.for_each([](Gate& gate) {
    gate.inherited_ = true;
    gate.barred_.store(true);
  });
  gates_mutex.unlock();
}

void Gate::lock() {
  if (inherited_) {
    fail(Errc::invalid_argument, "this endpoint belongs to the parent process. Open a new one after a fork.");
  }
  if (mutex_.try_lock()) return;
  ++waiting_;
  mutex_.lock();
  --waiting_;
}

[[gnu::noinline]] void Gate::enter_by_lock() {
  inside_.store(false, std::memory_order_release);
  lock();
  locked_ = true;
}

void Gate::begin_visit() {
  lock();
  if (shared_) return;
  // After the fence, a caller either is seen to be inside or will see the bar.
  barred_.store(true);
  os::fence_threads();
  // The caller may share this core, and then only a sleep lets it finish.
  while (inside_.load(std::memory_order_acquire)) std::this_thread::sleep_for(std::chrono::microseconds(1));
}

void Gate::end_visit() {
  barred_.store(shared_, std::memory_order_release);
  mutex_.unlock();
}

}  // namespace sennit::api
