#include "memory/gpu/driver.hpp"

#include <unistd.h>

#include <bit>
#include <map>
#include <mutex>
#include <optional>

#include "memory/gpu/arrays.hpp"
#include "memory/gpu/cuda/api.hpp"

namespace sennit::memory {
namespace cuda {
namespace {

CUdeviceptr number(const void* address) { return reinterpret_cast<CUdeviceptr>(address); }
std::byte* pointer(CUdeviceptr address) { return std::bit_cast<std::byte*>(address); }

/// A non-blocking stream, so that no copy waits behind a kernel that is waiting for it.
class Stream final : public CopyQueue {
 public:
  Stream(const Api& api, void* context) : api_(api), context_(context) {
    const InContext scope(api_, context_);
    api_.check(api_.cuStreamCreate(&stream_, CU_STREAM_NON_BLOCKING), "create a CUDA stream");
  }

  ~Stream() override {
    clean_up(api_, context_, [&] {
      for (CUevent event : idle_) api_.cuEventDestroy(event);
      api_.cuStreamDestroy(stream_);
    });
  }

  CopyId start(Side to, Side from, std::size_t size) override {
    const InContext scope(api_, context_);
    if (idle_.empty()) add_event();
    api_.check(enqueue(to, from, size), "start a copy of CUDA memory");
    const CUresult recorded = api_.cuEventRecord(idle_.back(), stream_);
    if (recorded != CUDA_SUCCESS) api_.cuStreamSynchronize(stream_);
    api_.check(recorded, "record a CUDA event");
    const auto copy = std::bit_cast<CopyId>(idle_.back());
    idle_.pop_back();
    return copy;
  }

  bool finished(CopyId copy) override {
    const InContext scope(api_, context_);
    const CUresult result = api_.cuEventQuery(std::bit_cast<CUevent>(copy));
    if (result == CUDA_ERROR_NOT_READY) return false;
    idle_.push_back(std::bit_cast<CUevent>(copy));
    api_.check(result, "copy CUDA memory");
    return true;
  }

 private:
  CUresult enqueue(Side to, Side from, std::size_t size) {
    if (to.placement == nullptr || from.placement == nullptr ||
        to.placement->context == from.placement->context) {
      return api_.cuMemcpyAsync(number(to.address), number(from.address), size, stream_);
    }
    return api_.cuMemcpyPeerAsync(number(to.address), static_cast<CUcontext>(to.placement->context),
                                  number(from.address), static_cast<CUcontext>(from.placement->context), size,
                                  stream_);
  }

  void add_event() {
    idle_.reserve(++events_);
    CUevent event = nullptr;
    api_.check(api_.cuEventCreate(&event, CU_EVENT_DISABLE_TIMING), "create a CUDA event");
    idle_.push_back(event);
  }

  const Api& api_;
  void* context_;
  CUstream stream_ = nullptr;
  std::vector<CUevent> idle_;
  std::size_t events_ = 0;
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
    }
    return true;
  }

  bool pinned(const void* address) noexcept override {
    unsigned type = 0;
    query(address, {CU_POINTER_ATTRIBUTE_MEMORY_TYPE}, &type);
    return type == CU_MEMORYTYPE_HOST;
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
    api_.check(api_.cuMemHostRegister(host.data(), host.size(), CU_MEMHOSTREGISTER_PORTABLE),
               "pin host memory for CUDA");
    return host.data();
  }

  void unpin(MutableBytes host, void* context) noexcept override {
    clean_up(api_, context, [&] { api_.cuMemHostUnregister(host.data()); });
  }

  std::unique_ptr<CopyQueue> open_queue(void* context) override {
    return std::make_unique<Stream>(api_, context);
  }

