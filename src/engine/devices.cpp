#include "engine/devices.hpp"

#include <mutex>

#include "base/log.hpp"
#include "engine/engine.hpp"

namespace sennit::engine {

using memory::Detour;
using memory::Path;

void PassageReturn::operator()(Passage* passage) const noexcept { passage->devices->give_back(*passage); }

[[gnu::noinline]] Errc Engine::locate_and_send(Request request) {
  memory::Placement found;
  request.placement = Devices::locate(request, found);
  return unlocated(request) ? send_slowly(request) : send(request);
}

[[gnu::noinline]] Errc Engine::locate_and_receive(Request request, const Pattern& pattern) {
  memory::Placement found;
  request.placement = Devices::locate(request, found);
  return unlocated(request) ? receive_slowly(request, pattern) : receive(request);
}

bool Engine::poll_devices() { return devices_->poll(); }

void Engine::set_peer_to_peer(memory::PeerToPeer mode) { devices_->mode = memory::effective(mode); }

Devices::Devices(Engine& engine, const DeviceSettings& settings)
    : mode(memory::effective(settings.mode)),
      engine_(engine),
      verbose_(settings.verbose),
      stage_(settings.staging_size),
      importer_(settings.mappings) {}

const memory::Placement* Devices::locate(const Request& request, memory::Placement& found) {
  const memory::Placement* known = request.placement;
  if (request.size == 0 || known == &memory::host_memory) return &memory::host_memory;
  if (known != nullptr && known->holds(request.segments)) {
    return known->kind == memory::Kind::host ? &memory::host_memory : known;
  }
  return memory::locate(request.segments, found) ? &found : &memory::host_memory;
}

void Devices::adopt(Operation& operation, const Request& request) {
  memory::Placement found;
  adopt(operation, *locate(request, found));
}

void Devices::adopt(Operation& operation, const memory::Placement& placement) {
  if (placement.kind == memory::Kind::host) return;
  Passage& passage = passages_.take();
  passage.devices = this;
  passage.operation = &operation;
  passage.placement = placement;
  operation.extras->passage.reset(&passage);
  operation.buffer.placement = &passage.placement;
  if (placement.origin == memory::Origin::mistaken) passage.failure = memory::mistake(placement);
}

bool Devices::adopt_service(Operation& service) {
  const Extras& extras = *service.extras;
  for (std::size_t next = 0; const Block& block : extras.blocks) {
    const memory::Region* region = engine_.find_region(block.key);
    if (region == nullptr) continue;
    const iovec& segment = extras.segments[next++];
    adopt(service, {.segments = {&segment, 1}, .size = segment.iov_len, .placement = &region->placement});
    if (!extras.passage) continue;
    if (!extras.passage->failure) break;
    finish(service, extras.passage->failure);
    return false;
  }
  return true;
}

void Devices::settle(Operation& operation, Errc error) {
  const Passage& passage = passage_of(operation);
  Peer* peer = operation.peer;
  std::optional<Path> path = passage.path;
  if (passage.ticketed && error != Errc::ok) {
    peer->channel_->recalls(transport::Channel::End::ours)->fetch_add(1);
    memory::settle_local_pulls();
  } else if (passage.ticketed) {
    path = neighbours_[peer].same_process ? Path::copy : Path::ipc;
  }
  if (path && error == Errc::ok) count(*peer, *path, passage.detour, operation.buffer.size);
  const bool adopted_chunks = passage.in.has_value();
  operation.extras->passage.reset();
  operation.buffer.placement = nullptr;
  if (adopted_chunks) return_chunks(*peer);
}

void Devices::give_back(Passage& passage) noexcept {
  passage.unlink();
  const std::uint32_t slot = passage.slot;
  std::destroy_at(&passage);
  std::construct_at(&passage)->slot = slot;
  passages_.give(passage);
}

bool Devices::poll() {
  // Ending one operation can end others, and those that are still copying go to the back.
  std::size_t turns = 0;
  copying_.for_each([&](const Passage&) { ++turns; });
  const bool any = turns > 0;
  for (; turns > 0 && !copying_.empty(); --turns) {
    Passage& passage = *copying_.pop_front();
    // A source is looked after by send_data(), and is listed only so that nobody goes to sleep meanwhile.
    if (passage.out) continue;
    Peer& peer = *passage.operation->peer;
    try {
      poll_sink(*passage.operation);
    } catch (...) {
      engine_.end(peer, current_error());
    }
  }
  engine_.copying_ = !copying_.empty();
  return any;
}

void Devices::on_frame(Peer& peer, wire::Header header, wire::Reader body) {
  using wire::DeviceFrame;
  if (peer.channel_->recalls(transport::Channel::End::ours) == nullptr) {
    fail(Errc::protocol, "it sent a frame about shared GPU memory over a link that shares none");
  }
  switch (static_cast<DeviceFrame>(header.flags)) {
    case DeviceFrame::ask:
      return on_ask(peer, body);
    case DeviceFrame::ticket:
      return on_ticket(peer, body);
    case DeviceFrame::same_process:
      neighbours_[&peer].same_process = true;
      return;
    case DeviceFrame::window:
      return on_window(peer, body);
    case DeviceFrame::no_window:
      return on_window_answer(peer, std::nullopt);
    case DeviceFrame::filled:
      return on_filled(peer, body);
    case DeviceFrame::emptied:
      return on_window_answer(peer, body.take<memory::ChunkSet>());
  }
  fail(Errc::protocol, "it sent a frame about GPU memory of the unknown kind {}", header.flags);
}

void Devices::forget(const Peer& peer) {
  const auto found = neighbours_.find(&peer);
  if (found == neighbours_.end()) return;
  if (found->second.outbound) stage_.pool.release_window();
  if (found->second.process) importer_.forget(*found->second.process);
  neighbours_.erase(found);
}

bool Devices::gather(Operation& atomic, memory::Segments from, std::size_t size, std::byte* to) {
  memory::Placement placement;
  if (size == 0 || !memory::locate(from, placement)) {
    memory::Cursor(from, size).gather(to, size);
    return true;
  }
  memory::Failure failure = memory::permit_staging(mode, Path::small, Detour::in_frame);
  if (!failure) failure = memory::download(stage_, {from, size, &placement}, to);
  if (!failure) count(*atomic.peer, Path::small, Detour::in_frame, size);
  if (failure) finish(atomic, failure);
  return !failure;
}

bool Devices::apply(Operation& service, Operator operation, Datatype datatype, const std::byte* inputs,
                    std::byte* old) {
  // Other endpoints of this process may serve the same memory.
  static std::mutex mutex;
  std::unique_lock lock(mutex);
  Passage& passage = passage_of(service);
  passage.path = Path::small;
  passage.detour = Detour::in_frame;
  memory::Failure failure = memory::permit_staging(mode, Path::small, Detour::in_frame);
  alignas(cache_line) std::array<std::byte, wire::max_atomic_size> values{};
  for (const iovec& segment : service.buffer.segments) {
    const std::size_t size = segment.iov_len;
    const auto update = [&](std::byte* target) {
      engine::apply(operation, datatype, target, size / size_of(datatype), inputs,
                    inputs + service.buffer.size, old);
    };
    memory::Placement found;
    const memory::Buffer buffer{
        {&segment, 1},
        size,
        locate({.segments = {&segment, 1}, .size = size, .placement = &passage.placement}, found)};
    if (!failure && buffer.placement == &memory::host_memory) {
      update(static_cast<std::byte*>(segment.iov_base));
    } else if (!failure && !(failure = memory::download(stage_, buffer, values.data()))) {
      update(values.data());
      // What has not changed is not written, so a read or a failed swap cannot undo a kernel's store.
      if (std::memcmp(values.data(), old, size) != 0) failure = memory::upload(stage_, buffer, values.data());
    }
    inputs += size;
    old += size;
  }
  lock.unlock();
  if (failure) finish(service, failure);
  return !failure;
}

void Devices::count(Peer& peer, Path path, Detour detour, std::size_t size) {
  peer.statistics_.device_bytes[static_cast<std::size_t>(path)] += size;
  if (path == Path::staged) peer.statistics_.detour = detour;
  if (!verbose_) return;
  const std::uint64_t bit = std::uint64_t{1}
                            << (path == Path::staged ? 8 + static_cast<int>(detour) : static_cast<int>(path));
  std::uint64_t& told = neighbours_[&peer].told;
  if ((std::exchange(told, told | bit) & bit) != 0) return;
  print_line(fmt::format("{}: GPU path {}{}{}", engine_.environment_.name_of(peer), name(path),
                         path == Path::staged ? ", because " : "",
                         path == Path::staged ? describe(detour) : ""));
}

void Devices::finish(Operation& operation, const memory::Failure& failure) {
  if (!failure) return engine_.finish(operation, Errc::ok);
  // NOLINTNEXTLINE(performance-unnecessary-copy-initialization): the passage that owns it ends first.
  const Error error = *failure;
  engine_.finish(operation, error.code(), error.what());
}

void Devices::watch(Passage& passage) {
  if (!passage.linked()) copying_.push_back(passage);
  if (!std::exchange(engine_.copying_, true)) engine_.environment_.poll_soon();
}

void Devices::say(Peer& peer, wire::DeviceFrame frame, Bytes head, Bytes tail) {
  engine_.reply(peer, {0, wire::Type::device, static_cast<std::uint8_t>(frame)}, head, tail);
}

}  // namespace sennit::engine
