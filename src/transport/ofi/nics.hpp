// The rails of one endpoint, with what all of its peers share on each.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "os/clock.hpp"
#include "transport/ofi/flow.hpp"
#include "transport/ofi/topology.hpp"

namespace sennit::transport::ofi {

struct Pull;

/// Registers the program's buffers for as long as a transfer needs them.
///
/// Nothing tells a library that host memory was unmapped, short of hooks into the allocator, so host
/// registrations are never kept. A device allocation has a number that no later one repeats, so its
/// registration is kept until it has been idle for a second.
class Registry {
 public:
  explicit Registry(Rail& rail) : rail_(rail) {}

  /// Throws if the NIC cannot reach that memory.
  std::shared_ptr<Region> acquire(MutableBytes memory, Access access, const memory::Placement* placement);
  /// Stops keeping it, so that it closes with its last user.
  void forget(const Region& region);
  void expire(os::Time now);
  [[nodiscard]] bool empty() const { return kept_.empty(); }

 private:
  struct Kept {
    memory::Placement placement;
    Access access;
    std::shared_ptr<Region> region;  ///< Null if the allocation cannot be registered as a whole.
    os::Time idle_since = os::never;
  };

  Rail& rail_;
  std::vector<Kept> kept_;
};

/// One NIC read: a piece of a pull, or a guard word.
struct Read : Operation, ListHook<Pull> {
  Pull* pull = nullptr;  ///< Null for the read that proves a route.
  bool guard = false;
  std::uint64_t* word = nullptr;
};

/// A rail's reads.
class Reads final : public Operation::Owner {
 public:
  explicit Reads(Rail& rail);

  /// These return null if the NIC is busy or the route broke.
  Read* read(Route& route, MutableBytes into, void* descriptor, Place from);
  Read* read_word(Route& route, Place from);

 private:
  void on_done(Operation& operation, std::size_t received, int error) override;

  Rail& rail_;
  std::array<Read, Rail::max_reads> reads_{};
  std::array<std::uint64_t, Rail::max_reads> words_{};
  std::unique_ptr<Region> words_region_;
  List<Read, Pull> spare_;
};

struct Nic {
  explicit Nic(Info info) : rail(std::move(info)) {}
  ~Nic() { rail.shut(); }

  Rail rail;
  std::optional<PciAddress> pci;
  Registry registry{rail};
  // These are made on first use.
  std::unique_ptr<PacketPool> packets;
  std::unique_ptr<Reads> reads;
  std::unique_ptr<Region> guards;
};

class Nics {
 public:
  /// Opens the nearest NICs of `rail` (FI_SENNIT_RAIL). Throws if none opens.
  explicit Nics(std::string_view rail);

  [[nodiscard]] std::size_t size() const { return nics_.size(); }
  [[nodiscard]] Nic& operator[](std::size_t index) const { return *nics_[index]; }
  [[nodiscard]] const std::string& family() const { return family_; }
  [[nodiscard]] const Offer& offer() const { return offer_; }

  /// The NICs' numbers, the nearest to that memory first.
  const std::vector<std::uint8_t>& by_distance(const memory::Placement* placement);

  /// A word for each exposure, which peers read to learn whether it is still in force.
  static constexpr std::size_t max_exposures = 16384;
  [[nodiscard]] std::uint64_t* guards() const { return guards_.get(); }

  /// Exposures and pulls. Rails that carry no packets are polled only while there are some.
  std::size_t transfers = 0;

 private:
  struct Order {
    memory::Kind kind;
    int device;
    std::vector<std::uint8_t> nics;
  };

  void sort_by_distance(std::vector<Info>& infos);
  void add(Info info);

  std::string family_;
  std::unique_ptr<Topology> topology_;
  std::unique_ptr<std::uint64_t[]> guards_;
  std::vector<std::unique_ptr<Nic>> nics_;
  std::vector<Order> orders_;
  Offer offer_;
};

/// Whether a rail of `ours` should talk to one of `theirs`: they are on one network, or the latter is on none
/// of ours, so that only routing can reach it.
bool pairs_with(const Offer& ours, std::size_t our_rail, const Offer& theirs, std::size_t their_rail);

}  // namespace sennit::transport::ofi
