// A copy whose stores go around the cache, straight to memory.
#pragma once

#include "base/bytes.hpp"

namespace sennit {

/// Meanwhile it fetches `ahead`, which the processor cannot foresee, to the same length. Call
/// finish_streaming() before reporting the bytes.
inline void stream_bytes(std::byte* to, const std::byte* from, std::size_t size, const std::byte* ahead) {
  if (!can_stream || size < 8 * cache_line) return copy_bytes(to, from, size);
  const std::size_t head = -reinterpret_cast<std::uintptr_t>(to) % cache_line;
  const std::size_t end = head + (size - head) / cache_line * cache_line;
  copy_bytes(to, from, head);
  for (std::size_t line = head; line < end; line += cache_line) {
    __builtin_prefetch(ahead + line, 0, 2);
    stream_line(to + line, from + line);
  }
  copy_bytes(to + end, from + end, size - end);
}

}  // namespace sennit
