// The part of the wire format that links know. docs/wire.md has the rules.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>

namespace sennit::wire {

static_assert(std::endian::native == std::endian::little, "the wire format is little-endian");

enum class Type : std::uint8_t {
  payload = 1,  ///< More bytes of the last frame that announced some. A link may cut or join these.
  credit,
  message,
  long_message,
  offer,
  fetch,
  data,
  exposed,
  done,
  retract,
  write,
  read,
  atomic,
  goodbye,
  device,  ///< Its flags are a DeviceFrame.
  receipt,
  query,
  mapping,
  first_private = 128,  ///< Types from here up belong to a link, and never reach the engine.
};

struct Header {
  std::uint32_t size;  ///< Of the body that follows.
  Type type;
  std::uint8_t flags;
  std::uint16_t link;  ///< The link's own; the engine writes 0 and ignores it.
};
static_assert(sizeof(Header) == 8);

/// Every link carries bodies of at least this size.
constexpr std::size_t guaranteed_body = 7168;
/// The most that a link may write to tell its peer where to pull a buffer from.
constexpr std::size_t max_ticket = 768;

}  // namespace sennit::wire
