#pragma once

#include <memory>

#include "transport/contract/link.hpp"

namespace sennit::transport {

/// The link from an endpoint to itself. It adopts one connection, which has no socket.
std::unique_ptr<Link> make_self_link(Host& host);

}  // namespace sennit::transport
