#include "memory/gpu/driver.hpp"

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <map>
#include <mutex>

#include "base/text.hpp"
#include "memory/gpu/rocm/api.hpp"

namespace sennit::memory {
namespace rocm {
namespace {

hsa_agent_t agent_of(void* context) { return std::bit_cast<hsa_agent_t>(context); }

/// A copy runs on its source's GPU, on an engine that is chosen by its destination's. So a mapping counts as
/// its owner's where that is visible. As the reader's, the copies from all peers would queue for one engine.
class Attachment final : public Mapping {
 public:
  Attachment(const Api& api, const Placement& reader, hsa_agent_t owner, std::size_t size)
      : api_(api),
        agents_{agent_of(reader.context), owner},
        placement_{.kind = Kind::rocm,
                   .origin = Origin::foreign,
                   .device = reader.device,
                   .driver = reader.driver,
                   .context = std::bit_cast<void*>(owner),
                   .size = size} {}
  ~Attachment() override {
    if (placement_.base != nullptr) api_.hsa_amd_ipc_memory_detach(placement_.base);
  }

  void add(const SharedExtent& extent, int /*descriptor*/) override {
    constexpr std::string_view action = "map the peer's ROCm memory";
    if (placement_.base != nullptr) api_.raise(HSA_STATUS_ERROR_INVALID_ARGUMENT, action);
    const auto handle = load<hsa_amd_ipc_memory_t>(extent.handle.data());
    void* address = nullptr;
    api_.check(api_.hsa_amd_ipc_memory_attach(&handle, placement_.size,
                                              agents_[0].handle == agents_[1].handle ? 1 : 2, agents_.data(),
                                              &address),
               action);
    placement_.base = static_cast<std::byte*>(address);
  }

  Placement finish() override { return placement_; }

 private:
  const Api& api_;
  std::array<hsa_agent_t, 2> agents_;
  Placement placement_;
};

class RocmDriver final : public Driver {
 public:
  // hsa_init freezes ROCR_VISIBLE_DEVICES and rules out fork, so on a node with a GPU the program calls it.
  // Until then no pointer is device memory. Elsewhere it is called here, to fail if the runtime has no GPU.
  RocmDriver() {
    if (!gpu_is_evident(Kind::rocm)) start();
  }

  bool locate(const void* address, Placement& placement) noexcept override {
    hsa_amd_pointer_info_t info{.size = sizeof info};
    const hsa_status_t status = api_.hsa_amd_pointer_info(address, &info, nullptr, nullptr, nullptr);
    if (status != HSA_STATUS_SUCCESS)
      return status != HSA_STATUS_ERROR_NOT_INITIALIZED &&
             place_unreadable(address, Kind::rocm, this, placement);
    if (info.type == HSA_EXT_POINTER_TYPE_UNKNOWN || info.type == HSA_EXT_POINTER_TYPE_LOCKED) return false;
    // Imported memory has no owner if its GPU is hidden. It is device memory even if the processor can read
    // it.
    if (info.agentOwner.handle == 0) {
      placement = unusable(address, Kind::rocm, nullptr);
      return true;
    }
    if (type_of(info.agentOwner) != HSA_DEVICE_TYPE_GPU) return false;
    const bool plain = info.type == HSA_EXT_POINTER_TYPE_HSA;
    placement = {.kind = Kind::rocm,
                 .origin = plain ? Origin::plain : Origin::foreign,
                 .exportable = plain,
                 .driver = this,
                 .context = std::bit_cast<void*>(info.agentOwner),
                 .base = static_cast<std::byte*>(info.agentBaseAddress),
                 .size = info.sizeInBytes};
    try {
      start();
      placement.device = static_cast<int>(
          std::ranges::find(gpus_, info.agentOwner.handle, &hsa_agent_t::handle) - gpus_.begin());
      placement.dmabuf = plain && dmabuf_;
      placement.allocation = plain ? identify(placement.base) : 0;
    } catch (const std::exception&) {
      // It is device memory all the same, but without an id nobody may keep a mapping of it.
      placement.exportable = placement.dmabuf = false;
    }
    return true;
  }

