// For front ends whose arrays say that they are on a GPU, and on which stream their last work was queued.
#pragma once

#include <cstdint>

#include "memory/placement.hpp"

namespace sennit::memory {

/// Throws, saying why, unless a back end knows the address as device memory or as pinned host memory.
/// `claimed` is the vendor that the array names, or Kind::host if it names none.
void require_known(const void* address, Kind claimed);

/// Stands for all the streams of the memory's own context.
constexpr std::uintptr_t every_stream = 0;

/// Returns once the work that `stream` may have queued on that memory has ended, or throws. The default
/// streams, 1 and 2, are those of the calling thread.
void wait_for_stream(const void* address, std::uintptr_t stream);

}  // namespace sennit::memory
