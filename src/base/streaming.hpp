// A copy whose stores go around the cache, straight to memory.
#pragma once

#if defined(__x86_64__)
#include <emmintrin.h>
#endif

#include "base/bytes.hpp"

namespace sennit {

/// Meanwhile it fetches `ahead`, which the processor cannot foresee, to the same length.
inline void stream_bytes(std::byte* to, const std::byte* from, std::size_t size,
                         [[maybe_unused]] const std::byte* ahead) {
#if defined(__x86_64__)
  if (size < 8 * cache_line) return copy_bytes(to, from, size);
  const std::size_t head = -reinterpret_cast<std::uintptr_t>(to) % cache_line;
  const std::size_t end = head + (size - head) / cache_line * cache_line;
  copy_bytes(to, from, head);
  for (std::size_t line = head; line < end; line += cache_line) {
    __builtin_prefetch(ahead + line, 0, 2);
    const auto* in = reinterpret_cast<const __m128i*>(from + line);
    auto* out = reinterpret_cast<__m128i*>(to + line);
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) _mm_stream_si128(out + i, _mm_loadu_si128(in + i));
  }
  copy_bytes(to + end, from + end, size - end);
#else
  copy_bytes(to, from, size);
#endif
}

/// Nothing else orders streamed stores before the one that reports them.
inline void finish_streaming() {
#if defined(__x86_64__)
  _mm_sfence();
#endif
}

}  // namespace sennit
