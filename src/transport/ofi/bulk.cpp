#include "transport/ofi/bulk.hpp"

namespace sennit::transport::ofi {

bool Bulk::on_notice(wire::Type type, Bytes body) {
  if (type <= notice::leave && body.size() == sizeof(Introduction)) {
    const auto introduction = load<Introduction>(body.data());
    if (introduction.address.size > introduction.address.bytes.size()) return false;
    if (type == notice::cut) leases_.end_all();
    type == notice::introduce ? entrances_.on_introduction(introduction)
    : type == notice::leave   ? entrances_.on_leave(introduction.token)
                              : lanes_.on_answer(type, introduction);
  } else if (type == notice::lease && body.size() == sizeof(Lease)) {
    const auto lease = load<Lease>(body.data());
    if (lease.way_count > max_rails) return false;
    leases_.on_lease(lease);
  } else if (type == notice::ask_lease && body.size() == sizeof(std::uint64_t)) {
    entrances_.report_cuts();
    messenger_.notify(notice::lease, bytes_of(lessor_.lend(*this, peer_, load<std::uint64_t>(body.data()))));
  } else if (type == notice::recall && body.size() == sizeof(std::uint64_t)) {
    leases_.end(load<std::uint64_t>(body.data()));
  } else if (type == notice::ask_ticket && body.size() == sizeof(TicketHead)) {
    entrances_.report_cuts();
    std::array<std::byte, wire::max_ticket> room{};
    MutableBytes ticket(room);
    exposures_.renew(load<TicketHead>(body.data()), peer_, ticket);
    messenger_.notify(notice::ticket, ticket);
  } else if (type == notice::ticket && body.size() >= sizeof(TicketHead)) {
    transfers_.on_ticket(body);
  } else {
    return false;
  }
  return true;
}

void Bulk::on_recalled(std::uint64_t key, bool cut) {
  if (cut) entrances_.cut();
  messenger_.notify(notice::recall, bytes_of(key));
}

bool Bulk::advance(transport::Receiver& receiver) {
  lanes_.advance();
  return transfers_.advance(receiver);
}

void Bulk::tick(os::Time now) {
  entrances_.tick(now);
  lanes_.tick(now);
  transfers_.tick(now);
}

}  // namespace sennit::transport::ofi
