// A message leaves in one frame, as a frame and payload, or as an offer that waits for its receive.
#include "engine/engine.hpp"

namespace sennit::engine {
namespace {

std::uint8_t flags_of(Space space, std::uint32_t options) {
  return static_cast<std::uint8_t>(static_cast<std::uint32_t>(space) | (options & option::has_data));
}

bool needs_answer(std::uint32_t options, const transport::Traits& traits) {
  return (options & option::on_delivery) != 0 ||
         ((options & option::on_arrival) != 0 && !traits.commit_is_arrival);
}

}  // namespace

Errc Engine::send(const Request& request) {
  if (unlocated(request)) [[unlikely]]
    return locate_and_send(request);
  Peer& peer = *request.peer;
  transport::Channel* channel = peer.clear_;
  const std::size_t size = request.size;
  constexpr std::uint32_t special = option::on_arrival | option::on_delivery | option::on_match |
                                    option::after_all | option::after_writes | option::after_reads;
  if (channel == nullptr || size > peer.inline_limit_ || size + wire::message_overhead > peer.credit_ ||
      request.segments.size() != 1) [[unlikely]] {
    return send_slowly(request);
  }
  if ((request.options & special) != 0 &&
      ((request.options & option::on_match) != 0 || needs_answer(request.options, channel->traits()) ||
       held_back(peer, request.options))) {
    return send_slowly(request);
  }
  const wire::Envelope envelope{flags_of(request.space, request.options), request.tag, request.data};
  const auto body_size = static_cast<std::uint32_t>(envelope.size() + size);
  std::byte* body = channel->reserve(body_size);
  if (body == nullptr) [[unlikely]]
    return send_slowly(request);
  copy_bytes(envelope.write(body), request.segments[0].iov_base, size);
  channel->commit({body_size, wire::Type::message, envelope.flags}, (request.options & option::more) != 0);
  peer.credit_ -= size + wire::message_overhead;
  ++peer.statistics_.messages_sent;
  peer.statistics_.bytes_sent += size;
  listener_->on_complete({.context = request.context, .cookie = request.cookie, .size = size, .peer = &peer});
  return Errc::ok;
}

[[gnu::noinline]] Errc Engine::send_slowly(const Request& request) {
  return can_open(request) ? submit(open(Role::send, request)) : Errc::again;
}

Engine::Started Engine::start_send(Operation& operation) {
  Peer& peer = *operation.peer;
  transport::Channel& channel = *peer.channel_;
  const std::size_t size = operation.buffer.size;
  wire::Envelope envelope{flags_of(operation.space, operation.options), operation.pattern.tag, operation.data,
                          operation.id()};
  if (size > channel.traits().eager_limit || operation.buffer.placement != nullptr ||
      operation.has(option::on_match))
    return offer(operation, envelope);
  if (size + wire::message_overhead > peer.credit_) {
    return seek_credit(peer) == Started::held ? Started::held : offer(operation, envelope);
  }

  if (needs_answer(operation.options, channel.traits())) envelope.flags |= wire::flag::has_id;
  const bool whole = size <= peer.inline_limit_;
  const auto body_size = static_cast<std::uint32_t>(envelope.size() + (whole ? size : sizeof(std::uint64_t)));
  std::byte* body = channel.reserve(body_size);
  if (body == nullptr) return Started::no_room;
  operation.unlink();
  operation.stage = Stage::sending;
  if (envelope.has_id()) owe(operation, Debt::message);
  peer.credit_ -= size + wire::message_overhead;
  ++peer.statistics_.messages_sent;
  peer.statistics_.bytes_sent += size;

  memory::Cursor& cursor = operation.extras->cursor;
  cursor = {operation.buffer.segments, size};
  if (whole) {
    cursor.gather(envelope.write(body), size);
    channel.commit({body_size, wire::Type::message, envelope.flags},
                   operation.has(option::more) || !peer.backlog_.empty());
    on_streamed(operation);
  } else {
    store(envelope.write(body), std::uint64_t{size});
    channel.commit({body_size, wire::Type::long_message, envelope.flags}, true);
    follow(operation, size);
  }
  return Started::yes;
}

Engine::Started Engine::offer(Operation& operation, wire::Envelope envelope) {
  Peer& peer = *operation.peer;
  envelope.flags |= wire::flag::has_id;
  Ticket room;
  const Bytes ticket = expose(operation, room);
  envelope.flags |= ticket_flag(operation);
  const auto body_size = static_cast<std::uint32_t>(envelope.size() + sizeof(std::uint64_t) + ticket.size());
  std::byte* body = peer.channel_->reserve(body_size);
  if (body == nullptr) {
    withdraw(operation);
    return Started::no_room;
  }
  operation.unlink();
  operation.stage = Stage::offered;
  owe(operation, Debt::message);
  copy_bytes(store(envelope.write(body), std::uint64_t{operation.buffer.size}), ticket.data(), ticket.size());
  peer.channel_->commit({body_size, wire::Type::offer, envelope.flags}, operation.has(option::more));
  ++peer.statistics_.messages_sent;
  peer.statistics_.bytes_sent += operation.buffer.size;
  return Started::yes;
}

}  // namespace sennit::engine
