// The double of libcuda.so.1: devices, contexts and memory.
#include "cuda.hpp"

#include <unistd.h>

#include <cstdlib>

using namespace gpu_double;

namespace {

constexpr Address some_pool = 0x9001;

CUresult allocate(CUdeviceptr* address, std::size_t size, Use use) {
  if (size == 0) return CUDA_ERROR_INVALID_VALUE;
  const Range* range = board().allocate(current()->device, size, use, use == Use::pool ? nullptr : current());
  if (range == nullptr) return CUDA_ERROR_OUT_OF_MEMORY;
  *address = range->base;
  return CUDA_SUCCESS;
}

CUresult describe(CUpointer_attribute attribute, void* data, Address address) {
  static const Range nothing;
  const Range* found = find_in(board().ranges, address);
  const Range& range = found != nullptr ? *found : nothing;
  const Reservation* reservation = find_in(state().reservations, address);
  const Pinned* pinned = find_in(board().pinned, address);
  const bool host = pinned != nullptr;
  switch (attribute) {
    case CU_POINTER_ATTRIBUTE_CONTEXT:
      put(data, host ? pinned->context : range.context);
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
      put<int>(data, found != nullptr ? range.physical->device
                     : host           ? static_cast<CUcontext>(pinned->context)->device
                                      : CU_DEVICE_INVALID);
      break;
    case CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE:
      put(data, false);  // As some drivers answer for cudaMalloc too.
      break;
    case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR:
      put(data, reservation != nullptr ? reservation->base : host ? pinned->base : range.base);
      break;
    case CU_POINTER_ATTRIBUTE_RANGE_SIZE:
      put(data, reservation != nullptr ? reservation->size : host ? pinned->size : range.size);
      break;
    case CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES:
      put<unsigned>(data, found != nullptr ? range.physical->handle_types : 0);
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
  static const std::map<CUresult, const char*> names{
      NAMED(CUDA_ERROR_INVALID_VALUE),   NAMED(CUDA_ERROR_OUT_OF_MEMORY),
      NAMED(CUDA_ERROR_NOT_INITIALIZED), NAMED(CUDA_ERROR_INVALID_DEVICE),
      NAMED(CUDA_ERROR_INVALID_CONTEXT), NAMED(CUDA_ERROR_INVALID_HANDLE),
      NAMED(CUDA_ERROR_ILLEGAL_ADDRESS), NAMED(CUDA_ERROR_NOT_SUPPORTED),
      NAMED(CUDA_ERROR_UNKNOWN),         NAMED(CUDA_ERROR_NOT_PERMITTED),
      NAMED(CUDA_ERROR_ALREADY_MAPPED),  NAMED(CUDA_ERROR_PEER_ACCESS_UNSUPPORTED)};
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
  if (attribute == CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM) *value = 1;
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

CUresult cuCtxGetDevice(CUdevice* device) {
  ENTER_IN_CONTEXT(CUDA_ERROR_UNKNOWN);
  *device = current()->device;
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

CUresult cuCtxEnablePeerAccess(CUcontext peer, unsigned flags) {
  ENTER_IN_CONTEXT(CUDA_ERROR_UNKNOWN);
  if (flags != 0 || peer == current()) return CUDA_ERROR_INVALID_VALUE;
  if (!board().peers(current()->device, peer->device)) return CUDA_ERROR_PEER_ACCESS_UNSUPPORTED;
  return current()->peers.insert(peer).second ? CUDA_SUCCESS : CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  const std::lock_guard lock(board().mutex);
  board().fails(__func__);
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
    // cuda.h lists the attributes that this call takes.
    if (attributes[i] == CU_POINTER_ATTRIBUTE_MEMORY_BLOCK_ID) return CUDA_ERROR_INVALID_VALUE;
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
  board().pinned[base] = {base, size, static_cast<std::byte*>(memory), current(),
                          (flags & CU_MEMHOSTREGISTER_DEVICEMAP) != 0};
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

CUresult cuMemHostAlloc(void** memory, size_t size, unsigned flags) {
  ENTER_IN_CONTEXT(CUDA_ERROR_OUT_OF_MEMORY);
  require_relaxed();
  *memory = std::malloc(size);
  const auto base = reinterpret_cast<Address>(*memory);
  board().pinned[base] = {base, size, static_cast<std::byte*>(*memory), current(),
                          (flags & CU_MEMHOSTALLOC_DEVICEMAP) != 0};
  board().numbers["pinned_bytes"] += static_cast<long>(size);
  return CUDA_SUCCESS;
}

CUresult cuMemFreeHost(void* memory) {
  const CUresult result = cuMemHostUnregister(memory);
  if (result == CUDA_SUCCESS) std::free(memory);
  return result;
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
