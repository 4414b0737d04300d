// Device memory as a program sees it, for any suite: it goes through the vendor's own API and not through
// Sennit. It runs against the doubles, or against the real drivers if SENNIT_TEST_REAL_GPU is set.
#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <vector>

#include "memory/placement.hpp"

namespace sennit::test::gpu {

using memory::Kind;

bool real();

/// The vendors that this build has headers for.
std::vector<Kind> vendors();

/// Loads and starts a vendor's library, which must happen before Sennit looks for it. Returns the number of
/// devices, which is 0 if the real library is missing. A process that has called this must not fork.
int start(Kind vendor);

/// By its path among the doubles, which SENNIT_TEST_DOUBLES may have moved. Null if it cannot be loaded.
void* load_double(const char* path);

/// Switches and counters of a vendor's double. With a real driver they read 0 and setting them does nothing.
///
///   peer_access, dmabuf, batch, jit, imex     switches, all 1 at first
///   interpret               CUDA: kernels run instruction by instruction
///   capturing               CUDA: every stream is capturing a graph
///   hidden_owner            ROCm: memory has no owner, as when ROCR_VISIBLE_DEVICES hides its GPU
///   attach_milliseconds     ROCm: how long a mapping takes
///   fail_FUNCTION = N       the Nth call from now fails, or with -1 every call
///   FUNCTION                how often it has been called; the symbol, or "landing" for a copy's end
///   calls                   of all functions
///   classifications         how often a pointer's kind has been asked
///   copying_device          ROCm: whose engine ran the last copy
///   staged_copies, device_copies, running_copies, most_running_copies, batches, pinned_bytes
///   mappings, most_mappings, mappings_made, freed, freed_while_mapped
///
/// Each double exports them as gpu_double_get and gpu_double_set, and exports gpu_double_dma for a NIC's
/// double.
long get(Kind vendor, const char* name);
void set(Kind vendor, const char* name, long value);

/// All but `plain` are CUDA's. Virtual memory is made of pieces of 2 MiB.
enum class Flavour { plain, managed, pool, shareable_virtual, private_virtual, fabric_virtual };

/// An allocation of any kind, host memory included. Its calls leave the thread's CUDA context as it was.
class Memory {
 public:
  Memory(Kind kind, std::size_t size, int device = 0, Flavour flavour = Flavour::plain);
  Memory(const Memory&) = delete;
  Memory& operator=(const Memory&) = delete;
  ~Memory();  // NOLINT(bugprone-exception-escape)

  [[nodiscard]] std::byte* data() const { return data_; }
  [[nodiscard]] std::size_t size() const { return size_; }

  void write(std::span<const std::byte> bytes, std::size_t offset = 0) const;
  [[nodiscard]] std::vector<std::byte> read(std::size_t size, std::size_t offset = 0) const;

  /// Writes, or looks for, the pattern with that seed.
  void fill(unsigned seed, std::size_t size, std::size_t offset = 0) const;
  [[nodiscard]] bool holds(unsigned seed, std::size_t size, std::size_t offset = 0) const;

  /// The vendor's plain copy on this memory's device, `times` times over. It returns when the last has
  /// landed.
  void copy(void* to, const void* from, std::size_t size, int times = 1) const;
  /// Pins host memory for good, and returns the address to copy with.
  std::byte* pin(std::byte* host, std::size_t size) const;

 private:
  Kind kind_;
  int device_;
  Flavour flavour_;
  std::size_t size_;
  std::byte* data_ = nullptr;
};

/// A CUDA stream of the program's. Its work waits until release(), as if behind a long kernel.
class HeldStream {
 public:
  explicit HeldStream(int device = 0);

  [[nodiscard]] std::uintptr_t handle() const { return reinterpret_cast<std::uintptr_t>(stream_); }
  void copy(void* to, const void* from, std::size_t size) const;
  void release() const { flag_->store(1); }

 private:
  int device_;
  void* stream_ = nullptr;
  std::atomic<std::uint32_t>* flag_;  ///< Pinned, and kept for good like the stream.
};

/// Unmaps the piece of virtual memory at that address, and with `again` maps fresh memory there.
void replace_piece(std::byte* address, bool again);

/// Bytes that differ with the seed, and do not repeat at any power of two. At most 64 MiB.
std::span<const std::byte> pattern(unsigned seed, std::size_t size);

/// The thread's current CUDA context; null for none, or for another vendor.
void* current_context(Kind vendor);
/// Makes a device's primary context current for the rest of the thread's life.
void enter_context(Kind vendor, int device);

}  // namespace sennit::test::gpu
