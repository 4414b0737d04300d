// Open requests, in words.
#pragma once

#include "capi/core.hpp"

namespace sennit::capi {

/// "read of 16 MiB from peer decode-3, 0 bytes moved, waiting for the peer's bytes". It needs the lock.
std::string describe(Core& core, sennit_request& request);

inline std::uint64_t device_bytes(const engine::Statistics& counts,
                                  std::initializer_list<memory::Path> paths) {
  std::uint64_t sum = 0;
  for (const memory::Path path : paths) sum += counts.device_bytes[static_cast<std::size_t>(path)];
  return sum;
}

inline std::uint64_t device_direct_bytes(const engine::Statistics& counts) {
  return device_bytes(counts, {memory::Path::copy, memory::Path::ipc, memory::Path::nic});
}

inline std::uint64_t device_staged_bytes(const engine::Statistics& counts) {
  return device_bytes(counts, {memory::Path::staged, memory::Path::small});
}

}  // namespace sennit::capi
