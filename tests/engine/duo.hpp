// Two engines on one simulated link, for tests that choose each step.
#pragma once

#include "engine/front_end.hpp"
#include "engine/link.hpp"

namespace sennit::sim {

class Duo final : Tap {
 public:
  Duo(std::uint64_t seed, const Manner& manner, const engine::DeviceSettings& devices = {})
      : random(seed),
        near_end(random, manner, *this),
        far_end(random, manner, *this),
        near(devices),
        far(devices),
        to_far(join(near, near_end)),
        to_near(join(far, far_end)) {
    near_end.lent = &near.regions;
    far_end.lent = &far.regions;
  }
  ~Duo() {
    near.engine.end(to_far, {Errc::peer_lost, "the test has ended"});
    far.engine.end(to_near, {Errc::peer_lost, "the test has ended"});
  }

  /// One turn for each engine and each end. False if nothing happened.
  bool step() {
    bool worked = near.engine.progress();
    worked |= far_end.step();
    worked |= far.engine.progress();
    return near_end.step() || worked;
  }

  /// Two idle turns, since a request for credit leaves without counting as progress.
  void settle() {
    for (unsigned idle = 0; idle < 2;) idle = step() ? 0 : idle + 1;
  }

  /// The near end's view of a region of the far end's. It asks for the memory, if that can be mapped.
  std::shared_ptr<engine::RemoteRegion> attach(const memory::Region& region) {
    auto remote = std::make_shared<engine::RemoteRegion>(
        engine::RemoteRegion{region.key, region.size, region.rights, region.shared != nullptr});
    near.engine.access().query(to_far, remote);
    return remote;
  }

  void close(const memory::Region& region) {
    far.regions.remove(region);
    far.engine.server().forget(region);
    if (region.shared != nullptr) region.shared->close(memory::SharedRegion::State::closed);
  }

  Random random;
  End near_end;
  End far_end;
  FrontEnd near;
  FrontEnd far;
  engine::Peer& to_far;
  engine::Peer& to_near;

 private:
  engine::Peer& join(FrontEnd& side, End& end) {
    End::join(near_end, far_end);
    return side.add_peer(end);
  }

  Task* on_commit(wire::Header /*header*/, Bytes /*body*/) override { return nullptr; }
  void on_frame(wire::Header /*header*/, Bytes /*body*/, Task* /*task*/) override {}
  void on_payload(std::size_t /*size*/) override {}
};

}  // namespace sennit::sim
