#include "memory/gpu/cuda/api.hpp"

#include "base/error.hpp"

namespace sennit::memory::cuda {
namespace {

const char* advice(CUresult result) {
  switch (result) {
    case CUDA_ERROR_OUT_OF_MEMORY:
      return "Free some GPU memory, or lower FI_SENNIT_STAGING_SIZE.";
    case CUDA_ERROR_NOT_PERMITTED:
      return "Memory with a fabric handle needs both processes to have the same IMEX channel.";
    case CUDA_ERROR_NO_DEVICE:
    case CUDA_ERROR_INVALID_DEVICE:
      return "Check CUDA_VISIBLE_DEVICES, and that the container is given the GPUs.";
    case CUDA_ERROR_PEER_ACCESS_UNSUPPORTED:
      return "`nvidia-smi topo -p2p r` shows which GPUs reach each other.";
    case CUDA_ERROR_INVALID_VALUE:
      return "Check that the buffer is still allocated.";
    case CUDA_ERROR_INVALID_CONTEXT:
    case CUDA_ERROR_CONTEXT_IS_DESTROYED:
    case CUDA_ERROR_DEINITIALIZED:
      return "Close Sennit's endpoints before destroying or resetting a context that they used.";
    default:
      return "An earlier kernel may have failed; `dmesg` shows the driver's Xid reports.";
  }
}

}  // namespace

void Api::raise(CUresult result, std::string_view action) const {
  const char* text = nullptr;
  if (cuGetErrorName(result, &text) != CUDA_SUCCESS) text = "an unknown CUDA error";
  fail(result == CUDA_ERROR_OUT_OF_MEMORY ? Errc::exhausted : Errc::device, "cannot {}: {} ({}). {}", action,
       text, static_cast<int>(result), advice(result));
}

InContext::InContext(const Api& api, void* context) : api_(api) {
  api.check(api.cuCtxPushCurrent(static_cast<CUcontext>(context)), "enter the buffer's CUDA context");
  api.cuThreadExchangeStreamCaptureMode(&capture_);
}

InContext::~InContext() {
  api_.cuThreadExchangeStreamCaptureMode(&capture_);
  CUcontext ours = nullptr;
  api_.cuCtxPopCurrent(&ours);
}

// It is called at every poll, so it enters the context only if the driver insists.
bool has_passed(const Api& api, void* context, CUevent event, std::string_view action) {
  CUstreamCaptureMode capture = CU_STREAM_CAPTURE_MODE_RELAXED;
  api.cuThreadExchangeStreamCaptureMode(&capture);
  CUresult result = api.cuEventQuery(event);
  api.cuThreadExchangeStreamCaptureMode(&capture);
  if (result == CUDA_ERROR_INVALID_CONTEXT) {
    const InContext scope(api, context);
    result = api.cuEventQuery(event);
  }
  if (result == CUDA_ERROR_NOT_READY) return false;
  api.check(result, action);
  return true;
}

void allow_access(const Api& api, int device, CUdeviceptr address, std::size_t size) {
  CUmemAccessDesc access{};
  access.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  access.location.id = device;
  access.flags = CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
  api.check(api.cuMemSetAccess(address, size, &access, 1), "give a GPU access to virtual CUDA memory");
}

}  // namespace sennit::memory::cuda
