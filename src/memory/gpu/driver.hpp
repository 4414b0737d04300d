// What Sennit needs of a GPU vendor. Only files of this layer include it.
//
// A driver lives as long as the process and may be called from any thread. Calls that are not noexcept throw
// an Error that names the vendor's call and its answer.
#pragma once

#include <memory>

#include "base/error.hpp"
#include "memory/gpu/arrays.hpp"
#include "memory/gpu/atlas.hpp"
#include "memory/gpu/copies.hpp"
#include "memory/gpu/dmabuf.hpp"
#include "memory/gpu/ticket.hpp"

namespace sennit::memory {

/// Host memory that a vendor has allocated or pinned. Its context is null if no device is known to reach it.
struct Pinned {
  Placement placement;
  std::ptrdiff_t shift = 0;  ///< What a device adds to its addresses.
};

struct ExportedExtent {
  SharedExtent shared;
  os::Descriptor descriptor;
};

/// Another process's share, with its extents side by side. Its end unmaps it.
class Mapping {
 public:
  virtual ~Mapping() = default;
  /// The sizes come from the peer, and a copy past the real end would read other memory, so they are checked.
  virtual void add(const SharedExtent& extent, int descriptor) = 0;
  /// After the last extent.
  virtual Placement finish() = 0;
};

class Driver {
 public:
  virtual ~Driver() = default;

  virtual bool locate(const void* address, Placement& placement) noexcept = 0;

  virtual std::optional<Pinned> pinned(const void* address) noexcept = 0;

  virtual int device_count() = 0;
  virtual Placement allocate(int device, std::size_t size) = 0;
  virtual void release(const Placement& placement) noexcept = 0;

  /// Lets all of this vendor's devices copy to and from host memory. Returns the address to copy with.
  virtual std::byte* pin(MutableBytes host, void* context) = 0;
  virtual void unpin(MutableBytes host, void* context) noexcept = 0;
  virtual std::unique_ptr<CopyQueue> open_queue(const Route& route) = 0;
  /// Readies two contexts for copies between `to` and those extents of `from`. Throws if it cannot.
  virtual void reach(const Placement& to, const Placement& from, std::span<const Extent> extents) = 0;

  /// The handle of virtual memory that is mapped at the address, if one is.
  virtual std::optional<Extent> mapping_at(const Placement& /*placement*/,
                                           const std::byte* /*address*/) noexcept {
    return std::nullopt;
  }
  /// Whether that memory is still at its address. `exactly` is for memory that a peer may have mapped.
  virtual bool unchanged(const Placement& placement, const Extent& extent, bool exactly) noexcept = 0;
  virtual ExportedExtent export_extent(const Placement& placement, const Extent& extent) = 0;
  /// For copies to `reader`. A plain share has one extent, which is mapped by its handle.
  virtual std::unique_ptr<Mapping> open_mapping(const Placement& reader, const LayoutHeader& layout,
                                                bool plain) = 0;

  virtual Dmabuf export_dmabuf(const Placement& placement, const std::byte* address, std::size_t size) = 0;
  virtual PciAddress pci_address(const Placement& placement) = 0;
  virtual void prepare_for_nic(const Placement& placement) = 0;
  virtual void in_context(const Placement& /*placement*/, const std::function<void()>& call) { call(); }
  virtual void flush_nic_writes(const Placement& placement) = 0;

  /// See memory::mark_stream.
  virtual std::unique_ptr<StreamMark> mark_stream(const Placement& placement, std::uintptr_t stream) = 0;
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

[[noreturn]] inline void fail_as_capturing() {
  fail(Errc::unsupported,
       "cannot wait for a stream that is capturing a graph. Post after the capture has ended.");
}

/// These throw, saying why, if the library is not there or finds no GPU.
std::unique_ptr<Driver> load_cuda();
std::unique_ptr<Driver> load_rocm();

/// Throws, saying why, if that kind is not available.
Driver& driver_for(Kind kind);

}  // namespace sennit::memory
