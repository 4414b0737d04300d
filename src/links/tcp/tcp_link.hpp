#pragma once

#include <memory>

#include "links/common/link.hpp"

namespace sennit::links {

/// The link that carries frames on the connection itself. It adopts any stream socket.
std::unique_ptr<Link> make_tcp_link(Host& host);

}  // namespace sennit::links
