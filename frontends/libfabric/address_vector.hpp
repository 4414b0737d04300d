#pragma once

#include <set>

#include "libfabric/domain.hpp"

namespace sennit::provider {

/// A table of addresses. Each bound endpoint mirrors it with a table of its peers.
class AddressVector final : public Object<AddressVector, fid_av> {
 public:
  AddressVector(Domain& parent, fi_av_attr& attributes, void* context);

  void attach(Endpoint& endpoint);
  void detach(Endpoint& endpoint);

  /// Inserts what `address(i)` gives for each i below `count`, and returns how many were good.
  template <typename Source>
  int insert(std::size_t count, fi_addr_t* indices, std::uint64_t flags, void* context, Source&& address);
  int remove(std::span<const fi_addr_t> indices);
  int look_up(fi_addr_t index, void* name, std::size_t* size);

  const Use<Domain> domain;

 private:
  std::mutex mutex_;
  std::vector<std::optional<wire::Address>> addresses_;
  std::set<fi_addr_t> vacant_;
  std::vector<Endpoint*> endpoints_;
};

}  // namespace sennit::provider
