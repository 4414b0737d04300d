#include "memory/gpu/driver.hpp"

#include <unistd.h>

#include <bit>
#include <map>
#include <mutex>
#include <optional>

#include "memory/gpu/cuda/api.hpp"

namespace sennit::memory {
namespace cuda {
namespace {

class Event final : public StreamMark {
 public:
  /// In the stream's context.
  Event(const Api& api, void* context) : api_(api), context_(context) {
    api_.check(api_.cuEventCreate(&event_, CU_EVENT_DISABLE_TIMING), "create a CUDA event");
  }
  ~Event() override {
    clean_up(api_, context_, [&] { api_.cuEventDestroy(event_); });
  }

  void record(CUstream stream) { api_.check(api_.cuEventRecord(event_, stream), waiting); }
  bool passed() override { return has_passed(api_, context_, event_, waiting); }

  static constexpr std::string_view waiting = "wait for the array's stream";

 private:
  const Api& api_;
  void* context_;
  CUevent event_ = nullptr;
};

class CudaDriver final : public Driver {
 public:
  // cuInit freezes CUDA_VISIBLE_DEVICES and rules out fork, so on a node with a GPU the program calls it.
  // Until then no pointer is device memory. Elsewhere it is called here, to fail if the driver has no GPU.
  CudaDriver() {
    if (!gpu_is_evident(Kind::cuda)) start();
  }

  bool locate(const void* address, Placement& placement) noexcept override {
    unsigned type = 0;
    unsigned managed = 0;
    const CUresult result =
        query(address, {CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_IS_MANAGED}, &type, &managed);
    if (result != CUDA_SUCCESS && result != CUDA_ERROR_NOT_INITIALIZED && result != CUDA_ERROR_NO_DEVICE)
      return place_unreadable(address, Kind::cuda, this, placement);
    if (type != CU_MEMORYTYPE_DEVICE && managed == 0) return false;
    placement = {.kind = Kind::cuda, .driver = this};
    try {
      describe(address, managed != 0, placement);
    } catch (const std::exception&) {
      // It is device memory all the same. The first copy meets the driver's error again and reports it.
      if (placement.size == 0 || placement.context == nullptr)
        placement = unusable(address, Kind::cuda, this);
    }
    return true;
  }

  std::optional<Pinned> pinned(const void* address) noexcept override {
    Placement placement{.kind = Kind::cuda, .origin = Origin::pinned, .driver = this};
    unsigned type = 0;
    CUdeviceptr base = 0;
    query(
        address,
        {CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_CONTEXT, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
         CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, CU_POINTER_ATTRIBUTE_RANGE_SIZE},
        &type, &placement.context, &placement.device, &base, &placement.size);
    if (type != CU_MEMORYTYPE_HOST) return std::nullopt;
    placement.base = pointer(base);
    placement.device = std::max(placement.device, 0);
    return Pinned{placement};
  }

  int device_count() override { return start(); }

  Placement allocate(int device, std::size_t size) override {
    const InContext scope(api_, primary_context(device));
    CUdeviceptr address = 0;
    const CUresult result = api_.cuMemAlloc(&address, round_up(std::min(size, SIZE_MAX / 2), page_size_));
    if (result != CUDA_SUCCESS)
      api_.raise(result, fmt::format("allocate {} bytes on CUDA device {}", size, device));
    Placement placement;
    locate(pointer(address), placement);
    return placement;
  }

  void release(const Placement& placement) noexcept override {
    clean_up(api_, placement.context, [&] { api_.cuMemFree(number(placement.base)); });
  }

  std::byte* pin(MutableBytes host, void* context) override {
    const InContext scope(api_, context);
    api_.check(api_.cuMemHostRegister(host.data(), host.size(),
                                      CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP),
               "pin host memory for CUDA");
    return host.data();
  }

  void unpin(MutableBytes host, void* context) noexcept override {
    clean_up(api_, context, [&] { api_.cuMemHostUnregister(host.data()); });
  }

  std::unique_ptr<CopyQueue> open_queue(const Route& route) override { return open_stream(api_, route); }