  std::optional<Pinned> pinned(const void* address) noexcept override try {
    hsa_amd_pointer_info_t info{.size = sizeof info};
    const std::vector<hsa_agent_t> agents = agents_with_access(address, info);
    if (info.type == HSA_EXT_POINTER_TYPE_UNKNOWN) return std::nullopt;
    start();
    const auto gpu =
        std::ranges::find_first_of(gpus_, agents, {}, &hsa_agent_t::handle, &hsa_agent_t::handle);
    auto* base = static_cast<std::byte*>(info.hostBaseAddress);
    const bool reached = gpu != gpus_.end() && type_of(info.agentOwner) == HSA_DEVICE_TYPE_CPU;
    return Pinned{{.kind = Kind::rocm,
                   .origin = Origin::pinned,
                   .device = reached ? static_cast<int>(gpu - gpus_.begin()) : 0,
                   .driver = this,
                   .context = reached ? std::bit_cast<void*>(*gpu) : nullptr,
                   .base = base,
                   .size = info.sizeInBytes},
                  static_cast<std::byte*>(info.agentBaseAddress) - base};
  } catch (const std::exception&) {
    return std::nullopt;
  }

  int device_count() override {
    start();
    return visible_;
  }

  Placement allocate(int device, std::size_t size) override {
    void* address = nullptr;
    const hsa_status_t status = api_.hsa_amd_memory_pool_allocate(
        device_pool(gpus_.at(static_cast<std::size_t>(device))), size, 0, &address);
    if (status != HSA_STATUS_SUCCESS)
      api_.raise(status, fmt::format("allocate {} bytes on ROCm device {}", size, device));
    Placement placement;
    locate(address, placement);
    return placement;
  }

  void release(const Placement& placement) noexcept override {
    api_.hsa_amd_memory_pool_free(placement.base);
  }

  std::byte* pin(MutableBytes host, void* /*context*/) override {
    void* address = nullptr;
    api_.check(api_.hsa_amd_memory_lock(host.data(), host.size(), nullptr, 0, &address),
               "pin host memory for ROCm");
    return static_cast<std::byte*>(address);
  }

  void unpin(MutableBytes host, void* /*context*/) noexcept override {
    api_.hsa_amd_memory_unlock(host.data());
  }

  std::unique_ptr<CopyQueue> open_queue(const Route& route) override {
    start();
    const auto agent = [&](void* context) { return context == nullptr ? host_ : agent_of(context); };
    return open_signals(api_, agent(route.to), agent(route.from));
  }

  // Either GPU may run the copy, so each must reach both buffers.
  void reach(const Placement& to, const Placement& from, std::span<const Extent> /*extents*/) override {
    if (to.origin != Origin::pinned) allow(from, agent_of(to.context));
    if (from.origin != Origin::pinned) allow(to, agent_of(from.context));
  }

  // Only plain memory has an id.
  bool unchanged(const Placement& /*placement*/, const Extent& extent, bool /*exactly*/) noexcept override {
    const std::lock_guard lock(mutex_);
    const auto known = allocations_.find(extent.base);
    return known != allocations_.end() && known->second == extent.buffer;
  }

  ExportedExtent export_extent(const Placement& /*placement*/, const Extent& extent) override {
    hsa_amd_ipc_memory_t handle{};
    api_.check(api_.hsa_amd_ipc_memory_create(extent.base, extent.size, &handle), "export ROCm memory");
    ExportedExtent exported{{.size = extent.size}, {}};
    store(exported.shared.handle.data(), handle);
    return exported;
  }

  std::unique_ptr<Mapping> open_mapping(const Placement& reader, const LayoutHeader& layout,
                                        bool plain) override {
    if (!plain) fail(Errc::unsupported, "ROCm memory is shared only by handle");
    const auto owns = [&](hsa_agent_t gpu) {
      return packed(pci_address({.context = std::bit_cast<void*>(gpu)})) == layout.gpu;
    };
    const auto owner = std::ranges::find_if(gpus_, owns);
    const bool by_reader = owner == gpus_.end() || owns(agent_of(reader.context));
    return std::make_unique<Attachment>(api_, reader, by_reader ? agent_of(reader.context) : *owner,
                                        layout.whole.size);
  }

  Dmabuf export_dmabuf(const Placement& /*placement*/, const std::byte* address, std::size_t size) override {
    int descriptor = -1;
    std::uint64_t offset = 0;
    api_.check(api_.export_dmabuf(address, size, &descriptor, &offset), "export ROCm memory as a dmabuf");
    return {os::Descriptor::try_open([&] { return descriptor; }), offset};
  }

