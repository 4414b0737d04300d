// Finds NICs. This is the only file of the link that knows providers by name.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "transport/ofi/library.hpp"

namespace sennit::transport::ofi {

struct Discovery {
  std::string family;  ///< As FI_SENNIT_RAIL spells it. Only NICs of one family reach each other.
  std::vector<Info> nics;
};

/// Whether the kernel knows an RDMA NIC. It costs two system calls on a host that has none.
bool host_has_nic();

/// The first of these families that has NICs with RMA, or else the first that has any.
Discovery discover_best(std::span<const std::string_view> families);

/// One entry for each NIC of `rail`, which is "PROVIDER" or "PROVIDER:NIC,NIC", or empty for the first RDMA
/// provider that has any. Throws, saying why, if there is none.
Discovery discover(std::string_view rail);

}  // namespace sennit::transport::ofi
