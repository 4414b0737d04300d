// fi_getinfo: one answer, made from the hints, or a line in the log that names the hint that cannot be met.
#include "libfabric/info.hpp"

#include <rdma/providers/fi_prov.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <memory>

#include "base/log.hpp"
#include "base/settings.hpp"
#include "base/text.hpp"
#include "libfabric/limits.hpp"
#include "libfabric/names.hpp"
#include "libfabric/open_mpi.hpp"
#include "libfabric/registration.hpp"
#include "os/socket.hpp"
#include "wireup/listeners.hpp"

namespace sennit::provider {
namespace {

template <typename... Arguments>
void require(bool met, fmt::format_string<Arguments...> format, Arguments&&... arguments) {
  if (!met) fail(Errc::unsupported, format, std::forward<Arguments>(arguments)...);
}

/// `type` says how libfabric names the bits.
std::uint64_t subset(const char* hint, std::uint64_t asked, std::uint64_t offered, fi_type type) {
  const std::uint64_t missing = asked & ~offered;
  std::array<char, 512> names{};
  require(missing == 0, "{} asks for {} ({:#x})", hint,
          missing == 0 ? "" : fi_tostr_r(names.data(), names.size(), &missing, type), missing);
  return asked;
}

std::size_t at_most(const char* hint, std::size_t asked, std::size_t offered) {
  require(asked <= offered, "{} is {}, and the limit is {}", hint, asked, offered);
  return offered;
}

char* own_name(const char* hint, const char* asked) {
  require(asked == nullptr || strcasecmp(asked, provider_name) == 0, "{} is '{}', not '{}'", hint,
          asked == nullptr ? "" : asked, provider_name);
  char* name = strdup(provider_name);
  if (name == nullptr) throw std::bad_alloc();
  return name;
}

/// Later releases append fields, so only those that 1.17 has are copied.
template <typename Attributes>
Attributes hinted(const Attributes* attributes) {
  return attributes == nullptr ? Attributes{} : *attributes;
}

/// A program that has no use for device memory never has a GPU's library loaded.
std::uint64_t device_caps(const fi_info& hints) {
  const std::uint64_t asked = hints.caps | hinted(hints.tx_attr).caps | hinted(hints.rx_attr).caps;
  if (hints.caps != 0 && (asked & limit::device_caps) == 0) return 0;
  memory::discover_devices();
  return memory::available(memory::Kind::cuda) || memory::available(memory::Kind::rocm) ? limit::device_caps
                                                                                        : 0;
}

void grant_caps(const fi_info& hints, fi_info& info) {
  const std::uint64_t devices = device_caps(hints);
  const std::uint64_t offered = limit::caps | devices;
  const std::uint64_t transmit = subset("tx_attr->caps", hinted(hints.tx_attr).caps, offered, FI_TYPE_CAPS);
  const std::uint64_t receive = subset("rx_attr->caps", hinted(hints.rx_attr).caps, offered, FI_TYPE_CAPS);
  std::uint64_t caps = subset("caps", hints.caps, offered, FI_TYPE_CAPS);
  if ((caps & limit::operations) == 0) caps |= caps == 0 ? offered : limit::operations;
  info.caps = complete_caps(caps) | limit::free_caps;
  // A side's own hint narrows that side, and cannot widen it.
  const auto side = [&](const char* hint, std::uint64_t asked, std::uint64_t all) {
    subset(hint, asked & all & (limit::operations | limit::message_directions | limit::access_directions),
           info.caps, FI_TYPE_CAPS);
    info.caps |= asked & all;
    return ((asked & limit::operations) == 0 ? info.caps : (complete_caps(asked) | devices) & info.caps) &
           all;
  };
  info.caps |= (transmit | receive) & devices;
  info.tx_attr->caps = side("tx_attr->caps, beyond caps,", transmit, limit::transmit_caps | devices);
  info.rx_attr->caps = side("rx_attr->caps, beyond caps,", receive, limit::receive_caps | devices);
}

void grant_queues(const fi_info& hints, fi_info& info) {
  const fi_tx_attr transmit = hinted(hints.tx_attr);
  const fi_rx_attr receive = hinted(hints.rx_attr);
  const std::uint64_t orders =
      subset("tx_attr->msg_order", transmit.msg_order, limit::orders, FI_TYPE_MSG_ORDER) |
      subset("rx_attr->msg_order", receive.msg_order, limit::orders, FI_TYPE_MSG_ORDER) | limit::free_orders;
  require(transmit.comp_order == 0 && receive.comp_order == 0,
          "comp_order is set, and completions have no order");
  info.tx_attr->msg_order = info.rx_attr->msg_order = orders;
  info.tx_attr->op_flags =
      subset("tx_attr->op_flags", transmit.op_flags, limit::transmit_flags, FI_TYPE_OP_FLAGS);
  info.tx_attr->inject_size = at_most("tx_attr->inject_size", transmit.inject_size, limit::inject_size);
  at_most("tx_attr->size", transmit.size, limit::queue_size);
  info.tx_attr->iov_limit = at_most("tx_attr->iov_limit", transmit.iov_limit, limit::segments);
  info.tx_attr->rma_iov_limit = at_most("tx_attr->rma_iov_limit", transmit.rma_iov_limit, limit::segments);
  info.rx_attr->op_flags =
      subset("rx_attr->op_flags", receive.op_flags, limit::receive_flags, FI_TYPE_OP_FLAGS);
  info.rx_attr->iov_limit = at_most("rx_attr->iov_limit", receive.iov_limit, limit::segments);
  // Programs size their pools by these, so the limit is reported only to one that asks for it.
  constexpr std::size_t usual_size = 2048;
  info.tx_attr->size = std::max(transmit.size, usual_size);
  info.rx_attr->size = std::max(receive.size, usual_size);
}

void grant_endpoint(const fi_info& hints, fi_info& info) {
  const fi_ep_attr asked = hinted(hints.ep_attr);
  fi_ep_attr& granted = *info.ep_attr;
  require(asked.type == FI_EP_UNSPEC || asked.type == FI_EP_RDM, "ep_attr->type is not FI_EP_RDM");
  require(asked.protocol == FI_PROTO_UNSPEC, "ep_attr->protocol names another provider's");
  require(asked.auth_key_size == 0, "ep_attr->auth_key is set, and there are no authorization keys");
  granted.type = FI_EP_RDM;
  granted.protocol_version = at_most("ep_attr->protocol_version", asked.protocol_version, 1);
  granted.max_msg_size = at_most("ep_attr->max_msg_size", asked.max_msg_size, limit::message_size);
  granted.max_order_raw_size =
      at_most("ep_attr->max_order_raw_size", asked.max_order_raw_size, limit::message_size);
  granted.max_order_war_size =
      at_most("ep_attr->max_order_war_size", asked.max_order_war_size, limit::message_size);
  granted.max_order_waw_size =
      at_most("ep_attr->max_order_waw_size", asked.max_order_waw_size, limit::message_size);
  granted.mem_tag_format = asked.mem_tag_format != 0 ? asked.mem_tag_format : 0xaaaaaaaaaaaaaaaa;
  granted.tx_ctx_cnt = at_most("ep_attr->tx_ctx_cnt", asked.tx_ctx_cnt, 1);
  granted.rx_ctx_cnt = at_most("ep_attr->rx_ctx_cnt", asked.rx_ctx_cnt, 1);
}

int grant_mr_mode(std::uint32_t version, int asked, bool open_mpi) {
  if (FI_VERSION_LT(version, FI_VERSION(1, 5))) {
    require(asked <= abi::mr_scalable, "domain_attr->mr_mode has bits that API versions before 1.5 lack");
    return asked == 0 ? abi::mr_scalable : asked;
  }
  if (asked == abi::mr_basic || asked == abi::mr_scalable) return asked;
  // No bit is needed. A program that offers these and no others is choosing them, rather than listing all
  // that it could bear. Open MPI gets them for the sake of Domain::all_memory.
  constexpr int choices = FI_MR_VIRT_ADDR | FI_MR_PROV_KEY;
  return open_mpi || (asked & ~(choices | FI_MR_ALLOCATED)) == 0 ? asked & choices : 0;
}

void grant_domain(std::uint32_t version, const fi_info& hints, fi_info& info) {
  const fi_domain_attr asked = hinted(hints.domain_attr);
  fi_domain_attr& granted = *info.domain_attr;
  granted.name = own_name("domain_attr->name", asked.name);
  granted.domain = asked.domain;
  granted.threading = asked.threading != FI_THREAD_UNSPEC ? asked.threading : FI_THREAD_SAFE;
  granted.control_progress =
      asked.control_progress != FI_PROGRESS_UNSPEC ? asked.control_progress : FI_PROGRESS_AUTO;
  granted.data_progress =
      asked.data_progress != FI_PROGRESS_UNSPEC ? asked.data_progress : FI_PROGRESS_MANUAL;
  granted.resource_mgmt = FI_RM_ENABLED;
  granted.av_type = asked.av_type;  // Both kinds are offered, and they are the same.
  granted.mr_mode = grant_mr_mode(version, asked.mr_mode, recognise_open_mpi(info) != OpenMpi::no);
  granted.mr_key_size = at_most("domain_attr->mr_key_size", asked.mr_key_size, limit::key_size);
  granted.cq_data_size = at_most("domain_attr->cq_data_size", asked.cq_data_size, limit::data_size);
  granted.cq_cnt = at_most("domain_attr->cq_cnt", asked.cq_cnt, limit::objects);
  granted.ep_cnt = at_most("domain_attr->ep_cnt", asked.ep_cnt, limit::objects);
  granted.cntr_cnt = at_most("domain_attr->cntr_cnt", asked.cntr_cnt, limit::objects);
  granted.tx_ctx_cnt = at_most("domain_attr->tx_ctx_cnt", asked.tx_ctx_cnt, limit::objects);
  granted.rx_ctx_cnt = at_most("domain_attr->rx_ctx_cnt", asked.rx_ctx_cnt, limit::objects);
  granted.max_ep_tx_ctx = at_most("domain_attr->max_ep_tx_ctx", asked.max_ep_tx_ctx, 1);
  granted.max_ep_rx_ctx = at_most("domain_attr->max_ep_rx_ctx", asked.max_ep_rx_ctx, 1);
  granted.max_ep_stx_ctx = at_most("domain_attr->max_ep_stx_ctx", asked.max_ep_stx_ctx, 0);
  granted.max_ep_srx_ctx = at_most("domain_attr->max_ep_srx_ctx", asked.max_ep_srx_ctx, 0);
  granted.mr_iov_limit = at_most("domain_attr->mr_iov_limit", asked.mr_iov_limit, 1);
  granted.mr_cnt = at_most("domain_attr->mr_cnt", asked.mr_cnt, limit::regions);
  granted.auth_key_size = at_most("domain_attr->auth_key_size", asked.auth_key_size, 0);
  granted.caps =
      subset("domain_attr->caps", asked.caps, limit::domain_caps, FI_TYPE_CAPS) | limit::domain_caps;
  granted.max_err_data = limit::error_text;
}

/// The program goes on using a domain that it names, so the answer must describe that one.
void fit_open_domain(const fi_info& hints, fi_info& info) {
  fi_domain_attr& granted = *info.domain_attr;
  require(granted.domain->mr == &Registration::operations_of_domain,
          "domain_attr->domain is another provider's");
  const Domain& domain = Domain::of(granted.domain);
  const fi_domain_attr& asked = *hints.domain_attr;
  require(asked.threading == FI_THREAD_UNSPEC || asked.threading == domain.threading || domain.thread_safe(),
          "domain_attr->threading is not that of the open domain");
  if (!domain.thread_safe()) granted.threading = domain.threading;
  require(granted.data_progress != FI_PROGRESS_AUTO || domain.automatic_progress,
          "the open domain has no automatic progress");
  require(domain.mr_mode == abi::mr_scalable || (domain.mr_mode & ~asked.mr_mode) == 0,
          "the open domain has a mr_mode that is not offered");
  if (domain.mr_mode != 0 || granted.mr_mode != abi::mr_scalable) granted.mr_mode = domain.mr_mode;
  require(Names(info.addr_format) == domain.names, "addr_format is not that of the open domain");
}

void set_address(const std::vector<std::byte>& name, void*& address, std::size_t& size) {
  if (name.empty()) return;
  address = std::malloc(name.size());  // NOLINT(cppcoreguidelines-no-malloc): libfabric frees it.
  if (address == nullptr) throw std::bad_alloc();
  std::memcpy(address, name.data(), size = name.size());
}

std::optional<wire::Address> resolve(const char* node, const char* service, std::uint64_t flags,
                                     std::uint32_t format) {
  if (node == nullptr && service == nullptr) return std::nullopt;
  require((flags & FI_NUMERICHOST) == 0 || node == nullptr || Ip::parse(node), "the node is not numeric");
  std::vector<Ip> ips;
  if (node != nullptr) {
    ips = (flags & FI_SOURCE) != 0 ? wireup::listening_ips(node) : os::resolve(node);
    if (ips.front() == Ip{} && !Ip::parse(node))
      return resolve(nullptr, service != nullptr ? service : "0", flags, format);
    std::stable_partition(ips.begin(), ips.end(), std::mem_fn(&Ip::is_v4));
  } else if ((flags & FI_SOURCE) != 0) {
    ips = {Ip::parse("0.0.0.0").value(), Ip{}};
  } else {
    ips = {Ip::loopback4(), Ip::parse("::1").value()};
  }
  std::erase_if(ips, [&](const Ip& ip) { return !Names(format).can_hold(ip); });
  require(!ips.empty(), "the node has no address of the family that addr_format names");
  return wire::Address::keyed_at(ips, service == nullptr ? 0 : os::resolve_port(service));
}

void grant_addresses(const char* node, const char* service, std::uint64_t flags, const fi_info& hints,
                     fi_info& info) {
  std::uint32_t format = hints.addr_format;
  require(format == FI_FORMAT_UNSPEC || Names(format).are_socket_addresses(),
          "addr_format is neither FI_FORMAT_UNSPEC nor a socket address format");
  std::optional<wire::Address> source = Names::read(hints.src_addr, hints.src_addrlen);
  std::optional<wire::Address> destination = Names::read(hints.dest_addr, hints.dest_addrlen);
  // A secret is made when an endpoint opens, so such a source chooses nothing.
  if (source && !source->keyed) source.reset();
  const auto named = resolve(node, service, flags, format);
  if (named) ((flags & FI_SOURCE) != 0 ? source : destination) = named;

  const auto& model = destination ? destination : source;
  const bool plain = model && model->keyed &&
                     (named || std::max(hints.src_addrlen, hints.dest_addrlen) < wire::Address::size);
  if (format == FI_SOCKADDR || (format == FI_FORMAT_UNSPEC && plain)) {
    format = !model || model->ips.empty() || model->ips.front().is_v4() ? FI_SOCKADDR_IN : FI_SOCKADDR_IN6;
  }
  info.addr_format = format;
  set_address(Names(format).write(source.value_or(Names(format).anywhere())), info.src_addr,
              info.src_addrlen);
  if (destination) set_address(Names(format).write(*destination), info.dest_addr, info.dest_addrlen);
}

/// Open MPI 5 takes any provider that it is offered, through components that compute wrong results. So a
/// Sennit that merely lies in libfabric's folder must not offer itself.
bool asked_by_name(const fi_fabric_attr& hints) {
  char* listed = nullptr;
  fi_param_get_str(nullptr, "provider", &listed);
  return std::ranges::any_of(std::array{listed, hints.prov_name, hints.name}, [](const char* names) {
    return names != nullptr && *names != '^' &&
           std::ranges::count(split_list(lowercase(names)), provider_name) > 0;
  });
}

/// An error number cannot name a setting, so the cause is printed.
void check_settings() {
  for (const std::string& sentence : misspelt_variables()) warn_once(sentence, sentence);
  try {
    Settings::from_environment();
  } catch (const Error& error) {
    warn_once(error.what(), fmt::format("the libfabric provider is not offered: {}", error.what()));
    throw;
  }
}

}  // namespace

std::uint64_t complete_caps(std::uint64_t caps) {
  if ((caps & (FI_MSG | FI_TAGGED)) != 0 && (caps & limit::message_directions) == 0)
    caps |= limit::message_directions;
  if ((caps & (FI_RMA | FI_ATOMIC)) != 0 && (caps & limit::access_directions) == 0)
    caps |= limit::access_directions;
  return caps;
}

int get_info(std::uint32_t version, const char* node, const char* service, std::uint64_t flags,
             const fi_info* hints, fi_info** result) {
  // A utility provider is looking for something to stand on.
  if ((flags & abi::getinfo_core_only) != 0) return -FI_ENODATA;
  try {
    const fi_info asked = hinted(hints);
    require(asked_by_name(hinted(asked.fabric_attr)),
            "Sennit answers only when it is asked for. Use sennit run, or set FI_PROVIDER=sennit.");
    check_settings();
    std::unique_ptr<fi_info, void (*)(fi_info*)> info(fi_allocinfo(), fi_freeinfo);
    if (!info) return -FI_ENOMEM;
    grant_endpoint(asked, *info);
    grant_caps(asked, *info);
    grant_queues(asked, *info);
    grant_domain(version, asked, *info);
    info->fabric_attr->name = own_name("fabric_attr->name", hinted(asked.fabric_attr).name);
    info->fabric_attr->fabric = hinted(asked.fabric_attr).fabric;
    grant_addresses(node, service, flags, asked, *info);
    if (info->domain_attr->domain != nullptr) fit_open_domain(asked, *info);
    *result = info.release();
    return 0;
  } catch (...) {
    const Error error = current_error();
    boundary([&] {
      log_warning(fmt::format("no match: {}", error.what()));
      return 0;
    });
    return error.code() == Errc::exhausted ? -FI_ENOMEM : -FI_ENODATA;
  }
}

}  // namespace sennit::provider
