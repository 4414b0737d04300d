// Receives and messages meet here. Whichever came first, take() pairs them and finish() completes them.
#include <algorithm>

#include "engine/engine.hpp"

namespace sennit::engine {

Errc Engine::receive(const Request& request) {
  Peer* peer = request.peer;
  const Pattern pattern{peer == nullptr ? nullptr : peer->actual_, request.tag & ~request.ignore,
                        request.ignore};
  if (unlocated(request)) [[unlikely]]
    return locate_and_receive(request, pattern);
  if (request.segments.size() != 1 || request.options != 0 ||
      (peer != nullptr && peer->state_ != Peer::State::connected) ||
      unexpected(request.space).find(pattern) != nullptr) [[unlikely]] {
    return receive_slowly(request, pattern);
  }
  Operation& receive = operations_.take();
  // Field by field: a copy of a whole struct would load in wide words what was just stored in narrow ones.
  receive.pattern.source = pattern.source;
  receive.pattern.tag = pattern.tag;
  receive.pattern.ignore = pattern.ignore;
  receive.segment.iov_base = request.segments[0].iov_base;
  receive.segment.iov_len = request.size;
  receive.role = Role::receive;
  receive.stage = Stage::posted;
  receive.space = request.space;
  receive.options = 0;
  receive.context = request.context;
  receive.cookie = request.cookie;
  receive.peer = peer;
  if (peer != nullptr) ++peer->references_;
  ++open_receives_;
  posted(request.space).push_back(receive);
  if (request.id != nullptr) *request.id = receive.id();
  return Errc::ok;
}

[[gnu::noinline]] Errc Engine::receive_slowly(const Request& request, const Pattern& pattern) {
  if ((request.options & option::multiple) != 0 && request.segments.size() > 1) return Errc::invalid_argument;
  if (request.peer != nullptr) reach(*request.peer->actual_);
  UnexpectedMessage* arrival = unexpected(request.space).find(pattern);
  if (arrival != nullptr && request.segments.size() == 1 && request.options == 0 && !arrival->offered &&
      arrival->stored == arrival->size && arrival->size <= request.size && !unlocated(request)) {
    unexpected(request.space).remove(*arrival);
    copy_bytes(request.segments[0].iov_base, arrival->bytes(), arrival->size);
    complete_whole(request.context, request.cookie, request.segments[0].iov_base, *arrival->peer,
                   arrival->envelope, arrival->size);
    refund(*arrival->peer, arrival->size + wire::message_overhead);
    release(*arrival);
    return Errc::ok;
  }
  Operation& receive = open(Role::receive, request);
  receive.stage = Stage::posted;
  posted(request.space).push_back(receive);
  const Peer* peer = receive.peer;
  if (take_arrivals(receive) && peer != nullptr && peer->state_ == Peer::State::ended && !peer->lingering_) {
    retire(receive, peer->failure_->code(), peer->failure_->what());
  }
  return Errc::ok;
}

/// Gives a posted receive the messages that wait for it. True if it is still posted.
bool Engine::take_arrivals(Operation& receive) {
  const wire::Id id = receive.id();
  UnexpectedQueue& queue = unexpected(receive.space);
  while (find(id) != nullptr && receive.stage == Stage::posted) {
    UnexpectedMessage* arrival = nullptr;
    Operation* taker = nullptr;
    try {
      arrival = queue.find(receive.pattern);
      if (arrival == nullptr) return true;
      taker = take(receive, *arrival->peer, arrival->envelope, arrival->size);
    } catch (const std::bad_alloc&) {
      retire(receive, Errc::exhausted, current_error().what());
    }
    if (taker != nullptr) {
      queue.remove(*arrival);
      deliver(*arrival, *taker);
    }
  }
  return false;
}

void Engine::complete_whole(void* context, std::uint64_t cookie, void* buffer, Peer& peer,
                            const wire::Envelope& envelope, std::size_t size) {
  listener_->on_complete({.context = context,
                          .cookie = cookie,
                          .size = size,
                          .buffer = buffer,
                          .data = envelope.data,
                          .tag = envelope.tag,
                          .peer = &peer,
                          .has_data = envelope.has_data()});
}

void Engine::on_message(Peer& peer, Header header, wire::Reader body) {
  const auto envelope = wire::Envelope::read(header.flags, body);
  const Bytes bytes = body.rest();
  PostedQueue& queue = posted(envelope.space());
  Operation* receive = queue.find(&peer, envelope.tag);
  if (receive == nullptr || !receive->plain || bytes.size() > receive->segment.iov_len || envelope.has_id())
      [[unlikely]] {
    return on_other_message(peer, envelope, wire::Type::message, body);
  }
  const std::size_t charged = charge(peer, bytes.size());
  copy_bytes(receive->segment.iov_base, bytes.data(), bytes.size());
  queue.remove(*receive);
  peer.stop_polling = queue.all().empty();
  complete_whole(receive->context, receive->cookie, receive->segment.iov_base, peer, envelope, bytes.size());
  recycle(*receive);
  ++peer.statistics_.messages_received;
  peer.statistics_.bytes_received += bytes.size();
  refund(peer, charged);
}

[[gnu::noinline]] void Engine::on_other_message(Peer& peer, const wire::Envelope& envelope, wire::Type type,
                                                wire::Reader body) {
  const bool offered = type == wire::Type::offer;
  const std::size_t size = type == wire::Type::message ? body.rest().size() : body.take<std::uint64_t>();
  // What the frame holds: the message, nothing, or an offer's ticket.
  const Bytes bytes = type == wire::Type::long_message ? Bytes() : body.rest();
  if (offered && (envelope.id == wire::Id::none || bytes.size() > wire::max_ticket ||
                  peer.held_offers_ >= 2 * wire::max_open_offers)) {
    fail(Errc::protocol, "it sent an offer that breaks the limits of the wire format");
  }
  const std::size_t charged = offered ? 0 : charge(peer, size);
  ++peer.statistics_.messages_received;
  peer.statistics_.bytes_received += size;

  if (Operation* receive = match(peer, envelope, size)) {
    if (offered) return fill(*receive, envelope.id, bytes, envelope.flags);
    receive->extras->charge = charged;
    receive->extras->remote = envelope.id;
    store_bytes(*receive, bytes);
    return expect_payload(peer, receive, size - bytes.size());
  }
  UnexpectedMessage& arrival = hold(peer, envelope, size, offered ? bytes.size() : size);
  copy_bytes(arrival.bytes(), bytes.data(), bytes.size());
  arrival.stored = bytes.size();
  arrival.offered = offered;
  if (offered) {
    ++peer.held_offers_;
  } else if (arrival.stored < size) {
    peer.incoming_ = {size - arrival.stored, nullptr, &arrival};
  } else {
    acknowledge(arrival);
  }
  if (stopped_) return discard(arrival);
  unexpected(envelope.space()).push_back(arrival);
  ++arrival_count_;
}

void Engine::acknowledge(UnexpectedMessage& arrival) {
  const wire::Id id = std::exchange(arrival.envelope.id, wire::Id::none);
  if (id != wire::Id::none) send_done(*arrival.peer, id, stopped_ ? Errc::peer_lost : Errc::ok, closing_text);
}

Operation* Engine::match(Peer& peer, const wire::Envelope& envelope, std::size_t size) {
  while (Operation* receive = posted(envelope.space()).find(&peer, envelope.tag)) {
    if (Operation* taker = take(*receive, peer, envelope, size)) return taker;
  }
  return nullptr;
}

/// The operation that gets the message; null if a multiple receive ended instead, for want of room.
Operation* Engine::take(Operation& receive, Peer& peer, const wire::Envelope& envelope, std::size_t size) {
  if (receive.plain) receive.buffer = {{&receive.segment, 1}, receive.segment.iov_len};
  receive.more();
  Operation* taker = &receive;
  if (receive.has(option::multiple)) {
    taker = carve(receive, size);
    if (taker == nullptr) return nullptr;
  } else if (receive.stage == Stage::posted) {
    posted(receive.space).remove(receive);
  }
  if (taker->peer != nullptr) --taker->peer->references_;
  taker->peer = &peer;
  ++peer.references_;
  taker->stage = Stage::arriving;
  taker->pattern.tag = envelope.tag;
  taker->data = envelope.data;
  taker->options = envelope.has_data() ? option::has_data : 0;
  taker->extras->overflow = size - std::min(size, taker->buffer.size);
  taker->buffer.size = size - taker->extras->overflow;
  taker->extras->cursor = {taker->buffer.segments, taker->buffer.size};
  return taker;
}

Operation* Engine::carve(Operation& receive, std::size_t size) {
  Extras& whole = *receive.extras;
  const std::size_t left = receive.buffer.size - whole.used;
  if (size > left && whole.used > 0) {
    retire(receive, Errc::ok);
    return nullptr;
  }
  const iovec segment{static_cast<std::byte*>(receive.segment.iov_base) + whole.used, std::min(size, left)};
  Operation& part = open(
      Role::receive,
      {.segments = {&segment, 1},
       .size = segment.iov_len,
       .context = receive.context,
       .cookie = receive.cookie,
       .placement = receive.buffer.placement != nullptr ? receive.buffer.placement : &memory::host_memory});
  part.extras->parent = &receive;
  ++whole.parts;
  whole.used += segment.iov_len;
  if (left - segment.iov_len < std::max<std::size_t>(multiple_minimum, 1)) retire(receive, Errc::ok);
  return &part;
}

/// Ends a posted receive. A multiple one lasts until the messages that it has taken have arrived.
void Engine::retire(Operation& receive, Errc error, const char* reason) {
  if (receive.plain || receive.extras->parts == 0) return finish(receive, error, reason);
  posted(receive.space).remove(receive);
  receive.stage = Stage::waiting;
  receive.extras->set_error(error, reason);
}

UnexpectedMessage& Engine::hold(Peer& peer, const wire::Envelope& envelope, std::size_t size,
                                std::size_t room) {
  OwnedBytes large = room > sizeof(UnexpectedMessage::small) ? spares_.take(room) : nullptr;
  UnexpectedMessage& arrival = arrivals_.take();
  arrival.peer = &peer;
  arrival.envelope = envelope;
  arrival.size = size;
  arrival.large = std::move(large);
  ++peer.references_;
  return arrival;
}

void Engine::deliver(UnexpectedMessage& arrival, Operation& receive) {
  Peer& peer = *arrival.peer;
  const Bytes bytes(arrival.bytes(), arrival.stored);
  if (peer.state_ == Peer::State::ended && (arrival.offered || arrival.stored < arrival.size)) {
    finish(receive, peer.failure_->code(), peer.failure_->what());
  } else if (arrival.offered) {
    // This is the program's call, but a ticket that is bad or cannot be followed is the peer's failure.
    try {
      fill(receive, arrival.envelope.id, bytes, arrival.envelope.flags);
    } catch (...) {
      note_fault(peer);
    }
  } else {
    receive.extras->charge = arrival.size + wire::message_overhead;
    receive.extras->remote = arrival.envelope.id;
    store_bytes(receive, bytes);
    expect_payload(peer, &receive, arrival.size - arrival.stored);
  }
  release(arrival);
}

/// Drops a message that is in no queue. For its sender it has been received, unless we are closing.
void Engine::discard(UnexpectedMessage& arrival) {
  Peer& peer = *arrival.peer;
  if (peer.incoming_.arrival == &arrival) peer.incoming_.arrival = nullptr;
  acknowledge(arrival);
  if (!arrival.offered) refund(peer, arrival.size + wire::message_overhead);
  release(arrival);
}

void Engine::release(UnexpectedMessage& arrival) {
  if (arrival.offered) --arrival.peer->held_offers_;
  --arrival.peer->references_;
  if (OwnedBytes large = std::move(arrival.large); large && arrival.peer->state_ != Peer::State::ended)
    spares_.give(std::move(large), arrival.offered ? arrival.stored : arrival.size);
  arrivals_.give(arrival);
}

Errc Engine::peek(const Request& request) {
  Peer* peer = request.peer == nullptr ? nullptr : request.peer->actual_;
  UnexpectedQueue& queue = unexpected(request.space);
  UnexpectedMessage* arrival = queue.find({peer, request.tag & ~request.ignore, request.ignore});
  if (arrival == nullptr) {
    Completion miss{.context = request.context,
                    .cookie = request.cookie,
                    .tag = request.tag,
                    .peer = peer,
                    .error = Errc::no_message};
    // A program that probes in a loop must learn that nothing will come.
    if (peer != nullptr && peer->failure_ && peer->state_ != Peer::State::connecting && !peer->lingering_) {
      miss.error = peer->failure_->code();
      miss.reason = peer->failure_->what();
    }
    if (peer != nullptr) reach(*peer);
    listener_->on_complete(miss);
    return Errc::ok;
  }
  const bool claims = (request.options & option::claim) != 0;
  const bool discards = (request.options & option::discard) != 0;
  if (claims && !discards) claims_.emplace(request.context, arrival);
  complete_whole(request.context, request.cookie, nullptr, *arrival->peer, arrival->envelope, arrival->size);
  if (claims || discards) queue.remove(*arrival);
  if (discards) discard(*arrival);
  return Errc::ok;
}

Errc Engine::receive_claimed(const Request& request) {
  const auto found = claims_.find(request.context);
  if (found == claims_.end() || (request.options & option::multiple) != 0) return Errc::invalid_argument;
  UnexpectedMessage& arrival = *found->second;
  if ((request.options & option::discard) != 0) {
    complete_whole(request.context, request.cookie, nullptr, *arrival.peer, arrival.envelope, 0);
    discard(arrival);
  } else {
    deliver(arrival, *take(open(Role::receive, request), *arrival.peer, arrival.envelope, arrival.size));
  }
  claims_.erase(found);
  return Errc::ok;
}

void Engine::on_retract(Peer& peer, wire::Reader body) {
  const auto id = body.take<wire::Id>();
  for (UnexpectedQueue& queue : unexpected_) {
    for (UnexpectedMessage* arrival = queue.all().front(); arrival != nullptr;
         arrival = queue.all().after(*arrival)) {
      if (arrival->peer != &peer || !arrival->offered || arrival->envelope.id != id) continue;
      queue.remove(*arrival);
      release(*arrival);
      return send_done(peer, id, Errc::canceled);
    }
  }
}

}  // namespace sennit::engine
