#include "memory/path.hpp"

#include <cstdlib>

#include "base/log.hpp"
#include "base/text.hpp"

namespace sennit::memory {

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
             "ask cuMemCreate for a file descriptor handle.";
    case Detour::not_reachable:
      return "the destination's GPU cannot reach the source's memory. Check that both processes see both "
             "GPUs, and that these have peer access.";
  }
  return "";
}

PeerToPeer effective(PeerToPeer wanted) {
  const char* text = std::getenv("FI_HMEM_DISABLE_P2P");
  return text != nullptr && parse_switch(text).value_or(false) ? PeerToPeer::disabled : wanted;
}

Failure permit_staging(PeerToPeer mode, Detour detour, std::string_view detail) {
  const std::string_view reason = describe(detour);
  const auto text = [&] {
    return fmt::format("{}{}{}", reason, detail.empty() ? "" : " In detail: ", detail);
  };
  if (mode == PeerToPeer::required) {
    return make_error(
        Errc::unsupported,
        "FI_SENNIT_STRICT or FI_HMEM_P2P_REQUIRED forbids staging GPU data through host memory, "
        "and {}",
        text());
  }
  // Staging that was asked for is no fallback.
  static std::atomic<unsigned> warned{0};
  const unsigned bit = 1U << static_cast<unsigned>(detour);
  if (mode == PeerToPeer::allowed && (warned.fetch_or(bit) & bit) == 0) {
    warn_once(reason, "GPU data is staged through host memory, which is slower, because " + text());
  }
  return {};
}

}  // namespace sennit::memory
