// Which vendors' back ends this process has, and which of them a pointer belongs to.
#include <algorithm>
#include <array>
#include <mutex>

#include "memory/gpu/driver.hpp"
#include "memory/gpu/host_check.hpp"
#include "memory/gpu/library.hpp"

namespace sennit::memory {
namespace {

struct Backend {
  Kind kind;
  const char* library;
  /// Never destroyed: the vendor's library may have shut down before our destructors would run.
  std::atomic<Driver*> driver{nullptr};
  /// The node has such a GPU, but the back end did not load.
  std::atomic<bool> missing{false};
  /// Whether the program had loaded the vendor's library when Library::loads() was `loads_seen`.
  std::atomic<bool> library_in_use{false};
  std::atomic<std::uint64_t> loads_seen{0};
};

std::array<Backend, 2> backends{{{Kind::cuda, cuda_library}, {Kind::rocm, rocm_library}}};

Backend& backend_of(Kind kind) { return backends[kind == Kind::cuda ? 0 : 1]; }

std::unique_ptr<Driver> load_driver(Kind kind) {
#ifdef SENNIT_HAVE_CUDA
  if (kind == Kind::cuda) return load_cuda();
#endif
#ifdef SENNIT_HAVE_ROCM
  if (kind == Kind::rocm) return load_rocm();
#endif
  fail(Errc::unsupported, "this build of Sennit leaves {} out. Rebuild it with the vendor's headers.",
       name(kind));
}

bool try_to_load(Kind kind) noexcept try {
  driver_for(kind);
  return true;
} catch (const std::exception&) {
  return false;  // describe_devices gives the reason to whoever asks.
}

/// A program may bring the vendor's library with it, as PyTorch does for ROCm, and load it at any time.
void notice_new_libraries(Backend& backend) {
  const std::uint64_t loads = Library::loads();
  if (loads == backend.loads_seen.load()) return;
  if (!backend.library_in_use.load() && Library::loaded(backend.library)) {
    try_to_load(backend.kind);
    backend.library_in_use.store(true);
  }
  backend.loads_seen.store(loads);
}

bool ask_driver(const Backend& backend, const void* address, Placement& placement) {
  Driver* driver = backend.driver.load(std::memory_order_acquire);
  return driver != nullptr && driver->locate(address, placement);
}

/// For a back end that the program's own library has only now made loadable.
bool ask_late_driver(Backend& backend, const void* address, Placement& placement) {
  if (!backend.missing.load(std::memory_order_relaxed) || available(backend.kind)) return false;
  notice_new_libraries(backend);
  return ask_driver(backend, address, placement);
}

/// Device memory that no driver admits to shows only in that the processor cannot read it.
bool place_unclaimed(const void* address, Placement& placement) {
  for (const Backend& backend : backends) {
    const bool unanswered = backend.missing.load(std::memory_order_relaxed) && !available(backend.kind);
    if (unanswered && place_unreadable(address, backend.kind, nullptr, placement)) return true;
  }
  // CUDA knows all of its memory, so there the check only catches a bad pointer, and need not be exact.
  if (available(Kind::rocm)) return place_unreadable(address, Kind::rocm, nullptr, placement);
  return available(Kind::cuda) && !lately_readable(address) &&
         place_unreadable(address, Kind::cuda, nullptr, placement);
}

}  // namespace

bool gpu_is_evident(Kind kind) {
  return kind == Kind::cuda ? any_file_exists({"/dev/nvidiactl", "/dev/nvgpu"})
                            : any_file_exists({"/dev/kfd"});
}

Driver& driver_for(Kind kind) {
  if (kind == Kind::host) fail(Errc::invalid_argument, "host memory has no GPU driver. Name CUDA or ROCm.");
  Backend& backend = backend_of(kind);
  if (Driver* driver = backend.driver.load(std::memory_order_acquire)) return *driver;
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  if (backend.driver.load() == nullptr) backend.driver.store(load_driver(kind).release());
  detail::devices_present.store(true);
  return *backend.driver.load();
}

void discover_devices() noexcept {
  for (Backend& backend : backends) {
    // Under WSL, /dev/dxg stands for a GPU of any vendor.
    const bool missing =
        !try_to_load(backend.kind) && (gpu_is_evident(backend.kind) || any_file_exists({"/dev/dxg"}));
    backend.missing.store(missing);
    if (missing) detail::devices_present.store(true);
  }
}

bool available(Kind kind) noexcept { return kind == Kind::host || backend_of(kind).driver.load() != nullptr; }

std::string describe_devices(Kind kind) {
  try {
    const int count = driver_for(kind).device_count();
    return fmt::format("{} device{}", count, count == 1 ? "" : "s");
  } catch (const Error& error) {
    return error.what();
  }
}

bool locate(const void* address, Placement& placement) noexcept {
  if (in_heap(address)) return false;
  return std::ranges::any_of(backends,
                             [&](Backend& each) {
                               return ask_driver(each, address, placement) ||
                                      ask_late_driver(each, address, placement);
                             }) ||
         place_unclaimed(address, placement);
}

}  // namespace sennit::memory
