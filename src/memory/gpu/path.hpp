// Which way a device buffer's bytes go, and why not a faster one.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string_view>

#include "memory/placement.hpp"

namespace sennit::memory {

/// The first failure of a transfer.
using Failure = std::optional<Error>;

/// Inside a catch block: keeps the exception in flight, unless an earlier one is kept.
inline void note(Failure& failure) noexcept {
  if (!failure) failure = current_error();
}

/// Up to this size the bytes travel inside frames, which is the fastest way, so there is no warning.
constexpr std::size_t small_transfer = 8 * KiB;

enum class Path : std::uint8_t {
  copy,    ///< One copy within this process.
  ipc,     ///< One copy through a mapping of another process's memory.
  nic,     ///< The NIC reaches the device.
  staged,  ///< Through pinned host memory.
  small,   ///< Through pinned host memory, and at most small_transfer bytes or injected.
};
inline constexpr std::array<Path, 5> all_paths{Path::copy, Path::ipc, Path::nic, Path::staged, Path::small};

std::string_view name(Path path);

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
  in_frame = 9,
};
constexpr Detour last_detour = Detour::in_frame;

/// The reason and the remedy, in two sentences.
std::string_view describe(Detour detour);

/// Whether device memory may, or must, be reached without passing through host memory.
enum class PeerToPeer : std::uint8_t {
  allowed,
  strict,    ///< A transfer that would be staged fails, unless it is small.
  required,  ///< Small ones too.
  disabled,
};

/// What is asked for, unless FI_HMEM_DISABLE_P2P overrides it.
PeerToPeer effective(PeerToPeer wanted);

/// Decides on a transfer that is about to be staged: warns, once for each reason, or returns the error that
/// it must end with. `detail` is the driver's error text, if there is one.
Failure permit_staging(PeerToPeer mode, Path path, Detour detour, std::string_view detail = {});

}  // namespace sennit::memory
