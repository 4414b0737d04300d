// The CUDA driver's functions, found at run time.
#pragma once

#include <cuda.h>

#include <exception>
#include <string_view>

#include "memory/gpu/driver.hpp"
#include "memory/gpu/library.hpp"

namespace sennit::memory::cuda {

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

  SENNIT_REQUIRED(cuStreamCreate);
  SENNIT_REQUIRED(cuStreamDestroy);
  SENNIT_REQUIRED(cuStreamGetCtx);
  SENNIT_REQUIRED(cuStreamSynchronize);
  SENNIT_REQUIRED(cuEventCreate);
  SENNIT_REQUIRED(cuEventDestroy);
  SENNIT_REQUIRED(cuEventRecord);
  SENNIT_REQUIRED(cuEventQuery);
  SENNIT_REQUIRED(cuMemcpyAsync);
  SENNIT_REQUIRED(cuMemcpyPeerAsync);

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

/// For releasing things. If the context or the driver has shut down, they went with it.
template <typename Action>
void clean_up(const Api& api, void* context, Action&& action) noexcept try {
  const InContext scope(api, context);
  action();
} catch (const std::exception&) {
}

}  // namespace sennit::memory::cuda
