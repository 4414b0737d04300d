#include "engine/receipts.hpp"

#include "engine/operation_table.hpp"

namespace sennit::engine {

void Receipts::owe(Peer& peer) {
  PeerReceipts::Owed& owed = peer.receipts.owed;
  ++owed.arrived;
  if (owed.linked()) return;
  owed.handed_over = false;
  owing_.push_back(owed);
}

void Receipts::before_request(Peer& peer) {
  PeerReceipts::Owed& owed = peer.receipts.owed;
  if (!owed.linked() || !owed.handed_over) return;
  // A receipt may wait only where the sender hears of the arrival even if this process ends meanwhile.
  const transport::Traits& traits = peer.channel()->traits();
  owed.answers = traits.host_acknowledges || traits.keeps_receipts;
  owed.unlink();
  send(peer, true);
}

// A receipt in a packet of its own would double the cost of a conversation, so it waits for the answer of a
// program that has been answering. If none comes, it leaves at the next poll.
[[gnu::noinline]] bool Receipts::send_due() {
  owing_.for_each([&](PeerReceipts::Owed& owed) {
    if (std::exchange(owed.handed_over, true)) {
      owed.answers = false;
      owed.unlink();
    }
    if (owed.answers) environment_.poll_soon();
    if (!owed.answers || owed.peer->channel()->traits().keeps_receipts) send(*owed.peer, owed.answers);
  });
  return true;
}

void Receipts::send(Peer& peer, bool more) {
  PeerReceipts::Owed& owed = peer.receipts.owed;
  if (std::exchange(owed.reported, owed.arrived) != owed.arrived)
    peer.queue.reply({0, wire::Type::receipt}, bytes_of(owed.arrived), {}, more);
}

void Receipts::ask(Operation& send) { send.details->receipt = ++send.peer->receipts.awaited.asked; }

void Receipts::await(Operation& send) {
  PeerReceipts::Awaited& awaited = send.peer->receipts.awaited;
  // A link that lends the payload to its NIC may report the last byte after the peer has.
  if (send.details->receipt <= awaited.confirmed) return operations_.finish(send, Errc::ok);
  assert(awaited.sends.empty() || awaited.sends.back()->details->receipt < send.details->receipt);
  awaited.sends.push_back(send);
  if (!awaited.linked()) awaiting_.push_back(awaited);
}

void Receipts::on_frame(Peer& peer, wire::Reader body) {
  const auto count = body.take<std::uint64_t>();
  if (count > peer.receipts.awaited.asked) fail(Errc::protocol, "it sent a receipt for more than was sent");
  peer.receipts.awaited.confirmed = count;
  finish_up_to(peer, count);
}

void Receipts::finish_up_to(Peer& peer, std::uint64_t count) {
  const List<Operation>& sends = peer.receipts.awaited.sends;
  while (!sends.empty() && sends.front()->details->receipt <= count)
    operations_.finish(*sends.front(), Errc::ok);
}

void Receipts::settle(Peer& peer) {
  if (peer.receipts.awaited.sends.empty()) return;
  if (peer.channel()->traits().host_acknowledges && peer.channel()->undelivered() == 0)
    finish_up_to(peer, peer.receipts.awaited.asked);
}

bool Receipts::tick() {
  awaiting_.for_each([&](PeerReceipts::Awaited& awaited) {
    settle(*awaited.peer);
    if (awaited.sends.empty()) awaited.unlink();
  });
  return !awaiting_.empty();
}

void Receipts::forget(Peer& peer) {
  peer.receipts.owed.unlink();
  peer.receipts.awaited.unlink();
}

}  // namespace sennit::engine
