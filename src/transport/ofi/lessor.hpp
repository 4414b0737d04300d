// The regions that peers' NICs read and write by themselves, as their owner keeps them.
#pragma once

#include "transport/contract/link.hpp"
#include "transport/ofi/nics.hpp"

namespace sennit::transport::ofi {

class Lessor {
 public:
  /// A peer that has asked for leases.
  class Tenant {
   public:
    /// With `cut`, its lanes must end too, since the NIC would go on serving them.
    virtual void on_recalled(std::uint64_t key, bool cut) = 0;

   protected:
    ~Tenant() = default;
  };

  Lessor(Nics& nics, const Host& host) : nics_(nics), host_(host) {}

  /// Registers the region on its nearest NICs that the tenant's inventory faces, unless it is there already.
  Lease lend(Tenant& tenant, const Inventory& inventory, std::uint64_t key);
  /// When these return, no NIC touches the memory for a peer. True if lanes were cut for that.
  bool recall(const memory::Region& region);
  bool recall_all();
  void forget(const Tenant& tenant);

 private:
  struct Registration {
    Nic* nic;
    std::unique_ptr<Region> region;
  };
  struct Lent {
    std::vector<Registration> registrations;
    std::vector<Tenant*> tenants;
  };

  void enrol(const memory::Region& region, const Inventory& inventory, Lent& lent);

  Nics& nics_;
  const Host& host_;
  std::unordered_map<const memory::Region*, Lent> lent_;
};

}  // namespace sennit::transport::ofi
