#include "memory/gpu/arrays.hpp"

#include "memory/gpu/driver.hpp"

namespace sennit::memory {
namespace {

/// Its driver is null if no back end knows the address.
Placement place_array(const void* address) {
  Placement placement;
  if (locate(address, placement)) {
    if (placement.origin == Origin::mistaken) throw mistake(placement);
    return placement;
  }
  for (const Kind kind : {Kind::cuda, Kind::rocm}) {
    if (const auto pinned = available(kind) ? driver_for(kind).pinned(address) : std::nullopt)
      return pinned->placement;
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

std::unique_ptr<StreamMark> mark_stream(const void* address, std::uintptr_t stream) {
  const Placement placement = place_known(address, Kind::host);
  std::unique_ptr<StreamMark> mark = placement.driver->mark_stream(placement, stream);
  if (!mark || placement.origin != Origin::pinned) return mark;
  // Host memory may be read within the post.
  spin_until([&] { return mark->passed(); });
  return nullptr;
}

void wait_for_stream(const void* address, std::uintptr_t stream) {
  if (const std::unique_ptr<StreamMark> mark = mark_stream(address, stream))
    spin_until([&] { return mark->passed(); });
}

}  // namespace sennit::memory
