#include "engine/message_sender.hpp"

#include "base/log.hpp"

namespace sennit::engine {
namespace {

constexpr unsigned stalled_ticks_to_warn = 20;

}  // namespace

[[gnu::noinline]] Errc MessageSender::locate_and_send(const Request& request) {
  memory::Placement found;
  const Request located = Movers::locate(request, found);
  return movers_.unlocated(located) ? queue(located) : send(located);
}

[[gnu::noinline]] Errc MessageSender::queue(const Request& request) {
  if (!operations_.admits(request)) return Errc::again;
  Operation& send = movers_.open(Role::send, request);
  send.details->bulk = request.size > limit::small_transfer;
  if (!send_for_receipt(send)) scheduler_.submit(send);
  return Errc::ok;
}

/// The way past the queue for a small message that only needs a receipt. False if it has not left.
bool MessageSender::send_for_receipt(Operation& send) {
  Peer& peer = *send.peer;
  const transport::Channel* channel = peer.queue.clear();
  if ((send.options & ~option::has_data) != option::on_arrival || send.buffer.segments.size() != 1 ||
      send.buffer.placement != nullptr || channel == nullptr || channel->traits().commit_is_arrival) {
    return false;
  }
  receipts_.before_request(peer);
  const auto flags =
      static_cast<std::uint8_t>(flags_of(send.space, send.options) | wire::flag::wants_receipt);
  const Bytes bytes(static_cast<const std::byte*>(send.segment.iov_base), send.buffer.size);
  bool sent = false;
  operations_.set_up(send, [&](const Operation& opened) {
    sent = try_send(peer, {flags, opened.pattern.tag, opened.data}, bytes);
  });
  if (!sent) return false;
  peer.queue.start(send, Outstanding::message);
  movers_.choose(send);
  Receipts::ask(send);
  receipts_.await(send);
  return true;
}

/// False if the send has ended instead, at the front of its queue.
bool MessageSender::prepare(Operation& send) {
  const Errc withdrawn = send.details->withdrawn;
  if (withdrawn == Errc::ok && send.buffer.placement == nullptr) return true;
  preparing_ = send.id();
  if (withdrawn != Errc::ok) {
    operations_.finish(send, withdrawn,
                       withdrawn == Errc::peer_lost ? "it closed its endpoint" : "it gave it up");
  }
  const bool ready = withdrawn == Errc::ok && movers_.prepare(send);
  preparing_ = OperationId::none;
  return ready;
}

Step MessageSender::start(Operation& send) {
  assert(send.role == Role::send && send.stage == Stage::queued &&
         send.details->outstanding == Outstanding::none);
  Peer& peer = *send.peer;
  const wire::Envelope envelope{flags_of(send.space, send.options), send.pattern.tag, send.data, send.id()};
  const std::size_t size = send.buffer.size;
  if (!prepare(send)) return Step::done;
  if (size > peer.channel()->traits().eager_limit || send.buffer.placement != nullptr ||
      send.has(option::on_match))
    return offer(send, envelope);
  if (peer.credit.covers(size)) return send_eagerly(send, envelope);
  if (peer.credit.refused()) return offer(send, envelope);
  if (peer.credit.start_request())
    peer.queue.reply({0, wire::Type::credit, wire::flag::credit_request}, bytes_of(std::uint64_t{0}));
  return Step::held;
}

Step MessageSender::send_eagerly(Operation& send, wire::Envelope envelope) {
  Peer& peer = *send.peer;
  transport::Channel& channel = *peer.channel();
  const std::size_t size = send.buffer.size;
  assert(peer.credit.covers(size) && send.buffer.placement == nullptr);
  const std::uint8_t answer = answer_for(send.options, channel.traits());
  envelope.flags |= answer;
  const bool whole = size <= peer.queue.inline_limit();
  const auto body_size = static_cast<std::uint32_t>(envelope.size() + (whole ? size : sizeof(std::uint64_t)));
  std::byte* body = channel.reserve(body_size);
  if (body == nullptr) return Step::no_room;
  peer.queue.start(send, answer != 0 ? Outstanding::message : Outstanding::none);
  send.stage = Stage::sending;
  if (answer == wire::flag::wants_receipt) Receipts::ask(send);
  peer.credit.spend(size);
  peer.counts.note_sent(size);
  movers_.choose(send);
  send.rewind();
  if (whole) {
    send.transit().cursor.gather(envelope.write(body), size);
    channel.commit({body_size, wire::Type::message, envelope.flags},
                   send.has(option::more) || peer.queue.has_requests());
    scheduler_.on_sent(send);
  } else {
    store(envelope.write(body), std::uint64_t{size});
    channel.commit({body_size, wire::Type::long_message, envelope.flags}, true);
    StreamMover::announce(send, size);
  }
  return Step::done;
}

Step MessageSender::offer(Operation& send, wire::Envelope envelope) {
  Peer& peer = *send.peer;
  StreamMover& mover = movers_.choose(send);
  Ticket::Room room;
  const Ticket ticket = mover.expose(send, room);
  envelope.flags |= wire::flag::has_id | ticket.flag();
  const auto body_size =
      static_cast<std::uint32_t>(envelope.size() + sizeof(std::uint64_t) + ticket.bytes.size());
  std::byte* body = peer.channel()->reserve(body_size);
  if (body == nullptr) {
    mover.release(send);
    return Step::no_room;
  }
  peer.queue.start(send, Outstanding::message);
  send.stage = Stage::offered;
  copy_bytes(store(envelope.write(body), std::uint64_t{send.buffer.size}), ticket.bytes.data(),
             ticket.bytes.size());
  peer.channel()->commit({body_size, wire::Type::offer, envelope.flags}, send.has(option::more));
  peer.counts.note_sent(send.buffer.size);
  if (send.space == Space::notification && operations_.find(stalled_) == nullptr) {
    stalled_ = send.id();
    stalled_ticks_ = 0;
  }
  return Step::done;
}

bool MessageSender::tick() {
  if (operations_.find(stalled_) == nullptr) return false;
  if (++stalled_ticks_ == stalled_ticks_to_warn) {
    warn_once("notification",
              "a peer does not take its notifications and can hold no more, so they and the transfers that "
              "carry them wait. Have it take them, or send none.");
  }
  return stalled_ticks_ < stalled_ticks_to_warn;
}

/// Replies leave before the next request, so this keeps the message's place.
void MessageSender::send_withdrawal(const Operation& send, Errc error, std::string_view reason) {
  const auto flags = static_cast<std::uint8_t>(flags_of(send.space, 0) | wire::flag::withdrawn);
  send.peer->queue.reply(
      {0, wire::Type::offer, flags},
      bytes_of(std::array{send.pattern.tag, send.buffer.size, static_cast<std::uint64_t>(error)}),
      std::as_bytes(std::span(reason.substr(0, wire::max_error_text))));
}

void MessageSender::on_sent(Operation& send) {
  assert(send.stage == Stage::waiting && send.transit().cursor.left() == 0);
  if (send.details->receipt != 0) return receipts_.await(send);
  if (send.details->outstanding == Outstanding::none) operations_.finish(send, Errc::ok);
}

void MessageSender::conclude(Operation& send, Errc error, const char* reason) {
  if (send.id() == preparing_) send_withdrawal(send, error, reason == nullptr ? describe(error) : reason);
  operations_.report(send, error, reason);
}

void MessageSender::cancel(Operation& send) {
  if (send.stage == Stage::queued) return operations_.finish(send, Errc::canceled);
  if (send.stage == Stage::offered && !std::exchange(send.details->retracted, true))
    send.peer->queue.reply({0, wire::Type::retract}, bytes_of(send.id()));
}

// The program does not learn how far an aborted send had come, so its receive must not get the next message
// instead. An offer stays with the peer, whose fetch then fails, and a queued send leaves a place holder.
void MessageSender::abort(Operation& send, Errc error) {
  if (send.details->parent != nullptr) {
    if (send.stage == Stage::offered) cancel(send);
  } else if (send.stage == Stage::queued) {
    keep_place(send, operations_.stopped() ? Errc::peer_lost : error);
  }
  operations_.finish(send, error);
}

void MessageSender::keep_place(Operation& send, Errc error) try {
  assert(send.stage == Stage::queued && error != Errc::ok);
  Operation& holder = operations_.open(Role::send, {.peer = send.peer,
                                                    .tag = send.pattern.tag,
                                                    .options = option::inject | option::silent,
                                                    .space = send.space});
  holder.buffer.size = send.buffer.size;
  holder.details->withdrawn = error;
  send.peer->queue.insert_request(send, holder);
} catch (const std::bad_alloc&) {
  send.peer->queue.note_fault();
}

void MessageSender::drop_last_in_line() {
  operations_.for_each([&](Operation& last) {
    if (last.stage != Stage::queued || last.peer->queue.ordered().back() != &last) return;
    const List<Operation>& line = last.peer->queue.ordered();
    for (Operation* request = &last; request != nullptr;) {
      Operation* before = line.before(*request);
      if (request->role == Role::send) {
        if (request->outlasts_close() && request->details->withdrawn == Errc::ok) return;
        operations_.finish(*request, Errc::canceled);
      }
      request = before;
    }
  });
}

}  // namespace sennit::engine
