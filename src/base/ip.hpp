#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "base/bytes.hpp"

namespace sennit {

/// An IPv6 address, or an IPv4 address in its mapped form (::ffff:a.b.c.d).
struct Ip {
  std::array<std::uint8_t, 16> octets{};
  /// For a link-local address, the index of this host's interface that leads to it; 0 if that is not known.
  std::uint32_t scope = 0;

  /// From 4 or 16 bytes in network order.
  static Ip from(Bytes bytes);
  /// A link-local address may name its interface, as in "fe80::2%eth0".
  static std::optional<Ip> parse(std::string_view text);
  static Ip loopback4();

  [[nodiscard]] bool is_v4() const;
  /// 0.0.0.0 or ::, which stand for every address of a host.
  [[nodiscard]] bool is_any() const;
  [[nodiscard]] bool is_loopback() const;
  [[nodiscard]] bool is_link_local() const;
  /// Neither loopback, link-local nor private (RFC 1918 and RFC 4193).
  [[nodiscard]] bool is_public() const;
  /// The 4 or 16 bytes in network order.
  [[nodiscard]] Bytes bytes() const;
  [[nodiscard]] bool in_network(const Ip& network, std::size_t prefix_bits) const;
  [[nodiscard]] std::string text() const;

  bool operator==(const Ip&) const = default;
};

struct SocketAddress {
  Ip ip;
  std::uint16_t port = 0;

  /// "10.0.0.7:41213" or "[fd00::7]:41213".
  [[nodiscard]] std::string text() const;
  bool operator==(const SocketAddress&) const = default;
};

}  // namespace sennit
