// How a worker opens, makes progress, sleeps and closes.
#include "runtime/worker.hpp"

#include <algorithm>
#include <thread>

#include "base/log.hpp"
#include "base/text.hpp"
#include "os/interfaces.hpp"
#include "transport/self/self_link.hpp"
#include "transport/shm/shm_link.hpp"
#include "transport/tcp/tcp_link.hpp"
#ifdef SENNIT_HAS_OFI
#include "transport/ofi/ofi_link.hpp"
#endif

namespace sennit::runtime {

using namespace std::chrono_literals;

namespace {

engine::DeviceSettings device_settings(const WorkerOptions& options) {
  if (options.devices) memory::discover_devices();
  const Settings& settings = options.settings;
  return {.locate = options.devices && memory::devices_present(),
          .mode = settings.strict ? memory::PeerToPeer::strict : memory::PeerToPeer::allowed,
          .staging_size = settings.staging_size,
          .mappings = settings.ipc_mappings,
          .verbose = settings.verbose};
}

}  // namespace

Worker::Pointer Worker::open(WorkerOptions options, engine::Listener& listener,
                             const memory::RegionTable& regions) {
  return Pointer(new Worker(std::move(options), listener, regions));
}

void Worker::Closer::operator()(Worker* worker) const noexcept {
  if (worker->inherited()) return;
  worker->close();
  delete worker;
}

Worker::Worker(WorkerOptions options, engine::Listener& listener, const memory::RegionTable& regions)
    : lock_(options.shared),
      on_lost_(std::move(options.on_lost)),
      engine_(*this, listener, regions, device_settings(options)),
      regions_(regions),
      settings_(std::move(options.settings)),
      directory_(engine_, os::is_own_address),
      thread_(*this, options.automatic, !settings_.forces(Force::no_patience)) {
  poller_.add(inbox_signal_.descriptor(), EPOLLIN, nullptr);
  reserve_memory_for_errors();
  if (settings_.forces(Force::no_credit_growth)) engine_.credit().never_grow();
  if (settings_.forces(Force::no_copy_thread)) engine_.copy_alone();
  open_links();
  if (!wire::is_valid_name(options.name)) {
    fail(Errc::invalid_argument, "an endpoint's name has at most {} bytes, and no control character",
         wire::Details::max_name);
  }
  wireup::Connector::Plan plan{options.chosen, {.features = options.features, .name = options.name}};
  if (shm_) plan.details.links |= wire::link_bit::shm;
  if (tcp_) plan.details.links |= wire::link_bit::tcp;
  if (ofi_) {
    plan.details.links |= wire::link_bit::ofi;
    plan.details.inventory = ofi_->inventory();
  }
  connector_.emplace(settings_, std::move(plan),
                     [this](wireup::ConnectorEvent event) { post(std::move(event)); });
  dials_.emplace(directory_, *connector_);
  peering_.emplace(engine_, directory_, *dials_, *connector_, settings_.connect_timeout, thread_.joining);
  address_ = connector_->address();

  Record& self = directory_.for_address(address_);
  self.port = address_.port;
  self.ips = address_.ips;
  self.name = options.name;
  self.features = options.features;
  for (const Ip& ip : self.ips) self.proven.push_back({ip, self.port});
  self.is_self = true;
  self.holds = 1;
  thread_.start(connector_->descriptor(), poller_.descriptor());
}

void Worker::open_links() {
  self_ = transport::make_self_link(*this);
  if (settings_.allows("shm")) shm_ = transport::make_shm_link(*this);
  if (settings_.allows("tcp")) tcp_ = transport::make_tcp_link(*this);
  ofi_remark_ = "FI_SENNIT_LINKS leaves out ofi";
  if (!settings_.allows("ofi")) return;
#ifdef SENNIT_HAS_OFI
  try {
    ofi_remark_ = "this host has no RDMA NIC";
    ofi_ = transport::make_ofi_link(*this);
  } catch (const Error& error) {
    if (!tcp_) throw;
    ofi_remark_ = error.what();
    warn_once("nic", fmt::format("using TCP between hosts: {}", error.what()));
  }
#else
  ofi_remark_ = "this build has no NIC link";
#endif
  if (!ofi_ && !tcp_ && !shm_) {
    fail(Errc::unsupported,
         "FI_SENNIT_LINKS allows only ofi, but {}. Add tcp, or name a provider in FI_SENNIT_RAIL.",
         ofi_remark_);
  }
}

[[gnu::noinline]] bool Worker::progress_with_chores(bool in_background) {
  // A program that polls has no need of a stand-in.
  if (!in_background && std::erase(waiters_, &thread_.signal()) > 0) thread_.signal().raise();
  const bool was_armed = armed_;
  disarm_links();
  const unsigned chores = chores_.exchange(0);
  bool worked = false;
  try {
    if ((chores & Chore::read_inbox) != 0) worked = read_events();
    worked |= poller_.dispatch();
    if ((chores & Chore::tick) != 0) worked |= on_tick(os::now());
  } catch (...) {
    fail_all(current_error());
  }
  worked |= poll();
  if (dials_ && dials_->unsettled()) {
    try {
      worked |= dials_->settle();
    } catch (const std::bad_alloc&) {
      // The dial stays unsettled, and is looked at again.
    }
    if (dials_->unsettled()) request_chore(Chore::read_inbox);
  }
  if (was_armed && !waiters_.empty() && (worked || !arm_links())) wake_all();
  return worked;
}

/// True if a peer or a request has ended, which sleepers must hear of.
bool Worker::on_tick(os::Time now) {
  const std::uint64_t before = engine_.changes();
  bool wants_ticks = tend_peers(now);
  wants_ticks |= engine_.tick();
  if (dials_) wants_ticks |= dials_->expire(now);
  os::Time due = os::never;
  for (std::size_t i = 0; i < active_count_; ++i) {
    wants_ticks |= active_[i]->tick(now);
    due = std::min(due, active_[i]->next_tick());
  }
  thread_.tick_due.store(wants_ticks ? now : due, std::memory_order_relaxed);
  return engine_.changes() != before;
}

/// A link's state is unknown after an exception, and an error is better than a hang.
[[gnu::noinline]] void Worker::fail_all(const Error& reason) {
  for (auto& [serial, record] : directory_.all()) {
    if (record.greeted) engine_.end(record.peer, reason);
  }
}

void Worker::disarm_links() {
  if (!std::exchange(armed_, false)) return;
  for (std::size_t i = 0; i < active_count_; ++i) active_[i]->disarm();
}

bool Worker::arm_links() {
  for (std::size_t i = 0; i < active_count_; ++i) {
    if (active_[i]->arm()) continue;
    while (i-- > 0) active_[i]->disarm();
    return false;
  }
  return armed_ = true;
}

bool Worker::arm(const os::Signal& signal) {
  if (!armed_) {
    // Whatever has room to leave must leave first, since no link would wake us for it.
    if (engine_.progress() || !arm_links()) return false;
    // Deadlines may have started since the last tick.
    thread_.tick_due.store({}, std::memory_order_relaxed);
  }
  if (std::ranges::count(waiters_, &signal) == 0) waiters_.push_back(&signal);
  return true;
}

void Worker::disarm(const os::Signal& signal) {
  std::erase(waiters_, &signal);
  // What woke this sleeper is still to be read from the poller.
  chores_.fetch_or(Chore::read_poller);
  if (waiters_.empty()) disarm_links();
}

[[gnu::noinline]] void Worker::wake_all() {
  disarm_links();
  for (const os::Signal* signal : waiters_) signal->raise();
  waiters_.clear();
}

void Worker::forget(const memory::Region& region) {
  engine().server().forget(region);
  recall(region);
}

void Worker::recall(const memory::Region& region) {
  for (std::size_t i = 0; i < active_count_; ++i) active_[i]->forget(region);
}

void Worker::stop_lending() {
  if (!std::exchange(lends_, false)) return;
  for (std::size_t i = 0; i < active_count_; ++i) active_[i]->stop_lending();
}

os::Time Worker::greet(os::Time now) { return connector_->run(now); }

void Worker::request_tick() { chores_.fetch_or(Chore::tick); }

void Worker::on_descriptors_closed() {
  const Visit visit(*this);
  const Error reason = os::descriptors_were_closed();
  // A receive from any peer has nobody to fail with.
  warn_once("descriptors", reason.what());
  poller_.close();
  for (auto& [serial, record] : directory_.all()) engine_.end(record.peer, reason);
  dials_->fail_all(reason);
  request_chore(Chore::read_inbox);
}

Worker::Served Worker::serve(const os::Signal& signal, bool watch, bool spin) {
  const BiasedLock::Visit visit(lock_);
  disarm(signal);
  const os::Time start = os::now();
  os::Time last_work = {};
  for (os::Time now = start; now < start + 2ms; now = os::now()) {
    thread_.note_poll();
    if (armed_ || chores_.load() != 0 ? progress_with_chores(true) : poll()) {
      last_work = now;
    } else if (!watch) {
      return Served::done;
    } else if (spin && now < last_work + 50us) {
      std::this_thread::yield();
    } else if (arm(signal)) {
      return Served::watching;
    }
    if (lock_.wanted()) return Served::done;
  }
  return watch ? Served::busy : Served::done;
}

void Worker::close() noexcept try {
  if (std::exchange(closed_, true)) return;
  try {
    if (!thread_.signal().intact()) on_descriptors_closed();
    linger();
  } catch (const std::exception&) {
    // Without memory to wait with, all that is left is to let go.
  }
  thread_.stop();
  const Visit visit(*this);
  const Error reason(Errc::canceled, "this endpoint was closed");
  dials_->fail_all(reason);
  dials_->settle();
  for (auto& [serial, record] : directory_.all()) engine_.end(record.peer, reason);
  peering_.reset();
  dials_.reset();
  connector_.reset();
  // Peers learn of the end when the sockets close, and a closed worker may be kept for long.
  inbox_.clear();
  active_count_ = 0;
  for (auto* link : {&tcp_, &ofi_, &shm_, &self_}) link->reset();
  for (const auto& [serial, record] : directory_.all()) note_statistics(record);
  for (const std::string& line : statistics_) print_line(line);
} catch (const std::exception&) {
  // Only memory can have run out. The destructor closes what is left.
}

void Worker::linger() {
  {
    const Visit visit(*this);
    engine_.stop();
    stop_lending();
  }
  bool said_goodbye = false;
  std::size_t least = SIZE_MAX;
  std::size_t abandoned = 0;  // As counted before the goodbyes, which are no loss.
  os::Time deadline = {};
  const os::Time connect_deadline = os::now() + settings_.connect_timeout;
  for (auto pause = 10us;; pause = std::min<std::chrono::microseconds>(2 * pause, 2ms)) {
    {
      const Visit visit(*this);
      chores_.fetch_or(Chore::read_poller);
      for (unsigned rounds = 0; rounds < 1024 && progress(); ++rounds) {
      }
      const engine::Engine::Unsent unsent = engine_.unsent();
      std::size_t left = unsent.total();
      std::size_t dropped = unsent.bytes;
      const bool goodbye =
          (left == 0 || (least != SIZE_MAX && os::now() >= deadline)) && !std::exchange(said_goodbye, true);
      bool connecting = false;
      for (auto& [serial, record] : directory_.all()) {
        connecting |= record.peer.state() == engine::Peer::State::connecting && !record.peer.unused();
        transport::Channel* channel = record.peer.channel();
        if (channel == nullptr) continue;
        dropped += channel->undelivered();
        if (goodbye) engine::Engine::goodbye(record.peer);
        left += channel->undelivered();
      }
      if (left == 0 && said_goodbye && engine_.unsent().total() == 0) return;
      connecting = connecting && os::now() < connect_deadline;
      if (left < least || connecting) {
        deadline = os::now() + settings_.close_timeout;
        pause = connecting ? pause : 10us;
      }
      least = std::min(least, left);
      if (goodbye) abandoned = dropped;
      if (os::now() >= deadline) {
        if (std::min(abandoned, dropped) == 0) return;
        return warn(
            fmt::format("closing dropped {} bytes that were sent, since a peer took none for {}. Have it "
                        "receive them, or raise FI_SENNIT_CLOSE_TIMEOUT.",
                        std::min(abandoned, dropped), format_duration(settings_.close_timeout)));
      }
    }
    std::this_thread::sleep_for(pause);
  }
}

}  // namespace sennit::runtime
