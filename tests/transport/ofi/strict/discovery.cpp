// The kinds of NIC that the provider offers, and to whom.
#include <netinet/in.h>
#include <rdma/providers/fi_prov.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "model.hpp"

namespace strict {
namespace {

// libfabric 1.17's headers lack it.
constexpr std::uint64_t flag_core_only = std::uint64_t{1} << 59;

constexpr int efa_regions = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY | FI_MR_HMEM;
constexpr Profile efa_direct{.name = "strict-efa-direct",
                             .mode = FI_CONTEXT2 | FI_RX_CQ_DATA,
                             .mr_mode = efa_regions,
                             .rma = true,
                             .send_limit = 8192,
                             .inject_limit = 32,
                             .size_options = true,
                             .sleeps = true,
                             .reads_need_entry = true,
                             .needs_events = true};
constexpr Profile cxi{.name = "strict-cxi",
                      .mr_mode = FI_MR_ENDPOINT | FI_MR_ALLOCATED | FI_MR_PROV_KEY,
                      .rma = true,
                      .send_limit = UINT32_MAX,
                      .inject_limit = 192,
                      .ordered = true,
                      .sleeps = true,
                      .keeps_keys = true};
constexpr std::array profiles{
    Profile{.name = "strict-efa",
            .mr_mode = efa_regions,
            .rma = true,
            .send_limit = SIZE_MAX,
            .inject_limit = 4096,
            .size_options = true,
            .sleeps = true,
            .own_shm = true,
            .needs_events = true},
    efa_direct,
    Profile{.name = "strict-efa-direct-plain",
            .mode = FI_CONTEXT2,
            .mr_mode = efa_regions,
            .send_limit = efa_direct.send_limit,
            .inject_limit = efa_direct.inject_limit,
            .size_options = true,
            .needs_events = true},
    cxi,
    [] {
      Profile keyed = cxi;
      keyed.name = "strict-cxi-keyed";
      keyed.mr_mode &= ~FI_MR_PROV_KEY;
      keyed.keeps_keys = false;
      return keyed;
    }(),
};

/// Every copy of an entry shares one description, which is never freed.
fid_nic* describe_nic(std::size_t index) {
  static fi_ops calls{.size = sizeof(fi_ops),
                      .close = [](fid*) { return 0; },
                      .control =
                          [](fid* nic, int command, void* copy) {
                            if (command == FI_DUP) *static_cast<fid**>(copy) = nic;
                            return command == FI_DUP ? 0 : -FI_ENOSYS;
                          }};
  static std::array<fi_bus_attr, most_nics> buses;
  static std::array<fid_nic, most_nics> nics;
  if (nics[index].bus_attr == nullptr) {
    buses[index] = {FI_BUS_PCI, {{.bus_id = static_cast<std::uint8_t>(0x10 * (index + 1) + 1)}}};
    nics[index] = {.fid = {FI_CLASS_NIC, nullptr, &calls}, .bus_attr = &buses[index]};
  }
  return &nics[index];
}

bool satisfies(const Profile& profile, const fi_info& hints) {
  std::uint64_t caps = FI_MSG | FI_SEND | FI_RECV | FI_LOCAL_COMM | FI_REMOTE_COMM;
  if (profile.rma && !(profile.reads_need_entry && world().lacks_direct_rma)) caps |= FI_RMA;
  if (world().gpu != Gpu::not_offered) caps |= FI_HMEM;
  return hints.ep_attr->type == FI_EP_RDM && (hints.caps & ~caps) == 0 && (profile.mode & ~hints.mode) == 0 &&
         (profile.mr_mode & ~hints.domain_attr->mr_mode) == 0 &&
         (profile.ordered || hints.tx_attr->msg_order == 0);
}

int get_info(std::uint32_t, const char*, const char*, std::uint64_t flags, const fi_info* hints,
             fi_info** result) {
  // It answers only to its name, so that it is no rival to the provider under test.
  if (hints == nullptr || hints->fabric_attr == nullptr || hints->fabric_attr->prov_name == nullptr ||
      (flags & flag_core_only) != 0) {
    return -FI_ENODATA;
  }
  const std::lock_guard lock(world().mutex);
  fi_info** next = result;
  for (const Profile& profile : profiles) {
    for (std::size_t nic = 0; nic < world().nic_count && satisfies(profile, *hints); ++nic) {
      fi_info* info = *next = fi_allocinfo();
      next = &info->next;
      const bool names_reach = (hints->caps & (FI_LOCAL_COMM | FI_REMOTE_COMM)) != 0;
      info->caps = hints->caps | (names_reach ? 0 : FI_LOCAL_COMM | FI_REMOTE_COMM);
      info->mode = profile.mode;
      if (world().has_ip) {
        const sockaddr_in address{AF_INET, 0, {htonl(0x0a4d0001 + (world().nics[nic].network << 16))}};
        info->addr_format = FI_SOCKADDR_IN;
        info->src_addrlen = sizeof address;
        info->src_addr = std::memcpy(std::malloc(sizeof address), &address, sizeof address);
      }
      if (!world().is_software) info->nic = describe_nic(nic);
      info->tx_attr->op_flags = hints->tx_attr->op_flags;
      info->fabric_attr->name = strdup(profile.name);
      info->domain_attr->name = strdup(("nic" + std::to_string(nic)).c_str());
      info->domain_attr->mr_mode = profile.mr_mode;
      info->domain_attr->mr_key_size = profile.keeps_keys ? 8 : 4;
      info->ep_attr->type = FI_EP_RDM;
      const bool rma = (hints->caps & FI_RMA) != 0;
      info->ep_attr->max_msg_size = !profile.size_options ? std::min(profile.send_limit, world().read_limit)
                                    : rma                 ? std::max(profile.send_limit, world().read_limit)
                                                          : profile.send_limit;
      info->tx_attr->inject_size = profile.inject_limit;
      info->tx_attr->size = info->rx_attr->size = queue_depth;
    }
  }
  return next == result ? -FI_ENODATA : 0;
}

}  // namespace

const Profile* profile_named(std::string_view name) {
  return std::ranges::find(profiles, name, &Profile::name);
}

}  // namespace strict

extern "C" __attribute__((visibility("default"))) fi_provider* fi_prov_ini() {
  static fi_provider provider{.version = FI_VERSION(1, 0),
                              .fi_version = fi_version(),
                              .name = "strict",
                              .getinfo = strict::get_info,
                              .fabric = strict::open_fabric,
                              .cleanup = [] {}};
  return &provider;
}
