// Posting, the wire, and completions.
#include <dlfcn.h>
#include <sys/eventfd.h>

#include <algorithm>
#include <cstring>

#include "model.hpp"

namespace strict {
namespace {

using Lock = std::lock_guard<std::mutex>;
constexpr int scribble = 0xa5;

bool covers(const Window& window, const std::byte* start, std::size_t size) {
  const std::uintptr_t offset =
      reinterpret_cast<std::uintptr_t>(start) - reinterpret_cast<std::uintptr_t>(window.start);
  return offset <= window.size && size <= window.size - offset;
}

/// Where the NIC finds a local buffer; null if the descriptor does not let it.
std::byte* local_memory(const Endpoint& endpoint, const Work& work) {
  const int mode = endpoint.domain->profile->mr_mode;
  std::byte* alias = device_alias(work.buffer, work.size);
  if (work.descriptor == nullptr) {
    if ((mode & FI_MR_LOCAL) == 0 && (alias == nullptr || (mode & FI_MR_HMEM) == 0))
      return alias ? alias : work.buffer;
    violation("an operation has no descriptor");
    return nullptr;
  }
  const auto found = world().windows.find(reinterpret_cast<std::uintptr_t>(work.descriptor));
  const std::uint64_t access = work.kind == Work::Kind::send    ? FI_SEND
                               : work.kind == Work::Kind::read  ? FI_READ
                               : work.kind == Work::Kind::write ? FI_WRITE
                                                                : FI_RECV;
  if (found == world().windows.end() || found->second.domain != endpoint.domain) {
    violation("a descriptor is of no open region of this domain");
  } else if (const Window& window = found->second;
             !covers(window, work.buffer, work.size) || (window.access & access) == 0) {
    violation("a descriptor does not cover the buffer, or not for this operation");
  } else if (!window.enabled || (window.endpoint != nullptr && window.endpoint != &endpoint)) {
    violation("a descriptor's region is not enabled on this endpoint");
  } else {
    return alias ? alias : work.buffer;
  }
  return nullptr;
}

void wake(const Queue& queue) {
  if (queue.signal >= 0) eventfd_write(queue.signal, 1);
}

void complete(const Endpoint& endpoint, const Work& work, std::size_t size, int error) {
  Queue& queue = *endpoint.queue;
  if (queue.entries.size() + queue.unseen >= queue.size) violation("the completion queue overran");
  if (work.kind == Work::Kind::inject && error == 0) {
    ++queue.unseen;
    return;
  }
  if (work.context != nullptr && (endpoint.domain->profile->mode & FI_CONTEXT2) != 0) {
    const auto* bytes = static_cast<const unsigned char*>(work.context);
    if (std::count(bytes, bytes + sizeof(fi_context2), scribble) != sizeof(fi_context2)) {
      violation("a context was changed while its operation ran");
    }
  }
  // Only a receive's length means anything.
  queue.entries.push_back(
      {.op_context = work.context, .len = work.kind == Work::Kind::receive ? size : 12345, .err = error});
  wake(queue);
}

/// Lets what was posted with FI_MORE go.
void ring_doorbell(Endpoint& endpoint) {
  for (auto work = endpoint.outgoing.rbegin();
       work != endpoint.outgoing.rend() && (work->flags & FI_MORE) != 0; ++work)
    work->flags &= ~FI_MORE;
  // The wire runs only inside calls, so sleepers must make one.
  for (const auto& [number, other] : world().endpoints) {
    if (other->queue != nullptr) wake(*other->queue);
  }
}

ssize_t post(fid_ep* handle, fi_addr_t peer, Work work) {
  const Lock lock(world().mutex);
  auto& endpoint = static_cast<Endpoint&>(*handle);
  const Profile& profile = *endpoint.domain->profile;
  if (!endpoint.enabled) return violation("an operation was posted before fi_enable", FI_EOPBADSTATE);
  if (is_doomed()) {
    ring_doorbell(endpoint);
    return -FI_EIO;
  }

  if (work.kind == Work::Kind::inject) {
    if (work.size > profile.inject_limit) return violation("an inject is over the limit");
    if (device_alias(work.buffer, work.size) != nullptr) return violation("an inject is from device memory");
  } else {
    if (work.context == nullptr) return violation("an operation has no context");
    if (world().contexts.contains(work.context)) return violation("two operations share a context");
    if (local_memory(endpoint, work) == nullptr) return -FI_EINVAL;
  }
  if (work.is_access()) {
    if (work.kind == Work::Kind::write && (work.flags & FI_DELIVERY_COMPLETE) == 0)
      return violation("a write may end before it has landed");
    if ((endpoint.domain->caps & FI_RMA) == 0) return violation("a read on a NIC without RMA", FI_EOPNOTSUPP);
    if (work.size > world().read_limit) return violation("a read is over the limit", FI_EMSGSIZE);
  }
  if (work.kind != Work::Kind::receive) {
    const auto entry = endpoint.vector->entries.find(peer);
    if (entry == endpoint.vector->entries.end()) return violation("an address is not in this address vector");
    work.peer = entry->second;
    if (endpoint.outgoing.size() >= endpoint.transmit_depth ||
        world().random() % (work.is_access() ? 128 : 16) == 0) {
      ring_doorbell(endpoint);
      return -FI_EAGAIN;
    }
  } else if (endpoint.receives.size() >= endpoint.receive_depth) {
    return -FI_EAGAIN;
  }

  if (work.context != nullptr) {
    world().contexts.insert(work.context);
    if ((profile.mode & FI_CONTEXT2) != 0) std::memset(work.context, scribble, sizeof(fi_context2));
  }
  if (work.kind == Work::Kind::receive) {
    endpoint.receives.push_back(std::move(work));
    return 0;
  }
  if (!work.is_access()) work.copy.assign(work.buffer, work.buffer + work.size);
  if (work.kind == Work::Kind::send && !endpoint.completes_on_arrival) {
    complete(endpoint, work, 0, 0);
    work.kind = Work::Kind::inject;
    work.context = nullptr;
    work.buffer = nullptr;
  }
  if (work.is_access()) ++world().accesses;
  if ((work.flags & FI_MORE) == 0) {
    if (work.is_access()) ++world().doorbells;
    ring_doorbell(endpoint);
  }
  endpoint.outgoing.push_back(std::move(work));
  world().deepest_queue = std::max(world().deepest_queue, endpoint.outgoing.size());
  return 0;
}

void report_event(const Endpoint& endpoint, int error) {
  ++world().events;
  if (endpoint.events != nullptr) endpoint.events->errors.push_back(error);
}

/// Connects two endpoints if they are not. False if the packet that did so is lost.
bool connect(Endpoint& from, Endpoint& to) {
  if (!world().connects_on_first_send || !from.connected.insert(to.number).second) return true;
  to.connected.insert(from.number);
  if (std::ranges::count(to.outgoing, from.number, &Work::peer) == 0) return true;
  ++world().crossed;
  return false;
}

/// False if it has to wait.
bool deliver(Endpoint& from, Endpoint& to, const Work& work) {
  Nic& nic = world().nics[from.domain->nic];
  if (work.kind == Work::Kind::send) {
    if (local_memory(from, work) == nullptr) return true;
    if (std::memcmp(work.buffer, work.copy.data(), work.size) != 0)
      violation("a buffer changed while it was sent");
  }
  // The device finds an oversize send, not the call.
  world().largest_send = std::max(world().largest_send, work.size);
  if (work.size > from.domain->profile->send_limit) {
    complete(from, work, 0, -violation("a send is over the limit", FI_EMSGSIZE));
  } else if (nic.fails_next > 0 || !connect(from, to)) {
    nic.fails_next = std::max(nic.fails_next - 1, 0);
    complete(from, work, 0, FI_ENOTCONN);
  } else if (nic.fails_sends || nic.drops_packets) {
    ++nic.packets_lost;
    complete(from, work, 0, nic.fails_sends ? FI_EHOSTUNREACH : 0);
  } else if (to.receives.empty()) {
    ++world().unexpected;
    return false;
  } else {
    const Work receive = std::move(to.receives.front());
    to.receives.pop_front();
    std::byte* memory = local_memory(to, receive);
    const bool fits = work.size <= receive.size;
    if (!fits) violation("a send is longer than the receive");
    if (memory != nullptr && fits) std::memcpy(memory, work.copy.data(), work.size);
    nic.bytes_sent += work.size;
    complete(to, receive, work.size, fits ? 0 : FI_ETRUNC);
    complete(from, work, 0, fits ? 0 : FI_EMSGSIZE);
  }
  return true;
}

const Window* find_window(const Endpoint& target, std::uint64_t key) {
  const auto open = world().keys.find({target.domain, key});
  if (open != world().keys.end()) return &world().windows.at(open->second);
  const auto cached = std::ranges::find_if(world().cached, [&](const Window& window) {
    return window.domain == target.domain && window.key == key;
  });
  return cached == world().cached.end() ? nullptr : &*cached;
}

int access_at(Endpoint& reader, Endpoint& target, const Work& work) {
  const Profile& profile = *reader.domain->profile;
  Nic& nic = world().nics[reader.domain->nic];
  if (profile.reads_need_entry && std::ranges::none_of(target.vector->entries, [&](const auto& entry) {
        return entry.second == reader.number;
      })) {
    return FI_ENOTCONN;
  }
  const Window* window = find_window(target, work.key);
  if (window == nullptr || nic.fails_reads) return FI_EINVAL;
  std::byte* from = (profile.mr_mode & FI_MR_VIRT_ADDR) != 0 ? reinterpret_cast<std::byte*>(work.address)
                                                             : window->start + work.address;
  const bool writes = work.kind == Work::Kind::write;
  if (!covers(*window, from, work.size) ||
      (window->access & (writes ? FI_REMOTE_WRITE : FI_REMOTE_READ)) == 0 || !window->enabled ||
      (window->endpoint != nullptr && window->endpoint != &target)) {
    return -violation("an access is outside its region, or the region does not allow it");
  }
  if (window->memory != FI_HMEM_SYSTEM) from = device_alias(from, work.size);
  std::byte* into = local_memory(reader, work);
  if (from == nullptr || into == nullptr) return -violation("an access touches memory that was freed");
  if (writes) {
    std::memcpy(from, into, work.size);
    nic.bytes_written += work.size;
    return 0;
  }

  // A NIC reads an aligned word at once, while its owner may be storing to it.
  if (work.size == 8 && reinterpret_cast<std::uintptr_t>(from) % 8 == 0) {
    const std::uint64_t word =
        __atomic_load_n(reinterpret_cast<const std::uint64_t*>(from), __ATOMIC_SEQ_CST);
    std::memcpy(into, &word, sizeof word);
  } else {
    std::memcpy(into, from, work.size);
  }
  nic.bytes_read += work.size;
  world().largest_read = std::max(world().largest_read, work.size);
  return 0;
}

/// False if it has to wait.
bool perform(Endpoint& endpoint, Work& work) {
  if ((work.flags & FI_MORE) != 0) return false;
  const auto found = world().endpoints.find(work.peer);
  if (found == world().endpoints.end()) {
    complete(endpoint, work, 0, FI_EHOSTUNREACH);
    return true;
  }
  Endpoint& peer = *found->second;
  Nic& nic = world().nics[endpoint.domain->nic];
  const Nic& other = world().nics[peer.domain->nic];
  if (nic.network != other.network || nic.down || other.down) return false;
  if (!work.is_access()) return deliver(endpoint, peer, work);
  if (nic.holds_reads && !(nic.reads_words && work.size == 8)) {
    ++nic.reads_held;
    return false;
  }
  if (work.forgotten) return false;
  const int error = access_at(endpoint, peer, work);
  work.forgotten = error != 0 && world().emulates_reads;
  if (work.forgotten) {
    report_event(peer, error);
  } else {
    complete(endpoint, work, 0, error);
  }
  return !work.forgotten;
}

ssize_t read_queue(fid_cq* handle, void* buffer, std::size_t count) {
  const Lock lock(world().mutex);
  auto& queue = static_cast<Queue&>(*handle);
  if (world().nics[queue.domain->nic].queue_is_broken) return -FI_EIO;
  run_wire(false);
  queue.unseen = 0;
  if (queue.entries.empty()) return -FI_EAGAIN;
  if (is_doomed()) return -FI_EIO;
  ssize_t taken = 0;
  for (; static_cast<std::size_t>(taken) < count && !queue.entries.empty() && queue.entries.front().err == 0;
       ++taken) {
    const fi_cq_err_entry& entry = queue.entries.front();
    static_cast<fi_cq_msg_entry*>(buffer)[taken] = {entry.op_context, entry.flags, entry.len};
    world().contexts.erase(entry.op_context);
    queue.entries.pop_front();
  }
  return taken > 0 ? taken : -FI_EAVAIL;
}

ssize_t read_error(fid_cq* handle, fi_cq_err_entry* entry, std::uint64_t) {
  const Lock lock(world().mutex);
  auto& queue = static_cast<Queue&>(*handle);
  if (queue.entries.empty() || queue.entries.front().err == 0) return -FI_EAGAIN;
  *entry = queue.entries.front();
  world().contexts.erase(entry->op_context);
  queue.entries.pop_front();
  return 1;
}

ssize_t read_event(fid_eq* handle, std::uint32_t*, void*, std::size_t, std::uint64_t) {
  const Lock lock(world().mutex);
  return static_cast<Events&>(*handle).errors.empty() ? -FI_EAGAIN : -FI_EAVAIL;
}

ssize_t read_event_error(fid_eq* handle, fi_eq_err_entry* entry, std::uint64_t) {
  const Lock lock(world().mutex);
  std::deque<int>& errors = static_cast<Events&>(*handle).errors;
  if (errors.empty()) return -FI_EAGAIN;
  *entry = {.err = errors.front()};
  errors.pop_front();
  ++world().events_taken;
  return sizeof *entry;
}

std::byte* bytes(const void* buffer) { return static_cast<std::byte*>(const_cast<void*>(buffer)); }

template <Work::Kind kind>
ssize_t post_access(fid_ep* endpoint, const fi_msg_rma* call, std::uint64_t flags) {
  if (call->iov_count != 1 || call->rma_iov_count != 1 || call->msg_iov->iov_len != call->rma_iov->len) {
    const Lock lock(world().mutex);
    return violation("an access has several segments, or two sizes");
  }
  return post(endpoint, call->addr,
              {kind,
               bytes(call->msg_iov->iov_base),
               call->msg_iov->iov_len,
               call->desc[0],
               call->context,
               0,
               call->rma_iov->addr,
               call->rma_iov->key,
               {},
               false,
               flags});
}

}  // namespace

std::byte* device_alias(const void* address, std::size_t size, fi_hmem_iface* vendor) {
  using Dma = void* (*)(const void*, std::size_t);
  struct Vendor {
    const char* library;
    fi_hmem_iface memory;
    Dma dma;
  };
  static std::array vendors{Vendor{"libcuda.so.1", FI_HMEM_CUDA},
                            Vendor{"libhsa-runtime64.so.1", FI_HMEM_ROCR}};
  for (Vendor& candidate : vendors) {
    // Device memory is registered before it is used, so only registration looks for a library.
    if (candidate.dma == nullptr && vendor != nullptr) {
      void* library = dlopen(candidate.library, RTLD_NOW | RTLD_NOLOAD);
      if (library != nullptr) candidate.dma = reinterpret_cast<Dma>(dlsym(library, "gpu_double_dma"));
    }
    if (void* alias = candidate.dma == nullptr ? nullptr : candidate.dma(address, size)) {
      if (vendor != nullptr) *vendor = candidate.memory;
      return static_cast<std::byte*>(alias);
    }
  }
  return nullptr;
}

bool has_cuda_context() {
  static const auto current = reinterpret_cast<int (*)(void**)>(
      dlsym(dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD), "cuCtxGetCurrent"));
  void* context = nullptr;
  return current(&context) == 0 && context != nullptr;
}

