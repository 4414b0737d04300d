// NIXL takes only a status from a back end, so the cause of a failure is printed.
#pragma once

#include <sennit/sennit.h>

#include <stdexcept>
#include <string>

#include "nixl/abi.hpp"

namespace sennit::nixl {

struct Failure : std::runtime_error {
  Failure(Status status, const std::string& cause) : std::runtime_error(cause), status(status) {}
  /// With this thread's last error.
  explicit Failure(sennit_status status);
  Status status;
};

/// Throws this thread's last error, unless all is well.
void check(sennit_status status);

/// Prints the exception that is being handled, and gives its status.
Status report() noexcept;

}  // namespace sennit::nixl
