#include "engine/remote_access.hpp"

#include <algorithm>

#include "base/log.hpp"

namespace sennit::engine {
namespace {

/// No other frame passes a write whose bytes follow it, so larger ones are offered and come in chunks.
constexpr std::size_t max_unasked_write = 4 * MiB;

static_assert(sizeof(wire::Access) + limit::atomic_blocks * sizeof(Block) + 2 * wire::max_atomic_size <=
              wire::guaranteed_body);

bool adds_up(std::span<const Block> blocks, std::size_t size) {
  for (const Block& block : blocks) {
    if (__builtin_sub_overflow(size, block.size, &size)) return false;
  }
  return size == 0;
}

Role role_of(Direction direction) { return direction == Direction::write ? Role::write : Role::read; }

bool is_bulk(const Request& request) {
  return (request.options & option::unordered) != 0 && request.size > limit::small_transfer;
}

/// Large transfers leave a quarter of the accesses to small ones.
bool at_limit(const Operation& access) {
  const SendQueue& queue = access.peer->queue;
  return queue.outstanding(Outstanding::eager_write) + queue.outstanding(Outstanding::offered_write) +
             queue.outstanding(Outstanding::read) >=
         (access.details->bulk ? wire::max_open_accesses / 4 * 3 : wire::max_open_accesses);
}

}  // namespace

RemoteAccess::RemoteAccess(OperationTable& operations, Scheduler& scheduler, Movers& movers)
    : operations_(operations), scheduler_(scheduler), movers_(movers) {
  for (const Role role : {Role::write, Role::read, Role::atomic, Role::query, Role::transfer})
    operations.assign(role, *this);
}

Errc RemoteAccess::transfer(Direction direction, const Request& request, std::span<const Block> blocks,
                            const Notification* notification, memory::Segments extents) {
  if (!adds_up(blocks, request.size)) return Errc::invalid_argument;
  if (!operations_.admits(request)) return Errc::again;
  const auto keep_extents = [&](const Operation& operation) {
    operation.details->extents.assign(extents.begin(), extents.end());
  };
  if (blocks.size() <= wire::max_blocks && notification == nullptr) {
    Operation& access = open_access(role_of(direction), request, blocks);
    access.details->bulk = is_bulk(request);
    operations_.set_up(access, keep_extents);
    scheduler_.submit(access);
    return Errc::ok;
  }
  if ((request.options & (option::inject | option::has_data)) != 0) return Errc::too_large;
  Operation& whole = open_whole(request, direction, notification);
  // It counts as a part of itself until all are posted, since a part may end at once.
  ++whole.whole().open_parts;
  try {
    keep_extents(whole);
    post_parts(whole, request, blocks);
  } catch (const std::bad_alloc&) {
    whole.details->note_error(Errc::exhausted, nullptr);
  }
  if (--whole.whole().open_parts == 0) on_moved(whole, Scheduler::Start::now);
  return Errc::ok;
}

Errc RemoteAccess::transfer(const Request& request, Plan& plan, const Notification* notification) {
  if (const auto& copies = plan.copies()) return copy(request, copies, notification);
  Request all = request;
  all.segments = plan.segments;
  all.size = plan.size;
  if (plan.in_host) all.placement = &memory::host_memory;
  return transfer(plan.direction, all, plan.blocks, notification, plan.extents);
}

Errc RemoteAccess::transfer(Direction direction, const Request& request, const BlockList& one_block,
                            const Notification* notification) {
  const RemoteRegion& remote = one_block.region();
  check_right(remote, direction);
  check_pointer(one_block.local.data(), one_block.local.size());
  const Piece piece(one_block, 0);
  std::byte* local = one_block.local.data() + piece.local;
  const iovec segment{local, piece.size};
  Request all = request;
  all.segments = {&segment, 1};
  all.size = piece.size;
  if (!remote.mapping || !in_host_memory(local)) {
    const Block block{remote.key, piece.remote, piece.size};
    return transfer(direction, all, {&block, 1}, notification);
  }
  if (operations_.admits(request) && try_copy(request.peer->actual(), direction, one_block)) {
    on_copied(all, direction, notification);
    return Errc::ok;
  }
  auto copies = std::make_shared<memory::CopyList>(direction == Direction::write);
  copies->add(remote.mapping, copy_of(direction, local, remote, piece.remote, piece.size));
  return copy(all, std::move(copies), notification);
}

/// For an access to a mapped region that has succeeded within its post.
void RemoteAccess::on_copied(const Request& request, Direction direction, const Notification* notification) {
  if (notification != nullptr) {
    on_moved(open_whole(request, direction, notification), Scheduler::Start::now);
  } else if ((request.options & option::silent) == 0) {
    operations_.listener().on_complete({.context = request.context,
                                        .cookie = request.cookie,
                                        .size = request.size,
                                        .peer = &request.peer->actual()});
  }
}

Errc RemoteAccess::copy(const Request& request, std::shared_ptr<const memory::CopyList> copies,
                        const Notification* notification) {
  if (!operations_.admits(request)) return Errc::again;
  Operation& whole = open_whole(request, copies->writes ? Direction::write : Direction::read, notification);
  whole.buffer.size = copies->size;
  // A dead peer's memory is still there to be copied.
  if (const std::optional<Error>& failure = whole.peer->failure()) {
    operations_.finish(whole, failure->code(), failure->what());
    return Errc::ok;
  }
  const wire::Id id = whole.id();
  operations_.set_up(whole, [&](Operation& opened) { movers_.mapped().start(opened, std::move(copies)); });
  if (operations_.find(id) != nullptr && whole.stage == Stage::copying) movers_.set_busy();
  return Errc::ok;
}

Operation& RemoteAccess::open_access(Role role, const Request& request, std::span<const Block> blocks) {
  return operations_.set_up(movers_.open(role, request), [&](const Operation& access) {
    access.details->blocks.assign(blocks.begin(), blocks.end());
  });
}

Operation& RemoteAccess::open_whole(Request request, Direction direction, const Notification* notification) {
  request.segments = {};
  request.tag = notification == nullptr ? 0 : notification->tag;
  return operations_.set_up(operations_.open(Role::transfer, request), [&](Operation& whole) {
    whole.whole().writes = direction == Direction::write;
    if (notification == nullptr) return;
    const Bytes bytes = notification->bytes;
    copy_bytes(operations_.keep_copy(whole, bytes.size()), bytes.data(), bytes.size());
    whole.whole().notify = Whole::Notify::later;
  });
}

void RemoteAccess::post_parts(Operation& whole, const Request& request, std::span<const Block> blocks) {
  // A long list is left to the next poll, so that its post returns soon.
  const auto start = blocks.size() > wire::max_blocks ? Scheduler::Start::later : Scheduler::Start::now;
  memory::Cursor cursor(request.segments, request.size);
  Request share{
      .peer = request.peer, .options = request.options & ~option::detached, .placement = request.placement};
  // Left uninitialised, since a part mostly touches only the start of it.
  const auto storage = std::make_unique_for_overwrite<iovec[]>(request.segments.size());
  const std::span room(storage.get(), request.segments.size());
  do {
    const auto some = blocks.first(std::min(blocks.size(), wire::max_blocks));
    blocks = blocks.subspan(some.size());
    share.size = 0;
    for (const Block& block : some) share.size += block.size;
    share.segments = cursor.peek(room, share.size);
    cursor.skip(share.size);
    Operation& part = open_access(whole.whole().writes ? Role::write : Role::read, share, some);
    part.details->bulk = is_bulk(request);
    operations_.add_part(whole, part);
    scheduler_.submit(part, start);
    share.options &= ~(option::after_all | option::after_writes | option::after_reads);
  } while (!blocks.empty());
}

/// The transfer has no open part. It ends, or goes on with its notification.
void RemoteAccess::on_moved(Operation& whole, Scheduler::Start start) {
  Details& details = *whole.details;
  assert(whole.role == Role::transfer && details.whole.open_parts == 0);
  if (details.whole.error != Errc::ok || details.whole.notify != Whole::Notify::later)
    return operations_.finish_whole(whole);
  details.whole.notify = Whole::Notify::started;
  const iovec segment{details.copy.get(), details.copied};
  Operation* send = nullptr;
  try {
    send = &operations_.open(Role::send, {.peer = whole.peer,
                                          .segments = {&segment, 1},
                                          .size = segment.iov_len,
                                          .tag = whole.pattern.tag,
                                          .options = option::on_arrival,
                                          .space = Space::notification});
    details.parts.clear();
    operations_.add_part(whole, *send);
  } catch (const std::bad_alloc&) {
    return operations_.finish(whole, Errc::exhausted, "there was no memory to send the notification");
  }
  scheduler_.submit(*send, start);
}

Errc RemoteAccess::atomic(const Request& request, std::span<const Block> blocks, const Atomic& atomic) {
  if (!defined(atomic.operation, atomic.datatype)) return Errc::unsupported;
  const std::size_t size = whole_elements(blocks, atomic.datatype);
  if (size == SIZE_MAX) return Errc::invalid_argument;
  if (size > wire::max_atomic_size || blocks.size() > limit::atomic_blocks) return Errc::too_large;
  const std::size_t operands = operand_size(atomic.operation, size);
  const std::size_t compared = compare_size(atomic.operation, size);
  if (request.size < operands || memory::total_size(atomic.compare) < compared ||
      (!atomic.result.empty() && memory::total_size(atomic.result) < size)) {
    return Errc::invalid_argument;
  }
  if (!operations_.admits({.options = option::inject})) return Errc::again;

  Request result = request;
  result.segments = atomic.result;
  result.size = atomic.result.empty() ? 0 : size;
  Operation& access = open_access(Role::atomic, result, blocks);
  access.details->operation = atomic.operation;
  access.details->datatype = atomic.datatype;
  try {
    std::byte* copy = operations_.keep_copy(access, operands + compared);
    movers_.copy_out(*access.peer, request.segments, operands, copy);
    movers_.copy_out(*access.peer, atomic.compare, compared, copy + operands);
  } catch (...) {
    const Error error = current_error();
    operations_.finish(access, error.code(), error.what());
    return Errc::ok;
  }
  scheduler_.submit(access);
  return Errc::ok;
}

Errc RemoteAccess::atomic(const Request& request, const RemoteRegion& remote, std::uint64_t offset,
                          const Atomic& atomic) {
  constexpr std::size_t word = sizeof(std::uint64_t);
  check_right(remote, Direction::write);
  if (remote.size < word || offset > remote.size - word) {
    fail(Errc::out_of_range, "the word at offset {} is not inside the remote region, which has {} bytes",
         static_cast<std::int64_t>(offset), remote.size);
  }
  if (offset % word != 0)
    fail(Errc::invalid_argument, "an atomic's offset is a multiple of 8, not {}", offset);
  const auto at = [](memory::Segments segments) { return static_cast<std::byte*>(segments[0].iov_base); };
  const auto action = [&] {
    apply(atomic.operation, atomic.datatype, remote.mapping->data() + offset, 1, at(request.segments),
          at(atomic.compare), at(atomic.result));
  };
  Peer& peer = request.peer->actual();
  if (remote.mapping && peer.state() == Peer::State::connected && operations_.admits(request)) {
    if (remote.mapping->visit(true, offset, word, action)) {
      peer.counts.note_one_sided(word, true);
      on_copied(request, Direction::write, nullptr);
      return Errc::ok;
    }
    // It may have been applied, so it must not be tried again.
    if (const auto state = remote.mapping->state(); state != memory::SharedRegion::State::open) {
      const Error error = MappedMover::closed(state);
      operations_.finish(open_whole(request, Direction::write, nullptr), error.code(), error.what());
      return Errc::ok;
    }
  }
  const Block block{remote.key, offset, word};
  return this->atomic(request, {&block, 1}, atomic);
}

void RemoteAccess::query(Peer& peer, const std::shared_ptr<RemoteRegion>& remote) {
  if (!remote->mappable) return void(querying(peer, *remote));
  if (remote->querying || remote->mapping) return;
  Operation& query = operations_.open(Role::query, {.peer = &peer, .options = option::silent});
  query.details->queried = remote;
  remote->querying = true;
  scheduler_.submit(query);
}

bool RemoteAccess::querying(Peer& peer, const RemoteRegion& remote) {
  return remote.mappable ? remote.querying
                         : peer.channel() != nullptr && !peer.channel()->prepare_access(remote.key);
}

Step RemoteAccess::start_query(Operation& query) {
  query.peer->queue.start(query, Outstanding::read);
  query.peer->queue.await_answer(query);
  query.stage = Stage::waiting;
  query.peer->queue.reply({0, wire::Type::query},
                          bytes_of(wire::Query{query.id(), query.details->queried->key}));
  return Step::done;
}

void RemoteAccess::on_mapping(Peer& peer, wire::Reader body) {
  const auto mapping = body.take<wire::Mapping>();
  Operation* query = operations_.find(mapping.id, peer);
  if (query != nullptr && (query->role != Role::query || query->stage != Stage::waiting))
    fail(Errc::protocol, "it lent memory that was not asked for");
  const int descriptor = peer.channel()->collect_descriptor(mapping.descriptor);
  if (query == nullptr) return memory::SharedRegion::decline(descriptor);
  RemoteRegion& remote = *query->details->queried;
  try {
    remote.mapping = std::make_shared<memory::SharedRegion>(
        descriptor, remote.size, static_cast<memory::SharedRegion::Writer>(mapping.writer));
  } catch (const Error& error) {
    warn_once("map",
              fmt::format("cannot map a peer's region, so transfers need the peer's help: {}", error.what()));
  }
  operations_.finish(*query, Errc::ok);
}

Step RemoteAccess::start(Operation& access) {
  assert(access.stage == Stage::queued && access.details->blocks.size() <= wire::max_blocks);
  if (at_limit(access)) return Step::held;
  if (access.role == Role::query) return start_query(access);
  if (movers_.one_sided().start(access) || !movers_.prepare(access)) return Step::done;
  Peer& peer = *access.peer;
  transport::Channel& channel = *peer.channel();
  Details& details = *access.details;
  const std::size_t size = access.buffer.size;
  const Bytes blocks = std::as_bytes(std::span(details.blocks));
  const std::size_t head = sizeof(wire::Access) + blocks.size();
  const bool writes = access.role == Role::write;
  const bool whole = writes && access.buffer.placement == nullptr && head + size <= channel.traits().max_body;
  // The target of a write is known without asking, so it is offered only if the link can then do better.
  Ticket::Room room;
  const Ticket ticket = writes && !whole ? movers_.choose(access).expose(access, room) : Ticket();
  const bool offered = writes && !whole && (!ticket.bytes.empty() || size > max_unasked_write);
  const Bytes tail = access.role == Role::atomic ? Bytes(details.copy.get(), details.copied) : ticket.bytes;

  const auto body_size = static_cast<std::uint32_t>(head + (whole ? size : tail.size()));
  std::byte* body = channel.reserve(body_size);
  if (body == nullptr) {
    if (writes && !whole) StreamMover::of(access).release(access);
    return Step::no_room;
  }
  // The target applies an atomic as it arrives, like an eager write.
  peer.queue.start(access, offered                     ? Outstanding::offered_write
                           : access.role == Role::read ? Outstanding::read
                                                       : Outstanding::eager_write);
  peer.queue.await_answer(access);
  access.rewind();
  const bool fetches = access.role == Role::read || (access.role == Role::atomic && size > 0);
  body = store(body, wire::Access{access.id(), access.data, static_cast<std::uint32_t>(details.blocks.size()),
                                  static_cast<std::uint8_t>(details.operation),
                                  static_cast<std::uint8_t>(details.datatype), fetches, details.bulk});
  copy_bytes(body, blocks.data(), blocks.size());
  copy_bytes(body + blocks.size(), tail.data(), tail.size());
  if (whole) details.transit.cursor.gather(body + blocks.size(), size);

  const bool follows = writes && !whole && !offered;
  const auto flags = static_cast<std::uint8_t>((access.options & option::has_data) |
                                               (offered ? wire::flag::offered | ticket.flag() : 0) |
                                               (follows ? wire::flag::follows : 0));
  const wire::Type type = writes                      ? wire::Type::write
                          : access.role == Role::read ? wire::Type::read
                                                      : wire::Type::atomic;
  channel.commit({body_size, type, flags}, follows || access.has(option::more) || peer.queue.has_requests());
  access.stage = offered   ? Stage::offered
                 : follows ? Stage::sending
                 : fetches ? Stage::fetching
                           : Stage::waiting;
  if (follows) StreamMover::announce(access, size);
  ++peer.counts.messages_sent;
  (fetches ? peer.counts.bytes_received : peer.counts.bytes_sent) += size;
  return Step::done;
}

void RemoteAccess::on_sent(Operation& operation) {
  if (operation.role == Role::transfer) on_moved(operation, Scheduler::Start::now);
}

void RemoteAccess::conclude(Operation& operation, Errc error, const char* reason) {
  if (operation.role != Role::query) return operations_.report(operation, error, reason);
  RemoteRegion& remote = *operation.details->queried;
  remote.querying = false;
  remote.closed = error == Errc::bad_key;
}

void RemoteAccess::conclude_part(Operation& whole, Operation& part, Errc error, const char* reason) {
  assert(part.details->parent == &whole && whole.whole().open_parts > 0);
  if (error != Errc::ok) whole.details->note_error(error, reason);
  if (error == Errc::ok && part.role != Role::send) whole.whole().used += part.buffer.size;
  if (--whole.whole().open_parts == 0) on_moved(whole, Scheduler::Start::later);
}

void RemoteAccess::cancel(Operation& operation) {
  if (operation.role == Role::transfer && operation.whole().notify == Whole::Notify::started) {
    operations_.cancel(operation.details->parts.front());
  } else if (operation.stage == Stage::queued || operation.has(option::unordered)) {
    abort(operation, Errc::canceled);
  }
}

void RemoteAccess::abort(Operation& operation, Errc error) {
  if (operation.whole().open_parts == 0) return operations_.finish(operation, error);
  operation.details->note_error(error, nullptr);
  operations_.abort_parts(operation, error);
}

}  // namespace sennit::engine
