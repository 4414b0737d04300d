#pragma once

#include <span>
#include <string>
#include <vector>

#include "base/ip.hpp"

namespace sennit::os {

struct Interface {
  std::string name;
  Ip ip;
};

/// One entry for each address of each interface that is up, ordered by how likely another host is to reach
/// it.
std::vector<Interface> list_interfaces();

/// Repeats each link-local address that names no interface for each interface that it could be on.
std::vector<Ip> with_scopes(const std::vector<Ip>& ips);

/// Whether `name` is this host's own, although it resolves only to the loopback addresses `ips`. Debian maps
/// a host's name to 127.0.1.1, while other hosts know it by a real address.
bool names_this_host(const std::string& name, std::span<const Ip> ips);

/// The network of one of this host's addresses, as in "10.3.0.0/16". Empty if no interface has it.
std::string network_of(const Ip& ip);

/// Whether that address is in the network of an interface that is up. False if that cannot be told.
bool is_attached(const Ip& ip);

/// Whether packets for that address stay on this host.
bool is_own_address(const Ip& ip);

}  // namespace sennit::os
