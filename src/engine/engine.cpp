#include "engine/engine.hpp"

#include "engine/movers/device_mover.hpp"
#include "engine/pending.hpp"

namespace sennit::engine {
namespace {

/// A peer may be ending for want of memory, and must end all the same.
Error explain(const char* event, Environment& environment, const Peer& peer, const Error& reason) noexcept {
  try {
    return make_error(reason.code(), "{} {}: {}", event, environment.name_of(peer), reason.what());
  } catch (const std::exception&) {
    return reason;
  }
}

}  // namespace

Engine::Engine(Environment& environment, Listener& listener, const memory::RegionTable& regions,
               const DeviceSettings& devices)
    : environment_(environment),
      operations_(listener, credit_),
      receipts_(environment, operations_),
      scheduler_(environment, operations_, receipts_),
      movers_(environment, operations_, scheduler_, devices),
      sender_(operations_, scheduler_, receipts_, movers_),
      receiver_(operations_, credit_, receipts_, movers_),
      access_(operations_, scheduler_, movers_),
      server_(operations_, movers_, regions) {}

void Engine::set_peer_to_peer(memory::PeerToPeer mode) { movers_.device().mode = memory::effective(mode); }

bool Engine::shares_device_memory() const { return movers_.shares_device_memory(); }

bool Engine::tick() {
  const std::size_t before = operations_.requests();
  operations_.tick();
  const bool awaits_receipts = receipts_.tick();
  if (operations_.requests() != before) ++changes_;
  const bool watches_memory = movers_.device().tick();
  return sender_.tick() || awaits_receipts || watches_memory;
}

[[gnu::noinline]] void Engine::on_other_frame(Peer& peer, wire::Header header, const std::byte* bytes) {
  using wire::Type;
  if (peer.incoming.left > 0) fail(Errc::protocol, "it sent a frame in the middle of a payload");
  wire::Reader body({bytes, header.size});
  switch (header.type) {
    case Type::long_message:
    case Type::offer: {
      const auto envelope = wire::Envelope::read(header.flags, body);
      return receiver_.on_other_message(peer, envelope, header.type, body);
    }
    case Type::retract:
      return receiver_.on_retract(peer, body);
    case Type::credit:
      return credit_.on_frame(peer, header, body);
    case Type::receipt:
      return receipts_.on_frame(peer, body);
    case Type::fetch:
      return movers_.on_fetch(peer, body);
    case Type::data:
      return movers_.on_data(peer, header, body);
    case Type::exposed:
      return movers_.on_exposed(peer, header, body);
    case Type::done:
      return movers_.on_done(peer, body);
    case Type::device:
      return movers_.device().on_frame(peer, header, body);
    case Type::write:
      return server_.on_write(peer, header, body);
    case Type::read:
      return server_.on_read(peer, body);
    case Type::atomic:
      return server_.on_atomic(peer, header, body);
    case Type::query:
      return server_.on_query(peer, body);
    case Type::mapping:
      return access_.on_mapping(peer, body);
    case Type::goodbye:
      return peer.note_goodbye();
    default:
      fail(Errc::protocol, "it sent a frame of the unknown type {}", static_cast<int>(header.type));
  }
}

void Engine::on_payload(Peer& peer, Bytes bytes) {
  const Peer::Incoming& incoming = peer.incoming;
  if (bytes.size() > incoming.left) fail(Errc::protocol, "it sent payload that no frame announced");
  if (Operation* sink = incoming.sink) {
    StreamMover::of(*sink).store(*sink, bytes.first(std::min(bytes.size(), sink->transit().cursor.left())));
  } else if (incoming.message != nullptr) {
    copy_bytes(incoming.message->bytes() + incoming.message->stored, bytes.data(), bytes.size());
  }
  on_payload_moved(peer, bytes.size());
}

memory::Segments Engine::landing(Peer& peer, std::span<iovec> room, std::size_t limit) {
  const Peer::Incoming& incoming = peer.incoming;
  limit = std::min(limit, incoming.left);
  if (Operation* sink = incoming.sink) return StreamMover::of(*sink).landing(*sink, room, limit);
  if (incoming.message == nullptr || room.empty()) return {};
  room[0] = {incoming.message->bytes() + incoming.message->stored, limit};
  return room.first(1);
}

void Engine::on_landed(Peer& peer, std::size_t size) {
  if (Operation* sink = peer.incoming.sink) StreamMover::of(*sink).on_landed(*sink, size);
  on_payload_moved(peer, size);
}

void Engine::on_payload_moved(Peer& peer, std::size_t size) {
  Peer::Incoming& incoming = peer.incoming;
  if (incoming.message != nullptr) incoming.message->stored += size;
  incoming.left -= size;
  if (incoming.left > 0) return;
  const Peer::Incoming ended = std::exchange(incoming, {});
  receiver_.on_payload_end(peer, ended);
  movers_.deliver(peer, ended.sink, {}, 0);
}

void Engine::reach(Peer& peer) {
  if (peer.state() != Peer::State::unconnected) return;
  environment_.dial(peer);
  peer.set_connecting();
}

void Engine::announce(Peer& peer) {
  ++changes_;
  operations_.listener().on_peer(peer);
}

void Engine::connect(Peer& peer, transport::Channel& channel) {
  peer.set_connected(channel);
  credit_.open(peer);
  announce(peer);
}

void Engine::give_up(Peer& peer, const Error& reason) {
  if (peer.state() != Peer::State::connecting) return;
  peer.set_unreachable(explain("cannot reach", environment_, peer, reason));
  fail_operations(peer, true);
  announce(peer);
}

[[gnu::noinline]] void Engine::end(Peer& peer, const Error& reason) {
  if (peer.state() == Peer::State::ended) return;
  receipts_.settle(peer);
  peer.set_ended(explain("lost", environment_, peer, reason));
  try {
    environment_.on_ended(peer);
  } catch (const std::bad_alloc&) {
    // Its operations must fail all the same.
  }
  fail_operations(peer, peer.silent());
  receiver_.on_ended(peer);
  credit_.reclaim(peer);
  movers_.device().forget(peer);
  server_.on_ended(peer);
  peer.close_channel();
  announce(peer);
}

void Engine::end_receives(Peer& peer) {
  if (!peer.end_receives()) return;
  fail_operations(peer, true);
  ++changes_;
}

void Engine::fail_operations(Peer& peer, bool receives) {
  if (peer.unused()) return;
  const Error& reason = peer.failure().value();
  operations_.for_each([&](Operation& operation) {
    if (operation.peer != &peer) return;
    if (operation.stage == Stage::posted) {
      if (receives) receiver_.retire(operation, reason.code(), reason.what());
    } else if (operation.plain ||
               operation.whole().open_parts == 0) {  // The others end with their last part.
      operations_.finish(operation, reason.code(), reason.what());
    }
  });
}

void Engine::merge(Peer& alias, Peer& actual) {
  alias.set_alias_of(actual);
  receiver_.before_merge();
  operations_.for_each([&](Operation& operation) {
    if (operation.peer != &alias) return;
    operation.pattern.source = operation.peer = &actual;
    --alias.references;
    ++actual.references;
  });
  receiver_.after_merge(actual);
  actual.queue.take_requests_of(alias.queue);
  actual.state() == Peer::State::ended ? fail_operations(actual, true) : reach(actual);
}

void Engine::stop(Reports reports) {
  if (operations_.stopped()) return;
  if (reports == Reports::end) operations_.mute();
  sender_.drop_last_in_line();
  operations_.stop();
  // Nobody will receive these, and a peer that is closing too may be waiting to be rid of them.
  receiver_.discard_all(nullptr);
  copy_alone();
}

Engine::Unsent Engine::unsent() {
  Unsent unsent{.other = operations_.unattended()};
  if (operations_.unattended() > 0) {
    operations_.for_each([&](const Operation& request) {
      if (!request.has(option::inject | option::detached) || request.details->withdrawn != Errc::ok) return;
      const Pending pending = describe(operations_, request);
      unsent.bytes += pending.size - pending.moved;
    });
  }
  scheduler_.waiting().for_each([&](const SendQueue& queue) { unsent.other += queue.unsent(); });
  return unsent;
}

void Engine::goodbye(Peer& peer) {
  Receipts::flush(peer);
  peer.queue.reply({0, wire::Type::goodbye}, {});
}

}  // namespace sennit::engine
