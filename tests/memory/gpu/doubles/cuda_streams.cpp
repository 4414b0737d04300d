// The double of libcuda.so.1: streams, events, copies and Sennit's one kernel.
#include <algorithm>
#include <atomic>

#include "cuda.hpp"
#include "ptx.hpp"

using namespace gpu_double;

struct CUstream_st {
  CUcontext context = nullptr;
  std::deque<std::shared_ptr<Copy>> copies;
};

struct CUevent_st {
  CUcontext context = nullptr;
  CUstream stream = nullptr;
  std::shared_ptr<Copy> copy;
};

struct CUfunc_st {
  CUcontext context;
  Ptx code;
};

struct CUmod_st {
  CUfunc_st function;
};

namespace {

/// The default streams never have work here.
bool is_default(CUstream stream) { return reinterpret_cast<Address>(stream) <= 2; }

bool blocked(CUstream stream, const Copy* last) {
  for (const auto& copy : stream->copies) {
    if (copy->blocked && copy->blocked()) return true;
    if (copy.get() == last) break;
  }
  return false;
}

/// Lands the stream's copies in order, up to and including `last`.
CUresult run(CUstream stream, const Copy* last) {
  if ((last == nullptr || !last->landed) && blocked(stream, last))
    broken_rule("the host waits for a stream that waits for the host");
  while (!stream->copies.empty() && (last == nullptr || !last->landed)) {
    board().land(*stream->copies.front());
    stream->copies.pop_front();
  }
  return last != nullptr && last->fails ? CUDA_ERROR_ILLEGAL_ADDRESS : CUDA_SUCCESS;
}

CUresult enqueue(std::vector<Piece> pieces, CUstream stream) {
  if (is_default(stream)) broken_rule("a copy on a default stream can wait behind a kernel");
  if (stream->context != current()) return CUDA_ERROR_INVALID_HANDLE;
  for (const auto& [to, from, size] : pieces) {
    // Freed, or pageable, with which the real call would block.
    if (!board().reaches(-1, to, size) || !board().reaches(-1, from, size)) return CUDA_ERROR_INVALID_VALUE;
  }
  stream->copies.push_back(board().start(std::move(pieces)));
  return CUDA_SUCCESS;
}

/// A copy from another GPU passes through the host unless the reader has access, and nobody would be told.
void require_access(Address from, std::size_t size) {
  const Range* range = find_in(board().ranges, from);
  if (range == nullptr || board().reaches(current()->device, from, size)) return;
  if (range->use == Use::virtual_memory ||
      !current()->peers.contains(&state().primary[range->physical->device]))
    broken_rule("without peer access the real driver would stage this copy");
}

bool kernel_reaches(Address address, std::size_t size) {
  const Pinned* host = find_in(board().pinned, address, size);
  return host != nullptr ? host->mapped : board().reaches(current()->device, address, size);
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)

CUresult cuCtxSynchronize() {
  ENTER_IN_CONTEXT(CUDA_ERROR_UNKNOWN);
  for (CUstream stream : current()->streams) run(stream, nullptr);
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

CUresult cuStreamIsCapturing(CUstream /*stream*/, CUstreamCaptureStatus* status) {
  ENTER_IN_CONTEXT(CUDA_ERROR_UNKNOWN);
  *status =
      board().numbers["capturing"] != 0 ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
  return CUDA_SUCCESS;
}

CUresult cuStreamQuery(CUstream stream) {
  ENTER_IN_CONTEXT(CUDA_ERROR_UNKNOWN);
  require_relaxed();
  if (board().numbers["capturing"] != 0) broken_rule("a stream was asked about during its capture");
  return is_default(stream) || stream->copies.empty() ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

// A default stream is that of the current context, and does not wait for the non-blocking ones.
CUresult cuStreamSynchronize(CUstream stream) {
  ENTER(CUDA_ERROR_UNKNOWN);
  if (!is_default(stream)) return run(stream, nullptr);
  return current() != nullptr ? CUDA_SUCCESS : CUDA_ERROR_INVALID_CONTEXT;
}

CUresult cuStreamWaitValue32(CUstream stream, CUdeviceptr address, cuuint32_t value, unsigned flags) {
  ENTER_IN_CONTEXT(CUDA_ERROR_UNKNOWN);
  if (flags != CU_STREAM_WAIT_VALUE_GEQ || find_in(board().pinned, address) == nullptr)
    return CUDA_ERROR_INVALID_VALUE;
  const CUresult result = enqueue({}, stream);
  if (result != CUDA_SUCCESS) return result;
  stream->copies.back()->blocked = [=] {
    return *reinterpret_cast<std::atomic<cuuint32_t>*>(address) < value;
  };
  return CUDA_SUCCESS;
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
  if (event->context != (is_default(stream) ? current() : stream->context)) return CUDA_ERROR_INVALID_HANDLE;
  event->stream = stream;
  event->copy = is_default(stream) || stream->copies.empty() ? nullptr : stream->copies.back();
  return CUDA_SUCCESS;
}

CUresult cuEventQuery(CUevent event) {
  const std::lock_guard lock(board().mutex);
  board().fails(__func__);
  require_relaxed();
  Copy* copy = event->copy.get();
  if (copy == nullptr) return CUDA_SUCCESS;
  if (!copy->landed && (blocked(event->stream, copy) || --copy->polls > 0)) return CUDA_ERROR_NOT_READY;
  return run(event->stream, copy);
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
  ENTER_IN_CONTEXT(CUDA_ERROR_ILLEGAL_ADDRESS);
  for (const CUdeviceptr address : {to, from}) {
    if (!board().reaches(current()->device, address, size)) return CUDA_ERROR_INVALID_VALUE;
  }
  return enqueue({{to, from, size}}, stream);
}

CUresult cuMemcpyPeerAsync(CUdeviceptr to, CUcontext to_context, CUdeviceptr from, CUcontext from_context,
                           size_t size, CUstream stream) {
  ENTER_IN_CONTEXT(CUDA_ERROR_ILLEGAL_ADDRESS);
  if (!board().reaches(to_context->device, to, size) || !board().reaches(from_context->device, from, size)) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  require_access(from, size);
  return enqueue({{to, from, size}}, stream);
}

// The header gives the symbol and its signature, so a build against CUDA 12.8 or 12.9 tries the older form.
#if CUDA_VERSION >= 12080
CUresult cuMemcpyBatchAsync(CUdeviceptr* to, CUdeviceptr* from, size_t* sizes, size_t count,
                            CUmemcpyAttributes* attributes, size_t* firsts, size_t attribute_count,
#if CUDA_VERSION < 13000
                            size_t* /*failed*/,
#endif
                            CUstream stream) {
  ENTER_IN_CONTEXT(CUDA_ERROR_ILLEGAL_ADDRESS);
  if (board().numbers["batch"] == 0) return CUDA_ERROR_NOT_SUPPORTED;
  if (count == 0 || attribute_count != 1 || firsts[0] != 0 || attributes->flags != 0 ||
      attributes->srcAccessOrder != CU_MEMCPY_SRC_ACCESS_ORDER_STREAM) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  ++board().numbers["batches"];
  std::vector<Piece> pieces(count);
  for (std::size_t i = 0; i < count; ++i) {
    pieces[i] = {to[i], from[i], sizes[i]};
    require_access(from[i], sizes[i]);
  }
  return enqueue(std::move(pieces), stream);
}
#endif

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  ENTER_IN_CONTEXT(CUDA_ERROR_OUT_OF_MEMORY);
  if (board().numbers["jit"] == 0) return CUDA_ERROR_JIT_COMPILER_NOT_FOUND;
  ++board().numbers["modules_loaded"];
  *module = new CUmod_st{{current(), Ptx(static_cast<const char*>(image))}};
  return CUDA_SUCCESS;
}

CUresult cuModuleUnload(CUmodule module) {
  ENTER_IN_CONTEXT(CUDA_ERROR_UNKNOWN);
  delete module;
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  ENTER_IN_CONTEXT(CUDA_ERROR_UNKNOWN);
  if (module->function.code.name() != name) return CUDA_ERROR_NOT_FOUND;
  *function = &module->function;
  return CUDA_SUCCESS;
}

// The kernel's one parameter is a list with a Piece for each block. Interpreting it is slow, so it is a
// switch.
CUresult cuLaunchKernel(CUfunction function, unsigned blocks, unsigned rows, unsigned layers,
                        unsigned threads, unsigned height, unsigned depth, unsigned shared, CUstream stream,
                        void** parameters, void** extra) {
  ENTER_IN_CONTEXT(CUDA_ERROR_ILLEGAL_ADDRESS);
  if (function->context != current()) return CUDA_ERROR_INVALID_HANDLE;
  if (blocks == 0 || rows * layers * height * depth != 1 || threads != function->code.threads() ||
      shared != 0 || extra != nullptr) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  const Piece* list = *static_cast<Piece**>(parameters[0]);
  const auto address = reinterpret_cast<Address>(list);
  const auto reached = [](const Piece& piece) {
    return kernel_reaches(piece.to, piece.size) && kernel_reaches(piece.from, piece.size);
  };
  if (!kernel_reaches(address, blocks * sizeof(Piece)) || !std::all_of(list, list + blocks, reached))
    broken_rule("a kernel would fault, which ends its context");
  const CUresult result = enqueue({list, list + blocks}, stream);
  if (result != CUDA_SUCCESS) return result;
  Copy* copy = stream->copies.back().get();
  copy->kernel = [=] {
    if (find_in(board().pinned, address) == nullptr ||
        std::memcmp(list, copy->pieces.data(), blocks * sizeof(Piece)) != 0)
      broken_rule("a kernel's list changed before the kernel had ended");
    if (board().numbers["interpret"] == 0) return false;
    for (unsigned block = 0; block < blocks; ++block) function->code.run(block, address);
    return true;
  };
  return CUDA_SUCCESS;
}

// NOLINTEND(readability-inconsistent-declaration-parameter-name)
