#pragma once

#include "engine/movers/movers.hpp"
#include "engine/plan.hpp"

namespace sennit::engine {

/// Starts reads, writes and atomics, and the notifications that follow them.
class RemoteAccess final : public Protocol {
 public:
  RemoteAccess(OperationTable& operations, Scheduler& scheduler, Movers& movers);

  /// The blocks, of which there may be any number, must add up to the request's size.
  Errc transfer(Direction direction, const Request& request, std::span<const Block> blocks,
                const Notification* notification = nullptr, memory::Segments extents = {});
  /// These two ignore the request's segments and size, and copy where the regions are mapped.
  Errc transfer(const Request& request, Plan& plan, const Notification* notification);
  Errc transfer(Direction direction, const Request& request, const BlockList& one_block,
                const Notification* notification);

  /// Moves one short block of a region on this host from or to host memory, with no operation. If false, the
  /// same must be posted as a transfer, which also tells what is wrong.
  static bool try_copy(Peer& peer, Direction direction, const BlockList& one_block) {
    const RemoteRegion& remote = one_block.region();
    const std::uint64_t local = one_block.local_offsets[0];
    const std::uint64_t offset = one_block.remote_offsets[0];
    const std::uint64_t size = one_block.sizes[0];
    const bool writes = direction == Direction::write;
    if (peer.state() != Peer::State::connected || size > memory::CopyList::chunk_size ||
        one_block.local.data() == nullptr || !is_inside(local, size, one_block.local.size()) ||
        !is_inside(offset, size, remote.size) || (writes && (remote.rights & memory::right::write) == 0)) {
      return false;
    }
    std::byte* here = one_block.local.data() + local;
    if (remote.mapping) {
      const memory::Copy bytes = copy_of(direction, here, remote, offset, size);
      if (!remote.mapping->visit(writes, offset, size, [&] { copy_bytes(bytes.to, bytes.from, size); }))
        return false;
    } else if (size == 0 || !peer.channel()->access_now(writes, {remote.key, offset, size}, here)) {
      return false;
    }
    peer.counts.note_one_sided(size, writes);
    return true;
  }

  Errc atomic(const Request& request, std::span<const Block> blocks, const Atomic& atomic);
  /// On the 64-bit word at `offset`. The request's segment is the operand.
  Errc atomic(const Request& request, const RemoteRegion& remote, std::uint64_t offset, const Atomic& atomic);

  /// Asks the peer for the region's memory if that can be mapped, or else has the link get ready for it. It
  /// has no completion.
  void query(Peer& peer, const std::shared_ptr<RemoteRegion>& remote);
  /// Whether the first transfer would still wait for what query() asked for.
  static bool querying(Peer& peer, const RemoteRegion& remote);
  void on_mapping(Peer& peer, wire::Reader body);

 private:
  Operation& open_access(Role role, const Request& request, std::span<const Block> blocks);
  Operation& open_whole(Request request, Direction direction, const Notification* notification);
  void post_parts(Operation& whole, const Request& request, std::span<const Block> blocks);
  Errc copy(const Request& request, std::shared_ptr<const memory::CopyList> copies,
            const Notification* notification);
  void on_copied(const Request& request, Direction direction, const Notification* notification);
  void on_moved(Operation& whole, Scheduler::Start start);
  Step start_query(Operation& query);

  Step start(Operation& access) override;
  void on_sent(Operation& operation) override;
  void conclude(Operation& operation, Errc error, const char* reason) override;
  void conclude_part(Operation& whole, Operation& part, Errc error, const char* reason) override;
  void cancel(Operation& operation) override;
  void abort(Operation& operation, Errc error) override;

  OperationTable& operations_;
  Scheduler& scheduler_;
  Movers& movers_;
};

}  // namespace sennit::engine
