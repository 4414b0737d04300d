// A sink that is in device memory, or whose source is. It ends only once the last copy has landed.
#include "engine/devices.hpp"
#include "engine/engine.hpp"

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

void Devices::fill(Operation& sink, Bytes ticket, bool device_ticket) {
  Passage& passage = passage_of(sink);
  transport::Channel& channel = *sink.peer->channel_;
  const bool shares = channel.recalls(transport::Channel::End::theirs) != nullptr;
  if (passage.failure) return finish(sink, passage.failure);
  if (mode == memory::PeerToPeer::disabled) return stage(sink, Detour::disabled);
  if (shares && device_ticket) {
    sink.stage = Stage::pulling;
    passage.pull.emplace(stage_.queues, importer_, sink.buffer);
    return follow(sink, ticket);
  }
  if (shares) return stage(sink, Detour::host_memory);
  if (device_ticket) {
    wire::Reader reader(ticket);
    reader.take<wire::Recalls>();
    if (reader.take<memory::TicketHeader>().detour == Detour::disabled) return stage(sink, Detour::disabled);
  } else if (!ticket.empty() &&
             channel.pull(static_cast<transport::PullId>(sink.id()), ticket, sink.buffer)) {
    sink.stage = Stage::pulling;
    passage.path = Path::nic;
    passage.detour = Detour::link;  // Should the pull fail.
    return;
  }
  stage(sink, Detour::link);
}

void Devices::follow(Operation& sink, Bytes ticket) {
  Passage& passage = passage_of(sink);
  memory::Pull& pull = *passage.pull;
  Peer& peer = *sink.peer;
  wire::Reader reader(ticket);
  const std::uint64_t recalls = reader.take<wire::Recalls>().count;
  if (pull.position() == 0) passage.recalls = recalls;
  // A source in this process that is taken back after this look waits for the copies that we start.
  auto lock = memory::lock_pulls();
  if (passage.recalls != recalls_of(peer)) {
    memory::Importer::discard(reader.rest(), collector(peer));
    return restart(sink);
  }
  const Need need = pull.follow(reader.rest(), collector(peer));
  lock.unlock();
  const bool local = pull.source() == memory::this_process();
  if (!std::exchange(neighbours_[&peer].process, pull.source()) && local)
    say(peer, wire::DeviceFrame::same_process);
  passage.path = local ? Path::copy : Path::ipc;
  if (need == Need::nothing) return watch(passage);
  if (need != Need::staging) return ask(sink, need == Need::descriptors);
  const Detour detour = pull.detour();
  const std::string detail = pull.detail();
  passage.pull.reset();
  stage(sink, detour, detail);
}

void Devices::ask(Operation& sink, bool descriptors) {
  Passage& passage = passage_of(sink);
  passage.asking = true;
  say(*sink.peer, wire::DeviceFrame::ask,
      bytes_of(wire::Ask{sink.extras->remote, sink.id(), passage.pull->position(), descriptors ? 1U : 0U}));
}

/// The source has taken some buffer back. If it was this one, the answer is `done` with an error.
void Devices::restart(Operation& sink) {
  passage_of(sink).pull.emplace(stage_.queues, importer_, sink.buffer);
  ask(sink, false);
}

void Devices::on_ticket(Peer& peer, wire::Reader body) {
  Operation* sink = engine_.find(body.take<wire::Id>(), peer);
  if (sink == nullptr) {
    body.take<wire::Recalls>();
    return memory::Importer::discard(body.rest(), collector(peer));
  }
  if (!sink->extras->passage || !std::exchange(passage_of(*sink).asking, false)) {
    fail(Errc::protocol, "it sent a ticket that was not asked for");
  }
  follow(*sink, body.rest());
}

void Devices::stage(Operation& sink, Detour detour, const std::string& detail) {
  Passage& passage = passage_of(sink);
  passage.detour = detour;
  if (inflow(sink, detail) == nullptr) return finish(sink, passage.failure);
  engine_.fetch(sink, bytes_of(detour));
}

