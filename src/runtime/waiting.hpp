// How a program's thread waits for one or more workers: spinning politely, then asleep.
#pragma once

#include <algorithm>
#include <functional>

#include "runtime/worker.hpp"

namespace sennit::runtime {

/// A thread that computes keeps the core for a whole time slice, so yielding to it would let one message pass
/// in each. This has a poller wait longer before its next yield, as long as that brings answers.
/// Threads that share it may lose each other's updates, which is harmless.
class Holdout {
 public:
  /// A poll has found work, after others that found none and with no yield between.
  void note_answer() {
    answers_.store(answers_.load(std::memory_order_relaxed) + 1, std::memory_order_relaxed);
  }
  /// True if a holdout starts.
  bool after_yield(os::Time before, os::Time after);
  bool goes_on(os::Time now);

 private:
  static constexpr std::chrono::microseconds silence{250};  ///< It ends a holdout.

  std::atomic<unsigned> answers_{0};  ///< Since the last yield.
  std::atomic<unsigned> answers_seen_{0};
  std::atomic<unsigned> tries_left_{0};
  std::atomic<os::Time> ends_{};
  std::atomic<os::Time> next_try_{};
};

/// Gives the core away when polls find nothing and another thread wants it.
class YieldPolicy {
 public:
  /// Call it outside every lock, after each poll. True if it has thought of yielding.
  bool after_poll(bool worked) {
    const unsigned idle = idle_.load(std::memory_order_relaxed);
    if (worked) {
      if (idle > 0) holdout_.note_answer();
      idle_.store(0, std::memory_order_relaxed);
      return false;
    }
    idle_.store(idle + 1, std::memory_order_relaxed);
    if (idle + 1 < patience_.load(std::memory_order_relaxed)) [[likely]]
      return false;
    yield();
    return true;
  }

  void never_yield() { allowed_.store(false, std::memory_order_relaxed); }
  void never_hold_out() { holds_out_.store(false, std::memory_order_relaxed); }

  [[nodiscard]] bool crowded() const { return patience_.load(std::memory_order_relaxed) < most_patience / 8; }

 private:
  static constexpr unsigned most_patience = 1024;
  void yield();

  // Threads that share these may lose each other's updates, which is harmless.
  std::atomic<bool> allowed_{true};
  std::atomic<bool> holds_out_{true};
  std::atomic<unsigned> idle_{0};
  std::atomic<unsigned> yields_{0};
  std::atomic<unsigned> patience_{most_patience};
  Holdout holdout_;
};

/// How long a wait spins before it sleeps. Where waking takes longer than that, two ends that answer each
/// other would sleep at every turn for good, so a sleep that was soon over makes the next waits spin longer.
class Spin {
 public:
  [[nodiscard]] std::chrono::nanoseconds time() const { return time_.load(std::memory_order_relaxed); }

  /// `waited` counts from the start of the spinning.
  void after_wake_up(std::chrono::nanoseconds waited) { set(waited < longest ? 2 * waited : time() / 2); }
  void after_timeout() { set(time() / 2); }
  void never_grow() { grows_.store(false, std::memory_order_relaxed); }

 private:
  void set(std::chrono::nanoseconds time) {
    if (grows_.load(std::memory_order_relaxed))
      time_.store(std::clamp(time, shortest, longest), std::memory_order_relaxed);
  }

  /// A sleep and a wake-up together cost about this much, on a good machine and on a busy virtual one.
  static constexpr std::chrono::nanoseconds shortest = std::chrono::microseconds(20);
  static constexpr std::chrono::nanoseconds longest = std::chrono::microseconds(250);

  std::atomic<std::chrono::nanoseconds> time_{shortest};
  std::atomic<bool> grows_{true};
};

/// The workers behind one thing that a program waits for, such as a completion queue.
class WaitSet {
 public:
  /// `shared`: the program may use it from several threads at once. interrupt() is always safe.
  explicit WaitSet(bool shared) : shared_(shared) {}

  /// Held while the set of workers, or a front end's list beside it, is used or changed.
  [[nodiscard]] std::unique_lock<std::mutex> lock() {
    return shared_ ? std::unique_lock(mutex_) : std::unique_lock<std::mutex>();
  }
  void add(Worker& worker);
  void remove(Worker& worker);

  /// Makes progress on every worker. It does not yield.
  bool progress();

  /// Makes progress until `ready()`, which is called outside every lock. False if the deadline came first.
  /// Once that has been true it is not called again, so it may take what it finds.
  /// With `interruptible` it also returns false after any sleep, so that the caller can look for signals.
  bool wait(os::Time deadline, const std::function<bool()>& ready, bool interruptible = false);
  /// Has every waiter look at its condition again, and makes descriptor() readable.
  void interrupt();

  /// A descriptor for the program's own event loop. It is made on first use.
  int descriptor();
  /// True if the program may now sleep on descriptor(); it must still check its condition after this.
  bool try_arm();

  YieldPolicy yield_policy;

 private:
  bool arm(const os::Signal& signal, std::vector<pollfd>& descriptors);
  /// True if `ready()` made the sleep needless.
  bool sleep(os::Time deadline, const std::function<bool()>& ready);

  struct Pollable {
    os::Poller poller;
    os::Signal signal;
  };

  const bool shared_;
  std::mutex mutex_;
  std::vector<Worker*> workers_;
  Spin spin_;

  std::mutex signals_mutex_;
  std::atomic<unsigned> listening_{0};  ///< Sleepers, and the pollable descriptor.
  std::list<os::Signal> sleeping_;
  std::list<os::Signal> spare_;
  std::unique_ptr<Pollable> pollable_;
};

}  // namespace sennit::runtime
