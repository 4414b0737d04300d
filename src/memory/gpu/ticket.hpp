// How a source tells a sink on its host where the bytes of a device buffer are.
//
// A ticket is a TicketHeader and then grants, each followed by its spans. It covers as many of the buffer's
// next bytes as fit, and the sink asks for another if it needs more.
#pragma once

#include <array>
#include <functional>
#include <optional>
#include <string>

#include "memory/gpu/path.hpp"

namespace sennit::memory {

/// A piece of device memory that another process maps as a whole.
struct Extent {
  std::uint64_t address = 0;  ///< In the process that owns it.
  std::uint64_t size = 0;
  std::uint64_t allocation = 0;
  bool operator==(const Extent&) const = default;
};

/// The vendor's name for an extent of plain memory.
using IpcHandle = std::array<std::byte, 64>;

/// Random, and new after a fork. Process ids repeat across containers; these do not.
enum class ProcessToken : std::uint64_t {};
ProcessToken this_process();

constexpr std::uint8_t ticket_version = 1;

struct TicketHeader {
  std::uint8_t version = ticket_version;
  Detour detour = Detour::none;  ///< Why no grant follows, if none does.
  std::array<std::uint8_t, 6> reserved{};
  ProcessToken process{};
};

struct Grant {
  enum class Method : std::uint8_t {
    local = 0,       ///< Only the owning process reaches it, for the reason in `detour`.
    handle = 1,      ///< Mapped by `handle`.
    on_request = 2,  ///< Mapped by a descriptor, which a sink that has no mapping yet asks for.
    descriptor = 3,  ///< Mapped by the descriptor lent as `loan`.
  };
  Extent extent;
  Kind kind = Kind::host;
  Method method = Method::local;
  Detour detour = Detour::none;
  std::uint8_t spans = 0;
  std::uint32_t loan = 0;
  IpcHandle handle{};
};

struct Span {
  std::uint64_t offset = 0;  ///< Within the extent.
  std::uint64_t size = 0;
};

static_assert(sizeof(TicketHeader) == 16 && sizeof(Grant) == 96 && sizeof(Span) == 16);

/// Hands a copy of a descriptor to the sink, and returns the number that it is collected by.
using Lend = std::function<std::optional<std::uint32_t>(int descriptor)>;

/// Writes an endpoint's tickets.
class Exporter {
 public:
  /// Covers the buffer from `position` on, and returns the ticket's size. `lend` is empty unless the sink has
  /// asked for descriptors. Throws if the buffer is not valid.
  std::size_t write(const Buffer& buffer, std::size_t position, const Lend& lend, MutableBytes ticket);
  /// A ticket that only says why there is none.
  static std::size_t refuse(Detour detour, MutableBytes ticket);

 private:
  struct Exported {
    Driver* driver = nullptr;
    Extent extent;
    IpcHandle handle{};
  };

  Grant grant(const Piece& piece, const Lend& lend);

  std::array<Exported, 64> exported_;
};

}  // namespace sennit::memory
