#include "libfabric/names.hpp"

#include <netinet/in.h>

#include <algorithm>
#include <bit>

#include "os/socket.hpp"

namespace sennit::provider {
namespace {

/// Each kind of socket address has bytes that play no part in reaching it.
std::size_t place_of_mark(const std::byte* name) {
  return load<sa_family_t>(name) == AF_INET6 ? offsetof(sockaddr_in6, sin6_flowinfo)
                                             : offsetof(sockaddr_in, sin_zero);
}

}  // namespace

wire::Address Names::anywhere() const {
  if (!are_socket_addresses()) return {};
  return wire::Address::keyed_at({can_hold(Ip{}) ? Ip{} : Ip::parse("0.0.0.0").value()}, 0);
}

std::size_t Names::size_of(const void* name) const {
  if (!are_socket_addresses()) return wire::Address::size;
  const bool v6 = format_ == FI_SOCKADDR ? load<sa_family_t>(static_cast<const std::byte*>(name)) == AF_INET6
                                         : format_ == FI_SOCKADDR_IN6;
  return v6 ? sizeof(sockaddr_in6) : sizeof(sockaddr_in);
}

std::optional<wire::Address> Names::read(const void* name, std::size_t size) {
  if (name == nullptr) return std::nullopt;
  if (size == wire::Address::size) return wire::Address::decode({static_cast<const std::byte*>(name), size});
  const auto address = os::from_sockaddr(name, size);
  if (!address)
    fail(Errc::invalid_argument, "these {} bytes are neither a socket address nor a Sennit address", size);
  wire::Address keyed = wire::Address::keyed_at({address->ip}, address->port);
  const auto* bytes = static_cast<const std::byte*>(name);
  keyed.mark = load<std::uint32_t>(bytes + place_of_mark(bytes));
  return keyed;
}

std::vector<std::byte> Names::write(const wire::Address& address) const {
  if (!are_socket_addresses()) {
    const wire::Address::Encoded encoded = address.encode();
    return {encoded.begin(), encoded.end()};
  }
  const auto ip = std::ranges::find_if(address.ips, [&](const Ip& candidate) { return can_hold(candidate); });
  if (ip == address.ips.end()) fail(Errc::invalid_argument, "there is no IPv4 address. Use FI_SOCKADDR_IN6.");
  sockaddr_storage storage{};
  Bytes name = bytes_of(storage).first(os::to_sockaddr({*ip, address.port}, storage));
  const sockaddr_in6 mapped{AF_INET6, htons(address.port), 0, std::bit_cast<in6_addr>(ip->octets), ip->scope};
  if (format_ == FI_SOCKADDR_IN6) name = bytes_of(mapped);
  std::vector<std::byte> bytes(name.begin(), name.end());
  store(bytes.data() + place_of_mark(bytes.data()),
        address.keyed ? address.mark : wire::Identity::of(address.secret).mark());
  return bytes;
}

bool Names::give(Bytes name, void* buffer, std::size_t* size) {
  const std::size_t room = buffer == nullptr ? 0 : *size;
  copy_bytes(buffer, name.data(), std::min(room, name.size()));
  *size = name.size();
  return room >= name.size();
}

}  // namespace sennit::provider
