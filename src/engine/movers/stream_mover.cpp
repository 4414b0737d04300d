#include "engine/movers/stream_mover.hpp"

namespace sennit::engine {
namespace {

/// Other frames to the peer wait while one chunk leaves.
constexpr std::size_t chunk_size = MiB;

}  // namespace

void StreamMover::stream(Operation& source, const wire::Fetch& fetch, Bytes /*reason*/) {
  source.details->remote = fetch.sink;
  source.transit().cursor = {source.buffer.segments, fetch.size};
  source.peer->queue.push_stream(source);
}

Step StreamMover::send(Operation& source) {
  transport::Channel& channel = *source.peer->channel();
  memory::Cursor& cursor = source.transit().cursor;
  const wire::Data data{source.details->remote, std::min(cursor.left(), chunk_size)};
  const bool whole = data.size <= source.peer->queue.inline_limit();
  const auto body_size = static_cast<std::uint32_t>(sizeof data + (whole ? data.size : 0));
  std::byte* body = channel.reserve(body_size);
  if (body == nullptr) return Step::no_room;
  body = sennit::store(body, data);
  if (whole) cursor.gather(body, data.size);
  channel.commit({body_size, wire::Type::data, whole ? std::uint8_t{0} : wire::flag::follows}, !whole);
  whole ? scheduler_.on_sent(source) : announce(source, data.size);
  return Step::done;
}

void StreamMover::announce(Operation& source, std::size_t size) {
  SendQueue& queue = source.peer->queue;
  memory::Cursor& cursor = source.transit().cursor;
  queue.announce(source, cursor.first(size), source.has(option::more) || queue.has_requests());
  cursor.skip(size);
}

void StreamMover::fetch(Operation& sink, Bytes reason) {
  sink.stage = Stage::fetching;
  sink.rewind();
  sink.peer->queue.reply({0, wire::Type::fetch},
                         bytes_of(wire::Fetch{sink.details->remote, sink.id(), sink.buffer.size}), reason);
}

std::size_t StreamMover::evacuate(Operation& sink, std::byte* to) {
  const std::size_t size = moved(sink);
  revoke(sink, Errc::canceled);
  memory::Cursor(sink.buffer.segments, size).gather(to, size);
  return size;
}

std::size_t StreamMover::moved(const Operation& operation) const {
  const Stage stage = operation.stage;
  if (stage == Stage::queued || stage == Stage::offered || stage == Stage::pulling) return 0;
  return operation.buffer.size - operation.transit().cursor.left();
}

Ticket PullMover::expose(Operation& source, Ticket::Room& room) {
  MutableBytes ticket(room);
  transport::Channel& channel = *source.peer->channel();
  if (channel.prefers_exposure(source.buffer))
    source.transit().exposure = channel.expose(source.buffer, ticket);
  return {source.transit().exposure ? ticket : Bytes()};
}

void PullMover::release(Operation& source) {
  if (const auto exposure = std::exchange(source.transit().exposure, std::nullopt))
    source.peer->channel()->release(*exposure);
}

bool PullMover::pull(Operation& sink, Ticket ticket) {
  if (!sink.peer->channel()->pull(static_cast<transport::PullId>(sink.id()), ticket.bytes, sink.buffer))
    return false;
  sink.stage = Stage::pulling;
  return true;
}

void PullMover::start(Operation& sink, Ticket ticket) {
  sink.transit().streamed_by_choice = !sink.peer->channel()->prefers_pull(sink.buffer);
  if (sink.transit().streamed_by_choice || !pull(sink, ticket)) fetch(sink);
}

void PullMover::revoke(Operation& operation, Errc /*outcome*/) {
  transport::Channel* channel = operation.peer->channel();
  Transit& transit = operation.transit();
  if (operation.stage == Stage::pulling) channel->abandon(static_cast<transport::PullId>(operation.id()));
  if (std::exchange(transit.streamed_by_choice, false))
    channel->end_stream(operation.buffer, transit.cursor.left() == 0);
  if (const auto exposure = std::exchange(transit.exposure, std::nullopt)) channel->withdraw(*exposure);
}

}  // namespace sennit::engine
