#include "os/interfaces.hpp"

#include <ifaddrs.h>
#include <linux/rtnetlink.h>
#include <net/if.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <memory>
#include <set>

#include "os/socket.hpp"

namespace sennit::os {
namespace {

/// IFF_LOWER_UP, whose header clashes with the C library's.
constexpr unsigned has_carrier = 1U << 16;

/// Empty if there is none of that type.
Bytes attribute(Bytes attributes, std::uint16_t type) {
  while (attributes.size() >= sizeof(rtattr)) {
    const auto head = load<rtattr>(attributes.data());
    if (head.rta_len < sizeof head || head.rta_len > attributes.size()) break;
    if (head.rta_type == type) return attributes.first(head.rta_len).subspan(sizeof head);
    attributes = attributes.subspan(std::min<std::size_t>(RTA_ALIGN(head.rta_len), attributes.size()));
  }
  return {};
}

/// Visits each entry of one of the kernel's tables, or none if it cannot be read.
template <typename Entry, typename Visitor>
void read_table(std::uint16_t request, Visitor&& visit) {
  const auto kernel =
      Descriptor::try_open([] { return socket(AF_NETLINK, SOCK_RAW | SOCK_CLOEXEC, NETLINK_ROUTE); });
  const struct {
    nlmsghdr head;
    Entry filter;
  } question{{sizeof question, request, NLM_F_REQUEST | NLM_F_DUMP}, {}};
  if (!kernel || send_bytes(kernel.get(), bytes_of(question)) < 0) return;
  std::vector<std::byte> room(32 * KiB);
  for (ssize_t size = 0; (size = recv(kernel.get(), room.data(), room.size(), MSG_DONTWAIT)) > 0;) {
    for (Bytes left = Bytes(room).first(static_cast<std::size_t>(size)); left.size() >= sizeof question;) {
      const auto head = load<nlmsghdr>(left.data());
      if (head.nlmsg_type < RTM_BASE || head.nlmsg_len < sizeof question || head.nlmsg_len > left.size())
        return;
      visit(load<Entry>(left.data() + sizeof head), left.first(head.nlmsg_len).subspan(sizeof question));
      left = left.subspan(std::min<std::size_t>(NLMSG_ALIGN(head.nlmsg_len), left.size()));
    }
  }
}

std::set<unsigned> interfaces_with_default_route() {
  std::set<unsigned> indices;
  read_table<rtmsg>(RTM_GETROUTE, [&](const rtmsg& route, Bytes attributes) {
    const Bytes index = attribute(attributes, RTA_OIF);
    if (route.rtm_dst_len == 0 && route.rtm_type == RTN_UNICAST && index.size() == sizeof(unsigned))
      indices.insert(load<unsigned>(index.data()));
  });
  return indices;
}

/// Those on which another host has answered, as the one that launched this process has.
std::set<unsigned> interfaces_with_neighbours() {
  std::set<unsigned> indices;
  read_table<ndmsg>(RTM_GETNEIGH, [&](const ndmsg& neighbour, Bytes attributes) {
    const Bytes ip = attribute(attributes, NDA_DST);
    if ((neighbour.ndm_state & (NUD_REACHABLE | NUD_STALE | NUD_DELAY | NUD_PROBE | NUD_PERMANENT)) != 0 &&
        (ip.size() == 4 || (ip.size() == 16 && !Ip::from(ip).is_link_local()))) {
      indices.insert(static_cast<unsigned>(neighbour.ndm_ifindex));
    }
  });
  return indices;
}

bool has_entry(const std::string& interface, const char* entry) {
  return access(fmt::format("/sys/class/net/{}/{}", interface, entry).c_str(), F_OK) == 0;
}

bool is_bridge(const std::string& name) {
  return has_entry(name, "bridge") ||
         std::ranges::any_of(std::array{"docker", "br-", "virbr", "cni", "podman", "lxc", "dummy"},
                             [&](const char* prefix) { return name.starts_with(prefix); });
}

/// In Mbit/s, and at least 1 for hardware. What a virtual interface claims means nothing, so that has 0.
long speed_of(const std::string& name) {
  if (!has_entry(name, "device") && !has_entry(name, "bonding")) return 0;
  long speed = 0;
  std::ifstream(fmt::format("/sys/class/net/{}/speed", name)) >> speed;
  return std::max(speed, 1L);
}

/// Compared field by field; lower is better.
struct Rank {
  bool loopback;
  bool no_carrier;
  bool private_bridge;  ///< Each host has the same addresses on its container bridges.
  bool repeat;          ///< The interface has an earlier address of this family.
  bool v6;
  long slowness;
  bool no_default_route;
  bool no_neighbours;

  auto operator<=>(const Rank&) const = default;  // NOLINT(modernize-use-nullptr)
};

}  // namespace

std::vector<Interface> list_interfaces() {
  ifaddrs* list = nullptr;
  if (getifaddrs(&list) != 0) throw_errno("list the network interfaces");
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(list, freeifaddrs);
  const std::set<unsigned> routed = interfaces_with_default_route();
  const std::set<unsigned> used = interfaces_with_neighbours();
  std::set<std::pair<unsigned, bool>> seen;
  std::vector<Rank> ranks;
  std::vector<Interface> interfaces;
  for (const ifaddrs* entry = list; entry != nullptr; entry = entry->ifa_next) {
    if (entry->ifa_addr == nullptr || (entry->ifa_flags & IFF_UP) == 0) continue;
    const auto address = from_sockaddr(entry->ifa_addr, sizeof(sockaddr_storage));
    if (!address || address->ip.is_link_local()) continue;
    const std::string name = entry->ifa_name;
    const unsigned index = if_nametoindex(entry->ifa_name);
    const Rank rank{.loopback = address->ip.is_loopback(),
                    .no_carrier = (entry->ifa_flags & (IFF_RUNNING | has_carrier)) == 0,
                    .private_bridge = !routed.contains(index) && is_bridge(name),
                    .repeat = !seen.emplace(index, address->ip.is_v4()).second,
                    .v6 = !address->ip.is_v4(),
                    .slowness = -speed_of(name),
                    .no_default_route = !routed.contains(index),
                    .no_neighbours = !used.contains(index)};
    const auto after = std::ranges::upper_bound(ranks, rank);
    interfaces.insert(interfaces.begin() + (after - ranks.begin()), {name, address->ip});
    ranks.insert(after, rank);
  }
  // An address has room for only a few, and the way out of this host must be one of them.
  const auto way_out = std::ranges::find(ranks, false, &Rank::no_default_route) - ranks.begin();
  const std::ptrdiff_t last_place = !ranks.empty() && ranks.front().v6 ? 1 : 3;
  if (way_out > last_place && way_out < std::ssize(ranks))
    std::rotate(interfaces.begin() + last_place, interfaces.begin() + way_out,
                interfaces.begin() + way_out + 1);
  return interfaces;
}

bool is_own_address(const Ip& ip) {
  if (ip.is_loopback() || ip.is_any()) return true;
  // To connect a datagram socket sends nothing, and shows the source address that the route gives.
  sockaddr_storage storage{};
  const socklen_t size = to_sockaddr({ip, 1}, storage);
  const auto probe =
      Descriptor::try_open([&] { return socket(storage.ss_family, SOCK_DGRAM | SOCK_CLOEXEC, 0); });
  return probe && connect(probe.get(), reinterpret_cast<const sockaddr*>(&storage), size) == 0 &&
         local_address(probe.get()).ip == ip;
}

}  // namespace sennit::os
