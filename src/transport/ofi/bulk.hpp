// One peer's part in the data that NICs move by themselves.
#pragma once

#include "transport/ofi/exposures.hpp"
#include "transport/ofi/lessor.hpp"
#include "transport/ofi/transfers.hpp"

namespace sennit::transport::ofi {

/// Holds the parts together, and gives each notice to the one that owns it.
class Bulk final : Lessor::Tenant {
 public:
  Bulk(Nics& nics, Lessor& lessor, Exposures& exposures, const Host& host, const Inventory& peer,
       Messenger& messenger)
      : lessor_(lessor),
        exposures_(exposures),
        peer_(peer),
        messenger_(messenger),
        entrances_(nics, host.settings(), messenger),
        lanes_(host.settings(), messenger),
        leases_(messenger),
        transfers_({nics, lanes_, leases_, messenger, host.regions()}, host.settings()) {}
  ~Bulk() { lessor_.forget(*this); }

  Entrances& entrances() { return entrances_; }
  Lanes& lanes() { return lanes_; }
  Transfers& transfers() { return transfers_; }

  /// False if the frame is no notice.
  bool on_notice(wire::Type type, Bytes body);
  [[nodiscard]] bool busy() const { return transfers_.busy() || lanes_.opening(); }
  /// True if a transfer has ended.
  bool advance(transport::Receiver& receiver);
  void tick(os::Time now);

 private:
  void on_recalled(std::uint64_t key, bool cut) override;

  Lessor& lessor_;
  Exposures& exposures_;
  const Inventory& peer_;
  Messenger& messenger_;
  Entrances entrances_;
  Lanes lanes_;
  Leases leases_;
  Transfers transfers_;
};

}  // namespace sennit::transport::ofi
