// An endpoint's life and settings, and the way from the engine's completions to its queues and counters.
#include "libfabric/endpoint.hpp"

#include <algorithm>

#include "base/log.hpp"
#include "engine/movers/device_mover.hpp"
#include "libfabric/address_vector.hpp"
#include "libfabric/info.hpp"
#include "libfabric/registration.hpp"

namespace sennit::provider {
namespace {

// These have no destructors, since libfabric may clean the provider up after static objects are gone.
std::mutex open_mutex;
List<Endpoint> open_endpoints;

fi_ops_ep endpoint_operations{
    .size = sizeof(fi_ops_ep),
    .cancel =
        [](fid* endpoint, void* context) {
          return boundary([&]() -> ssize_t {
            runtime::Worker& worker = Endpoint::of(endpoint).worker();
            const runtime::Worker::Post entry(worker);
            // An operation that has ended already is no error: its completion is in the queue.
            worker.engine().operations().cancel(context);
            return 0;
          });
        },
    .getopt =
        [](fid* endpoint, int level, int name, void* value, std::size_t* size) {
          return level != FI_OPT_ENDPOINT ? -FI_ENOPROTOOPT
                                          : Endpoint::of(endpoint).get_option(name, value, size);
        },
    .setopt =
        [](fid* endpoint, int level, int name, const void* value, std::size_t size) {
          return level != FI_OPT_ENDPOINT ? -FI_ENOPROTOOPT
                                          : Endpoint::of(endpoint).set_option(name, value, size);
        },
    .tx_ctx = unsupported,
    .rx_ctx = unsupported,
    .rx_size_left = unsupported,
    .tx_size_left = unsupported,
};

fi_ops_cm connection_operations{
    .size = sizeof(fi_ops_cm),
    .setname = unsupported,
    .getname =
        [](fid* endpoint, void* name, std::size_t* size) {
          return boundary([&] { return Endpoint::of(endpoint).get_name(name, size); });
        },
    .getpeer = unsupported,
    .connect = unsupported,
    .listen = unsupported,
    .accept = unsupported,
    .reject = unsupported,
    .shutdown = unsupported,
    .join = unsupported,
};

fi_ops_collective collective_operations{sizeof(fi_ops_collective),
                                        unsupported,
                                        unsupported,
                                        unsupported,
                                        unsupported,
                                        unsupported,
                                        unsupported,
                                        unsupported,
                                        unsupported,
                                        unsupported,
                                        unsupported,
                                        unsupported};

bool takes_device_memory(const Domain& domain, const fi_info& info) {
  return domain.device_memory || (info.caps & FI_HMEM) != 0;
}

/// Every path to or from CUDA memory but the NIC's calls the driver, and that one is not always there.
int permit_cuda_calls(const void* value, std::size_t size) {
  memory::discover_devices();
  if (value == nullptr || size != sizeof(bool) || !memory::available(memory::Kind::cuda)) return -FI_EINVAL;
  return *static_cast<const std::uint8_t*>(value) != 0 ? 0 : -FI_EOPNOTSUPP;
}

/// An endpoint's links are open before a program can set an option, so only the setting can rule one out.
int permit_shared_memory(const Settings& settings, const void* value, std::size_t size) {
  if (value == nullptr || size != sizeof(bool)) return -FI_EINVAL;
  if (*static_cast<const std::uint8_t*>(value) != 0 || !settings.allows("shm")) return 0;
  log_warning("an open endpoint cannot give up shared memory. Set FI_SENNIT_LINKS=ofi,tcp.");
  return -FI_EOPNOTSUPP;
}

runtime::WorkerOptions options_for(const Domain& domain, const fi_info& info) {
  runtime::WorkerOptions options{.settings = Settings::from_environment(),
                                 .shared = domain.thread_safe(),
                                 .automatic = domain.automatic_progress,
                                 .devices = takes_device_memory(domain, info)};
  auto source = Names::read(info.src_addr, info.src_addrlen);
  if (!source || !source->keyed) source = domain.names.anywhere();
  if (source->keyed) options.chosen = {{source->ips.front()}, source->port};
  return options;
}

/// The limit that an option names; 0 if it names none.
std::size_t limit_named(int option) {
  switch (option) {
    case abi::max_message_size:
    case abi::max_tagged_size:
    case abi::max_rma_size:
      return limit::message_size;
    case abi::inject_message_size:
    case abi::inject_tagged_size:
    case abi::inject_rma_size:
      return limit::inject_size;
    case abi::max_atomic_size:
    case abi::inject_atomic_size:
      return limit::atomic_size;
    default:
      return 0;
  }
}

fi_addr_t source_of(const engine::Peer* peer) {
  static_assert(engine::Peer::no_label == FI_ADDR_NOTAVAIL);
  return peer == nullptr ? FI_ADDR_NOTAVAIL : peer->label;
}

/// Field by field: a copy of a whole entry would load in wide words what was just stored in narrow ones.
void fill(Completions::Entry& entry, const engine::Completion& completion) {
  entry.fields.op_context = completion.context;
  entry.fields.flags = (completion.cookie & ~(cookie::report | cookie::uncounted)) |
                       (completion.has_data ? FI_REMOTE_CQ_DATA : 0);
  entry.fields.len = completion.size;
  entry.fields.buf = completion.buffer;
  entry.fields.data = completion.data;
  entry.fields.tag = completion.tag;
  entry.source = source_of(completion.peer);
  entry.failed = false;
}

}  // namespace

Endpoint::Endpoint(Domain& domain, const fi_info& info, void* context)
    : Object(FI_CLASS_EP, context),
      directed_((info.caps & FI_DIRECTED_RECV) != 0),
      devices_(takes_device_memory(domain, info)),
      open_mpi_(recognise_open_mpi(info)),
      domain_(domain),
      caps_(complete_caps(info.caps == 0 ? limit::caps : info.caps)) {
  if (info.ep_attr != nullptr && info.ep_attr->type != FI_EP_RDM) {
    fail(Errc::invalid_argument, "the endpoint type is not FI_EP_RDM");
  }
  ops = &endpoint_operations;
  cm = &connection_operations;
  msg = &message_operations;
  tagged = &tagged_operations;
  rma = &rma_operations;
  atomic = &atomic_operations;
  collective = &collective_operations;
  if (info.rx_attr != nullptr) receive_.flags = info.rx_attr->op_flags;
  if (info.tx_attr != nullptr) {
    transmit_.flags = info.tx_attr->op_flags;
    default_options_ = options_of(transmit_.flags & limit::transmit_flags);
    const auto order = [&](std::uint64_t after_write, std::uint64_t after_read) {
      return ((info.tx_attr->msg_order & after_write) != 0 ? engine::option::after_writes : 0) |
             ((info.tx_attr->msg_order & after_read) != 0 ? engine::option::after_reads : 0);
    };
    send_order_ = order(FI_ORDER_SAW, FI_ORDER_SAR);
    read_order_ = order(FI_ORDER_RAW | FI_ORDER_RMA_RAW, FI_ORDER_RAR | FI_ORDER_RMA_RAR);
    write_order_ = order(FI_ORDER_WAW | FI_ORDER_RMA_WAW, FI_ORDER_WAR | FI_ORDER_RMA_WAR);
    if ((info.tx_attr->msg_order & FI_ORDER_RAS) != 0) read_order_ |= engine::option::served;
    if ((info.tx_attr->msg_order & FI_ORDER_WAS) != 0) write_order_ |= engine::option::served;
    atomic_order_ = order(FI_ORDER_RAW | FI_ORDER_WAW, FI_ORDER_WAR | FI_ORDER_RAR);
  }
  try {
    runtime::WorkerOptions options = options_for(domain, info);
    if (open_mpi_ != OpenMpi::no) options.on_lost = [this](const Error& reason) { report_loss(reason); };
    if (open_mpi_ != OpenMpi::no) warn_if_the_hook_never_ran();
    worker_ = runtime::Worker::open(std::move(options), *this, domain.regions);
  } catch (const Error& error) {
    // An error number cannot name the setting or the limit that is at fault.
    warn_once(error.what(), fmt::format("cannot open an endpoint: {}", error.what()));
    throw;
  }

  const std::scoped_lock lock(domain.mutex, open_mutex);
  for (const memory::Region* region : domain.device_regions) open(*region);
  domain.endpoints.push_back(this);
  open_endpoints.push_back(*this);
  for (Counter* counter : domain.region_counters) drive_from(*counter);
}

Endpoint::~Endpoint() {
  if (vector_) vector_->detach(*this);
  for (const Use<Counter>& counter : counters_) {
    if (counter) counter->wait_set().remove(*worker_);
  }
  if (!worker_->inherited()) {
    // From here on nothing is reported, and no region is touched.
    const runtime::Worker::Visit visit(*worker_);
    worker_->engine().stop();
    worker_->stop_lending();
    receive_.completions = nullptr;
  }
  {
    const std::scoped_lock lock(domain_->mutex, open_mutex);
    std::erase(domain_->endpoints, this);
    unlink();
    for (Counter* counter : domain_->region_counters) counter->wait_set().remove(*worker_);
  }
  for (const Side* side : {&transmit_, &receive_}) {
    if (side->queue) side->queue->detach(*worker_);
  }
  worker_.reset();
}

void Endpoint::stop_all() {
  const std::lock_guard lock(open_mutex);
  open_endpoints.for_each([](const Endpoint& endpoint) {
    // A signal's handler may call exit() from inside a call, as one that Debian 12's libfabric loads does.
    if (!endpoint.worker_->inherited() && !endpoint.worker_->lock().stuck()) endpoint.worker_->close();
  });
}

int Endpoint::bind(::fid* other, std::uint64_t flags) {
  if (transmit_.refusal != -FI_EOPBADSTATE) return -FI_EOPBADSTATE;
  switch (other->fclass) {
    case FI_CLASS_CQ:
      return bind_queue(CompletionQueue::of(other), flags);
    case FI_CLASS_CNTR:
      return bind_counter(Counter::of(other), flags);
    case FI_CLASS_EQ:
      return 0;
    case FI_CLASS_AV:
      if (vector_) return -FI_EINVAL;
      AddressVector::of(other).attach(*this);
      vector_.set(AddressVector::of(other));
      return 0;
    default:
      return -FI_EINVAL;
  }
}

int Endpoint::bind_queue(CompletionQueue& queue, std::uint64_t flags) {
  const bool transmits = (flags & FI_TRANSMIT) != 0;
  const bool receives = (flags & FI_RECV) != 0;
  if ((flags & ~(FI_TRANSMIT | FI_RECV | FI_SELECTIVE_COMPLETION)) != 0 || (!transmits && !receives))
    return -FI_EBADFLAGS;
  if ((transmits && transmit_.queue) || (receives && receive_.queue)) return -FI_EINVAL;
  Completions& completions = queue.attach(*worker_);
  if (open_mpi_ != OpenMpi::no) queue.fail_reads_at_errors();
  const runtime::Worker::Visit visit(*worker_);
  for (Side* side : {transmits ? &transmit_ : nullptr, receives ? &receive_ : nullptr}) {
    if (side == nullptr) continue;
    side->queue.set(queue);
    side->completions = &completions;
    side->always = (flags & FI_SELECTIVE_COMPLETION) != 0 ? 0 : cookie::report;
  }
  return 0;
}

int Endpoint::bind_counter(Counter& counter, std::uint64_t flags) {
  if ((flags & ~(limit::message_directions | limit::access_directions)) != 0) return -FI_EBADFLAGS;
  for (std::size_t i = 0; i < counted.size(); ++i) {
    if ((flags & counted[i]) != 0 && counters_[i]) return -FI_EINVAL;
  }
  if (flags != 0) drive_from(counter);
  const runtime::Worker::Visit visit(*worker_);
  for (std::size_t i = 0; i < counted.size(); ++i) {
    if ((flags & counted[i]) != 0) counters_[i].set(counter);
  }
  counts_ = true;
  if ((flags & (FI_REMOTE_READ | FI_REMOTE_WRITE)) != 0) worker_->stop_lending();
  return 0;
}

void Endpoint::drive_from(Counter& counter) {
  if (domain_->threading == FI_THREAD_COMPLETION) {
    // The program may read the counter on one thread and a queue on another.
    const runtime::Worker::Visit visit(*worker_);
    worker_->lock().share();
  }
  counter.wait_set().add(*worker_);
}

int Endpoint::enable() {
  if (!vector_) return -FI_ENOAV;
  if (!transmit_.queue && !receive_.queue && !counts_) return -FI_ENOCQ;
  const runtime::Worker::Visit visit(*worker_);
  // The program may then use the two sides from different threads.
  if (domain_->threading == FI_THREAD_COMPLETION && transmit_.queue.get() != receive_.queue.get()) {
    worker_->lock().share();
  }
  transmit_.refusal = (caps_ & (FI_SEND | FI_READ | FI_WRITE)) != 0 ? 0 : -FI_EOPNOTSUPP;
  receive_.refusal = (caps_ & FI_RECV) != 0 ? 0 : -FI_EOPNOTSUPP;
  return 0;
}

int Endpoint::control(int command, void* argument) {
  if (command == FI_ENABLE) return enable();
  if (command != FI_GETOPSFLAG && command != FI_SETOPSFLAG) return -FI_ENOSYS;
  if (argument == nullptr) return -FI_EINVAL;
  auto& flags = *static_cast<std::uint64_t*>(argument);
  const bool transmits = (flags & FI_TRANSMIT) != 0;
  if (transmits == ((flags & FI_RECV) != 0)) return -FI_EINVAL;
  Side& side = transmits ? transmit_ : receive_;
  if (command == FI_GETOPSFLAG) {
    flags = side.flags;
    return 0;
  }
  side.flags = flags & (transmits ? limit::transmit_flags : limit::receive_flags);
  default_options_ = options_of(transmit_.flags & limit::transmit_flags);
  return 0;
}

int Endpoint::get_name(void* name, std::size_t* size) const {
  return Names::give(domain_->names.write(worker_->address()), name, size) ? 0 : -FI_ETOOSMALL;
}

int Endpoint::get_option(int name, void* value, std::size_t* size) {
  if (name == FI_OPT_FI_HMEM_P2P) {
    const bool overridden = memory::effective(memory::PeerToPeer::allowed) == memory::PeerToPeer::disabled;
    const int answer = overridden ? FI_HMEM_P2P_DISABLED : peer_to_peer_;
    return Names::give(bytes_of(answer), value, size) ? 0 : -FI_ETOOSMALL;
  }
  if (name == abi::shared_memory_permitted) {
    const bool answer = worker_->settings().allows("shm");
    return Names::give(bytes_of(answer), value, size) ? 0 : -FI_ETOOSMALL;
  }
  if (name != FI_OPT_MIN_MULTI_RECV && limit_named(name) == 0) return -FI_ENOPROTOOPT;
  const runtime::Worker::Entry entry(*worker_);
  const std::size_t answer =
      name == FI_OPT_MIN_MULTI_RECV ? worker_->engine().receiver().multiple_minimum : limit_named(name);
  return Names::give(bytes_of(answer), value, size) ? 0 : -FI_ETOOSMALL;
}

int Endpoint::set_peer_to_peer(const void* value, std::size_t size) {
  using memory::PeerToPeer;
  if (value == nullptr || size != sizeof(int)) return -FI_EINVAL;
  const int wanted = load<int>(static_cast<const std::byte*>(value));
  if (wanted < FI_HMEM_P2P_ENABLED || wanted > FI_HMEM_P2P_DISABLED) return -FI_EINVAL;
  if (wanted == FI_HMEM_P2P_REQUIRED && !devices_) return -FI_EOPNOTSUPP;
  const runtime::Worker::Entry entry(*worker_);
  peer_to_peer_ = wanted;
  worker_->engine().set_peer_to_peer(wanted == FI_HMEM_P2P_REQUIRED   ? PeerToPeer::required
                                     : wanted == FI_HMEM_P2P_DISABLED ? PeerToPeer::disabled
                                     : worker_->settings().strict     ? PeerToPeer::strict
                                                                      : PeerToPeer::allowed);
  return 0;
}

int Endpoint::set_option(int name, const void* value, std::size_t size) {
  if (name == FI_OPT_FI_HMEM_P2P) return set_peer_to_peer(value, size);
  if (name == abi::cuda_api_permitted) return permit_cuda_calls(value, size);
  if (name == abi::shared_memory_permitted) return permit_shared_memory(worker_->settings(), value, size);
  if (name != FI_OPT_MIN_MULTI_RECV && limit_named(name) == 0) return -FI_ENOPROTOOPT;
  if (value == nullptr || size != sizeof(std::size_t)) return -FI_EINVAL;
  const auto wanted = load<std::size_t>(static_cast<const std::byte*>(value));
  // A lower limit is a promise of the program's, which gains nothing here.
  if (name != FI_OPT_MIN_MULTI_RECV) return wanted <= limit_named(name) ? 0 : -FI_EINVAL;
  const runtime::Worker::Entry entry(*worker_);
  worker_->engine().receiver().multiple_minimum = wanted;
  return 0;
}

void Endpoint::open(const memory::Region& region) {
  if (worker_->inherited()) return;
  const runtime::Worker::Visit visit(*worker_);
  worker_->engine().devices().open(region);
}

void Endpoint::forget(const memory::Region& region) {
  if (worker_->inherited()) return;
  const runtime::Worker::Visit visit(*worker_);
  worker_->forget(region);
}

void Endpoint::recall(const memory::Region& region) {
  const runtime::Worker::Visit visit(*worker_);
  worker_->recall(region);
}

void Endpoint::add_peer(fi_addr_t index, const wire::Address& address) {
  if (index >= peers_.size()) peers_.resize(index + 1);
  engine::Peer& peer = worker_->hold(address);
  peers_[index] = &peer;
  if (peer.label == engine::Peer::no_label) peer.label = index;
}

void Endpoint::remove_peer(fi_addr_t index) {
  engine::Peer* removed = index < peers_.size() ? std::exchange(peers_[index], nullptr) : nullptr;
  if (removed == nullptr) return;
  worker_->release(*removed);
  engine::Peer& peer = removed->actual();
  if (peer.label == index) {
    runtime::Record::of(peer).last_label = index;
    // The same peer may have been inserted twice.
    const auto other = std::ranges::find_if(
        peers_, [&](const engine::Peer* held) { return held != nullptr && &held->actual() == &peer; });
    peer.label =
        other == peers_.end() ? engine::Peer::no_label : static_cast<std::uint64_t>(other - peers_.begin());
  }
}

[[gnu::noinline]] ssize_t Endpoint::refuse(Errc reason) {
  // Some programs retry without polling.
  if (reason == Errc::again) worker_->progress();
  return -fabric_errno(reason);
}

[[gnu::noinline]] void Endpoint::count(std::uint64_t flags, bool failed) {
  for (std::size_t i = 0; i < counted.size(); ++i) {
    if ((flags & counted[i]) != 0 && counters_[i]) counters_[i]->count(failed);
  }
}

void Endpoint::on_complete(const engine::Completion& completion) {
  if (completion.error != Errc::ok || completion.released) [[unlikely]]
    return complete_rarely(completion);
  const std::uint64_t flags = completion.cookie;
  if (counts_ && (flags & cookie::uncounted) == 0) count(flags, false);
  Completions* completions = ((flags & FI_RECV) != 0 ? receive_ : transmit_).completions;
  if ((flags & cookie::report) != 0 && completions != nullptr) fill(completions->push(), completion);
}

[[gnu::noinline]] void Endpoint::complete_rarely(const engine::Completion& completion) {
  const std::uint64_t flags = completion.cookie;
  bool failed = completion.error != Errc::ok;
  if (open_mpi_ != OpenMpi::no &&
      (completion.error == Errc::peer_lost || completion.error == Errc::unreachable)) {
    // A send's completion only gives its buffer back, and report_loss() speaks for the peer.
    if ((flags & FI_SEND) != 0) failed = false;
    if (failed ? open_mpi_ == OpenMpi::tolerant : (flags & cookie::report) == 0) return;
  }
  if ((flags & cookie::uncounted) == 0 && (completion.has_message || failed)) count(flags, failed);
  // The release of a buffer is reported whatever was asked, or the program would never get it back.
  Completions* completions = ((flags & FI_RECV) != 0 ? receive_ : transmit_).completions;
  if (completions == nullptr) return;
  Completions::Entry entry{};
  fill(entry, completion);
  if (completion.released)
    entry.fields.flags = FI_MULTI_RECV | (completion.has_message || failed ? entry.fields.flags : 0);
  entry.failed = failed;
  if (failed) {
    completions->failures.push_back(
        {completion.error, completion.overflow, completion.reason == nullptr ? "" : completion.reason});
    if (completion.reason != nullptr) log_warning(completion.reason);
    if (completion.reason != nullptr && open_mpi_ != OpenMpi::no) warn_once("open mpi", completion.reason);
  }
  completions->push() = entry;
}

void Endpoint::report_loss(const Error& reason) {
  warn_once("open mpi", reason.what());
  complete_rarely({.cookie = FI_MSG | FI_RECV | cookie::uncounted, .error = reason.code()});
}

void Endpoint::on_access(const engine::Access& access) {
  const std::uint64_t direction = access.read ? FI_REMOTE_READ : FI_REMOTE_WRITE;
  if (counts_) count(direction, false);
  const auto* owner = access.region == nullptr ? nullptr : static_cast<Registration*>(access.region->owner);
  Counter* counter = owner == nullptr ? nullptr : owner->counter();
  if (counter != nullptr && (!access.read || access.atomic)) counter->count(false);
  if (!access.has_data || receive_.completions == nullptr) return;
  const std::uint64_t flags = (access.atomic ? FI_ATOMIC : FI_RMA) | direction | FI_REMOTE_CQ_DATA;
  receive_.completions->push() = {{.flags = flags, .len = access.size, .data = access.data},
                                  source_of(access.peer)};
}

}  // namespace sennit::provider
