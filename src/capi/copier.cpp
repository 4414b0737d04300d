#include "capi/copier.hpp"

#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <csignal>

#include "base/streaming.hpp"
#include "os/clock.hpp"

namespace sennit::native {
namespace {

using namespace std::chrono_literals;

/// A smaller job is over before a sleeping thread has woken.
constexpr std::size_t least_to_share = MiB;
/// A transfer this large cannot stay in the cache, so its stores go around it and save reading the old bytes.
constexpr std::size_t least_to_stream = 32 * MiB;

void stream_all(std::span<const Copy> copies) {
  constexpr std::size_t page = 4 * KiB;
  constexpr std::size_t small = 4 * page;
  for (std::size_t i = 0; i < copies.size(); ++i) {
    // Finding a page takes longer than fetching a line, so that starts earlier still.
    const Copy& later = copies[std::min(i + 3, copies.size() - 1)];
    for (std::size_t at = 0; at < std::min(later.size, small); at += page) {
      __builtin_prefetch(later.from + at);
      __builtin_prefetch(later.to + at);
    }
    const bool jumps = copies[i].size <= small && i + 1 < copies.size();
    stream_bytes(copies[i].to, copies[i].from, copies[i].size,
                 jumps ? copies[i + 1].from : copies[i].from + 2 * page);
  }
  finish_streaming();
}

void copy_all(std::span<const Copy> copies, bool streams) {
  if (streams) return stream_all(copies);
  for (const Copy& copy : copies) copy_bytes(copy.to, copy.from, copy.size);
}

}  // namespace

Job::Job(std::shared_ptr<const Plan> plan)
    : plan_(std::move(plan)),
      claims_(Claims{0, static_cast<std::uint32_t>(plan_->chunks.size() - 1)}),
      unfinished_(plan_->chunks.size() - 1) {}

bool Job::step(End end) {
  Claims claims = claims_.load();
  Claims left{};
  do {
    if (claims.front == claims.back) return false;
    left = end == End::front ? Claims{claims.front + 1, claims.back} : Claims{claims.front, claims.back - 1};
  } while (!claims_.compare_exchange_weak(claims, left));
  const std::size_t* chunk = &plan_->chunks[end == End::front ? claims.front : left.back];
  const auto copies = std::span(plan_->copies).subspan(chunk[0], chunk[1] - chunk[0]);
  if (!plan_->mapping->while_open([&] { copy_all(copies, plan_->size >= least_to_stream); })) {
    failed_.store(true, std::memory_order_relaxed);
    drop_unclaimed();
  }
  unfinished_.fetch_sub(1);
  return true;
}

void Job::drop_unclaimed() {
  const Claims claims = claims_.exchange({0, 0});
  unfinished_.fetch_sub(claims.back - claims.front);
}

void Job::stop() {
  drop_unclaimed();
  while (!finished()) std::this_thread::yield();
}

void Copier::offer(const std::shared_ptr<Job>& job) {
  if (job->plan().size < least_to_share) return;
  if (!std::exchange(tried_, true)) start();
  if (!thread_.joinable()) return;
  {
    const std::lock_guard lock(mutex_);
    jobs_.push_back(job);
  }
  wanted_.store(true);
  wake_.notify_one();
}

void Copier::start() {
  cpu_set_t cores;
  if (sched_getaffinity(0, sizeof cores, &cores) == 0 && CPU_COUNT(&cores) < 2) return;
  // The program's signals are for its own threads.
  sigset_t all;
  sigset_t before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  try {
    thread_ = std::thread([this] { run(); });
  } catch (const std::exception&) {
    // Whoever makes progress then copies all of it.
  }
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
}

void Copier::run() {
  pthread_setname_np(pthread_self(), "sennit-copy");
  for (;;) {
    // The next of a run of transfers comes sooner than a sleep and a wake-up would take.
    const os::Time until = os::now() + 50us;
    while (!wanted_.load() && os::now() < until) std::this_thread::yield();
    std::unique_lock lock(mutex_);
    wake_.wait(lock, [&] { return stopping_ || !jobs_.empty(); });
    if (stopping_) return;
    const std::shared_ptr<Job> job = std::move(jobs_.front());
    jobs_.pop_front();
    wanted_.store(!jobs_.empty());
    lock.unlock();
    while (job->step(Job::End::back)) {
    }
  }
}

void Copier::stop() noexcept {
  if (!thread_.joinable()) return;
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  wake_.notify_one();
  thread_.join();
  jobs_.clear();
}

}  // namespace sennit::native