  void reach(const Placement& to, const Placement& from, std::span<const Extent> extents) override {
    if (to.device == from.device || to.origin == Origin::pinned || from.origin == Origin::pinned) return;
    enable_peer_access(to, from);
    // Peer access between contexts does not cover virtual memory, which the driver would stage by itself.
    if (from.origin != Origin::virtual_memory) return;
    const InContext scope(api_, to.context);
    for (const Extent& extent : extents) allow_access(api_, to.device, number(extent.base), extent.size);
  }

  std::optional<Extent> mapping_at(const Placement& placement, const std::byte* address) noexcept override
      try {
    const InContext scope(api_, placement.context);
    CUdeviceptr base = 0;
    std::size_t size = 0;
    if (api_.cuMemGetAddressRange(&base, &size, number(address)) != CUDA_SUCCESS ||
        number(address) - base >= size)
      return std::nullopt;
    return Extent{pointer(base), size, buffer_at(pointer(base)), block_at(pointer(base))};
  } catch (const std::exception&) {
    return std::nullopt;
  }

  bool unchanged(const Placement& placement, const Extent& extent, bool exactly) noexcept override {
    return extent.buffer != 0 && buffer_at(extent.base) == extent.buffer &&
           (!exactly || placement.origin != Origin::virtual_memory || block_at(extent.base) == extent.block);
  }

  ExportedExtent export_extent(const Placement& placement, const Extent& extent) override {
    const InContext scope(api_, placement.context);
    ExportedExtent exported{{.size = extent.size}, {}};
    if (placement.origin == Origin::plain) {
      CUipcMemHandle handle{};
      api_.check(api_.cuIpcGetMemHandle(&handle, number(extent.base)), "export CUDA memory");
      exported.shared.handle = std::bit_cast<IpcHandle>(handle);
      return exported;
    }
    std::uint64_t types = 0;
    query(extent.base, {CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES}, &types);
    // A descriptor works without an IMEX channel.
    const bool by_descriptor = (types & CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR) != 0;
    exported.shared.method = by_descriptor ? SharedExtent::Method::descriptor : SharedExtent::Method::fabric;
    CUmemGenericAllocationHandle memory = 0;
    api_.check(api_.cuMemRetainAllocationHandle(&memory, extent.base), "export CUDA memory");
    int descriptor = -1;
    const CUresult result =
        by_descriptor
            ? api_.cuMemExportToShareableHandle(&descriptor, memory, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
                                                0)
            : api_.cuMemExportToShareableHandle(exported.shared.handle.data(), memory,
                                                static_cast<CUmemAllocationHandleType>(fabric_handle), 0);
    api_.cuMemRelease(memory);
    api_.check(result, "export virtual CUDA memory");
    exported.descriptor = os::Descriptor::try_open([&] { return descriptor; });
    return exported;
  }

  std::unique_ptr<Mapping> open_mapping(const Placement& reader, const LayoutHeader& layout,
                                        bool plain) override {
    return cuda::open_mapping(api_, reader, layout.whole.size, plain);
  }

  Dmabuf export_dmabuf(const Placement& placement, const std::byte* address, std::size_t size) override {
    const InContext scope(api_, placement.context);
    const std::size_t offset = number(address) % page_size_;
    int descriptor = -1;
    api_.check(api_.cuMemGetHandleForAddressRange(&descriptor, number(address) - offset,
                                                  round_up(offset + size, page_size_),
                                                  CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD, 0),
               "export CUDA memory as a dmabuf");
    return {os::Descriptor::try_open([&] { return descriptor; }), offset};
  }

  PciAddress pci_address(const Placement& placement) override {
    const auto part = [&](CUdevice_attribute attribute) {
      int value = 0;
      api_.check(api_.cuDeviceGetAttribute(&value, attribute, placement.device), "find a GPU's PCI address");
      return value;
    };
    return {static_cast<std::uint16_t>(part(CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID)),
            static_cast<std::uint8_t>(part(CU_DEVICE_ATTRIBUTE_PCI_BUS_ID)),
            static_cast<std::uint8_t>(part(CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID)), 0};
  }

