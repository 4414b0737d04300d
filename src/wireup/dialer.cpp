#include "wireup/dialer.hpp"

namespace sennit::wireup {

std::string Target::text() const {
  if (host.find(':') != std::string::npos) return fmt::format("[{}]:{}", host, address.port);
  if (!host.empty()) return fmt::format("{}:{}", host, address.port);
  if (!address.ips.empty()) return SocketAddress{address.ips.front(), address.port}.text();
  return wire::Identity::of(address.secret).text().substr(0, 8);
}

}  // namespace sennit::wireup
