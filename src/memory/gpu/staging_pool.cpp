#include "memory/gpu/staging_pool.hpp"

#include <bit>

#include "memory/gpu/driver.hpp"

namespace sennit::memory {
namespace {

// Pinning is by pages, so no two chunks may share one, whatever the page size.
constexpr std::size_t smallest_chunk = 64 * KiB;
// About 20 microseconds of PCIe 5, which is several times what it costs to start a copy.
constexpr std::size_t largest_chunk = MiB;

}  // namespace

Chunk::~Chunk() {
  unlink();
  for (const Pin& pin : pins_) {
    if (pin.driver != nullptr) pin.driver->unpin(memory_, pin.context);
  }
}

std::byte* Chunk::pinned_for(const Placement& device) {
  Pin& pin = pins_[device.kind == Kind::cuda ? 0 : 1];
  if (pin.driver == nullptr)
    pin = {device.driver, device.context, device.driver->pin(memory_, device.context)};
  return pin.address;
}

StagingPool::StagingPool(std::size_t limit)
    : chunk_size_(std::clamp(std::bit_floor(limit / 16), smallest_chunk, largest_chunk)),
      most_chunks_(std::max<std::size_t>(limit / 2 / chunk_size_, 1)),
      spare_windows_(most_chunks_ / depth) {}

Chunk* StagingPool::take(ChunkHolder& holder) {
  if (free_.empty()) {
    if (owned_.size() == most_chunks_) return nullptr;
    Owned fresh{{static_cast<std::byte*>(std::aligned_alloc(smallest_chunk, chunk_size_)), std::free}, {}};
    if (!fresh.memory) throw std::bad_alloc();
    fresh.chunk = std::make_unique<Chunk>(static_cast<ChunkHome&>(*this),
                                          MutableBytes(fresh.memory.get(), chunk_size_));
    give(*owned_.emplace_back(std::move(fresh)).chunk);
  }
  holder.unlink();
  holders_.push_back(holder);
  // The one used last is pinned already and may still be in the processor's cache.
  Chunk* chunk = free_.back();
  chunk->unlink();
  return chunk;
}

Chunk& StagingPool::seize(ChunkHolder& holder) {
  for (;;) {
    if (Chunk* chunk = take(holder)) return *chunk;
    ChunkHolder& oldest = *holders_.front();
    oldest.surrender();
    oldest.unlink();
  }
}

bool StagingPool::reserve_window() {
  if (spare_windows_ == 0) return false;
  --spare_windows_;
  return true;
}

}  // namespace sennit::memory