  void prepare_for_nic(const Placement& placement) override {
    const InContext scope(api_, placement.context);
    const unsigned on = 1;
    unsigned flags = 0;
    CUresult result = CUDA_ERROR_NOT_SUPPORTED;
    if (placement.origin != Origin::virtual_memory) {
      result = api_.cuPointerSetAttribute(&on, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, number(placement.base));
    } else if (api_.cuCtxSetFlags != nullptr && api_.cuCtxGetFlags(&flags) == CUDA_SUCCESS) {
      // Set only once: it takes the context's write lock, which can deadlock with a kernel launch.
      result =
          (flags & CU_CTX_SYNC_MEMOPS) != 0 ? CUDA_SUCCESS : api_.cuCtxSetFlags(flags | CU_CTX_SYNC_MEMOPS);
    }
    api_.check(result, "make copies into CUDA memory synchronous");
  }

  void in_context(const Placement& placement, const std::function<void()>& call) override {
    const InContext scope(api_, placement.context);
    call();
  }

  void flush_nic_writes(const Placement& placement) override {
    if (device_attribute(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING, placement.device) >=
        CU_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER) {
      return;
    }
    // Where there is no flush, work that the host submits afterwards is ordered behind the writes.
    const int options =
        device_attribute(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS, placement.device);
    if (api_.cuFlushGPUDirectRDMAWrites == nullptr ||
        (options & CU_FLUSH_GPU_DIRECT_RDMA_WRITES_OPTION_HOST) == 0) {
      return;
    }
    const InContext scope(api_, placement.context);
    api_.check(api_.cuFlushGPUDirectRDMAWrites(CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TARGET_CURRENT_CTX,
                                               CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_OWNER),
               "flush a NIC's writes to CUDA memory");
  }

  std::unique_ptr<StreamMark> mark_stream(const Placement& placement, std::uintptr_t handle) override {
    auto* stream = std::bit_cast<CUstream>(handle);
    void* context = placement.context;
    CUcontext named = handle == 0 ? static_cast<CUcontext>(context) : nullptr;
    if (named == nullptr && handle != every_stream) {
      // A thread with no context has no default streams.
      const CUresult found = api_.cuStreamGetCtx(stream, &named);
      if (found != CUDA_ERROR_INVALID_CONTEXT) api_.check(found, Event::waiting);
    }
    if (named != nullptr && (named == context || placement.origin == Origin::pinned)) {
      const InContext scope(api_, named);
      CUstreamCaptureStatus capture = CU_STREAM_CAPTURE_STATUS_NONE;
      api_.check(api_.cuStreamIsCapturing(stream, &capture), Event::waiting);
      if (capture != CU_STREAM_CAPTURE_STATUS_NONE) fail_as_capturing();
      if (api_.cuStreamQuery(stream) == CUDA_SUCCESS) return nullptr;
      auto event = std::make_unique<Event>(api_, named);
      event->record(stream);
      return event;
    }
    // CuPy names the thread's current stream, whichever GPU holds the array. Such a stream says nothing about
    // the work on the array's own GPU, so all of that is waited for as well.
    if (named != nullptr) api_.check(api_.cuStreamSynchronize(stream), Event::waiting);
    std::optional<InContext> scope;
    if (context != nullptr) scope.emplace(api_, context);
    api_.check(api_.cuCtxSynchronize(), Event::waiting);
    return nullptr;
  }

 private:
  void enable_peer_access(const Placement& to, const Placement& from) {
    const std::lock_guard lock(mutex_);
    bool& enabled = peers_[{to.context, from.context}];
    if (enabled) return;
    int possible = 0;
    api_.check(api_.cuDeviceCanAccessPeer(&possible, to.device, from.device), "ask about CUDA peer access");
    const InContext scope(api_, to.context);
    const CUresult result = possible != 0
                                ? api_.cuCtxEnablePeerAccess(static_cast<CUcontext>(from.context), 0)
                                : CUDA_ERROR_PEER_ACCESS_UNSUPPORTED;
    enabled = result == CUDA_SUCCESS || result == CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED;
    if (!enabled)
      api_.raise(result, fmt::format("read CUDA device {} from device {}", from.device, to.device));
  }

