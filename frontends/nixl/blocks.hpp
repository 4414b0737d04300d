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
  std::shared_ptr<sennit_remote> remote;
};

/// What one request moves.
class Blocks {
 public:
  Blocks(sennit_direction direction, const std::vector<Descriptor>& local,
         const std::vector<Descriptor>& remote);

  [[nodiscard]] bool empty() const { return !prepared_ && !remote_; }
  sennit_status post(const sennit_notice* notice, sennit_request* request) const {
    return prepared_ ? sennit_transfer_post(prepared_.get(), notice, request)
                     : sennit_move(direction_, &only_, 1, notice, request);
  }

 private:
  std::unique_ptr<sennit_transfer, void (*)(sennit_transfer*)> prepared_{nullptr, sennit_transfer_free};
  // A single block has nothing to merge or check, and is quicker to post than to prepare.
  sennit_direction direction_;
  sennit_blocks only_{};
  std::shared_ptr<sennit_remote> remote_;
};

}  // namespace sennit::nixl
