// The life of peers, and the dispatch of their frames.
#include "engine/engine.hpp"
#include "engine/devices.hpp"

namespace sennit::engine {
namespace {

class Deaf final : public Listener {
  void on_complete(const Completion& /*completion*/) override {}
  void on_access(const Access& /*access*/) override {}
};

/// A peer may be ending for want of memory, and must end all the same.
Error explain(const char* event, Environment& environment, const Peer& peer, const Error& reason) noexcept {
  try {
    return make_error(reason.code(), "{} {}: {}", event, environment.name_of(peer), reason.what());
  } catch (const std::exception&) {
    return reason;
  }
}

}  // namespace

template <typename Handler>
void Peer::guarded(Handler&& handler) {
  try {
    handler();
  } catch (...) {
    engine_.end(*this, current_error());
  }
}

[[gnu::flatten]] void Peer::on_frame(wire::Header header, const std::byte* body) {
  guarded([&] { engine_.on_frame(*this, header, body); });
}

void Peer::on_payload(Bytes bytes) {
  guarded([&] { engine_.on_payload(*this, bytes); });
}

memory::Segments Peer::landing(std::span<iovec> room, std::size_t limit) {
  return engine_.landing(*this, room, limit);
}

void Peer::on_landed(std::size_t size) {
  guarded([&] { engine_.on_landed(*this, size); });
}

void Peer::on_pulled(transport::PullId pull, bool succeeded) {
  guarded([&] { engine_.on_pulled(*this, static_cast<wire::Id>(pull), succeeded); });
}

void Peer::on_closed(const Error& reason) {
  guarded(
      [&] { engine_.end(*this, said_goodbye_ ? Error(Errc::peer_lost, "it closed its endpoint") : reason); });
}

Engine::Engine(Environment& environment, Listener& listener, const memory::RegionTable& regions,
               const DeviceSettings& devices)
    : listener_(&listener),
      locates_(devices.locate),
      devices_(std::make_unique<Devices>(*this, devices)),
      environment_(environment),
      regions_(regions) {}

Engine::~Engine() = default;

void Engine::on_frame(Peer& peer, Header header, const std::byte* body) {
  if (peer.incoming_.left > 0) [[unlikely]]
    fail(Errc::protocol, "it sent a frame in the middle of a payload");
  const wire::Reader reader({body, header.size});
  if (header.type == wire::Type::message) [[likely]] {
    on_message(peer, header, reader);
  } else {
    on_other_frame(peer, header, reader);
  }
}

[[gnu::noinline]] void Engine::on_other_frame(Peer& peer, Header header, wire::Reader body) {
  using wire::Type;
  switch (header.type) {
    case Type::long_message:
    case Type::offer: {
      const auto envelope = wire::Envelope::read(header.flags, body);
      return on_other_message(peer, envelope, header.type, body);
    }
    case Type::credit:
      return on_credit(peer, header, body);
    case Type::fetch:
      return on_fetch(peer, body);
    case Type::data:
      return on_data(peer, header, body);
    case Type::exposed:
      return on_exposed(peer, header, body);
    case Type::done:
      return on_done(peer, body);
    case Type::retract:
      return on_retract(peer, body);
    case Type::write:
      return on_write(peer, header, body);
    case Type::read:
      return on_read(peer, body);
    case Type::atomic:
      return on_atomic(peer, header, body);
    case Type::device:
      return devices_->on_frame(peer, header, body);
    case Type::goodbye:
      peer.said_goodbye_ = true;
      return;
    default:
      fail(Errc::protocol, "it sent a frame of the unknown type {}", static_cast<int>(header.type));
  }
}

void Engine::reach(Peer& peer) {
  if (peer.state_ != Peer::State::unconnected) return;
  environment_.dial(peer);
  peer.state_ = Peer::State::connecting;
}

void Engine::connect(Peer& peer, transport::Channel& channel) {
  channel.attach(peer);
  peer.channel_ = &channel;
  peer.state_ = Peer::State::connected;
  peer.failure_.reset();
  const transport::Traits& traits = channel.traits();
  peer.inline_limit_ = std::min(traits.max_body - wire::max_envelope, traits.eager_limit);
  peer.guarded([&] { welcome(peer); });
}

void Engine::give_up(Peer& peer, const Error& reason) {
  if (peer.state_ != Peer::State::connecting) return;
  peer.state_ = Peer::State::unconnected;
  peer.failure_ = explain("cannot reach", environment_, peer, reason);
  fail_operations(peer, true);
}

[[gnu::noinline]] void Engine::end(Peer& peer, const Error& reason) {
  if (peer.state_ == Peer::State::ended) return;
  peer.state_ = Peer::State::ended;
  peer.clear_ = nullptr;
  peer.failure_ = explain("lost", environment_, peer, reason);
  try {
    environment_.on_ended(peer);
  } catch (const std::bad_alloc&) {
    // Its operations must fail all the same.
  }
  peer.lingering_ = peer.said_goodbye_;
  fail_operations(peer, !peer.lingering_);

  // Whole messages stay to be received. One that never came whole fails the receive that takes it.
  peer.incoming_ = {};
  peer.outgoing_ = {};
  peer.replies_ = std::vector<std::byte>();
  peer.replies_sent_ = 0;
  peer.unlink();
  reclaim_window(peer);
  spares_ = {};  // They may have been for this peer alone.
  devices_->forget(peer);
  ++arrival_count_;
  if (transport::Channel* channel = std::exchange(peer.channel_, nullptr)) channel->close();
}

void Engine::end_receives(Peer& peer) {
  if (!std::exchange(peer.lingering_, false)) return;
  fail_operations(peer, true);
  ++arrival_count_;
}

void Engine::fail_operations(Peer& peer, bool receives) {
  if (peer.unused()) return;
  const Error& reason = peer.failure_.value();
  for_each_operation([&](Operation& operation) {
    // A group or a multiple receive that has left the matcher ends with its last part.
    if (operation.peer != &peer || (!operation.plain && operation.extras->parts > 0 && !operation.linked()))
      return;
    if (operation.stage != Stage::posted) {
      finish(operation, reason.code(), reason.what());
    } else if (receives) {
      retire(operation, reason.code(), reason.what());
    }
  });
}

void Engine::merge(Peer& alias, Peer& actual) {
  alias.actual_ = &actual;
  alias.state_ = Peer::State::ended;
  alias.unlink();
  for (PostedQueue& queue : posted_) queue.drop_index();
  for_each_operation([&](Operation& operation) {
    if (operation.peer != &alias) return;
    operation.peer = &actual;
    operation.pattern.source = &actual;
    --alias.references_;
    ++actual.references_;
  });
  for (PostedQueue& queue : posted_) {
    queue.all().for_each([&](Operation& receive) {
      if (receive.peer == &actual) take_arrivals(receive);
    });
  }
  while (Operation* operation = alias.backlog_.pop_front()) actual.backlog_.push_back(*operation);
  if (actual.state_ == Peer::State::ended) return fail_operations(actual, true);
  reach(actual);
  wake(actual);
}

void Engine::stop() {
  static Deaf deaf;
  listener_ = &deaf;
  stopped_ = true;
  for_each_operation([&](Operation& operation) {
    if (!operation.has(option::inject)) abort(operation, Errc::canceled);
  });
  // Nobody will receive these, and a peer that is closing too may be waiting to be rid of them.
  for (UnexpectedQueue& queue : unexpected_) {
    while (UnexpectedMessage* arrival = queue.all().front()) {
      queue.remove(*arrival);
      discard(*arrival);
    }
  }
  for (const auto& [context, arrival] : std::exchange(claims_, {})) discard(*arrival);
}

std::size_t Engine::unsent() const {
  std::size_t total = injections_ + copied_bytes_;
  waiting_.for_each([&](const Peer& peer) {
    total += peer.outgoing_.cursor.left() + peer.replies_.size() - peer.replies_sent_;
  });
  return total;
}

void Engine::goodbye(Peer& peer) { reply(peer, {0, wire::Type::goodbye}, {}); }

}  // namespace sennit::engine
