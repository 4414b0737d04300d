#include "engine/peer.hpp"

#include "engine/engine.hpp"

namespace sennit::engine {

Peer::Peer(Engine& engine, void* owner)
    : queue(*this, engine.waiting_queues()), owner(owner), engine_(engine) {
  receipts.owed.peer = receipts.awaited.peer = this;
}

void Peer::reach() { engine_.reach(*this); }

void Peer::end(const Error& reason) { engine_.end(*this, reason); }

void Peer::set_connecting() {
  assert(state_ == State::unconnected || state_ == State::connecting);
  state_ = State::connecting;
}

void Peer::set_connected(transport::Channel& channel) {
  assert(channel_ == nullptr && state_ != State::ended);
  channel.attach(*this);
  channel_ = &channel;
  state_ = State::connected;
  failure_.reset();
  queue.open(channel);
}

void Peer::set_unreachable(Error reason) {
  assert(state_ == State::connecting);
  state_ = State::unconnected;
  failure_ = std::move(reason);
}

void Peer::set_ended(Error reason) {
  state_ = State::ended;
  failure_ = std::move(reason);
  receives_outlast_ = said_goodbye_;
  queue.close();
  Receipts::forget(*this);
}

void Peer::set_alias_of(Peer& actual) {
  assert(channel_ == nullptr);
  actual_ = &actual;
  state_ = State::ended;
}

void Peer::close_channel() {
  incoming = {};
  if (transport::Channel* channel = std::exchange(channel_, nullptr)) channel->close();
}

template <typename Handler>
void Peer::guarded(Handler&& handler) {
  try {
    handler();
  } catch (...) {
    end(current_error());
  }
}

[[gnu::flatten]] void Peer::on_frame(wire::Header header, const std::byte* body) {
  if (incoming.left > 0 || !engine_.receiver().on_short_message<false>(*this, header, body)) [[unlikely]]
    on_any_frame(header, body);
}

[[gnu::flatten, gnu::noinline]] void Peer::on_any_frame(wire::Header header, const std::byte* body) {
  if (incoming.left == 0 && engine_.receiver().on_short_message<true>(*this, header, body)) return;
  guarded([&] { engine_.on_frame(*this, header, body); });
}

void Peer::on_payload(Bytes bytes) {
  guarded([&] { engine_.on_payload(*this, bytes); });
}

memory::Segments Peer::landing(std::span<iovec> room, std::size_t limit) {
  return Engine::landing(*this, room, limit);
}

void Peer::on_landed(std::size_t size) {
  guarded([&] { engine_.on_landed(*this, size); });
}

void Peer::on_pulled(transport::PullId pull, bool succeeded) {
  guarded([&] { engine_.on_pulled(*this, static_cast<wire::Id>(pull), succeeded); });
}

void Peer::on_closed(const Error& reason) {
  guarded([&] { end(said_goodbye_ ? Error(Errc::peer_lost, "it closed its endpoint") : reason); });
}

}  // namespace sennit::engine
