// A strict double of libhsa-runtime64.so.1. Each definition is checked against its declaration in the
// headers.
#pragma GCC visibility push(default)
#include <hsa/hsa.h>
#include <hsa/hsa_ext_amd.h>
#pragma GCC visibility pop

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <vector>

#include "board.hpp"

using namespace gpu_double;

namespace {

constexpr std::uint64_t host_agent = 0xC00;
constexpr std::uint64_t first_gpu = 0xD00;
constexpr int system_info_dmabuf_supported = 0x204;

struct Signal {
  hsa_signal_value_t value = 0;
  std::shared_ptr<Copy> copy;
};

/// hsa_amd_memory_copy_op_t, from ROCm 7.13, with the members of its unions that a linear list uses.
struct CopyOperation {
  std::uint16_t version;
  std::uint16_t type;
  std::uint16_t entries;
  std::uint16_t traffic_class;
  hsa_signal_t signal;
  void** sources;
  hsa_agent_t source_agent;
  hsa_agent_t* destination_agents;
  void** destinations;
  std::size_t* sizes;
  std::array<std::uint64_t, 9> zeros;
};

struct State {
  int users = 0;
  std::multimap<Address, std::pair<hsa_amd_deallocation_callback_t, void*>> watchers;
};

State& state() {
  static auto* instance = new State;
  return *instance;
}

Address number(const void* address) { return reinterpret_cast<Address>(address); }
Signal& signal_of(hsa_signal_t signal) { return *reinterpret_cast<Signal*>(signal.handle); }
bool is_gpu(std::uint64_t agent) { return agent - first_gpu < device_count; }
int device_of(std::uint64_t agent) { return static_cast<int>(agent - first_gpu); }

Pinned* locked(const void* address) {
  for (auto& [base, memory] : board().pinned) {
    if (number(address) - number(memory.bytes) < memory.size) return &memory;
  }
  return nullptr;
}

hsa_status_t start(std::vector<Piece> pieces, hsa_agent_t to_agent, hsa_agent_t from_agent,
                   hsa_signal_t signal) {
  if (signal.handle == 0) return HSA_STATUS_ERROR_INVALID_ARGUMENT;
  if (signal_of(signal).copy || signal_of(signal).value != 1)
    broken_rule("a copy's signal is in use or not 1");
  if (!is_gpu(to_agent.handle) && !is_gpu(from_agent.handle)) broken_rule("a copy names no GPU");
  for (const auto& [to, from, size] : pieces) {
    if (size == 0 || !board().reaches(-1, to, size) || !board().reaches(-1, from, size))
      return HSA_STATUS_ERROR_INVALID_ARGUMENT;
    for (const std::uint64_t agent : {to_agent.handle, from_agent.handle}) {
      if (is_gpu(agent) &&
          !(board().reaches(device_of(agent), to, size) && board().reaches(device_of(agent), from, size))) {
        broken_rule("an agent of a copy does not reach both of its buffers");
      }
    }
  }
  board().numbers["copying_device"] = device_of((is_gpu(from_agent.handle) ? from_agent : to_agent).handle);
  signal_of(signal).copy = board().start(std::move(pieces));
  return HSA_STATUS_SUCCESS;
}

#define ENTER(failure)                                             \
  const std::lock_guard lock(board().mutex);                       \
  if (state().users == 0) return HSA_STATUS_ERROR_NOT_INITIALIZED; \
  if (board().fails(__func__)) return failure

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)

