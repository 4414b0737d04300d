#include "engine/message_receiver.hpp"

#include <algorithm>

namespace sennit::engine {
namespace {

Error read_withdrawal(wire::Reader body) {
  const Errc error = wire::error_of(body.take<std::uint64_t>());
  if (error == Errc::ok) fail(Errc::protocol, "it withdrew a message for no reason");
  return make_error(error, "the sender did not send this message: {}",
                    std::string_view(reinterpret_cast<const char*>(body.rest().data()), body.rest().size()));
}

Completion completion_of(const Request& request, void* buffer, const UnexpectedMessage& message,
                         std::size_t size) {
  return {.context = request.context,
          .cookie = request.cookie,
          .size = size,
          .buffer = buffer,
          .data = message.envelope.data,
          .tag = message.envelope.tag,
          .sequence = message.sequence,
          .peer = message.peer,
          .has_data = message.envelope.has_data()};
}

wire::Envelope envelope_of(Space space, std::uint64_t tag, std::optional<std::uint64_t> data) {
  const auto flags =
      static_cast<std::uint8_t>(static_cast<std::uint8_t>(space) | (data ? wire::flag::has_data : 0));
  return {flags, tag, data.value_or(0)};
}

void await_filler(Operation& receive, Operation& filler) {
  assert(receive.stage == Stage::arriving && receive.matched().filler == nullptr);
  assert(filler.has(option::silent) && filler.matched().taker == nullptr &&
         filler.matched().fills == nullptr);
  filler.matched().taker = &receive;
  receive.matched().filler = &filler;
  receive.stage = Stage::waiting;
}

const char* reason_of(UnexpectedMessage& failed) {
  if (failed.stored > 0) return reinterpret_cast<const char*>(failed.bytes());
  const std::optional<Error>& end = failed.peer->failure();
  return end && end->code() == failed.error ? end->what() : nullptr;
}

}  // namespace

void Listener::on_received(const Operation& receive, Peer& peer, std::size_t size, std::uint64_t sequence,
                           bool has_data) noexcept try {
  on_complete({.context = receive.context,
               .cookie = receive.cookie,
               .size = size,
               .buffer = receive.segment.iov_base,
               .data = has_data ? receive.data : 0,
               .tag = receive.pattern.tag,
               .sequence = sequence,
               .peer = &peer,
               .has_data = has_data});
} catch (...) {
  peer.queue.note_fault();
}

[[gnu::noinline]] Errc MessageReceiver::locate_and_receive(const Request& request) {
  memory::Placement found;
  const Request located = Movers::locate(request, found);
  return movers_.unlocated(located) ? receive_slowly(located) : receive(located);
}

[[gnu::noinline]] Errc MessageReceiver::receive_slowly(const Request& request) {
  if (!operations_.admits_receive()) return Errc::exhausted;
  if ((request.options & option::multiple) != 0 && request.segments.size() > 1) return Errc::invalid_argument;
  Peer* peer = request.peer == nullptr ? nullptr : &request.peer->actual();
  if (peer != nullptr && peer->state() == Peer::State::unconnected) peer->reach();
  UnexpectedMessage* message = held_.find(request.space, pattern_of(request));
  if (message != nullptr && copy_at_once(request, *message)) return Errc::ok;
  if (message == nullptr && is_plain(request) && (peer == nullptr || !peer->silent()) &&
      !movers_.unlocated(request)) {
    operations_.make_room();
    Operation& receive = open_plain(peer, request);
    operations_.note_context(receive);
    posted(request.space).push_back(receive);
    return Errc::ok;
  }
  Operation& receive = movers_.open(Role::receive, request);
  receive.stage = Stage::posted;
  posted(request.space).push_back(receive);
  if (take_held(receive) && peer != nullptr && peer->silent())
    retire(receive, peer->failure()->code(), peer->failure()->what());
  return Errc::ok;
}

/// Ends a receive with no operation. False, with nothing done, unless the whole message is here and fits.
bool MessageReceiver::copy_at_once(const Request& request, UnexpectedMessage& message) {
  if (!is_plain(request) || !message.whole() || message.size > request.size || movers_.unlocated(request))
    return false;
  held_.dequeue(message);
  copy_bytes(request.segments[0].iov_base, message.bytes(), message.size);
  operations_.listener().on_complete(
      completion_of(request, request.segments[0].iov_base, message, message.size));
  held_.close(message, true);
  return true;
}

/// Gives a posted receive the messages that wait for it. True if it is still posted.
bool MessageReceiver::take_held(Operation& receive) {
  const wire::Id id = receive.id();
  while (operations_.find(id) != nullptr && receive.stage == Stage::posted) {
    UnexpectedMessage* message = nullptr;
    Operation* taker = nullptr;
    try {
      message = held_.find(receive.space, receive.pattern);
      if (message == nullptr) return true;
      taker = take(receive, *message->peer, message->envelope, message->size, message->sequence);
    } catch (const std::bad_alloc&) {
      retire(receive, Errc::exhausted, current_error().what());
    }
    if (taker != nullptr) deliver(*message, *taker);
  }
  return false;
}

[[gnu::noinline]] void MessageReceiver::on_other_message(Peer& peer, wire::Envelope envelope, wire::Type type,
                                                         wire::Reader body) {
  const std::size_t size = type == wire::Type::message ? body.rest().size() : body.take<std::uint64_t>();
  // What the frame holds: the message, nothing, an offer's ticket, or why there is no message.
  const Bytes bytes = type == wire::Type::long_message ? Bytes() : body.rest();
  const bool offered = type == wire::Type::offer;
  const Kind kind = !offered                                        ? Kind::eager
                    : (envelope.flags & wire::flag::withdrawn) != 0 ? Kind::failed
                                                                    : Kind::offer;
  if (offered && ((kind == Kind::offer && envelope.id == wire::Id::none) || bytes.size() > wire::max_ticket ||
                  peer.held.uncharged >= 2 * wire::max_open_offers)) {
    fail(Errc::protocol, "it sent an offer that breaks the limits of the wire format");
  }
  std::optional<Error> failure;
  if (kind == Kind::failed) failure = read_withdrawal(body);
  if (!offered) peer.window.charge(size);
  peer.counts.note_received(kind == Kind::failed ? 0 : size);
  if (!offered && (envelope.flags & wire::flag::wants_receipt) != 0)
    bytes.size() == size ? receipts_.owe(peer) : void(peer.incoming.wants_receipt = true);

  if (Operation* receive = match(peer, envelope, size, ++sequence_)) {
    if (!offered && bytes.size() == size) peer.stop_polling = posted(envelope.space()).all().empty();
    return failure ? operations_.finish(*receive, failure->code(), failure->what())
                   : start_sink(*receive, envelope, kind, bytes, size);
  }
  UnexpectedMessage& message =
      held_.open(peer, envelope, sequence_, kind, size, offered ? bytes.size() : size);
  copy_bytes(message.bytes(), bytes.data(), bytes.size());
  message.stored = bytes.size();
  if (failure) held_.set_failed(message, failure->code(), failure->what());
  if (message.whole()) {
    acknowledge(message);
  } else if (!offered) {
    peer.incoming = {size - message.stored, nullptr, &message, peer.incoming.wants_receipt};
  }
  operations_.stopped() ? discard(message) : held_.enqueue(message);
}

void MessageReceiver::on_payload_end(Peer& peer, const Peer::Incoming& incoming) {
  if (incoming.wants_receipt) receipts_.owe(peer);
  if (incoming.message != nullptr) acknowledge(*incoming.message);
  const Operation* sink = incoming.sink;
  if (sink != nullptr && sink->role == Role::receive && sink->transit().cursor.left() == 0)
    peer.stop_polling = posted(sink->space).all().empty();
}

void MessageReceiver::acknowledge(UnexpectedMessage& message) {
  const wire::Id id = std::exchange(message.envelope.id, wire::Id::none);
  if (id == wire::Id::none) return;
  operations_.stopped() ? operations_.reply_gone(*message.peer, id)
                        : message.peer->queue.reply_done(id, Errc::ok);
}

Operation* MessageReceiver::match(Peer& peer, const wire::Envelope& envelope, std::size_t size,
                                  std::uint64_t sequence) {
  while (Operation* receive = posted(envelope.space()).find(&peer, envelope.tag)) {
    if (Operation* taker = take(*receive, peer, envelope, size, sequence)) return taker;
  }
  return nullptr;
}

/// The operation that gets the message; null if a multiple receive ended instead, for want of room.
Operation* MessageReceiver::take(Operation& receive, Peer& peer, const wire::Envelope& envelope,
                                 std::size_t size, std::uint64_t sequence) {
  assert(receive.role == Role::receive &&
         (receive.stage != Stage::posted || receive.pattern.matches(&peer, envelope.tag)));
  if (receive.plain) receive.buffer = {{&receive.segment, 1}, receive.segment.iov_len};
  receive.use_details();
  Operation* taker = &receive;
  if (receive.has(option::multiple)) {
    taker = carve(receive, size);
    if (taker == nullptr) return nullptr;
  } else if (receive.stage == Stage::posted) {
    posted(receive.space).remove(receive);
  }
  if (taker->peer != nullptr) --taker->peer->references;
  taker->peer = &peer;
  ++peer.references;
  taker->stage = Stage::arriving;
  taker->space = envelope.space();
  taker->pattern.tag = envelope.tag;
  taker->data = envelope.data;
  taker->options = (taker->options & ~option::has_data) | (envelope.has_data() ? option::has_data : 0);
  Matched& matched = taker->matched();
  matched.sequence = sequence;
  matched.overflow = taker->has(option::any_size) ? 0 : size - std::min(size, taker->buffer.size);
  taker->buffer.size = size - matched.overflow;
  taker->rewind();
  return taker;
}

Operation* MessageReceiver::carve(Operation& receive, std::size_t size) {
  Whole& whole = receive.whole();
  const std::size_t left = receive.buffer.size - whole.used;
  if (size > left && whole.used > 0) {
    retire(receive, Errc::ok);
    return nullptr;
  }
  const iovec segment{static_cast<std::byte*>(receive.segment.iov_base) + whole.used, std::min(size, left)};
  Operation& part = movers_.open(
      Role::receive,
      {.segments = {&segment, 1},
       .size = segment.iov_len,
       .context = receive.context,
       .cookie = receive.cookie,
       .placement = receive.buffer.placement != nullptr ? receive.buffer.placement : &memory::host_memory});
  operations_.add_part(receive, part);
  whole.used += segment.iov_len;
  if (left - segment.iov_len < std::max<std::size_t>(multiple_minimum, 1)) retire(receive, Errc::ok);
  return &part;
}

/// For a receive of any size. False if it has ended instead.
bool MessageReceiver::provide_buffer(Operation& receive) {
  const std::size_t size = receive.buffer.size;
  OwnedBytes& owned = receive.matched().owned;
  if (!owned && size <= PTRDIFF_MAX) owned.reset(new (std::nothrow) std::byte[size]);
  if (!owned) {
    operations_.finish(receive, Errc::exhausted, "the receiver has no memory for a message of this size");
    return false;
  }
  receive.set_buffer(owned.get(), size);
  receive.rewind();
  return true;
}

/// A receive of any size, for which one that is too small then waits. Null if there is no memory for it.
Operation* MessageReceiver::open_filler(Operation& receive, std::size_t size) try {
  if (size > limit::uncut) return nullptr;
  OwnedBytes bytes = std::make_unique_for_overwrite<std::byte[]>(size);
  Operation& filler = operations_.open(
      Role::receive,
      {.peer = receive.peer, .options = option::any_size | option::silent, .space = receive.space});
  filler.stage = Stage::arriving;
  filler.buffer.size = size;
  filler.matched().owned = std::move(bytes);
  await_filler(receive, filler);
  return &filler;
} catch (const std::bad_alloc&) {
  return nullptr;
}

/// `bytes` is an offer's ticket, or the start of an eager message.
void MessageReceiver::start_sink(Operation& receive, const wire::Envelope& envelope, Kind kind, Bytes bytes,
                                 std::size_t size) {
  if (Operation* filler = keeps_whole(receive) ? open_filler(receive, size) : nullptr)
    return start_sink(*filler, envelope, kind, bytes, size);
  Peer& peer = *receive.peer;
  receive.details->remote = envelope.id;
  if (kind == Kind::eager) receive.matched().charge = size + wire::message_overhead;
  const bool ready = !receive.has(option::any_size) || provide_buffer(receive);
  if (kind == Kind::eager)
    return movers_.deliver(peer, ready ? &receive : nullptr, bytes, size - bytes.size());
  if (ready) movers_.fill(receive, envelope.id, Ticket::of(envelope.flags, bytes));
}

/// A receive of any size takes `owned`, if that has the bytes, and so saves a copy.
void MessageReceiver::deliver_whole(Operation& receive, OwnedBytes& owned, Bytes bytes) {
  if (receive.has(option::any_size) && owned) {
    receive.set_buffer(owned.get(), bytes.size());
    receive.matched().owned = std::move(owned);
    operations_.finish(receive, Errc::ok);
  } else if (!receive.has(option::any_size) || provide_buffer(receive)) {
    if (keeps_whole(receive)) {
      OwnedBytes& kept = receive.matched().owned;
      kept.reset(owned ? owned.release() : new (std::nothrow) std::byte[bytes.size()]);
      if (kept && kept.get() != bytes.data()) copy_bytes(kept.get(), bytes.data(), bytes.size());
    }
    movers_.deliver(*receive.peer, &receive, bytes, 0);
  }
}

void MessageReceiver::deliver(UnexpectedMessage& message, Operation& receive) {
  held_.dequeue(message);
  assert(receive.stage == Stage::arriving && receive.matched().sequence == message.sequence);
  const bool whole = message.whole();
  const Bytes bytes(message.bytes(), message.stored);
  const wire::Id id = receive.id();
  try {
    if (message.kind == Kind::failed) {
      operations_.finish(receive, message.error, reason_of(message));
    } else if (Operation* filler = message.filler) {
      assert(filler->matched().fills == &message);
      filler->matched().fills = nullptr;
      await_filler(receive, *filler);
    } else if (whole) {
      deliver_whole(receive, message.large, bytes);
    } else {
      start_sink(receive, message.envelope, message.kind, bytes, message.size);
    }
  } catch (...) {
    // This is the program's call, but a ticket that is bad or cannot be followed is the peer's failure.
    message.peer->queue.note_fault();
    if (whole && operations_.find(id) != nullptr) operations_.finish(receive, Errc::exhausted);
  }
  held_.close(message, whole);
}

/// For its sender the message has been received, unless we are closing.
void MessageReceiver::discard(UnexpectedMessage& message) {
  held_.dequeue(message);
  if (message.filler != nullptr) message.filler->matched().fills = nullptr;
  const wire::Id id = message.envelope.id;
  acknowledge(message);
  message.envelope.id = id;
  held_.close(message, true);
}

void MessageReceiver::discard_all(Peer* from) {
  if (from == nullptr) {
    claims_.clear();
    return held_.for_each([&](UnexpectedMessage& message) { discard(message); });
  }
  from->held.unwanted = true;
  // A claimed message belongs to the program, which still has its name.
  const List<UnexpectedMessage, Peer>& all = from->held.all;
  for (UnexpectedMessage* claimed = nullptr;;) {
    UnexpectedMessage* message = claimed == nullptr ? all.front() : all.after(*claimed);
    if (message == nullptr) return;
    message->claimed ? void(claimed = message) : discard(*message);
  }
}

Errc MessageReceiver::peek(const Request& request) {
  Peer* peer = request.peer == nullptr ? nullptr : &request.peer->actual();
  UnexpectedMessage* message = held_.find(request.space, pattern_of(request));
  if (message == nullptr) {
    Completion miss{.context = request.context,
                    .cookie = request.cookie,
                    .tag = request.tag,
                    .peer = peer,
                    .error = Errc::no_message};
    // A program that probes in a loop must learn that nothing will come.
    if (peer != nullptr && peer->failure() && (peer->silent() || peer->state() == Peer::State::unconnected)) {
      miss.error = peer->failure()->code();
      miss.reason = peer->failure()->what();
    }
    if (peer != nullptr) peer->reach();
    operations_.listener().on_complete(miss);
    return Errc::ok;
  }
  const bool claims = (request.options & (option::claim | option::discard)) == option::claim;
  if (claims) claims_.emplace(request.context, message);
  operations_.listener().on_complete(completion_of(request, nullptr, *message, message->size));
  if (claims) held_.dequeue(*message);
  message->claimed = claims;
  if ((request.options & option::discard) != 0) discard(*message);
  return Errc::ok;
}

Errc MessageReceiver::receive_claimed(const Request& request, const void* claim) {
  const auto found = claims_.find(claim);
  if (found == claims_.end() || (request.options & option::multiple) != 0) return Errc::invalid_argument;
  UnexpectedMessage& message = *found->second;
  if ((request.options & option::discard) != 0) {
    operations_.listener().on_complete(completion_of(request, nullptr, message, 0));
    discard(message);
  } else {
    receive_claimed(request, message);
  }
  claims_.erase(found);
  return Errc::ok;
}

void MessageReceiver::receive_this(const Request& request, UnexpectedMessage& message) {
  Operation& receive = movers_.open(Role::receive, request);
  deliver(message, *take(receive, *message.peer, message.envelope, message.size, message.sequence));
}

UnexpectedMessage* MessageReceiver::claim(Space space, const Pattern& pattern) {
  UnexpectedMessage* message = held_.find(space, pattern);
  if (message == nullptr) return nullptr;
  held_.dequeue(*message);
  message->claimed = true;
  return message;
}

void MessageReceiver::on_retract(Peer& peer, wire::Reader body) {
  const auto id = body.take<wire::Id>();
  UnexpectedMessage* offer = held_.find_offer(peer, id);
  if (offer == nullptr) return;
  held_.dequeue(*offer);
  held_.close(*offer, false);
  peer.queue.reply_done(id, Errc::canceled);
}

void MessageReceiver::set_aside(UnexpectedMessage& message) {
  operations_.stopped() || message.peer->held.unwanted ? discard(message) : held_.enqueue(message, true);
}

void MessageReceiver::receive_aside(const Request& request) {
  UnexpectedMessage* message = held_.find_aside(request.space, pattern_of(request));
  assert((request.options & option::multiple) == 0);
  if (message == nullptr) fail(Errc::peer_lost, "its message could not be delivered, and has been forgotten");
  receive_this(request, *message);
}

void MessageReceiver::restore_aside() {
  while (UnexpectedMessage* message = held_.any_aside()) {
    held_.dequeue(*message);
    held_.enqueue(*message);
    if (Operation* receive = match(*message->peer, message->envelope, message->size, message->sequence))
      deliver(*message, *receive);
  }
}

void MessageReceiver::give_back(OperationId id) {
  Operation* found = operations_.find_request(id);
  if (found == nullptr || found->stage == Stage::posted || found->has(option::multiple))
    return operations_.abort(id);
  Operation& receive = *found;
  Operation* filler = receive.matched().filler;
  const std::size_t size = receive.buffer.size + receive.matched().overflow;
  const wire::Envelope envelope =
      envelope_of(receive.space, receive.pattern.tag,
                  receive.has(option::has_data) ? std::optional(receive.data) : std::nullopt);
  UnexpectedMessage& message = held_.open(
      *receive.peer, envelope, std::exchange(receive.matched().sequence, 0), Kind::returned, size, 0);
  try {
    if (filler != nullptr || receive.has(option::any_size)) {
      message.filler = filler != nullptr ? filler : &receive;
    } else if (receive.matched().overflow == 0) {
      OwnedBytes owned = std::make_unique_for_overwrite<std::byte[]>(size);
      movers_.redirect(receive, owned.get());
      receive.matched().owned = std::move(owned);
      message.filler = &receive;
    } else if (receive.matched().owned) {
      message.large = std::move(receive.matched().owned);
      message.stored = size;
    } else {
      fail(Errc::truncated, "a message of {} bytes was cut by an earlier receive, which was given up", size);
    }
    if (message.filler != nullptr) message.filler->matched().fills = &message;
  } catch (...) {
    const Error error = current_error();
    held_.set_failed(message, error.code(), error.what());
  }
  if (message.filler == &receive) {
    operations_.report(receive, Errc::canceled, nullptr);
    receive.options |= option::silent;
    if (receive.stage != Stage::pulling && receive.transit().cursor.left() == 0)
      operations_.finish(receive, Errc::ok);
  } else {
    operations_.finish(receive, Errc::canceled);
  }
  set_aside(message);
}

void MessageReceiver::give_back(ReturnedMessage returned) {
  const std::size_t size = returned.size;
  UnexpectedMessage& message =
      held_.open(returned.peer, envelope_of(returned.space, returned.tag, returned.data), returned.sequence,
                 Kind::returned, size, 0);
  message.large = std::move(returned.owned);
  message.stored = size;
  try {
    if (returned.error != Errc::ok) {
      held_.set_failed(message, returned.error, returned.reason);
    } else if (!message.large) {
      message.large = std::make_unique_for_overwrite<std::byte[]>(size);
      movers_.copy_out(returned.peer, returned.segments, size, message.bytes());
    }
  } catch (...) {
    const Error error = current_error();
    held_.set_failed(message, error.code(), error.what());
  }
  set_aside(message);
}

/// A receive that was given back in mid-transfer has ended.
void MessageReceiver::on_refilled(Operation& filler, Errc error, const char* reason) {
  Matched& matched = filler.matched();
  assert(matched.taker != nullptr ? matched.fills == nullptr && matched.taker->matched().filler == &filler
                                  : matched.fills->filler == &filler);
  if (Operation* taker = matched.taker) {
    taker->matched().filler = nullptr;
    taker->stage = Stage::arriving;
    error == Errc::ok ? deliver_whole(*taker, matched.owned, {matched.owned.get(), filler.buffer.size})
                      : operations_.finish(*taker, error, reason);
  } else if (error != Errc::ok) {
    held_.set_failed(*matched.fills, error, reason == nullptr ? "" : reason);
  } else {
    matched.fills->large = std::move(matched.owned);
    matched.fills->stored = filler.buffer.size;
    matched.fills->filler = nullptr;
  }
}

void MessageReceiver::report(Operation& receive, Errc error, const char* reason, bool released) {
  if (receive.has(option::silent)) return;
  Completion completion{.context = receive.context,
                        .cookie = receive.cookie,
                        .buffer = receive.segment.iov_base,
                        .tag = receive.pattern.tag,
                        .peer = receive.peer,
                        .error = error,
                        .has_message = !receive.has(option::multiple),
                        .released = released,
                        .reason = reason};
  if (!receive.plain && completion.has_message) {
    Matched& matched = receive.matched();
    completion.sequence = matched.sequence;
    completion.has_data = receive.has(option::has_data);
    completion.data = completion.has_data ? receive.data : 0;
    if (error == Errc::ok) {
      completion.size = receive.buffer.size;
      completion.overflow = matched.overflow;
      completion.error = matched.overflow > 0 ? Errc::truncated : Errc::ok;
      completion.bytes = matched.owned ? &matched.owned : nullptr;
    }
  }
  operations_.listener().on_complete(completion);
}

void MessageReceiver::conclude(Operation& receive, Errc error, const char* reason) {
  if (!receive.plain) {
    const Matched& matched = receive.matched();
    if (matched.filler != nullptr) matched.filler->matched().taker = nullptr;
    if (matched.fills != nullptr || matched.taker != nullptr) on_refilled(receive, error, reason);
  }
  report(receive, error, reason, receive.has(option::multiple));
}

void MessageReceiver::conclude_part(Operation& whole, Operation& part, Errc error, const char* reason) {
  if (const Operation* filler = part.matched().filler) filler->matched().taker = nullptr;
  const bool last = --whole.whole().open_parts == 0 && whole.stage == Stage::waiting;
  const bool releases = last && whole.whole().error == Errc::ok;
  report(part, error, reason, releases);
  if (releases) whole.options |= option::silent;
  if (last) operations_.finish_whole(whole);
}

void MessageReceiver::retire(Operation& receive, Errc error, const char* reason) {
  posted(receive.space).remove(receive);
  receive.stage = Stage::waiting;
  if (receive.plain || receive.whole().open_parts == 0) return operations_.finish(receive, error, reason);
  receive.details->note_error(error, reason);
}

void MessageReceiver::cancel(Operation& receive) {
  if (receive.stage == Stage::posted) retire(receive, Errc::canceled);
}

void MessageReceiver::abort(Operation& receive, Errc error) {
  const bool has_parts = !receive.plain && receive.whole().open_parts > 0;
  if (receive.stage == Stage::posted) {
    retire(receive, error);
  } else if (!has_parts) {
    operations_.finish(receive, error);
  }
  if (has_parts) operations_.abort_parts(receive, error);
}

void MessageReceiver::before_merge() {
  for (PostedQueue& queue : posted_) queue.drop_index();
}

void MessageReceiver::after_merge(const Peer& actual) {
  for (PostedQueue& queue : posted_) {
    queue.all().for_each([&](Operation& receive) {
      if (receive.peer == &actual) take_held(receive);
    });
  }
}

}  // namespace sennit::engine
