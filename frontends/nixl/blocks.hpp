// NIXL's regions and lists of descriptors, as Sennit's regions and lists of blocks.
#pragma once

#include <sennit/sennit.h>

#include <memory>

#include "nixl/abi.hpp"

namespace sennit::nixl {

/// A registration has the first of its two handles, and loaded metadata the second.
struct Region {
  std::uintptr_t address;
  std::size_t size;
  std::unique_ptr<sennit_region, void (*)(sennit_region*)> registered{nullptr, sennit_region_free};
  std::unique_ptr<sennit_remote, void (*)(sennit_remote*)> remote{nullptr, sennit_remote_free};
};

using Prepared = std::unique_ptr<sennit_transfer, void (*)(sennit_transfer*)>;

/// Null if there are no descriptors.
Prepared prepare(sennit_direction direction, const std::vector<Descriptor>& local,
                 const std::vector<Descriptor>& remote);

}  // namespace sennit::nixl
