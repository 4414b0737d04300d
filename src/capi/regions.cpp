// Regions: how they open and close, and how a peer attaches to one.
#include <algorithm>

#include "base/log.hpp"
#include "capi/core.hpp"

namespace sennit::native {
namespace {

using engine::Space;

constexpr std::uint8_t all_rights = memory::right::read | memory::right::write;

std::unique_ptr<RegionState> open(Core& core, std::unique_ptr<RegionState> state, Buffer memory,
                                  std::uint8_t rights) {
  if (memory.data() == nullptr && !memory.empty())
    fail(Errc::invalid_argument, "cannot register a null pointer");
  state->region.memory = memory.data();
  state->region.size = memory.size();
  state->region.rights = rights;
  if (!memory.empty() && !state->shared)
    state->region.placement = memory::place_region(memory.data(), memory.size());
  core.open_region(*state);
  return state;
}

}  // namespace

RegionState::~RegionState() {
  if (core != nullptr) core->release([&] { core->close_region(*this, SharedRegion::State::closed); });
}

void Core::open_region(RegionState& state) {
  const Call call(*this);
  std::uint64_t& key = state.region.key;
  // Random, so that only the holders of its handle can name a region.
  do {
    wire::fill_random(std::as_writable_bytes(std::span(&key, 1)));
  } while (!open_regions_.emplace(key, &state).second);
  state.core = this;
  ++references_;
  state.handle = {Handle::expected_magic, service_version, worker_->identity(), key};
  regions_.add(state.region);
}

void Core::close_region(RegionState& state, SharedRegion::State why) {
  if (open_regions_.erase(state.region.key) == 0) return;
  worker_->wake_all();
  regions_.remove(state.region);
  worker_->engine().forget(state.region);
  if (state.shared) state.shared->close(why);
}

void Core::await_query() {
  const iovec segment{&query_, sizeof query_};
  // At the limit of open receives, the next poll tries again.
  query_ended_ = false;
  if (worker_->engine().receive({.segments = {&segment, 1},
                                 .size = sizeof query_,
                                 .cookie = for_query,
                                 .tag = query_tag,
                                 .space = Space::service}) != Errc::ok) {
    query_ended_ = true;
  }
}

void Core::answer_query() {
  if (engine::Peer* asker = std::exchange(asker_, nullptr)) {
    // The hold has kept it until now, and nothing forgets a peer during this call.
    worker_->release(*asker);
    const auto found = open_regions_.find(query_.key);
    Answer answer{};
    if (query_.version != service_version) {
      answer.error = static_cast<std::uint8_t>(Errc::version);
    } else if (found == open_regions_.end()) {
      answer.error = static_cast<std::uint8_t>(Errc::bad_key);
    } else {
      const RegionState& state = *found->second;
      answer.rights = state.region.rights;
      answer.size = state.region.size;
      transport::Channel* channel = asker->channel();
      const auto number = query_.wants_memory != 0 && state.shared && channel != nullptr
                              ? channel->lend_descriptor(state.shared->descriptor())
                              : std::nullopt;
      answer.lent = number ? 1 : 0;
      answer.descriptor = number.value_or(0);
    }
    const iovec segment{&answer, sizeof answer};
    // If the engine is too full for it, the asker's wait ends at its deadline.
    worker_->engine().send({.peer = asker,
                            .segments = {&segment, 1},
                            .size = sizeof answer,
                            .cookie = for_nobody,
                            .tag = query_.answer_tag,
                            .options = engine::option::inject,
                            .space = Space::service});
  }
  await_query();
}

Target Core::attach(const Peer& peer, const Handle& handle, Timeout timeout) {
  Answer answer{};
  Target target{.key = handle.key};
  Request request = post(this, Task::Kind::receive, [&](Core& /*core*/, Task& task) {
    if (runtime::Record::of(inner(peer)).identity != handle.owner) {
      fail(
          Errc::bad_key,
          "this handle comes from another endpoint than this peer, or from before it restarted. Ask the peer "
          "for a new one.");
    }
    std::erase_if(mappings_, [](const auto& entry) { return entry.second.expired(); });
    target.mapping = mappings_[{handle.owner, handle.key}].lock();
    Query query{.version = service_version,
                .wants_memory = static_cast<std::uint8_t>(target.mapping ? 0 : 1),
                .answer_tag = ++queries_sent_,
                .key = handle.key};
    const iovec segment{&query, sizeof query};
    accept(worker_->engine().send({.peer = &inner(peer),
                                   .segments = {&segment, 1},
                                   .size = sizeof query,
                                   .cookie = for_nobody,
                                   .tag = query_tag,
                                   .options = engine::option::inject,
                                   .space = Space::service}));
    receive(task, &inner(peer), {&answer, sizeof answer}, {query.answer_tag}, Space::service);
  });
  const Result<Status> status =
      request.wait(timeout == forever ? worker_->settings().connect_timeout : timeout);
  if (status.code() == Errc::timed_out)
    fail(Errc::timed_out, "the peer has not answered for its region. Check that it runs, or wait longer.");
  if (status.value().size != sizeof answer)
    fail(Errc::protocol, "the peer's answer for its region is cut short");
  if (answer.error == static_cast<std::uint8_t>(Errc::version))
    fail(Errc::version, "the peer cannot read this Sennit's requests. Run the same release at both ends.");
  if (answer.error != 0) fail(Errc::bad_key, "the peer has closed this region");
  target.size = answer.size;
  target.rights = answer.rights;
  if (answer.lent == 0) return target;

  try {
    os::Descriptor memory;
    {
      const Call call(*this);
      transport::Channel* channel = inner(peer).channel();
      if (channel == nullptr) return target;
      const int number = channel->collect_descriptor(answer.descriptor);
      memory = os::Descriptor::try_open([&] { return number; });
    }
    if (!memory) fail(Errc::exhausted, "its descriptor did not arrive. Raise RLIMIT_NOFILE (ulimit -n).");
    target.mapping = std::make_shared<SharedRegion>(memory.get(), target.size);
  } catch (const Error& error) {
    if (error.code() == Errc::canceled) throw;
    warn_once("map",
              fmt::format("cannot map a peer's region, so transfers need the peer's help: {}", error.what()));
  }
  const Call call(*this);
  mappings_[{handle.owner, handle.key}] = target.mapping;
  return target;
}

}  // namespace sennit::native

