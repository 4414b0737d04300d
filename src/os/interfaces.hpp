#pragma once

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

/// Whether packets for that address stay on this host.
bool is_own_address(const Ip& ip);

}  // namespace sennit::os
