#pragma once

#include <utility>

#include "memory/placement.hpp"

namespace sennit::memory {

/// Device memory that Sennit allocated. It keeps its placement, so the driver is not asked again.
class DeviceMemory {
 public:
  DeviceMemory() = default;
  /// Throws if the kind or the device is not there, or the device is out of memory.
  DeviceMemory(Kind kind, int device, std::size_t size);
  DeviceMemory(DeviceMemory&& other) noexcept : placement_(std::exchange(other.placement_, {})) {}
  DeviceMemory& operator=(DeviceMemory&& other) noexcept {
    std::swap(placement_, other.placement_);
    return *this;
  }
  ~DeviceMemory();

  [[nodiscard]] std::byte* data() const { return placement_.base; }
  [[nodiscard]] const Placement& placement() const { return placement_; }

 private:
  Placement placement_;
};

}  // namespace sennit::memory
