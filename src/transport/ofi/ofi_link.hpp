#pragma once

#include <memory>

#include "transport/contract/link.hpp"

namespace sennit::transport {

/// The link over RDMA NICs. Null, at once, if the host has none and FI_SENNIT_RAIL is not set. Throws, saying
/// why, if a NIC should be there but none opens.
std::unique_ptr<Link> make_ofi_link(Host& host);

}  // namespace sennit::transport
