#include "engine/movers/device_mover.hpp"

#include <mutex>

#include "base/log.hpp"
#include "engine/movers/movers.hpp"

namespace sennit::engine {

using memory::Detour;
using memory::Path;

void DeviceStateReturn::operator()(DeviceState* state) const noexcept { state->mover->give_back(*state); }

bool awaits_stream(const Operation& operation) {
  DeviceState& state = *operation.transit().device;
  return !state.gates.open(state.failure);
}

DeviceMover::DeviceMover(Environment& environment, OperationTable& operations, Scheduler& scheduler,
                         Movers& movers, const DeviceSettings& settings)
    : PullMover(operations, scheduler),
      mode(memory::effective(settings.mode)),
      environment_(environment),
      movers_(movers),
      verbose_(settings.verbose),
      exporter_([this](memory::Reader reader, memory::ShareId share) {
        say(*static_cast<Peer*>(reader), wire::DeviceFrame::unmap, bytes_of(share));
      }),
      atlas_(settings.mappings),
      stage_(atlas_, settings.staging_size),
      puller_(settings.mappings) {}

const memory::Placement* DeviceMover::locate(const Request& request, memory::Placement& found) {
  const memory::Placement* known = request.placement;
  if (request.size == 0 || known == &memory::host_memory) return &memory::host_memory;
  if (known != nullptr && known->holds(request.segments)) {
    return known->kind == memory::Kind::host ? &memory::host_memory : known;
  }
  return memory::locate(request.segments, found) ? &found : &memory::host_memory;
}

DeviceState& DeviceMover::attach(Operation& operation, const memory::Placement& placement) {
  DeviceState& state = states_.take();
  state.mover = this;
  state.operation = &operation;
  state.placement = placement;
  state.places.emplace(atlas_);
  operation.transit().device.reset(&state);
  operation.buffer.placement = &state.placement;
  if (placement.origin == memory::Origin::mistaken) state.failure = memory::mistake(placement);
  return state;
}

void DeviceMover::adopt(Operation& operation, const Request& request) {
  const memory::Placement* known = request.placement;
  if (request.size == 0 || known == &memory::host_memory) return;
  memory::Atlas::Held held;
  if (known == nullptr || !known->holds(request.segments)) {
    for (auto segment = request.segments.begin(); !held && segment != request.segments.end(); ++segment) {
      if (segment->iov_len > 0) held = atlas_.find(static_cast<const std::byte*>(segment->iov_base));
    }
    known = held ? &held->placement : &memory::host_memory;
  }
  if (known->kind == memory::Kind::host) return;
  DeviceState& state = attach(operation, *known);
  if (!operation.is_service()) gates_.join(request.segments, state.gates);
  // The next part of a list then finds it with no question to the driver. A receive may never be matched.
  if (held && !state.failure && operation.role != Role::receive) state.places->hold(std::move(held));
}

void DeviceMover::adopt(Operation& service, const memory::Region& region, const iovec& segment) {
  if (service.buffer.placement == nullptr)
    adopt(service, {.segments = {&segment, 1}, .size = segment.iov_len, .placement = &region.placement});
  if (service.buffer.placement == nullptr || region.placement.driver == nullptr) return;
  memory::Atlas::Held whole = atlas_.find(region);
  if (whole && whole->placement.origin != memory::Origin::mistaken)
    state_of(service).places->hold(std::move(whole));
}

bool DeviceMover::adopt_pinned(Operation& operation) {
  if (!movers_.locates() || mode == memory::PeerToPeer::disabled || operation.buffer.size == 0 ||
      operation.peer->channel()->recalls(transport::Channel::End::ours) == nullptr) {
    return false;
  }
  iovec first{};
  (void)memory::Cursor(operation.buffer.segments, 1).peek({&first, 1}, 1);
  memory::Atlas::Held pinned = memory::find_pinned(static_cast<const std::byte*>(first.iov_base));
  if (!pinned) return false;
  DeviceState& state = attach(operation, pinned->placement);
  state.places->include_pinned();
  state.places->hold(std::move(pinned));
  return true;
}

void DeviceMover::open(const memory::Region& region) {
  if (region.placement.driver == nullptr) return;
  atlas_.open(region);
  try {
    stage_.queues.on({&region.placement, &region.placement}).prepare();
  } catch (const Error&) {
    // The first copy meets the driver's error again, and reports it.
  }
}

void DeviceMover::close(const memory::Region& region) {
  if (region.placement.driver != nullptr) atlas_.close(region);
}

void DeviceMover::hold_back(Bytes memory, std::unique_ptr<memory::StreamMark> mark) {
  gates_.add(memory, std::move(mark));
  movers_.set_busy();
}

void DeviceMover::revoke(Operation& operation, Errc error) {
  PullMover::revoke(operation, error);
  const DeviceState& state = state_of(operation);
  Peer* peer = operation.peer;
  std::optional<Path> path = state.path;
  if (state.ticketed && error != Errc::ok) {
    peer->channel()->recalls(transport::Channel::End::ours)->fetch_add(1);
    memory::settle_local_pulls();
  } else if (state.ticketed) {
    path = neighbours_[peer].same_process ? Path::copy : Path::ipc;
  }
  if (path && error == Errc::ok && state.placement.origin != memory::Origin::pinned)
    count(*peer, *path, state.detour, operation.buffer.size);
  const bool adopted_chunks = state.in.has_value();
  operation.transit().device.reset();
  operation.buffer.placement = nullptr;
  if (adopted_chunks) return_chunks(*peer);
}

void DeviceMover::give_back(DeviceState& state) noexcept {
  state.unlink();
  const std::uint32_t slot = state.slot;
  std::destroy_at(&state);
  std::construct_at(&state)->slot = slot;
  states_.give(state);
}

bool DeviceMover::progress() {
  bool any = gates_.progress();
  any |= poll_pulls();
  // Ending one operation can end others, and those that are still copying go to the back.
  std::size_t turns = 0;
  copying_.for_each([&](const DeviceState&) { ++turns; });
  any |= turns > 0;
  for (; turns > 0 && !copying_.empty(); --turns) {
    DeviceState& state = *copying_.pop_front();
    // A source is looked after by send(), and is listed only so that nobody goes to sleep meanwhile.
    if (state.out) continue;
    Peer& peer = *state.operation->peer;
    try {
      poll_sink(*state.operation);
    } catch (...) {
      peer.end(current_error());
    }
  }
  return any;
}

void DeviceMover::on_frame(Peer& peer, wire::Header header, wire::Reader body) {
  using wire::DeviceFrame;
  if (peer.channel()->recalls(transport::Channel::End::ours) == nullptr) {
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
      return on_chunk(peer, body);
    case DeviceFrame::emptied:
      return on_window_answer(peer, body.take<memory::ChunkSet>());
    case DeviceFrame::describe:
      return on_describe(peer, body);
    case DeviceFrame::layout:
      return on_layout(peer, body);
    case DeviceFrame::unmap:
      return on_unmap(peer, body);
    case DeviceFrame::unmapped:
      return exporter_.on_unmapped(&peer, body.take<memory::ShareId>());
  }
  fail(Errc::protocol, "it sent a frame about GPU memory of the unknown kind {}", header.flags);
}

void DeviceMover::forget(Peer& peer) {
  const auto found = neighbours_.find(&peer);
  if (found == neighbours_.end()) return;
  exporter_.forget(&peer);
  if (found->second.outbound) stage_.pool.release_window();
  neighbours_.erase(found);
}

memory::Failure DeviceMover::download(Peer& peer, memory::Segments from, std::size_t size, std::byte* to) {
  memory::Placement placement;
  if (size == 0 || !memory::locate(from, placement)) {
    memory::Cursor(from, size).gather(to, size);
    return {};
  }
  const Path path = staged_path(size);
  memory::Failure failure = memory::permit_staging(mode, path, Detour::in_frame);
  if (!failure) failure = memory::download(stage_, {from, size, &placement}, to);
  if (!failure) count(peer, path, Detour::in_frame, size);
  return failure;
}

bool DeviceMover::apply(Operation& service, Operator operation, Datatype datatype, const std::byte* inputs,
                        std::byte* old) {
  // Other endpoints of this process may serve the same memory.
  static std::mutex mutex;
  std::unique_lock lock(mutex);
  DeviceState& state = state_of(service);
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
        locate({.segments = {&segment, 1}, .size = size, .placement = &state.placement}, found)};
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
  failure ? finish(service, failure)
          : count(*service.peer, Path::small, Detour::in_frame, service.buffer.size);
  return !failure;
}

