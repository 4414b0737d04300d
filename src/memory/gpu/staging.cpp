#include "memory/gpu/staging.hpp"

#include <algorithm>

namespace sennit::memory {
namespace {

/// Even a transfer that would fit one chunk is split, so that copying and sending overlap.
std::size_t step_for(std::size_t size) {
  return std::max(round_up(size / StagingPool::depth, 4 * KiB), 128 * KiB);
}

}  // namespace

Outflow::Outflow(Stage& stage, const Buffer& from, Window* window)
    : stage_(stage), window_(window), places_(stage.atlas), pieces_(from, places_), size_(from.size) {}

void Outflow::prefetch() noexcept try {
  while (!failure_ && !all_started() && held_ < StagingPool::depth) {
    Chunk* chunk = window_ != nullptr ? window_->take() : stage_.pool.take(*this);
    if (chunk == nullptr) return;
    fill(*chunk);
  }
} catch (const std::exception&) {
  note(failure_);
}

Bytes Outflow::ready() noexcept {
  prefetch();
  try {
    if (window_ == nullptr && held_ == 0 && !failure_ && !all_started()) {
      // Another transfer may seize this chunk as soon as we return, so its copy is waited for here.
      fill(stage_.pool.seize(*this));
      chunks_.front()->copies.wait(failure_);
    }
  } catch (const std::exception&) {
    note(failure_);
  }
  Chunk* front = chunks_.front();
  if (front == nullptr || !front->copies.finished(failure_) || failure_) return {};
  return front->memory().first(front->size).subspan(sent_of_front_);
}

void Outflow::consume(std::size_t size) noexcept {
  sent_ += size;
  sent_of_front_ += size;
  if (sent_of_front_ < chunks_.front()->size) return;
  sent_of_front_ = 0;
  --held_;
  chunks_.front()->go_home();
}

unsigned Outflow::hand_over() noexcept {
  Chunk& chunk = *chunks_.pop_front();
  --held_;
  sent_ += chunk.size;
  return window_->hand_over(chunk);
}

// The bytes are still in the buffer, so they can be copied again later.
void Outflow::surrender() {
  if (before_surrender) before_surrender();
  release();
}

void Outflow::release() noexcept {
  while (Chunk* chunk = chunks_.front()) {
    chunk->copies.wait(failure_);
    chunk->go_home();
  }
  held_ = sent_of_front_ = 0;
  pieces_.seek(sent_);
}

void Outflow::fill(Chunk& chunk) {
  chunks_.push_back(chunk);
  ++held_;
  const std::size_t size = std::min({step_for(size_), chunk.memory().size(), pieces_.left()});
  while (chunk.size < size) {
    const Piece piece = pieces_.peek(size - chunk.size);
    if (piece.allocation == nullptr) {
      copy_bytes(chunk.memory().data() + chunk.size, piece.address, piece.size);
    } else {
      const Placement& device = piece.allocation->placement;
      std::byte* to = chunk.pinned_for(device) + chunk.size;
      chunk.copies.on({nullptr, &device}).push_back({to, piece.address, piece.size});
    }
    pieces_.skip(piece.size);
    chunk.size += piece.size;
  }
  chunk.copies.start(stage_.queues, failure_);
}

Inflow::Inflow(Stage& stage, const Buffer& into)
    : stage_(stage),
      places_(stage.atlas),
      pieces_(into, places_),
      step_(std::min(step_for(into.size), stage.pool.chunk_size())),
      left_(into.size) {}

Inflow::~Inflow() {
  if (open_ != nullptr) std::exchange(open_, nullptr)->go_home();
  surrender();
}

void Inflow::write(Bytes bytes) noexcept {
  while (!bytes.empty()) {
    const MutableBytes to = room();
    if (to.empty()) break;
    const std::size_t size = std::min(to.size(), bytes.size());
    copy_bytes(to.data(), bytes.data(), size);
    filled(size);
    bytes = bytes.subspan(size);
  }
  left_ -= bytes.size();
}

MutableBytes Inflow::room() noexcept {
  if (open_ == nullptr && left_ > 0) {
    if (!idle() && held_ >= StagingPool::depth) {
      chunks_.front()->copies.wait(failure_);
      idle();
    }
    try {
      if (!failure_) open_ = &stage_.pool.seize(*this);
    } catch (const std::exception&) {
      note(failure_);
    }
  }
  if (open_ == nullptr) return {};
  return open_->memory().subspan(open_->size, std::min(step_ - open_->size, left_));
}

void Inflow::filled(std::size_t size) noexcept {
  open_->size += size;
  left_ -= size;
  if (open_->size == step_ || left_ == 0) flush();
}

void Inflow::adopt(Chunk& chunk, std::size_t size) noexcept {
  flush();
  chunk.size = size;
  left_ -= size;
  empty(chunk);
}

bool Inflow::idle() noexcept {
  while (Chunk* chunk = chunks_.front()) {
    if (!chunk->copies.finished(failure_)) return false;
    --held_;
    chunk->go_home();
  }
  return true;
}

void Inflow::surrender() noexcept {
  flush();
  while (!idle()) chunks_.front()->copies.wait(failure_);
}

void Inflow::flush() noexcept {
  if (open_ != nullptr) empty(*std::exchange(open_, nullptr));
}

void Inflow::empty(Chunk& chunk) noexcept try {
  chunks_.push_back(chunk);
  ++held_;
  for (std::size_t done = 0; done < chunk.size && !failure_;) {
    const Piece piece = pieces_.peek(chunk.size - done);
    if (piece.allocation == nullptr) {
      copy_bytes(piece.address, chunk.memory().data() + done, piece.size);
    } else {
      const Placement& device = piece.allocation->placement;
      const std::byte* from = chunk.pinned_for(device) + done;
      chunk.copies.on({&device, nullptr}).push_back({piece.address, from, piece.size});
    }
    pieces_.skip(piece.size);
    done += piece.size;
  }
  chunk.copies.start(stage_.queues, failure_);
} catch (const std::exception&) {
  note(failure_);
}

Failure download(Stage& stage, const Buffer& from, std::byte* to) noexcept {
  Outflow flow(stage, from);
  while (flow.left() > 0 && !flow.failure()) {
    const Bytes bytes = flow.ready();
    if (bytes.empty()) continue;
    to = std::ranges::copy(bytes, to).out;
    flow.consume(bytes.size());
  }
  return flow.failure();
}

Failure upload(Stage& stage, const Buffer& into, const std::byte* from) noexcept {
  Inflow flow(stage, into);
  flow.write({from, into.size});
  flow.wait();
  return flow.failure();
}

}  // namespace sennit::memory
