// What Sennit needs of a GPU vendor. Only files of this layer include it.
//
// A driver lives as long as the process and may be called from any thread. Calls that are not noexcept throw
// an Error that names the vendor's call and its answer.
#pragma once

#include <memory>

#include "base/error.hpp"
#include "memory/gpu/copies.hpp"
#include "memory/gpu/dmabuf.hpp"
#include "memory/gpu/ticket.hpp"

namespace sennit::memory {

class Driver {
 public:
  virtual ~Driver() = default;

  virtual bool locate(const void* address, Placement& placement) noexcept = 0;

  /// Whether the address is host memory that this vendor allocated or pinned.
  virtual bool pinned(const void* address) noexcept = 0;

  virtual int device_count() = 0;
  virtual Placement allocate(int device, std::size_t size) = 0;
  virtual void release(const Placement& placement) noexcept = 0;

  /// Lets all of this vendor's devices copy to and from host memory. Returns the address to copy with.
  virtual std::byte* pin(MutableBytes host, void* context) = 0;
  virtual void unpin(MutableBytes host, void* context) noexcept = 0;
  virtual std::unique_ptr<CopyQueue> open_queue(void* context) = 0;
  /// Lets a queue of `to` read `from`, which is in this process. Throws if it cannot.
  virtual void reach(const Placement& to, const Placement& from) = 0;

  /// The extent around an address of an exportable allocation. Throws if that has been freed.
  virtual Extent extent_at(const Placement& placement, const std::byte* address) = 0;
  virtual IpcHandle export_handle(const Placement& placement) = 0;
  virtual os::Descriptor export_descriptor(const Placement& placement, const Extent& extent) = 0;
  /// Map another process's extent so that a queue of `reader` can read it.
  virtual Placement map_handle(const Placement& reader, const Extent& extent, const IpcHandle& handle) = 0;
  virtual Placement map_descriptor(const Placement& reader, const Extent& extent, int descriptor) = 0;
  virtual void unmap(const Placement& mapping) noexcept = 0;

  virtual Dmabuf export_dmabuf(const Placement& placement, const std::byte* address, std::size_t size) = 0;
  virtual PciAddress pci_address(const Placement& placement) = 0;
  virtual void prepare_for_nic(const Placement& placement) = 0;
  virtual void in_context(const Placement& /*placement*/, const std::function<void()>& call) { call(); }
  virtual void flush_nic_writes(const Placement& placement) = 0;

  /// See memory::wait_for_stream. `context` is that of the memory, or null for pinned host memory.
  virtual void wait_for_stream(void* context, std::uintptr_t stream) = 0;
};

constexpr const char* cuda_library = "libcuda.so.1";
constexpr const char* rocm_library = "libhsa-runtime64.so.1";

/// Whether the node has the device files of that vendor's GPUs. It loads and starts nothing.
bool gpu_is_evident(Kind kind);

/// The placement of memory that is not the host's, and that `driver`, which may be null, cannot move.
Placement unusable(const void* address, Kind kind, Driver* driver) noexcept;
/// locate() for when `driver` gave an error or is null: whatever the processor can read is host memory.
bool place_unreadable(const void* address, Kind kind, Driver* driver, Placement& placement) noexcept;

[[noreturn]] inline void fail_as_freed() {
  fail(Errc::invalid_argument, "the memory was freed after it was registered. Register it again.");
}

/// These throw, saying why, if the library is not there or finds no GPU.
std::unique_ptr<Driver> load_cuda();
std::unique_ptr<Driver> load_rocm();

/// Throws, saying why, if that kind is not available.
Driver& driver_for(Kind kind);

}  // namespace sennit::memory
