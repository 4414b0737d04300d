#include "memory/placement.hpp"

#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <mutex>

#include "memory/gpu/driver.hpp"
#include "os/process.hpp"

namespace sennit::memory {
namespace {

// Drivers are never destroyed: the vendor's library may have shut down before our destructors would run.
std::array<std::atomic<Driver*>, 2> drivers{};

std::atomic<Driver*>& slot(Kind kind) { return drivers[kind == Kind::cuda ? 0 : 1]; }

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

}  // namespace

std::string_view name(Kind kind) {
  return kind == Kind::cuda ? "CUDA" : kind == Kind::rocm ? "ROCm" : "host";
}

bool Placement::holds(Segments segments) const {
  return std::ranges::all_of(segments, [&](const iovec& segment) {
    return segment.iov_len == 0 || holds(segment.iov_base, segment.iov_len);
  });
}

Driver& driver_for(Kind kind) {
  if (kind == Kind::host) fail(Errc::invalid_argument, "host memory has no GPU driver. Name CUDA or ROCm.");
  if (Driver* driver = slot(kind).load(std::memory_order_acquire)) return *driver;
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  if (slot(kind).load() == nullptr) slot(kind).store(load_driver(kind).release());
  detail::devices_present.store(true);
  return *slot(kind).load();
}

void discover_devices() noexcept {
  for (const Kind kind : {Kind::cuda, Kind::rocm}) {
    try {
      driver_for(kind);
    } catch (const std::exception&) {
      // Most nodes lack one or both; describe_devices gives the reason to whoever asks.
    }
  }
}

bool available(Kind kind) noexcept { return kind == Kind::host || slot(kind).load() != nullptr; }

std::string describe_devices(Kind kind) {
  try {
    const int count = driver_for(kind).device_count();
    return fmt::format("{} device{}", count, count == 1 ? "" : "s");
  } catch (const Error& error) {
    return error.what();
  }
}

bool locate(const void* address, Placement& placement) noexcept {
  return std::ranges::any_of(drivers, [&](const std::atomic<Driver*>& entry) {
    Driver* driver = entry.load(std::memory_order_acquire);
    return driver != nullptr && driver->locate(address, placement);
  });
}

bool locate(Segments segments, Placement& placement) noexcept {
  return std::ranges::any_of(segments, [&](const iovec& segment) {
    return segment.iov_len > 0 && locate(segment.iov_base, placement);
  });
}

Placement place_region(void* address, std::size_t size, Kind claimed) {
  Driver* vendor = claimed == Kind::host ? nullptr : &driver_for(claimed);
  // A region from the null pointer stands for the whole address space, so it says nothing about any buffer.
  if (address == nullptr || size == 0) return {};
  Placement placement{.base = static_cast<std::byte*>(address), .size = size};
  const bool on_device = devices_present() && locate(address, placement);
  if (vendor != nullptr && placement.kind != claimed && !vendor->pinned(address)) {
    return {
        .kind = claimed, .origin = Origin::mistaken, .base = static_cast<std::byte*>(address), .size = size};
  }
  if (on_device) {
    const iovec range{address, size};
    Pieces({{&range, 1}, size, &placement}).peek(size);
  }
  return placement;
}

bool Driver::place_unanswered(const void* address, Kind kind, Placement& placement) noexcept {
  std::byte first{};
  const iovec probed{const_cast<void*>(address), 1};
  if (os::read_process(getpid(), {&first, 1}, &probed) != -EFAULT) return false;
  placement = {.kind = kind,
               .origin = Origin::mistaken,
               .driver = this,
               .base = static_cast<std::byte*>(probed.iov_base)};
  return true;
}

Error mistake(const Placement& placement) {
  if (placement.driver != nullptr) {
    return make_error(Errc::device,
                      "the {} driver failed when asked about the buffer at {}, which is not host memory. "
                      "`dmesg` shows GPU faults.",
                      name(placement.kind), static_cast<const void*>(placement.base));
  }
  Placement actual;
  locate(placement.base, actual);
  return make_error(
      Errc::invalid_argument,
      "the buffer at {} was registered as {} memory, but it is {} memory. Name that kind, or none.",
      static_cast<const void*>(placement.base), name(placement.kind), name(actual.kind));
}

std::optional<Dmabuf> export_dmabuf(const Placement& placement, const void* address,
                                    std::size_t size) noexcept try {
  if (!placement.dmabuf || size == 0 || !placement.holds(address, size)) return std::nullopt;
  return placement.driver->export_dmabuf(placement, static_cast<const std::byte*>(address), size);
} catch (const std::exception&) {
  return std::nullopt;
}

std::optional<PciAddress> pci_address(const Placement& placement) noexcept try {
  return placement.driver->pci_address(placement);
} catch (const std::exception&) {
  return std::nullopt;
}

bool prepare_for_nic(const Placement& placement) noexcept try {
  if (placement.origin == Origin::managed || placement.origin == Origin::pool) return false;
  placement.driver->prepare_for_nic(placement);
  return true;
} catch (const std::exception&) {
  return false;
}

void in_context(const Placement& placement, const std::function<void()>& call) {
  placement.driver->in_context(placement, call);
}

void require_unfreed(const Placement& placement) { placement.driver->extent_at(placement, placement.base); }

bool flush_nic_writes(const Placement& placement) noexcept try {
  placement.driver->flush_nic_writes(placement);
  return true;
} catch (const std::exception&) {
  return false;
}

}  // namespace sennit::memory
