#include "memory/gpu/device_memory.hpp"

#include <algorithm>

#include "memory/gpu/driver.hpp"

namespace sennit::memory {

DeviceMemory::DeviceMemory(Kind kind, int device, std::size_t size) {
  Driver& driver = driver_for(kind);
  const int count = driver.device_count();
  if (device < 0 || device >= count) {
    fail(Errc::invalid_argument, "there is no {} device {}. This process sees {}, numbered from 0.",
         name(kind), device, count);
  }
  placement_ = driver.allocate(device, std::max<std::size_t>(size, 1));
}

DeviceMemory::~DeviceMemory() {
  if (placement_.driver != nullptr) placement_.driver->release(placement_);
}

}  // namespace sennit::memory
