// Endpoints and peers, and the messages between them.
#include "capi/core.hpp"
#include "capi/names.hpp"

namespace sennit::native {

using engine::Space;
using PeerState = engine::Peer::State;

Peer Core::connect(wireup::Target target, Timeout timeout) {
  runtime::Dial dial;
  const os::Time now = os::now();
  {
    const Call call(*this);
    worker_->connect(
        dial, std::move(target),
        timeout == forever ? std::nullopt : std::optional(now + std::min<Timeout>(timeout, os::never - now)));
  }
  std::exception_ptr failure;
  try {
    wait(forever, [&] {
      const runtime::Worker::Entry entry(*worker_);
      return closed_ || dial.done;
    });
  } catch (...) {
    failure = std::current_exception();
  }
  Peer peer;
  {
    const runtime::Worker::Post post(*worker_);
    worker_->cancel(dial);
    if (dial.peer != nullptr) {
      share(*dial.peer, peer);
      worker_->release(*dial.peer);
    }
    if (closed_) fail_as_closed();
  }
  if (failure) std::rethrow_exception(failure);
  if (dial.failure) throw Error(*dial.failure);
  if (!dial.done) fail(Errc::timed_out, "the wait for the peer was interrupted");
  return peer;
}

std::vector<Peer> Core::peers() {
  // Declared first, since a Peer cannot be destroyed under the lock.
  std::vector<Peer> connected;
  const runtime::Worker::Entry entry(*worker_);
  if (closed_) return {};
  look_around();
  connected.reserve(worker_->records().size());
  for (auto& [serial, record] : worker_->records()) {
    if (record.peer.state() == PeerState::connected) share(record.peer, connected.emplace_back());
  }
  return connected;
}

bool Core::alive(const Peer& peer) {
  const runtime::Worker::Entry entry(*worker_);
  if (closed_) return false;
  look_around();
  return inner(peer).state() == PeerState::connected;
}

void Core::send(Task& task, engine::Peer& peer, ConstBuffer message, std::uint64_t tag, Space space) {
  const iovec segment{const_cast<std::byte*>(message.data()), message.size()};
  if (task.kind == Task::Kind::send) task.size = message.size();
  task.tag = tag;
  accept(worker_->engine().send({.peer = &peer,
                                 .segments = {&segment, 1},
                                 .size = message.size(),
                                 .context = &task,
                                 .tag = tag,
                                 .space = space,
                                 .id = &task.id}));
  if (!task.done.load(std::memory_order_relaxed)) hold(task, &peer);
}

void Core::receive(Task& task, engine::Peer* peer, Buffer into, Match match, Space space) {
  const iovec segment{into.data(), into.size()};
  accept(worker_->engine().receive({.peer = peer,
                                    .segments = {&segment, 1},
                                    .size = into.size(),
                                    .context = &task,
                                    .tag = match.tag,
                                    .ignore = match.ignore,
                                    .space = space,
                                    .id = &task.id}));
}

void Core::receive_whole(Task& task, engine::Peer* peer, Match match) {
  task.more().match = match;
  task.stage = Task::Stage::seeking;
  hold(task, peer);
  task.shown = false;
  // A notification is left where it is until someone looks.
  if (task.kind == Task::Kind::notification) return;
  seeking_.push_back(task);
  wanted = true;
  seek(task);
}

/// True if the task has found its message, or has failed.
bool Core::seek(Task& task) {
  const Space space = task.kind == Task::Kind::notification ? Space::notice : Space::tagged;
  const Match match = task.extras->match;
  try {
    accept(worker_->engine().peek({.peer = task.peer,
                                   .context = &task,
                                   .cookie = for_peek,
                                   .tag = match.tag,
                                   .ignore = match.ignore,
                                   .space = space}));
    if (peeked_.error != Errc::ok) return peeked_.error != Errc::no_message;
    task.extras->data = std::make_shared_for_overwrite<std::byte[]>(peeked_.size);
    task.extras->serial = ++messages_sought_;
    hold(task, peeked_.peer);
    task.unlink();
    task.stage = Task::Stage::posted;
    receive(task, task.peer, {task.extras->data.get(), peeked_.size}, match, space);
  } catch (...) {
    const Error error = current_error();
    finish(task, error.code(), error.what());
  }
  return true;
}

/// Keeps a notification that no wait has returned for the next request, so that giving up loses none.
[[gnu::noinline]] bool Core::pass_on(Task& task) noexcept try {
  const runtime::Worker::Post post(*worker_);
  const bool failed = task.done.load(std::memory_order_relaxed) && task.error != Errc::ok;
  if (closed_ || failed || task.shown || !task.extras || !task.extras->data) return false;
  const auto order = [](const Task* kept) { return kept->extras->serial; };
  passed_on_.insert(std::ranges::upper_bound(passed_on_, order(&task), {}, order), &task);
  return true;
} catch (const std::exception&) {
  return false;
}

[[gnu::noinline]] bool Core::take_notification(Task& task) {
  const runtime::Worker::Entry entry(*worker_);
  if (task.done.load(std::memory_order_relaxed) || task.stage != Task::Stage::seeking)
    return task.done.load(std::memory_order_relaxed);
  const auto found = std::ranges::find_if(passed_on_, [&](Task* left) {
    return task.peer == nullptr || &task.peer->actual() == &left->peer->actual();
  });
  if (found == passed_on_.end()) {
    if (seek(task)) worker_->wake_all();
  } else if (Task& left = **found; left.done.load(std::memory_order_relaxed)) {
    passed_on_.erase(found);
    std::swap(task.peer, left.peer);
    std::swap(task.extras, left.extras);
    task.size = left.size;
    finish(task, left.error);
    recycle(left);
  }
  return task.done.load(std::memory_order_relaxed);
}

void Core::notify(Task& task, engine::Peer& peer, ConstBuffer notice) {
  task.more().notice.emplace(notice.begin(), notice.end());
  hold(task, &peer);
  send_notice(task);
}

void Core::send_notice(Task& task) {
  task.stage = Task::Stage::notifying;
  try {
    send(task, task.peer->actual(), task.extras->notice.value(), 0, Space::notice);
  } catch (...) {
    const Error error = current_error();
    finish(task, error.code(), error.what());
  }
}

}  // namespace sennit::native

