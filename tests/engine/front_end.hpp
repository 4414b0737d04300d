// The least that an engine needs around it, for tests that script each step.
#pragma once

#include <deque>
#include <string>
#include <vector>

#include "engine/engine.hpp"

namespace sennit::sim {

class FrontEnd final : engine::Environment, engine::Listener {
 public:
  FrontEnd() : FrontEnd(engine::DeviceSettings()) {}
  explicit FrontEnd(const engine::DeviceSettings& devices) : engine(*this, *this, regions, devices) {}

  engine::Peer& add_peer() { return peers_.emplace_back(engine, nullptr); }
  engine::Peer& add_peer(transport::Channel& channel) {
    engine::Peer& peer = add_peer();
    engine.connect(peer, channel);
    return peer;
  }

  memory::RegionTable regions;
  std::vector<engine::Completion> completions;
  std::size_t accesses = 0;  ///< Those of peers that have succeeded.
  engine::Engine engine;

 private:
  void dial(engine::Peer& /*peer*/) override {}
  void poll_soon() override {}
  std::string name_of(const engine::Peer& /*peer*/) override { return "the peer"; }
  void on_ended(engine::Peer& /*peer*/) override {}
  void on_complete(const engine::Completion& completion) override { completions.push_back(completion); }
  void on_access(const engine::Access& /*access*/) override { ++accesses; }

  std::deque<engine::Peer> peers_;
};

/// Hands a frame to the engine as a link would.
inline void feed(transport::Receiver& peer, wire::Type type, std::uint8_t flags, Bytes body) {
  peer.on_frame({static_cast<std::uint32_t>(body.size()), type, flags}, body.data());
}

}  // namespace sennit::sim
