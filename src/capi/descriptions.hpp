// Open requests, in words.
#pragma once

#include "capi/core.hpp"

namespace sennit::capi {

/// "read of 16 MiB from peer decode-3, 0 bytes moved, waiting for the peer's bytes". It needs the lock.
std::string describe(Core& core, sennit_request& request);

}  // namespace sennit::capi
