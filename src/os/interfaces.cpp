#include "os/interfaces.hpp"

#include <ifaddrs.h>
#include <net/if.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <memory>

#include "os/socket.hpp"

namespace sennit::os {
namespace {

bool has_entry(const std::string& interface, const char* entry) {
  return access(fmt::format("/sys/class/net/{}/{}", interface, entry).c_str(), F_OK) == 0;
}

std::string default_route_interface() {
  std::ifstream table("/proc/net/route");
  for (std::string name, destination, rest; table >> name >> destination && std::getline(table, rest);) {
    if (destination == "00000000") return name;
  }
  return {};
}

/// Lower is better. Container bridges come late, since each host has the same addresses on them.
unsigned rank(const ifaddrs& entry, const Ip& ip, const std::string& gateway) {
  const std::string name = entry.ifa_name;
  const bool bridge =
      has_entry(name, "bridge") ||
      std::ranges::any_of(std::array{"docker", "br-", "virbr", "cni", "podman", "lxc", "dummy"},
                          [&](const char* prefix) { return name.starts_with(prefix); });
  return (ip.is_loopback() ? 32U : 0U) + ((entry.ifa_flags & IFF_RUNNING) == 0 ? 16U : 0U) +
         (bridge && name != gateway ? 8U : 0U) + (ip.is_v4() ? 0U : 4U) +
         (has_entry(name, "device") ? 0U : 2U) + (name == gateway ? 0U : 1U);
}

}  // namespace

std::vector<Interface> list_interfaces() {
  ifaddrs* list = nullptr;
  if (getifaddrs(&list) != 0) throw_errno("list the network interfaces");
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(list, freeifaddrs);
  const std::string gateway = default_route_interface();
  const Ip link_local = Ip::parse("fe80::").value();
  std::vector<unsigned> ranks;
  std::vector<Interface> interfaces;
  for (const ifaddrs* entry = list; entry != nullptr; entry = entry->ifa_next) {
    if (entry->ifa_addr == nullptr || (entry->ifa_flags & IFF_UP) == 0) continue;
    const auto address = from_sockaddr(entry->ifa_addr, sizeof(sockaddr_storage));
    // A link-local address means nothing without an interface name of the host that dials.
    if (!address || address->ip.in_network(link_local, 10)) continue;
    const unsigned place = rank(*entry, address->ip, gateway);
    const auto after = std::ranges::upper_bound(ranks, place);
    interfaces.insert(interfaces.begin() + (after - ranks.begin()), {entry->ifa_name, address->ip});
    ranks.insert(after, place);
  }
  return interfaces;
}

}  // namespace sennit::os
