#include "capi/regions.hpp"

#include "capi/core.hpp"
#include "engine/movers/device_mover.hpp"

namespace sennit::capi {

using Closing = memory::SharedRegion::State;

void Regions::open(sennit_region& region, runtime::Worker& worker) {
  std::uint64_t& key = region.region.key;
  // Random, so that only the holders of its handle can name a region.
  do {
    wire::fill_random(std::as_writable_bytes(std::span(&key, 1)));
  } while (!open_.emplace(key, &region).second);
  const auto flags = static_cast<std::uint8_t>(region.region.rights | (region.shared ? Handle::mappable : 0));
  region.handle = {
      Handle::expected_magic, Handle::current_version, Handle::owner_of(worker.identity()), flags, key,
      region.region.size};
  try {
    worker.engine().devices().open(region.region);
    table_.add(region.region);
  } catch (...) {
    worker.engine().devices().close(region.region);
    open_.erase(key);
    throw;
  }
}

void Regions::close(sennit_region& region, runtime::Worker& worker, Closing why) {
  if (open_.erase(region.region.key) == 0) return;
  worker.wake_all();
  table_.remove(region.region);
  worker.forget(region.region);
  if (region.shared) region.shared->close(why);
}

void Regions::close_all(runtime::Worker& worker) {
  while (!open_.empty()) close(*open_.begin()->second, worker, Closing::endpoint_closed);
}

std::shared_ptr<engine::RemoteRegion> Regions::attach(engine::Peer& peer, const Handle& handle) {
  const runtime::Record& record = runtime::Record::of(peer);
  if (!record.identity || Handle::owner_of(*record.identity) != handle.owner) {
    fail(Errc::bad_key,
         "this handle comes from another endpoint than this peer, or from before it restarted. Ask the peer "
         "for a "
         "new one.");
  }
  if (peer.failure()) throw Error(*peer.failure());
  auto region = std::make_shared<engine::RemoteRegion>(engine::RemoteRegion{
      handle.key, handle.size, static_cast<std::uint8_t>(handle.flags & ~Handle::mappable),
      (handle.flags & Handle::mappable) != 0 && peer.channel() != nullptr &&
          peer.channel()->traits().lends_descriptors});
  if (!region->mappable) return region;
  if (mappable_.size() >= next_sweep_) {
    std::erase_if(mappable_, [](const auto& entry) { return entry.second.expired(); });
    next_sweep_ = 2 * mappable_.size() + 16;
  }
  std::weak_ptr<engine::RemoteRegion>& known = mappable_[{record.serial, handle.key}];
  if (auto shared = known.lock(); shared && shared->size == handle.size) return shared;
  known = region;
  return region;
}

namespace {

std::uint8_t rights_of(std::uint64_t flags) {
  if (flags > (SENNIT_READ_ONLY | SENNIT_SOLE_UPDATER))
    fail(Errc::unsupported, "the flags {:#x} are not all known to this release", flags);
  return memory::right::read | ((flags & SENNIT_READ_ONLY) != 0 ? 0 : memory::right::write);
}

void open(sennit_endpoint& endpoint, std::unique_ptr<sennit_region> region, void* memory, std::size_t size,
          std::uint64_t flags, sennit_region*& opened) {
  if (memory == nullptr && size > 0) fail(Errc::invalid_argument, "cannot register a null pointer");
  region->endpoint = &endpoint;
  region->region.memory = static_cast<std::byte*>(memory);
  region->region.size = size;
  region->region.rights = rights_of(flags);
  region->region.sole_updater = (flags & SENNIT_SOLE_UPDATER) != 0;
  region->region.shared = region->shared ? &*region->shared : nullptr;
  if (size > 0 && !region->shared) region->region.placement = memory::place_region(memory, size);
  const runtime::Worker::Post post(endpoint.worker());
  endpoint.check_open();
  endpoint.regions.open(*region, endpoint.worker());
  ++endpoint.references;
  opened = region.release();
}

/// Waits for the answer to a query, and throws if the region has turned out to be closed.
void await_mapping(const sennit_remote& remote, sennit_timeout timeout) {
  Core& core = *remote.endpoint;
  const engine::RemoteRegion& region = *remote.region;
  const auto answered = [&] {
    const runtime::Worker::Entry entry(core.worker());
    return !engine::RemoteAccess::querying(*remote.peer, region);
  };
  const bool waits = timeout > 0 && !answered();
  // A NIC's first transfer gets ready by itself, so a peer that is stopped is not waited for long.
  constexpr sennit_timeout nic_patience = 1'000'000'000;
  if (waits) core.wait(region.mappable ? timeout : std::min(timeout, nic_patience), answered);
  std::shared_ptr<const memory::SharedRegion> mapping;
  {
    const runtime::Worker::Entry entry(core.worker());
    core.check_open();
    mapping = region.mapping;
    if (remote.peer->failure()) throw Error(*remote.peer->failure());
    if (region.closed || (mapping && mapping->state() != Closing::open))
      fail(Errc::bad_key, "the peer has closed this region");
  }
  if (waits && mapping) mapping->populate();
}

}  // namespace
}  // namespace sennit::capi

