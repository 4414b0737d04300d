#include "memory/gpu/arrays.hpp"

#include "memory/gpu/driver.hpp"

namespace sennit::memory {
namespace {

/// For pinned host memory, only the driver is filled in. That is null if no back end knows the address.
Placement place_array(const void* address) {
  Placement placement;
  if (locate(address, placement)) {
    if (placement.origin == Origin::mistaken) throw mistake(placement);
    return placement;
  }
  for (const Kind kind : {Kind::cuda, Kind::rocm}) {
    if (available(kind) && driver_for(kind).pinned(address)) return {.driver = &driver_for(kind)};
  }
  return {};
}

Placement place_known(const void* address, Kind claimed) {
  Placement placement = place_array(address);
  if (placement.driver != nullptr) return placement;
  discover_devices();
  placement = place_array(address);
  if (placement.driver != nullptr) return placement;

  std::string causes;
  for (const Kind kind : {Kind::cuda, Kind::rocm}) {
    if (claimed != Kind::host && claimed != kind) continue;
    causes += fmt::format(" {}: {}", name(kind),
                          available(kind) ? "the driver does not know that address. Check that the array is "
                                            "still allocated, or copy it to plain device memory."
                                          : describe_devices(kind));
  }
  fail(Errc::unsupported, "the array at {} says that it is on a GPU, but Sennit cannot reach it.{}", address,
       causes);
}

}  // namespace

void require_known(const void* address, Kind claimed) { place_known(address, claimed); }

void wait_for_stream(const void* address, std::uintptr_t stream) {
  const Placement placement = place_known(address, Kind::host);
  placement.driver->wait_for_stream(placement.context, stream);
}

}  // namespace sennit::memory
