#pragma once

#include <poll.h>
#include <sys/epoll.h>

#include <array>
#include <cstdint>
#include <span>

#include "os/clock.hpp"
#include "os/descriptor.hpp"

namespace sennit::os {

class Watcher {
 public:
  /// `events` holds EPOLL* bits.
  virtual void on_ready(std::uint32_t events) = 0;

 protected:
  ~Watcher() = default;
};

/// A level-triggered set of descriptors. It is itself a descriptor, readable while any of them is ready.
class Poller {
 public:
  Poller();

  /// `watcher` may be null in a poller that is only slept on.
  void add(int descriptor, std::uint32_t events, Watcher* watcher);
  void change(int descriptor, std::uint32_t events, Watcher* watcher);
  /// Adds, changes or removes it, as the step from the events `before` to `after` needs.
  void update(int descriptor, std::uint32_t before, std::uint32_t after, Watcher* watcher);
  /// Safe from inside on_ready: events already fetched for that watcher are dropped.
  void remove(int descriptor, const Watcher* watcher) noexcept;

  /// Calls the watchers of ready descriptors, waiting up to `timeout_ms` for one. True if any was ready.
  bool dispatch(int timeout_ms = 0);

  /// It reports nothing afterwards.
  void close() noexcept { epoll_.reset(); }
  [[nodiscard]] int descriptor() const { return epoll_.get(); }

 private:
  Descriptor epoll_;
  std::array<epoll_event, 64> events_{};
  std::span<epoll_event> fetched_;
};

/// A descriptor that is readable from raise() until clear(). Any thread may raise it.
class Signal {
 public:
  Signal();
  void raise() const noexcept;
  void clear() const noexcept;
  [[nodiscard]] bool intact() const noexcept { return event_.intact(); }
  [[nodiscard]] int descriptor() const { return event_.get(); }

 private:
  Descriptor event_;
};

/// A descriptor that turns readable when a delay has passed. Starting it wakes nobody.
class Timer {
 public:
  Timer();
  /// Replaces an earlier delay or expiry.
  void start(std::chrono::microseconds delay) const noexcept;
  [[nodiscard]] bool take_expiry() const noexcept;
  [[nodiscard]] int descriptor() const { return timer_.get(); }

 private:
  Descriptor timer_;
};

/// Sleeps until a descriptor is ready, the deadline passes or a signal handler runs.
void sleep_on(std::span<pollfd> descriptors, Time deadline) noexcept;

}  // namespace sennit::os
