// A source in device memory. A few bytes are brought to host memory and leave like any others. More are
// always offered, so that the sink can choose:
//
//   offered   -- ticket -->           the sink copies; see device_pull.cpp
//   streaming <-- fetch --            it cannot, and says why
//             -- data, payload -->    from the pinned pool, or on one host
//             -- filled -->           a chunk of the window, which comes back with `emptied`
#include "engine/movers/device_mover.hpp"

namespace sennit::engine {

using memory::Detour;
using memory::Path;
using memory::PeerToPeer;

namespace {

/// Below this, two copies by the processor cost less than the pinned memory of a window is worth.
constexpr std::size_t least_for_window = 64 * KiB;

/// `write` fills in the rest, and returns its size.
template <typename Write>
Bytes with_recalls(const Peer& peer, MutableBytes room, Write&& write) {
  const std::atomic<std::uint64_t>* recalls = peer.channel()->recalls(transport::Channel::End::ours);
  store(room.data(), wire::Recalls{recalls == nullptr ? 0 : recalls->load()});
  return room.first(sizeof(wire::Recalls) + write(room.subspan(sizeof(wire::Recalls))));
}

Bytes refusal(const Peer& peer, Detour detour, MutableBytes room) {
  return with_recalls(peer, room,
                      [&](MutableBytes ticket) { return memory::Exporter::refuse(detour, ticket); });
}

}  // namespace

void DeviceMover::take_copy(Operation& source) {
  DeviceState& state = state_of(source);
  // Only an injected buffer gets here with a gate shut, and that is the program's again after the post.
  while (awaits_stream(source)) gates_.progress();
  if (!state.failure) state.failure = memory::permit_staging(mode, Path::small, Detour::in_frame);
  if (state.failure) return;
  const iovec copy{operations_.keep_copy(source, source.buffer.size), source.buffer.size};
  state.failure = memory::download(stage_, source.buffer, static_cast<std::byte*>(copy.iov_base));
  if (state.failure) return;
  count(*source.peer, Path::small, Detour::in_frame, copy.iov_len);
  source.set_buffer(static_cast<std::byte*>(copy.iov_base), copy.iov_len);
  source.transit().device.reset();
}

bool DeviceMover::prepare(Operation& operation) {
  // Not when it is posted, since an earlier read that it is fenced behind may still be filling the buffer.
  if ((operation.role == Role::send || operation.role == Role::write) &&
      operation.buffer.size <= memory::small_transfer && mode != PeerToPeer::required) {
    take_copy(operation);
  }
  if (!operation.transit().device || !state_of(operation).failure) return true;
  finish(operation, state_of(operation).failure);
  return false;
}

Ticket DeviceMover::expose(Operation& source, Ticket::Room& room) {
  DeviceState& state = state_of(source);
  transport::Channel& channel = *source.peer->channel();
  const bool disabled = mode == PeerToPeer::disabled;
  const bool shares = channel.recalls(transport::Channel::End::ours) != nullptr;
  // Why it is staged if the sink fetches and gives no reason, as one in host memory does.
  state.detour = disabled ? Detour::disabled : shares ? Detour::host_memory : Detour::link;
  state.path.reset();
  if (!shares && !disabled && (source.buffer.size > memory::small_transfer || mode == PeerToPeer::required)) {
    const Ticket ticket = PullMover::expose(source, room);
    if (source.transit().exposure) {
      state.path = Path::nic;
      return ticket;
    }
  }
  return {write_ticket(source, 0, room), true};
}

Bytes DeviceMover::write_ticket(Operation& source, std::size_t position, MutableBytes room) {
  DeviceState& state = state_of(source);
  const Peer& peer = *source.peer;
  if (peer.channel()->recalls(transport::Channel::End::ours) == nullptr || state.detour == Detour::disabled)
    return refusal(peer, state.detour, room);
  const bool local = neighbours_[source.peer].same_process;
  if (local) state.places->include_pinned();
  try {
    state.ticketed = true;
    memory::Pieces pieces(source.buffer, *state.places);
    pieces.seek(position);
    return with_recalls(peer, room, [&](MutableBytes ticket) {
      return exporter_.write(local ? nullptr : source.peer, pieces, has_later_part(source), ticket);
    });
  } catch (const Error&) {
    // The sink will fetch, and that is when both ends learn of this.
    memory::note(state.failure);
    return refusal(peer, Detour::not_exportable, room);
  }
}

void DeviceMover::on_ask(Peer& peer, wire::Reader body) {
  const auto ask = body.take<wire::Ask>();
  Operation* source = operations_.find(ask.source, peer);
  if (source == nullptr) return operations_.reply_gone(peer, ask.sink);
  if (source->stage != Stage::offered || ask.position >= source->buffer.size) {
    fail(Errc::protocol, "it asked for a ticket for bytes that were not offered");
  }
  const bool local = memory::ProcessToken{ask.process} == memory::this_process();
  neighbours_[&peer].same_process = local;
  if (source->buffer.placement == nullptr && local && adopt_pinned(*source)) {
    StreamMover::of(*source).release(*source);
    source->transit().mover = this;
    state_of(*source).detour = Detour::host_memory;
  }
  // NOLINTNEXTLINE(cppcoreguidelines-pro-type-member-init)
  std::array<std::byte, wire::guaranteed_body - sizeof ask.sink> room;
  say(peer, wire::DeviceFrame::ticket, bytes_of(ask.sink),
      source->buffer.placement != nullptr ? write_ticket(*source, ask.position, room)
                                          : refusal(peer, Detour::host_memory, room));
}

void DeviceMover::on_describe(Peer& peer, wire::Reader body) {
  const auto wanted = body.take<wire::Describe>();
  const auto lend = [&](int descriptor) { return peer.channel()->lend_descriptor(descriptor); };
  memory::Exporter::Layout room{};
  say(peer, wire::DeviceFrame::layout,
      exporter_.describe(&peer, memory::ShareId{wanted.share}, static_cast<std::uint32_t>(wanted.first), lend,
                         room));
}

void DeviceMover::stream(Operation& source, const wire::Fetch& fetch, Bytes reason) {
  DeviceState& state = state_of(source);
  if (!reason.empty() && state.detour != Detour::disabled) state.detour = load<Detour>(reason.data());
  if (state.detour == Detour::none || state.detour > memory::last_detour) {
    fail(Errc::protocol, "it gave an unknown reason for a fetch");
  }
  state.ticketed = false;
  state.path = staged_path(fetch.size);
  if (!state.failure) state.failure = memory::permit_staging(mode, *state.path, state.detour);
  if (state.failure) {
    source.details->remote = fetch.sink;
    return finish(source, state.failure);
  }
  if (fetch.size >= least_for_window) offer_window(*source.peer);
  StreamMover::stream(source, fetch, reason);
}

void DeviceMover::offer_window(Peer& peer) {
  Neighbour& neighbour = neighbours_[&peer];
  if (neighbour.offer != Neighbour::Offer::none ||
      peer.channel()->recalls(transport::Channel::End::ours) == nullptr || !stage_.pool.reserve_window()) {
    return;
  }
  std::optional<std::uint32_t> loan;
  try {
    neighbour.outbound = std::make_unique<memory::Window>(stage_.pool.chunk_size());
    loan = peer.channel()->lend_descriptor(neighbour.outbound->descriptor());
  } catch (const std::exception&) {
    // Frames carry the bytes as well.
  }
  neighbour.offer = Neighbour::Offer::made;
  if (!loan) return on_window_answer(peer, std::nullopt);
  say(peer, wire::DeviceFrame::window, bytes_of(*loan));
}

void DeviceMover::on_window_answer(Peer& peer, std::optional<memory::ChunkSet> chunks) {
  Neighbour& neighbour = neighbours_[&peer];
  if (chunks ? !neighbour.outbound || !neighbour.outbound->accept(*chunks)
             : neighbour.offer != Neighbour::Offer::made) {
    fail(Errc::protocol, "it gave back staging memory that it did not have");
  }
  neighbour.offer = chunks ? Neighbour::Offer::accepted : Neighbour::Offer::refused;
  if (chunks) return;
  neighbour.outbound.reset();
  stage_.pool.release_window();
}

/// False while the peer has yet to answer the offer of a window.
bool DeviceMover::open_outflow(Operation& source) {
  DeviceState& state = state_of(source);
  if (state.out) return true;
  const Neighbour& neighbour = neighbours_[source.peer];
  if (neighbour.offer == Neighbour::Offer::made) return false;
  state.windowed = neighbour.offer == Neighbour::Offer::accepted;
  state.out.emplace(
      stage_, memory::Buffer{source.buffer.segments, source.transit().cursor.left(), source.buffer.placement},
      neighbour.outbound.get());
  state.out->before_surrender = [&state] { keep_promise(state); };
  return true;
}

/// Lets go of the announced bytes, first copying those that the link has not taken yet.
void DeviceMover::keep_promise(DeviceState& state) {
  if (state.promised.iov_len == 0) return;
  state.operation->peer->queue.copy_announced(*state.operation);
  state.out->consume(std::exchange(state.promised, {}).iov_len);
}

Step DeviceMover::send(Operation& source) {
  if (!open_outflow(source)) return Step::pending;
  DeviceState& state = state_of(source);
  Peer& peer = *source.peer;
  transport::Channel& channel = *peer.channel();
  memory::Outflow& out = *state.out;
  keep_promise(state);
  const Bytes bytes = out.ready();
  if (out.failure()) {
    finish(source, out.failure());
    return Step::done;
  }
  // The next transfer's copies start while this one's last bytes leave.
  Operation* next = peer.queue.stream_after(source);
  if (out.all_started() && next != nullptr && next->buffer.placement != nullptr && open_outflow(*next)) {
    state_of(*next).out->prefetch();
  }
  if (bytes.empty()) {
    if (out.copying()) watch(state);
    return Step::pending;
  }

  memory::Cursor& cursor = source.transit().cursor;
  const wire::Data data{source.details->remote, bytes.size()};
  const std::uint32_t size = state.windowed ? sizeof(wire::Filled) : sizeof data;
  std::byte* body = channel.reserve(size);
  if (body == nullptr) return Step::no_room;
  cursor.skip(bytes.size());
  if (state.windowed) {
    sennit::store(body, wire::Filled{data, out.hand_over()});
    channel.commit({size, wire::Type::device, static_cast<std::uint8_t>(wire::DeviceFrame::filled)}, false);
    if (cursor.left() == 0) scheduler_.on_sent(source);
    return Step::done;
  }
  sennit::store(body, data);
  channel.commit({size, wire::Type::data, wire::flag::follows}, true);
  state.promised = {const_cast<std::byte*>(bytes.data()), bytes.size()};
  peer.queue.announce(source, {{&state.promised, 1}, bytes.size()}, false);
  return Step::done;
}

}  // namespace sennit::engine
