// How far NICs are from this process and from its GPUs, by hwloc, which is loaded at run time.
#pragma once

#include <memory>
#include <optional>

#include "memory/gpu/dmabuf.hpp"

namespace sennit::transport::ofi {

using memory::PciAddress;

class Topology {
 public:
  /// Reads the host's topology, which takes milliseconds. Without hwloc, every distance is `unknown`.
  Topology();
  ~Topology();

  static constexpr int unknown = 1000;

  /// The percentage of this thread's processors that are not next to the NIC.
  [[nodiscard]] int distance_from_here(std::optional<PciAddress> nic) const;
  /// The hops between two devices.
  [[nodiscard]] int distance(std::optional<PciAddress> first, std::optional<PciAddress> second) const;

 private:
  struct Tree;
  std::unique_ptr<Tree> tree_;
};

}  // namespace sennit::transport::ofi
