// Staging on one host without a copy by the processor.
//
// A window is a few chunks that two processes have both mapped and pinned. The source's device fills one, the
// sink's device empties it, and frames pass each chunk from one end to the other.
#pragma once

#include <deque>
#include <memory>
#include <utility>

#include "memory/gpu/staging_pool.hpp"

namespace sennit::memory {

/// One bit for each chunk of a window.
using ChunkSet = std::uint8_t;
constexpr ChunkSet all_chunks = (1U << StagingPool::depth) - 1;

/// Either end of a window. Every chunk starts at the sink, which hands them over once it has mapped them.
class Window final : ChunkHome {
 public:
  /// The source's end. Throws if the memory cannot be made.
  explicit Window(std::size_t chunk_size);
  /// The sink's end. Closes the descriptor. Throws if it is not that of a window.
  explicit Window(int descriptor);
  ~Window();

  /// At the source, for lending to the sink.
  [[nodiscard]] int descriptor() const;

  /// Null unless one is idle at this end.
  Chunk* take();
  /// The peer has handed this chunk over, to be used at once. Null if it was not the peer's.
  Chunk* claim(unsigned index);
  /// The peer has handed these over, to be kept until needed. False if they were not all the peer's.
  bool accept(ChunkSet chunks);

  /// Hands a chunk in use to the peer, and returns its index.
  unsigned hand_over(Chunk& chunk);
  [[nodiscard]] ChunkSet idle() const { return idle_; }
  ChunkSet hand_over_idle() {
    away_ |= idle_;
    return std::exchange(idle_, 0);
  }

 private:
  struct Memory;

  void cut();
  [[nodiscard]] unsigned index_of(const Chunk& chunk) const;
  void give(Chunk& chunk) noexcept override { idle_ |= 1U << index_of(chunk); }

  std::unique_ptr<Memory> memory_;
  std::deque<Chunk> chunks_;
  ChunkSet idle_ = 0;
  ChunkSet away_ = 0;
};

}  // namespace sennit::memory
