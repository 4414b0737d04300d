// What depends on the kind of processor.
#pragma once

#include <cstddef>
#include <cstdint>

#if defined(__x86_64__)
#include <cpuid.h>
#endif

namespace sennit {

constexpr std::size_t cache_line = 64;
/// A shorter copy fetches each line that it overwrites.
constexpr std::size_t least_line_copy = 2048;

/// Tells the processor that this thread is spinning.
inline void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

/// Asks for a line that is about to be written, so that the store need not wait for another core.
inline void prefetch_for_write(const void* address) {
#if defined(__x86_64__)
  asm volatile("prefetchw %0" : : "m"(*static_cast<const char*>(address)));
#else
  __builtin_prefetch(address, 1);
#endif
}

#if defined(__x86_64__) && !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)
inline const bool has_fast_strings = [] {
  constexpr unsigned enhanced_rep_movsb = 1U << 9;
  unsigned features = 0;
  unsigned unused = 0;
  return __get_cpuid_count(7, 0, &unused, &features, &unused, &unused) != 0 &&
         (features & enhanced_rep_movsb) != 0;
}();

/// Copies a few KiB without first fetching what it overwrites from
/// another core, as memcpy does at these sizes. False, with nothing copied, where that would not be faster.
inline bool copy_lines(void* to, const void* from, std::size_t size) {
  // The instruction crawls where it could mistake the buffers for overlapping ones.
  const auto distance =
      (reinterpret_cast<std::uintptr_t>(to) - reinterpret_cast<std::uintptr_t>(from)) % 4096;
  if (size < least_line_copy || size > 32768 || (distance > 0 && distance < cache_line) || !has_fast_strings)
    return false;
  asm volatile("rep movsb" : "+D"(to), "+S"(from), "+c"(size) : : "memory");
  return true;
}
#else
inline bool copy_lines(void* /*to*/, const void* /*from*/, std::size_t /*size*/) { return false; }
#endif

}  // namespace sennit
