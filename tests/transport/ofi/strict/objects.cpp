// The life of each object.
#include <fcntl.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <utility>

#include "model.hpp"

namespace strict {
namespace {

using Lock = std::lock_guard<std::mutex>;

// What libfabric 1.17's headers lack.
constexpr int option_shared_memory = 11;
constexpr int option_send_limit = 12;
constexpr int option_rma_limit = 14;
constexpr int option_inject_limit = 16;
constexpr std::uint64_t flag_dmabuf = std::uint64_t{1} << 40;
constexpr int option_emulated_read = -(0xefa << 16) + 1;
constexpr int option_emulated_write = option_emulated_read + 1;
constexpr std::uint64_t flag_uncached = std::uint64_t{1} << 60;
struct Dmabuf {
  int descriptor;
  std::uint64_t offset;
  std::size_t size;
  std::byte* base;
};

/// The object behind a handle, whose first member the `fid` is.
template <typename Made, typename Handle>
Made& object_of(fid* handle) {
  return static_cast<Made&>(*reinterpret_cast<Handle*>(handle));
}

template <typename Made>
Made* make(std::size_t kind, fi_ops& calls) {
  auto* made = new Made();
  made->fid = {kind, nullptr, &calls};
  return made;
}

template <typename Made>
Made* make_in(fid_domain* domain, std::size_t kind, fi_ops& calls) {
  Made* made = make<Made>(kind, calls);
  made->domain = static_cast<Domain*>(domain);
  ++made->domain->children;
  return made;
}

template <typename Made>
int destroy(Made& made) {
  --made.domain->children;
  delete &made;
  return 0;
}

// Regions

int close_region(fid* handle) {
  const Lock lock(world().mutex);
  auto& region = object_of<Region, fid_mr>(handle);
  const Window window = world().windows.extract(region.number).mapped();
  const auto key = world().keys.find({window.domain, window.key});
  if (key != world().keys.end() && key->second == region.number) world().keys.erase(key);
  if (window.endpoint != nullptr) --const_cast<Endpoint*>(window.endpoint)->regions;
  if (window.cached) world().cached.push_back(window);
  --world().live_regions;
  return destroy(region);
}

int bind_region(fid* handle, fid* to, std::uint64_t) {
  const Lock lock(world().mutex);
  auto& region = object_of<Region, fid_mr>(handle);
  auto& endpoint = object_of<Endpoint, fid_ep>(to);
  Window& window = world().windows.at(region.number);
  if ((region.domain->profile->mr_mode & FI_MR_ENDPOINT) == 0)
    return violation("a region is bound for no reason");
  if (!endpoint.enabled || window.endpoint != nullptr)
    return violation("a region is bound twice, or before fi_enable");
  window.endpoint = &endpoint;
  ++endpoint.regions;
  return 0;
}

int enable_region(fid* handle, int command, void*) {
  const Lock lock(world().mutex);
  auto& region = object_of<Region, fid_mr>(handle);
  Window& window = world().windows.at(region.number);
  if (command != FI_ENABLE || window.endpoint == nullptr)
    return violation("a region is enabled before it is bound");
  if (is_doomed()) return -FI_EIO;
  window.enabled = true;
  region.key = window.key;
  return 0;
}

int register_region(fid* handle, const fi_mr_attr* attributes, std::uint64_t flags, fid_mr** result) {
  static fi_ops calls{
      .size = sizeof(fi_ops), .close = close_region, .bind = bind_region, .control = enable_region};
  const Lock lock(world().mutex);
  auto& domain = object_of<Domain, fid_domain>(handle);
  const int mode = domain.profile->mr_mode;
  if (is_doomed()) return -FI_EIO;
  if (attributes->iov_count != 1) return violation("a region has more than one segment");

  Window window{.domain = &domain,
                .access = attributes->access,
                .memory = FI_HMEM_SYSTEM,
                .enabled = (mode & FI_MR_ENDPOINT) == 0};
  if ((flags & flag_dmabuf) != 0) {
    const auto& range = *reinterpret_cast<const Dmabuf*>(attributes->mr_iov);
    if (FI_VERSION_LT(domain.fabric->api_version, FI_VERSION(1, 20)) ||
        fcntl(range.descriptor, F_GETFD) < 0) {
      return violation("a dmabuf is closed, or newer than the API version");
    }
    window.start = range.base + range.offset;
    window.size = range.size;
    ++world().dmabuf_registrations;
  } else {
    window.start = static_cast<std::byte*>(attributes->mr_iov->iov_base);
    window.size = attributes->mr_iov->iov_len;
  }
  if (window.size == 0) return violation("a region is empty");
  device_alias(window.start, window.size, &window.memory);
  if (window.memory != attributes->iface)
    return violation("a region is registered as the wrong kind of memory");
  const bool device = window.memory != FI_HMEM_SYSTEM;
  if (device && ((domain.caps & FI_HMEM) == 0 || world().gpu == Gpu::bounced)) {
    return violation("device memory is registered on a NIC that does not reach it");
  }
  if (window.memory == FI_HMEM_CUDA && !has_cuda_context())
    return violation("CUDA memory is registered with no current context", FI_EIO);
  if (device && world().gpu == Gpu::refused) return -FI_EFAULT;
  if (!device && world().refuses_host_buffers && (attributes->access & FI_SEND) == 0) return -FI_ENOMEM;

  const std::uintptr_t number = ++world().last_number;
  const bool own_keys = (mode & FI_MR_PROV_KEY) != 0;
  window.key = own_keys ? number * 7 << (domain.profile->keeps_keys ? 32 : 0) : attributes->requested_key;
  if (window.key > UINT32_MAX && !own_keys)
    return violation("a key is longer than the key size", FI_EKEYREJECTED);
  if ((flags & flag_uncached) != 0 && !world().caches_keys)
    return violation("a provider with no cache is given a flag that it does not know", FI_EBADFLAGS);
  window.cached =
      domain.key_cache || (world().caches_keys && ((flags & flag_uncached) == 0 || world().always_caches));
  const auto twin = std::ranges::find_if(world().windows, [&](const auto& entry) {
    const Window& other = entry.second;
    return other.cached && other.domain == &domain && other.start == window.start &&
           other.size == window.size && other.access == window.access;
  });
  if (window.cached && (mode & FI_MR_ENDPOINT) == 0 && twin != world().windows.end()) {
    window.key = twin->second.key;
  } else if (!world().keys.emplace(std::pair(&domain, window.key), number).second) {
    return violation("a key is in use", FI_ENOKEY);
  }
  ++world().registrations;
  world().windows.emplace(number, window);
  ++world().live_regions;
  if (device) ++world().device_registrations;

  auto* region = make_in<Region>(&domain, FI_CLASS_MR, calls);
  const bool hollow = device && world().gpu == Gpu::no_descriptor;
  region->number = number;
  region->mem_desc = hollow ? nullptr : reinterpret_cast<void*>(number);
  region->key = hollow || !window.enabled ? FI_KEY_NOTAVAIL : window.key;
  *result = region;
  return 0;
}

// Address vectors

int insert_address(fid_av* handle, const void* address, std::size_t count, fi_addr_t* index, std::uint64_t,
                   void*) {
  const Lock lock(world().mutex);
  auto& vector = static_cast<Vector&>(*handle);
  if (is_doomed()) return -FI_EIO;
  Address peer{};
  std::memcpy(&peer, address, sizeof peer);
  if (count != 1 || peer.filler[2] != ~peer.number)
    return violation("an address is not one of this provider's");
  if (std::ranges::any_of(vector.entries, [&](const auto& entry) { return entry.second == peer.number; })) {
    return violation("an address is inserted twice, which some providers count and others do not");
  }
  // Unlike any index of the caller's own.
  *index = 7000 + 13 * ++world().last_number;
  vector.entries.emplace(*index, peer.number);
  return 1;
}

int remove_address(fid_av* handle, fi_addr_t* index, std::size_t, std::uint64_t) {
  const Lock lock(world().mutex);
  auto& vector = static_cast<Vector&>(*handle);
  const auto entry = vector.entries.extract(*index);
  if (!entry) return violation("an address is removed that is not there");
  for (const auto& [number, endpoint] : world().endpoints) {
    const auto needs_it = [&](const Work& work) {
      return work.peer == entry.mapped() && work.kind != Work::Kind::inject;
    };
    if (endpoint->vector == &vector && std::ranges::any_of(endpoint->outgoing, needs_it)) {
      return violation("an address is removed while operations use it");
    }
  }
  return 0;
}

int open_vector(fid_domain* domain, fi_av_attr*, fid_av** result, void*) {
  static fi_ops_av vector_calls{
      .size = sizeof(fi_ops_av), .insert = insert_address, .remove = remove_address};
  static fi_ops calls{.size = sizeof(fi_ops), .close = [](fid* handle) {
                        const Lock lock(world().mutex);
                        auto& vector = object_of<Vector, fid_av>(handle);
                        return vector.users > 0
                                   ? violation("an address vector is closed before its endpoint", FI_EBUSY)
                                   : destroy(vector);
                      }};
  const Lock lock(world().mutex);
  if (is_doomed()) return -FI_EIO;
  *result = make_in<Vector>(domain, FI_CLASS_AV, calls);
  (*result)->ops = &vector_calls;
  return 0;
}

// Completion queues

int close_queue(fid* handle) {
  const Lock lock(world().mutex);
  auto& queue = object_of<Queue, fid_cq>(handle);
  if (queue.users > 0) return violation("a queue is closed before its endpoint", FI_EBUSY);
  for (const fi_cq_err_entry& entry : queue.entries) world().contexts.erase(entry.op_context);
  if (queue.signal >= 0) close(queue.signal);
  return destroy(queue);
}

int open_queue(fid_domain* domain, fi_cq_attr* attributes, fid_cq** result, void*) {
  static fi_ops calls{
      .size = sizeof(fi_ops), .close = close_queue, .control = [](fid* handle, int command, void* out) {
        const int signal = *static_cast<int*>(out) = object_of<Queue, fid_cq>(handle).signal;
        return command == FI_GETWAIT && signal >= 0 ? 0 : -FI_ENODATA;
      }};
  const Lock lock(world().mutex);
  const bool sleeps = attributes->wait_obj != FI_WAIT_NONE;
  if (attributes->format != FI_CQ_FORMAT_MSG) return -FI_ENOSYS;
  const auto& owner = *static_cast<Domain*>(domain);
  if (sleeps && (!owner.profile->sleeps || (owner.profile->own_shm && (owner.caps & FI_LOCAL_COMM) != 0)))
    return -FI_ENOSYS;
  auto* queue = make_in<Queue>(domain, FI_CLASS_CQ, calls);
  queue->ops = &queue_calls;
  queue->size = attributes->size;
  if (sleeps) queue->signal = eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC);
  *result = queue;
  return 0;
}

int try_wait(fid_fabric*, fid** handles, int) {
  const Lock lock(world().mutex);
  const auto& queue = object_of<Queue, fid_cq>(handles[0]);
  if (queue.signal < 0) return violation("fi_trywait on a queue with no wait object");
  ++world().sleeps;
  run_wire(true);
  eventfd_t count = 0;
  eventfd_read(queue.signal, &count);
  return queue.entries.empty() ? 0 : -FI_EAGAIN;
}

// Event queues

int open_events(fid_fabric* fabric, fi_eq_attr* attributes, fid_eq** result, void*) {
  static fi_ops calls{.size = sizeof(fi_ops), .close = [](fid* handle) {
                        const Lock lock(world().mutex);
                        const auto& events = object_of<Events, fid_eq>(handle);
                        if (events.users > 0)
                          return violation("an event queue is closed before its endpoint", FI_EBUSY);
                        --events.fabric->children;
                        delete &events;
                        return 0;
                      }};
  const Lock lock(world().mutex);
  if (attributes->wait_obj == FI_WAIT_FD) return violation("cxi's event queue has no descriptor", FI_ENOSYS);
  auto* events = make<Events>(FI_CLASS_EQ, calls);
  events->ops = &event_calls;
  events->fabric = static_cast<Fabric*>(fabric);
  ++events->fabric->children;
  *result = events;
  return 0;
}

// Endpoints

int close_endpoint(fid* handle) {
  const Lock lock(world().mutex);
  auto& endpoint = object_of<Endpoint, fid_ep>(handle);
  if (endpoint.regions > 0)
    return violation("an endpoint is closed before the regions bound to it", FI_EBUSY);
  drop_work(endpoint);
  // cxi's cache is the domain's, so it serves the next endpoint.
  for (Window& window : world().cached) {
    if (window.endpoint == &endpoint) window.endpoint = nullptr;
  }
  if (endpoint.domain->profile->keeps_keys) endpoint.domain->free_numbers.insert(endpoint.number);
  if (endpoint.queue != nullptr) --endpoint.queue->users;
  if (endpoint.vector != nullptr) --endpoint.vector->users;
  if (endpoint.events != nullptr) --endpoint.events->users;
  world().endpoints.erase(endpoint.number);
  return destroy(endpoint);
}

int bind_endpoint(fid* handle, fid* to, std::uint64_t) {
  const Lock lock(world().mutex);
  auto& endpoint = object_of<Endpoint, fid_ep>(handle);
  if (to->fclass == FI_CLASS_CQ) {
    endpoint.queue = &object_of<Queue, fid_cq>(to);
    ++endpoint.queue->users;
    return 0;
  }
  if (to->fclass == FI_CLASS_EQ) {
    endpoint.events = &object_of<Events, fid_eq>(to);
    ++endpoint.events->users;
    return 0;
  }
  endpoint.vector = &object_of<Vector, fid_av>(to);
  return ++endpoint.vector->users == 1 ? 0 : violation("two endpoints share an address vector", FI_ENOSYS);
}

int enable_endpoint(fid* handle, int command, void*) {
  const Lock lock(world().mutex);
  auto& endpoint = object_of<Endpoint, fid_ep>(handle);
  if (command != FI_ENABLE || endpoint.queue == nullptr || endpoint.vector == nullptr) {
    return violation("an endpoint is enabled without a queue and an address vector");
  }
  if (endpoint.domain->profile->own_shm && endpoint.shared_memory)
    violation("the provider's own shared memory is left on");
  if (endpoint.domain->profile->needs_events && endpoint.events == nullptr)
    violation("an endpoint has no event queue, so efa would abort on an error of its own");
  if (is_doomed()) return -FI_EIO;
  endpoint.enabled = true;
  return 0;
}

int get_option(fid* handle, int, int name, void* value, std::size_t*) {
  const Lock lock(world().mutex);
  const Profile& profile = *object_of<Endpoint, fid_ep>(handle).domain->profile;
  if (profile.own_shm && (name == option_emulated_read || name == option_emulated_write)) {
    *static_cast<bool*>(value) = world().emulates_reads;
    return 0;
  }
  const std::map<int, std::size_t> sizes{{option_send_limit, profile.send_limit},
                                         {option_rma_limit, world().read_limit},
                                         {option_inject_limit, profile.inject_limit}};
  if (!profile.size_options || !sizes.contains(name)) return -FI_ENOPROTOOPT;
  *static_cast<std::size_t*>(value) = sizes.at(name);
  return 0;
}

int set_option(fid* handle, int, int name, const void* value, std::size_t size) {
  const Lock lock(world().mutex);
  auto& endpoint = object_of<Endpoint, fid_ep>(handle);
  if (endpoint.enabled) return violation("an option is set after fi_enable", FI_EOPBADSTATE);
  if (name == option_shared_memory && endpoint.domain->profile->own_shm && size == sizeof(bool)) {
    endpoint.shared_memory = *static_cast<const bool*>(value);
    return 0;
  }
  return name == FI_OPT_FI_HMEM_P2P && world().gpu == Gpu::bounced ? -FI_EOPNOTSUPP : -FI_ENOPROTOOPT;
}

int get_name(fid* handle, void* name, std::size_t* size) {
  const std::uint64_t number = object_of<Endpoint, fid_ep>(handle).number;
  const Address address{number, {0, 0, ~number}};
  if (std::exchange(*size, sizeof address) < sizeof address) return -FI_ETOOSMALL;
  std::memcpy(name, &address, sizeof address);
  return 0;
}

int open_endpoint(fid_domain* domain, fi_info* info, fid_ep** result, void*) {
  static fi_ops calls{
      .size = sizeof(fi_ops), .close = close_endpoint, .bind = bind_endpoint, .control = enable_endpoint};
  static fi_ops_ep endpoint_calls{.size = sizeof(fi_ops_ep), .getopt = get_option, .setopt = set_option};
  static fi_ops_cm name_calls{.size = sizeof(fi_ops_cm), .getname = get_name};
  const Lock lock(world().mutex);
  if (is_doomed()) return -FI_EIO;
  auto* endpoint = make_in<Endpoint>(domain, FI_CLASS_EP, calls);
  endpoint->ops = &endpoint_calls;
  endpoint->cm = &name_calls;
  endpoint->msg = &message_calls;
  endpoint->rma = &rma_calls;
  endpoint->completes_on_arrival = (info->tx_attr->op_flags & FI_TRANSMIT_COMPLETE) != 0;
  endpoint->transmit_depth = info->tx_attr->size;
  endpoint->receive_depth = info->rx_attr->size;
  world().queue_places += info->tx_attr->size + info->rx_attr->size;
  auto& free = endpoint->domain->free_numbers;
  endpoint->number = free.empty() ? ++world().last_number : free.extract(free.begin()).value();
  world().endpoints.emplace(endpoint->number, endpoint);
  *result = endpoint;
  return 0;
}

// Domains and fabrics

int close_domain(fid* handle) {
  const Lock lock(world().mutex);
  auto& domain = object_of<Domain, fid_domain>(handle);
  if (domain.children > 0) return violation("a domain is closed before its objects", FI_EBUSY);
  std::erase_if(world().cached, [&](const Window& window) { return window.domain == &domain; });
  --domain.fabric->children;
  delete &domain;
  return 0;
}

int control_domain(fid* handle, int command, void* argument) {
  constexpr int set_key_cache = -(0xccc << 16) + 7;
  const Lock lock(world().mutex);
  auto& domain = object_of<Domain, fid_domain>(handle);
  if (!domain.profile->keeps_keys) return -FI_ENOSYS;
  if (command == set_key_cache) domain.key_cache = *static_cast<bool*>(argument);
  return 0;
}

int open_domain(fid_fabric* fabric, fi_info* info, fid_domain** result, void*) {
  static fi_ops calls{.size = sizeof(fi_ops), .close = close_domain, .control = control_domain};
  static fi_ops_domain domain_calls{.size = sizeof(fi_ops_domain),
                                    .av_open = open_vector,
                                    .cq_open = open_queue,
                                    .endpoint = open_endpoint};
  static fi_ops_mr region_calls{.size = sizeof(fi_ops_mr), .regattr = register_region};
  const Lock lock(world().mutex);
  const std::size_t nic = info->domain_attr->name[3] - '0';
  if (!world().nics.at(nic).opens) return -FI_EACCES;
  ++world().nics[nic].domains;
  auto* domain = make<Domain>(FI_CLASS_DOMAIN, calls);
  domain->ops = &domain_calls;
  domain->mr = &region_calls;
  domain->fabric = static_cast<Fabric*>(fabric);
  domain->profile = domain->fabric->profile;
  domain->key_cache = domain->profile->keeps_keys;
  domain->nic = nic;
  domain->caps = info->caps;
  ++domain->fabric->children;
  *result = domain;
  return 0;
}

}  // namespace