namespace sennit {

using native::Core;
using native::RegionState;

Result<Region> Endpoint::register_memory(Buffer memory) const noexcept {
  try {
    Region region;
    region.state_ =
        native::open(Core::usable(core_), std::make_unique<RegionState>(), memory, native::all_rights);
    return region;
  } catch (...) {
    return current_error();
  }
}

Result<Region> Endpoint::register_read_only(ConstBuffer memory) const noexcept {
  try {
    Region region;
    region.state_ = native::open(Core::usable(core_), std::make_unique<RegionState>(),
                                 {const_cast<std::byte*>(memory.data()), memory.size()}, memory::right::read);
    return region;
  } catch (...) {
    return current_error();
  }
}

Result<Region> Endpoint::allocate(std::size_t size, Device device) const noexcept {
  try {
    Core& core = Core::usable(core_);
    if (size == 0) fail(Errc::invalid_argument, "cannot allocate 0 bytes");
    auto state = std::make_unique<RegionState>();
    if (device.kind == MemoryKind::host) {
      state->shared.emplace(size);
    } else {
      state->device = {static_cast<memory::Kind>(device.kind), device.index, size};
    }
    const Buffer memory(state->shared ? state->shared->data() : state->device.data(), size);
    Region region;
    region.state_ = native::open(core, std::move(state), memory, native::all_rights);
    return region;
  } catch (...) {
    return current_error();
  }
}

Result<Remote> Peer::attach(ConstBuffer handle, Timeout timeout) const noexcept {
  try {
    native::Target target =
        Core::usable(core_).attach(*this, native::read_handle({handle.data(), handle.size()}), timeout);
    Remote remote;
    remote.state_ = std::make_shared<native::RemoteState>(native::RemoteState{*this, std::move(target)});
    return remote;
  } catch (...) {
    return current_error();
  }
}

Region::Region() noexcept = default;
Region::Region(Region&& other) noexcept = default;
Region& Region::operator=(Region&& other) noexcept = default;
Region::~Region() = default;

ConstBuffer Region::handle() const noexcept { return state_ ? bytes_of(state_->handle) : ConstBuffer(); }

Buffer Region::bytes() const noexcept {
  return state_ ? Buffer(state_->region.memory, state_->region.size) : Buffer();
}

Device Region::device() const noexcept {
  if (!state_) return {};
  return {static_cast<MemoryKind>(state_->region.placement.kind), state_->region.placement.device};
}

void Region::close() noexcept {
  if (!state_ || state_->core->inherited()) return;
  const runtime::Worker::Entry entry(state_->core->worker());
  state_->core->close_region(*state_, native::SharedRegion::State::closed);
}

}  // namespace sennit
