#include "memory/copy_job.hpp"

#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <csignal>
#include <optional>
#include <utility>

#include "base/streaming.hpp"
#include "os/clock.hpp"

namespace sennit::memory {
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

void CopyList::add(const std::shared_ptr<const SharedRegion>& region, Copy copy) {
  if (regions.empty() || regions.back() != region) {
    regions.push_back(region);
    room_ = 0;
  }
  size += copy.size;
  while (copy.size > 0) {
    if (room_ == 0 || (writes && chunks.back().count == SharedRegion::max_ranges)) {
      chunks.push_back({region.get(), copies.size(), 0});
      room_ = chunk_size;
    }
    const std::size_t part = std::min(copy.size, room_);
    Copy* last = chunks.back().count == 0 ? nullptr : &copies.back();
    if (last != nullptr && last->to + last->size == copy.to && last->from + last->size == copy.from) {
      last->size += part;
    } else {
      copies.push_back({copy.to, copy.from, part});
      ++chunks.back().count;
    }
    copy = {copy.to + part, copy.from + part, copy.size - part};
    room_ -= part;
  }
}

CopyJob::CopyJob(std::shared_ptr<const CopyList> list)
    : list_(std::move(list)),
      claims_(Claims{0, static_cast<std::uint32_t>(list_->chunks.size())}),
      unfinished_(list_->chunks.size()) {}

bool CopyJob::step(End end) {
  Claims claims = claims_.load();
  if (claims.front == claims.back) return false;
  const CopyList::Chunk& chunk = list_->chunks[end == End::front ? claims.front : claims.back - 1];
  const auto copies = std::span(list_->copies).subspan(chunk.first, chunk.count);
  std::optional<SharedRegion::Write> write;
  if (list_->writes && !write.emplace(*chunk.region)) return false;
  const Claims left =
      end == End::front ? Claims{claims.front + 1, claims.back} : Claims{claims.front, claims.back - 1};
  if (!claims_.compare_exchange_strong(claims, left)) return true;

  if (write) {
    for (const Copy& copy : copies) write->name(copy.to, copy.size);
  }
  if ((write ? write->begin() : chunk.region->state()) == SharedRegion::State::open)
    copy_all(copies, list_->size >= least_to_stream);
  write.reset();
  if (const SharedRegion::State state = chunk.region->state(); state != SharedRegion::State::open) {
    found_.store(state, std::memory_order_relaxed);
    drop_unclaimed();
  }
  unfinished_.fetch_sub(1);
  return true;
}

bool CopyJob::advance() {
  // The other thread may have the last chunk, and need this core for it.
  if (!step(End::front) && !finished()) std::this_thread::yield();
  return finished();
}

std::size_t CopyJob::copied() const {
  const std::size_t chunks = list_->chunks.size();
  return chunks == 0 ? 0 : list_->size / chunks * (chunks - unfinished_.load());
}

void CopyJob::drop_unclaimed() {
  const Claims claims = claims_.exchange({0, 0});
  unfinished_.fetch_sub(claims.back - claims.front);
}

void CopyJob::stop() {
  drop_unclaimed();
  while (!finished()) std::this_thread::yield();
}

void CopyThread::join(const std::shared_ptr<CopyJob>& job) noexcept try {
  if (job->size() < least_to_share) return;
  if (!std::exchange(tried_, true)) start();
  if (!thread_.joinable()) return;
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

void CopyThread::run() {
  pthread_setname_np(pthread_self(), "sennit-copy");
  for (;;) {
    // Spin first: in a run of transfers, the next one comes sooner than a sleep and a wake-up would take.
    const os::Time until = os::now() + 50us;
    while (!wanted_.load() && os::now() < until) std::this_thread::yield();
    std::unique_lock lock(mutex_);
    wake_.wait(lock, [&] { return stopping_ || !jobs_.empty(); });
    if (stopping_) return;
    const std::shared_ptr<CopyJob> job = std::move(jobs_.front());
    jobs_.pop_front();
    wanted_.store(!jobs_.empty());
    lock.unlock();
    while (job->step(CopyJob::End::back)) {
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
