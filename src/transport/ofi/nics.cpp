#include "transport/ofi/nics.hpp"

#include <unistd.h>

#include <algorithm>
#include <numeric>

#include "base/error.hpp"
#include "base/log.hpp"
#include "os/interfaces.hpp"
#include "os/socket.hpp"
#include "transport/ofi/discovery.hpp"

namespace sennit::transport::ofi {
namespace {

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

/// Every RoCE port has the same name for its fabric, so the IP network counts too.
std::uint32_t network_of(const fi_info& info) {
  const bool has_ip =
      info.src_addr != nullptr && (info.addr_format == FI_SOCKADDR || info.addr_format == FI_SOCKADDR_IN ||
                                   info.addr_format == FI_SOCKADDR_IN6);
  const auto address = has_ip ? os::from_sockaddr(info.src_addr, info.src_addrlen) : std::nullopt;
  return hash_of(info.fabric_attr->name + (address ? os::network_of(address->ip) : ""));
}

}  // namespace

bool Nic::revive(os::Time now) {
  if (now < next_revival || (packets && !packets->unused())) return false;
  next_revival = now + std::chrono::seconds(1);
  rail.close_endpoints();
  packets.reset();
  rail.reopen();
  return true;
}

Nics::Nics(std::string_view rail) : guards_(std::make_unique<std::uint64_t[]>(max_exposures)) {
  Discovery found = discover(rail);
  family_ = found.family;
  family_.copy(inventory_.family.data(), inventory_.family.size() - 1);
  if (found.nics.size() > 1) sort_by_distance(found.nics);
  found.nics.resize(std::min(found.nics.size(), max_nics));
  for (Info& info : found.nics) {
    const fi_info& entry = *info;
    slots_.push_back({std::move(info), network_of(entry), pci_address_of(entry)});
  }
  opened_.reserve(slots_.size());
  for (std::size_t number = 0; number < slots_.size() && inventory_.rail_count < max_rails; ++number) {
    const auto offered = std::span(inventory_.rails).first(inventory_.rail_count);
    if (std::ranges::count(offered, slots_[number].network, &Inventory::Rail::network) > 0) continue;
    if (Nic* nic = open(number)) add_to_inventory(*nic);
  }
  if (opened_.empty()) throw Error(Errc::device, refusal_);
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

Nic* Nics::open(std::size_t number) {
  Slot& slot = slots_[number];
  if (!slot.info) return slot.nic.get();
  const std::string name = slot.info->domain_attr->name;
  try {
    slot.nic = std::make_unique<Nic>(std::move(slot.info), name_of(number));
    opened_.push_back(slot.nic.get());
  } catch (const Error& error) {
    if (refusal_.empty())
      refusal_ = fmt::format("cannot open the {} NIC {}: {}", family_, name, error.what());
  }
  if (!refusal_.empty() && !opened_.empty()) warn_once("ofi-nic", refusal_ + ". Using the other NICs.");
  return slot.nic.get();
}

void Nics::add_to_inventory(Nic& nic) {
  const fi_info& info = nic.rail.info();
  inventory_.endpoint_type = static_cast<std::uint8_t>(info.ep_attr->type);
  inventory_.protocol = info.ep_attr->protocol;
  inventory_.address_format = info.addr_format;
  inventory_.rails[inventory_.rail_count++] = {nic.name.network,
                                               static_cast<std::uint32_t>(nic.rail.limits().packet),
                                               nic.rail.route_table().address(Traffic::packets)};
}

const Nics::Order& Nics::by_distance(const memory::Placement* device) {
  const memory::Kind kind = device != nullptr ? device->kind : memory::Kind::host;
  const int ordinal = device != nullptr ? device->device : 0;
  for (const Order& order : orders_) {
    if (order.kind == kind && order.device == ordinal) return order;
  }
  Order order{kind, ordinal, std::vector<std::uint8_t>(size()), size()};
  std::iota(order.nics.begin(), order.nics.end(), 0);
  if (device != nullptr && topology_) {
    const std::optional<PciAddress> gpu = memory::pci_address(*device);
    const auto distance = [&](std::uint8_t nic) { return topology_->distance(gpu, slots_[nic].pci); };
    std::ranges::stable_sort(order.nics, {}, distance);
    order.near = std::ranges::count(order.nics, distance(order.nics.front()), distance);
  }
  order.near = std::min(order.near, max_rails);
  return orders_.emplace_back(std::move(order));
}

bool Nics::is_near(const memory::Placement* device, NicName ours) {
  const Order& order = by_distance(device);
  return std::ranges::count(std::span(order.nics).first(order.near), ours.number) > 0;
}

bool Nics::pair(NicName ours, NicName theirs) const {
  return ours.network == theirs.network || std::ranges::count(slots_, theirs.network, &Slot::network) == 0;
}

Place Nics::guard_on(Nic& nic, std::size_t slot) const {
  if (!nic.guards || !nic.guards->usable())
    nic.guards = nic.rail.enrol(std::as_writable_bytes(std::span(guards(), max_exposures)), FI_REMOTE_READ);
  return nic.guards->place(guards() + slot);
}

}  // namespace sennit::transport::ofi