using namespace sennit;
using namespace sennit::capi;

sennit_memory sennit_memory_of(const void* address) {
  memory::Placement placement;
  const bool on_device = memory::devices_present() && memory::locate(address, placement);
  return on_device ? static_cast<sennit_memory>(placement.kind) : SENNIT_HOST;
}

sennit_status sennit_register(sennit_endpoint* endpoint, void* memory, size_t size, uint64_t flags,
                              sennit_region** region) {
  return guarded([&] {
    given(region, "place for the region") = nullptr;
    open(given(endpoint, "endpoint"), std::make_unique<sennit_region>(), memory, size, flags, *region);
  });
}

sennit_status sennit_allocate(sennit_endpoint* endpoint, size_t size, sennit_memory kind, int device,
                              sennit_region** region) {
  return sennit_allocate_with(endpoint, size, kind, device, 0, region);
}

sennit_status sennit_allocate_with(sennit_endpoint* endpoint, size_t size, sennit_memory kind, int device,
                                   uint64_t flags, sennit_region** region) {
  return guarded([&] {
    given(region, "place for the region") = nullptr;
    if (size == 0) fail(Errc::invalid_argument, "cannot allocate 0 bytes");
    if (static_cast<unsigned>(kind) > SENNIT_ROCM)
      fail(Errc::invalid_argument, "{} is no kind of memory", int{kind});
    auto made = std::make_unique<sennit_region>();
    if (kind == SENNIT_HOST) {
      made->shared.emplace(size);
    } else {
      made->device = {static_cast<memory::Kind>(kind), device, size};
    }
    void* memory = made->shared ? made->shared->data() : made->device.data();
    open(given(endpoint, "endpoint"), std::move(made), memory, size, flags, *region);
  });
}

sennit_status sennit_region_query(const sennit_region* region, sennit_region_info* info) {
  return guarded([&] {
    const memory::Region& inner = given(region, "region").region;
    *info = {sized(info, "sennit_region_info").struct_size,
             inner.memory,
             inner.size,
             static_cast<sennit_memory>(inner.placement.kind),
             inner.placement.device,
             &region->handle,
             sizeof region->handle};
  });
}

void sennit_region_close(sennit_region* region) {
  if (region == nullptr || region->endpoint->inherited()) return;
  const runtime::Worker::Entry entry(region->endpoint->worker());
  region->endpoint->regions.close(*region, region->endpoint->worker(), Closing::closed);
}

void sennit_region_free(sennit_region* region) {
  const std::unique_ptr<sennit_region> owned(region);
  sennit_region_close(region);
  if (region == nullptr) return;
  region->endpoint->release([&] { region->endpoint->engine().devices().dispose(std::move(region->device)); });
}

sennit_status sennit_attach(sennit_endpoint* endpoint, sennit_peer* peer, const void* handle,
                            size_t handle_size, sennit_timeout timeout, sennit_remote** remote) {
  return guarded([&] {
    given(remote, "place for the remote") = nullptr;
    engine::check_pointer(handle, handle_size);
    const Handle named = Handle::read({static_cast<const std::byte*>(handle), handle_size});
    std::unique_ptr<sennit_remote, decltype(&sennit_remote_free)> made(nullptr, sennit_remote_free);
    {
      const runtime::Worker::Post post(given(endpoint, "endpoint").worker());
      endpoint->check_open();
      engine::Peer& owner = given(inner(peer), "peer").actual();
      made.reset(new sennit_remote{endpoint, &owner, endpoint->regions.attach(owner, named)});
      runtime::Worker::hold(owner);
      ++endpoint->references;
      endpoint->engine().access().query(owner, made->region);
    }
    await_mapping(*made, timeout);
    *remote = made.release();
  });
}

size_t sennit_remote_size(const sennit_remote* remote) {
  return remote == nullptr ? 0 : remote->region->size;
}

int sennit_remote_mapped(const sennit_remote* remote) {
  if (remote == nullptr || remote->endpoint->inherited()) return 0;
  const runtime::Worker::Entry entry(remote->endpoint->worker());
  return remote->region->mapping ? 1 : 0;
}

void sennit_remote_free(sennit_remote* remote) {
  const std::unique_ptr<sennit_remote> owned(remote);
  if (remote != nullptr) sennit_peer_release(remote->endpoint, outer(remote->peer));
}