  [[nodiscard]] std::uint64_t buffer_at(const void* address) const {
    std::uint64_t buffer = 0;
    query(address, {CU_POINTER_ATTRIBUTE_BUFFER_ID}, &buffer);
    return buffer;
  }

  /// Other memory can be mapped to a reserved address at any time. Older drivers answer 0.
  [[nodiscard]] std::uint64_t block_at(const void* address) const {
    std::uint64_t block = 0;
    api_.cuPointerGetAttribute(&block, CU_POINTER_ATTRIBUTE_MEMORY_BLOCK_ID, number(address));
    return block;
  }

  /// Returns the number of devices.
  int start() const {
    int count = 0;
    api_.check(api_.cuInit(0), "start CUDA");
    api_.check(api_.cuDeviceGetCount(&count), "count CUDA devices");
    return count;
  }

  /// Needs no current context. What does not apply to the pointer reads as zero.
  template <typename... Values>
  CUresult query(const void* address, std::array<CUpointer_attribute, sizeof...(Values)> attributes,
                 Values*... values) const {
    std::array<void*, sizeof...(Values)> results{values...};
    return api_.cuPointerGetAttributes(attributes.size(), attributes.data(), results.data(), number(address));
  }

  /// Uses only questions that need no current context, so every thread gets the same answers.
  void describe(const void* address, bool managed, Placement& placement) {
    CUdeviceptr base = 0;
    CUmemoryPool pool = nullptr;
    unsigned synchronous = 0;
    std::uint64_t handle_types = 0;
    api_.check(query(address,
                     {CU_POINTER_ATTRIBUTE_CONTEXT, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
                      CU_POINTER_ATTRIBUTE_BUFFER_ID, CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
                      CU_POINTER_ATTRIBUTE_RANGE_SIZE, CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE,
                      CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS},
                     &placement.context, &placement.device, &placement.allocation, &base, &placement.size,
                     &pool, &handle_types, &synchronous),
               "describe CUDA memory");
    placement.base = pointer(base);
    placement.device = std::max(placement.device, 0);
    if (managed) {
      placement.origin = Origin::managed;
    } else if (pool != nullptr) {
      placement.origin = Origin::pool;
    } else if (placement.context == nullptr) {
      placement.origin = Origin::virtual_memory;
      placement.exportable = (handle_types & (CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR | fabric_handle)) != 0;
    } else {
      // Some drivers deny CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE for cudaMalloc, so the export
      // decides.
      placement.exportable = true;
    }
    placement.dmabuf = (placement.origin == Origin::plain || placement.origin == Origin::virtual_memory) &&
                       api_.cuMemGetHandleForAddressRange != nullptr &&
                       device_attribute(CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED, placement.device) != 0;
    if (placement.context == nullptr) placement.context = primary_context(placement.device);
    // Our streams do not wait for the program's, so its blocking copies must really end before they return.
    if (placement.origin == Origin::plain && synchronous == 0) prepare_for_nic(placement);
  }

  [[nodiscard]] int device_attribute(CUdevice_attribute attribute, int device) const {
    int value = 0;
    return api_.cuDeviceGetAttribute(&value, attribute, device) == CUDA_SUCCESS ? value : 0;
  }

  /// Retained once and for good, since placements that name it are plain values.
  CUcontext primary_context(int device) {
    const std::lock_guard lock(mutex_);
    CUcontext& context = primary_[device];
    if (context == nullptr)
      api_.check(api_.cuDevicePrimaryCtxRetain(&context, device), "open a CUDA context");
    return context;
  }

  const Api api_{};
  const std::size_t page_size_ = static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
  std::mutex mutex_;
  std::map<int, CUcontext> primary_;
  std::map<std::pair<void*, void*>, bool> peers_;
};

}  // namespace
}  // namespace cuda

std::unique_ptr<Driver> load_cuda() { return std::make_unique<cuda::CudaDriver>(); }

}  // namespace sennit::memory
