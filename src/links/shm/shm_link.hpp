#pragma once

#include <memory>

#include "links/common/link.hpp"

namespace sennit::links {

/// The link between processes on one host. It adopts Unix sockets.
std::unique_ptr<Link> make_shm_link(Host& host);

}  // namespace sennit::links
