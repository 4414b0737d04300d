#pragma once

#include "libfabric/domain.hpp"
#include "libfabric/waitable.hpp"

namespace sennit::provider {

class Counter final : public Object<Counter, fid_cntr> {
 public:
  Counter(Domain& domain, const fi_cntr_attr& attributes, void* context);
  ~Counter();

  int control(int command, void* argument) { return waitable_.control(command, argument); }
  runtime::WaitSet& wait_set() { return waitable_.set; }

  /// Called under the lock of a worker in the wait set, which wakes the waiters.
  void count(bool failed) { ++(failed ? errors : value); }

  std::uint64_t read(const std::atomic<std::uint64_t>& field);
  int wait(std::uint64_t threshold, int timeout_ms);
  int try_wait();

  std::atomic<std::uint64_t> value{0};
  std::atomic<std::uint64_t> errors{0};

 private:
  const Use<Domain> domain_;
  Waitable waitable_;
  std::atomic<std::uint64_t> errors_seen_{0};  ///< The count that the program was last given.
  std::atomic<std::uint64_t> total_at_try_{0};
};

}  // namespace sennit::provider
