// Large copies to and from mapped regions.
#pragma once

#include <vector>

#include "base/recycled_vector.hpp"
#include "memory/shared_job.hpp"
#include "memory/shared_region.hpp"

namespace sennit::memory {

struct Copy {
  std::byte* to;
  const std::byte* from;
  std::size_t size;
};

/// The copies of one transfer, in chunks that each stay within one region.
class CopyList {
 public:
  /// What one thread copies in one go.
  static constexpr std::size_t chunk_size = 256 * KiB;

  struct Chunk {
    const SharedRegion* region;
    std::size_t first;
    std::size_t count;
  };

  explicit CopyList(bool writes) : writes(writes) {}
  void add(const std::shared_ptr<const SharedRegion>& region, Copy copy);

  const bool writes;  ///< To the regions, as opposed to from them.
  std::size_t size = 0;
  RecycledVector<Copy> copies;
  std::vector<Chunk> chunks;
  std::vector<std::shared_ptr<const SharedRegion>> regions;

 private:
  std::size_t room_ = 0;  ///< What the last chunk can still take.
};

/// One run through a list.
class CopyJob final : public SharedJob {
 public:
  explicit CopyJob(std::shared_ptr<const CopyList> list);

  bool step(End end) override;

  /// State::open, unless a region was closed before its last chunk.
  [[nodiscard]] SharedRegion::State found() const { return found_.load(std::memory_order_relaxed); }
  /// To within a chunk.
  [[nodiscard]] std::size_t copied() const;

 private:
  std::shared_ptr<const CopyList> list_;
  std::atomic<SharedRegion::State> found_{SharedRegion::State::open};
};

}  // namespace sennit::memory
