// What a link needs to let a NIC reach device memory. Its users link sennit_os.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>

#include "memory/placement.hpp"
#include "os/descriptor.hpp"

namespace sennit::memory {

struct Dmabuf {
  os::Descriptor descriptor;  ///< May be closed once the NIC has registered it.
  std::uint64_t offset = 0;   ///< Of the range's first byte within the dmabuf.
};

/// Nothing if the driver, the device or the allocation cannot do it, or the range leaves the allocation.
std::optional<Dmabuf> export_dmabuf(const Placement& placement, const void* address,
                                    std::size_t size) noexcept;

/// Call before registering with a NIC, by dmabuf or by address: the program's blocking copies into the
/// allocation then really end before they return. False if a NIC must not be given this memory.
bool prepare_for_nic(const Placement& placement) noexcept;

/// Makes a call with the allocation's context current. Some providers ask the driver when they register.
void in_context(const Placement& placement, const std::function<void()>& call);

/// Throws if a plain allocation has been freed, even if another has taken its address.
void require_unfreed(const Placement& placement);

/// Call after a NIC has written to the allocation and before reporting that: makes the GPU see the bytes.
bool flush_nic_writes(const Placement& placement) noexcept;

struct PciAddress {
  std::uint16_t domain = 0;
  std::uint8_t bus = 0;
  std::uint8_t device = 0;
  std::uint8_t function = 0;
};

inline std::uint32_t packed(PciAddress address) {
  return std::uint32_t{address.domain} << 16 | address.bus << 8 | address.device << 3 | address.function;
}

/// Of the GPU that holds the allocation, for choosing the nearest NIC.
std::optional<PciAddress> pci_address(const Placement& placement) noexcept;

}  // namespace sennit::memory
