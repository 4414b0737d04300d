#pragma once

#include <mutex>
#include <optional>
#include <set>
#include <vector>

#include "libfabric/names.hpp"
#include "memory/region.hpp"

namespace sennit::provider {

class Counter;
class Endpoint;

class Fabric final : public Object<Fabric, fid_fabric> {
 public:
  explicit Fabric(void* context);
};

class Domain final : public Object<Domain, fid_domain> {
 public:
  Domain(Fabric& parent, const fi_info& info, void* context);

  int bind(::fid* other, std::uint64_t flags);

  /// Whether the program may call objects that share no completion queue from several threads at once.
  [[nodiscard]] bool thread_safe() const {
    return threading != FI_THREAD_DOMAIN && threading != FI_THREAD_COMPLETION;
  }

  const Use<Fabric> fabric;
  const Names names;
  const fi_threading threading;
  const bool automatic_progress;
  const int mr_mode;
  const bool virtual_addresses;
  const bool own_keys;
  const bool device_memory;
  /// Starts at random, so that a key from before a restart names nothing.
  std::atomic<std::uint64_t> next_key;
  memory::RegionTable regions;
  /// Under Open MPI, the one region behind every registration of host memory. On one host, Open MPI reads a
  /// dynamic window's keys while the owner moves them, so any of them must fit. Its own transports likewise
  /// let a rank of the job reach any address.
  std::optional<memory::Region> all_memory;

  std::mutex mutex;  ///< For the three lists.
  std::set<const memory::Region*> device_regions;
  std::vector<Endpoint*> endpoints;
  std::vector<Counter*> region_counters;  ///< Any endpoint may count on these, so each drives them all.
};

}  // namespace sennit::provider
