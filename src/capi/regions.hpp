#pragma once

#include <map>

#include "capi/handle.hpp"
#include "capi/task.hpp"
#include "memory/gpu/device_memory.hpp"

struct sennit_region {
  sennit_endpoint* endpoint = nullptr;
  sennit::memory::Region region;
  sennit::capi::Handle handle{};
  std::optional<sennit::memory::SharedRegion> shared;
  sennit::memory::DeviceMemory device;
};

/// It holds its endpoint and its peer.
struct sennit_remote {
  sennit_endpoint* endpoint;
  sennit::engine::Peer* peer;
  std::shared_ptr<sennit::engine::RemoteRegion> region;
};

namespace sennit::capi {

/// An endpoint's open regions, and those of its peers that it has mapped. Every call needs the lock.
class Regions {
 public:
  [[nodiscard]] const memory::RegionTable& table() const { return table_; }

  void open(sennit_region& region, runtime::Worker& worker);
  void close(sennit_region& region, runtime::Worker& worker, memory::SharedRegion::State why);
  void close_all(runtime::Worker& worker);

  /// Throws unless the handle is that peer's. Those who attach to one region share its mapping.
  std::shared_ptr<engine::RemoteRegion> attach(engine::Peer& peer, const Handle& handle);

 private:
  memory::RegionTable table_;
  std::map<std::uint64_t, sennit_region*> open_;
  std::map<std::pair<std::uint64_t, std::uint64_t>, std::weak_ptr<engine::RemoteRegion>> mappable_;
  std::size_t next_sweep_ = 0;
};

}  // namespace sennit::capi
