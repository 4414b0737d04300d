// How a source tells a sink on its host where the bytes of a device buffer are.
//
// A ticket is a TicketHeader, perhaps a layout, and then grants, each followed by its spans. It covers as
// many of the buffer's next bytes as fit, and the sink asks for another if it needs more.
//
// A grant names a share: memory that the sink maps once, as a whole. A layout says how. It is a LayoutHeader
// and some of the share's extents, and a sink asks for those that no ticket has brought.
#pragma once

#include <array>

#include "memory/gpu/path.hpp"

namespace sennit::memory {

/// The vendor's name for an extent.
using IpcHandle = std::array<std::byte, 64>;

/// Random, and new after a fork. Process ids repeat across containers; these do not.
enum class ProcessToken : std::uint64_t {};
ProcessToken this_process();

/// An endpoint never uses one twice.
enum class ShareId : std::uint64_t { none = 0 };

constexpr std::uint8_t ticket_version = 2;

struct TicketHeader {
  std::uint8_t version = ticket_version;
  Detour detour = Detour::none;  ///< Why no grant follows, if none does.
  std::uint8_t has_layout = 0;   ///< That of the first grant, with its one extent.
  std::uint8_t more = 0;         ///< Further parts of the same list follow at once.
  std::uint32_t reserved = 0;
  ProcessToken process{};
};

struct Grant {
  ShareId share =
      ShareId::none;  ///< With none, only the owning process reaches it, for the reason in `detour`.
  std::uint32_t spans = 0;
  Kind kind = Kind::host;
  Detour detour = Detour::none;
  std::uint16_t reserved = 0;
};

struct Span {
  std::uint64_t address = 0;  ///< In the owning process.
  std::uint64_t size = 0;
};

struct LayoutHeader {
  ShareId share = ShareId::none;
  Span whole;
  std::uint64_t allocation = 0;  ///< Differs for later memory at the same address.
  std::uint32_t gpu = 0;         ///< Its PCI domain, bus, device and function, in 16, 8, 5 and 3 bits.
  std::uint32_t extents = 0;     ///< Of the share; 0 if it cannot be mapped.
  std::uint32_t first = 0;       ///< The number of the first extent that follows.
  std::uint32_t reserved = 0;
};

struct SharedExtent {
  enum class Method : std::uint32_t { handle = 1, descriptor = 2, fabric = 3 };
  std::uint64_t size = 0;
  Method method = Method::handle;
  std::uint32_t loan = 0;  ///< The number under which its descriptor is lent.
  IpcHandle handle{};
};

/// Of one layout. It bounds the descriptors that are in flight to a peer.
constexpr std::size_t most_extents = 32;

static_assert(sizeof(TicketHeader) == 16 && sizeof(Grant) == 16 && sizeof(Span) == 16 &&
              sizeof(LayoutHeader) == 48 && sizeof(SharedExtent) == 80);

}  // namespace sennit::memory
