#pragma once

#include <memory>

#include "transport/contract/link.hpp"

namespace sennit::transport {

/// The link that carries frames on the connection itself. It adopts any stream socket.
std::unique_ptr<Link> make_tcp_link(Host& host);

}  // namespace sennit::transport
