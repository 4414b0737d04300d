// Moves the bytes of rendezvous, reads and writes from a source to a sink. The sink decides how:
//
//   source                         sink
//   offered   -- ticket -->        pulling, if the link can; it falls back to fetching if that fails
//   streaming <-- fetch --         fetching
//   waiting   -- data, payload --> fetching
//             <-- done --          ends
//
// Either end that fails sends `done` with the error instead.
#include <algorithm>

#include "engine/devices.hpp"
#include "engine/engine.hpp"

namespace sennit::engine {
namespace {

/// Other frames to the peer wait while one chunk leaves.
constexpr std::size_t chunk_size = MiB;

}  // namespace

Bytes Engine::expose(Operation& source, Ticket& room) {
  if (source.buffer.placement != nullptr) return devices_->expose(source, room);
  transport::Channel& channel = *source.peer->channel_;
  // Small offers, made for want of credit, may wait for long and would use up the link's exposures.
  if (source.buffer.size <= channel.traits().eager_limit) return {};
  MutableBytes ticket(room);
  source.extras->exposure = channel.expose(source.buffer, ticket);
  return source.extras->exposure ? ticket : Bytes();
}

std::uint8_t Engine::ticket_flag(const Operation& source) {
  return source.buffer.placement != nullptr && !source.extras->exposure ? wire::flag::device_ticket : 0;
}

void Engine::withdraw(Operation& source) {
  if (const auto exposure = std::exchange(source.extras->exposure, std::nullopt)) {
    source.peer->channel_->withdraw(*exposure);
  }
}

void Engine::on_fetch(Peer& peer, wire::Reader body) {
  const auto fetch = body.take<wire::Fetch>();
  Operation* source = find(fetch.source, peer);
  if (source == nullptr)
    return send_done(peer, fetch.sink, Errc::canceled, "its sender gave the transfer up");
  if (source->stage != Stage::offered || fetch.size == 0 || fetch.size > source->buffer.size) {
    fail(Errc::protocol, "it fetched bytes that were not offered");
  }
  withdraw(*source);
  if (source->buffer.placement != nullptr && !devices_->begin_stream(*source, fetch, body.rest())) return;
  stream(*source, fetch.sink, fetch.size);
}

void Engine::stream(Operation& source, wire::Id sink, std::size_t size) {
  source.stage = Stage::streaming;
  source.extras->remote = sink;
  source.extras->cursor = {source.buffer.segments, size};
  source.peer->streams_.push_back(source);
  wake(*source.peer);
}

bool Engine::send_data(Operation& source) {
  if (source.buffer.placement != nullptr) return devices_->send_data(source);
  transport::Channel& channel = *source.peer->channel_;
  memory::Cursor& cursor = source.extras->cursor;
  const wire::Data data{source.extras->remote, std::min(cursor.left(), chunk_size)};
  const bool whole = data.size <= source.peer->inline_limit_;
  const auto body_size = static_cast<std::uint32_t>(sizeof data + (whole ? data.size : 0));
  std::byte* body = channel.reserve(body_size);
  if (body == nullptr) return false;
  body = store(body, data);
  if (whole) cursor.gather(body, data.size);
  channel.commit({body_size, wire::Type::data, whole ? std::uint8_t{0} : wire::flag::follows}, !whole);
  if (whole) {
    on_streamed(source);
  } else {
    follow(source, data.size);
  }
  return true;
}

/// The link has taken the source's last byte.
void Engine::on_streamed(Operation& source) {
  source.unlink();
  source.stage = Stage::waiting;
  source.extras->remote = wire::Id::none;
  // The target of a read is told nothing more, and neither is a sender that asked for no answer.
  if (source.role == Role::serve_read || source.extras->debt == Debt::none) finish(source, Errc::ok);
}

void Engine::fill(Operation& sink, wire::Id source, Bytes ticket, std::uint8_t flags) {
  sink.extras->remote = source;
  if (sink.buffer.size == 0) return finish(sink, Errc::ok);
  const bool device_ticket = (flags & wire::flag::device_ticket) != 0;
  if (sink.buffer.placement != nullptr) return devices_->fill(sink, ticket, device_ticket);
  if (ticket.empty() || device_ticket) return fetch(sink);
  transport::Channel& channel = *sink.peer->channel_;
  sink.buffer.erasable = sink.role != Role::serve_write;
  sink.extras->streamed_by_choice = !channel.prefers_pull(sink.buffer);
  if (!sink.extras->streamed_by_choice &&
      channel.pull(static_cast<transport::PullId>(sink.id()), ticket, sink.buffer)) {
    sink.stage = Stage::pulling;
  } else {
    fetch(sink);
  }
}

void Engine::fetch(Operation& sink, Bytes reason) {
  sink.stage = Stage::fetching;
  sink.extras->cursor = {sink.buffer.segments, sink.buffer.size};
  reply(*sink.peer, {0, wire::Type::fetch},
        bytes_of(wire::Fetch{sink.extras->remote, sink.id(), sink.buffer.size}), reason);
}

void Engine::on_pulled(Peer& peer, wire::Id id, bool succeeded) {
  Operation* sink = find(id, peer);
  if (sink == nullptr || sink->stage != Stage::pulling) return;
  if (!succeeded) return fetch(*sink);
  sink->stage = Stage::waiting;
  peer.statistics_.direct_bytes += sink->buffer.size;
  finish(*sink, Errc::ok);
}

void Engine::on_exposed(Peer& peer, Header header, wire::Reader body) {
  const auto exposed = body.take<wire::Exposed>();
  Operation* sink = find(exposed.sink, peer);
  if (sink == nullptr) return send_done(peer, exposed.source, Errc::canceled);
  if (sink->role != Role::read || sink->stage != Stage::fetching || sink->extras->remote != wire::Id::none ||
      peer.incoming_.operation == sink || body.rest().size() > wire::max_ticket) {
    fail(Errc::protocol, "it exposed bytes that were not asked for");
  }
  fill(*sink, exposed.source, body.rest(), header.flags);
}

void Engine::on_data(Peer& peer, Header header, wire::Reader body) {
  const auto data = body.take<wire::Data>();
  const bool follows = (header.flags & wire::flag::follows) != 0;
  Operation* sink = find(data.sink, peer);
  if (data.size == 0 || body.rest().size() != (follows ? 0 : data.size) ||
      (sink != nullptr && (sink->stage != Stage::fetching || data.size > sink->extras->cursor.left()))) {
    fail(Errc::protocol, "it sent data that was not asked for");
  }
  if (sink != nullptr) store_bytes(*sink, body.rest());
  expect_payload(peer, sink, follows ? data.size : 0);
}

/// The next `size` bytes of payload are the sink's, or with no sink are dropped. A full sink then ends.
void Engine::expect_payload(Peer& peer, Operation* sink, std::size_t size) {
  if (size > 0) {
    peer.incoming_ = {size, sink, nullptr};
  } else if (sink != nullptr && sink->extras->cursor.left() == 0) {
    if (sink->role == Role::receive) peer.stop_polling = posted(sink->space).all().empty();
    if (sink->buffer.placement != nullptr) return devices_->arrived(*sink);
    finish(*sink, Errc::ok);
  }
}

/// Drops what does not fit.
void Engine::store_bytes(Operation& sink, Bytes bytes) {
  memory::Cursor& cursor = sink.extras->cursor;
  bytes = bytes.first(std::min(bytes.size(), cursor.left()));
  if (sink.buffer.placement != nullptr) return devices_->store(sink, bytes);
  cursor.scatter(bytes.data(), bytes.size());
}

void Engine::on_payload(Peer& peer, Bytes bytes) {
  const Peer::Incoming& incoming = peer.incoming_;
  if (bytes.size() > incoming.left) fail(Errc::protocol, "it sent payload that no frame announced");
  if (incoming.operation != nullptr) {
    store_bytes(*incoming.operation, bytes);
  } else if (incoming.arrival != nullptr) {
    copy_bytes(incoming.arrival->bytes() + incoming.arrival->stored, bytes.data(), bytes.size());
  }
  on_payload_moved(peer, bytes.size());
}

memory::Segments Engine::landing(Peer& peer, std::span<iovec> room, std::size_t limit) {
  const Peer::Incoming& incoming = peer.incoming_;
  limit = std::min(limit, incoming.left);
  if (Operation* sink = incoming.operation) {
    return sink->buffer.placement != nullptr ? devices_->landing(*sink, room, limit)
                                             : sink->extras->cursor.peek(room, limit);
  }
  if (incoming.arrival == nullptr || room.empty()) return {};
  room[0] = {incoming.arrival->bytes() + incoming.arrival->stored, limit};
  return room.first(1);
}

void Engine::on_landed(Peer& peer, std::size_t size) {
  if (Operation* sink = peer.incoming_.operation) {
    sink->extras->cursor.skip(size);
    if (sink->buffer.placement != nullptr) sink->extras->passage->in->filled(size);
  }
  on_payload_moved(peer, size);
}

void Engine::on_payload_moved(Peer& peer, std::size_t size) {
  Peer::Incoming& incoming = peer.incoming_;
  if (incoming.arrival != nullptr) incoming.arrival->stored += size;
  incoming.left -= size;
  if (incoming.left > 0) return;
  const Peer::Incoming ended = std::exchange(incoming, {});
  if (ended.arrival != nullptr) acknowledge(*ended.arrival);
  expect_payload(peer, ended.operation, 0);
}

void Engine::on_done(Peer& peer, wire::Reader body) {
  const auto done = body.take<wire::Done>();
  Operation* operation = find(done.id, peer);
  if (operation == nullptr) return;
  const bool is_sink = operation->stage == Stage::pulling || operation->stage == Stage::fetching;
  if (done.error > static_cast<std::uint64_t>(last_errc) || body.rest().size() > wire::max_error_text ||
      (is_sink ? done.error == 0 && operation->buffer.size > 0 : operation->extras->debt == Debt::none)) {
    fail(Errc::protocol, "it ended an operation that was not waiting for that");
  }
  operation->extras->remote = wire::Id::none;
  if (done.error == 0) {
    if (operation->extras->exposure) peer.statistics_.direct_bytes += operation->buffer.size;
    return finish(*operation, Errc::ok);
  }
  const auto error = static_cast<Errc>(done.error);
  const std::string_view text(reinterpret_cast<const char*>(body.rest().data()), body.rest().size());
  finish(*operation, error,
         fmt::format("{} answered: {}", environment_.name_of(peer), text.empty() ? describe(error) : text)
             .c_str());
}

}  // namespace sennit::engine
