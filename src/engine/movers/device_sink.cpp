// A sink that is in device memory, or whose source is. It ends only once the last copy has landed.
#include "engine/movers/device_mover.hpp"
#include "engine/movers/movers.hpp"

namespace sennit::engine {

using memory::Detour;
using memory::Path;
using Need = memory::Pull::Need;

namespace {

std::uint64_t recalls_of(const Peer& peer) {
  return peer.channel()->recalls(transport::Channel::End::theirs)->load();
}

memory::Collect collector(const Peer& peer) {
  return [&peer](std::uint32_t loan) { return peer.channel()->collect_descriptor(loan); };
}

}  // namespace

void DeviceMover::start(Operation& sink, Ticket ticket) {
  DeviceState& state = state_of(sink);
  transport::Channel& channel = *sink.peer->channel();
  const bool shares = channel.recalls(transport::Channel::End::theirs) != nullptr;
  if (state.failure) return finish(sink, state.failure);
  if (mode == memory::PeerToPeer::disabled) return stage(sink, Detour::disabled);
  if (shares && ticket.device) {
    sink.stage = Stage::pulling;
    state.pull.emplace(stage_.queues, importer_, sink.buffer);
    return follow(sink, ticket.bytes);
  }
  if (shares) return stage(sink, Detour::host_memory);
  if (ticket.device) {
    wire::Reader reader(ticket.bytes);
    reader.take<wire::Recalls>();
    if (reader.take<memory::TicketHeader>().detour == Detour::disabled) return stage(sink, Detour::disabled);
  } else if (!ticket.bytes.empty() && pull(sink, ticket)) {
    state.path = Path::nic;
    state.detour = Detour::link;  // Should the pull fail.
    return;
  }
  stage(sink, Detour::link);
}

void DeviceMover::follow(Operation& sink, Bytes ticket) {
  DeviceState& state = state_of(sink);
  memory::Pull& pull = *state.pull;
  Peer& peer = *sink.peer;
  wire::Reader reader(ticket);
  const std::uint64_t recalls = reader.take<wire::Recalls>().count;
  if (pull.position() == 0) state.recalls = recalls;
  // A source in this process that is taken back after this look waits for the copies that we start.
  auto lock = memory::lock_pulls();
  if (state.recalls != recalls_of(peer)) {
    memory::Importer::discard(reader.rest(), collector(peer));
    return restart(sink);
  }
  const Need need = pull.follow(reader.rest(), collector(peer));
  lock.unlock();
  const bool local = pull.source() == memory::this_process();
  if (!std::exchange(neighbours_[&peer].process, pull.source()) && local)
    say(peer, wire::DeviceFrame::same_process);
  state.path = local ? Path::copy : Path::ipc;
  if (need == Need::nothing) return watch(state);
  if (need != Need::staging) return ask(sink, need == Need::descriptors);
  const Detour detour = pull.detour();
  const std::string detail = pull.detail();
  state.pull.reset();
  stage(sink, detour, detail);
}

void DeviceMover::ask(Operation& sink, bool descriptors) {
  DeviceState& state = state_of(sink);
  state.asking = true;
  say(*sink.peer, wire::DeviceFrame::ask,
      bytes_of(wire::Ask{sink.details->remote, sink.id(), state.pull->position(), descriptors ? 1U : 0U}));
}

/// The source has taken some buffer back. If it was this one, the answer is `done` with an error.
void DeviceMover::restart(Operation& sink) {
  state_of(sink).pull.emplace(stage_.queues, importer_, sink.buffer);
  ask(sink, false);
}

void DeviceMover::on_ticket(Peer& peer, wire::Reader body) {
  Operation* sink = operations_.find(body.take<wire::Id>(), peer);
  // A receive that was given back has gone on in host memory.
  if (sink == nullptr || !sink->transit().device) {
    body.take<wire::Recalls>();
    return memory::Importer::discard(body.rest(), collector(peer));
  }
  if (!std::exchange(state_of(*sink).asking, false)) {
    fail(Errc::protocol, "it sent a ticket that was not asked for");
  }
  follow(*sink, body.rest());
}

void DeviceMover::stage(Operation& sink, Detour detour, const std::string& detail) {
  DeviceState& state = state_of(sink);
  state.detour = detour;
  if (inflow(sink, detail) == nullptr) return finish(sink, state.failure);
  fetch(sink, bytes_of(detour));
}

/// Null if the sink may not be staged, or has failed before it began.
memory::Inflow* DeviceMover::inflow(Operation& sink, std::string_view detail) {
  DeviceState& state = state_of(sink);
  if (!state.in && !state.failure) {
    if (state.detour == Detour::none) {
      // The bytes come unasked, which only those from host memory or inside a frame do.
      state.detour = sink.role == Role::atomic ? Detour::in_frame : Detour::host_memory;
    }
    state.path = staged_path(sink.buffer.size);
    state.failure = memory::permit_staging(mode, *state.path, state.detour, detail);
    if (!state.failure) state.in.emplace(stage_, sink.buffer);
  }
  return state.in ? &*state.in : nullptr;
}

void DeviceMover::store(Operation& sink, Bytes bytes) {
  if (bytes.empty()) return;
  sink.transit().cursor.skip(bytes.size());
  if (memory::Inflow* in = inflow(sink)) in->write(bytes);
}

memory::Segments DeviceMover::landing(Operation& sink, std::span<iovec> room, std::size_t limit) {
  memory::Inflow* in = sink.transit().cursor.left() == 0 || room.empty() ? nullptr : inflow(sink);
  const MutableBytes pinned = in == nullptr ? MutableBytes() : in->room();
  if (pinned.empty()) return {};
  room[0] = {pinned.data(), std::min(pinned.size(), limit)};
  return room.first(1);
}

void DeviceMover::on_landed(Operation& sink, std::size_t size) {
  StreamMover::on_landed(sink, size);
  state_of(sink).in->filled(size);
}

std::size_t DeviceMover::evacuate(Operation& sink, std::byte* to) {
  DeviceState& state = state_of(sink);
  const std::size_t size = moved(sink);
  if (state.in) state.in->wait();
  memory::Failure failure = state.in ? state.in->failure() : state.failure;
  if (!failure && size > 0)
    failure = memory::download(stage_, {sink.buffer.segments, size, &state.placement}, to);
  if (failure) throw Error(*failure);
  revoke(sink, Errc::canceled);
  return size;
}

void DeviceMover::on_filled(Operation& sink) {
  DeviceState& state = state_of(sink);
  if (!state.in) return finish(sink, state.failure);
  // What came unasked must have landed before the peer's next frame is handled, which may read or overwrite
  // it.
  if (sink.stage == Stage::arriving || sink.role == Role::atomic) state.in->wait();
  poll_sink(sink);
}

void DeviceMover::on_window(Peer& peer, wire::Reader body) {
  Neighbour& neighbour = neighbours_[&peer];
  if (neighbour.inbound) fail(Errc::protocol, "it offered a second staging window");
  const int descriptor = peer.channel()->collect_descriptor(body.take<std::uint32_t>());
  try {
    neighbour.inbound = std::make_unique<memory::Window>(descriptor);
  } catch (const std::exception&) {
    return say(peer, wire::DeviceFrame::no_window);
  }
  return_chunks(peer);
}

void DeviceMover::on_chunk(Peer& peer, wire::Reader body) {
  const auto [data, index] = body.take<wire::Filled>();
  memory::Window* window = neighbours_[&peer].inbound.get();
  memory::Chunk* chunk =
      window == nullptr || index > UINT8_MAX ? nullptr : window->claim(static_cast<unsigned>(index));
  Operation* sink = operations_.find(data.sink, peer);
  if (chunk == nullptr || data.size == 0 || data.size > chunk->memory().size() ||
      (sink != nullptr && (sink->stage != Stage::fetching || data.size > sink->transit().cursor.left()))) {
    fail(Errc::protocol, "it staged data that was not asked for");
  }
  if (memory::Inflow* in = sink != nullptr && sink->buffer.placement != nullptr ? inflow(*sink) : nullptr) {
    movers_.choose(*sink);
    sink->transit().cursor.skip(data.size);
    in->adopt(*chunk, data.size);
    return watch(state_of(*sink));
  }
  movers_.deliver(peer, sink, chunk->memory().first(data.size), 0);
  chunk->go_home();
  return_chunks(peer);
}

void DeviceMover::return_chunks(Peer& peer) {
  const auto found = neighbours_.find(&peer);
  memory::Window* window = found == neighbours_.end() ? nullptr : found->second.inbound.get();
  if (window != nullptr && window->idle() != 0)
    say(peer, wire::DeviceFrame::emptied, bytes_of(window->hand_over_idle()));
}

void DeviceMover::poll_sink(Operation& sink) {
  DeviceState& state = state_of(sink);
  if (state.pull) {
    if (!state.pull->idle()) return watch(state);
    // Read last: a source that took its buffer back may have changed the bytes that were copied before this.
    if (state.recalls != recalls_of(*sink.peer)) return restart(sink);
    sink.stage = Stage::waiting;
    sink.peer->counts.direct_bytes += state.pull->failure() ? 0 : sink.buffer.size;
    return finish(sink, state.pull->failure());
  }
  const bool idle = state.in->idle();
  return_chunks(*sink.peer);
  if (!idle) return watch(state);
  if (state.in->left() == 0 || state.in->failure()) finish(sink, state.in->failure());
}

}  // namespace sennit::engine
