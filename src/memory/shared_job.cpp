#include "memory/shared_job.hpp"

#include <pthread.h>
#include <sched.h>

#include <csignal>
#include <utility>

#include "base/bytes.hpp"
#include "os/clock.hpp"

namespace sennit::memory {
namespace {

using namespace std::chrono_literals;

/// A smaller job is over before a sleeping thread has woken.
constexpr std::size_t least_to_share = MiB;

}  // namespace

void SharedJob::set_chunks(std::size_t count) {
  claims_.store({0, static_cast<std::uint32_t>(count)}, std::memory_order_relaxed);
  unfinished_.store(count, std::memory_order_relaxed);
}

bool SharedJob::claim(Claims seen, End end) {
  return claims_.compare_exchange_strong(
      seen, end == End::front ? Claims{seen.front + 1, seen.back} : Claims{seen.front, seen.back - 1});
}

void SharedJob::finish(bool succeeded) {
  if (!succeeded) drop_unclaimed();
  unfinished_.fetch_sub(1);
}

bool SharedJob::advance() {
  // The other thread may have the last chunk, and need this core for it.
  if (!step(End::front) && unfinished() > 0) std::this_thread::yield();
  return unfinished() == 0;
}

void SharedJob::drop_unclaimed() {
  const Claims claims = claims_.exchange({0, 0});
  unfinished_.fetch_sub(claims.back - claims.front);
}

void SharedJob::stop() {
  drop_unclaimed();
  while (unfinished() > 0) std::this_thread::yield();
}

void CopyThread::join(const std::shared_ptr<SharedJob>& job, std::size_t size) noexcept try {
  if (size < least_to_share) return;
  if (!std::exchange(tried_, true)) start();
  if (!thread_.joinable()) return;
  keep_off_this_core();
  {
    const std::lock_guard lock(mutex_);
    jobs_.push_back(job);
  }
  wanted_.store(true);
  wake_.notify_one();
} catch (const std::exception&) {
  // Whoever makes progress then copies all of it.
}

void CopyThread::start() {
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

// If no core is idle at that moment, the kernel wakes a thread on its waker's, where it would not help.
void CopyThread::keep_off_this_core() {
  const int core = sched_getcpu();
  cpu_set_t others;
  if (std::exchange(avoided_core_, core) == core || core < 0 ||
      sched_getaffinity(0, sizeof others, &others) != 0)
    return;
  CPU_CLR(core, &others);
  if (CPU_COUNT(&others) > 0) pthread_setaffinity_np(thread_.native_handle(), sizeof others, &others);
}

void CopyThread::run() {
  pthread_setname_np(pthread_self(), "sennit-copy");
  for (;;) {
    // Spin first: in a run of transfers, the next one comes sooner than a sleep and a wake-up would take.
    const os::Time until = os::now() + 50us;
    while (!wanted_.load() && os::now() < until) std::this_thread::yield();
    std::unique_lock lock(mutex_);
    wake_.wait(lock, [&] { return stopping_ || !jobs_.empty(); });
    if (stopping_) return;
    const std::shared_ptr<SharedJob> job = std::move(jobs_.front());
    jobs_.pop_front();
    wanted_.store(!jobs_.empty());
    lock.unlock();
    while (job->step(SharedJob::End::back)) {
    }
  }
}

void CopyThread::stop() noexcept {
  tried_ = true;
  if (!thread_.joinable()) return;
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  wake_.notify_one();
  thread_.join();
  jobs_.clear();
}

}  // namespace sennit::memory
