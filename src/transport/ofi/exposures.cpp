#include "transport/ofi/exposures.hpp"

#include <atomic>

namespace sennit::transport::ofi {

bool Exposures::costly(const memory::Buffer& buffer) const {
  const iovec& first = buffer.segments.front();
  return buffer.placement == nullptr && nics_.opened().front()->rail.limits().costly &&
         (regions_ == nullptr || regions_->around(first.iov_base, first.iov_len) == nullptr);
}

bool Exposures::worth_exposing(const memory::Buffer& buffer) const {
  return buffer.size >= least_to_register(nics_.opened().front()->rail) || !costly(buffer);
}

std::optional<transport::ExposureId> Exposures::expose(const memory::Buffer& buffer, const Inventory& peer,
                                                       MutableBytes& ticket) {
  Exposure& exposure = pool_.take();
  exposure.buffer = buffer;
  exposure.peer = &peer;
  exposure.serial = ++last_serial_;
  exposure.revocable = true;
  if (!write_ticket(exposure, ticket)) {
    exposure.peer = nullptr;
    pool_.give(exposure);
    return std::nullopt;
  }
  std::atomic_ref(nics_.guards()[exposure.slot]).store(exposure.serial);
  return transport::ExposureId{exposure.slot};
}

void Exposures::renew(TicketHead head, const Inventory& peer, MutableBytes& ticket) {
  Exposure* exposure = pool_.at(head.slot);
  if (exposure != nullptr && exposure->peer == &peer && exposure->serial == head.serial &&
      write_ticket(*exposure, ticket)) {
    return;
  }
  store(ticket.data(), TicketHead{head.serial, head.slot});
  ticket = ticket.first(sizeof head);
}

bool Exposures::write_ticket(Exposure& exposure, MutableBytes& ticket) {
  const memory::Buffer& buffer = exposure.buffer;
  std::array<iovec, max_segments> room;
  const memory::Segments segments = memory::Cursor(buffer.segments, buffer.size).peek(room, buffer.size);
  if (buffer.size == 0 || memory::total_size(segments) < buffer.size) return false;

  exposure.regions.clear();
  // Pinning pages is slower than one NIC, so a second would gain nothing there.
  std::size_t wanted = costly(buffer) ? 1 : std::clamp<std::size_t>(buffer.size / stripe_size, 1, max_rails);
  while (wanted > 0 &&
         (exposure.slot >= Nics::max_exposures || ticket_size(segments.size(), wanted) > ticket.size()))
    --wanted;
  TicketHead head{exposure.serial, exposure.slot, static_cast<std::uint16_t>(segments.size()), 0};
  nics_.choose(buffer.placement, wanted, nics_.facing(*exposure.peer), [&](Nic& nic) {
    try {
      expose_on(nic, exposure, segments, buffer.placement,
                ticket.data() + ticket_size(head.segments, head.rails));
    } catch (const Error& error) {
      warn_of_copies(nic.rail, buffer.placement, error.what());
      exposure.regions.resize(std::size_t{head.rails} * head.segments);
      return false;
    }
    ++head.rails;
    return true;
  });
  if (head.rails == 0) return false;

  std::byte* next = store(ticket.data(), head);
  for (const iovec& segment : segments) next = store(next, std::uint64_t{segment.iov_len});
  ticket = ticket.first(ticket_size(head.segments, head.rails));
  return true;
}

void Exposures::expose_on(Nic& nic, Exposure& exposure, memory::Segments segments,
                          const memory::Placement* device, std::byte* part) {
  part = store(part, Way{nic.name, nics_.guard_on(nic, exposure.slot)});
  for (const iovec& segment : segments) {
    const MutableBytes bytes(static_cast<std::byte*>(segment.iov_base), segment.iov_len);
    Extent extent = Extent::around(bytes, device, regions_);
    auto region = nic.registry.acquire(extent, bytes, FI_REMOTE_READ);
    part = store(part, region->place(segment.iov_base));
    exposure.regions.push_back(std::move(region));
    exposure.revocable &= !extent.lasts() && nic.rail.limits().revokes && !nic.rail.limits().caches;
  }
}

bool Exposures::end(transport::ExposureId id) {
  Exposure& exposure = *pool_.at(static_cast<std::uint32_t>(id));
  // Sequentially consistent: the word must be clear before the program's next store to the buffer.
  std::atomic_ref(nics_.guards()[exposure.slot]).store(0);
  exposure.peer = nullptr;
  exposure.regions.clear();
  pool_.give(exposure);
  return exposure.revocable;
}

}  // namespace sennit::transport::ofi
