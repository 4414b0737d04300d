// Where bytes lie within a page, so that the kernel's copies do not crawl (see base/processor.hpp).
//
// The kernel's buffers for a stream that has been drained start again at the start of a page. A program's
// buffers mostly start there too, or just behind, where an allocator has put its header: malloc and PyTorch
// start 16 and 64 bytes into a page. A copy that crawls doubles the latency.
#pragma once

#include <array>

#include "base/bytes.hpp"
#include "wire/header.hpp"

namespace sennit::transport::tcp {

constexpr std::size_t buffer_size = 256 * KiB;

/// Our own buffers start in mid-page, far from both.
struct alignas(4 * KiB) StreamBuffer {
  std::array<std::byte, 2 * KiB> unused;
  std::array<std::byte, buffer_size> bytes;
};

/// How many empty frames to send between `before` bytes of frames and a long payload from `source`.
constexpr std::size_t fillers_before_payload(std::size_t before, std::uintptr_t source) {
  // Behind the start of a usual receive buffer, and off the powers of two, on which a burst would stay.
  constexpr std::size_t least_start = 2 * cache_line + sizeof(wire::Header);
  std::size_t start = before;
  while (start < least_start || string_copy_crawls(start, source)) start += sizeof(wire::Header);
  return (start - before) / sizeof(wire::Header);
}

}  // namespace sennit::transport::tcp
