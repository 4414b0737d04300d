#include "transport/ofi/rail.hpp"

#include <sodium.h>
#include <sys/eventfd.h>

#include <algorithm>
#include <array>
#include <cerrno>

#include "base/error.hpp"
#include "memory/gpu/dmabuf.hpp"
#include "os/descriptor.hpp"

namespace sennit::transport::ofi {
namespace {

std::size_t size_option(fid_ep* endpoint, int name, std::size_t otherwise) {
  std::size_t value = 0;
  std::size_t size = sizeof value;
  const bool known =
      endpoint != nullptr && fi_getopt(&endpoint->fid, FI_OPT_ENDPOINT, name, &value, &size) == 0;
  return known ? value : otherwise;
}

bool flag_option(fid_ep* endpoint, int name) {
  bool value = false;
  std::size_t size = sizeof value;
  return endpoint != nullptr && fi_getopt(&endpoint->fid, FI_OPT_ENDPOINT, name, &value, &size) == 0 && value;
}

Traffic traffic_of(Use use) {
  return (use & (FI_REMOTE_READ | FI_REMOTE_WRITE)) != 0 ? Traffic::incoming
         : (use & (FI_READ | FI_WRITE)) != 0             ? Traffic::outgoing
                                                         : Traffic::packets;
}

void finish(void* context, std::size_t received, int error) {
  auto& operation = static_cast<Operation&>(*static_cast<fi_context2*>(context));
  List<Operation, Route>::remove(operation);
  operation.owner->on_done(operation, received, error);
}

}  // namespace

std::uint64_t random_word() {
  std::uint64_t word = 0;
  randombytes_buf(&word, sizeof word);
  return word;
}

std::string descriptor_shortage() {
  if (os::Descriptor::try_open([] { return eventfd(0, EFD_CLOEXEC); })) return {};
  return explain(errno);
}

Address address_of(fid* endpoint) {
  Address address;
  std::size_t size = address.bytes.size();
  check("fi_getname", fi_getname(endpoint, address.bytes.data(), &size));
  address.size = static_cast<std::uint32_t>(size);
  return address;
}

void Route::mark_broken(std::string_view reason) {
  if (state != State::broken) failure = reason;
  state = State::broken;
}

void Route::mark_stopped() {
  stopped = stopped || state != State::broken;
  mark_broken("its endpoint was closed to end a transfer");
}

void Route::cancel_posted() {
  // A completion that the provider did write must be taken first, or it would name a reused operation.
  while (!posted.empty() && rail.reap()) {
  }
  while (Operation* operation = posted.front()) finish(static_cast<fi_context2*>(operation), 0, FI_ECANCELED);
}

void Retire::operator()(Route* route) const { route->rail.retire(route); }

Region::Region(Owned<fid_mr> registration, const void* start, bool virtual_addresses)
    : registration_(std::move(registration)),
      descriptor_(fi_mr_desc(registration_.get())),
      key_(fi_mr_key(registration_.get())),
      origin_(virtual_addresses ? 0 : reinterpret_cast<std::uintptr_t>(start)) {}

Rail::Rail(Info info) : info_(std::move(info)), last_key_(random_word()), key_step_(random_word() | 1) {
  limits_.device = (info_->caps & FI_HMEM) != 0;
  // Hardware acknowledges each packet anyway. A provider without it would need the peer's process for that,
  // and a packet back for each one.
  if (info_->nic == nullptr) info_->tx_attr->op_flags &= ~FI_TRANSMIT_COMPLETE;
  limits_.acknowledges = (info_->tx_attr->op_flags & FI_TRANSMIT_COMPLETE) != 0;
  // Some providers register a packet for each place in these queues.
  info_->rx_attr->size = std::min(info_->rx_attr->size, max_receives);
  info_->tx_attr->size = std::min(info_->tx_attr->size, max_sends);
  fabric_ = open_object<fid_fabric>("fi_fabric", [&](fid_fabric** fabric) {
    return library().fabric(info_->fabric_attr, fabric, nullptr);
  });
  domain_ = open_object<fid_domain>(
      "fi_domain", [&](fid_domain** domain) { return fi_domain(fabric(), info_.get(), domain, nullptr); });
  // With either of these, cxi honours the key of a closed region at any later endpoint with the same address.
  for (const int shortcut : {newer::cxi_set_key_cache, newer::cxi_set_optimized_regions}) {
    bool enabled = false;
    if (has(FI_MR_ENDPOINT) && has(FI_MR_PROV_KEY)) fi_control(&domain_->fid, shortcut, &enabled);
  }
  open_endpoints();
  find_limits();
  if (limits_.access > 0) probe_registrations();
}

Rail::~Rail() { close_endpoints(); }

void Rail::open_endpoints() {
  open_queue();
  route_table_ = connected() ? make_connected(*this) : make_connectionless(*this);
}

void Rail::close_endpoints() {
  // What is still queued is of no use, and its owners may be gone before the last route is.
  if (failure_.empty()) failure_ = "closed";
  route_table_.reset();
  retired_.clear();
}

void Rail::reopen() try {
  queue_.reset();
  wait_descriptor_ = -1;
  open_endpoints();
  failure_.clear();
} catch (const Error& error) {
  failure_ = error.what();
}

RouteTable& Rail::route_table() const {
  if (!failure_.empty()) throw Error(Errc::device, failure_);
  return *route_table_;
}

void Rail::open_queue() {
  fi_cq_attr attributes{};
  attributes.format = FI_CQ_FORMAT_MSG;
  attributes.size = max_receives + max_sends + max_accesses;
  attributes.wait_obj = FI_WAIT_FD;
  fid_cq* queue = nullptr;
  if (fi_cq_open(domain(), &attributes, &queue, nullptr) == 0) {
    queue_.reset(queue);
    if (fi_control(&queue->fid, FI_GETWAIT, &wait_descriptor_) != 0) wait_descriptor_ = -1;
    return;
  }
  attributes.wait_obj = FI_WAIT_NONE;
  queue_ = open_object<fid_cq>(
      "fi_cq_open", [&](fid_cq** plain) { return fi_cq_open(domain(), &attributes, plain, nullptr); });
}

void Rail::find_limits() {
  // max_msg_size may be the limit for RMA alone, in which case only the option gives the one for sends.
  fid_ep* endpoint = route_table_->sample();
  const std::size_t largest = info_->ep_attr->max_msg_size;
  const std::size_t send = size_option(endpoint, newer::max_message_size, largest);
  limits_.packet = std::min(send, largest_packet) / 8 * 8;
  limits_.receives = info_->rx_attr->size;
  if ((info_->caps & FI_RMA) != 0 && info_->domain_attr->mr_key_size <= sizeof(std::uint64_t)) {
    limits_.access = size_option(endpoint, newer::max_rma_size, largest);
  }
  if (limits_.packet < wire::guaranteed_body + packet_overhead) {
    fail(Errc::unsupported, "it sends at most {} bytes at once, and Sennit needs {}", send,
         wire::guaranteed_body + packet_overhead);
  }
}

void Rail::probe_registrations() try {
  fid_ep* endpoint = route_table_->sample();
  limits_.serves = info_->nic != nullptr && !flag_option(endpoint, newer::efa_emulated_read) &&
                   !flag_option(endpoint, newer::efa_emulated_write);
  // cxi, whose keys belong to an endpoint, finishes an access that has begun though its region closes.
  if (info_->nic == nullptr || !has(FI_MR_PROV_KEY) || has(FI_MR_ENDPOINT)) return;
  limits_.caches = repeats_keys(0);
  limits_.costly = !limits_.caches && registers_local();
  limits_.revokes = limits_.serves && !(limits_.caches && repeats_keys(newer::uncached_flag));
} catch (const Error&) {
  // Nothing is then taken for granted.
}

/// Whether two registrations of the same memory are one.
bool Rail::repeats_keys(std::uint64_t flags) {
  const MutableBytes memory = std::as_writable_bytes(std::span(&key_step_, 1));
  const Owned<fid_mr> first = register_memory(memory, FI_READ, nullptr, flags);
  const Owned<fid_mr> second = register_memory(memory, FI_READ, nullptr, flags);
  return fi_mr_key(first.get()) == fi_mr_key(second.get());
}

void Rail::configure(fid_ep* endpoint) {
  // Sennit has its own shared memory. A provider that has none does not know the option.
  const bool permitted = false;
  fi_setopt(&endpoint->fid, FI_OPT_ENDPOINT, newer::shared_memory_permitted, &permitted, sizeof permitted);
  if (!limits_.device) return;
  // Sennit prepares device memory itself. A provider's own attempt fails on CUDA's virtual memory.
  fi_setopt(&endpoint->fid, FI_OPT_ENDPOINT, newer::cuda_api_permitted, &permitted, sizeof permitted);
  // A provider's own bounce copies run on the GPU's default stream, where they can deadlock with a kernel.
  const int direct = FI_HMEM_P2P_REQUIRED;
  if (fi_setopt(&endpoint->fid, FI_OPT_ENDPOINT, FI_OPT_FI_HMEM_P2P, &direct, sizeof direct) ==
      -FI_EOPNOTSUPP) {
    limits_.device = false;
  }
}

int Rail::register_with_key(fi_mr_attr& attributes, std::uint64_t flags, fid_mr*& registration) {
  // An odd step visits every key of any width once before it repeats, so a key can be taken only after a
  // wrap. One bit is left out because all ones means "no key".
  const std::size_t bits = 8 * std::clamp<std::size_t>(info_->domain_attr->mr_key_size, 1, 8);
  const std::uint64_t mask = ~std::uint64_t{0} >> std::max<std::size_t>(64 - bits, 1);
  int result = -FI_ENOKEY;
  for (int attempt = 0; attempt < 64 && result == -FI_ENOKEY; ++attempt) {
    last_key_ += key_step_;
    attributes.requested_key = last_key_ & mask;
    result = fi_mr_regattr(domain(), &attributes, flags, &registration);
  }
  return result;
}

Owned<fid_mr> Rail::register_memory(MutableBytes memory, Use use, const memory::Placement* placement,
                                    std::uint64_t flags) {
  newer::Padded<fi_mr_attr> attributes{};
  attributes.iov_count = 1;
  attributes.access = use;
  fid_mr* registration = nullptr;
  if (placement != nullptr) {
    if (!limits_.device) fail(Errc::unsupported, "it does not reach device memory");
    if (!memory::prepare_for_nic(*placement)) fail(Errc::unsupported, "a NIC cannot be given such memory");
    attributes.iface = placement->kind == memory::Kind::cuda ? FI_HMEM_CUDA : FI_HMEM_ROCR;
    attributes.device.cuda = placement->device;  // The vendors share this field.
    if (placement->dmabuf && library().version >= newer::dmabuf_version) {
      if (const auto exported = memory::export_dmabuf(*placement, memory.data(), memory.size())) {
        const newer::Dmabuf range{exported->descriptor.get(), exported->offset, memory.size(),
                                  memory.data() - exported->offset};
        attributes.mr_iov = reinterpret_cast<const iovec*>(&range);
        if (register_with_key(attributes, flags | newer::dmabuf_flag, registration) == 0) {
          return Owned<fid_mr>(registration);
        }
      }
    }
  }
  const iovec range{memory.data(), memory.size()};
  attributes.mr_iov = &range;
  const int result = register_with_key(attributes, flags, registration);
  if (result == -FI_ENOMEM && placement == nullptr) {
    fail(Errc::exhausted, "fi_mr_regattr: {}. Raise the limit on locked memory (ulimit -l)", explain(result));
  }
  check("fi_mr_regattr", result);
  return Owned<fid_mr>(registration);
}

std::unique_ptr<Region> Rail::enrol(MutableBytes memory, Use use, const memory::Placement* placement,
                                    Caching caching) {
  const std::uint64_t flags =
      caching == Caching::avoided && limits_.caches && limits_.revokes ? newer::uncached_flag : 0;
  Owned<fid_mr> registration;
  const auto make = [&] { registration = register_memory(memory, use, placement, flags); };
  if (placement == nullptr) {
    make();
  } else {
    memory::in_context(*placement, make);
  }
  RouteTable::Binding binding;
  if (has(FI_MR_ENDPOINT)) {
    binding = route_table().binding(traffic_of(use));
    check("fi_mr_bind", fi_mr_bind(registration.get(), &binding.endpoint->fid, 0));
    check("fi_mr_enable", fi_mr_enable(registration.get()));
  }
  auto region = std::make_unique<Region>(std::move(registration), memory.data(), has(FI_MR_VIRT_ADDR));
  // Some providers report success for device memory that the NIC cannot reach, and leave these unset.
  const bool needs_descriptor = has(FI_MR_LOCAL) || (placement != nullptr && has(FI_MR_HMEM));
  if ((needs_descriptor && region->descriptor() == nullptr) ||
      (traffic_of(use) == Traffic::incoming && region->place(memory.data()).key == FI_KEY_NOTAVAIL)) {
    fail(Errc::device, "it registered the memory but gave no descriptor or key for it");
  }
  if (binding.regions != nullptr) binding.regions->push_back(*region);
  return region;
}

bool Rail::reap() {
  if (!failure_.empty()) [[unlikely]]
    return false;
  std::array<fi_cq_msg_entry, 32> entries;
  const ssize_t count = fi_cq_read(queue(), entries.data(), entries.size());
  if (count == -FI_EAGAIN || count == 0) return false;
  if (count == -FI_EAVAIL) return reap_error();
  if (count < 0) failure_ = fmt::format("fi_cq_read: {}", explain(count));
  for (ssize_t index = 0; index < count; ++index) {
    if (entries[index].op_context != nullptr) finish(entries[index].op_context, entries[index].len, 0);
  }
  return true;
}

bool Rail::reap_error() {
  newer::Padded<fi_cq_err_entry> entry{};
  const ssize_t count = fi_cq_readerr(queue(), &entry, 0);
  if (count == -FI_EAGAIN || count == 0) return false;
  if (count < 0) failure_ = fmt::format("fi_cq_readerr: {}", explain(count));
  if (count > 0 && entry.op_context != nullptr)
    finish(entry.op_context, 0, entry.err != 0 ? entry.err : FI_EIO);
  return true;
}

void Rail::retire(Route* route) {
  std::unique_ptr<Route> owned(route);
  route->hang_up();
  if (!route->posted.empty()) retired_.push_back(std::move(owned));
}

void Rail::sweep() {
  std::erase_if(retired_, [](const std::unique_ptr<Route>& route) { return route->posted.empty(); });
}

int Rail::try_wait() {
  fid* objects[] = {&queue_->fid};
  return wait_descriptor_ < 0 ? -FI_ENOSYS : fi_trywait(fabric(), objects, 1);
}

}  // namespace sennit::transport::ofi
