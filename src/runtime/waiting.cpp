#include "runtime/waiting.hpp"

#include <algorithm>

#include "os/thread.hpp"

namespace sennit::runtime {

using namespace std::chrono_literals;

bool Holdout::after_yield(os::Time before, os::Time after) {
  // A peer that needs this very core answers only once in each slice.
  const bool paid = answers_.exchange(0) >= 4;
  if (paid || after >= next_try_.load()) {
    tries_left_.store(8);
    next_try_.store(after + 1s);
  }
  const unsigned tries = tries_left_.load();
  const bool starts = after - before > 500us && tries > 0;
  if (starts) tries_left_.store(tries - 1);
  answers_seen_.store(0);
  ends_.store(starts ? after + silence : os::Time());
  return starts;
}

bool Holdout::goes_on(os::Time now) {
  if (ends_.load() == os::Time()) return false;
  if (const unsigned answers = answers_.load(); answers_seen_.exchange(answers) != answers)
    ends_.store(now + silence);
  return now < ends_.load();
}

[[gnu::noinline]] void YieldPolicy::yield() {
  const unsigned patience = patience_.load(std::memory_order_relaxed);
  const unsigned yields = yields_.load(std::memory_order_relaxed) + 1;
  yields_.store(yields, std::memory_order_relaxed);
  idle_.store(0, std::memory_order_relaxed);
  if (!allowed_.load(std::memory_order_relaxed)) return;
  // Right after a switch even the clock is slow to read, so a crowded core asks only now and then.
  if (patience == 1 && yields % 16 != 0) return std::this_thread::yield();
  const os::Time before = os::now();
  if (holdout_.goes_on(before)) return;
  std::this_thread::yield();
  const os::Time after = os::now();
  // A yield that nobody takes up returns at once, but on some virtual machines even that takes as long.
  const bool crowded = after - before > 2us && os::was_displaced();
  if (holds_out_.load(std::memory_order_relaxed) && holdout_.after_yield(before, crowded ? after : before))
    return patience_.store(most_patience, std::memory_order_relaxed);
  patience_.store(crowded ? std::max(1U, patience / 8) : std::min(2 * patience, most_patience),
                  std::memory_order_relaxed);
}

void WaitSet::add(Worker& worker) {
  const auto held = lock();
  if (std::ranges::count(workers_, &worker) > 0) return;
  if (pollable_) pollable_->poller.add(worker.descriptor(), EPOLLIN, nullptr);
  workers_.push_back(&worker);
  if (worker.settings().forces(Force::no_yielding)) yield_policy.never_yield();
  if (worker.settings().forces(Force::no_holdout)) yield_policy.never_hold_out();
  if (worker.settings().forces(Force::no_longer_spin)) spin_.never_grow();
  interrupt();
}

void WaitSet::remove(Worker& worker) {
  const auto held = lock();
  if (std::erase(workers_, &worker) == 0 || worker.inherited()) return;
  if (pollable_) pollable_->poller.remove(worker.descriptor(), nullptr);
  // This also makes the worker forget our signals.
  const Worker::Visit visit(worker);
}

bool WaitSet::progress() {
  const auto held = lock();
  bool worked = false;
  for (Worker* worker : workers_) {
    const Worker::Entry entry(*worker);
    worked |= worker->progress();
  }
  return worked;
}

bool WaitSet::wait(os::Time deadline, const std::function<bool()>& ready, bool interruptible) {
  os::Time last_work = {};
  for (unsigned polls = 0;; ++polls) {
    const bool worked = progress();
    if (ready()) return true;
    yield_policy.after_poll(worked);
    if (!worked && polls % 8 != 0) continue;
    const os::Time now = os::now();
    if (now >= deadline) {
      spin_.after_timeout();
      return false;
    }
    if (worked || polls == 0) last_work = now;
    if (now < last_work + spin_.time()) continue;
    if (sleep(deadline, ready)) return true;
    if (const os::Time woken = os::now(); woken < deadline) spin_.after_wake_up(woken - last_work);
    if (interruptible) deadline = {};
  }
}

bool WaitSet::arm(const os::Signal& signal, std::vector<pollfd>& descriptors) {
  return std::ranges::all_of(workers_, [&](Worker* worker) {
    const Worker::Entry entry(*worker);
    descriptors.push_back({worker->descriptor(), POLLIN});
    return worker->arm(signal);
  });
}

bool WaitSet::sleep(os::Time deadline, const std::function<bool()>& ready) {
  std::unique_lock signals(signals_mutex_);
  if (spare_.empty()) spare_.emplace_back();
  const auto signal = spare_.begin();
  sleeping_.splice(sleeping_.end(), spare_, signal);
  ++listening_;
  signals.unlock();

  std::vector<pollfd> descriptors{{signal->descriptor(), POLLIN}};
  std::vector<Worker*> counted;
  {
    const auto held = lock();
    if (!arm(*signal, descriptors)) deadline = {};
    counted = workers_;
    for (Worker* worker : counted) ++worker->sleepers();
  }
  const bool was_ready = deadline != os::Time() && ready();
  if (deadline != os::Time() && !was_ready) os::sleep_on(descriptors, deadline);
  {
    const auto held = lock();
    for (Worker* worker : workers_) {
      if (std::ranges::count(counted, worker) == 0) continue;
      --worker->sleepers();
      const Worker::Entry entry(*worker);
      worker->disarm(*signal);
    }
  }
  // A raise that came too late for this sleep only cuts the next one short.
  if (descriptors.front().revents != 0) signal->clear();
  signals.lock();
  --listening_;
  spare_.splice(spare_.end(), sleeping_, signal);
  return was_ready;
}

void WaitSet::interrupt() {
  if (listening_.load() == 0) return;
  const std::lock_guard signals(signals_mutex_);
  for (const os::Signal& signal : sleeping_) signal.raise();
  if (pollable_) pollable_->signal.raise();
}

int WaitSet::descriptor() {
  const auto held = lock();
  const std::lock_guard signals(signals_mutex_);
  if (!pollable_) {
    auto pollable = std::make_unique<Pollable>();
    pollable->poller.add(pollable->signal.descriptor(), EPOLLIN, nullptr);
    for (const Worker* worker : workers_) pollable->poller.add(worker->descriptor(), EPOLLIN, nullptr);
    pollable_ = std::move(pollable);
    ++listening_;
  }
  return pollable_->poller.descriptor();
}

bool WaitSet::try_arm() {
  descriptor();
  const auto held = lock();
  pollable_->signal.clear();
  for (Worker* worker : workers_) {
    const Worker::Entry entry(*worker);
    worker->disarm(pollable_->signal);
    // Work that completes nothing, such as a greeting, is no reason to keep the program awake.
    for (unsigned rounds = 0; worker->progress() || !worker->arm(pollable_->signal); ++rounds) {
      if (rounds == 16) return false;
    }
  }
  return true;
}

}  // namespace sennit::runtime
