// The pulls and accesses that this end has open with one peer.
#pragma once

#include "base/pool.hpp"
#include "transport/ofi/transfer.hpp"

namespace sennit::transport::ofi {

class Transfers {
 public:
  Transfers(Means means, const Settings& settings) : means_(means), settings_(settings) {}
  ~Transfers() { abandon_all(); }

  // As in transport::Channel.
  bool pull(transport::PullId id, Bytes ticket, const memory::Buffer& into);
  bool access(transport::PullId id, const Access& access);
  bool prepare_access(std::uint64_t key);
  void abandon(transport::PullId id);
  void abandon_all();

  void on_ticket(Bytes ticket);

  [[nodiscard]] bool busy() const { return !by_id_.empty(); }
  /// Posts what it can, and reports a transfer that has ended. True if one had.
  bool advance(transport::Receiver& receiver);
  void tick(os::Time now);

 private:
  [[nodiscard]] bool worth_registering(const Access& access) const;
  bool launch(transport::PullId id, Transfer& transfer);
  void release(Transfer& transfer);
  void discard(Transfer& transfer);

  Means means_;
  const Settings& settings_;
  Pool<Transfer> pool_;
  std::array<List<Transfer>, 2> lines_;  ///< The small ones, and the others.
  std::unordered_map<transport::PullId, Transfer*> by_id_;
  os::Time still_since_ = os::never;
};

}  // namespace sennit::transport::ofi
