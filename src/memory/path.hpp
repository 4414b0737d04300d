// Which way a device buffer's bytes go, and why not a faster one.
#pragma once

#include <cstdint>
#include <string_view>

#include "memory/copies.hpp"

namespace sennit::memory {

/// Why a transfer is staged. The values travel on the wire, so they never change.
enum class Detour : std::uint8_t {
  none = 0,
  disabled = 1,
  link = 2,
  host_memory = 3,
  other_vendor = 4,
  managed = 5,
  pool = 6,
  not_exportable = 7,
  not_reachable = 8,
};
constexpr Detour last_detour = Detour::not_reachable;

/// The reason and the remedy, in two sentences.
std::string_view describe(Detour detour);

/// Whether device memory may, or must, be reached without passing through host memory.
enum class PeerToPeer : std::uint8_t { allowed, required, disabled };

/// What is asked for, unless FI_HMEM_DISABLE_P2P overrides it.
PeerToPeer effective(PeerToPeer wanted);

/// Decides on a transfer that is about to be staged: warns, once for each reason, or returns the error that
/// it must end with. `detail` is the driver's own word, if there is one.
Failure permit_staging(PeerToPeer mode, Detour detour, std::string_view detail);

}  // namespace sennit::memory