  PciAddress pci_address(const Placement& placement) override {
    const auto part = [&](hsa_amd_agent_info_t attribute) {
      std::uint32_t value = 0;
      api_.check(api_.agent_info(agent_of(placement.context), attribute, &value), "find a GPU's PCI address");
      return value;
    };
    const std::uint32_t place = part(HSA_AMD_AGENT_INFO_BDFID);
    return {static_cast<std::uint16_t>(part(HSA_AMD_AGENT_INFO_DOMAIN)),
            static_cast<std::uint8_t>(place >> 8), static_cast<std::uint8_t>(place >> 3 & 31),
            static_cast<std::uint8_t>(place & 7)};
  }

  // Nothing to do: the runtime's blocking copies have ended when they return, and each kernel dispatch begins
  // with a fence that makes a NIC's writes visible.
  void prepare_for_nic(const Placement& /*placement*/) override {}
  void flush_nic_writes(const Placement& /*placement*/) override {}

  std::unique_ptr<StreamMark> mark_stream(const Placement& placement, std::uintptr_t stream) override {
    return mark_hip_stream(placement.device, stream);
  }

 private:
  /// Takes our own reference to the runtime, once, and lists its agents.
  void start() {
    if (started_.load(std::memory_order_acquire)) return;
    const std::lock_guard lock(start_mutex_);
    if (started_.load()) return;
    api_.check(api_.hsa_init(), "start the HSA runtime");
    const auto note = [](hsa_agent_t agent, void* data) {
      auto& self = *static_cast<RocmDriver*>(data);
      const hsa_device_type_t type = self.type_of(agent);
      if (type == HSA_DEVICE_TYPE_GPU) self.gpus_.push_back(agent);
      if (type == HSA_DEVICE_TYPE_CPU && self.host_.handle == 0) self.host_ = agent;
      return HSA_STATUS_SUCCESS;
    };
    gpus_.clear();
    api_.check(api_.hsa_iterate_agents(note, this), "list HSA agents");
    if (gpus_.empty()) fail(Errc::unsupported, "the HSA runtime finds no GPU. Check ROCR_VISIBLE_DEVICES.");
    number_as_hip_does();
    if (api_.export_dmabuf != nullptr) api_.system_info(system_info_dmabuf_supported, &dmabuf_);
    stay_loaded();
    started_.store(true, std::memory_order_release);
  }

  /// Programs number GPUs as HIP does, which filters and reorders the runtime's by a variable of its own.
  /// The GPUs that HIP hides go last, so that memory on them still has a number.
  void number_as_hip_does() {
    const char* list = std::getenv("HIP_VISIBLE_DEVICES");
    if (list == nullptr || *list == '\0') list = std::getenv("CUDA_VISIBLE_DEVICES");
    visible_ = static_cast<int>(gpus_.size());
    if (list == nullptr || *list == '\0') return;
    const std::vector<hsa_agent_t> all = gpus_;
    auto hidden = gpus_.begin();
    for (const std::string& entry : split_list(list)) {
      std::size_t index = 0;
      while (index < all.size() && entry != std::to_string(index) && !has_uuid(all[index], entry)) ++index;
      if (index == all.size()) break;  // HIP ignores everything from the first entry that names no GPU.
      const auto found = std::ranges::find(hidden, gpus_.end(), all[index].handle, &hsa_agent_t::handle);
      if (found != gpus_.end()) std::iter_swap(hidden++, found);
    }
    visible_ = static_cast<int>(hidden - gpus_.begin());
  }

  [[nodiscard]] bool has_uuid(hsa_agent_t gpu, std::string_view prefix) const {
    std::array<char, 64> uuid{};
    api_.agent_info(gpu, HSA_AMD_AGENT_INFO_UUID, uuid.data());
    return prefix.starts_with("GPU-") && std::string_view(uuid.data()).starts_with(prefix);
  }

  [[nodiscard]] hsa_device_type_t type_of(hsa_agent_t agent) const {
    hsa_device_type_t type = HSA_DEVICE_TYPE_DSP;
    api_.agent_info(agent, HSA_AGENT_INFO_DEVICE, &type);
    return type;
  }

