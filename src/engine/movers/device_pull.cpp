// A sink that copies straight from its source's device memory.
//
//   source                         sink
//          -- ticket -->           its copies join a batch
//          <-- ask --              for the bytes that no ticket has covered
//          <-- describe --         for a share that it has not mapped
//          -- layout -->           it maps that, and asks again
//          -- unmap -->            once the share's region has closed, or its memory has been freed
//          <-- unmapped --
#include "engine/movers/device_mover.hpp"
#include "engine/movers/movers.hpp"

namespace sennit::engine {

using Need = memory::Pull::Need;

namespace {

std::uint64_t recalls_of(const Peer& peer) {
  return peer.channel()->recalls(transport::Channel::End::theirs)->load();
}

}  // namespace

memory::Importer& DeviceMover::importer_of(const Peer& peer) {
  std::optional<memory::Importer>& importer = neighbours_[&peer].importer;
  return importer ? *importer : importer.emplace(puller_.batches);
}

void DeviceMover::begin_pull(Operation& sink) {
  DeviceState& state = state_of(sink);
  sink.stage = Stage::pulling;
  state.places->include_pinned();
  state.pull.emplace(puller_, importer_of(*sink.peer), sink.buffer, *state.places);
}

void DeviceMover::follow(Operation& sink, Bytes ticket) {
  DeviceState& state = state_of(sink);
  memory::Pull& pull = *state.pull;
  Peer& peer = *sink.peer;
  wire::Reader reader(ticket);
  const std::uint64_t recalls = reader.take<wire::Recalls>().count;
  if (pull.position() == 0) state.recalls = recalls;
  const Need need = pull.follow(reader.rest(), [&] { return state.recalls == recalls_of(peer); });
  if (pull.local() && !std::exchange(neighbours_[&peer].told_same_process, true))
    say(peer, wire::DeviceFrame::same_process);
  if (!state.path) parts_coming_ = state.more = sink.role == Role::read ? has_later_part(sink) : pull.more();
  state.path = pull.local() ? memory::Path::copy : memory::Path::ipc;
  movers_.set_busy();
  switch (need) {
    case Need::nothing:
      pulled_.push_back(state);
      if (!state.more) puller_.batches.start();
      return;
    case Need::ticket:
      return ask(sink);
    case Need::mapping:
      unmapped_.push_back(state);
      return ask_for_layout(peer);
    case Need::restart:
      return restart(sink);
    case Need::staging:
      break;
  }
  const memory::Detour detour = pull.detour();
  const std::string detail = pull.detail();
  state.pull.reset();
  stage(sink, detour, detail);
}

bool DeviceMover::has_later_part(const Operation& part) const {
  if (part.details->parent == nullptr) return false;
  // A last part of a few bytes may travel inside a frame, so the one before it counts then.
  const std::vector<wire::Id>& parts = part.details->parent->details->parts;
  for (std::size_t back = 1; back <= std::min<std::size_t>(parts.size(), 2); ++back) {
    const Operation* last = operations_.find(parts[parts.size() - back]);
    if (last == nullptr || last == &part || last->buffer.placement == nullptr) return false;
    if (last->buffer.size > memory::small_transfer)
      return last->stage == Stage::queued || last->transit().mover == nullptr;
  }
  return false;
}

void DeviceMover::ask(Operation& sink) {
  DeviceState& state = state_of(sink);
  state.asking = true;
  asking_.push_back(state);
  say(*sink.peer, wire::DeviceFrame::ask,
      bytes_of(wire::Ask{sink.details->remote, sink.id(), state.pull->position(),
                         static_cast<std::uint64_t>(memory::this_process())}));
}

/// The source has taken some buffer back. If it was this one, the answer is `done` with an error.
void DeviceMover::restart(Operation& sink) {
  begin_pull(sink);
  ask(sink);
}

void DeviceMover::on_ticket(Peer& peer, wire::Reader body) {
  Operation* sink = operations_.find(body.take<wire::Id>(), peer);
  // A receive that was given back has gone on in host memory.
  if (sink == nullptr || !sink->transit().device) return;
  if (!std::exchange(state_of(*sink).asking, false)) {
    fail(Errc::protocol, "it sent a ticket that was not asked for");
  }
  state_of(*sink).unlink();
  follow(*sink, body.rest());
}

void DeviceMover::ask_for_layout(Peer& peer) {
  if (const auto wanted = importer_of(peer).next()) {
    say(peer, wire::DeviceFrame::describe,
        bytes_of(wire::Describe{static_cast<std::uint64_t>(wanted->share), wanted->first}));
  }
}

void DeviceMover::on_layout(Peer& peer, wire::Reader body) {
  const auto collect = [&](std::uint32_t loan) { return peer.channel()->collect_descriptor(loan); };
  const bool settled = importer_of(peer).take(body.rest(), collect);
  ask_for_layout(peer);
  if (!settled) return;
  unmapped_.for_each([&](DeviceState& state) {
    if (state.operation->peer != &peer || importer_of(peer).awaits(state.pull->wanted())) return;
    state.unlink();
    ask(*state.operation);
  });
}

void DeviceMover::on_unmap(Peer& peer, wire::Reader body) {
  const auto share = body.take<memory::ShareId>();
  importer_of(peer).drop(share);
  say(peer, wire::DeviceFrame::unmapped, bytes_of(share));
}

bool DeviceMover::poll_pulls() {
  const bool running = puller_.batches.progress(parts_coming_ || !asking_.empty());
  const bool any = !pulled_.empty();
  // Batches end in order, so the pulls behind one that is not idle need no look.
  while (!pulled_.empty() && pulled_.first().pull->idle()) {
    DeviceState& state = *pulled_.pop_front();
    Operation& sink = *state.operation;
    Peer& peer = *sink.peer;
    try {
      // Read last: a source that took its buffer back may have changed the bytes that were copied before
      // this.
      if (state.recalls != recalls_of(peer)) {
        restart(sink);
        continue;
      }
      sink.stage = Stage::waiting;
      peer.counts.direct_bytes += state.pull->failure() ? 0 : sink.buffer.size;
      finish(sink, state.pull->failure());
    } catch (...) {
      peer.end(current_error());
    }
  }
  return running || any;
}

}  // namespace sennit::engine
