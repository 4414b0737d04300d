#include "transport/ofi/lessor.hpp"

#include <algorithm>

#include "base/log.hpp"

namespace sennit::transport::ofi {

Lease Lessor::lend(Tenant& tenant, const Inventory& inventory, std::uint64_t key) {
  const memory::RegionTable* regions = host_.regions();
  const memory::Region* region = regions == nullptr ? nullptr : regions->find(key);
  if (region == nullptr) return {key};
  Lease lease{
      key, region->origin, region->size, region->rights, 0, region->placement.kind == memory::Kind::host};
  if (!host_.lends(region->placement.kind) || regions->find_lendable(key) != region ||
      region->memory == nullptr || region->size == 0 ||
      region->placement.origin == memory::Origin::mistaken) {
    return lease;
  }
  Lent& lent = lent_[region];
  if (std::ranges::count(lent.tenants, &tenant) == 0) lent.tenants.push_back(&tenant);
  enrol(*region, inventory, lent);
  const auto faces = nics_.facing(inventory);
  for (const auto& [nic, registered] : lent.registrations) {
    if (faces(nic->name) && nic->rail.failure().empty() && lease.way_count < max_rails)
      lease.ways[lease.way_count++] = {nic->name, registered->place(region->memory)};
  }
  return lease;
}

void Lessor::enrol(const memory::Region& region, const Inventory& inventory, Lent& lent) {
  // A registration that was bound to an endpoint has ended with it.
  std::erase_if(lent.registrations, [](const Registration& old) { return !old.region->usable(); });
  const memory::Placement* device = region.placement.kind == memory::Kind::host ? nullptr : &region.placement;
  const Use use = ((region.rights & memory::right::read) != 0 ? FI_REMOTE_READ : 0) |
                  ((region.rights & memory::right::write) != 0 ? FI_REMOTE_WRITE : 0);
  nics_.choose(
      device, std::clamp<std::size_t>(region.size / stripe_size, 1, max_rails), nics_.facing(inventory),
      [&](Nic& nic) {
        if (std::ranges::count(lent.registrations, &nic, &Registration::nic) > 0) return true;
        try {
          if (device != nullptr) memory::require_unfreed(*device);
          lent.registrations.push_back(
              {&nic, nic.rail.enrol({region.memory, region.size}, use, device, Rail::Caching::avoided)});
        } catch (const Error& error) {
          warn_once("ofi-region",
                    fmt::format("the NIC {} cannot register a region of {} bytes ({}), so peers' reads and "
                                "writes of it need this process's help.",
                                nic.rail.name(), region.size, error.what()));
          return false;
        }
        return true;
      });
}

bool Lessor::recall(const memory::Region& region) {
  const auto entry = lent_.extract(&region);
  if (!entry) return false;
  bool cut = false;
  for (const auto& [nic, registered] : entry.mapped().registrations) {
    if (nic->rail.limits().revokes) continue;
    cut = true;
    nic->rail.stop_incoming();
  }
  for (Tenant* tenant : entry.mapped().tenants) tenant->on_recalled(region.key, cut);
  return cut;
}

bool Lessor::recall_all() {
  bool cut = false;
  while (!lent_.empty()) cut |= recall(*lent_.begin()->first);
  return cut;
}

void Lessor::forget(const Tenant& tenant) {
  for (auto& [region, lent] : lent_) std::erase(lent.tenants, &tenant);
}

}  // namespace sennit::transport::ofi
