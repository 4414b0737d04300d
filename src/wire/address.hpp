#pragma once

#include <array>
#include <compare>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "base/bytes.hpp"
#include "base/ip.hpp"

namespace sennit::wire {

using Secret = std::array<std::byte, 16>;

/// The public name of one life of one endpoint: a hash of its secret.
struct Identity {
  std::array<std::byte, 16> bytes{};

  static Identity of(const Secret& secret);
  [[nodiscard]] std::string text() const;
  /// Tells apart endpoints that have the same socket address. Never 0.
  [[nodiscard]] std::uint32_t mark() const { return load<std::uint32_t>(bytes.data()) | 1; }
  bool operator==(const Identity&) const = default;
  std::strong_ordering operator<=>(const Identity& other) const { return bytes <=> other.bytes; }
};

/// Where an endpoint listens, and the secret that lets its holder in.
struct Address {
  static constexpr std::uint8_t version = 1;
  static constexpr std::size_t size = 56;
  using Encoded = std::array<std::byte, size>;

  /// There is no secret: this names whichever endpoint listens there and shares the user's key file.
  bool keyed = false;
  Secret secret{};
  std::uint16_t port = 0;  ///< 0 if it is reached on its own host only.
  std::vector<Ip> ips;     ///< Best first.
  /// Of a keyed address that an endpoint gave for itself: that one's Identity::mark(). It is not encoded.
  std::uint32_t mark = 0;

  static Address keyed_at(std::vector<Ip> ips, std::uint16_t port);

  /// Keeps the best addresses that fit.
  [[nodiscard]] Encoded encode() const;
  /// Throws unless the bytes are an address of this version.
  static Address decode(Bytes bytes);

  /// "sennit:" and the encoded bytes in base64, or "HOST:PORT" for a keyed address.
  [[nodiscard]] std::string text() const;
  /// Reads the "sennit:" form.
  static Address parse(std::string_view text);
  static constexpr std::string_view scheme = "sennit:";
};

void fill_random(MutableBytes bytes);

}  // namespace sennit::wire
