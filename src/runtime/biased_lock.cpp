#include "runtime/biased_lock.hpp"

#include <pthread.h>

#include <chrono>
#include <thread>

#include "base/error.hpp"
#include "os/barrier.hpp"

namespace sennit::runtime {
namespace {

// These have no destructors, since an endpoint may outlive static objects.
std::mutex locks_mutex;
List<BiasedLock> locks;

}  // namespace

BiasedLock::BiasedLock(bool shared) : shared_(shared || !os::can_fence_threads()) {
  [[maybe_unused]] static const int registered =
      pthread_atfork([] { locks_mutex.lock(); }, [] { locks_mutex.unlock(); }, bar_all_in_child);
  barred_.store(shared_);
  const std::lock_guard lock(locks_mutex);
  locks.push_back(*this);
}

BiasedLock::~BiasedLock() {
  const std::lock_guard lock(locks_mutex);
  unlink();
}

void BiasedLock::bar_all_in_child() {
  locks.for_each([](BiasedLock& lock) {
    lock.inherited_ = true;
    lock.barred_.store(true);
  });
  locks_mutex.unlock();
}

void BiasedLock::lock() {
  if (inherited_) {
    fail(Errc::invalid_argument, "this endpoint belongs to the parent process. Open a new one after a fork.");
  }
  if (mutex_.try_lock()) return;
  ++waiting_;
  mutex_.lock();
  --waiting_;
}

[[gnu::noinline]] void BiasedLock::enter_by_lock() {
  inside_.store(false, std::memory_order_release);
  lock();
  locked_ = true;
}

void BiasedLock::begin_visit() {
  lock();
  if (shared_) return;
  // After the fence, a caller either is seen to be inside or will see the bar.
  barred_.store(true);
  os::fence_threads();
  // The caller may share this core, and then only a sleep lets it finish.
  while (inside_.load(std::memory_order_acquire)) std::this_thread::sleep_for(std::chrono::microseconds(1));
}

bool BiasedLock::stuck() {
  for (int ms = 0; ms < 1000; ++ms) {
    if (const std::unique_lock held(mutex_, std::try_to_lock); held && (shared_ || !inside_.load()))
      return false;
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  return true;
}

void BiasedLock::end_visit() {
  barred_.store(shared_, std::memory_order_release);
  mutex_.unlock();
}

}  // namespace sennit::runtime