/// Null if the sink may not be staged, or has failed before it began.
memory::Inflow* Devices::inflow(Operation& sink, std::string_view detail) {
  Passage& passage = passage_of(sink);
  if (!passage.in && !passage.failure) {
    if (passage.detour == Detour::none) {
      // The bytes come unasked, which only those from host memory or inside a frame do.
      passage.detour = sink.role == Role::atomic ? Detour::in_frame : Detour::host_memory;
    }
    passage.path = staged_path(sink.buffer.size);
    passage.failure = memory::permit_staging(mode, *passage.path, passage.detour, detail);
    if (!passage.failure) passage.in.emplace(stage_, sink.buffer);
  }
  return passage.in ? &*passage.in : nullptr;
}

void Devices::store(Operation& sink, Bytes bytes) {
  if (bytes.empty()) return;
  sink.extras->cursor.skip(bytes.size());
  if (memory::Inflow* in = inflow(sink)) in->write(bytes);
}

memory::Segments Devices::landing(Operation& sink, std::span<iovec> room, std::size_t limit) {
  memory::Inflow* in = sink.extras->cursor.left() == 0 || room.empty() ? nullptr : inflow(sink);
  const MutableBytes pinned = in == nullptr ? MutableBytes() : in->room();
  if (pinned.empty()) return {};
  room[0] = {pinned.data(), std::min(pinned.size(), limit)};
  return room.first(1);
}

void Devices::arrived(Operation& sink) {
  Passage& passage = passage_of(sink);
  if (!passage.in) return finish(sink, passage.failure);
  // What came unasked must have landed before the peer's next frame is handled, which may read or overwrite
  // it.
  if (sink.stage == Stage::arriving || sink.role == Role::atomic) passage.in->wait();
  poll_sink(sink);
}

void Devices::on_window(Peer& peer, wire::Reader body) {
  Neighbour& neighbour = neighbours_[&peer];
  if (neighbour.inbound) fail(Errc::protocol, "it offered a second staging window");
  const int descriptor = peer.channel_->collect_descriptor(body.take<std::uint32_t>());
  try {
    neighbour.inbound = std::make_unique<memory::Window>(descriptor);
  } catch (const std::exception&) {
    return say(peer, wire::DeviceFrame::no_window);
  }
  return_chunks(peer);
}

void Devices::on_filled(Peer& peer, wire::Reader body) {
  const auto [data, index] = body.take<wire::Filled>();
  memory::Window* window = neighbours_[&peer].inbound.get();
  memory::Chunk* chunk =
      window == nullptr || index > UINT8_MAX ? nullptr : window->claim(static_cast<unsigned>(index));
  Operation* sink = engine_.find(data.sink, peer);
  if (chunk == nullptr || data.size == 0 || data.size > chunk->memory().size() ||
      (sink != nullptr && (sink->stage != Stage::fetching || data.size > sink->extras->cursor.left()))) {
    fail(Errc::protocol, "it staged data that was not asked for");
  }
  if (memory::Inflow* in = sink != nullptr && sink->buffer.placement != nullptr ? inflow(*sink) : nullptr) {
    sink->extras->cursor.skip(data.size);
    in->adopt(*chunk, data.size);
    return watch(passage_of(*sink));
  }
  if (sink != nullptr) engine_.store_bytes(*sink, chunk->memory().first(data.size));
  chunk->go_home();
  return_chunks(peer);
  engine_.expect_payload(peer, sink, 0);
}

void Devices::return_chunks(Peer& peer) {
  const auto found = neighbours_.find(&peer);
  memory::Window* window = found == neighbours_.end() ? nullptr : found->second.inbound.get();
  if (window != nullptr && window->idle() != 0)
    say(peer, wire::DeviceFrame::emptied, bytes_of(window->hand_over_idle()));
}

void Devices::poll_sink(Operation& sink) {
  Passage& passage = passage_of(sink);
  if (passage.pull) {
    if (!passage.pull->idle()) return watch(passage);
    // Read last: a source that took its buffer back may have changed the bytes that were copied before this.
    if (passage.recalls != recalls_of(*sink.peer)) return restart(sink);
    sink.stage = Stage::waiting;
    sink.peer->statistics_.direct_bytes += passage.pull->failure() ? 0 : sink.buffer.size;
    return finish(sink, passage.pull->failure());
  }
  const bool idle = passage.in->idle();
  return_chunks(*sink.peer);
  if (!idle) return watch(passage);
  if (passage.in->left() == 0 || passage.in->failure()) finish(sink, passage.in->failure());
}

}  // namespace sennit::engine
