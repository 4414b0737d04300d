// The call that orders requests behind the work on a GPU's stream.
#include "capi/core.hpp"
#include "engine/movers/device_mover.hpp"

using namespace sennit;
using namespace sennit::capi;

sennit_status sennit_follow_stream(sennit_endpoint* endpoint, const void* buffer, size_t size, void* stream) {
  return guarded([&] {
    given(endpoint, "endpoint").check_not_inherited();
    engine::check_pointer(buffer, size);
    if (size == 0) return;
    // Outside the lock, since it may have to wait.
    auto mark = memory::mark_stream(buffer, reinterpret_cast<std::uintptr_t>(stream));
    const runtime::Worker::Post post(endpoint->worker());
    endpoint->check_open();
    if (!endpoint->engine().locates()) {
      fail(Errc::unsupported,
           "this endpoint was opened before a GPU's driver could be found, so it takes only host memory. "
           "Open it after the array's library has loaded the driver.");
    }
    if (mark)
      endpoint->engine().devices().hold_back({static_cast<const std::byte*>(buffer), size}, std::move(mark));
  });
}
