#include "memory/gpu/ticket.hpp"

#include <mutex>
#include <random>

#include "memory/gpu/driver.hpp"

namespace sennit::memory {
namespace {

std::uint64_t number(const std::byte* address) { return reinterpret_cast<std::uintptr_t>(address); }

Detour obstacle(const Placement& placement) {
  if (placement.exportable) return Detour::none;
  if (placement.origin == Origin::managed) return Detour::managed;
  return placement.origin == Origin::pool ? Detour::pool : Detour::not_exportable;
}

}  // namespace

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

std::size_t Exporter::write(const Buffer& buffer, std::size_t position, const Lend& lend,
                            MutableBytes ticket) {
  Pieces pieces(buffer);
  pieces.seek(position);
  std::size_t used = refuse(Detour::none, ticket);
  Grant current;
  std::byte* current_at = nullptr;
  while (pieces.left() > 0 && ticket.size() - used >= sizeof(Span)) {
    const Piece piece = pieces.peek(SIZE_MAX);
    if (piece.placement == nullptr) return current_at != nullptr ? used : refuse(Detour::host_memory, ticket);
    if (number(piece.address) - current.extent.address >= current.extent.size || current.spans == UINT8_MAX) {
      if (ticket.size() - used < sizeof(Grant) + sizeof(Span)) break;
      current = grant(piece, lend);
      current_at = ticket.data() + used;
      used += sizeof(Grant);
    }
    const std::uint64_t offset = number(piece.address) - current.extent.address;
    const Span span{offset, std::min<std::uint64_t>(piece.size, current.extent.size - offset)};
    store(ticket.data() + used, span);
    used += sizeof(Span);
    ++current.spans;
    store(current_at, current);
    pieces.skip(span.size);
  }
  return used;
}

Grant Exporter::grant(const Piece& piece, const Lend& lend) {
  const Placement& placement = *piece.placement;
  const Grant local{.extent = {number(piece.address), piece.size},
                    .kind = placement.kind,
                    .detour = placement.exportable ? Detour::not_exportable : obstacle(placement)};
  if (!placement.exportable) return local;
  try {
    Driver& driver = *placement.driver;
    Grant grant{.extent = driver.extent_at(placement, piece.address), .kind = placement.kind};
    if (number(piece.address) - grant.extent.address >= grant.extent.size) return local;
    if (placement.origin == Origin::plain) {
      Exported& known = exported_[grant.extent.allocation % exported_.size()];
      if (known.driver != &driver || known.extent != grant.extent) {
        known = {&driver, grant.extent, driver.export_handle(placement)};
      }
      grant.method = Grant::Method::handle;
      grant.handle = known.handle;
    } else if (!lend) {
      grant.method = Grant::Method::on_request;
    } else {
      const std::optional<std::uint32_t> loan = lend(driver.export_descriptor(placement, grant.extent).get());
      if (!loan) return local;
      grant.method = Grant::Method::descriptor;
      grant.loan = *loan;
    }
    return grant;
  } catch (const Error&) {
    // The bytes can still be staged. If the driver is broken, staging reports the error.
    return local;
  }
}

}  // namespace sennit::memory
