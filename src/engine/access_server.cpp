#include "engine/access_server.hpp"

#include <algorithm>

#include "engine/movers/device_mover.hpp"

namespace sennit::engine {

AccessServer::AccessServer(OperationTable& operations, Movers& movers, const memory::RegionTable& regions)
    : operations_(operations), movers_(movers), regions_(regions) {
  operations.assign(Role::serve_write, *this);
  operations.assign(Role::serve_read, *this);
}

const memory::Region* AccessServer::find_region(std::uint64_t key) {
  if (last_region_ != nullptr && last_region_->key == key) return last_region_;
  const auto known = known_regions_.find(key);
  if (known != known_regions_.end()) return last_region_ = known->second;
  const memory::Region* region = regions_.find(key);
  if (region != nullptr) known_regions_.emplace(key, region);
  return region;
}

void AccessServer::forget(const memory::Region& region) {
  last_region_ = nullptr;
  movers_.device().close(region);
  lent_.erase(region.shared);
  // Another region may have taken the key since this one left the table.
  const auto known = known_regions_.find(region.key);
  if (known == known_regions_.end() || known->second != &region) return;
  known_regions_.erase(known);
  if (operations_.services() == 0) return;
  operations_.for_each([&](Operation& service) {
    if (service.is_service() && std::ranges::count(service.details->blocks, region.key, &Block::key) > 0)
      operations_.finish(service, Errc::bad_key, "the region was closed during the transfer");
  });
}

void AccessServer::on_query(Peer& peer, wire::Reader body) {
  const auto query = body.take<wire::Query>();
  if (operations_.stopped()) return operations_.reply_gone(peer, query.id);
  const memory::Region* region = find_region(query.key);
  if (region == nullptr) return peer.queue.reply_done(query.id, Errc::bad_key);
  const auto descriptor = region->shared == nullptr
                              ? std::nullopt
                              : peer.channel()->lend_descriptor(region->shared->descriptor());
  if (!descriptor) return peer.queue.reply_done(query.id, Errc::unsupported);
  lent_.insert(region->shared);
  auto& writer = writers_[&peer];
  while (writer == memory::SharedRegion::Writer::none) writer = memory::SharedRegion::Writer{++last_writer_};
  peer.queue.reply({0, wire::Type::mapping},
                   bytes_of(wire::Mapping{query.id, *descriptor, static_cast<std::uint32_t>(writer)}));
}

void AccessServer::on_ended(const Peer& peer) {
  const auto writer = writers_.extract(&peer);
  // One that we have cut off may still be in the middle of a copy.
  if (!writer || peer.failure()->code() != Errc::peer_lost) return;
  for (memory::SharedRegion* region : lent_) region->forget(writer.mapped());
}

Operation& AccessServer::open_service(Role role, Peer& peer, const wire::Access& access, wire::Reader& body) {
  // An initiator forgets an aborted access before we do, hence the margin.
  if (access.blocks > wire::max_blocks || access.id == wire::Id::none ||
      peer.queue.outstanding(Outstanding::service) >= 16 * wire::max_open_accesses) {
    fail(Errc::protocol, "it sent an access that breaks the limits of the wire format");
  }
  const Bytes blocks = body.take(access.blocks * sizeof(Block));
  Operation& service = operations_.open(role, &peer);
  peer.queue.start(service, Outstanding::service);
  Details& details = *service.details;
  details.remote = access.id;
  details.bulk = access.bulk != 0;
  service.data = access.data;
  details.blocks.resize(access.blocks);
  copy_bytes(details.blocks.data(), blocks.data(), blocks.size());
  for (const Block& block : details.blocks) {
    if (__builtin_add_overflow(service.buffer.size, block.size, &service.buffer.size))
      fail(Errc::protocol, "it sent an access whose size overflows");
  }
  ++peer.counts.messages_received;
  return service;
}

/// Checks every block before any byte moves. If one is bad, the service ends and this returns false.
bool AccessServer::admit(Operation& service, std::uint8_t rights) {
  Details& details = *service.details;
  assert(service.is_service() && details.segments.empty() && service.transit().mover == nullptr);
  const auto refuse = [&](Errc error, const std::string& reason) {
    operations_.finish(service, error, reason.c_str());
    return false;
  };
  if (operations_.stopped()) return refuse(Errc::peer_lost, OperationTable::closing_text);
  for (const Block& block : details.blocks) {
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
    const auto offset = memory::offset_in(*region, block.address, block.size);
    if (!offset) {
      return refuse(Errc::out_of_range,
                    fmt::format("{} bytes at {:#x} are not inside the region, which has {} bytes at {:#x}",
                                block.size, block.address, region->size, region->origin));
    }
    if (details.region == nullptr) details.region = region;
    // By integers, since a region may span the whole address space from the null pointer.
    const std::uintptr_t start = reinterpret_cast<std::uintptr_t>(region->memory) + *offset;
    details.segments.push_back(
        {reinterpret_cast<void*>(start), block.size});  // NOLINT(performance-no-int-to-ptr)
  }
  assert(memory::total_size(details.segments) == service.buffer.size);
  service.set_buffer(details.segments, service.buffer.size);
  service.rewind();
  if (movers_.locates() && !locate(service)) return false;
  Statistics& counts = service.peer->counts;
  (service.role == Role::serve_read ? counts.bytes_sent : counts.bytes_received) += service.buffer.size;
  return true;
}

/// Gives a service the placement of its first block in device memory. False if it has ended instead.
bool AccessServer::locate(Operation& service) {
  const Details& details = *service.details;
  const memory::Region* region = nullptr;
  for (std::size_t next = 0; const Block& block : details.blocks) {
    const bool same = region != nullptr && region->key == block.key;
    if (!same && (region = find_region(block.key)) == nullptr) continue;
    const iovec& segment = details.segments[next++];
    if (!same || service.buffer.placement == nullptr) movers_.device().adopt(service, *region, segment);
  }
  return movers_.prepare(service);
}

void AccessServer::on_write(Peer& peer, wire::Header header, wire::Reader body) {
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
  if (!admit(service, memory::right::write)) return movers_.deliver(peer, nullptr, {}, following);
  offered ? movers_.fill(service, access.id, Ticket::of(header.flags, body.rest()))
          : movers_.deliver(peer, &service, body.rest(), following);
}

void AccessServer::on_read(Peer& peer, wire::Reader body) {
  const auto access = body.take<wire::Access>();
  Operation& service = open_service(Role::serve_read, peer, access, body);
  if (!admit(service, memory::right::read)) return;
  if (service.buffer.size == 0) return operations_.finish(service, Errc::ok);
  StreamMover& mover = movers_.choose(service);
  Ticket::Room room;
  const Ticket ticket = mover.expose(service, room);
  if (ticket.bytes.empty()) return mover.stream(service, {service.id(), access.id, service.buffer.size}, {});
  service.stage = Stage::offered;
  peer.queue.reply({0, wire::Type::exposed, ticket.flag()}, bytes_of(wire::Exposed{access.id, service.id()}),
                   ticket.bytes);
}

// The target's processor applies every atomic, whichever link brought it, so all of them agree.
void AccessServer::on_atomic(Peer& peer, wire::Header header, wire::Reader body) {
  const auto access = body.take<wire::Access>();
  const auto operation = static_cast<Operator>(access.operation);
  const auto datatype = static_cast<Datatype>(access.datatype);
  const bool fetches = access.fetch != 0;
  Operation& service = open_service(fetches ? Role::serve_read : Role::serve_write, peer, access, body);
  Details& details = *service.details;
  service.options = header.flags & wire::flag::has_data;
  details.atomic = true;
  const std::size_t size = service.buffer.size;
  if (!defined(operation, datatype) || whole_elements(details.blocks, datatype) > wire::max_atomic_size ||
      body.rest().size() != operand_size(operation, size) + compare_size(operation, size)) {
    fail(Errc::protocol, "it sent an atomic that breaks the wire format");
  }
  const auto rights = static_cast<std::uint8_t>((fetches ? memory::right::read : 0) |
                                                (operation == Operator::read ? 0 : memory::right::write));
  if (!admit(service, rights == 0 ? memory::right::read : rights)) return;

  // The peer can still change the frame, and a compare-and-swap loop reads its operands more than once.
  std::array<std::byte, 2 * wire::max_atomic_size> inputs;  // NOLINT(cppcoreguidelines-pro-type-member-init)
  std::array<std::byte, wire::max_atomic_size> old;         // NOLINT(cppcoreguidelines-pro-type-member-init)
  copy_bytes(inputs.data(), body.rest().data(), body.rest().size());
  if (service.buffer.placement != nullptr) {
    if (!movers_.device().apply(service, operation, datatype, inputs.data(), old.data())) return;
  } else {
    const auto update = details.region != nullptr && details.region->sole_updater ? apply_alone : apply;
    std::size_t at = 0;
    for (const iovec& segment : service.buffer.segments) {
      update(operation, datatype, static_cast<std::byte*>(segment.iov_base),
             segment.iov_len / size_of(datatype), inputs.data() + at, inputs.data() + size + at,
             fetches ? old.data() + at : nullptr);
      at += segment.iov_len;
    }
  }
  if (fetches && size > 0) {
    peer.queue.reply({0, wire::Type::data}, bytes_of(wire::Data{access.id, size}), {old.data(), size});
    details.remote = wire::Id::none;
  }
  operations_.finish(service, Errc::ok);
}

void AccessServer::conclude(Operation& service, Errc error, const char* /*reason*/) {
  if (error != Errc::ok) return;
  assert(service.details->region != nullptr || service.buffer.size == 0);
  operations_.listener().on_access({service.peer, service.details->region, service.buffer.size, service.data,
                                    service.has(option::has_data), service.role == Role::serve_read,
                                    service.details->atomic});
}

}  // namespace sennit::engine
