#include "engine/held_messages.hpp"

#include "engine/peer.hpp"

namespace sennit::engine {
namespace {

// A failed message must stay while a deliverable one lies behind it, which would otherwise move up. The
// others only turn a wait into an error, so they are limited: for each peer that has ended, and in all.
constexpr std::size_t expiring_per_peer = 64;
constexpr std::size_t most_expiring = 1024;

}  // namespace

UnexpectedMessage& HeldMessages::open(Peer& peer, const wire::Envelope& envelope, std::uint64_t sequence,
                                      Kind kind, std::size_t size, std::size_t room) {
  OwnedBytes large = room > sizeof(UnexpectedMessage::small) ? spares_.take(room) : nullptr;
  UnexpectedMessage& message = pool_.take();
  message.peer = &peer;
  message.envelope = envelope;
  message.sequence = sequence;
  message.size = size;
  message.stored = 0;
  message.kind = kind;
  message.claimed = message.expires = false;
  message.filler = nullptr;
  message.large = std::move(large);
  ++peer.references;
  peer.held.all.push_back(message);
  count(message, 1);
  return message;
}

void HeldMessages::count(UnexpectedMessage& message, int step) {
  PeerMessages& held = message.peer->held;
  if (message.kind != Kind::failed) held.deliverable += step;
  if (message.kind == Kind::eager) return;
  held.uncharged += step;
  if (message.kind != Kind::offer) return;
  offers_ += step;
  if (offers_ == 0) offer_index_.reset();
  if (!offer_index_) return;
  try {
    const std::pair key(message.peer, message.envelope.id);
    step > 0 ? void((*offer_index_)[key] = &message) : void(offer_index_->erase(key));
  } catch (const std::bad_alloc&) {
    offer_index_.reset();
  }
}

void HeldMessages::enqueue(UnexpectedMessage& message, bool aside) {
  assert(!List<UnexpectedMessage>::holds(message));
  message.claimed = false;
  message.aside = aside;
  queue(message.envelope.space(), aside).insert(message);
}

void HeldMessages::dequeue(UnexpectedMessage& message) {
  if (List<UnexpectedMessage>::holds(message)) queue(message.envelope.space(), message.aside).remove(message);
}

UnexpectedMessage* HeldMessages::any_aside() {
  for (const UnexpectedQueue& messages : std::span(queues_).subspan(wire::space_count)) {
    if (!messages.all().empty()) return messages.all().front();
  }
  return nullptr;
}

void HeldMessages::free_bytes(UnexpectedMessage& message, bool refund) noexcept {
  Peer& peer = *message.peer;
  if (peer.incoming.message == &message) peer.incoming.message = nullptr;
  OwnedBytes large = std::move(message.large);
  if (message.kind != Kind::eager) return;
  if (large && peer.state() != Peer::State::ended) spares_.give(std::move(large), message.size);
  if (refund && peer.window.refund(message.size + wire::message_overhead)) credit_.give_back(peer);
}

void HeldMessages::close(UnexpectedMessage& message, bool refund) {
  assert(!List<UnexpectedMessage>::holds(message));
  Peer& peer = *message.peer;
  const bool deliverable = message.kind != Kind::failed;
  count(message, -1);
  peer.held.all.remove(message);
  --peer.references;
  free_bytes(message, refund);
  message.peer = nullptr;
  pool_.give(message);
  if (peer.state() != Peer::State::ended) [[likely]]
    return;
  if (deliverable && peer.held.deliverable == 0) trim(peer);
  credit_.reclaim(peer);
}

void HeldMessages::set_failed(UnexpectedMessage& message, Errc error, std::string_view reason) noexcept {
  count(message, -1);
  free_bytes(message, true);
  message.kind = Kind::failed;
  message.error = error;
  message.envelope.id = wire::Id::none;
  message.filler = nullptr;
  count(message, 1);
  if (!reason.empty()) message.large.reset(new (std::nothrow) std::byte[reason.size() + 1]());
  message.stored = message.large ? reason.size() : 0;
  copy_bytes(message.bytes(), reason.data(), message.stored);
}

UnexpectedMessage* HeldMessages::find_offer(const Peer& peer, wire::Id id) {
  if (offers_ == 0) return nullptr;
  if (!offer_index_) {
    decltype(offer_index_)::value_type index;
    for (const UnexpectedQueue& messages : queues_) {
      messages.all().for_each([&](UnexpectedMessage& message) {
        if (message.kind == Kind::offer) index[{message.peer, message.envelope.id}] = &message;
      });
    }
    offer_index_ = std::move(index);
  }
  const auto found = offer_index_->find({&peer, id});
  return found == offer_index_->end() || found->second->claimed ? nullptr : found->second;
}

void HeldMessages::on_ended(Peer& peer) {
  peer.held.all.for_each([&](UnexpectedMessage& message) {
    if (message.kind != Kind::failed && !message.whole()) set_failed(message, peer.failure()->code());
  });
  trim(peer);
  spares_ = {};  // They may have been for this peer alone.
}

void HeldMessages::drop_failed(UnexpectedMessage& message) {
  dequeue(message);
  close(message, false);
}

void HeldMessages::trim(Peer& peer) noexcept try {
  std::array<std::uint64_t, wire::space_count> last_deliverable{};
  const auto last_of = [&](const UnexpectedMessage& message) -> std::uint64_t& {
    return last_deliverable[static_cast<std::size_t>(message.envelope.space())];
  };
  peer.held.all.for_each([&](const UnexpectedMessage& message) {
    if (message.kind != Kind::failed) last_of(message) = std::max(last_of(message), message.sequence);
  });
  std::size_t kept = 0;
  peer.held.all.for_each([&](UnexpectedMessage& message) {
    if (message.claimed || message.sequence <= last_of(message)) return;
    if (++kept > expiring_per_peer) return drop_failed(message);
    if (!std::exchange(message.expires, true)) expiring_.emplace_back(&message, message.sequence);
  });
  for (; expiring_.size() > most_expiring; expiring_.pop_front()) {
    const auto [message, sequence] = expiring_.front();
    if (message->peer != nullptr && message->sequence == sequence && message->expires && !message->claimed)
      drop_failed(*message);
  }
} catch (const std::bad_alloc&) {
  // They stay until they are received.
}

}  // namespace sennit::engine
