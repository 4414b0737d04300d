#include "engine/movers/movers.hpp"

#include "engine/movers/device_mover.hpp"

namespace sennit::engine {

Movers::Movers(Environment& environment, OperationTable& operations, Scheduler& scheduler,
               const DeviceSettings& devices)
    : locates_(devices.locate),
      environment_(environment),
      operations_(operations),
      stream_(operations, scheduler),
      consuming_(operations, scheduler),
      pull_(operations, scheduler),
      mapped_(operations),
      device_(std::make_unique<DeviceMover>(environment, operations, scheduler, *this, devices)),
      one_sided_(operations, *device_) {}

Movers::~Movers() {
  device_->forget_all();
  // The device mover's pool goes before the operations do.
  operations_.for_each([](const Operation& operation) {
    if (!operation.plain) operation.transit().device.reset();
  });
}

bool Movers::shares_device_memory() const {
  return locates_ && device_->mode != memory::PeerToPeer::disabled;
}

Request Movers::locate(Request request, memory::Placement& found) {
  request.placement = DeviceMover::locate(request, found);
  return request;
}

Operation& Movers::open(Role role, const Request& request) {
  return operations_.set_up(operations_.open(role, request), [&](Operation& operation) {
    if (unlocated(request)) device_->adopt(operation, request);
    if (!operation.has(option::inject) || (role != Role::send && role != Role::write)) return;
    if (operation.buffer.placement != nullptr) return device_->take_copy(operation);
    std::byte* copy = operations_.keep_copy(operation, request.size);
    memory::Cursor(request.segments, request.size).gather(copy, request.size);
    operation.set_buffer(copy, request.size);
  });
}

bool Movers::prepare(Operation& request) {
  return request.buffer.placement == nullptr || device_->prepare(request);
}

StreamMover& Movers::choose(Operation& operation, std::optional<Ticket> offered) {
  // Small offers, made for want of credit, may wait for long and would use up the link's exposures.
  const auto pulls = [&] {
    return offered ? !offered->bytes.empty() && !offered->device
                   : operation.buffer.size > operation.peer->channel()->traits().eager_limit;
  };
  Mover*& mover = operation.transit().mover;
  if (mover == nullptr && operation.has(option::consumed)) mover = &consuming_;
  if (mover == nullptr)
    mover = operation.buffer.placement != nullptr ? device_.get() : pulls() ? &pull_ : &stream_;
  return StreamMover::of(operation);
}

void Movers::fill(Operation& sink, wire::Id source, Ticket ticket) {
  sink.details->remote = source;
  if (sink.buffer.size == 0) return operations_.finish(sink, Errc::ok);
  if (ticket.device && sink.buffer.placement == nullptr && !sink.has(option::consumed))
    device_->adopt_pinned(sink);
  choose(sink, ticket).start(sink, ticket);
}

void Movers::deliver(Peer& peer, Operation* sink, Bytes bytes, std::size_t following) {
  if (following > 0) peer.incoming = {following, sink, nullptr, peer.incoming.wants_receipt};
  if (sink == nullptr) return;
  StreamMover& mover = choose(*sink, Ticket());
  const memory::Cursor& cursor = sink->transit().cursor;
  if (!bytes.empty()) mover.store(*sink, bytes.first(std::min(bytes.size(), cursor.left())));
  if (following == 0 && cursor.left() == 0) mover.on_filled(*sink);
}

void Movers::redirect(Operation& sink, std::byte* to) {
  const std::size_t size = sink.buffer.size;
  const std::size_t got = StreamMover::of(sink).evacuate(sink, to);
  sink.transit().mover = &stream_;
  sink.set_buffer(to, size);
  sink.rewind();
  sink.transit().cursor.skip(got);
  if (sink.stage == Stage::pulling) StreamMover::fetch(sink);
}

void Movers::copy_out(Peer& peer, memory::Segments from, std::size_t size, std::byte* to) {
  if (!locates_) return memory::Cursor(from, size).gather(to, size);
  if (const memory::Failure failure = device_->download(peer, from, size, to)) throw Error(*failure);
}

void Movers::on_fetch(Peer& peer, wire::Reader body) {
  const auto fetch = body.take<wire::Fetch>();
  Operation* source = operations_.find(fetch.source, peer);
  if (source == nullptr) return operations_.reply_gone(peer, fetch.sink);
  if (source->stage != Stage::offered || fetch.size == 0 || fetch.size > source->buffer.size)
    fail(Errc::protocol, "it fetched bytes that were not offered");
  StreamMover::of(*source).release(*source);
  StreamMover::of(*source).stream(*source, fetch, body.rest());
}

void Movers::on_pulled(Peer& peer, wire::Id id, bool succeeded) {
  Operation* sink = operations_.find(id, peer);
  if (sink != nullptr && sink->transit().mover == &one_sided_) return one_sided_.on_moved(*sink, succeeded);
  if (sink == nullptr || sink->stage != Stage::pulling) return;
  if (!succeeded) return StreamMover::fetch(*sink);
  sink->stage = Stage::waiting;
  peer.counts.direct_bytes += sink->buffer.size;
  operations_.finish(*sink, Errc::ok);
}

void Movers::on_exposed(Peer& peer, wire::Header header, wire::Reader body) {
  const auto exposed = body.take<wire::Exposed>();
  Operation* sink = operations_.find(exposed.sink, peer);
  if (sink == nullptr) return peer.queue.reply_done(exposed.source, Errc::canceled);
  if (sink->role != Role::read || sink->stage != Stage::fetching || sink->transit().mover != nullptr ||
      body.rest().size() > wire::max_ticket) {
    fail(Errc::protocol, "it exposed bytes that were not asked for");
  }
  fill(*sink, exposed.source, Ticket::of(header.flags, body.rest()));
}

void Movers::on_data(Peer& peer, wire::Header header, wire::Reader body) {
  const auto data = body.take<wire::Data>();
  const bool follows = (header.flags & wire::flag::follows) != 0;
  Operation* sink = operations_.find(data.sink, peer);
  if (data.size == 0 || body.rest().size() != (follows ? 0 : data.size) ||
      (sink != nullptr && (sink->stage != Stage::fetching || data.size > sink->transit().cursor.left()))) {
    fail(Errc::protocol, "it sent data that was not asked for");
  }
  deliver(peer, sink, body.rest(), follows ? data.size : 0);
}

void Movers::on_done(Peer& peer, wire::Reader body) {
  const auto done = body.take<wire::Done>();
  Operation* operation = operations_.find(done.id, peer);
  if (operation == nullptr) return;
  const bool is_sink = operation->stage == Stage::pulling || operation->stage == Stage::fetching;
  if (body.rest().size() > wire::max_error_text || operation->stage == Stage::copying ||
      (is_sink ? done.error == 0 && operation->buffer.size > 0
               : operation->details->outstanding == Outstanding::none)) {
    fail(Errc::protocol, "it ended an operation that was not waiting for that");
  }
  operation->details->remote = wire::Id::none;
  if (operation->transit().exposure) {
    if (done.error == 0) peer.counts.direct_bytes += operation->buffer.size;
    StreamMover::of(*operation).release(*operation);
  }
  if (done.error == 0) return operations_.finish(*operation, Errc::ok);
  const Errc error = wire::error_of(done.error);
  const std::string_view text(reinterpret_cast<const char*>(body.rest().data()), body.rest().size());
  const std::string reason =
      fmt::format("{} answered: {}", environment_.name_of(peer), text.empty() ? describe(error) : text);
  operations_.finish(*operation, error, reason.c_str());
}

void Movers::set_busy() {
  if (!std::exchange(busy_, true)) environment_.poll_soon();
}

[[gnu::noinline]] bool Movers::poll() {
  const bool copied = mapped_.progress();
  busy_ = device_->progress() || copied;
  return busy_;
}

}  // namespace sennit::engine