  /// The runtime has no id for an allocation, so we number them and have it tell us when one is freed.
  std::uint64_t identify(void* base) {
    std::unique_lock lock(mutex_);
    if (const auto known = allocations_.find(base); known != allocations_.end()) return known->second;
    const std::uint64_t id = ++last_id_;
    const auto forget = [](void* freed, void* data) {
      auto& self = *static_cast<RocmDriver*>(data);
      const std::lock_guard inner(self.mutex_);
      self.allocations_.erase(freed);
    };
    lock.unlock();  // The runtime may call `forget` under a lock of its own.
    api_.check(api_.hsa_amd_register_deallocation_callback(base, forget, this), "watch ROCm memory");
    lock.lock();
    return allocations_.try_emplace(base, id).first->second;
  }

  /// Adds an agent to those that reach an allocation. The runtime's call replaces the set, so it is read
  /// first.
  void allow(const Placement& placement, hsa_agent_t agent) const {
    hsa_amd_pointer_info_t info{.size = sizeof info};
    std::vector<hsa_agent_t> agents = agents_with_access(placement.base, info);
    if (std::ranges::count(agents, agent.handle, &hsa_agent_t::handle) > 0) return;
    agents.push_back(agent);
    api_.check(api_.hsa_amd_agents_allow_access(agents.size(), agents.data(), nullptr, placement.base),
               "give one ROCm device peer access to another");
  }

  std::vector<hsa_agent_t> agents_with_access(const void* address, hsa_amd_pointer_info_t& info) const {
    std::uint32_t count = 0;
    hsa_agent_t* list = nullptr;
    api_.check(api_.hsa_amd_pointer_info(address, &info, std::malloc, &count, &list), "describe ROCm memory");
    const std::unique_ptr<hsa_agent_t, decltype(&std::free)> owner(list, std::free);
    return {list, list + count};
  }

  [[nodiscard]] hsa_amd_memory_pool_t device_pool(hsa_agent_t gpu) const {
    struct Search {
      const Api& api;
      hsa_amd_memory_pool_t found{};
    } search{api_};
    const auto consider = [](hsa_amd_memory_pool_t pool, void* data) {
      auto& [api, found] = *static_cast<Search*>(data);
      hsa_amd_segment_t segment = HSA_AMD_SEGMENT_GROUP;
      std::uint32_t flags = 0;
      api.hsa_amd_memory_pool_get_info(pool, HSA_AMD_MEMORY_POOL_INFO_SEGMENT, &segment);
      if (segment != HSA_AMD_SEGMENT_GLOBAL) return HSA_STATUS_SUCCESS;
      api.hsa_amd_memory_pool_get_info(pool, HSA_AMD_MEMORY_POOL_INFO_GLOBAL_FLAGS, &flags);
      if ((flags & HSA_AMD_MEMORY_POOL_GLOBAL_FLAG_COARSE_GRAINED) == 0) return HSA_STATUS_SUCCESS;
      found = pool;
      return HSA_STATUS_INFO_BREAK;
    };
    if (api_.hsa_amd_agent_iterate_memory_pools(gpu, consider, &search) != HSA_STATUS_INFO_BREAK) {
      fail(Errc::device, "the ROCm device has no pool of device memory. `rocminfo` lists its pools.");
    }
    return search.found;
  }

  const Api api_{};

  std::mutex start_mutex_;
  std::atomic<bool> started_{false};
  std::vector<hsa_agent_t> gpus_;
  int visible_ = 0;  ///< How many of them, from the first, HIP shows to the program.
  hsa_agent_t host_{};
  bool dmabuf_ = false;

  std::mutex mutex_;
  std::map<void*, std::uint64_t> allocations_;
  std::uint64_t last_id_ = 0;
};

}  // namespace
}  // namespace rocm

std::unique_ptr<Driver> load_rocm() {
  // Distributions install the runtime as a dependency of MPI, and loading it takes milliseconds.
  if (!any_file_exists({"/dev/kfd", "/dev/dxg"}) && !Library::loaded(rocm_library)) {
    fail(Errc::unsupported, "/dev/kfd is missing. If this node has an AMD GPU, load amdgpu or pass it in.");
  }
  return std::make_unique<rocm::RocmDriver>();
}

}  // namespace sennit::memory
