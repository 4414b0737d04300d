#pragma once

#include <atomic>

#include "os/pager.hpp"
#include "os/poller.hpp"
#include "os/thread.hpp"

namespace sennit::runtime {

/// An endpoint's one thread, which is normally asleep. It greets new peers, and stands in for a program that
/// has stopped polling: within a millisecond if bytes are held back, a peer is joining or a peer has paged
/// it, soon with automatic progress, and otherwise within a fifth of a second.
class ProgressThread {
 public:
  class Client {
   public:
    enum class Served {
      done,
      busy,      ///< There is more to do.
      watching,  ///< The worker is armed with the signal.
    };

    /// Returns when to call it again at the latest.
    virtual os::Time greet(os::Time now) = 0;
    virtual void request_tick() = 0;
    /// The program has closed our descriptors. The thread ends after this call.
    virtual void on_descriptors_closed() = 0;
    /// Makes progress in the program's place. `spin` keeps polling for a moment after the last work.
    virtual Served serve(const os::Signal& signal, bool watch, bool spin) = 0;

   protected:
    ~Client() = default;
  };

  /// If it is `patient`, it looks less often at a program that keeps polling.
  ProgressThread(Client& client, bool automatic, bool patient)
      : client_(client), automatic_(automatic), patient_(patient) {}
  ProgressThread(const ProgressThread&) = delete;
  ProgressThread& operator=(const ProgressThread&) = delete;
  ~ProgressThread() { stop(); }

  /// `greeter` is readable when greet() has work, and `worker` when an armed worker has.
  void start(int greeter, int worker);
  void stop() noexcept;
  void set_automatic(bool automatic) {
    if (automatic_.exchange(automatic) != automatic) signal_.raise();
  }

  // These three are called under the lock.

  void note_poll() {
    add(polls_, 1);
    requests_.store(0, std::memory_order_relaxed);
  }

  void poll_soon() {
    add(requests_, 1);
    if (requests_.load(std::memory_order_relaxed) == 1) set_timer();
  }

  /// Takes back one poll_soon() made since the last poll.
  void cancel_poll_soon() {
    if (poll_is_wanted()) add(requests_, -1);
  }

  [[nodiscard]] const os::Signal& signal() const { return signal_; }
  [[nodiscard]] const os::Pager& pager() const { return pager_; }

  std::atomic<unsigned> sleepers{0};
  std::atomic<unsigned> joining{0};           ///< Connections that wait for the worker.
  std::atomic<os::Time> tick_due{os::never};  ///< A sleeping worker needs no tick before this.

 private:
  /// For a count that has one writer at a time.
  static void add(std::atomic<std::uint64_t>& count, int step) {
    count.store(count.load(std::memory_order_relaxed) + step, std::memory_order_relaxed);
  }

  void set_timer();
  void run(int greeter, int worker);
  void serve(bool watch);
  [[nodiscard]] bool poll_is_wanted() const { return requests_.load(std::memory_order_relaxed) > 0; }

  std::atomic<std::uint64_t> polls_{1};
  std::atomic<std::uint64_t> requests_{0};  ///< For a poll, since the last one.
  os::Time expiry_;                         ///< The timer's; under the lock.
  std::atomic<bool> stopping_{false};
  Client& client_;
  std::atomic<bool> automatic_;
  const bool patient_;
  Client::Served state_ = Client::Served::done;
  os::Signal signal_;
  os::Timer timer_;
  os::Pager pager_;
  os::Thread thread_;
};

}  // namespace sennit::runtime
