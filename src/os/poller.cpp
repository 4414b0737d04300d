#include "os/poller.hpp"

#include <sys/eventfd.h>
#include <sys/timerfd.h>

#include <algorithm>
#include <cerrno>

namespace sennit::os {
namespace {

void control(int epoll, int operation, int descriptor, std::uint32_t events, Watcher* watcher) {
  epoll_event event{.events = events, .data = {.ptr = watcher}};
  if (epoll_ctl(epoll, operation, descriptor, &event) == 0) return;
  if (errno == ENOSPC) fail(Errc::exhausted, "cannot watch a descriptor. Raise fs.epoll.max_user_watches.");
  throw_errno("watch a descriptor");
}

timespec to_timespec(std::chrono::nanoseconds duration) {
  constexpr std::int64_t second = 1'000'000'000;
  const std::int64_t left = std::max<std::int64_t>(duration.count(), 0);
  return {.tv_sec = left / second, .tv_nsec = left % second};
}

}  // namespace

Poller::Poller() : epoll_(Descriptor::open("create a poller", [] { return epoll_create1(EPOLL_CLOEXEC); })) {}

void Poller::add(int descriptor, std::uint32_t events, Watcher* watcher) {
  control(epoll_.get(), EPOLL_CTL_ADD, descriptor, events, watcher);
}

void Poller::change(int descriptor, std::uint32_t events, Watcher* watcher) {
  control(epoll_.get(), EPOLL_CTL_MOD, descriptor, events, watcher);
}

void Poller::update(int descriptor, std::uint32_t before, std::uint32_t after, Watcher* watcher) {
  if (after == before) return;
  if (after == 0) return remove(descriptor, watcher);
  control(epoll_.get(), before == 0 ? EPOLL_CTL_ADD : EPOLL_CTL_MOD, descriptor, after, watcher);
}

void Poller::remove(int descriptor, const Watcher* watcher) noexcept {
  if (epoll_.intact()) epoll_ctl(epoll_.get(), EPOLL_CTL_DEL, descriptor, nullptr);
  for (epoll_event& event : fetched_) {
    if (event.data.ptr == watcher) event.data.ptr = nullptr;
  }
}

bool Poller::dispatch(int timeout_ms) {
  const int count = epoll_wait(epoll_.get(), events_.data(), static_cast<int>(events_.size()), timeout_ms);
  if (count <= 0) return false;
  fetched_ = std::span(events_).first(static_cast<std::size_t>(count));
  for (const epoll_event& event : fetched_) {
    if (event.data.ptr != nullptr) static_cast<Watcher*>(event.data.ptr)->on_ready(event.events);
  }
  fetched_ = {};
  return true;
}

Signal::Signal()
    : event_(Descriptor::open("create an event", [] { return eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK); })) {}

// A write or a read must not reach a file that has taken the number since.
void Signal::raise() const noexcept {
  if (event_.intact()) eventfd_write(event_.get(), 1);
}

void Signal::clear() const noexcept {
  eventfd_t count = 0;
  if (event_.intact()) eventfd_read(event_.get(), &count);
}

Timer::Timer()
    : timer_(Descriptor::open("create a timer",
                              [] { return timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK); })) {}

void Timer::start(std::chrono::microseconds delay) const noexcept {
  const itimerspec setting{.it_value = to_timespec(delay)};
  timerfd_settime(timer_.get(), 0, &setting, nullptr);
}

bool Timer::take_expiry() const noexcept {
  eventfd_t count = 0;
  return timer_.intact() && eventfd_read(timer_.get(), &count) == 0;
}

void sleep_on(std::span<pollfd> descriptors, Time deadline) noexcept {
  const timespec timeout = to_timespec(deadline - now());
  ppoll(descriptors.data(), descriptors.size(), deadline == never ? nullptr : &timeout, nullptr);
}

}  // namespace sennit::os
