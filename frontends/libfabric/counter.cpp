#include "libfabric/counter.hpp"

#include "libfabric/endpoint.hpp"

namespace sennit::provider {
namespace {

template <std::atomic<std::uint64_t> Counter::*field>
std::uint64_t read_field(fid_cntr* counter) {
  return Counter::of(counter).read(Counter::of(counter).*field);
}

template <std::atomic<std::uint64_t> Counter::*field, bool adds>
int change_field(fid_cntr* handle, std::uint64_t amount) {
  Counter& counter = Counter::of(handle);
  if (adds) {
    counter.*field += amount;
  } else {
    counter.*field = amount;
  }
  counter.wait_set().interrupt();
  return 0;
}

fi_ops_cntr counter_operations{
    .size = sizeof(fi_ops_cntr),
    .read = read_field<&Counter::value>,
    .readerr = read_field<&Counter::errors>,
    .add = change_field<&Counter::value, true>,
    .set = change_field<&Counter::value, false>,
    .wait =
        [](fid_cntr* counter, std::uint64_t threshold, int timeout_ms) {
          return boundary([&] { return Counter::of(counter).wait(threshold, timeout_ms); });
        },
    .adderr = change_field<&Counter::errors, true>,
    .seterr = change_field<&Counter::errors, false>,
};

}  // namespace

Counter::Counter(Domain& domain, const fi_cntr_attr& attributes, void* context)
    : Object(FI_CLASS_CNTR, context),
      domain_(domain),
      waitable_(attributes.wait_obj, domain.threading != FI_THREAD_DOMAIN) {
  if (attributes.events != FI_CNTR_EVENTS_COMP || attributes.flags != 0) {
    fail(Errc::unsupported, "a counter counts completions, and takes no flags");
  }
  ops = &counter_operations;
}

Counter::~Counter() {
  const std::lock_guard lock(domain_->mutex);
  if (std::erase(domain_->region_counters, this) == 0) return;
  for (const Endpoint* endpoint : domain_->endpoints) wait_set().remove(endpoint->worker());
}

std::uint64_t Counter::read(const std::atomic<std::uint64_t>& field) {
  boundary([&] {
    if (wait_set().yield_policy.after_poll(wait_set().progress())) wait_set().progress();
    return 0;
  });
  const std::uint64_t count = field;
  if (&field == &errors) errors_seen_ = count;
  return count;
}

/// An error that the program has not been told of ends the wait, also if it came before the call.
int Counter::wait(std::uint64_t threshold, int timeout_ms) {
  const std::uint64_t seen = std::min<std::uint64_t>(errors_seen_, errors);
  wait_set().wait(Waitable::deadline_after(timeout_ms), [&] { return value >= threshold || errors != seen; });
  if (value >= threshold) return 0;
  errors_seen_ = errors.load();
  return errors_seen_ != seen ? -FI_EAVAIL : -FI_ETIMEDOUT;
}

/// Refuses once for each change, which the program may not have read yet.
int Counter::try_wait() {
  const bool armed = wait_set().try_arm();
  const std::uint64_t total = value + errors;
  return total_at_try_.exchange(total) == total && armed ? 0 : -FI_EAGAIN;
}

}  // namespace sennit::provider
