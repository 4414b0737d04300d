// One life of another agent, or this agent itself. Its first use connects, and no call waits for that.
#pragma once

#include <sennit/sennit.h>

#include <atomic>

#include "nixl/failure.hpp"

namespace sennit::nixl {

/// It is never closed, since the other agent may be using the same connection for transfers of its own.
class Peer {
 public:
  Peer(sennit_endpoint* endpoint, std::string agent, std::string address)
      : endpoint_(endpoint), agent_(std::move(agent)), address_(std::move(address)) {
    nixl::check(sennit_peer_at(endpoint, address_.c_str(), &peer_));
  }
  Peer(const Peer&) = delete;
  Peer& operator=(const Peer&) = delete;
  ~Peer() {
    sennit_release(&dial_);
    sennit_peer_release(endpoint_, peer_);
  }

  /// Connects ahead of the first use, which is where a failure then shows.
  void connect(sennit_timeout patience) {
    check(sennit_peer_status(endpoint_, peer_));
    if (dialled_.exchange(true)) return;
    check(sennit_connect(endpoint_, address_.c_str(), SENNIT_FOREVER, &dial_));
    if (patience > 0) check(sennit_wait(&dial_, patience));
  }

  /// Throws unless all is well. Whatever the status, a peer that has gone is reported as disconnected.
  void check(sennit_status status) const {
    if (status == SENNIT_OK) return;
    const Failure failure(status);
    const sennit_status state = sennit_peer_status(endpoint_, peer_);
    // One that was reached has told its name, which the text then has.
    const std::string who = state == SENNIT_PEER_LOST ? "" : "NIXL agent " + agent_ + ": ";
    throw state == SENNIT_OK ? Failure(failure.status, who + failure.what())
                             : Failure(Status::disconnected, who + sennit_last_error());
  }

  [[nodiscard]] sennit_endpoint* endpoint() const { return endpoint_; }
  [[nodiscard]] sennit_peer* get() const { return peer_; }

 private:
  sennit_endpoint* endpoint_;
  std::string agent_;
  std::string address_;
  sennit_peer* peer_ = nullptr;
  std::atomic<bool> dialled_ = false;
  sennit_request dial_ = SENNIT_REQUEST_INIT;
};

}  // namespace sennit::nixl
