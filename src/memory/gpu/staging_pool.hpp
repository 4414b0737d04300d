// The pinned host memory through which device data is staged.
#pragma once

#include <array>
#include <cstdlib>
#include <memory>
#include <vector>

#include "base/list.hpp"
#include "memory/gpu/copies.hpp"

namespace sennit::memory {

class Chunk;

/// The pool or window that owns a chunk, and takes it back when a transfer is done with it.
class ChunkHome {
 public:
  virtual void give(Chunk& chunk) noexcept = 0;

 protected:
  ~ChunkHome() = default;
};

/// Host memory, not owned, that is pinned for each vendor when that vendor first copies to or from it.
class Chunk : public ListHook<> {
 public:
  Chunk(ChunkHome& home, MutableBytes memory) : home_(home), memory_(memory) {}
  ~Chunk();

  [[nodiscard]] MutableBytes memory() const { return memory_; }
  /// The address by which that device reaches the first byte. Throws if the memory cannot be pinned.
  std::byte* pinned_for(const Placement& device);
  /// Returns the chunk to its owner. Its copies must have ended.
  void go_home() noexcept {
    unlink();
    size = 0;
    home_.give(*this);
  }

  std::size_t size = 0;  ///< The bytes in use.
  Copies copies;

 private:
  struct Pin {
    Driver* driver = nullptr;
    void* context = nullptr;
    std::byte* address = nullptr;
  };

  ChunkHome& home_;
  MutableBytes memory_;
  std::array<Pin, 2> pins_;
};

/// A transfer that holds chunks of the pool.
class ChunkHolder : public ListHook<> {
 public:
  /// Returns every chunk to its owner, waiting for the device if need be, but never for a peer.
  virtual void surrender() = 0;

 protected:
  ~ChunkHolder() { unlink(); }
};

/// Grows on demand up to its limit. Half of that is for chunks of its own and half for windows. A transfer
/// that has no chunk can always get one, so a peer that stalls holds up nobody else.
class StagingPool final : ChunkHome {
 public:
  /// How many chunks one transfer has under way, and how many a window holds.
  static constexpr std::size_t depth = 4;

  explicit StagingPool(std::size_t limit);

  [[nodiscard]] std::size_t chunk_size() const { return chunk_size_; }

  /// Null if all are taken.
  Chunk* take(ChunkHolder& holder);
  /// Like take(), but if none is free, the transfers that have been idle longest must give theirs up.
  Chunk& seize(ChunkHolder& holder);

  bool reserve_window();
  void release_window() { ++spare_windows_; }

 private:
  struct Owned {
    std::unique_ptr<std::byte, decltype(&std::free)> memory;
    std::unique_ptr<Chunk> chunk;
  };

  void give(Chunk& chunk) noexcept override { free_.push_back(chunk); }

  std::size_t chunk_size_;
  std::size_t most_chunks_;
  std::size_t spare_windows_;
  List<Chunk> free_;
  List<ChunkHolder> holders_;
  std::vector<Owned> owned_;
};

}  // namespace sennit::memory