  void reach(const Placement& to, const Placement& from) override {
    if (to.device == from.device) return;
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

  Extent extent_at(const Placement& placement, const std::byte* address) override {
    std::uint64_t buffer = 0;
    api_.check(query(address, {CU_POINTER_ATTRIBUTE_BUFFER_ID}, &buffer), "identify CUDA memory");
    if (placement.origin == Origin::plain) {
      if (buffer != placement.allocation) fail_as_freed();
      return {number(placement.base), placement.size, placement.allocation};
    }
    const InContext scope(api_, placement.context);
    CUdeviceptr base = 0;
    std::size_t size = 0;
    api_.check(api_.cuMemGetAddressRange(&base, &size, number(address)), "find a mapping of CUDA memory");
    // Other memory can be mapped to a reserved address at any time. Older drivers know only the first id.
    std::uint64_t block = 0;
    api_.cuPointerGetAttribute(&block, CU_POINTER_ATTRIBUTE_MEMORY_BLOCK_ID, number(address));
    return {base, size, buffer ^ std::rotl(block, 32)};
  }

  IpcHandle export_handle(const Placement& placement) override {
    const InContext scope(api_, placement.context);
    CUipcMemHandle handle{};
    api_.check(api_.cuIpcGetMemHandle(&handle, number(placement.base)), "export CUDA memory");
    return std::bit_cast<IpcHandle>(handle);
  }

  os::Descriptor export_descriptor(const Placement& placement, const Extent& extent) override {
    const InContext scope(api_, placement.context);
    CUmemGenericAllocationHandle memory = 0;
    api_.check(api_.cuMemRetainAllocationHandle(&memory, pointer(extent.address)), "export CUDA memory");
    int descriptor = -1;
    const CUresult result =
        api_.cuMemExportToShareableHandle(&descriptor, memory, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0);
    api_.cuMemRelease(memory);
    api_.check(result, "export CUDA memory as a descriptor");
    return os::Descriptor::try_open([&] { return descriptor; });
  }

  Placement map_handle(const Placement& reader, const Extent& extent, const IpcHandle& handle) override {
    const InContext scope(api_, reader.context);
    CUdeviceptr address = 0;
    api_.check(api_.cuIpcOpenMemHandle(&address, std::bit_cast<CUipcMemHandle>(handle),
                                       CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS),
               "map the peer's CUDA memory");
    // The extent's size comes from the peer, and a copy past the real end would read other memory of ours.
    CUdeviceptr base = 0;
    std::size_t size = 0;
    CUresult result = api_.cuMemGetAddressRange(&base, &size, address);
    if (result == CUDA_SUCCESS && extent.size > size - (address - base)) result = CUDA_ERROR_INVALID_VALUE;
    if (result != CUDA_SUCCESS) api_.cuIpcCloseMemHandle(address);
    api_.check(result, "map all of the peer's CUDA memory");
    return mapping(reader, Origin::foreign, address, extent.size);
  }

  Placement map_descriptor(const Placement& reader, const Extent& extent, int descriptor) override {
    const InContext scope(api_, reader.context);
    CUmemGenericAllocationHandle memory = 0;
    api_.check(api_.cuMemImportFromShareableHandle(&memory, std::bit_cast<void*>(std::intptr_t{descriptor}),
                                                   CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR),
               "import the peer's CUDA memory");
    CUmemAccessDesc access{};
    access.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
    access.location.id = reader.device;
    access.flags = CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
    CUdeviceptr address = 0;
    CUresult result = api_.cuMemAddressReserve(&address, extent.size, 0, 0, 0);
    if (result == CUDA_SUCCESS) {
      result = api_.cuMemMap(address, extent.size, 0, memory, 0);
      if (result == CUDA_SUCCESS) {
        result = api_.cuMemSetAccess(address, extent.size, &access, 1);
        if (result != CUDA_SUCCESS) api_.cuMemUnmap(address, extent.size);
      }
      if (result != CUDA_SUCCESS) api_.cuMemAddressFree(address, extent.size);
    }
    api_.cuMemRelease(memory);  // The mapping holds the memory from here on.
    api_.check(result, "map the peer's CUDA memory");
    return mapping(reader, Origin::virtual_memory, address, extent.size);
  }

  void unmap(const Placement& mapped) noexcept override {
    clean_up(api_, mapped.context, [&] {
      if (mapped.origin == Origin::virtual_memory) {
        api_.cuMemUnmap(number(mapped.base), mapped.size);
        api_.cuMemAddressFree(number(mapped.base), mapped.size);
      } else {
        api_.cuIpcCloseMemHandle(number(mapped.base));
      }
    });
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

  // CuPy names the thread's current stream, whichever GPU holds the array. Such a stream says nothing about
  // the work on the array's own GPU, so all of that is waited for as well.
  void wait_for_stream(void* context, std::uintptr_t stream) override {
    constexpr std::string_view action = "wait for the array's stream";
    CUcontext named = nullptr;
    if (stream != every_stream) {
      // A thread with no context has no default streams.
      const CUresult found = api_.cuStreamGetCtx(std::bit_cast<CUstream>(stream), &named);
      if (found != CUDA_ERROR_INVALID_CONTEXT) {
        api_.check(found, action);
        api_.check(api_.cuStreamSynchronize(std::bit_cast<CUstream>(stream)), action);
      }
    }
    if (named != nullptr && (context == nullptr || context == named)) return;
    std::optional<InContext> scope;
    if (context != nullptr) scope.emplace(api_, context);
    api_.check(api_.cuCtxSynchronize(), action);
  }

 private:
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
    unsigned legacy_ipc = 0;
    unsigned synchronous = 0;
    std::uint64_t handle_types = 0;
    api_.check(query(address,
                     {CU_POINTER_ATTRIBUTE_CONTEXT, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
                      CU_POINTER_ATTRIBUTE_BUFFER_ID, CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
                      CU_POINTER_ATTRIBUTE_RANGE_SIZE, CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE,
                      CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE,
                      CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS},
                     &placement.context, &placement.device, &placement.allocation, &base, &placement.size,
                     &pool, &legacy_ipc, &handle_types, &synchronous),
               "describe CUDA memory");
    placement.base = pointer(base);
    placement.device = std::max(placement.device, 0);
    if (managed) {
      placement.origin = Origin::managed;
    } else if (pool != nullptr) {
      placement.origin = Origin::pool;
    } else if (placement.context == nullptr) {
      placement.origin = Origin::virtual_memory;
      placement.exportable = (handle_types & CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR) != 0;
    } else {
      placement.exportable = legacy_ipc != 0;
      placement.origin = placement.exportable ? Origin::plain : Origin::foreign;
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

  Placement mapping(const Placement& reader, Origin origin, CUdeviceptr address, std::size_t size) {
    return {.kind = Kind::cuda,
            .origin = origin,
            .device = reader.device,
            .driver = this,
            .context = reader.context,
            .base = pointer(address),
            .size = size};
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