void DeviceMover::count(Peer& peer, Path path, Detour detour, std::size_t size) {
  peer.counts.device_bytes[static_cast<std::size_t>(path)] += size;
  if (path == Path::staged) peer.counts.detour = detour;
  if (!verbose_) return;
  const std::uint64_t bit = std::uint64_t{1}
                            << (path == Path::staged ? 8 + static_cast<int>(detour) : static_cast<int>(path));
  std::uint64_t& told = neighbours_[&peer].told;
  if ((std::exchange(told, told | bit) & bit) != 0) return;
  print_line(fmt::format("{}: GPU path {}{}{}", environment_.name_of(peer), name(path),
                         path == Path::staged ? ", because " : "",
                         path == Path::staged ? describe(detour) : ""));
}

void DeviceMover::finish(Operation& operation, const memory::Failure& failure) {
  if (!failure) return operations_.finish(operation, Errc::ok);
  // NOLINTNEXTLINE(performance-unnecessary-copy-initialization): the state that owns it ends first.
  const Error error = *failure;
  operations_.finish(operation, error.code(), error.what());
}

void DeviceMover::watch(DeviceState& state) {
  if (!state.linked()) copying_.push_back(state);
  movers_.set_busy();
}

void DeviceMover::say(Peer& peer, wire::DeviceFrame frame, Bytes head, Bytes tail) {
  peer.queue.reply({0, wire::Type::device, static_cast<std::uint8_t>(frame)}, head, tail);
}

}  // namespace sennit::engine
