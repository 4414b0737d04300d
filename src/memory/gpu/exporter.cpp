#include "memory/gpu/exporter.hpp"

#include <algorithm>
#include <mutex>
#include <random>

#include "memory/gpu/driver.hpp"

namespace sennit::memory {
namespace {

std::uint64_t number(const std::byte* address) { return reinterpret_cast<std::uintptr_t>(address); }

Detour obstacle(const Placement& placement) {
  if (placement.origin == Origin::pinned) return Detour::host_memory;
  if (placement.origin == Origin::managed) return Detour::managed;
  return placement.origin == Origin::pool ? Detour::pool : Detour::not_exportable;
}

}  // namespace

/// An allocation that readers have been told of.
class Share {
 public:
  /// Throws if the driver does not export it.
  Share(Exporter& exporter, const Allocation& shared)
      : allocation(shared),
        header{.share = ShareId{++exporter.last_id_},
               .whole = {number(shared.base), shared.size},
               .allocation = shared.extents[0].buffer,
               .gpu = packed(pci_address(shared.placement).value_or(PciAddress{})),
               .extents = static_cast<std::uint32_t>(shared.extents.size())},
        exporter_(exporter) {
    if (shared.placement.origin == Origin::plain)
      only = shared.placement.driver->export_extent(shared.placement, shared.extents[0]).shared;
    exporter.shares_.emplace(header.share, this);
  }
  Share(const Share&) = delete;
  Share& operator=(const Share&) = delete;

  ~Share() {
    exporter_.shares_.erase(header.share);
    for (Reader reader : readers) {
      try {
        exporter_.recalled_[{reader, header.share}] = {allocation.base, nullptr};
      } catch (const std::bad_alloc&) {
        // Its memory is then freed without waiting for this reader.
      }
      exporter_.recall_(reader, header.share);
    }
  }

  const Allocation& allocation;
  const LayoutHeader header;
  std::optional<SharedExtent> only;  ///< Of plain memory, whose handle can be used again.
  std::vector<Reader> readers;

 private:
  Exporter& exporter_;
};

ProcessToken this_process() {
  static std::atomic<std::uint64_t> token{0};
  static std::atomic<std::uint32_t> generation{0};
  static std::mutex mutex;
  if (token.load() == 0 || generation.load() != os::fork_generation()) {
    const std::lock_guard lock(mutex);
    if (token.load() == 0 || generation.load() != os::fork_generation()) {
      std::random_device source;
      token.store(std::uniform_int_distribution<std::uint64_t>(1)(source));
      generation.store(os::fork_generation());
    }
  }
  return ProcessToken{token.load()};
}

std::size_t Exporter::refuse(Detour detour, MutableBytes ticket) {
  store(ticket.data(), TicketHeader{.detour = detour, .process = this_process()});
  return sizeof(TicketHeader);
}

std::size_t Exporter::write(Reader reader, Pieces& pieces, bool more, MutableBytes ticket) {
  TicketHeader header{.more = more, .process = this_process()};
  std::byte* at = ticket.data() + sizeof header;
  const std::byte* const end = ticket.data() + ticket.size();
  const Allocation* granted = nullptr;
  Grant current;
  std::byte* current_at = nullptr;
  while (pieces.left() > 0 && end - at >= std::ptrdiff_t{sizeof(Grant) + sizeof(Span)}) {
    const Piece piece = pieces.peek(SIZE_MAX);
    if (piece.allocation == nullptr) {
      if (granted == nullptr) return refuse(Detour::host_memory, ticket);
      break;
    }
    if (piece.allocation != granted) {
      if (granted != nullptr) store(current_at, current);
      current = grant(reader, *piece.allocation);
      if (granted == nullptr && current.share != ShareId::none && piece.allocation->share->only) {
        header.has_layout = 1;
        at = store(store(at, piece.allocation->share->header), *piece.allocation->share->only);
      }
      granted = piece.allocation;
      current_at = std::exchange(at, at + sizeof(Grant));
    }
    at = store(at, Span{number(piece.address), piece.size});
    ++current.spans;
    pieces.skip(piece.size);
  }
  if (granted != nullptr) store(current_at, current);
  store(ticket.data(), header);
  return static_cast<std::size_t>(at - ticket.data());
}

Grant Exporter::grant(Reader reader, Allocation& allocation) {
  const Placement& placement = allocation.placement;
  const Grant local{.kind = placement.kind, .detour = obstacle(placement)};
  if (reader == nullptr || !placement.exportable) return local;
  try {
    if (!allocation.share) allocation.share = std::make_shared<Share>(*this, allocation);
  } catch (const Error&) {
    return local;  // The bytes can still be staged. If the driver is broken, staging reports the error.
  }
  std::vector<Reader>& readers = allocation.share->readers;
  if (std::ranges::find(readers, reader) == readers.end()) readers.push_back(reader);
  return {.share = allocation.share->header.share, .kind = placement.kind};
}

Bytes Exporter::describe(Reader reader, ShareId id, std::uint32_t first, const Lend& lend, Layout& room) {
  const auto found = shares_.find(id);
  const Share* share = found == shares_.end() ? nullptr : found->second;
  if (share != nullptr && std::ranges::count(share->readers, reader) == 0) share = nullptr;
  LayoutHeader header = share != nullptr ? share->header : LayoutHeader{.share = id};
  header.first = first;
  std::byte* at = room.data() + sizeof header;
  for (std::size_t index = first; index < header.extents && index - first < most_extents; ++index) {
    const Placement& placement = share->allocation.placement;
    ExportedExtent extent;
    try {
      extent = share->only ? ExportedExtent{*share->only, {}}
                           : placement.driver->export_extent(placement, share->allocation.extents[index]);
    } catch (const Error&) {
      if (index == first) header.extents = 0;
      break;
    }
    if (extent.shared.method == SharedExtent::Method::descriptor) {
      const std::optional<std::uint32_t> loan = lend(extent.descriptor.get());
      if (!loan) break;
      extent.shared.loan = *loan;
    }
    at = store(at, extent.shared);
  }
  store(room.data(), header);
  return {room.data(), at};
}

void Exporter::on_unmapped(Reader reader, ShareId id) noexcept { recalled_.erase({reader, id}); }

void Exporter::dispose(DeviceMemory memory) noexcept try {
  if (recalled_.empty()) return;
  const auto kept = std::make_shared<DeviceMemory>(std::move(memory));
  for (auto& [key, recalled] : recalled_) {
    if (recalled.base == kept->data()) recalled.memory = kept;
  }
} catch (const std::bad_alloc&) {
  // It is freed at once.
}

void Exporter::forget(Reader reader) noexcept {
  const auto ended = [&](Reader one) { return reader == nullptr || one == reader; };
  for (const auto& [id, share] : shares_) std::erase_if(share->readers, ended);
  std::erase_if(recalled_, [&](const auto& entry) { return ended(entry.first.first); });
}

}  // namespace sennit::memory
