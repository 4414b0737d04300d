// Reads and writes: how they start, and how their target checks and serves them.
#include <algorithm>

#include "engine/devices.hpp"
#include "engine/engine.hpp"

namespace sennit::engine {
namespace {

/// No other frame passes a write whose bytes follow it, so larger ones are offered and come in chunks.
constexpr std::size_t max_unasked_write = 4 * MiB;

bool adds_up(std::span<const Block> blocks, std::size_t size) {
  for (const Block& block : blocks) {
    if (__builtin_sub_overflow(size, block.size, &size)) return false;
  }
  return size == 0;
}

}  // namespace

Errc Engine::write(const Request& request, std::span<const Block> blocks) {
  return post_access(Role::write, request, blocks);
}

Errc Engine::read(const Request& request, std::span<const Block> blocks) {
  return post_access(Role::read, request, blocks);
}

Errc Engine::post_access(Role role, const Request& request, std::span<const Block> blocks) {
  if (!adds_up(blocks, request.size)) return Errc::invalid_argument;
  if (!can_open(request)) return Errc::again;
  if (blocks.size() > wire::max_blocks) return post_group(role, request, blocks);
  return submit(open_access(role, request, blocks));
}

Operation& Engine::open_access(Role role, const Request& request, std::span<const Block> blocks,
                               std::size_t copy_size) {
  Operation& operation = open(role, request);
  try {
    operation.extras->blocks.assign(blocks.begin(), blocks.end());
    if (copy_size > 0) keep_copy(operation, copy_size);
  } catch (...) {
    recycle(operation);
    throw;
  }
  return operation;
}

Errc Engine::post_group(Role role, const Request& request, std::span<const Block> blocks) {
  if ((request.options & (option::inject | option::has_data)) != 0) return Errc::too_large;
  Request whole = request;
  whole.segments = {};
  Operation& group = open(Role::group, whole);
  // The group counts as a part of itself until all are posted, since a part may end at once.
  group.extras->parts = 1;
  memory::Cursor cursor(request.segments, request.size);
  Request part_request{.peer = request.peer, .options = request.options, .placement = request.placement};
  try {
    // Left uninitialised, since a part mostly touches only the start of it.
    const auto storage = std::make_unique_for_overwrite<iovec[]>(request.segments.size());
    const std::span room(storage.get(), request.segments.size());
    while (!blocks.empty()) {
      const auto share = blocks.first(std::min(blocks.size(), wire::max_blocks));
      blocks = blocks.subspan(share.size());
      part_request.size = 0;
      for (const Block& block : share) part_request.size += block.size;
      part_request.segments = cursor.peek(room, part_request.size);
      cursor.skip(part_request.size);
      Operation& part = open_access(role, part_request, share);
      part.extras->parent = &group;
      ++group.extras->parts;
      submit(part, Start::in_progress);
      part_request.options &= ~(option::after_all | option::after_writes | option::after_reads);
    }
  } catch (const std::bad_alloc&) {
    group.extras->error = Errc::exhausted;
  }
  if (--group.extras->parts == 0) finish_whole(group);
  return Errc::ok;
}

Engine::Started Engine::start_access(Operation& operation) {
  Peer& peer = *operation.peer;
  transport::Channel& channel = *peer.channel_;
  Extras& extras = *operation.extras;
  if (peer.debts(Debt::eager_write) + peer.debts(Debt::offered_write) + peer.debts(Debt::read) >=
      wire::max_open_accesses) {
    return Started::held;
  }
  const std::size_t size = operation.buffer.size;
  const Bytes blocks = std::as_bytes(std::span(extras.blocks));
  const std::size_t head = sizeof(wire::Access) + blocks.size();
  const bool writes = operation.role == Role::write;
  const bool whole =
      writes && operation.buffer.placement == nullptr && head + size <= channel.traits().max_body;
  Ticket room;
  Bytes tail;
  if (operation.role == Role::atomic) tail = {extras.copy.get(), extras.copied};
  // The target of a write is known without asking, so it is offered only if the link can then do better.
  if (writes && !whole) tail = expose(operation, room);
  const bool offered = writes && !whole && (!tail.empty() || size > max_unasked_write);

  const auto body_size = static_cast<std::uint32_t>(head + (whole ? size : tail.size()));
  std::byte* body = channel.reserve(body_size);
  if (body == nullptr) {
    withdraw(operation);
    return Started::no_room;
  }
  operation.unlink();
  extras.cursor = {operation.buffer.segments, size};
  const bool fetches = operation.role == Role::read || (operation.role == Role::atomic && size > 0);
  body = store(body,
               wire::Access{operation.id(), operation.data, static_cast<std::uint32_t>(extras.blocks.size()),
                            static_cast<std::uint8_t>(extras.operation),
                            static_cast<std::uint8_t>(extras.datatype), fetches});
  copy_bytes(body, blocks.data(), blocks.size());
  copy_bytes(body + blocks.size(), tail.data(), tail.size());
  if (whole) extras.cursor.gather(body + blocks.size(), size);

  const bool follows = writes && !whole && !offered;
  const auto flags = static_cast<std::uint8_t>((operation.options & option::has_data) |
                                               (offered ? wire::flag::offered | ticket_flag(operation) : 0) |
                                               (follows ? wire::flag::follows : 0));
  const wire::Type type = writes                         ? wire::Type::write
                          : operation.role == Role::read ? wire::Type::read
                                                         : wire::Type::atomic;
  channel.commit({body_size, type, flags}, follows || operation.has(option::more) || !peer.backlog_.empty());
  // The target applies an atomic as it arrives, like an eager write.
  owe(operation, offered                        ? Debt::offered_write
                 : operation.role == Role::read ? Debt::read
                                                : Debt::eager_write);
  operation.stage = offered   ? Stage::offered
                    : follows ? Stage::sending
                    : fetches ? Stage::fetching
                              : Stage::waiting;
  if (follows) follow(operation, size);
  ++peer.statistics_.messages_sent;
  (fetches ? peer.statistics_.bytes_received : peer.statistics_.bytes_sent) += size;
  return Started::yes;
}

const memory::Region* Engine::find_region(std::uint64_t key) {
  if (last_region_ != nullptr && last_region_->key == key) return last_region_;
  const auto known = known_regions_.find(key);
  if (known != known_regions_.end()) return last_region_ = known->second;
  const memory::Region* region = regions_.find(key);
  if (region != nullptr) known_regions_.emplace(key, region);
  return region;
}

void Engine::forget(const memory::Region& region) {
  last_region_ = nullptr;
  // Another region may have taken the key since this one left the table.
  const auto known = known_regions_.find(region.key);
  if (known == known_regions_.end() || known->second != &region) return;
  known_regions_.erase(known);
  if (services_ == 0) return;
  for_each_operation([&](Operation& service) {
    if ((service.role == Role::serve_read || service.role == Role::serve_write) &&
        std::ranges::count(service.extras->blocks, region.key, &Block::key) > 0) {
      finish(service, Errc::bad_key, "the region was closed during the transfer");
    }
  });
}

Operation& Engine::open_service(Role role, Peer& peer, const wire::Access& access, wire::Reader& body) {
  // An initiator forgets an aborted access before we do, hence the margin.
  if (access.blocks > wire::max_blocks || access.id == wire::Id::none ||
      peer.debts(Debt::service) >= 16 * wire::max_open_accesses) {
    fail(Errc::protocol, "it sent an access that breaks the limits of the wire format");
  }
  const Bytes blocks = body.take(access.blocks * sizeof(Block));
  Operation& service = open(role, &peer);
  owe(service, Debt::service);
  Extras& extras = *service.extras;
  extras.remote = access.id;
  service.data = access.data;
  extras.blocks.resize(access.blocks);
  copy_bytes(extras.blocks.data(), blocks.data(), blocks.size());
  for (const Block& block : extras.blocks) {
    if (__builtin_add_overflow(service.buffer.size, block.size, &service.buffer.size)) {
      fail(Errc::protocol, "it sent an access whose size overflows");
    }
  }
  ++peer.statistics_.messages_received;
  return service;
}

/// Checks every block before any byte moves. If one is bad, the service ends and this returns false.
bool Engine::admit(Operation& service, std::uint8_t rights) {
  Extras& extras = *service.extras;
  const auto refuse = [&](Errc error, const std::string& reason) {
    finish(service, error, reason.c_str());
    return false;
  };
  if (stopped_) return refuse(Errc::peer_lost, closing_text);
  for (const Block& block : extras.blocks) {
    const memory::Region* region = find_region(block.key);
    if (region == nullptr) {
      // A write of no bytes that only carries completion data needs no region.
      if (block.size == 0) continue;
      return refuse(Errc::bad_key, fmt::format("no open region has the key {:#x}", block.key));
    }
    if ((region->rights & rights) != rights) {
      return refuse(Errc::denied,
                    fmt::format("the region with the key {:#x} does not allow remote {}", block.key,
                                (rights & ~region->rights) == memory::right::read ? "reads" : "writes"));
    }
    const std::uint64_t offset = block.address - region->origin;
    if (block.address < region->origin || offset > region->size || block.size > region->size - offset) {
      return refuse(Errc::out_of_range,
                    fmt::format("{} bytes at {:#x} are not inside the region, which has {} bytes at {:#x}",
                                block.size, block.address, region->size, region->origin));
    }
    if (extras.region == nullptr) extras.region = region;
    // By integers, since a region may span the whole address space from the null pointer.
    const std::uintptr_t start = reinterpret_cast<std::uintptr_t>(region->memory) + offset;
    extras.segments.push_back(
        {reinterpret_cast<void*>(start), block.size});  // NOLINT(performance-no-int-to-ptr)
  }
  set_buffer(service, extras.segments, service.buffer.size);
  extras.cursor = {service.buffer.segments, service.buffer.size};
  if (locates_ && !devices_->adopt_service(service)) return false;
  Statistics& statistics = service.peer->statistics_;
  (service.role == Role::serve_read ? statistics.bytes_sent : statistics.bytes_received) +=
      service.buffer.size;
  return true;
}

void Engine::on_write(Peer& peer, Header header, wire::Reader body) {
  const auto access = body.take<wire::Access>();
  Operation& service = open_service(Role::serve_write, peer, access, body);
  service.options = header.flags & wire::flag::has_data;
  service.stage = Stage::arriving;
  const bool offered = (header.flags & wire::flag::offered) != 0;
  const std::size_t following = (header.flags & wire::flag::follows) != 0 ? service.buffer.size : 0;
  if (offered ? following > 0 || body.rest().size() > wire::max_ticket
              : body.rest().size() != service.buffer.size - following) {
    fail(Errc::protocol, "it sent a write whose bytes do not match its blocks");
  }
  if (!admit(service, memory::right::write)) return expect_payload(peer, nullptr, following);
  if (offered) return fill(service, access.id, body.rest(), header.flags);
  store_bytes(service, body.rest());
  expect_payload(peer, &service, following);
}

void Engine::on_read(Peer& peer, wire::Reader body) {
  const auto access = body.take<wire::Access>();
  Operation& service = open_service(Role::serve_read, peer, access, body);
  if (!admit(service, memory::right::read)) return;
  if (service.buffer.size == 0) return finish(service, Errc::ok);
  Ticket room;
  const Bytes ticket = expose(service, room);
  if (ticket.empty()) return stream(service, access.id, service.buffer.size);
  service.stage = Stage::offered;
  reply(peer, {0, wire::Type::exposed, ticket_flag(service)},
        bytes_of(wire::Exposed{access.id, service.id()}), ticket);
}

}  // namespace sennit::engine
