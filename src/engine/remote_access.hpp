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
  template <typename Action>
  std::optional<Errc> copy_now(const Request& request, Direction direction, const RemoteRegion& remote,
                               std::uint64_t offset, const Notification* notification, Action&& action);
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