namespace sennit {

using engine::Space;
using native::Core;
using native::Task;
using Kind = Task::Kind;

namespace {

bool is_usable(const Core* core) { return core != nullptr && !core->inherited(); }

[[gnu::flatten]] Request post_receive(Core* owner, engine::Peer* peer, Buffer into, Match match) {
  return Core::post(owner, Kind::receive,
                    [&](Core& core, Task& task) { core.receive(task, peer, into, match, Space::tagged); });
}

Request post_receive_whole(Core* owner, Kind kind, engine::Peer* peer, Match match) {
  return Core::post(owner, kind, [&](Core& core, Task& task) { core.receive_whole(task, peer, match); });
}

}  // namespace

const char* version() noexcept { return SENNIT_VERSION; }

Result<Endpoint> Endpoint::open(const Options& options) noexcept {
  try {
    Endpoint endpoint;
    endpoint.core_ = new Core(options);
    return endpoint;
  } catch (...) {
    return current_error();
  }
}

Endpoint::~Endpoint() {
  if (core_ == nullptr) return;
  core_->close();
  core_->release([] {});
}

void Endpoint::close() noexcept {  // NOLINT(readability-make-member-function-const)
  if (core_ != nullptr) core_->close();
}

std::string Endpoint::address() const { return core_ == nullptr ? "" : core_->worker().address().text(); }

std::uint16_t Endpoint::port() const noexcept {
  return core_ == nullptr ? 0 : core_->worker().address().port;
}

Result<Peer> Endpoint::connect(std::string_view address, Timeout timeout) const noexcept {
  try {
    return Core::usable(core_).connect(native::parse_peer_address(address), timeout);
  } catch (...) {
    return current_error();
  }
}

std::vector<Peer> Endpoint::peers() const { return is_usable(core_) ? core_->peers() : std::vector<Peer>(); }

Request Endpoint::recv(Buffer into, Match match) const noexcept {
  return post_receive(core_, nullptr, into, match);
}

Request Endpoint::recv_message(Match match) const noexcept {
  return post_receive_whole(core_, Kind::message, nullptr, match);
}

Request Endpoint::notification() const noexcept {
  return post_receive_whole(core_, Kind::notification, nullptr, {});
}

bool Endpoint::progress() const noexcept { return is_usable(core_) && core_->progress(); }

Result<int> Endpoint::descriptor() const noexcept {
  try {
    return Core::usable(core_).waits().descriptor();
  } catch (...) {
    return current_error();
  }
}

bool Endpoint::arm() const noexcept {
  try {
    return Core::usable(core_).waits().try_arm();
  } catch (const std::exception&) {
    return false;
  }
}

Peer::Peer(const Peer& other) noexcept {
  if (is_usable(other.core_)) {
    const runtime::Worker::Entry entry(other.core_->worker());
    other.core_->share(*other.peer_, *this);
  } else {
    core_ = other.core_;
    peer_ = other.peer_;
  }
}

[[gnu::flatten]] void Peer::release() noexcept {
  core_->release([&] { core_->worker().release(*peer_); });
}

std::uint64_t Peer::id() const noexcept {
  if (!is_usable(core_)) return 0;
  const runtime::Worker::Entry entry(core_->worker());
  return runtime::Record::of(Core::inner(*this)).serial;
}

[[gnu::flatten]] Request Peer::send(ConstBuffer message, std::uint64_t tag) const noexcept {
  return Core::post(core_, Kind::send, [&](Core& core, Task& task) {
    core.send(task, Core::inner(*this), message, tag, Space::tagged);
  });
}

Request Peer::recv(Buffer into, Match match) const noexcept {
  return post_receive(core_, peer_, into, match);
}

Request Peer::recv_message(Match match) const noexcept {
  return post_receive_whole(core_, Kind::message, peer_, match);
}

Request Peer::notification() const noexcept {
  return post_receive_whole(core_, Kind::notification, peer_, {});
}

Request Peer::notify(ConstBuffer notice) const noexcept {
  return Core::post(core_, Kind::send,
                    [&](Core& core, Task& task) { core.notify(task, Core::inner(*this), notice); });
}

bool Peer::alive() const noexcept { return is_usable(core_) && core_->alive(*this); }

Path Peer::path() const {
  if (!is_usable(core_)) return {};
  const runtime::Worker::Entry entry(core_->worker());
  const runtime::Record& record = runtime::Record::of(Core::inner(*this));
  const memory::Detour detour = record.peer.statistics().detour;
  return {std::string(record.link), record.reason,
          std::string(detour == memory::Detour::none ? "" : memory::describe(detour))};
}

Statistics Peer::statistics() const noexcept {
  if (!is_usable(core_)) return {};
  const runtime::Worker::Entry entry(core_->worker());
  const engine::Statistics& counts = Core::inner(*this).statistics();
  const auto by = [&](memory::Path path) { return counts.device_bytes[static_cast<std::size_t>(path)]; };
  return {counts.messages_sent,
          counts.messages_received,
          counts.bytes_sent,
          counts.bytes_received,
          counts.direct_bytes,
          by(memory::Path::copy) + by(memory::Path::ipc) + by(memory::Path::nic),
          by(memory::Path::staged) + by(memory::Path::small)};
}

}  // namespace sennit
