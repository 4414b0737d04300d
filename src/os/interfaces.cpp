#include "os/interfaces.hpp"

#include <ifaddrs.h>
#include <linux/rtnetlink.h>
#include <net/if.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <climits>
#include <fstream>
#include <memory>
#include <set>

#include "base/text.hpp"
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

struct Assignment {
  Interface interface;
  unsigned flags;
  std::optional<Ip> mask;
};

std::size_t bits_in(const Ip& mask) {
  std::size_t bits = 0;
  for (const std::byte octet : mask.bytes()) bits += std::popcount(std::to_integer<unsigned>(octet));
  return bits;
}

/// For sandboxes that forbid netlink, on which getifaddrs() relies.
std::vector<Assignment> assignments_without_netlink() {
  const auto probe = Descriptor::open("list the network interfaces",
                                      [] { return socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0); });
  std::vector<Assignment> assignments;
  const auto add = [&](const std::string& name, const Ip& ip) {
    ifreq request{};
    name.copy(request.ifr_name, sizeof request.ifr_name - 1);
    if (ioctl(probe.get(), SIOCGIFFLAGS, &request) == 0)
      assignments.push_back({{name, ip}, static_cast<unsigned short>(request.ifr_flags)});
  };
  ifconf list{};
  if (ioctl(probe.get(), SIOCGIFCONF, &list) != 0) throw_errno("list the network interfaces");
  std::vector<ifreq> entries(static_cast<std::size_t>(list.ifc_len) / sizeof(ifreq));
  list.ifc_req = entries.data();
  if (ioctl(probe.get(), SIOCGIFCONF, &list) != 0) throw_errno("list the network interfaces");
  entries.resize(std::min(entries.size(), static_cast<std::size_t>(list.ifc_len) / sizeof(ifreq)));
  for (const ifreq& entry : entries) {
    if (const auto address = from_sockaddr(&entry.ifr_addr, sizeof entry.ifr_addr))
      add(entry.ifr_name, address->ip);
  }
  // Each line has 32 hexadecimal digits, four numbers and a name.
  std::ifstream table("/proc/net/if_inet6");
  for (std::string digits, unused, name; table >> digits >> unused >> unused >> unused >> unused >> name;) {
    for (std::size_t at = 4; at < digits.size(); at += 5) digits.insert(at, 1, ':');
    auto ip = Ip::parse(digits);
    if (ip && ip->is_link_local()) ip->scope = if_nametoindex(name.c_str());
    if (ip) add(name, *ip);
  }
  return assignments;
}

std::vector<Assignment> list_assignments() {
  ifaddrs* list = nullptr;
  if (getifaddrs(&list) != 0) return assignments_without_netlink();
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(list, freeifaddrs);
  std::vector<Assignment> assignments;
  for (const ifaddrs* entry = list; entry != nullptr; entry = entry->ifa_next) {
    if (entry->ifa_addr == nullptr) continue;
    const auto address = from_sockaddr(entry->ifa_addr, sizeof(sockaddr_storage));
    if (!address) continue;
    Assignment& assignment =
        assignments.emplace_back(Assignment{{entry->ifa_name, address->ip}, entry->ifa_flags});
    if (entry->ifa_netmask == nullptr) continue;
    if (const auto mask = from_sockaddr(entry->ifa_netmask, sizeof(sockaddr_storage)))
      assignment.mask = mask->ip;
  }
  return assignments;
}

/// Compared field by field; lower is better.
struct Rank {
  bool loopback;
  bool link_local;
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
  const std::set<unsigned> routed = interfaces_with_default_route();
  const std::set<unsigned> used = interfaces_with_neighbours();
  std::set<std::pair<unsigned, bool>> seen;
  std::vector<Rank> ranks;
  std::vector<Interface> interfaces;
  for (const auto& [interface, flags, mask] : list_assignments()) {
    if ((flags & IFF_UP) == 0) continue;
    const auto& [name, ip] = interface;
    const unsigned index = if_nametoindex(name.c_str());
    const Rank rank{.loopback = ip.is_loopback(),
                    .link_local = ip.is_link_local(),
                    .no_carrier = (flags & (IFF_RUNNING | has_carrier)) == 0,
                    .private_bridge = !routed.contains(index) && is_bridge(name),
                    .repeat = !ip.is_link_local() && !seen.emplace(index, ip.is_v4()).second,
                    .v6 = !ip.is_v4(),
                    .slowness = -speed_of(name),
                    .no_default_route = !routed.contains(index),
                    .no_neighbours = !used.contains(index)};
    const auto after = std::ranges::upper_bound(ranks, rank);
    interfaces.insert(interfaces.begin() + (after - ranks.begin()), interface);
    ranks.insert(after, rank);
  }
  // An address has room for only a few, and the way out of this host must be one of them.
  const auto way_out = std::ranges::find(ranks, false, &Rank::no_default_route) - ranks.begin();
  const std::ptrdiff_t last_place = !ranks.empty() && ranks.front().v6 ? 1 : 3;
  if (way_out > last_place && way_out < std::ssize(ranks) && !ranks[way_out].link_local)
    std::rotate(interfaces.begin() + last_place, interfaces.begin() + way_out,
                interfaces.begin() + way_out + 1);
  return interfaces;
}

std::vector<Ip> with_scopes(const std::vector<Ip>& ips) {
  std::vector<Ip> scoped;
  for (const Ip& ip : ips) {
    const std::size_t before = scoped.size();
    if (ip.is_link_local() && ip.scope == 0) {
      for (const Interface& interface : list_interfaces()) {
        const Ip candidate{ip.octets, interface.ip.scope};
        if (candidate.scope != 0 && std::ranges::count(scoped, candidate) == 0) scoped.push_back(candidate);
      }
    }
    if (scoped.size() == before) scoped.push_back(ip);
  }
  return scoped;
}

bool names_this_host(const std::string& name, std::span<const Ip> ips) {
  if (Ip::parse(name) || !std::ranges::all_of(ips, &Ip::is_loopback)) return false;
  const auto first_label = [](std::string_view full) { return lowercase(full.substr(0, full.find('.'))); };
  std::array<char, HOST_NAME_MAX + 1> own{};
  gethostname(own.data(), own.size() - 1);
  const std::string label = first_label(name);
  return !label.starts_with("localhost") && !name.ends_with(".localhost") &&
         (label == first_label(own.data()) || std::ranges::count(ips, Ip::parse("127.0.1.1")) > 0);
}

std::string network_of(const Ip& ip) {
  for (const auto& [interface, flags, mask] : list_assignments()) {
    if (!mask || interface.ip.octets != ip.octets) continue;
    Ip network;
    std::ranges::transform(ip.octets, mask->octets, network.octets.begin(), std::bit_and<>());
    return fmt::format("{}/{}", network.text(), bits_in(*mask));
  }
  return {};
}

bool is_attached(const Ip& ip) try {
  // The mask of a point-to-point link says nothing of who is at its other end.
  return std::ranges::any_of(list_assignments(), [&](const Assignment& own) {
    return (own.flags & (IFF_UP | IFF_POINTOPOINT)) == IFF_UP && own.mask && !own.mask->is_any() &&
           ip.in_network(own.interface.ip, bits_in(*own.mask));
  });
} catch (const Error&) {
  return false;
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
