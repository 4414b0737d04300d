// One of NIXL's requests: prepared once, and posted any number of times, one after another.
#pragma once

#include "nixl/blocks.hpp"
#include "nixl/peer.hpp"

namespace sennit::nixl {

class Transfer {
 public:
  Transfer(std::shared_ptr<Peer> peer, Blocks blocks) : peer_(std::move(peer)), blocks_(std::move(blocks)) {}
  Transfer(const Transfer&) = delete;
  Transfer& operator=(const Transfer&) = delete;
  /// Aborts an open post.
  ~Transfer() { sennit_release(&request_); }

  /// The notice may be null.
  Status post(const sennit_notice* notice) {
    if (blocks_.empty() && notice == nullptr) return Status::ok;
    const sennit_status posted = blocks_.empty()
                                     ? sennit_notify(peer_->endpoint(), peer_->get(), notice, &request_)
                                     : blocks_.post(notice, &request_);
    return outcome(posted == SENNIT_OK ? sennit_test(&request_) : posted);
  }

  Status poll() {
    if (sennit_test(&request_) == SENNIT_PENDING) sennit_progress(peer_->endpoint());
    return outcome(sennit_test(&request_));
  }

 private:
  [[nodiscard]] Status outcome(sennit_status status) const {
    if (status == SENNIT_PENDING) return Status::in_progress;
    peer_->check(status);
    return Status::ok;
  }

  std::shared_ptr<Peer> peer_;
  Blocks blocks_;
  sennit_request request_ = SENNIT_REQUEST_INIT;
};

}  // namespace sennit::nixl
