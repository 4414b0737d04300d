#include "transport/ofi/nics.hpp"

#include <unistd.h>

#include <algorithm>
#include <numeric>

#include "base/error.hpp"
#include "base/log.hpp"
#include "transport/ofi/discovery.hpp"

namespace sennit::transport::ofi {
namespace {

/// A registration keeps freed device memory from being reused, so an idle one is not kept for long.
constexpr std::chrono::seconds longest_idle{1};
constexpr std::size_t most_kept = 64;

std::optional<PciAddress> pci_address_of(const fi_info& info) {
  if (info.nic == nullptr || info.nic->bus_attr == nullptr || info.nic->bus_attr->bus_type != FI_BUS_PCI) {
    return std::nullopt;
  }
  const fi_pci_attr& pci = info.nic->bus_attr->attr.pci;
  return PciAddress{pci.domain_id, pci.bus_id, pci.device_id, pci.function_id};
}

/// FNV-1a.
std::uint32_t hash_of(std::string_view text) {
  std::uint32_t hash = 2166136261;
  for (const char letter : text) hash = (hash ^ static_cast<std::uint8_t>(letter)) * 16777619;
  return hash;
}

}  // namespace

std::shared_ptr<Region> Registry::acquire(MutableBytes memory, Access access,
                                          const memory::Placement* placement) {
  // Other kinds of allocation can be given new pages under the same number.
  if (placement == nullptr || placement->origin != memory::Origin::plain) {
    return rail_.enrol(memory, access, placement);
  }
  // The placement may be that of a region that has outlived its memory.
  memory::require_unfreed(*placement);
  std::erase_if(kept_, [](const Kept& kept) { return kept.region && !kept.region->usable(); });
  auto found = std::ranges::find_if(kept_, [&](const Kept& kept) {
    return kept.placement.allocation == placement->allocation && kept.placement.base == placement->base &&
           kept.access == access;
  });
  if (found == kept_.end()) {
    // What overlaps a new allocation has been freed.
    std::erase_if(kept_, [&](const Kept& kept) {
      const memory::Placement& old = kept.placement;
      return old.allocation != placement->allocation && old.base < placement->base + placement->size &&
             placement->base < old.base + old.size;
    });
    if (kept_.size() == most_kept) kept_.erase(kept_.begin());
    found = kept_.insert(kept_.end(), Kept{*placement, access});
    try {
      found->region = rail_.enrol({placement->base, placement->size}, access, placement);
    } catch (const Error&) {
      // The GPU's window onto the bus may be smaller than the allocation, and still hold the buffer.
    }
  }
  found->idle_since = os::never;
  return found->region ? found->region : rail_.enrol(memory, access, placement);
}

void Registry::forget(const Region& region) {
  std::erase_if(kept_, [&](const Kept& kept) { return kept.region.get() == &region; });
}

void Registry::expire(os::Time now) {
  for (Kept& kept : kept_)
    kept.idle_since = kept.region.use_count() > 1 ? os::never : std::min(kept.idle_since, now);
  std::erase_if(kept_, [&](const Kept& kept) { return kept.idle_since < now - longest_idle; });
}

Nics::Nics(std::string_view rail) : guards_(std::make_unique<std::uint64_t[]>(max_exposures)) {
  Discovery found = discover(rail);
  family_ = found.family;
  family_.copy(offer_.family.data(), offer_.family.size() - 1);
  if (found.nics.size() > 1) sort_by_distance(found.nics);

  std::string refusal;
  for (Info& info : found.nics) {
    if (nics_.size() == max_rails) break;
    const std::string name = info->domain_attr->name;
    try {
      add(std::move(info));
    } catch (const Error& error) {
      if (refusal.empty())
        refusal = fmt::format("cannot open the {} NIC {}: {}", family_, name, error.what());
    }
  }
  if (nics_.empty()) throw Error(Errc::device, refusal);
  if (!refusal.empty()) warn_once("ofi-nic", refusal + ". Using the other NICs.");
}

void Nics::sort_by_distance(std::vector<Info>& infos) {
  if (std::ranges::none_of(infos, [](const Info& info) { return pci_address_of(*info).has_value(); })) return;
  topology_ = std::make_unique<Topology>();
  const auto distance = [&](const Info& info) {
    return topology_->distance_from_here(pci_address_of(*info));
  };
  std::ranges::stable_sort(infos, {}, distance);
  // The processes of a host spread over the NICs that are equally near.
  const auto nearest = std::ranges::count(infos, distance(infos.front()), distance);
  std::rotate(infos.begin(), infos.begin() + getpid() % nearest, infos.begin() + nearest);
}

void Nics::add(Info info) {
  auto nic = std::make_unique<Nic>(std::move(info));
  const fi_info& opened = nic->rail.info();
  nic->pci = pci_address_of(opened);
  offer_.endpoint_type = static_cast<std::uint8_t>(opened.ep_attr->type);
  offer_.protocol = opened.ep_attr->protocol;
  offer_.address_format = opened.addr_format;
  offer_.rails[nics_.size()] = {hash_of(opened.fabric_attr->name),
                                static_cast<std::uint32_t>(nic->rail.limits().packet),
                                nic->rail.route_table().address(Traffic::packets)};
  nics_.push_back(std::move(nic));
  offer_.rail_count = static_cast<std::uint8_t>(nics_.size());
}

const std::vector<std::uint8_t>& Nics::by_distance(const memory::Placement* placement) {
  const memory::Kind kind = placement != nullptr ? placement->kind : memory::Kind::host;
  const int device = placement != nullptr ? placement->device : 0;
  for (const Order& order : orders_) {
    if (order.kind == kind && order.device == device) return order.nics;
  }
  std::vector<std::uint8_t> order(nics_.size());
  std::iota(order.begin(), order.end(), 0);
  if (placement != nullptr && topology_) {
    const std::optional<PciAddress> gpu = memory::pci_address(*placement);
    std::ranges::stable_sort(order, {},
                             [&](std::uint8_t nic) { return topology_->distance(gpu, nics_[nic]->pci); });
  }
  return orders_.emplace_back(Order{kind, device, std::move(order)}).nics;
}

bool pairs_with(const Offer& ours, std::size_t our_rail, const Offer& theirs, std::size_t their_rail) {
  const std::uint32_t network = theirs.rails[their_rail].network;
  return ours.rails[our_rail].network == network ||
         std::ranges::count(std::span(ours.rails).first(ours.rail_count), network, &Offer::Rail::network) ==
             0;
}

}  // namespace sennit::transport::ofi
