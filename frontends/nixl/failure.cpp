#include "nixl/failure.hpp"

#include <unistd.h>
#include <cstdio>

namespace sennit::nixl {
namespace {

Status status_of(sennit_status status) {
  switch (status) {
    case SENNIT_INVALID_ARGUMENT:
    case SENNIT_OUT_OF_RANGE:
    case SENNIT_TOO_LARGE:
      return Status::invalid;
    case SENNIT_UNREACHABLE:
    case SENNIT_PEER_LOST:
      return Status::disconnected;
    case SENNIT_BAD_KEY:
      return Status::not_found;
    case SENNIT_DENIED:
      return Status::not_allowed;
    case SENNIT_UNSUPPORTED:
      return Status::not_supported;
    case SENNIT_CANCELED:
      return Status::canceled;
    default:
      return Status::failed;
  }
}

}  // namespace

Failure::Failure(sennit_status status) : Failure(status_of(status), sennit_last_error()) {}

void check(sennit_status status) {
  if (status != SENNIT_OK) throw Failure(status);
}

Status report() noexcept {
  try {
    throw;
  } catch (const std::exception& error) {
    dprintf(STDERR_FILENO, "sennit: %s\n", error.what());
    const auto* failure = dynamic_cast<const Failure*>(&error);
    return failure == nullptr ? Status::failed : failure->status;
  }
}

}  // namespace sennit::nixl
