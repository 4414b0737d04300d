// What two ofi links say to each other. docs/nics.md is the specification; Offer::version covers all of it.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <tuple>

#include "base/bytes.hpp"
#include "wire/header.hpp"

namespace sennit::transport::ofi {

constexpr std::size_t max_rails = 8;

/// Chosen at random by the end that receives it back, to tell its peers and their connections apart.
enum class Token : std::uint64_t {};

/// A lower provider's name for an endpoint.
struct Address {
  std::uint32_t size = 0;
  std::array<std::byte, 84> bytes{};

  bool operator<(const Address& other) const {
    return std::tie(size, bytes) < std::tie(other.size, other.bytes);
  }
};

/// In the greeting, cut after the last rail.
struct Offer {
  struct Rail {
    std::uint32_t network = 0;  ///< A hash of the fabric's name.
    std::uint32_t packet_size = 0;
    Address address;
  };
  static constexpr std::uint16_t current_version = 3;

  std::uint16_t version = current_version;
  std::uint8_t endpoint_type = 0;
  std::uint8_t rail_count = 0;
  std::uint32_t protocol = 0;
  std::uint32_t address_format = 0;
  std::array<char, 36> family{};
  std::array<Rail, max_rails> rails{};  ///< The nearest first.

  [[nodiscard]] std::size_t size() const { return offsetof(Offer, rails) + rail_count * sizeof(Rail); }
};

/// All that travels on the socket.
struct Record {
  enum class Kind : std::uint32_t {
    hello = 1,  ///< The first record, with the sender's token.
    verdict,    ///< The second: whether a packet came through.
    query,      ///< Asks for a status.
    status,     ///< So many packets have `arrived`, and those below `limit` may be sent.
    farewell,   ///< The last status: the sender has closed, after it has `sent` so many.
    heartbeat,  ///< Says nothing.
  };
  Kind kind{};
  std::uint32_t arrived = 0;
  std::uint32_t limit = 0;
  std::uint32_t refused = 0;  ///< In a hello or a verdict: not zero if `reason` says why the NIC is no use.
  Token token{};
  std::uint32_t sent = 0;
  std::array<char, 228> reason{};
};
static_assert(sizeof(Record) == 256);

/// Counts and limits are sequence numbers, which wrap.
struct PacketHeader {
  enum class Kind : std::uint32_t {
    frames = 1,  ///< Frames follow, each padded to 8 bytes. Only these packets take credit.
    credit,
    ask,  ///< Asks for a credit packet once `sequence` packets have arrived.
  };
  Token token;
  Kind kind;
  std::uint32_t sequence;
  std::uint32_t arrived;
  std::uint32_t limit;
};
static_assert(sizeof(PacketHeader) == 24);

/// The most packets that may be on their way to one peer.
constexpr std::uint32_t max_window = 64;
constexpr std::size_t packet_overhead = sizeof(PacketHeader) + sizeof(wire::Header);

/// The link's own frames, from sink to source unless stated.
namespace notice {
constexpr auto introduce = wire::Type{128};  ///< The sink is about to read over a pair of rails.
constexpr auto welcome = wire::Type{129};    ///< The source is ready for that.
constexpr auto turn_away = wire::Type{130};  ///< The source cannot be. It may follow a welcome.
constexpr auto finished = wire::Type{131};   ///< The sink has read all that it wants of an exposure.
}  // namespace notice

struct Introduction {
  Token token{};
  std::uint16_t sink_rail = 0;
  std::uint16_t source_rail = 0;
  Address address;
  std::uint32_t unused = 0;
};

/// A ticket is this head, the size of each segment as 8 bytes, and then for each rail a TicketRail and a
/// Place for each segment.
struct TicketHead {
  std::uint64_t serial;  ///< What the exposure's guard word holds until it is withdrawn.
  std::uint32_t slot;
  std::uint8_t segments;
  std::uint8_t rails;
  std::uint16_t wants_finished;  ///< Not zero if the source asks for notice::finished, with this head.
};

/// Remote memory as its owner's NIC knows it: by a virtual address or by an offset.
struct Place {
  std::uint64_t address;
  std::uint64_t key;
};

struct TicketRail {
  std::uint64_t rail;
  Place guard;
};

constexpr std::size_t max_segments = 32;

constexpr std::size_t ticket_size(std::size_t segments, std::size_t rails) {
  return sizeof(TicketHead) + segments * sizeof(std::uint64_t) +
         rails * (sizeof(TicketRail) + segments * sizeof(Place));
}

}  // namespace sennit::transport::ofi
