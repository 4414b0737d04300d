#include "transport/ofi/registry.hpp"

#include <algorithm>

#include "base/log.hpp"
#include "memory/gpu/dmabuf.hpp"

namespace sennit::transport::ofi {
namespace {

/// A registration keeps freed device memory from being reused, so an idle one is not kept for long.
constexpr std::chrono::seconds longest_idle{1};
constexpr std::chrono::seconds rest_after_refusal{1};

}  // namespace

Extent Extent::around(MutableBytes bytes, const memory::Placement* device, const memory::RegionTable* regions,
                      memory::Segments extents, std::uint64_t family) {
  const memory::Region* region = regions == nullptr ? nullptr : regions->around(bytes.data(), bytes.size());
  if (region != nullptr && region->placement.origin != memory::Origin::mistaken &&
      (device != nullptr || region->placement.kind == memory::Kind::host)) {
    return {{region->memory, region->size}, region->placement, region};
  }
  Extent extent{.range = bytes};
  if (device != nullptr && device->holds(bytes.data(), bytes.size())) {
    extent.placement = *device;
  } else if (device != nullptr && !memory::locate(bytes.data(), extent.placement)) {
    extent.placement = {};
  }
  const memory::Placement& placement = extent.placement;
  // Other kinds of allocation can be given new pages under the same number.
  if (extent.device() != nullptr && placement.origin == memory::Origin::plain &&
      placement.holds(bytes.data(), bytes.size())) {
    return {.range = {placement.base, placement.size}, .placement = placement, .whole_allocation = true};
  }
  const auto after =
      std::ranges::upper_bound(extents, bytes.data(), std::less<const void*>(), &iovec::iov_base);
  if (after == extents.begin()) return extent;
  const iovec& hull = *std::prev(after);
  const Extent wider{
      {static_cast<std::byte*>(hull.iov_base), hull.iov_len}, placement, nullptr, false, family};
  return wider.holds(bytes.data(), bytes.size()) ? wider : extent;
}

std::shared_ptr<Region> Registry::acquire(const Extent& extent, Use use) {
  const auto enrol = [&] { return std::shared_ptr(rail_.enrol(extent.range, use, extent.device())); };
  if (!extent.lasts()) {
    if (extent.family == 0) return enrol();
    std::weak_ptr<Region>& known = families_[{extent.family, extent.range.data(), use}];
    std::shared_ptr<Region> region = known.lock();
    if (!region || !region->usable()) known = region = enrol();
    return region;
  }
  // The placement may be that of a region that has outlived its memory.
  if (extent.device() != nullptr) memory::require_unfreed(extent.placement);
  Kept& kept =
      extent.region != nullptr ? regions_[{extent.region, use}] : kept_allocation(extent.placement, use);
  kept.idle_since = os::never;
  if (kept.region && kept.region->usable()) return kept.region;
  if (os::now() >= kept.try_again) {
    try {
      return kept.region = enrol();
    } catch (const Error& error) {
      kept.refusal = error.what();
      kept.try_again = os::now() + rest_after_refusal;
    }
  }
  throw Error(Errc::device, kept.refusal);
}

std::shared_ptr<Region> Registry::acquire(Extent& extent, MutableBytes bytes, Use use) {
  try {
    return acquire(extent, use);
  } catch (const Error&) {
    if (!extent.lasts()) throw;
  }
  if (extent.device() != nullptr) memory::require_unfreed(extent.placement);
  extent = {bytes, extent.placement};
  return acquire(extent, use);
}

Registry::Kept& Registry::kept_allocation(const memory::Placement& placement, Use use) {
  const auto found = allocations_.find({placement.base, use});
  if (found != allocations_.end() && found->second.allocation == placement.allocation) return found->second;
  // What overlaps a new allocation has been freed.
  std::erase_if(allocations_, [&](const auto& entry) {
    const std::byte* base = entry.first.first;
    return entry.second.allocation != placement.allocation && base < placement.base + placement.size &&
           placement.base < base + entry.second.size;
  });
  return allocations_[{placement.base, use}] = {.allocation = placement.allocation, .size = placement.size};
}

void Registry::forget(const memory::Region& region) {
  regions_.erase(regions_.lower_bound({&region, 0}), regions_.upper_bound({&region, UINT64_MAX}));
}

bool Registry::expire(os::Time now) {
  std::erase_if(families_, [](const auto& entry) { return entry.second.expired(); });
  for (auto& [place, kept] : allocations_)
    kept.idle_since = kept.region.use_count() > 1 ? os::never : std::min(kept.idle_since, now);
  std::erase_if(allocations_,
                [&](const auto& entry) { return entry.second.idle_since < now - longest_idle; });
  return !allocations_.empty();
}

void warn_of_copies(const Rail& rail, const memory::Placement* device, std::string_view reason) {
  if (device == nullptr) {
    warn_once("ofi-host",
              fmt::format("the NIC {} cannot register a buffer ({}), so it is copied through packets.",
                          rail.name(), reason));
  } else {
    warn_once("ofi-device",
              fmt::format("the NIC {} cannot register {} memory ({}), so it cannot move it directly.",
                          rail.name(), memory::name(device->kind), reason));
  }
}

}  // namespace sennit::transport::ofi