hsa_status_t hsa_init() {
  const std::lock_guard lock(board().mutex);
  ++state().users;
  return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_status_string(hsa_status_t status, const char** text) {
  *text = status == HSA_STATUS_ERROR_OUT_OF_RESOURCES   ? "HSA_STATUS_ERROR_OUT_OF_RESOURCES: no resources."
          : status == HSA_STATUS_ERROR_INVALID_ARGUMENT ? "HSA_STATUS_ERROR_INVALID_ARGUMENT: a bad argument."
                                                        : "HSA_STATUS_ERROR: an error.";
  return HSA_STATUS_SUCCESS;
}

// The attributes of these two lie outside the enumerations in the headers, so they are taken as plain
// numbers.
DOUBLE_EXPORT hsa_status_t system_info(int attribute, void* value) asm("hsa_system_get_info");
DOUBLE_EXPORT hsa_status_t agent_info(hsa_agent_t agent, int attribute,
                                      void* value) asm("hsa_agent_get_info");

hsa_status_t system_info(int attribute, void* value) {
  ENTER(HSA_STATUS_ERROR);
  if (attribute != system_info_dmabuf_supported) return HSA_STATUS_ERROR_INVALID_ARGUMENT;
  *static_cast<bool*>(value) = board().numbers["dmabuf"] != 0;
  return HSA_STATUS_SUCCESS;
}

hsa_status_t agent_info(hsa_agent_t agent, int attribute, void* value) {
  ENTER(HSA_STATUS_ERROR);
  if (agent.handle != host_agent && !is_gpu(agent.handle)) return HSA_STATUS_ERROR_INVALID_AGENT;
  if (attribute == HSA_AGENT_INFO_DEVICE) {
    *static_cast<hsa_device_type_t*>(value) =
        is_gpu(agent.handle) ? HSA_DEVICE_TYPE_GPU : HSA_DEVICE_TYPE_CPU;
  } else if (attribute == HSA_AMD_AGENT_INFO_BDFID) {
    *static_cast<std::uint32_t*>(value) = 0x10 * (device_of(agent.handle) + 1) << 8;
  } else if (attribute == HSA_AMD_AGENT_INFO_UUID) {
    std::memcpy(value, device_of(agent.handle) == 0 ? "GPU-a0a0a0a0a0a0a0a0" : "GPU-b1b1b1b1b1b1b1b1", 21);
  } else if (attribute == HSA_AMD_AGENT_INFO_DOMAIN) {
    *static_cast<std::uint32_t*>(value) = 0;
  } else {
    return HSA_STATUS_ERROR_INVALID_ARGUMENT;
  }
  return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_iterate_agents(hsa_status_t (*visit)(hsa_agent_t, void*), void* data) {
  ENTER(HSA_STATUS_ERROR);
  for (const std::uint64_t agent : {host_agent, first_gpu, first_gpu + 1}) {
    if (const hsa_status_t status = visit({agent}, data); status != HSA_STATUS_SUCCESS) return status;
  }
  return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_signal_create(hsa_signal_value_t value, uint32_t /*count*/, const hsa_agent_t* /*consumers*/,
                               hsa_signal_t* signal) {
  ENTER(HSA_STATUS_ERROR_OUT_OF_RESOURCES);
  if (++board().numbers["signals"] > 4096)
    broken_rule("more signals than the kernel has events for a process");
  signal->handle = number(new Signal{value, nullptr});
  return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_signal_destroy(hsa_signal_t signal) {
  ENTER(HSA_STATUS_ERROR);
  if (signal_of(signal).copy) broken_rule("a signal was destroyed under a running copy");
  --board().numbers["signals"];
  delete &signal_of(signal);
  return HSA_STATUS_SUCCESS;
}

hsa_signal_value_t hsa_signal_load_scacquire(hsa_signal_t handle) {
  const std::lock_guard lock(board().mutex);
  board().fails(__func__);
  Signal& signal = signal_of(handle);
  if (signal.copy && --signal.copy->polls == 0) {
    board().land(*signal.copy);
    signal.value = signal.copy->fails ? -1 : signal.value - 1;
    signal.copy.reset();
  }
  return signal.value;
}

void hsa_signal_store_screlease(hsa_signal_t signal, hsa_signal_value_t value) {
  const std::lock_guard lock(board().mutex);
  board().fails(__func__);
  if (signal_of(signal).copy) broken_rule("a signal was reused under a running copy");
  signal_of(signal).value = value;
}

hsa_status_t hsa_amd_pointer_info(const void* address, hsa_amd_pointer_info_t* info,
                                  void* (*allocate)(size_t), uint32_t* count, hsa_agent_t** agents) {
  ENTER(HSA_STATUS_ERROR);
  if (info->size == 0) return HSA_STATUS_ERROR_INVALID_ARGUMENT;
  if (allocate == nullptr) ++board().numbers["classifications"];
  *info = {.size = info->size};
  std::set<int> readers{0, 1};
  if (const Pinned* memory = locked(address)) {
    *info = {info->size, HSA_EXT_POINTER_TYPE_LOCKED, reinterpret_cast<void*>(memory->base), memory->bytes,
             memory->size};
    info->agentOwner = {host_agent};
  } else if (const Range* range = find_in(board().ranges, number(address))) {
    info->type = range->use == Use::imported ? HSA_EXT_POINTER_TYPE_IPC : HSA_EXT_POINTER_TYPE_HSA;
    info->agentBaseAddress = reinterpret_cast<void*>(range->base);
    info->sizeInBytes = range->size;
    info->agentOwner = {board().numbers["hidden_owner"] != 0 ? 0 : first_gpu + range->physical->device};
    readers = range->readers;
  }
  if (allocate != nullptr && info->type != HSA_EXT_POINTER_TYPE_UNKNOWN) {
    *count = 0;
    *agents = static_cast<hsa_agent_t*>(allocate(readers.size() * sizeof(hsa_agent_t)));
    for (const int device : readers) (*agents)[(*count)++] = {first_gpu + device};
  }
  return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_amd_register_deallocation_callback(void* address, hsa_amd_deallocation_callback_t callback,
                                                    void* data) {
  ENTER(HSA_STATUS_ERROR_OUT_OF_RESOURCES);
  const Range* range = find_in(board().ranges, number(address));
  if (range == nullptr || range->use != Use::plain) return HSA_STATUS_ERROR_INVALID_ALLOCATION;
  state().watchers.emplace(range->base, std::pair(callback, data));
  return HSA_STATUS_SUCCESS;
}

// A GPU has two pools. The odd one is its group segment, from which nothing can be allocated.
hsa_status_t hsa_amd_agent_iterate_memory_pools(hsa_agent_t agent,
                                                hsa_status_t (*visit)(hsa_amd_memory_pool_t, void*),
                                                void* data) {
  ENTER(HSA_STATUS_ERROR);
  if (!is_gpu(agent.handle)) return HSA_STATUS_SUCCESS;
  const hsa_status_t status = visit({agent.handle * 2 + 1}, data);
  return status != HSA_STATUS_SUCCESS ? status : visit({agent.handle * 2}, data);
}

hsa_status_t hsa_amd_memory_pool_get_info(hsa_amd_memory_pool_t pool, hsa_amd_memory_pool_info_t attribute,
                                          void* value) {
  ENTER(HSA_STATUS_ERROR);
  if (attribute == HSA_AMD_MEMORY_POOL_INFO_SEGMENT) {
    *static_cast<hsa_amd_segment_t*>(value) =
        pool.handle % 2 == 0 ? HSA_AMD_SEGMENT_GLOBAL : HSA_AMD_SEGMENT_GROUP;
  } else if (attribute == HSA_AMD_MEMORY_POOL_INFO_GLOBAL_FLAGS) {
    *static_cast<std::uint32_t*>(value) = HSA_AMD_MEMORY_POOL_GLOBAL_FLAG_COARSE_GRAINED;
  } else {
    return HSA_STATUS_ERROR_INVALID_ARGUMENT;
  }
  return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_amd_memory_pool_allocate(hsa_amd_memory_pool_t pool, size_t size, uint32_t flags,
                                          void** address) {
  ENTER(HSA_STATUS_ERROR_OUT_OF_RESOURCES);
  if (size == 0 || flags != 0 || pool.handle % 2 != 0) return HSA_STATUS_ERROR_INVALID_ARGUMENT;
  const Range* range = board().allocate(device_of(pool.handle / 2), size, Use::plain, nullptr);
  if (range == nullptr) return HSA_STATUS_ERROR_OUT_OF_RESOURCES;
  *address = reinterpret_cast<void*>(range->base);
  return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_amd_memory_pool_free(void* address) {
  decltype(State::watchers) watchers;
  {
    ENTER(HSA_STATUS_ERROR);
    Range* range = find_in(board().ranges, number(address));
    if (range == nullptr || range->base != number(address) || range->use != Use::plain) {
      return HSA_STATUS_ERROR_INVALID_ALLOCATION;
    }
    while (auto watcher = state().watchers.extract(range->base)) watchers.insert(std::move(watcher));
  }
  for (const auto& [base, watcher] : watchers) watcher.first(address, watcher.second);
  const std::lock_guard lock(board().mutex);
  board().remove(board().ranges.at(number(address)));
  return HSA_STATUS_SUCCESS;
}

// The devices see locked memory at another address, which faults on the processor.
hsa_status_t hsa_amd_memory_lock(void* memory, size_t size, hsa_agent_t* /*agents*/, int count,
                                 void** address) {
  ENTER(HSA_STATUS_ERROR_OUT_OF_RESOURCES);
  if (count != 0 || size == 0 || locked(memory) != nullptr) return HSA_STATUS_ERROR_INVALID_ARGUMENT;
  const Address base = board().reserve(size);
  board().pinned[base] = {base, size, static_cast<std::byte*>(memory)};
  board().numbers["pinned_bytes"] += static_cast<long>(size);
  *address = reinterpret_cast<void*>(base);
  return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_amd_memory_unlock(void* address) {
  ENTER(HSA_STATUS_ERROR);
  const Pinned* memory = locked(address);
  if (memory == nullptr) broken_rule("memory that is not locked was unlocked");
  board().unreserve(memory->base, memory->size);
  board().unpin(*memory);
  return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_amd_memory_async_copy(void* to, hsa_agent_t to_agent, const void* from,
                                       hsa_agent_t from_agent, size_t size, uint32_t dependencies,
                                       const hsa_signal_t* /*signals*/, hsa_signal_t signal) {
  ENTER(HSA_STATUS_ERROR);
  if (dependencies != 0) return HSA_STATUS_ERROR_INVALID_ARGUMENT;
  return start({{number(to), number(from), size}}, to_agent, from_agent, signal);
}

DOUBLE_EXPORT hsa_status_t hsa_amd_memory_async_batch_copy(const void* operations, uint32_t count,
                                                           uint32_t dependencies,
                                                           const hsa_signal_t* signals) {
  ENTER(HSA_STATUS_ERROR);
  const CopyOperation& list = *static_cast<const CopyOperation*>(operations);
  if (board().numbers["batch"] == 0 || count != 1 || dependencies != 0 || signals != nullptr ||
      list.version != 1 || list.type != 0 || list.entries == 0 || list.zeros != decltype(list.zeros){}) {
    return HSA_STATUS_ERROR_INVALID_ARGUMENT;
  }
  ++board().numbers["batches"];
  std::vector<Piece> pieces(list.entries);
  for (std::size_t i = 0; i < pieces.size(); ++i) {
    if (list.destination_agents[i].handle != list.destination_agents[0].handle)
      return HSA_STATUS_ERROR_INVALID_AGENT;
    pieces[i] = {number(list.destinations[i]), number(list.sources[i]), list.sizes[i]};
  }
  return start(std::move(pieces), list.destination_agents[0], list.source_agent, list.signal);
}

hsa_status_t hsa_memory_copy(void* to, const void* from, size_t size) {
  ENTER(HSA_STATUS_ERROR);
  board().move(number(to), number(from), size);
  return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_amd_agents_allow_access(uint32_t count, const hsa_agent_t* agents, const uint32_t* /*flags*/,
                                         const void* address) {
  ENTER(HSA_STATUS_ERROR_OUT_OF_RESOURCES);
  Range* range = find_in(board().ranges, number(address));
  if (range == nullptr || range->base != number(address)) return HSA_STATUS_ERROR_INVALID_ARGUMENT;
  if (range->use == Use::imported) return HSA_STATUS_SUCCESS;
  std::set<int> readers{range->physical->device};
  for (uint32_t i = 0; i < count; ++i) {
    if (!board().peers(device_of(agents[i].handle), range->physical->device)) return HSA_STATUS_ERROR;
    readers.insert(device_of(agents[i].handle));
  }
  range->readers = readers;
  return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_amd_ipc_memory_create(void* address, size_t size, hsa_amd_ipc_memory_t* handle) {
  ENTER(HSA_STATUS_ERROR_OUT_OF_RESOURCES);
  const Range* range = find_in(board().ranges, number(address));
  if (range == nullptr || range->base != number(address) || range->size != size || range->use != Use::plain) {
    return HSA_STATUS_ERROR_INVALID_ARGUMENT;
  }
  const Name name = range->physical->name();
  *handle = {};
  std::memcpy(handle, &name, sizeof name);
  handle->handle[7] =
      static_cast<std::uint32_t>(board().numbers[__func__]);  // Each call gives another handle.
  return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_amd_ipc_memory_attach(const hsa_amd_ipc_memory_t* handle, size_t size, uint32_t count,
                                       const hsa_agent_t* agents, void** address) {
  // The runtime keeps trying to reach an owner that does not answer.
  usleep(1000 * gpu_double_get("attach_milliseconds"));
  ENTER(HSA_STATUS_ERROR_OUT_OF_RESOURCES);
  Name name{};
  std::memcpy(&name, handle, sizeof name);
  const std::shared_ptr<Physical> physical = name.process == getpid() ? nullptr : Physical::from_name(name);
  if (!physical || physical->size != size || count == 0) return HSA_STATUS_ERROR_INVALID_ARGUMENT;
  // Only the agents that are named get access, the owner's too, and that cannot be changed afterwards.
  std::set<int> readers;
  for (uint32_t i = 0; i < count; ++i) {
    if (!board().peers(device_of(agents[i].handle), physical->device))
      return HSA_STATUS_ERROR_OUT_OF_RESOURCES;
    if (!readers.insert(device_of(agents[i].handle)).second) return HSA_STATUS_ERROR_INVALID_ARGUMENT;
  }
  const Range& range = board().add({board().reserve(size), size, physical, Use::imported, nullptr, readers});
  *address = reinterpret_cast<void*>(range.base);
  return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_amd_ipc_memory_detach(void* address) {
  ENTER(HSA_STATUS_ERROR);
  Range* range = find_in(board().ranges, number(address));
  if (range == nullptr || range->base != number(address) || range->use != Use::imported) {
    return HSA_STATUS_ERROR_INVALID_ARGUMENT;
  }
  board().remove(*range);
  return HSA_STATUS_SUCCESS;
}

DOUBLE_EXPORT hsa_status_t hsa_amd_portable_export_dmabuf(const void* address, size_t size, int* descriptor,
                                                          uint64_t* offset) {
  ENTER(HSA_STATUS_ERROR_OUT_OF_RESOURCES);
  const Range* range = find_in(board().ranges, number(address), size);
  if (range == nullptr || range->use != Use::plain) return HSA_STATUS_ERROR_INVALID_ALLOCATION;
  *descriptor = range->physical->duplicate();
  *offset = number(address) - range->base;
  return HSA_STATUS_SUCCESS;
}

// NOLINTEND(readability-inconsistent-declaration-parameter-name)
