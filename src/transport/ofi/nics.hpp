// The NICs of one endpoint, with what all of its peers share on each.
#pragma once

#include <algorithm>
#include <deque>

#include "transport/ofi/packets.hpp"
#include "transport/ofi/posts.hpp"
#include "transport/ofi/registry.hpp"
#include "transport/ofi/topology.hpp"

namespace sennit::transport::ofi {

/// Each further NIC costs a registration, which pays off only if it carries about this much.
constexpr std::size_t stripe_size = 512 * KiB;

struct Nic {
  Nic(Info info, NicName name) : rail(std::move(info)), name(name) {}
  ~Nic() { rail.close_endpoints(); }

  /// Whether it can read and write that memory. `device` is null for host memory.
  [[nodiscard]] bool reaches(const memory::Placement* device) const {
    return rail.limits().access > 0 && (device == nullptr || rail.limits().device);
  }

  /// Throws if it cannot.
  void open_packets() {
    if (!packets) packets = std::make_unique<PacketPool>(rail);
  }
  /// For one whose rail has failed as a whole. It waits until no peer's packets are left on it. True if it
  /// has closed the endpoints.
  bool revive(os::Time now);

  Rail rail;
  const NicName name;
  Registry registry{rail};
  /// It is polled until then for the sake of peers' lanes, even if nothing else uses it.
  os::Time wanted_until;
  bool wanted = false;
  os::Time next_revival;
  // These are made on first use.
  std::unique_ptr<PacketPool> packets;
  std::unique_ptr<Posts> posts;
  std::unique_ptr<Region> guards;
};

class Nics {
 public:
  /// Finds the NICs of `rail` (FI_SENNIT_RAIL), and opens the nearest on each network. Throws if none opens.
  explicit Nics(std::string_view rail);

  [[nodiscard]] std::size_t size() const { return slots_.size(); }
  [[nodiscard]] NicName name_of(std::uint32_t number) const { return {number, slots_[number].network}; }
  /// Opens it on first use. Null if that fails.
  Nic* open(std::size_t number);
  /// Those of the inventory come first, in its order.
  [[nodiscard]] const std::vector<Nic*>& opened() const { return opened_; }
  [[nodiscard]] const std::string& family() const { return family_; }
  [[nodiscard]] const Inventory& inventory() const { return inventory_; }

  /// Gives `take` the NICs that reach that memory, the nearest first, until it has accepted `wanted`. Once it
  /// has one, a GPU gets no NIC that is further away: that is some other GPU's. Returns the number accepted.
  template <typename Filter, typename Take>
  std::size_t choose(const memory::Placement* device, std::size_t wanted, Filter&& filter, Take&& take) {
    const Order& order = by_distance(device);
    std::size_t count = 0;
    for (std::size_t i = 0; i < order.nics.size() && count < wanted && (count == 0 || i < order.near); ++i) {
      Nic* nic = filter(name_of(order.nics[i])) ? open(order.nics[i]) : nullptr;
      if (nic != nullptr && nic->rail.failure().empty() && nic->reaches(device) && take(*nic)) ++count;
    }
    return count;
  }
  template <typename Take>
  std::size_t choose(const memory::Placement* device, std::size_t wanted, Take&& take) {
    return choose(
        device, wanted, [](NicName /*nic*/) { return true; }, take);
  }
  /// A filter for choose(): the NICs on one of that peer's networks, or all if none is.
  [[nodiscard]] auto facing(const Inventory& peer) const {
    const auto shared = [&peer](std::uint32_t network) {
      return std::ranges::count(std::span(peer.rails).first(peer.rail_count), network,
                                &Inventory::Rail::network) > 0;
    };
    // An inventory that is full may leave networks out.
    const bool all = peer.rail_count == max_rails || std::ranges::none_of(slots_, shared, &Slot::network);
    return [=](NicName nic) { return all || shared(nic.network); };
  }
  /// Whether a NIC of ours is among the nearest to that memory.
  bool is_near(const memory::Placement* device, NicName ours);
  /// Whether two NICs should talk: they are on one network, or the peer's is on none of ours, so that only
  /// routing can reach it.
  [[nodiscard]] bool pair(NicName ours, NicName theirs) const;

  /// A word for each exposure, which peers read to learn whether it is still in force.
  static constexpr std::size_t max_exposures = 16384;
  [[nodiscard]] std::uint64_t* guards() const { return guards_.get(); }
  /// Throws if the NIC cannot register them.
  Place guard_on(Nic& nic, std::size_t slot) const;

 private:
  struct Slot {
    Info info;  ///< Null once it has been tried.
    std::uint32_t network;
    std::optional<PciAddress> pci;
    std::unique_ptr<Nic> nic;
  };
  struct Order {
    memory::Kind kind;
    int device;
    std::vector<std::uint8_t> nics;
    std::size_t near;
  };

  void sort_by_distance(std::vector<Info>& infos);
  const Order& by_distance(const memory::Placement* device);
  void add_to_inventory(Nic& nic);

  std::string family_;
  std::unique_ptr<Topology> topology_;
  std::unique_ptr<std::uint64_t[]> guards_;
  std::vector<Slot> slots_;
  std::vector<Nic*> opened_;
  std::deque<Order> orders_;
  std::string refusal_;  ///< Of the first NIC that did not open.
  Inventory inventory_;
};

}  // namespace sennit::transport::ofi
