#include "memory/gpu/copies.hpp"

#include <thread>

#include "memory/gpu/driver.hpp"

namespace sennit::memory {

CopyQueue& Queues::between(Side to, Side from) {
  const Placement& device = to.placement != nullptr ? *to.placement : *from.placement;
  const int direction = to.placement == nullptr ? 0 : from.placement == nullptr ? 1 : 2;
  std::unique_ptr<CopyQueue>& queue = queues_[{device.context, direction}];
  if (!queue) queue = device.driver->open_queue(device.context);
  return *queue;
}

void Copies::start(Queues& queues, Side to, Side from, std::size_t size) {
  // Reserve first: if recording a started copy threw, nobody would wait for that copy.
  if (running_.size() == running_.capacity()) running_.reserve(2 * running_.size() + 1);
  CopyQueue& queue = queues.between(to, from);
  running_.emplace_back(&queue, queue.start(to, from, size));
}

bool Copies::finished(Failure& failure) noexcept {
  for (; ended_ < running_.size(); ++ended_) {
    try {
      if (!running_[ended_].first->finished(running_[ended_].second)) return false;
    } catch (const std::exception&) {
      note(failure);
    }
  }
  running_.clear();
  ended_ = 0;
  return true;
}

void Copies::wait(Failure& failure) noexcept {
  for (unsigned tries = 1; !finished(failure); ++tries) {
    if (tries % 64 == 0) std::this_thread::yield();
  }
}

Pieces::Pieces(const Buffer& buffer) : buffer_(buffer), cursor_(buffer.segments, buffer.size) {
  if (buffer.placement != nullptr) known_ = *buffer.placement;
}

Piece Pieces::peek(std::size_t limit) {
  iovec next{};
  (void)cursor_.peek({&next, 1}, SIZE_MAX);
  auto* address = static_cast<std::byte*>(next.iov_base);
  const std::size_t size = std::min(next.iov_len, limit);
  if (!known_.holds(address, 1) && !locate(address, known_)) return {{address, nullptr}, size};
  if (known_.origin == Origin::mistaken) throw mistake(known_);
  // Memory that the driver would not describe has no size. The copy then reports the driver's error.
  if (known_.size == 0 || known_.holds(address, next.iov_len)) return {{address, &known_}, size};
  // A buffer may span two allocations only in CUDA's virtual memory, where the program places them.
  const auto inside = static_cast<std::size_t>(known_.base + known_.size - address);
  Placement beyond;
  if (known_.origin != Origin::virtual_memory || !locate(address + inside, beyond)) {
    fail(Errc::invalid_argument,
         "the buffer runs {} bytes past the end of its {} allocation. Check its size.", next.iov_len - inside,
         name(known_.kind));
  }
  return {{address, &known_}, std::min(size, inside)};
}

void Pieces::seek(std::size_t position) {
  if (position < this->position()) cursor_ = Cursor(buffer_.segments, buffer_.size);
  skip(position - this->position());
}

}  // namespace sennit::memory