void run_wire(bool everything) {
  for (const auto& [number, endpoint] : world().endpoints) {
    std::set<std::uint64_t> waiting;  // Peers for which an earlier packet is still under way.
    for (auto work = endpoint->outgoing.begin(); work != endpoint->outgoing.end();) {
      const bool packet = !work->is_access();
      const bool behind = packet && waiting.contains(work->peer);
      if ((behind && endpoint->domain->profile->ordered) || (!everything && world().random() % 3 == 0) ||
          !perform(*endpoint, *work)) {
        if (packet) waiting.insert(work->peer);
        ++work;
      } else {
        if (behind) ++world().overtaken;
        work = endpoint->outgoing.erase(work);
      }
    }
  }
}

void drop_work(Endpoint& endpoint) {
  for (const Work& work : endpoint.outgoing) world().contexts.erase(work.context);
  for (const Work& work : endpoint.receives) world().contexts.erase(work.context);
}

fi_ops_msg message_calls{
    .size = sizeof(fi_ops_msg),
    .recv =
        [](fid_ep* endpoint, void* buffer, std::size_t size, void* descriptor, fi_addr_t, void* context) {
          return post(endpoint, 0, {Work::Kind::receive, bytes(buffer), size, descriptor, context});
        },
    .send =
        [](fid_ep* endpoint, const void* buffer, std::size_t size, void* descriptor, fi_addr_t peer,
           void* context) {
          return post(endpoint, peer, {Work::Kind::send, bytes(buffer), size, descriptor, context});
        },
    .inject =
        [](fid_ep* endpoint, const void* buffer, std::size_t size, fi_addr_t peer) {
          return post(endpoint, peer, {Work::Kind::inject, bytes(buffer), size});
        },
};

fi_ops_rma rma_calls{
    .size = sizeof(fi_ops_rma),
    .readmsg = post_access<Work::Kind::read>,
    .writemsg = post_access<Work::Kind::write>,
};

fi_ops_cq queue_calls{.size = sizeof(fi_ops_cq), .read = read_queue, .readerr = read_error};
fi_ops_eq event_calls{.size = sizeof(fi_ops_eq), .read = read_event, .readerr = read_event_error};

}  // namespace strict
