// A strict double of libcuda.so.1. Each definition is checked against its declaration in cuda.h.
#pragma GCC visibility push(default)
#include <cuda.h>
#pragma GCC visibility pop

#include <unistd.h>

#include <array>
#include <cstring>
#include <deque>
#include <vector>

#include "board.hpp"

using namespace gpu_double;

struct CUctx_st {
  int device = 0;
  unsigned flags = 0;
  std::set<CUcontext> peers;
  std::set<CUstream> streams;
};

struct CUstream_st {
  CUcontext context = nullptr;
  std::deque<std::shared_ptr<Copy>> copies;
};

struct CUevent_st {
  CUcontext context = nullptr;
  CUstream stream = nullptr;
  std::shared_ptr<Copy> copy;
};

namespace {

constexpr std::size_t granularity = std::size_t{2} << 20;
constexpr Address some_pool = 0x9001;

struct Reservation {
  Address base;
  std::size_t size;
};

struct State {
  bool started = false;
  std::array<CUctx_st, device_count> primary{{{0}, {1}}};
  std::map<Address, Reservation> reservations;
  std::multimap<CUmemGenericAllocationHandle, std::shared_ptr<Physical>> handles;
};

State& state() {
  static auto* instance = new State;
  return *instance;
}

thread_local std::vector<CUcontext> contexts;
thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

CUcontext current() { return contexts.empty() ? nullptr : contexts.back(); }
bool is_default(CUstream stream) { return reinterpret_cast<Address>(stream) <= 2; }
bool valid(CUdevice device) { return device >= 0 && device < device_count; }

// A call that the test makes fail answers as a full or a faulty device would.
#define ENTER(failure)                                     \
  const std::lock_guard lock(board().mutex);               \
  if (!state().started) return CUDA_ERROR_NOT_INITIALIZED; \
  if (board().fails(__func__)) return failure
#define ENTER_IN_CONTEXT(failure) \
  ENTER(failure);                 \
  if (current() == nullptr) return CUDA_ERROR_INVALID_CONTEXT

CUresult allocate(CUdeviceptr* address, std::size_t size, Use use) {
  if (size == 0) return CUDA_ERROR_INVALID_VALUE;
  const Range* range = board().allocate(current()->device, size, use, use == Use::pool ? nullptr : current());
  if (range == nullptr) return CUDA_ERROR_OUT_OF_MEMORY;
  *address = range->base;
  return CUDA_SUCCESS;
}

CUmemGenericAllocationHandle retain(const std::shared_ptr<Physical>& physical) {
  return state().handles.emplace(reinterpret_cast<Address>(physical.get()), physical)->first;
}

/// Lands the stream's copies in order, up to and including `last`.
CUresult run(CUstream stream, const Copy* last) {
  while (!stream->copies.empty() && (last == nullptr || !last->landed)) {
    board().land(*stream->copies.front());
    stream->copies.pop_front();
  }
  return last != nullptr && last->fails ? CUDA_ERROR_ILLEGAL_ADDRESS : CUDA_SUCCESS;
}

CUresult enqueue(CUdeviceptr to, CUdeviceptr from, std::size_t size, CUstream stream) {
  if (is_default(stream)) broken_rule("a copy on a default stream can wait behind a kernel");
  if (stream->context != current()) return CUDA_ERROR_INVALID_HANDLE;
  for (const CUdeviceptr address : {to, from}) {
    if (find_in(board().ranges, address) == nullptr && find_in(board().pinned, address) == nullptr) {
      return CUDA_ERROR_INVALID_VALUE;  // Freed, or pageable, with which the real call would block.
    }
    if (!board().reaches(-1, address, size)) return CUDA_ERROR_INVALID_VALUE;
  }
  stream->copies.push_back(board().start(to, from, size));
  return CUDA_SUCCESS;
}

template <typename Value>
void put(void* to, Value value) {
  std::memcpy(to, &value, sizeof value);
}

CUresult describe(CUpointer_attribute attribute, void* data, Address address) {
  static const Range nothing;
  const Range* found = find_in(board().ranges, address);
  const Range& range = found != nullptr ? *found : nothing;
  const Reservation* reservation = find_in(state().reservations, address);
  const bool host = find_in(board().pinned, address) != nullptr;
  switch (attribute) {
    case CU_POINTER_ATTRIBUTE_CONTEXT:
      put(data, range.context);
      break;
    case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
      put<unsigned>(data, found != nullptr ? CU_MEMORYTYPE_DEVICE : host ? CU_MEMORYTYPE_HOST : 0);
      break;
    case CU_POINTER_ATTRIBUTE_SYNC_MEMOPS:
      put(data, range.synchronous);
      break;
    case CU_POINTER_ATTRIBUTE_BUFFER_ID:
    case CU_POINTER_ATTRIBUTE_MEMORY_BLOCK_ID:
      put(data, range.id);
      break;
    case CU_POINTER_ATTRIBUTE_IS_MANAGED:
      put(data, range.use == Use::managed);
      break;
    case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL:
      put<int>(data, found != nullptr ? range.physical->device : CU_DEVICE_INVALID);
      break;
    case CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE:
      put(data, found != nullptr && range.use == Use::plain);
      break;
    case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR:
      put(data, reservation != nullptr ? reservation->base : range.base);
      break;
    case CU_POINTER_ATTRIBUTE_RANGE_SIZE:
      put(data, reservation != nullptr ? reservation->size : range.size);
      break;
    case CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES:
      put<unsigned>(
          data, found != nullptr && range.physical->shareable ? CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR : 0);
      break;
    case CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE:
      put(data, range.use == Use::pool ? some_pool : 0);
      break;
    default:
      return CUDA_ERROR_INVALID_VALUE;
  }
  return CUDA_SUCCESS;
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)

CUresult cuInit(unsigned flags) {
  const std::lock_guard lock(board().mutex);
  state().started = state().started || flags == 0;
  return flags == 0 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuGetErrorName(CUresult error, const char** text) {
#define NAMED(error) \
  { error, #error }
  static const std::map<CUresult, const char*> names{NAMED(CUDA_ERROR_INVALID_VALUE),
                                                     NAMED(CUDA_ERROR_OUT_OF_MEMORY),
                                                     NAMED(CUDA_ERROR_NOT_INITIALIZED),
                                                     NAMED(CUDA_ERROR_INVALID_DEVICE),
                                                     NAMED(CUDA_ERROR_INVALID_CONTEXT),
                                                     NAMED(CUDA_ERROR_INVALID_HANDLE),
                                                     NAMED(CUDA_ERROR_ILLEGAL_ADDRESS),
                                                     NAMED(CUDA_ERROR_NOT_SUPPORTED),
                                                     NAMED(CUDA_ERROR_UNKNOWN),
                                                     NAMED(CUDA_ERROR_ALREADY_MAPPED),
                                                     NAMED(CUDA_ERROR_PEER_ACCESS_UNSUPPORTED)};
  *text = names.contains(error) ? names.at(error) : nullptr;
  return *text != nullptr ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuDeviceGetCount(int* count) {
  ENTER(CUDA_ERROR_UNKNOWN);
  *count = device_count;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  ENTER(CUDA_ERROR_UNKNOWN);
  if (!valid(device)) return CUDA_ERROR_INVALID_DEVICE;
  *value = 0;
  if (attribute == CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED)
    *value = static_cast<int>(board().numbers["dmabuf"]);
  if (attribute == CU_DEVICE_ATTRIBUTE_PCI_BUS_ID) *value = 0x10 * (device + 1);
  if (attribute == CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS) {
    *value = CU_FLUSH_GPU_DIRECT_RDMA_WRITES_OPTION_HOST;
  }
  return CUDA_SUCCESS;
}

CUresult cuDeviceCanAccessPeer(int* possible, CUdevice device, CUdevice peer) {
  ENTER(CUDA_ERROR_UNKNOWN);
  if (!valid(device) || !valid(peer)) return CUDA_ERROR_INVALID_DEVICE;
  *possible = device != peer && board().peers(device, peer) ? 1 : 0;
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  ENTER(CUDA_ERROR_OUT_OF_MEMORY);
  if (!valid(device)) return CUDA_ERROR_INVALID_DEVICE;
  *context = &state().primary[device];
  return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
  ENTER(CUDA_ERROR_UNKNOWN);
  if (context == nullptr) return CUDA_ERROR_INVALID_VALUE;
  contexts.push_back(context);
  return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  ENTER_IN_CONTEXT(CUDA_ERROR_UNKNOWN);
  if (context != nullptr) *context = current();
  contexts.pop_back();
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  ENTER(CUDA_ERROR_UNKNOWN);
  *context = current();
  return CUDA_SUCCESS;
}

CUresult cuCtxGetFlags(unsigned* flags) {
  ENTER_IN_CONTEXT(CUDA_ERROR_UNKNOWN);
  *flags = current()->flags;
  return CUDA_SUCCESS;
}

CUresult cuCtxSetFlags(unsigned flags) {
  ENTER_IN_CONTEXT(CUDA_ERROR_UNKNOWN);
  current()->flags = flags;
  return CUDA_SUCCESS;
}

CUresult cuCtxSynchronize() {
  ENTER_IN_CONTEXT(CUDA_ERROR_UNKNOWN);
  for (CUstream stream : current()->streams) run(stream, nullptr);
  return CUDA_SUCCESS;
}

CUresult cuCtxEnablePeerAccess(CUcontext peer, unsigned flags) {
  ENTER_IN_CONTEXT(CUDA_ERROR_UNKNOWN);
  if (flags != 0 || peer == current()) return CUDA_ERROR_INVALID_VALUE;
  if (!board().peers(current()->device, peer->device)) return CUDA_ERROR_PEER_ACCESS_UNSUPPORTED;
  return current()->peers.insert(peer).second ? CUDA_SUCCESS : CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  std::swap(*mode, capture_mode);
  return CUDA_SUCCESS;
}

CUresult cuPointerGetAttribute(void* data, CUpointer_attribute attribute, CUdeviceptr address) {
  ENTER(CUDA_ERROR_UNKNOWN);
  return describe(attribute, data, address);
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute* attributes, void** data,
                                CUdeviceptr address) {
  ENTER(CUDA_ERROR_UNKNOWN);
  for (unsigned i = 0; i < count; ++i) {
    if (attributes[i] == CU_POINTER_ATTRIBUTE_MEMORY_TYPE) ++board().numbers["classifications"];
    if (const CUresult result = describe(attributes[i], data[i], address); result != CUDA_SUCCESS)
      return result;
  }
  return CUDA_SUCCESS;
}

CUresult cuPointerSetAttribute(const void* value, CUpointer_attribute attribute, CUdeviceptr address) {
  ENTER_IN_CONTEXT(CUDA_ERROR_UNKNOWN);
  Range* range = find_in(board().ranges, address);
  if (range == nullptr || attribute != CU_POINTER_ATTRIBUTE_SYNC_MEMOPS) return CUDA_ERROR_INVALID_VALUE;
  if (range->use == Use::virtual_memory) return CUDA_ERROR_NOT_SUPPORTED;
  range->synchronous = *static_cast<const unsigned*>(value) != 0;
  return CUDA_SUCCESS;
}

CUresult cuMemGetAddressRange(CUdeviceptr* base, size_t* size, CUdeviceptr address) {
  ENTER_IN_CONTEXT(CUDA_ERROR_UNKNOWN);
  const Range* range = find_in(board().ranges, address);
  if (range == nullptr) return CUDA_ERROR_NOT_FOUND;
  *base = range->base;
  *size = range->size;
  return CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr* address, size_t size) {
  ENTER_IN_CONTEXT(CUDA_ERROR_OUT_OF_MEMORY);
  return allocate(address, size, Use::plain);
}

CUresult cuMemAllocManaged(CUdeviceptr* address, size_t size, unsigned /*flags*/) {
  ENTER_IN_CONTEXT(CUDA_ERROR_OUT_OF_MEMORY);
  return allocate(address, size, Use::managed);
}

CUresult cuMemAllocAsync(CUdeviceptr* address, size_t size, CUstream /*stream*/) {
  ENTER_IN_CONTEXT(CUDA_ERROR_OUT_OF_MEMORY);
  return allocate(address, size, Use::pool);
}

CUresult cuMemFree(CUdeviceptr address) {
  ENTER_IN_CONTEXT(CUDA_ERROR_UNKNOWN);
  Range* range = find_in(board().ranges, address);
  if (range == nullptr || range->base != address || range->use > Use::pool) return CUDA_ERROR_INVALID_VALUE;
  board().remove(*range);
  return CUDA_SUCCESS;
}

CUresult cuMemHostRegister(void* memory, size_t size, unsigned flags) {
  ENTER_IN_CONTEXT(CUDA_ERROR_OUT_OF_MEMORY);
  if ((flags & CU_MEMHOSTREGISTER_PORTABLE) == 0) broken_rule("memory was pinned for only one context");
  const auto base = reinterpret_cast<Address>(memory);
  if (find_in(board().pinned, base) != nullptr || find_in(board().pinned, base + size - 1) != nullptr) {
    return CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED;
  }
  board().pinned[base] = {base, size, static_cast<std::byte*>(memory)};
  board().numbers["pinned_bytes"] += static_cast<long>(size);
  return CUDA_SUCCESS;
}

CUresult cuMemHostUnregister(void* memory) {
  ENTER_IN_CONTEXT(CUDA_ERROR_UNKNOWN);
  const auto found = board().pinned.find(reinterpret_cast<Address>(memory));
  if (found == board().pinned.end()) return CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED;
  board().unpin(found->second);
  return CUDA_SUCCESS;
}

CUresult cuStreamCreate(CUstream* stream, unsigned flags) {
  ENTER_IN_CONTEXT(CUDA_ERROR_OUT_OF_MEMORY);
  if (flags != CU_STREAM_NON_BLOCKING) broken_rule("a blocking stream can wait behind a kernel");
  *stream = new CUstream_st{current(), {}};
  current()->streams.insert(*stream);
  return CUDA_SUCCESS;
}

CUresult cuStreamDestroy(CUstream stream) {
  ENTER_IN_CONTEXT(CUDA_ERROR_UNKNOWN);
  if (!stream->copies.empty()) broken_rule("a stream was destroyed with copies that nobody waited for");
  stream->context->streams.erase(stream);
  delete stream;
  return CUDA_SUCCESS;
}

CUresult cuStreamGetCtx(CUstream stream, CUcontext* context) {
  ENTER(CUDA_ERROR_UNKNOWN);
  *context = is_default(stream) ? current() : stream->context;
  return *context != nullptr ? CUDA_SUCCESS : CUDA_ERROR_INVALID_CONTEXT;
}

// A default stream is that of the current context, and does not wait for the non-blocking ones.
CUresult cuStreamSynchronize(CUstream stream) {
  ENTER(CUDA_ERROR_UNKNOWN);
  if (!is_default(stream)) return run(stream, nullptr);
  return current() != nullptr ? CUDA_SUCCESS : CUDA_ERROR_INVALID_CONTEXT;
}

CUresult cuEventCreate(CUevent* event, unsigned /*flags*/) {
  ENTER_IN_CONTEXT(CUDA_ERROR_OUT_OF_MEMORY);
  *event = new CUevent_st{current(), nullptr, nullptr};
  return CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent event) {
  ENTER_IN_CONTEXT(CUDA_ERROR_UNKNOWN);
  delete event;
  return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
  ENTER_IN_CONTEXT(CUDA_ERROR_UNKNOWN);
  if (event->context != stream->context) return CUDA_ERROR_INVALID_HANDLE;
  event->stream = stream;
  event->copy = stream->copies.empty() ? nullptr : stream->copies.back();
  return CUDA_SUCCESS;
}

CUresult cuEventQuery(CUevent event) {
  const std::lock_guard lock(board().mutex);
  if (event->copy == nullptr) return CUDA_SUCCESS;
  if (!event->copy->landed && --event->copy->polls > 0) return CUDA_ERROR_NOT_READY;
  return run(event->stream, event->copy.get());
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
  ENTER_IN_CONTEXT(CUDA_ERROR_ILLEGAL_ADDRESS);
  for (const CUdeviceptr address : {to, from}) {
    if (!board().reaches(current()->device, address, size)) return CUDA_ERROR_INVALID_VALUE;
  }
  return enqueue(to, from, size, stream);
}

CUresult cuMemcpyPeerAsync(CUdeviceptr to, CUcontext to_context, CUdeviceptr from, CUcontext from_context,
                           size_t size, CUstream stream) {
  ENTER_IN_CONTEXT(CUDA_ERROR_ILLEGAL_ADDRESS);
  if (!board().reaches(to_context->device, to, size) || !board().reaches(from_context->device, from, size)) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  if (to_context != from_context && !current()->peers.contains(from_context)) {
    broken_rule("without peer access the real driver would stage this copy, and nobody would be told");
  }
  return enqueue(to, from, size, stream);
}

CUresult cuMemcpy(CUdeviceptr to, CUdeviceptr from, size_t size) {
  ENTER_IN_CONTEXT(CUDA_ERROR_ILLEGAL_ADDRESS);
  board().move(to, from, size);
  return CUDA_SUCCESS;
}

CUresult cuIpcGetMemHandle(CUipcMemHandle* handle, CUdeviceptr address) {
  ENTER_IN_CONTEXT(CUDA_ERROR_OUT_OF_MEMORY);
  const Range* range = find_in(board().ranges, address);
  if (range == nullptr || range->use != Use::plain) return CUDA_ERROR_INVALID_VALUE;
  if (range->context != current()) return CUDA_ERROR_INVALID_CONTEXT;
  *handle = {};
  put(handle->reserved, range->physical->name());
  put(handle->reserved + sizeof(Name), range->base);
  return CUDA_SUCCESS;
}

CUresult cuIpcOpenMemHandle(CUdeviceptr* address, CUipcMemHandle handle, unsigned flags) {
  ENTER_IN_CONTEXT(CUDA_ERROR_OUT_OF_MEMORY);
  struct {
    Name name;
    Address base;
  } theirs{};
  std::memcpy(&theirs, handle.reserved, sizeof theirs);
  if (flags != CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS) return CUDA_ERROR_INVALID_VALUE;
  if (theirs.name.process == getpid()) return CUDA_ERROR_INVALID_CONTEXT;
  static auto& opened = *new std::map<std::tuple<int, Address, CUcontext>, std::pair<Address, std::uint64_t>>;
  auto& [base, id] = opened[{theirs.name.process, theirs.base, current()}];
  Range* range = find_in(board().ranges, base);
  if (range != nullptr && range->id == id) {
    if (range->physical->inode != theirs.name.inode) return CUDA_ERROR_ALREADY_MAPPED;
    ++range->opens;
  } else {
    const std::shared_ptr<Physical> physical = Physical::from_name(theirs.name);
    if (!physical) return CUDA_ERROR_INVALID_HANDLE;
    if (!board().peers(current()->device, physical->device)) return CUDA_ERROR_PEER_ACCESS_UNSUPPORTED;
    base = board().reserve(physical->size);
    id = board().add({base, physical->size, physical, Use::imported, current(), {current()->device}}).id;
  }
  *address = base;
  return CUDA_SUCCESS;
}

CUresult cuIpcCloseMemHandle(CUdeviceptr address) {
  ENTER_IN_CONTEXT(CUDA_ERROR_UNKNOWN);
  Range* range = find_in(board().ranges, address);
  if (range == nullptr || range->base != address || range->use != Use::imported)
    return CUDA_ERROR_INVALID_VALUE;
  if (range->context != current()) return CUDA_ERROR_INVALID_CONTEXT;
  if (--range->opens == 0) board().remove(*range);
  return CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t size, const CUmemAllocationProp* properties,
                     unsigned long long /*flags*/) {
  ENTER(CUDA_ERROR_OUT_OF_MEMORY);
  if (size == 0 || size % granularity != 0 || !valid(properties->location.id))
    return CUDA_ERROR_INVALID_VALUE;
  const std::shared_ptr<Physical> physical = Physical::create(properties->location.id, size);
  if (!physical) return CUDA_ERROR_OUT_OF_MEMORY;
  physical->shareable = properties->requestedHandleTypes == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
  *handle = retain(physical);
  return CUDA_SUCCESS;
}

CUresult cuMemRetainAllocationHandle(CUmemGenericAllocationHandle* handle, void* address) {
  ENTER(CUDA_ERROR_UNKNOWN);
  const Range* range = find_in(board().ranges, reinterpret_cast<Address>(address));
  if (range == nullptr || range->use != Use::virtual_memory) return CUDA_ERROR_INVALID_VALUE;
  *handle = retain(range->physical);
  return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  ENTER(CUDA_ERROR_UNKNOWN);
  const auto found = state().handles.find(handle);
  if (found == state().handles.end()) broken_rule("a handle was released too often");
  state().handles.erase(found);
  return CUDA_SUCCESS;
}

CUresult cuMemExportToShareableHandle(void* shared, CUmemGenericAllocationHandle handle,
                                      CUmemAllocationHandleType type, unsigned long long flags) {
  ENTER(CUDA_ERROR_OUT_OF_MEMORY);
  const auto found = state().handles.find(handle);
  if (found == state().handles.end() || !found->second->shareable || flags != 0 ||
      type != CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  put(shared, found->second->duplicate());
  return CUDA_SUCCESS;
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle* handle, void* shared,
                                        CUmemAllocationHandleType type) {
  ENTER(CUDA_ERROR_OUT_OF_MEMORY);
  const auto physical = Physical::from_descriptor(static_cast<int>(reinterpret_cast<Address>(shared)));
  if (!physical || type != CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR) return CUDA_ERROR_INVALID_VALUE;
  *handle = retain(physical);
  return CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(CUdeviceptr* address, size_t size, size_t /*alignment*/, CUdeviceptr /*hint*/,
                             unsigned long long flags) {
  ENTER(CUDA_ERROR_OUT_OF_MEMORY);
  if (size == 0 || size % granularity != 0 || flags != 0) return CUDA_ERROR_INVALID_VALUE;
  *address = board().reserve(size, granularity);
  state().reservations[*address] = {*address, size};
  return CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr address, size_t size) {
  ENTER(CUDA_ERROR_UNKNOWN);
  const auto found = state().reservations.find(address);
  if (found == state().reservations.end() || found->second.size != size || board().ranges.contains(address)) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  state().reservations.erase(found);
  board().unreserve(address, size);
  return CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr address, size_t size, size_t offset, CUmemGenericAllocationHandle handle,
                  unsigned long long flags) {
  ENTER(CUDA_ERROR_OUT_OF_MEMORY);
  const auto found = state().handles.find(handle);
  if (found == state().handles.end() || found->second->size != size || offset != 0 || flags != 0 ||
      find_in(state().reservations, address, size) == nullptr ||
      find_in(board().ranges, address) != nullptr) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  board().add({address, size, found->second, Use::virtual_memory, nullptr, {}});
  return CUDA_SUCCESS;
}

CUresult cuMemUnmap(CUdeviceptr address, size_t size) {
  ENTER(CUDA_ERROR_UNKNOWN);
  Range* range = find_in(board().ranges, address, size);
  if (range == nullptr || range->size != size || range->use != Use::virtual_memory)
    return CUDA_ERROR_INVALID_VALUE;
  board().remove(*range);
  return CUDA_SUCCESS;
}

CUresult cuMemSetAccess(CUdeviceptr address, size_t size, const CUmemAccessDesc* access, size_t count) {
  ENTER(CUDA_ERROR_OUT_OF_MEMORY);
  Range* range = find_in(board().ranges, address, size);
  if (range == nullptr || range->size != size || count != 1) return CUDA_ERROR_INVALID_VALUE;
  if (!board().peers(access->location.id, range->physical->device)) return CUDA_ERROR_INVALID_DEVICE;
  range->readers.insert(access->location.id);
  return CUDA_SUCCESS;
}

CUresult cuMemGetHandleForAddressRange(void* handle, CUdeviceptr address, size_t size,
                                       CUmemRangeHandleType type, unsigned long long flags) {
  ENTER_IN_CONTEXT(CUDA_ERROR_OUT_OF_MEMORY);
  if (board().numbers["dmabuf"] == 0) return CUDA_ERROR_NOT_SUPPORTED;
  const Range* range = find_in(board().ranges, address);
  if (range == nullptr || (range->use != Use::plain && range->use != Use::virtual_memory) || flags != 0 ||
      type != CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD || address % page != 0 || size % page != 0 ||
      !board().reaches(-1, address, size - page + 1)) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  if (range->context != nullptr && range->context != current()) return CUDA_ERROR_INVALID_CONTEXT;
  put(handle, range->physical->duplicate());
  return CUDA_SUCCESS;
}

CUresult cuFlushGPUDirectRDMAWrites(CUflushGPUDirectRDMAWritesTarget /*target*/,
                                    CUflushGPUDirectRDMAWritesScope /*scope*/) {
  ENTER_IN_CONTEXT(CUDA_ERROR_UNKNOWN);
  return CUDA_SUCCESS;
}

// NOLINTEND(readability-inconsistent-declaration-parameter-name)
