#pragma once

#include <memory>

#include "links/common/link.hpp"

namespace sennit::links {

/// The link from an endpoint to itself. It adopts one connection, which has no socket.
std::unique_ptr<Link> make_self_link(Host& host);

}  // namespace sennit::links
