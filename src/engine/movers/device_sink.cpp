// A sink that is in device memory, or whose source is. It ends only once the last copy has landed.
#include "engine/movers/device_mover.hpp"
#include "engine/movers/movers.hpp"

namespace sennit::engine {

using memory::Detour;
using memory::Path;

void DeviceMover::start(Operation& sink, Ticket ticket) {
  DeviceState& state = state_of(sink);
  transport::Channel& channel = *sink.peer->channel();
  const bool shares = channel.recalls(transport::Channel::End::theirs) != nullptr;
  if (awaits_stream(sink)) {
    sink.stage = Stage::pulling;
    state.parked.assign(ticket.bytes.begin(), ticket.bytes.end());
    state.parked_device_ticket = ticket.device;
    return watch(state);
  }
  if (state.failure) return finish(sink, state.failure);
  if (mode == memory::PeerToPeer::disabled) return stage(sink, Detour::disabled);
  if (shares && ticket.device) {
    begin_pull(sink);
    return follow(sink, ticket.bytes);
  }
  if (shares) {
    // The source is host memory. In this process it may be pinned, and a GPU then reads it in place.
    const auto process = importer_of(*sink.peer).process.value_or(memory::this_process());
    const bool may_be_pinned = sink.buffer.size > memory::small_transfer && process == memory::this_process();
    return may_be_pinned ? restart(sink) : stage(sink, Detour::host_memory);
  }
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

void DeviceMover::stage(Operation& sink, Detour detour, const std::string& detail) {
  DeviceState& state = state_of(sink);
  parts_coming_ = false;
  if (state.placement.origin == memory::Origin::pinned) {
    // The bytes can land in it as in any host memory.
    revoke(sink, Errc::canceled);
    sink.transit().mover = nullptr;
    movers_.choose(sink, Ticket());
    return fetch(sink, bytes_of(detour));
  }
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
  std::vector<std::byte>& parked = state_of(sink).parked;
  if (!unpark(sink)) {
    parked.insert(parked.end(), bytes.begin(), bytes.end());
  } else if (memory::Inflow* in = inflow(sink)) {
    in->write(bytes);
  }
}

bool DeviceMover::unpark(Operation& sink) {
  if (awaits_stream(sink)) return false;
  const std::vector<std::byte> parked = std::exchange(state_of(sink).parked, {});
  if (memory::Inflow* in = parked.empty() ? nullptr : inflow(sink)) in->write(parked);
  return true;
}

memory::Segments DeviceMover::landing(Operation& sink, std::span<iovec> room, std::size_t limit) {
  memory::Inflow* in =
      sink.transit().cursor.left() == 0 || room.empty() || !unpark(sink) ? nullptr : inflow(sink);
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
  if (!state.in && size > 0 && state.parked.size() == size) {
    copy_bytes(to, state.parked.data(), size);
  } else if (!failure && size > 0) {
    failure = memory::download(stage_, {sink.buffer.segments, size, &state.placement}, to);
  }
  if (failure) throw Error(*failure);
  revoke(sink, Errc::canceled);
  return size;
}

void DeviceMover::on_filled(Operation& sink) {
  DeviceState& state = state_of(sink);
  if (!unpark(sink)) return watch(state);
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

/// One with no Inflow is waiting at a gate.
void DeviceMover::poll_sink(Operation& sink) {
  DeviceState& state = state_of(sink);
  if (!state.in && sink.stage != Stage::pulling) return on_filled(sink);
  if (!state.in) {
    if (awaits_stream(sink)) return watch(state);
    const std::vector<std::byte> ticket = std::exchange(state.parked, {});
    sink.stage = Stage::arriving;
    return start(sink, {ticket, state.parked_device_ticket});
  }
  const bool idle = state.in->idle();
  return_chunks(*sink.peer);
  if (!idle) return watch(state);
  if (state.in->left() == 0 || state.in->failure()) finish(sink, state.in->failure());
}

}  // namespace sennit::engine
