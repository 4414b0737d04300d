#pragma once

#include <unordered_map>
#include <unordered_set>

#include "engine/movers/movers.hpp"

namespace sennit::engine {

/// Checks and serves the reads, writes, atomics and queries of peers.
class AccessServer final : public Protocol {
 public:
  AccessServer(OperationTable& operations, Movers& movers, const memory::RegionTable& regions);

  void on_write(Peer& peer, wire::Header header, wire::Reader body);
  void on_read(Peer& peer, wire::Reader body);
  void on_atomic(Peer& peer, wire::Header header, wire::Reader body);
  void on_query(Peer& peer, wire::Reader body);

  /// Ends every access to a region that has left the table.
  void forget(const memory::Region& region);
  void on_ended(const Peer& peer);

 private:
  const memory::Region* find_region(std::uint64_t key);
  Operation& open_service(Role role, Peer& peer, const wire::Access& access, wire::Reader& body);
  bool admit(Operation& service, std::uint8_t rights);
  bool locate(Operation& service);

  void on_sent(Operation& service) override { operations_.finish(service, Errc::ok); }
  void conclude(Operation& service, Errc error, const char* reason) override;
  void cancel(Operation& /*service*/) override {}
  void abort(Operation& service, Errc error) override { operations_.finish(service, error); }

  OperationTable& operations_;
  Movers& movers_;
  const memory::RegionTable& regions_;
  const memory::Region* last_region_ = nullptr;
  std::unordered_map<std::uint64_t, const memory::Region*> known_regions_;
  std::unordered_set<memory::SharedRegion*> lent_;
  std::unordered_map<const Peer*, memory::SharedRegion::Writer> writers_;
  std::uint32_t last_writer_ = 0;
};

}  // namespace sennit::engine
