#include "base/ip.hpp"

#include <arpa/inet.h>
#include <fmt/core.h>
#include <net/if.h>

#include <algorithm>

#include "base/text.hpp"

namespace sennit {
namespace {

constexpr std::array<std::uint8_t, 12> v4_prefix{0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff};

}  // namespace

Ip Ip::from(Bytes bytes) {
  Ip ip;
  std::ranges::copy(v4_prefix, ip.octets.begin());
  std::memcpy(ip.octets.data() + ip.octets.size() - bytes.size(), bytes.data(), bytes.size());
  return ip;
}

std::optional<Ip> Ip::parse(std::string_view text) {
  if (const std::size_t percent = text.find('%'); percent != std::string_view::npos) {
    std::optional<Ip> ip = parse(text.substr(0, percent));
    const std::string interface(text.substr(percent + 1));
    if (!ip || !ip->is_link_local()) return std::nullopt;
    ip->scope = if_nametoindex(interface.c_str());
    if (ip->scope == 0) ip->scope = static_cast<std::uint32_t>(parse_count(interface).value_or(0));
    return ip->scope != 0 ? ip : std::nullopt;
  }
  const std::string terminated(text);
  std::array<std::byte, 16> bytes{};
  if (inet_pton(AF_INET, terminated.c_str(), bytes.data()) == 1) return from(Bytes(bytes).first(4));
  if (inet_pton(AF_INET6, terminated.c_str(), bytes.data()) == 1) return from(bytes);
  return std::nullopt;
}

Ip Ip::loopback4() { return from(bytes_of(htonl(INADDR_LOOPBACK))); }

bool Ip::is_v4() const { return std::equal(v4_prefix.begin(), v4_prefix.end(), octets.begin()); }

bool Ip::is_any() const {
  return std::ranges::all_of(bytes(), [](std::byte octet) { return octet == std::byte{0}; });
}

bool Ip::is_loopback() const {
  return is_v4() ? octets[v4_prefix.size()] == IN_LOOPBACKNET : *this == from(bytes_of(in6addr_loopback));
}

bool Ip::is_link_local() const { return octets[0] == 0xfe && (octets[1] & 0xc0) == 0x80; }

bool Ip::is_public() const {
  static const std::array<std::pair<Ip, std::size_t>, 5> inside{{{parse("10.0.0.0").value(), 8},
                                                                 {parse("172.16.0.0").value(), 12},
                                                                 {parse("192.168.0.0").value(), 16},
                                                                 {parse("169.254.0.0").value(), 16},
                                                                 {parse("fc00::").value(), 7}}};
  return !is_loopback() && !is_link_local() && std::ranges::none_of(inside, [&](const auto& network) {
    return in_network(network.first, network.second);
  });
}

Bytes Ip::bytes() const { return bytes_of(octets).subspan(is_v4() ? v4_prefix.size() : 0); }

bool Ip::in_network(const Ip& network, std::size_t prefix_bits) const {
  const Bytes ours = bytes();
  const Bytes theirs = network.bytes();
  if (ours.size() != theirs.size() || prefix_bits > 8 * ours.size()) return false;
  for (std::size_t bit = 0; bit < prefix_bits; ++bit) {
    if (((ours[bit / 8] ^ theirs[bit / 8]) & (std::byte{0x80} >> (bit % 8))) != std::byte{0}) return false;
  }
  return true;
}

std::string Ip::text() const {
  std::array<char, INET6_ADDRSTRLEN> text{};
  inet_ntop(is_v4() ? AF_INET : AF_INET6, bytes().data(), text.data(), text.size());
  if (scope == 0) return text.data();
  std::array<char, IF_NAMESIZE> name{};
  return if_indextoname(scope, name.data()) != nullptr ? fmt::format("{}%{}", text.data(), name.data())
                                                       : fmt::format("{}%{}", text.data(), scope);
}

std::string SocketAddress::text() const {
  return ip.is_v4() ? fmt::format("{}:{}", ip.text(), port) : fmt::format("[{}]:{}", ip.text(), port);
}

}  // namespace sennit
