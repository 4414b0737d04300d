// For front ends whose arrays say that they are on a GPU, and on which stream their last work was queued.
#pragma once

#include <cstdint>
#include <memory>

#include "memory/placement.hpp"

namespace sennit::memory {

/// Throws, saying why, unless a back end knows the address as device memory or as pinned host memory.
/// `claimed` is the vendor that the array names, or Kind::host if it names none.
void require_known(const void* address, Kind claimed);

/// Stands for all the streams of the memory's own context. Beside it, 0 is the default stream of that
/// context, and 1 and 2 are those of the calling thread.
constexpr std::uintptr_t every_stream = UINTPTR_MAX;

/// A point in one of the program's streams.
class StreamMark {
 public:
  virtual ~StreamMark() = default;
  /// Whether the work before it has ended. Throws if that failed.
  virtual bool passed() = 0;
};

/// Marks the end of the work that `stream` may have queued on that memory. Null if there is none left: where
/// one mark cannot cover it, this waits. Throws, saying why, if it can do neither.
std::unique_ptr<StreamMark> mark_stream(const void* address, std::uintptr_t stream);
/// Returns once that work has ended.
void wait_for_stream(const void* address, std::uintptr_t stream);

}  // namespace sennit::memory
