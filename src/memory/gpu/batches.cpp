#include "memory/gpu/batches.hpp"

namespace sennit::memory {
namespace {

/// Only a peer that stops, or a part that takes another path, keeps a batch waiting this long.
constexpr std::chrono::milliseconds longest_gathering{20};

std::recursive_mutex pulls_mutex;
List<Batches> all_batches;

}  // namespace

std::unique_lock<std::recursive_mutex> lock_pulls() { return std::unique_lock(pulls_mutex); }

void settle_pulls() noexcept {
  const auto lock = lock_pulls();
  all_batches.for_each([](Batches& batches) { batches.wait(); });
}

void settle_local_pulls() noexcept {
  const auto lock = lock_pulls();
  all_batches.for_each([](Batches& batches) {
    if (batches.local_) batches.wait();
  });
}

Batches::~Batches() {
  if (!listed_) return;
  const auto lock = lock_pulls();
  wait();
  unlink();
}

const std::shared_ptr<Batch>& Batches::open(bool local) {
  if (!std::exchange(listed_, true)) all_batches.push_back(*this);
  if (!open_) {
    running_.push_back(std::make_shared<Batch>());
    open_ = running_.back();
  }
  local_ |= local;
  added_at_ = std::chrono::steady_clock::now();
  return open_;
}

void Batches::start() noexcept {
  const auto lock = lock_pulls();
  if (const std::shared_ptr<Batch> batch = std::move(open_)) batch->copies.start(queues_, batch->failure);
}

bool Batches::progress(bool expected) noexcept {
  if (!listed_) return false;
  const auto lock = lock_pulls();
  if (open_ && (!expected || std::chrono::steady_clock::now() > added_at_ + longest_gathering)) start();
  for (; !running_.empty(); running_.pop_front()) {
    Batch& oldest = *running_.front();
    if (&oldest == open_.get() || !oldest.copies.finished(oldest.failure)) return true;
    oldest.ended = true;
  }
  local_ = false;
  return false;
}

void Batches::wait() noexcept {
  spin_until([&] { return !progress(false); });
}

}  // namespace sennit::memory
