#pragma once

#include "libfabric/abi.hpp"

namespace sennit::provider {

int get_info(std::uint32_t version, const char* node, const char* service, std::uint64_t flags,
             const fi_info* hints, fi_info** result);

/// Adds what the capabilities imply: every direction of an operation for which none is named.
std::uint64_t complete_caps(std::uint64_t caps);

}  // namespace sennit::provider
