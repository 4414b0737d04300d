#include "memory/gpu/cuda/api.hpp"

namespace sennit::memory::cuda {
namespace {

constexpr std::string_view mapping = "map the peer's CUDA memory";

Placement placement_of_mapping(const Placement& reader, CUdeviceptr address, std::size_t size) {
  return {.kind = Kind::cuda,
          .origin = Origin::foreign,
          .device = reader.device,
          .driver = reader.driver,
          .context = reader.context,
          .base = pointer(address),
          .size = size};
}

class PlainMapping final : public Mapping {
 public:
  PlainMapping(const Api& api, const Placement& reader, std::size_t size)
      : api_(api), reader_(reader), size_(size) {}
  ~PlainMapping() override {
    if (address_ != 0) clean_up(api_, reader_.context, [&] { api_.cuIpcCloseMemHandle(address_); });
  }

  void add(const SharedExtent& extent, int /*descriptor*/) override {
    if (address_ != 0) api_.raise(CUDA_ERROR_INVALID_VALUE, mapping);
    const InContext scope(api_, reader_.context);
    CUdeviceptr address = 0;
    api_.check(api_.cuIpcOpenMemHandle(&address, std::bit_cast<CUipcMemHandle>(extent.handle),
                                       CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS),
               mapping);
    address_ = address;
    CUdeviceptr base = 0;
    std::size_t size = 0;
    api_.check(api_.cuMemGetAddressRange(&base, &size, address_), mapping);
    if (size_ > size - (address_ - base)) api_.raise(CUDA_ERROR_INVALID_VALUE, mapping);
  }

  Placement finish() override { return placement_of_mapping(reader_, address_, size_); }

 private:
  const Api& api_;
  const Placement reader_;
  const std::size_t size_;
  CUdeviceptr address_ = 0;
};

/// The handles lie in one reservation as they do in their owner's, so a copy may span several.
class VirtualMapping final : public Mapping {
 public:
  VirtualMapping(const Api& api, const Placement& reader, std::size_t size)
      : api_(api), reader_(reader), size_(size) {
    const InContext scope(api_, reader_.context);
    api_.check(api_.cuMemAddressReserve(&address_, size_, 0, 0, 0), mapping);
  }

  ~VirtualMapping() override {
    clean_up(api_, reader_.context, [&] {
      CUdeviceptr at = address_;
      for (const std::size_t size : sizes_) api_.cuMemUnmap(std::exchange(at, at + size), size);
      api_.cuMemAddressFree(address_, size_);
    });
  }

  void add(const SharedExtent& extent, int descriptor) override {
    if (extent.size > size_ - mapped_) api_.raise(CUDA_ERROR_INVALID_VALUE, mapping);
    const InContext scope(api_, reader_.context);
    if (sizes_.size() == sizes_.capacity()) sizes_.reserve(2 * sizes_.size() + 1);
    IpcHandle fabric = extent.handle;
    CUmemGenericAllocationHandle memory = 0;
    api_.check(
        extent.method == SharedExtent::Method::descriptor
            ? api_.cuMemImportFromShareableHandle(&memory, std::bit_cast<void*>(std::intptr_t{descriptor}),
                                                  CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR)
            : api_.cuMemImportFromShareableHandle(&memory, fabric.data(),
                                                  static_cast<CUmemAllocationHandleType>(fabric_handle)),
        "import the peer's CUDA memory");
    const CUresult result = api_.cuMemMap(address_ + mapped_, extent.size, 0, memory, 0);
    api_.cuMemRelease(memory);  // The mapping holds the memory from here on.
    api_.check(result, mapping);
    sizes_.push_back(extent.size);
    mapped_ += extent.size;
  }

  Placement finish() override {
    if (mapped_ != size_) api_.raise(CUDA_ERROR_INVALID_VALUE, mapping);
    const InContext scope(api_, reader_.context);
    allow_access(api_, reader_.device, address_, size_);
    return placement_of_mapping(reader_, address_, size_);
  }

 private:
  const Api& api_;
  const Placement reader_;
  const std::size_t size_;
  CUdeviceptr address_ = 0;
  std::size_t mapped_ = 0;
  std::vector<std::size_t> sizes_;
};

}  // namespace

std::unique_ptr<Mapping> open_mapping(const Api& api, const Placement& reader, std::size_t size, bool plain) {
  if (plain) return std::make_unique<PlainMapping>(api, reader, size);
  return std::make_unique<VirtualMapping>(api, reader, size);
}

}  // namespace sennit::memory::cuda
