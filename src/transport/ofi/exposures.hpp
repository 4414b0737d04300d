// Buffers that a peer's NIC may read for the length of one transfer.
//
// Closing a registration does not stop a read on every provider. So each exposure has a guard word, which the
// sink reads over a lane before any data, and a source that takes its buffer back early cuts the lanes.
#pragma once

#include "base/pool.hpp"
#include "transport/contract/channel.hpp"
#include "transport/ofi/nics.hpp"

namespace sennit::transport::ofi {

/// Those of an endpoint, to all of its peers.
class Exposures {
 public:
  Exposures(Nics& nics, const memory::RegionTable* regions) : nics_(nics), regions_(regions) {}

  /// Whether copying it through packets would cost more than registering it.
  [[nodiscard]] bool worth_exposing(const memory::Buffer& buffer) const;
  std::optional<transport::ExposureId> expose(const memory::Buffer& buffer, const Inventory& peer,
                                              MutableBytes& ticket);
  /// Writes a new ticket for a peer whose pull has broken off, since keys may end with the lanes that were
  /// cut.
  void renew(TicketHead head, const Inventory& peer, MutableBytes& ticket);
  /// False if a pull that is under way could still read the buffer.
  bool end(transport::ExposureId id);

 private:
  struct Exposure {
    std::uint32_t slot = 0;
    Exposure* next_free = nullptr;
    memory::Buffer buffer;
    const Inventory* peer = nullptr;  ///< Null once it has ended.
    std::uint64_t serial = 0;
    std::vector<std::shared_ptr<Region>> regions;
    bool revocable = true;
  };

  bool write_ticket(Exposure& exposure, MutableBytes& ticket);
  /// Registers the segments with one NIC and writes that part of the ticket, or throws.
  void expose_on(Nic& nic, Exposure& exposure, memory::Segments segments, const memory::Placement* device,
                 std::byte* part);
  [[nodiscard]] bool costly(const memory::Buffer& buffer) const;

  Nics& nics_;
  const memory::RegionTable* regions_;
  Pool<Exposure> pool_;
  std::uint64_t last_serial_ = 0;
};

/// Below this, host memory that is in no region is copied through packets on that NIC.
inline std::size_t least_to_register(const Rail& rail) { return rail.limits().costly ? MiB : 64 * KiB; }

}  // namespace sennit::transport::ofi
