#include "memory/gpu/support.hpp"

#include <dlfcn.h>

#include <cstdlib>
#include <cstring>
#include <mutex>
#include <stdexcept>
#include <string>

#include "memory/gpu/library.hpp"

#ifdef SENNIT_HAVE_CUDA
#include <cuda.h>
#endif
#ifdef SENNIT_HAVE_ROCM
#include <hsa/hsa.h>
#include <hsa/hsa_ext_amd.h>
#endif

namespace sennit::test::gpu {
namespace {

// The loader knows a library by its SONAME, so once a double is loaded by its path Sennit finds it by name.
void* library(Kind vendor) {
  const auto open = [](const char* name) { return real() ? dlopen(name, RTLD_NOW) : load_double(name); };
  if (vendor == Kind::cuda) {
    static void* const cuda = open("libcuda.so.1");
    return cuda;
  }
  static void* const hsa = open("libhsa-runtime64.so.1");
  return hsa;
}

[[maybe_unused]] void check(int result, const char* call) {
  if (result != 0) throw std::runtime_error(std::string(call) + " answered " + std::to_string(result));
}

#define FIND(vendor, name) \
  reinterpret_cast<decltype(&::name)>(dlsym(library(vendor), SENNIT_SYMBOL_TEXT(name)))
#define CUDA(name, ...) check(FIND(Kind::cuda, name)(__VA_ARGS__), #name)
#define HSA(name, ...) check(FIND(Kind::rocm, name)(__VA_ARGS__), #name)

#ifdef SENNIT_HAVE_CUDA
constexpr std::size_t piece = 2 * MiB;

struct InContext {
  explicit InContext(int device) { enter_context(Kind::cuda, device); }
  ~InContext() { FIND(Kind::cuda, cuCtxPopCurrent)(nullptr); }
};

void map_piece(CUdeviceptr address, int device, Flavour flavour) {
  constexpr unsigned fabric_handle = 8;
  CUmemAllocationProp properties{};
  properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  properties.location.id = device;
  if (flavour == Flavour::shareable_virtual)
    properties.requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
  if (flavour == Flavour::fabric_virtual)
    properties.requestedHandleTypes = static_cast<CUmemAllocationHandleType>(fabric_handle);
  const CUmemAccessDesc access{properties.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  CUmemGenericAllocationHandle handle = 0;
  CUDA(cuMemCreate, &handle, piece, &properties, 0);
  CUDA(cuMemMap, address, piece, 0, handle, 0);
  CUDA(cuMemSetAccess, address, piece, &access, 1);
  CUDA(cuMemRelease, handle);
}

std::byte* allocate_cuda(std::size_t size, int device, Flavour flavour) {
  const InContext scope(device);
  CUdeviceptr address = 0;
  if (flavour == Flavour::plain) {
    CUDA(cuMemAlloc, &address, size);
  } else if (flavour == Flavour::managed) {
    CUDA(cuMemAllocManaged, &address, size, CU_MEM_ATTACH_GLOBAL);
  } else if (flavour == Flavour::pool) {
    CUDA(cuMemAllocAsync, &address, size, nullptr);
    CUDA(cuCtxSynchronize);
  } else {
    CUDA(cuMemAddressReserve, &address, round_up(size, piece), 0, 0, 0);
    for (std::size_t offset = 0; offset < size; offset += piece) map_piece(address + offset, device, flavour);
  }
  return reinterpret_cast<std::byte*>(address);
}

void free_cuda(std::byte* data, std::size_t size, int device, Flavour flavour) {
  const InContext scope(device);
  const auto address = reinterpret_cast<CUdeviceptr>(data);
  if (flavour < Flavour::shareable_virtual) {
    return CUDA(cuMemFree, address);
  }
  // A test may have left a hole.
  for (std::size_t at = 0; at < size; at += piece) FIND(Kind::cuda, cuMemUnmap)(address + at, piece);
  CUDA(cuMemAddressFree, address, round_up(size, piece));
}
#endif

#ifdef SENNIT_HAVE_ROCM
/// The coarse-grained pool of each GPU.
std::vector<hsa_amd_memory_pool_t> rocm_pools() {
  using Pools = std::vector<hsa_amd_memory_pool_t>;
  static const auto visit_pool = [](hsa_amd_memory_pool_t pool, void* pools) {
    hsa_amd_segment_t segment{};
    std::uint32_t flags = 0;
    HSA(hsa_amd_memory_pool_get_info, pool, HSA_AMD_MEMORY_POOL_INFO_SEGMENT, &segment);
    if (segment != HSA_AMD_SEGMENT_GLOBAL) return HSA_STATUS_SUCCESS;
    HSA(hsa_amd_memory_pool_get_info, pool, HSA_AMD_MEMORY_POOL_INFO_GLOBAL_FLAGS, &flags);
    if ((flags & HSA_AMD_MEMORY_POOL_GLOBAL_FLAG_COARSE_GRAINED) == 0) return HSA_STATUS_SUCCESS;
    static_cast<Pools*>(pools)->push_back(pool);
    return HSA_STATUS_INFO_BREAK;
  };
  const auto visit_agent = [](hsa_agent_t agent, void* pools) {
    hsa_device_type_t type{};
    HSA(hsa_agent_get_info, agent, HSA_AGENT_INFO_DEVICE, &type);
    if (type == HSA_DEVICE_TYPE_GPU)
      FIND(Kind::rocm, hsa_amd_agent_iterate_memory_pools)(agent, visit_pool, pools);
    return HSA_STATUS_SUCCESS;
  };
  Pools pools;
  HSA(hsa_iterate_agents, visit_agent, &pools);
  return pools;
}
#endif

}  // namespace

bool real() { return std::getenv("SENNIT_TEST_REAL_GPU") != nullptr; }

void* load_double(const char* path) {
  const char* moved = std::getenv("SENNIT_TEST_DOUBLES");
  return dlopen((std::string(moved != nullptr ? moved : SENNIT_DOUBLES) + "/" + path).c_str(), RTLD_NOW);
}

std::vector<Kind> vendors() {
  return {
#ifdef SENNIT_HAVE_CUDA
      Kind::cuda,
#endif
#ifdef SENNIT_HAVE_ROCM
      Kind::rocm,
#endif
  };
}

int start(Kind vendor) {
  int count = 0;
  if (library(vendor) == nullptr) {
    if (!real()) throw std::runtime_error("cannot load the double of a GPU driver");
    return 0;
  }
#ifdef SENNIT_HAVE_CUDA
  if (vendor == Kind::cuda && FIND(vendor, cuInit)(0) == CUDA_SUCCESS) CUDA(cuDeviceGetCount, &count);
#endif
#ifdef SENNIT_HAVE_ROCM
  if (vendor == Kind::rocm && FIND(vendor, hsa_init)() == HSA_STATUS_SUCCESS) {
    count = static_cast<int>(rocm_pools().size());
  }
#endif
  return count;
}

long get(Kind vendor, const char* name) {
  if (real()) return 0;
  return reinterpret_cast<long (*)(const char*)>(dlsym(library(vendor), "gpu_double_get"))(name);
}

void set(Kind vendor, const char* name, long value) {
  if (real()) return;
  reinterpret_cast<void (*)(const char*, long)>(dlsym(library(vendor), "gpu_double_set"))(name, value);
}

Memory::Memory(Kind kind, std::size_t size, int device, Flavour flavour)
    : kind_(kind), device_(device), flavour_(flavour), size_(size) {
  if (kind == Kind::host) data_ = new std::byte[size];
#ifdef SENNIT_HAVE_CUDA
  if (kind == Kind::cuda) data_ = allocate_cuda(size, device, flavour);
#endif
#ifdef SENNIT_HAVE_ROCM
  if (kind == Kind::rocm) {
    HSA(hsa_amd_memory_pool_allocate, rocm_pools().at(device), size, 0, reinterpret_cast<void**>(&data_));
  }
#endif
}

// NOLINTNEXTLINE(bugprone-exception-escape): a test cannot go on after a failed free.
Memory::~Memory() {  // NOLINT(bugprone-exception-escape): a failed free should end the test.
  if (kind_ == Kind::host) delete[] data_;
#ifdef SENNIT_HAVE_CUDA
  if (kind_ == Kind::cuda) free_cuda(data_, size_, device_, flavour_);
#endif
#ifdef SENNIT_HAVE_ROCM
  if (kind_ == Kind::rocm) HSA(hsa_amd_memory_pool_free, data_);
#endif
}

void Memory::copy(void* to, const void* from, std::size_t size, [[maybe_unused]] int times) const {
  if (size == 0) return;
  if (kind_ == Kind::host) std::memcpy(to, from, size);
#ifdef SENNIT_HAVE_CUDA
  if (kind_ == Kind::cuda) {
    const InContext scope(device_);
    for (int i = 0; i < times; ++i) {
      CUDA(cuMemcpy, reinterpret_cast<CUdeviceptr>(to), reinterpret_cast<CUdeviceptr>(from), size);
    }
    CUDA(cuCtxSynchronize);
  }
#endif
#ifdef SENNIT_HAVE_ROCM
  for (int i = 0; kind_ == Kind::rocm && i < times; ++i) HSA(hsa_memory_copy, to, from, size);
#endif
}

std::byte* Memory::pin(std::byte* host, [[maybe_unused]] std::size_t size) const {
#ifdef SENNIT_HAVE_CUDA
  if (kind_ == Kind::cuda) {
    const InContext scope(device_);
    CUDA(cuMemHostRegister, host, size, CU_MEMHOSTREGISTER_PORTABLE);
  }
#endif
#ifdef SENNIT_HAVE_ROCM
  if (kind_ == Kind::rocm) HSA(hsa_amd_memory_lock, host, size, nullptr, 0, reinterpret_cast<void**>(&host));
#endif
  return host;
}

void Memory::write(std::span<const std::byte> bytes, std::size_t offset) const {
  copy(data_ + offset, bytes.data(), bytes.size());
}

std::vector<std::byte> Memory::read(std::size_t size, std::size_t offset) const {
  std::vector<std::byte> bytes(size);
  copy(bytes.data(), data_ + offset, size);
  return bytes;
}

void Memory::fill(unsigned seed, std::size_t size, std::size_t offset) const {
  write(pattern(seed, size), offset);
}

bool Memory::holds(unsigned seed, std::size_t size, std::size_t offset) const {
  const auto bytes = std::make_unique_for_overwrite<std::byte[]>(size);
  copy(bytes.get(), data_ + offset, size);
  return std::memcmp(bytes.get(), pattern(seed, size).data(), size) == 0;
}

HeldStream::HeldStream(int device)
    : device_(device), flag_(new (std::aligned_alloc(64 * KiB, 64 * KiB)) std::atomic<std::uint32_t>(0)) {
#ifdef SENNIT_HAVE_CUDA
  const InContext scope(device_);
  CUstream stream = nullptr;
  CUDA(cuMemHostRegister, flag_, 64 * KiB, CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP);
  CUDA(cuStreamCreate, &stream, CU_STREAM_NON_BLOCKING);
  CUDA(cuStreamWaitValue32, stream, reinterpret_cast<CUdeviceptr>(flag_), 1, CU_STREAM_WAIT_VALUE_GEQ);
  stream_ = stream;
#endif
}

void HeldStream::copy([[maybe_unused]] void* to, [[maybe_unused]] const void* from,
                      [[maybe_unused]] std::size_t size) const {
#ifdef SENNIT_HAVE_CUDA
  const InContext scope(device_);
  CUDA(cuMemcpyAsync, reinterpret_cast<CUdeviceptr>(to), reinterpret_cast<CUdeviceptr>(from), size,
       static_cast<CUstream>(stream_));
#endif
}

void replace_piece([[maybe_unused]] std::byte* address, [[maybe_unused]] bool again) {
#ifdef SENNIT_HAVE_CUDA
  const InContext scope(0);
  CUDA(cuMemUnmap, reinterpret_cast<CUdeviceptr>(address), piece);
  if (again) map_piece(reinterpret_cast<CUdeviceptr>(address), 0, Flavour::shareable_virtual);
#endif
}

std::span<const std::byte> pattern(unsigned seed, std::size_t size) {
  constexpr std::size_t period = 65521;  // A prime.
  constexpr std::size_t most = 64 * MiB;
  static std::mutex mutex;
  static auto* const bytes = static_cast<std::byte*>(std::malloc(most + 2 * period));
  static std::size_t made = 0;
  if (size > most) throw std::length_error("the pattern is not that long");
  const std::lock_guard lock(mutex);
  // No byte equals its neighbour, so the patterns of successive seeds differ even in a single byte.
  for (std::uint32_t noise = 1, last = 0; made < period; ++made) {
    noise = noise * 1664525 + 1013904223;
    last = (last + 1 + (noise >> 16) % 255) % 256;
    bytes[made] = static_cast<std::byte>(last);
  }
  for (; made < size + period; made += period) std::memcpy(bytes + made, bytes, period);
  return {bytes + seed % period, size};
}

void* current_context([[maybe_unused]] Kind vendor) {
#ifdef SENNIT_HAVE_CUDA
  CUcontext context = nullptr;
  if (vendor == Kind::cuda) CUDA(cuCtxGetCurrent, &context);
  return context;
#else
  return nullptr;
#endif
}

void enter_context([[maybe_unused]] Kind vendor, [[maybe_unused]] int device) {
#ifdef SENNIT_HAVE_CUDA
  if (vendor != Kind::cuda) return;
  CUcontext context = nullptr;
  CUDA(cuDevicePrimaryCtxRetain, &context, device);
  CUDA(cuCtxPushCurrent, context);
#endif
}

}  // namespace sennit::test::gpu
