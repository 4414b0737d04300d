#include "memory/gpu/copies.hpp"

#include <algorithm>

#include "memory/gpu/driver.hpp"

namespace sennit::memory {
namespace {

void* context_of(const Placement* end) {
  return end == nullptr || end->origin == Origin::pinned ? nullptr : end->context;
}

}  // namespace

Route::Route(const Placement* destination, const Placement* source)
    : driver((destination != nullptr ? destination : source)->driver),
      to(context_of(destination)),
      from(context_of(source)),
      staged(destination == nullptr || source == nullptr) {}

CopyQueue& Queues::on(const Route& route) {
  std::unique_ptr<CopyQueue>& queue = queues_[route];
  if (!queue) queue = route.driver->open_queue(route);
  return *queue;
}

std::vector<Move>& Copies::on(const Route& route) {
  for (auto& [known, moves] : gathered_) {
    if (known == route) return moves;
  }
  return gathered_.emplace_back(route, std::vector<Move>()).second;
}

void Copies::start(Queues& queues, Failure& failure) noexcept try {
  // Reserve first: if recording a started list threw, nobody would wait for it.
  running_.reserve(running_.size() + gathered_.size());
  for (auto& [route, moves] : gathered_) {
    if (moves.empty()) continue;
    CopyQueue& queue = queues.on(route);
    running_.emplace_back(&queue, queue.start(moves));
    moves.clear();
  }
} catch (const std::exception&) {
  note(failure);
}

bool Copies::finished(Failure& failure) noexcept {
  for (auto& [route, moves] : gathered_) moves.clear();
  for (; !running_.empty(); running_.pop_back()) {
    try {
      if (!running_.back().first->finished(running_.back().second)) return false;
    } catch (const std::exception&) {
      note(failure);
    }
  }
  return true;
}

void Copies::wait(Failure& failure) noexcept {
  spin_until([&] { return finished(failure); });
}

}  // namespace sennit::memory
