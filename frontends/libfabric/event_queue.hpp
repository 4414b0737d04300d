#pragma once

#include <deque>

#include "libfabric/domain.hpp"
#include "libfabric/waitable.hpp"

namespace sennit::provider {

/// The provider raises no events of its own, so this carries only those that the program writes.
class EventQueue final : public Object<EventQueue, fid_eq> {
 public:
  EventQueue(Fabric& fabric, const fi_eq_attr& attributes, void* context);

  int control(int command, void* argument) { return waitable_.control(command, argument); }
  int try_wait() { return waitable_.set.try_arm() && empty() ? 0 : -FI_EAGAIN; }
  ssize_t read(std::uint32_t* event, void* buffer, std::size_t size, int timeout_ms, std::uint64_t flags);
  ssize_t write(std::uint32_t event, Bytes bytes);

 private:
  bool empty();

  const Use<Fabric> fabric_;
  Waitable waitable_;
  std::mutex mutex_;
  std::deque<std::pair<std::uint32_t, std::vector<std::byte>>> events_;
};

}  // namespace sennit::provider
