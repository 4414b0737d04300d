// A source in device memory. A few bytes are brought to host memory and leave like any others. More are
// always offered, so that the sink can choose:
//
//   offered   -- ticket -->           the sink copies; it sends `ask` for further tickets or for descriptors
//   streaming <-- fetch --            it cannot, and says why
//             -- data, payload -->    from the pinned pool, or on one host
//             -- filled -->           a chunk of the window, which comes back with `emptied`
#include "engine/devices.hpp"
#include "engine/engine.hpp"

namespace sennit::engine {

using memory::Detour;
using memory::Path;
using memory::PeerToPeer;

namespace {

/// Below this, two copies by the processor cost less than the pinned memory of a window is worth.
constexpr std::size_t least_for_window = 64 * KiB;

}  // namespace

void Devices::take_copy(Operation& source) {
  Passage& passage = passage_of(source);
  if (!passage.failure) passage.failure = memory::permit_staging(mode, Path::small, Detour::in_frame);
  if (passage.failure) return;
  const iovec copy{engine_.keep_copy(source, source.buffer.size), source.buffer.size};
  passage.failure = memory::download(stage_, source.buffer, static_cast<std::byte*>(copy.iov_base));
  if (passage.failure) return;
  passage.path = Path::small;
  engine_.set_buffer(source, {&copy, 1}, copy.iov_len);
}

bool Devices::prepare(Operation& operation) {
  const Passage& passage = passage_of(operation);
  // Not when it is posted, since an earlier read that it is fenced behind may still be filling the buffer.
  if ((operation.role == Role::send || operation.role == Role::write) &&
      operation.buffer.size <= memory::small_transfer && mode != PeerToPeer::required) {
    take_copy(operation);
  }
  if (!passage.failure) return true;
  finish(operation, passage.failure);
  return false;
}

Bytes Devices::expose(Operation& source, MutableBytes room) {
  Passage& passage = passage_of(source);
  transport::Channel& channel = *source.peer->channel_;
  const bool disabled = mode == PeerToPeer::disabled;
  const bool shares = channel.recalls(transport::Channel::End::ours) != nullptr;
  // Why it is staged if the sink fetches and gives no reason, as one in host memory does.
  passage.detour = disabled ? Detour::disabled : shares ? Detour::host_memory : Detour::link;
  passage.path.reset();
  if (!shares && !disabled && (source.buffer.size > memory::small_transfer || mode == PeerToPeer::required)) {
    MutableBytes ticket = room;
    source.extras->exposure = channel.expose(source.buffer, ticket);
    if (source.extras->exposure) {
      passage.path = Path::nic;
      return ticket;
    }
  }
  return write_ticket(source, 0, false, room);
}

Bytes Devices::write_ticket(Operation& source, std::size_t position, bool descriptors, MutableBytes room) {
  Passage& passage = passage_of(source);
  transport::Channel& channel = *source.peer->channel_;
  const std::atomic<std::uint64_t>* recalls = channel.recalls(transport::Channel::End::ours);
  sennit::store(room.data(), wire::Recalls{recalls == nullptr ? 0 : recalls->load()});
  const MutableBytes ticket = room.subspan(sizeof(wire::Recalls));
  const auto whole = [&](std::size_t size) { return room.first(sizeof(wire::Recalls) + size); };
  if (recalls == nullptr || passage.detour == Detour::disabled)
    return whole(memory::Exporter::refuse(passage.detour, ticket));
  memory::Lend lend;
  if (descriptors) lend = [&](int descriptor) { return channel.lend_descriptor(descriptor); };
  try {
    passage.ticketed = true;
    return whole(exporter_.write(source.buffer, position, lend, ticket));
  } catch (const Error&) {
    // The sink will fetch, and that is when both ends learn of this.
    memory::note(passage.failure);
    return whole(memory::Exporter::refuse(Detour::not_exportable, ticket));
  }
}

void Devices::on_ask(Peer& peer, wire::Reader body) {
  const auto ask = body.take<wire::Ask>();
  Operation* source = engine_.find(ask.source, peer);
  if (source == nullptr)
    return engine_.send_done(peer, ask.sink, Errc::canceled, "its sender gave the transfer up");
  if (source->stage != Stage::offered || source->buffer.placement == nullptr ||
      ask.position >= source->buffer.size) {
    fail(Errc::protocol, "it asked for a ticket for bytes that were not offered");
  }
  Engine::Ticket room;
  say(peer, wire::DeviceFrame::ticket, bytes_of(ask.sink),
      write_ticket(*source, ask.position, ask.descriptors != 0, room));
}

bool Devices::begin_stream(Operation& source, const wire::Fetch& fetch, Bytes reason) {
  Passage& passage = passage_of(source);
  if (!reason.empty() && passage.detour != Detour::disabled) passage.detour = load<Detour>(reason.data());
  if (passage.detour == Detour::none || passage.detour > memory::last_detour) {
    fail(Errc::protocol, "it gave an unknown reason for a fetch");
  }
  passage.ticketed = false;
  passage.path = staged_path(fetch.size);
  if (!passage.failure) passage.failure = memory::permit_staging(mode, *passage.path, passage.detour);
  if (passage.failure) {
    source.extras->remote = fetch.sink;
    finish(source, passage.failure);
    return false;
  }
  if (fetch.size >= least_for_window) offer_window(*source.peer);
  return true;
}

void Devices::offer_window(Peer& peer) {
  Neighbour& neighbour = neighbours_[&peer];
  if (neighbour.offer != Neighbour::Offer::none ||
      peer.channel_->recalls(transport::Channel::End::ours) == nullptr || !stage_.pool.reserve_window()) {
    return;
  }
  std::optional<std::uint32_t> loan;
  try {
    neighbour.outbound = std::make_unique<memory::Window>(stage_.pool.chunk_size());
    loan = peer.channel_->lend_descriptor(neighbour.outbound->descriptor());
  } catch (const std::exception&) {
    // Frames carry the bytes as well.
  }
  neighbour.offer = Neighbour::Offer::made;
  if (!loan) return on_window_answer(peer, std::nullopt);
  say(peer, wire::DeviceFrame::window, bytes_of(*loan));
}

void Devices::on_window_answer(Peer& peer, std::optional<memory::ChunkSet> chunks) {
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
bool Devices::open_outflow(Operation& source) {
  Passage& passage = passage_of(source);
  if (passage.out) return true;
  const Neighbour& neighbour = neighbours_[source.peer];
  if (neighbour.offer == Neighbour::Offer::made) return false;
  passage.windowed = neighbour.offer == Neighbour::Offer::accepted;
  passage.out.emplace(
      stage_, memory::Buffer{source.buffer.segments, source.extras->cursor.left(), source.buffer.placement},
      neighbour.outbound.get());
  passage.out->before_surrender = [&passage] { keep_promise(passage); };
  return true;
}

/// Lets go of the announced bytes, first copying those that the link has not taken yet.
void Devices::keep_promise(Passage& passage) {
  if (passage.promised.iov_len == 0) return;
  Peer& peer = *passage.operation->peer;
  if (peer.outgoing_.operation == passage.operation) {
    peer.channel_->reclaim_payload();
    peer.outgoing_.copy_rest();
  }
  passage.out->consume(std::exchange(passage.promised, {}).iov_len);
}

bool Devices::send_data(Operation& source) {
  if (!open_outflow(source)) return false;
  Passage& passage = passage_of(source);
  Peer& peer = *source.peer;
  transport::Channel& channel = *peer.channel_;
  memory::Outflow& out = *passage.out;
  keep_promise(passage);
  const Bytes bytes = out.ready();
  if (out.failure()) {
    finish(source, out.failure());
    return true;
  }
  // The next transfer's copies start while this one's last bytes leave.
  Operation* next = peer.streams_.after(source);
  if (out.all_started() && next != nullptr && next->buffer.placement != nullptr && open_outflow(*next)) {
    passage_of(*next).out->prefetch();
  }
  if (bytes.empty()) {
    if (out.copying()) watch(passage);
    return false;
  }

  memory::Cursor& cursor = source.extras->cursor;
  const wire::Data data{source.extras->remote, bytes.size()};
  const std::uint32_t size = passage.windowed ? sizeof(wire::Filled) : sizeof data;
  std::byte* body = channel.reserve(size);
  if (body == nullptr) return false;
  cursor.skip(bytes.size());
  if (passage.windowed) {
    sennit::store(body, wire::Filled{data, out.hand_over()});
    channel.commit({size, wire::Type::device, static_cast<std::uint8_t>(wire::DeviceFrame::filled)}, false);
    if (cursor.left() == 0) engine_.on_streamed(source);
    return true;
  }
  sennit::store(body, data);
  channel.commit({size, wire::Type::data, wire::flag::follows}, true);
  passage.promised = {const_cast<std::byte*>(bytes.data()), bytes.size()};
  peer.outgoing_.cursor = {{&passage.promised, 1}, bytes.size()};
  peer.outgoing_.operation = &source;
  peer.outgoing_.more = false;
  return true;
}

}  // namespace sennit::engine
