#pragma once

#include <atomic>
#include <mutex>
#include <thread>

#include "base/list.hpp"

namespace sennit::runtime {

/// Lets one thread at a time into an endpoint.
///
/// The program's calls enter. While it promises to make them one at a time, that costs two plain stores.
/// Any other thread visits, and pays for both with a fence on the whole process.
/// In the child of a fork every way in throws, since the endpoint's rings and sockets are the parent's.
class BiasedLock : public ListHook<> {
 public:
  explicit BiasedLock(bool shared);
  ~BiasedLock();

  void enter() {
    inside_.store(true, std::memory_order_relaxed);
    std::atomic_signal_fence(std::memory_order_seq_cst);
    if (barred_.load(std::memory_order_acquire)) [[unlikely]]
      enter_by_lock();
    note_holder(true);
  }

  /// Enters if that takes no mutex. Either way, leave_quickly() follows.
  bool enter_quickly() {
    inside_.store(true, std::memory_order_relaxed);
    std::atomic_signal_fence(std::memory_order_seq_cst);
    if (barred_.load(std::memory_order_acquire)) return false;
    note_holder(true);
    return true;
  }
  void leave_quickly() {
    note_holder(false);
    inside_.store(false, std::memory_order_release);
  }

  void leave() {
    note_holder(false);
    if (!locked_) [[likely]]
      return inside_.store(false, std::memory_order_release);
    locked_ = false;
    inside_.store(false, std::memory_order_release);
    mutex_.unlock();
  }

  class Visit {
   public:
    explicit Visit(BiasedLock& lock) : lock_(lock) {
      lock_.begin_visit();
      lock_.note_holder(true);
    }
    Visit(const Visit&) = delete;
    Visit& operator=(const Visit&) = delete;
    ~Visit() {
      lock_.note_holder(false);
      lock_.end_visit();
    }

   private:
    BiasedLock& lock_;
  };

  /// Whether this thread is inside. Only builds with assertions keep track.
  [[nodiscard]] bool held() const {
    return holder_.load(std::memory_order_relaxed) == std::this_thread::get_id();
  }
  /// From here on, the program may enter from several threads at once. Call it during a visit.
  void share() { shared_ = true; }
  /// Whether another thread waits to get in.
  [[nodiscard]] bool wanted() const { return waiting_.load(std::memory_order_relaxed) > 0; }
  /// Whether a call stays inside for a whole second. One does for ever if a signal's handler has interrupted
  /// it.
  bool stuck();

 private:
  void note_holder([[maybe_unused]] bool enters) {
#ifndef NDEBUG
    if (enters || held())
      holder_.store(enters ? std::this_thread::get_id() : std::thread::id(), std::memory_order_relaxed);
#endif
  }
  static void bar_all_in_child();
  void lock();
  void enter_by_lock();
  void begin_visit();
  void end_visit();

  std::atomic<bool> inside_{false};  ///< Means nothing once the lock is shared.
  /// Entering takes the mutex: there is a visitor, or the lock is shared. It is loaded right after the store
  /// to `inside_`, so it keeps out of that word.
  alignas(std::uint64_t) std::atomic<bool> barred_;
  bool locked_ = false;
  bool shared_;
  bool inherited_ = false;
  std::atomic<unsigned> waiting_{0};
  std::atomic<std::thread::id> holder_;
  std::mutex mutex_;
};

}  // namespace sennit::runtime
