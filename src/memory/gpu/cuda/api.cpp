#include "memory/gpu/cuda/api.hpp"

#include "base/error.hpp"

namespace sennit::memory::cuda {
namespace {

const char* advice(CUresult result) {
  switch (result) {
    case CUDA_ERROR_OUT_OF_MEMORY:
      return "Free some GPU memory, or lower FI_SENNIT_STAGING_SIZE or FI_SENNIT_IPC_MAPPINGS.";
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

}  // namespace sennit::memory::cuda
