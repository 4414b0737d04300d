// What is known of a piece of device memory, and how that is found out.
//
// Every answer here is the same on every thread, and no call changes the caller's current CUDA context.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

#include "base/error.hpp"
#include "memory/buffer.hpp"

namespace sennit::memory {

class Driver;

/// The values travel on the wire, so they never change.
enum class Kind : std::uint8_t { host = 0, cuda = 1, rocm = 2 };

/// "host", "CUDA" or "ROCm".
std::string_view name(Kind kind);

/// How an allocation was made, which decides who else can reach it.
enum class Origin : std::uint8_t {
  plain,           ///< cuMemAlloc or an HSA pool. Other processes map it by a handle.
  virtual_memory,  ///< cuMemCreate. Other processes map it if it was made for that.
  managed,
  pool,     ///< cuMemAllocAsync.
  foreign,  ///< Mapped from another process or another API.
  /// Whatever uses it fails, for the reason that mistake() gives: it was registered as the wrong kind, or its
  /// vendor's driver failed or is missing.
  mistaken,
  pinned,  ///< Host memory that the vendor has pinned, as one end of a copy. locate() never gives it.
};

/// One allocation. It is a plain value that owns nothing.
///
/// A Buffer has the placement of its first device segment. Its other segments may be anywhere, even in host
/// memory, so test holds() before treating a list of segments as one allocation.
struct Placement {
  Kind kind = Kind::host;
  Origin origin = Origin::plain;
  bool exportable = false;  ///< To other processes on this host.
  bool dmabuf = false;      ///< export_dmabuf can be expected to work.
  int device = 0;           ///< The vendor's ordinal in this process.
  Driver* driver = nullptr;
  void* context = nullptr;  ///< The CUDA context or HSA agent in which all work on this memory is done.
  std::byte* base = nullptr;
  std::size_t size = 0;
  std::uint64_t allocation = 0;  ///< Differs for a later allocation at the same address.

  [[nodiscard]] bool holds(const void* address, std::size_t length) const {
    const std::uintptr_t offset =
        reinterpret_cast<std::uintptr_t>(address) - reinterpret_cast<std::uintptr_t>(base);
    return offset <= size && length <= size - offset;
  }
  [[nodiscard]] bool holds(Segments segments) const;
};

/// Stands for "host memory, and nobody need ask again".
extern const Placement host_memory;

/// Looks for the vendors' libraries. Call it when an endpoint opens; it is cheap from the second time on.
void discover_devices() noexcept;

/// Whether memory of that kind can be used here, after discover_devices().
bool available(Kind kind) noexcept;
/// For people: what was found of that kind, or why nothing was. It starts the vendor's driver.
std::string describe_devices(Kind kind);

namespace detail {
extern std::atomic<bool> devices_present;
}

/// Whether any pointer may be device memory, even if no back end is available to move it.
/// The one test that a node with no GPU pays for each message.
inline bool devices_present() { return detail::devices_present.load(std::memory_order_relaxed); }

/// True, with `placement` filled in, if the address is device memory. Pinned host memory is host memory.
bool locate(const void* address, Placement& placement) noexcept;
/// The same for the first segment that is device memory.
bool locate(Segments segments, Placement& placement) noexcept;

/// What a region keeps. `claimed` is the kind that the program named, if any. Throws if that kind is not
/// available, or if the range leaves its allocation or has a hole.
Placement place_region(void* address, std::size_t size, Kind claimed = Kind::host);
/// The error for using memory whose origin is `mistaken`.
Error mistake(const Placement& placement);

}  // namespace sennit::memory
