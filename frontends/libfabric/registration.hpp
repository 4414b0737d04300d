#pragma once

#include "libfabric/counter.hpp"

namespace sennit::provider {

/// A memory region. The key of one that grants no remote right need not be unique.
class Registration final : public Object<Registration, fid_mr> {
 public:
  Registration(Domain& domain, const fi_mr_attr& attributes, std::uint64_t flags);
  ~Registration();

  int bind(::fid* other, std::uint64_t flags);
  int control(int command, void* argument);

  /// Counts remote writes; null if none is bound.
  [[nodiscard]] Counter* counter() const { return counted_.load(std::memory_order_acquire); }

  static fi_ops_mr operations_of_domain;

 private:
  void withdraw();

  const Use<Domain> domain_;
  memory::Region region_;
  Use<Counter> counter_;
  std::atomic<Counter*> counted_{nullptr};
};

}  // namespace sennit::provider