int open_fabric(fi_fabric_attr* attributes, fid_fabric** result, void*) {
  static fi_ops_fabric fabric_calls{
      .size = sizeof(fi_ops_fabric), .domain = open_domain, .eq_open = open_events, .trywait = try_wait};
  static fi_ops calls{.size = sizeof(fi_ops), .close = [](fid* handle) {
                        const Lock lock(world().mutex);
                        const auto& fabric = object_of<Fabric, fid_fabric>(handle);
                        if (fabric.children > 0)
                          return violation("a fabric is closed before its domain", FI_EBUSY);
                        delete &fabric;
                        return 0;
                      }};
  const Lock lock(world().mutex);
  auto* fabric = make<Fabric>(FI_CLASS_FABRIC, calls);
  fabric->ops = &fabric_calls;
  fabric->profile = profile_named(attributes->name);
  *result = fabric;
  return 0;
}

World& world() {
  // Never destroyed: libfabric unloads providers after static objects have gone.
  static auto* const instance = new World;
  return *instance;
}

Object::Object() { ++world().live_objects; }
Object::~Object() { --world().live_objects; }

int violation(const std::string& rule, int error) {
  if (!world().watched) {
    std::fprintf(stderr, "the NIC's rules were broken: %s\n", rule.c_str());
    std::abort();
  }
  if (std::ranges::count(world().violations, rule) == 0) world().violations.push_back(rule);
  return -error;
}

void with_state(const std::function<void(State&)>& visit) {
  const Lock lock(world().mutex);
  world().watched = true;
  visit(world());
}

}  // namespace strict
