#include "memory/placement.hpp"

#include <algorithm>

#include "memory/gpu/driver.hpp"
#include "memory/gpu/host_check.hpp"

namespace sennit::memory {

// Not inline, since a front end's library would then have a copy of its own.
constinit const Placement host_memory{};
constinit std::atomic<bool> detail::devices_present{false};

std::string_view name(Kind kind) {
  return kind == Kind::cuda ? "CUDA" : kind == Kind::rocm ? "ROCm" : "host";
}

bool Placement::holds(Segments segments) const {
  return std::ranges::all_of(segments, [&](const iovec& segment) {
    return segment.iov_len == 0 || holds(segment.iov_base, segment.iov_len);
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
  if (!on_device) return placement;
  if (placement.origin == Origin::mistaken) throw mistake(placement);
  extents_under(placement, static_cast<std::byte*>(address), size);
  // On the caller's thread, since doing this from the data path can deadlock with the program's CUDA calls.
  if (placement.origin == Origin::virtual_memory) prepare_for_nic(placement);
  return placement;
}

Placement unusable(const void* address, Kind kind, Driver* driver) noexcept {
  return {.kind = kind,
          .origin = Origin::mistaken,
          .driver = driver,
          .base = static_cast<std::byte*>(const_cast<void*>(address))};
}

bool place_unreadable(const void* address, Kind kind, Driver* driver, Placement& placement) noexcept {
  if (readable(address)) return false;
  placement = unusable(address, kind, driver);
  return true;
}

Error mistake(const Placement& placement) {
  if (placement.driver != nullptr) {
    return make_error(Errc::device,
                      "the {} driver failed when asked about the buffer at {}, which is not host memory. "
                      "`dmesg` shows GPU faults.",
                      name(placement.kind), static_cast<const void*>(placement.base));
  }
  if (!available(placement.kind)) {
    return make_error(
        Errc::unsupported, "the buffer at {} is not host memory, and {} memory is out of reach: {}",
        static_cast<const void*>(placement.base), name(placement.kind), describe_devices(placement.kind));
  }
  Placement actual;
  if (locate(placement.base, actual) && actual.origin == Origin::mistaken) {
    return make_error(
        Errc::unsupported,
        "the buffer at {} is not host memory, and the {} driver knows no GPU of this process that holds it. "
        "Check that it is still allocated and that its GPU is visible. Memory from hipMemMap, or from a "
        "second "
        "copy of the vendor's library, must be copied to plain device memory first.",
        static_cast<const void*>(placement.base), name(placement.kind));
  }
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

void require_unfreed(const Placement& placement) {
  if (placement.origin == Origin::plain &&
      !placement.driver->unchanged(placement, {placement.base, placement.size, placement.allocation},
                                   false)) {
    fail_as_freed();
  }
}

bool flush_nic_writes(const Placement& placement) noexcept try {
  placement.driver->flush_nic_writes(placement);
  return true;
} catch (const std::exception&) {
  return false;
}

}  // namespace sennit::memory
