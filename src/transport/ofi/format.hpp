// What two ofi links say to each other. docs/nics.md has the rules; Inventory::version covers all of it.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <string_view>
#include <tuple>

#include "base/bytes.hpp"
#include "wire/header.hpp"

namespace sennit::transport::ofi {

/// The most NICs that an inventory names, and that one transfer uses.
constexpr std::size_t max_rails = 8;
constexpr std::size_t max_nics = 64;

/// Chosen at random by the end that receives it back, to tell its peers and their connections apart.
enum class Token : std::uint64_t {};

/// A lower provider's name for an endpoint.
struct Address {
  std::uint32_t size = 0;
  std::array<std::byte, 84> bytes{};

  bool operator<(const Address& other) const {
    return std::tie(size, bytes) < std::tie(other.size, other.bytes);
  }
  bool operator==(const Address&) const = default;
};

/// In the greeting, cut after the last rail.
struct Inventory {
  struct Rail {
    std::uint32_t network = 0;  ///< A hash of the fabric's name and of the IP network, if any.
    std::uint32_t packet_size = 0;
    Address address;
  };
  static constexpr std::uint16_t current_version = 4;

  std::uint16_t version = current_version;
  std::uint8_t endpoint_type = 0;
  std::uint8_t rail_count = 0;
  std::uint32_t protocol = 0;
  std::uint32_t address_format = 0;
  std::array<char, 36> family{};
  std::array<Rail, max_rails> rails{};  ///< The nearest NIC of each network, the nearest first.

  [[nodiscard]] std::size_t size() const { return offsetof(Inventory, rails) + rail_count * sizeof(Rail); }
};

/// One of an endpoint's NICs.
struct NicName {
  std::uint32_t number;
  std::uint32_t network;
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
    detour,     ///< The sender has left its NIC for the socket, for that `reason`.
    packet,     ///< A packet of `sent` bytes follows.
    propose,    ///< The leader tries `nic`, in the trial with the number `sent`. `arrived` is the follower's
                ///< turn.
    accept,     ///< The follower is ready for that trial.
    resume,     ///< The leader has moved to the NICs of the last trial.
  };
  Kind kind{};
  std::uint32_t arrived = 0;
  std::uint32_t limit = 0;
  std::uint32_t refused = 0;  ///< In a hello, a verdict or an accept: not zero if the NIC is no use.
  Token token{};
  std::uint32_t sent = 0;
  std::uint32_t detours = 0;  ///< In a hello: not zero if the socket may stand in for the NIC.
  NicName nic{};
  Address address;  ///< In a hello, a proposal and an accept: where packets are to go.
  std::array<char, 256> reason{};

  [[nodiscard]] std::string_view text() const {
    return {reason.data(), strnlen(reason.data(), reason.size())};
  }
  Record& with(std::string_view text) {
    text.copy(reason.data(), reason.size());
    return *this;
  }
};
static_assert(sizeof(Record) == 384);

/// Counts and limits are sequence numbers, which wrap.
struct PacketHeader {
  enum class Kind : std::uint32_t {
    frames = 1,  ///< Frames follow, each padded to 8 bytes. Only these packets take credit.
    credit,
    ask,    ///< Asks for a credit packet once `sequence` packets have arrived.
    probe,  ///< Tries a pair of NICs, in the trial with the number `sequence`.
  };
  Token token;
  Kind kind;
  std::uint32_t sequence;
  std::uint32_t arrived;
  std::uint32_t limit;
};
static_assert(sizeof(PacketHeader) == 24);

/// Above this, the providers that have no limit of their own turn a send into a rendezvous.
constexpr std::size_t largest_packet = 16 * KiB;
/// The most packets that may be on their way to one peer.
constexpr std::uint32_t max_window = 64;
constexpr std::size_t packet_overhead = sizeof(PacketHeader) + sizeof(wire::Header);

/// The link's own frames. The initiator of a read or write is the end whose NIC posts it.
namespace notice {
constexpr auto introduce = wire::Type{128};   ///< An Introduction: the initiator wants a lane.
constexpr auto welcome = wire::Type{129};     ///< An Introduction: the target is ready for that.
constexpr auto turn_away = wire::Type{130};   ///< An Introduction: it cannot be. It may follow a welcome.
constexpr auto cut = wire::Type{131};         ///< An Introduction: it has ended the lane, and every lease.
constexpr auto leave = wire::Type{132};       ///< An Introduction: what is left on the lane must not land.
constexpr auto ask_lease = wire::Type{133};   ///< A region's key.
constexpr auto lease = wire::Type{134};       ///< A Lease.
constexpr auto recall = wire::Type{135};      ///< The key of a region that is no longer lent.
constexpr auto ask_ticket = wire::Type{136};  ///< The head of a ticket whose keys may have ended.
constexpr auto ticket = wire::Type{137};      ///< A new one, or that head with no NIC.
}  // namespace notice

/// Remote memory as its owner's NIC knows it: by a virtual address or by an offset.
struct Place {
  std::uint64_t address;
  std::uint64_t key;
};

struct Introduction {
  Token token{};
  std::uint32_t initiator_nic = 0;
  std::uint32_t target_nic = 0;
  Address address;  ///< The sender's.
  Place probe{};    ///< In a welcome: a word that may be read.
};

/// A place as one NIC reaches it.
struct Way {
  NicName nic;
  Place place;
};

struct Lease {
  std::uint64_t key = 0;
  std::uint64_t origin = 0;  ///< The address by which accesses name the first byte.
  std::uint64_t size = 0;
  std::uint16_t rights = 0;           ///< 0 if no region has that key.
  std::uint16_t way_count = 0;        ///< 0 if it is not lent.
  std::uint32_t in_host = 0;          ///< Not 0 for host memory.
  std::array<Way, max_rails> ways{};  ///< To the first byte, the nearest NIC first.
};

/// A ticket is this head, the size of each segment as 8 bytes, and then for each NIC the Way to the guard
/// word and a Place for each segment.
struct TicketHead {
  std::uint64_t serial;  ///< What the guard word holds until the exposure ends.
  std::uint32_t slot;    ///< Which guard word that is.
  std::uint16_t segments;
  std::uint16_t rails;
};

constexpr std::size_t max_segments = 32;

constexpr std::size_t ticket_size(std::size_t segments, std::size_t rails) {
  return sizeof(TicketHead) + segments * sizeof(std::uint64_t) +
         rails * (sizeof(Way) + segments * sizeof(Place));
}

}  // namespace sennit::transport::ofi
