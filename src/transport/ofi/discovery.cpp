#include "transport/ofi/discovery.hpp"

#include <netinet/in.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <filesystem>

#include "base/error.hpp"
#include "base/text.hpp"

namespace sennit::transport::ofi {
namespace {

/// efa-direct adds no copies and no protocol of its own. Where it has no RMA, efa does.
constexpr std::array<std::string_view, 4> rdma_families{"efa-direct", "efa", "cxi", "verbs"};
constexpr std::string_view own_provider = "sennit";

/// libfabric's flag for providers that open others: it also lists those that FI_PROVIDER hides.
constexpr std::uint64_t include_hidden = std::uint64_t{1} << 60;

struct Shape {
  fi_ep_type type;
  bool layered;  ///< Over a utility provider such as ofi_rxm.
};
/// Connections come first, since one peer's can be cut alone. libfabric's tcp also crashes if a
/// connectionless endpoint closes while a peer connects to it. A utility provider comes last: it adds a
/// second protocol, and cannot open what FI_PROVIDER hides.
constexpr std::array shapes{Shape{FI_EP_MSG, false}, Shape{FI_EP_RDM, false}, Shape{FI_EP_RDM, true}};
constexpr std::array<std::uint64_t, 3> capabilities{FI_MSG | FI_RMA | FI_HMEM, FI_MSG | FI_RMA, FI_MSG};

using Entries = std::vector<const fi_info*>;

Info query(const std::string& provider, fi_ep_type type, std::uint64_t caps) {
  const Info hints = duplicate(nullptr);
  // Without FI_LOCAL_COMM, efa opens no shared memory of its own, and so can give a descriptor to sleep on.
  // Asked like that, tcp gives a host that has only loopback no address to listen on.
  hints->caps = caps | (type == FI_EP_RDM ? FI_REMOTE_COMM : 0);
  hints->mode = FI_CONTEXT | FI_CONTEXT2 | FI_RX_CQ_DATA;
  hints->ep_attr->type = type;
  hints->tx_attr->op_flags = FI_TRANSMIT_COMPLETE;
  hints->fabric_attr->prov_name = strdup(provider.c_str());
  fi_domain_attr& domain = *hints->domain_attr;
  domain.threading = FI_THREAD_DOMAIN;
  domain.data_progress = FI_PROGRESS_MANUAL;
  domain.mr_mode = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY | FI_MR_HMEM;
  if (type == FI_EP_RDM) {
    domain.mr_mode |= FI_MR_ENDPOINT;
  } else {
    hints->ep_attr->rx_ctx_cnt = FI_SHARED_CONTEXT;
  }
  fi_info* list = nullptr;
  const int result =
      library().getinfo(library().version, nullptr, nullptr, include_hidden, hints.get(), &list);
  return Info(result == 0 ? list : nullptr);
}

/// Lower is better: a network before loopback, and IPv4 before addresses that may be link-local.
int address_rank(const fi_info* entry) {
  const bool is_socket = entry->addr_format == FI_SOCKADDR || entry->addr_format == FI_SOCKADDR_IN ||
                         entry->addr_format == FI_SOCKADDR_IN6;
  if (!is_socket || entry->src_addr == nullptr) return 1;
  if (static_cast<const sockaddr*>(entry->src_addr)->sa_family == AF_INET) {
    const in_addr_t address = ntohl(static_cast<const sockaddr_in*>(entry->src_addr)->sin_addr.s_addr);
    return address >> IN_CLASSA_NSHIFT == IN_LOOPBACKNET ? 3 : 0;
  }
  const in6_addr& address = static_cast<const sockaddr_in6*>(entry->src_addr)->sin6_addr;
  return IN6_IS_ADDR_LOOPBACK(&address) ? 4 : IN6_IS_ADDR_LINKLOCAL(&address) ? 5 : 2;
}

/// The best entry of each domain, of those that are of a kind with the best of all.
std::vector<Info> one_for_each_nic(Entries entries) {
  std::ranges::stable_sort(entries, {}, address_rank);
  std::vector<Info> nics;
  for (const fi_info* entry : entries) {
    const auto same_nic = [&](const Info& nic) {
      return std::strcmp(nic->domain_attr->name, entry->domain_attr->name) == 0;
    };
    if (address_rank(entry) == address_rank(entries.front()) &&
        entry->ep_attr->protocol == entries.front()->ep_attr->protocol &&
        std::ranges::none_of(nics, same_nic)) {
      nics.push_back(duplicate(entry));
    }
  }
  return nics;
}

/// These free a read twice if its connection ends in the middle of it.
bool has_unsafe_rma(std::string_view provider) {
  return (provider == "tcp" || provider == "net") && library().version < FI_VERSION(1, 18);
}

/// A provider with several fabrics has one of its own name, and calls the others "PROVIDER-VARIANT".
std::vector<Info> find_nics(const std::string& family, const std::vector<std::string>& wanted) {
  const std::string provider = family.substr(0, family.find('-'));
  const auto in_fabric = [&](const fi_info* entry) { return entry->fabric_attr->name == family; };
  for (const Shape shape : shapes) {
    for (const std::uint64_t caps : capabilities) {
      if ((caps & FI_RMA) != 0 && has_unsafe_rma(provider)) continue;
      const Info list = query(provider, shape.type, caps);
      Entries entries;
      for (const fi_info* entry = list.get(); entry != nullptr; entry = entry->next) {
        const std::string name = lowercase(entry->fabric_attr->prov_name);
        const std::string_view fabric = entry->fabric_attr->name;
        if (shape.layered ? !name.starts_with(provider + ';') : name != provider) continue;
        if (family == provider ? fabric.starts_with(provider + '-') : !in_fabric(entry)) continue;
        if (entry->ep_attr->protocol == FI_PROTO_RDMA_CM_IB_XRC) continue;
        if (shape.type == FI_EP_MSG && entry->domain_attr->max_ep_srx_ctx == 0) continue;
        if (!wanted.empty() && std::ranges::count(wanted, entry->domain_attr->name) == 0) continue;
        entries.push_back(entry);
      }
      if (!entries.empty()) return one_for_each_nic(std::move(entries));
    }
  }
  return {};
}

}  // namespace

bool host_has_nic() {
  return std::ranges::any_of(std::array{"/sys/class/infiniband", "/sys/class/cxi"}, [](const char* folder) {
    std::error_code error;
    return std::filesystem::directory_iterator(folder, error) != std::filesystem::directory_iterator();
  });
}

Discovery discover_best(std::span<const std::string_view> families) {
  Discovery first;
  for (const std::string_view family : families) {
    Discovery found{std::string(family), find_nics(std::string(family), {})};
    if (found.nics.empty()) continue;
    if ((found.nics.front()->caps & FI_RMA) != 0) return found;
    if (first.nics.empty()) first = std::move(found);
  }
  return first;
}

Discovery discover(std::string_view rail) {
  if (rail.empty()) {
    if (Discovery found = discover_best(rdma_families); !found.nics.empty()) return found;
    fail(Errc::device,
         "this host has an RDMA NIC, but libfabric's efa, cxi and verbs providers offer none. Check that its "
         "port is up, that /dev/infiniband is there, and for verbs that it has an IP address");
  }

  const std::size_t colon = rail.find(':');
  const std::string family = lowercase(trim(rail.substr(0, colon)));
  const auto wanted = split_list(colon == std::string_view::npos ? "" : rail.substr(colon + 1));
  if (family.empty() || family.find(own_provider) != std::string::npos) {
    fail(Errc::invalid_argument,
         "FI_SENNIT_RAIL cannot be '{}'. It names the provider under Sennit, such as verbs, efa or cxi",
         rail);
  }
  Discovery found{family, find_nics(family, wanted)};
  if (found.nics.empty()) {
    fail(Errc::device,
         "FI_SENNIT_RAIL is '{}', but libfabric offers no such NIC. `fi_info` lists those it has", rail);
  }
  for (const std::string& name : wanted) {
    if (std::ranges::none_of(found.nics, [&](const Info& nic) { return nic->domain_attr->name == name; })) {
      fail(Errc::device,
           "FI_SENNIT_RAIL names the NIC '{}', which {} cannot use beside the others. "
           "`fi_info` lists each NIC as a domain",
           name, family);
    }
  }
  return found;
}

}  // namespace sennit::transport::ofi
