// The double of libcuda.so.1: virtual memory.
#include "cuda.hpp"

using namespace gpu_double;

namespace {

constexpr std::size_t granularity = std::size_t{2} << 20;

CUmemGenericAllocationHandle retain(const std::shared_ptr<Physical>& physical) {
  return state().handles.emplace(reinterpret_cast<Address>(physical.get()), physical)->first;
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)

CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t size, const CUmemAllocationProp* properties,
                     unsigned long long /*flags*/) {
  ENTER(CUDA_ERROR_OUT_OF_MEMORY);
  if (size == 0 || size % granularity != 0 || !valid(properties->location.id))
    return CUDA_ERROR_INVALID_VALUE;
  const std::shared_ptr<Physical> physical = Physical::create(properties->location.id, size);
  if (!physical) return CUDA_ERROR_OUT_OF_MEMORY;
  physical->handle_types = properties->requestedHandleTypes;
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
  if (found == state().handles.end() || (found->second->handle_types & type) == 0 || flags != 0)
    return CUDA_ERROR_INVALID_VALUE;
  if (type == fabric_handle) {
    std::memset(shared, 0, CU_IPC_HANDLE_SIZE);
    put(shared, found->second->name());
  } else {
    put(shared, found->second->duplicate());
  }
  return CUDA_SUCCESS;
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle* handle, void* shared,
                                        CUmemAllocationHandleType type) {
  ENTER(CUDA_ERROR_OUT_OF_MEMORY);
  std::shared_ptr<Physical> physical;
  if (type == fabric_handle) {
    if (board().numbers["imex"] == 0) return CUDA_ERROR_NOT_PERMITTED;
    Name name{};
    std::memcpy(&name, shared, sizeof name);
    physical = Physical::from_name(name);
  } else if (type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR) {
    physical = Physical::from_descriptor(static_cast<int>(reinterpret_cast<Address>(shared)));
  }
  if (!physical) return CUDA_ERROR_INVALID_VALUE;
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
  if (found == state().reservations.end() || found->second.size != size) return CUDA_ERROR_INVALID_VALUE;
  if (board().ranges.lower_bound(address) != board().ranges.lower_bound(address + size))
    broken_rule("addresses were freed with memory still mapped there");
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
  // The range is fully mapped, and takes in whole handles.
  for (const Address end = address + size; address < end;) {
    Range* range = find_in(board().ranges, address);
    if (range == nullptr || range->use != Use::virtual_memory || range->base != address ||
        range->size > end - address || count != 1) {
      return CUDA_ERROR_INVALID_VALUE;
    }
    if (!board().peers(access->location.id, range->physical->device)) return CUDA_ERROR_INVALID_DEVICE;
    range->readers.insert(access->location.id);
    address += range->size;
  }
  return CUDA_SUCCESS;
}

// NOLINTEND(readability-inconsistent-declaration-parameter-name)
