// The CUDA driver's functions, found at run time.
#pragma once

#include <cuda.h>

#include <bit>
#include <exception>
#include <string_view>

#include "memory/gpu/driver.hpp"
#include "memory/gpu/library.hpp"

namespace sennit::memory::cuda {

inline CUdeviceptr number(const void* address) { return reinterpret_cast<CUdeviceptr>(address); }
inline std::byte* pointer(CUdeviceptr address) { return std::bit_cast<std::byte*>(address); }

// These are newer than the oldest cuda.h that builds Sennit.

/// CU_MEM_HANDLE_TYPE_FABRIC. Such a handle has the size of an IpcHandle.
constexpr unsigned fabric_handle = 8;

/// CUmemcpyAttributes, asking for CU_MEMCPY_SRC_ACCESS_ORDER_STREAM.
struct BatchAttributes {
  unsigned source_order = 1;
  CUmemLocation source_hint{};
  CUmemLocation destination_hint{};
  unsigned flags = 0;
};
/// cuMemcpyBatchAsync of CUDA 12.8 also takes a place for the index that failed. CUDA 13 calls its own "_v2".
template <typename... Last>
using CopyBatch = CUresult (*)(CUdeviceptr* to, CUdeviceptr* from, std::size_t* sizes, std::size_t count,
                               BatchAttributes* attributes, std::size_t* firsts, std::size_t attribute_count,
                               Last...);

struct Api {
  Library library{cuda_library};

  SENNIT_REQUIRED(cuInit);
  SENNIT_REQUIRED(cuGetErrorName);
  SENNIT_REQUIRED(cuDeviceGetCount);
  SENNIT_REQUIRED(cuDeviceGetAttribute);
  SENNIT_REQUIRED(cuDeviceCanAccessPeer);
  SENNIT_REQUIRED(cuDevicePrimaryCtxRetain);
  SENNIT_REQUIRED(cuCtxPushCurrent);
  SENNIT_REQUIRED(cuCtxPopCurrent);
  SENNIT_REQUIRED(cuCtxSynchronize);
  SENNIT_REQUIRED(cuCtxGetFlags);
  SENNIT_OPTIONAL(cuCtxSetFlags);
  SENNIT_REQUIRED(cuCtxEnablePeerAccess);
  SENNIT_REQUIRED(cuThreadExchangeStreamCaptureMode);

  SENNIT_REQUIRED(cuPointerGetAttribute);
  SENNIT_REQUIRED(cuPointerGetAttributes);
  SENNIT_REQUIRED(cuPointerSetAttribute);
  SENNIT_REQUIRED(cuMemGetAddressRange);
  SENNIT_REQUIRED(cuMemAlloc);
  SENNIT_REQUIRED(cuMemFree);
  SENNIT_REQUIRED(cuMemHostRegister);
  SENNIT_REQUIRED(cuMemHostUnregister);
  SENNIT_REQUIRED(cuMemHostAlloc);
  SENNIT_REQUIRED(cuMemFreeHost);

  SENNIT_REQUIRED(cuStreamCreate);
  SENNIT_REQUIRED(cuStreamDestroy);
  SENNIT_REQUIRED(cuStreamGetCtx);
  SENNIT_REQUIRED(cuStreamIsCapturing);
  SENNIT_REQUIRED(cuStreamQuery);
  SENNIT_REQUIRED(cuStreamSynchronize);
  SENNIT_REQUIRED(cuEventCreate);
  SENNIT_REQUIRED(cuEventDestroy);
  SENNIT_REQUIRED(cuEventRecord);
  SENNIT_REQUIRED(cuEventQuery);
  SENNIT_REQUIRED(cuMemcpyAsync);
  SENNIT_REQUIRED(cuMemcpyPeerAsync);
  CopyBatch<CUstream> copy_batch =
      reinterpret_cast<CopyBatch<CUstream>>(library.find("cuMemcpyBatchAsync_v2"));
  CopyBatch<std::size_t*, CUstream> first_copy_batch =
      reinterpret_cast<CopyBatch<std::size_t*, CUstream>>(library.find("cuMemcpyBatchAsync"));
  SENNIT_REQUIRED(cuCtxGetDevice);
  SENNIT_REQUIRED(cuModuleLoadData);
  SENNIT_REQUIRED(cuModuleUnload);
  SENNIT_REQUIRED(cuModuleGetFunction);
  SENNIT_REQUIRED(cuLaunchKernel);

  SENNIT_REQUIRED(cuIpcGetMemHandle);
  SENNIT_REQUIRED(cuIpcOpenMemHandle);
  SENNIT_REQUIRED(cuIpcCloseMemHandle);
  SENNIT_REQUIRED(cuMemRetainAllocationHandle);
  SENNIT_REQUIRED(cuMemRelease);
  SENNIT_REQUIRED(cuMemExportToShareableHandle);
  SENNIT_REQUIRED(cuMemImportFromShareableHandle);
  SENNIT_REQUIRED(cuMemAddressReserve);
  SENNIT_REQUIRED(cuMemAddressFree);
  SENNIT_REQUIRED(cuMemMap);
  SENNIT_REQUIRED(cuMemUnmap);
  SENNIT_REQUIRED(cuMemSetAccess);

  SENNIT_OPTIONAL(cuMemGetHandleForAddressRange);
  SENNIT_OPTIONAL(cuFlushGPUDirectRDMAWrites);

  /// Throws "cannot ACTION: CUDA_ERROR_...", with advice, unless the call succeeded.
  void check(CUresult result, std::string_view action) const {
    if (result != CUDA_SUCCESS) raise(result, action);
  }
  [[noreturn]] void raise(CUresult result, std::string_view action) const;
};

/// Makes a context current on this thread, and puts back whatever was. Meanwhile our calls cannot spoil a
/// graph capture that another stream of the program is in.
class InContext {
 public:
  InContext(const Api& api, void* context);
  InContext(const InContext&) = delete;
  InContext& operator=(const InContext&) = delete;
  ~InContext();

 private:
  const Api& api_;
  CUstreamCaptureMode capture_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

/// Whether the work before an event has ended. Throws "cannot ACTION" if that failed.
bool has_passed(const Api& api, void* context, CUevent event, std::string_view action);

std::unique_ptr<CopyQueue> open_stream(const Api& api, const Route& route);
std::unique_ptr<Mapping> open_mapping(const Api& api, const Placement& reader, std::size_t size, bool plain);

/// Lets a device read and write a range of virtual memory. What other devices may do stays as it was.
void allow_access(const Api& api, int device, CUdeviceptr address, std::size_t size);

/// For releasing things. If the context or the driver has shut down, they went with it.
template <typename Action>
void clean_up(const Api& api, void* context, Action&& action) noexcept try {
  const InContext scope(api, context);
  action();
} catch (const std::exception&) {
}

}  // namespace sennit::memory::cuda
