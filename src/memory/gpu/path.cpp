#include "memory/gpu/path.hpp"

#include <cstdlib>

#include "base/log.hpp"
#include "base/text.hpp"

namespace sennit::memory {

std::string_view name(Path path) {
  constexpr std::array<std::string_view, all_paths.size()> names{"copy", "ipc", "nic", "staged", "small"};
  return names[static_cast<std::size_t>(path)];
}

std::string_view describe(Detour detour) {
  switch (detour) {
    case Detour::none:
      break;
    case Detour::disabled:
      return "peer-to-peer access is switched off at one end. Check FI_HMEM_DISABLE_P2P and "
             "FI_OPT_FI_HMEM_P2P.";
    case Detour::link:
      return "the link to the peer cannot reach GPU memory. That takes shared memory on one host, or a NIC "
             "with GPU-direct RDMA.";
    case Detour::host_memory:
      return "some of the bytes start or end in host memory. Keep both buffers on GPUs.";
    case Detour::other_vendor:
      return "one buffer is CUDA memory and the other ROCm memory. Keep both on one vendor's GPUs.";
    case Detour::managed:
      return "managed memory cannot be shared with another process. Allocate with cudaMalloc.";
    case Detour::pool:
      return "memory from a stream-ordered pool cannot be shared with another process. Allocate with "
             "cudaMalloc.";
    case Detour::not_exportable:
      return "the source's allocation cannot be shared with another process. Use cudaMalloc or hipMalloc, or "
             "ask cuMemCreate for a file descriptor or fabric handle.";
    case Detour::not_reachable:
      return "the destination's GPU cannot reach the source's memory. Check that both processes see both "
             "GPUs, and that these have peer access.";
    case Detour::in_frame:
      return "injected data and atomics always pass through host memory. Keep their buffers there.";
  }
  return "";
}

PeerToPeer effective(PeerToPeer wanted) {
  const char* text = std::getenv("FI_HMEM_DISABLE_P2P");
  return text != nullptr && parse_switch(text).value_or(false) ? PeerToPeer::disabled : wanted;
}

Failure permit_staging(PeerToPeer mode, Path path, Detour detour, std::string_view detail) {
  // Neither staging that the program asked for nor a small transfer deserves a warning.
  if (mode == PeerToPeer::disabled || (path == Path::small && mode != PeerToPeer::required)) return {};
  const auto reason = [&] {
    return fmt::format("{}{}{}", describe(detour), detail.empty() ? "" : " In detail: ", detail);
  };
  if (mode != PeerToPeer::allowed) {
    return make_error(Errc::unsupported, "{} forbids staging GPU data through host memory, and {}",
                      mode == PeerToPeer::strict ? "FI_SENNIT_STRICT" : "FI_HMEM_P2P_REQUIRED", reason());
  }
  static std::array<std::atomic<bool>, static_cast<std::size_t>(last_detour) + 1> warned{};
  if (!warned[static_cast<std::size_t>(detour)].exchange(true)) {
    warn_once(describe(detour),
              "GPU data is staged through host memory, which is slower, because " + reason());
  }
  return {};
}

}  // namespace sennit::memory
