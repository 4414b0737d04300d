#pragma once

#include <atomic>
#include <thread>

#include "os/poller.hpp"

namespace sennit::api {

/// An endpoint's one thread, which is normally asleep. It greets new peers, and stands in for a program that
/// has stopped polling: within a millisecond if bytes are held back or a peer is joining, soon with automatic
/// progress, and otherwise within a fifth of a second.
class Background {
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
    /// Makes progress in the program's place. `spin` keeps polling for a moment after the last work.
    virtual Served serve(const os::Signal& signal, bool watch, bool spin) = 0;

   protected:
    ~Client() = default;
  };

  Background(Client& client, bool automatic) : client_(client), automatic_(automatic) {}
  Background(const Background&) = delete;
  Background& operator=(const Background&) = delete;
  ~Background() { stop(); }

  /// `greeter` is readable when greet() has work, and `worker` when an armed worker has.
  void start(int greeter, int worker);
  void stop() noexcept;

  // These two are called under the gate.

  void note_poll() { polls_.store(polls_.load(std::memory_order_relaxed) + 1, std::memory_order_relaxed); }

  void poll_soon() {
    const std::uint64_t polls = polls_.load(std::memory_order_relaxed);
    if (wanted_at_.load(std::memory_order_relaxed) != polls) request_poll(polls);
  }

  [[nodiscard]] const os::Signal& signal() const { return signal_; }

  std::atomic<unsigned> sleepers{0};
  std::atomic<unsigned> joining{0};      ///< Connections that wait for the worker.
  std::atomic<bool> wants_ticks{false};  ///< A deadline is running.

 private:
  void request_poll(std::uint64_t polls);
  void run(int greeter, int worker);
  bool flush_is_due();
  void serve(bool watch);
  [[nodiscard]] bool poll_is_wanted() const { return wanted_at_.load() == polls_.load(); }

  std::atomic<std::uint64_t> polls_{1};
  std::atomic<std::uint64_t> wanted_at_{0};  ///< The count of polls when one was last asked for.
  std::atomic<bool> timing_{false};          ///< The timer runs.
  std::atomic<std::uint64_t> timed_at_{0};   ///< The count of polls when it was started.
  std::atomic<bool> stopping_{false};
  Client& client_;
  const bool automatic_;
  Client::Served state_ = Client::Served::done;
  os::Signal signal_;
  os::Timer timer_;
  std::thread thread_;
};

}  // namespace sennit::api
