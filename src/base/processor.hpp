// What depends on the kind of processor. No other file asks which one it is.
#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <cstring>

#if defined(__x86_64__)
#include <cpuid.h>
#include <emmintrin.h>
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

/// A count that grows at least once a nanosecond, and may be cheaper than the clock. It can jump between
/// cores.
inline std::uint64_t ticks() {
#if defined(__x86_64__)
  return __builtin_ia32_rdtsc();
#else
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
#endif
}

/// Takes a line from other cores' caches, by a store to a byte of it that nobody reads. Every processor must
/// heed that, whereas some ignore a prefetch for writing.
inline void take_line(std::byte* unused) { *static_cast<volatile std::byte*>(unused) = std::byte{}; }

#if defined(__x86_64__)
constexpr bool can_stream = true;

/// Copies to a whole line, around the cache.
inline void stream_line(std::byte* to, const std::byte* from) {
  const auto* in = reinterpret_cast<const __m128i*>(from);
  auto* out = reinterpret_cast<__m128i*>(to);
#pragma GCC unroll 4
  for (int i = 0; i < 4; ++i) _mm_stream_si128(out + i, _mm_loadu_si128(in + i));
}

/// Nothing else orders such stores before the one that reports them.
inline void finish_streaming() { _mm_sfence(); }
#else
constexpr bool can_stream = false;
inline void stream_line(std::byte* to, const std::byte* from) { std::memcpy(to, from, cache_line); }
inline void finish_streaming() {}
#endif

/// Whether `rep movsb`, which both memcpy and the kernel use, would take the buffers for overlapping ones. It
/// compares only their places within a page, and is then up to twenty times slower if
/// string_copies_can_crawl.
constexpr bool string_copy_crawls(std::uintptr_t to, std::uintptr_t from) {
  const std::uintptr_t distance = (to - from) % 4096;
  return distance > 0 && distance < cache_line;
}

/// Measured on Zen 3 and Zen 4, which are AMD's family 19h.
inline const bool string_copies_can_crawl = [] {
#if defined(__x86_64__)
  unsigned signature = 0;
  unsigned vendor = 0;
  unsigned unused = 0;
  __get_cpuid(0, &unused, &vendor, &unused, &unused);
  __get_cpuid(1, &signature, &unused, &unused, &unused);
  return vendor == signature_AMD_ebx && (signature >> 8 & 0xf) + (signature >> 20 & 0xff) == 0x19;
#else
  return false;
#endif
}();

#if defined(__x86_64__) && !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)
inline const bool has_fast_strings = [] {
  constexpr unsigned enhanced_rep_movsb = 1U << 9;
  unsigned features = 0;
  unsigned unused = 0;
  return __get_cpuid_count(7, 0, &unused, &features, &unused, &unused) != 0 &&
         (features & enhanced_rep_movsb) != 0;
}();

/// In pieces so short that memcpy uses vector registers.
[[gnu::noinline]] inline void copy_in_pieces(char* to, const char* from, std::size_t size) {
  for (std::size_t at = 0; at < size; at += least_line_copy) {
    std::size_t piece = std::min(size - at, least_line_copy);
    asm("" : "+r"(piece));  // Knowing a bound, the compiler would use a string instruction itself.
    std::memcpy(to + at, from + at, piece);
  }
}

/// Copies a few KiB without first fetching what it overwrites from another core, as memcpy does at these
/// sizes, and avoids its crawl. False, with nothing copied, where memcpy is as fast.
inline bool copy_lines(void* to, const void* from, std::size_t size) {
  // memcpy leaves the string instruction at the size of the second-level cache.
  if (size < least_line_copy || size > 1 << 20 || !has_fast_strings) return false;
  if (string_copies_can_crawl &&
      string_copy_crawls(reinterpret_cast<std::uintptr_t>(to), reinterpret_cast<std::uintptr_t>(from))) {
    copy_in_pieces(static_cast<char*>(to), static_cast<const char*>(from), size);
    return true;
  }
  if (size > 32768) return false;
  asm volatile("rep movsb" : "+D"(to), "+S"(from), "+c"(size) : : "memory");
  return true;
}
#else
inline bool copy_lines(void* /*to*/, const void* /*from*/, std::size_t /*size*/) { return false; }
#endif

}  // namespace sennit
