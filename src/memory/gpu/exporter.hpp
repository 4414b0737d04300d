// The source's end of tickets: which of an endpoint's memory its peers may have mapped.
#pragma once

#include <functional>

#include "memory/gpu/atlas.hpp"
#include "memory/gpu/device_memory.hpp"
#include "memory/gpu/ticket.hpp"

namespace sennit::memory {

/// The user's name for a peer.
using Reader = void*;

/// Hands a copy of a descriptor to the sink, and returns the number that it is collected by.
using Lend = std::function<std::optional<std::uint32_t>(int descriptor)>;

/// It must outlive the allocations that it has shared.
class Exporter {
 public:
  using Layout = std::array<std::byte, sizeof(LayoutHeader) + most_extents * sizeof(SharedExtent)>;

  /// `recall` tells a reader to unmap a share, and must not throw. The answer goes to on_unmapped().
  explicit Exporter(std::function<void(Reader, ShareId)> recall) : recall_(std::move(recall)) {}
  Exporter(const Exporter&) = delete;
  Exporter& operator=(const Exporter&) = delete;

  /// Covers the next pieces, and returns the ticket's size. A reader in this process is given as null. Throws
  /// if the buffer is not valid.
  std::size_t write(Reader reader, Pieces& pieces, bool more, MutableBytes ticket);
  /// A ticket that only says why there is none.
  static std::size_t refuse(Detour detour, MutableBytes ticket);
  /// The layout from that extent on. It has fewer extents, or none, if descriptors cannot be lent just now.
  Bytes describe(Reader reader, ShareId id, std::uint32_t first, const Lend& lend, Layout& room);

  void on_unmapped(Reader reader, ShareId id) noexcept;
  /// Frees it once no reader has it mapped, since CUDA leaves an earlier free undefined.
  void dispose(DeviceMemory memory) noexcept;
  /// The reader has ended. With null, all have.
  void forget(Reader reader) noexcept;

 private:
  friend class Share;

  /// A share that a reader has yet to unmap.
  struct Recalled {
    const std::byte* base;
    std::shared_ptr<DeviceMemory> memory;
  };

  Grant grant(Reader reader, Allocation& allocation);

  std::function<void(Reader, ShareId)> recall_;
  std::uint64_t last_id_ = 0;
  std::unordered_map<ShareId, Share*> shares_;
  std::map<std::pair<Reader, ShareId>, Recalled> recalled_;
};

}  // namespace sennit::memory
