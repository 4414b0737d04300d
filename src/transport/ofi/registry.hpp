// Registrations of the memory that this end's transfers use.
#pragma once

#include <map>
#include <tuple>

#include "memory/region.hpp"
#include "os/clock.hpp"
#include "transport/ofi/rail.hpp"

namespace sennit::transport::ofi {

/// What is registered as one for the sake of some bytes in it.
struct Extent {
  /// `device` is the placement of the buffer that the bytes belong to, or null for host memory. The last two
  /// are as in transport::Access.
  static Extent around(MutableBytes bytes, const memory::Placement* device,
                       const memory::RegionTable* regions, memory::Segments extents = {},
                       std::uint64_t family = 0);

  [[nodiscard]] bool holds(const std::byte* start, std::size_t size) const {
    return memory::Placement{.base = range.data(), .size = range.size()}.holds(start, size);
  }
  /// Null for host memory.
  [[nodiscard]] const memory::Placement* device() const {
    return placement.kind == memory::Kind::host ? nullptr : &placement;
  }
  /// Whether its registration serves later transfers too.
  [[nodiscard]] bool lasts() const { return region != nullptr || whole_allocation; }

  MutableBytes range;
  memory::Placement placement;
  const memory::Region* region = nullptr;  ///< Valid only until the endpoint's lock is given up.
  bool whole_allocation = false;
  std::uint64_t family = 0;
};

/// A registration of an open region lasts as long as the region. Of other host memory none is kept, since
/// nothing but a hook in the allocator would tell of an unmapping. A plain device allocation has a number
/// that no later one repeats, so its registration is kept until it has been idle for a second.
class Registry {
 public:
  explicit Registry(Rail& rail) : rail_(rail) {}

  /// Throws if the NIC cannot reach all of that memory.
  std::shared_ptr<Region> acquire(const Extent& extent, Use use);
  /// The same, but settles for `bytes` then: the limit on locked memory, or the GPU's window onto the bus,
  /// may still hold those. It narrows the extent to what it has registered.
  std::shared_ptr<Region> acquire(Extent& extent, MutableBytes bytes, Use use);

  /// Its registrations close with their last user.
  void forget(const memory::Region& region);
  /// True while some are waiting to expire.
  bool expire(os::Time now);

 private:
  struct Kept {
    std::shared_ptr<Region> region;
    std::string refusal;  ///< Why there is none.
    os::Time try_again;
    std::uint64_t allocation = 0;
    std::size_t size = 0;
    os::Time idle_since = os::never;
  };

  Kept& kept_allocation(const memory::Placement& placement, Use use);

  Rail& rail_;
  std::map<std::pair<const memory::Region*, Use>, Kept> regions_;
  std::map<std::pair<const std::byte*, Use>, Kept> allocations_;
  std::map<std::tuple<std::uint64_t, const std::byte*, Use>, std::weak_ptr<Region>> families_;
};

/// Says once that a registration has failed, and what follows.
void warn_of_copies(const Rail& rail, const memory::Placement* device, std::string_view reason);

}  // namespace sennit::transport::ofi
