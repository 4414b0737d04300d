#pragma once

#include <memory>

#include "transport/contract/link.hpp"

namespace sennit::transport {

/// The link between processes on one host. It adopts Unix sockets.
std::unique_ptr<Link> make_shm_link(Host& host);

}  // namespace sennit::transport
