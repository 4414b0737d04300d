#include "api/gate.hpp"

#include <chrono>
#include <thread>

#include "os/barrier.hpp"

namespace sennit::api {

Gate::Gate(bool shared) : shared_(shared || !os::can_fence_threads()) { barred_.store(shared_); }

void Gate::lock() {
  if (mutex_.try_lock()) return;
  ++waiting_;
  mutex_.lock();
  --waiting_;
}

void Gate::enter_by_lock() {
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
