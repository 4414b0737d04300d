#include "openmpi/network.hpp"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <string>

namespace sennit::openmpi {
namespace {

/// With sessions, a job may start MPI again, and its processes may have kept each other's old addresses.
unsigned starts = 0;

std::string key_for(bool own_job) { return "sennit.address." + std::to_string(own_job ? starts : 1); }

void publish(std::string key, const char* address) {
  int result = 0;
#if OMPI_MAJOR_VERSION == 4
  OPAL_MODEX_SEND_STRING(result, OPAL_PMIX_GLOBAL, key.data(), address, std::strlen(address) + 1);
#else
  OPAL_MODEX_SEND_STRING(result, PMIX_GLOBAL, key.data(), address, std::strlen(address) + 1);
#endif
  if (result != 0) throw Failure{OMPI_ERROR};
}

std::string look_up(Name name) {
  opal_process_name_t process{static_cast<opal_jobid_t>(name >> 32), static_cast<opal_vpid_t>(name)};
  const std::string key = key_for(process.jobid == OMPI_PROC_MY_NAME->jobid);
  int result = 0;
  std::uint8_t* bytes = nullptr;
  std::size_t size = 0;
  OPAL_MODEX_RECV_STRING(result, key.c_str(), &process, &bytes, &size);
  const std::unique_ptr<char, decltype(&std::free)> text(reinterpret_cast<char*>(bytes), std::free);
  if (result == 0 && size > 0) return {text.get(), size - 1};
  dprintf(STDERR_FILENO,
          "sennit: the launcher has no address of rank %u. Start every job that takes part with `sennit "
          "run`, and with the same Open MPI.\n",
          process.vpid);
  throw Failure{peer_error()};
}

sennit_peer_info query(sennit_endpoint* endpoint, sennit_peer* peer) {
  sennit_peer_info info{.struct_size = sizeof info};
  check(sennit_peer_query(endpoint, peer, &info));
  return info;
}

}  // namespace

[[gnu::noinline]] int explain(sennit_status status) noexcept {
  // Every request with a lost peer fails for the same reason.
  static std::size_t last = 0;
  const std::size_t said = std::hash<std::string_view>()(sennit_last_error());
  if (std::exchange(last, said) != said) dprintf(STDERR_FILENO, "sennit: %s\n", sennit_last_error());
  switch (status) {
    case SENNIT_UNREACHABLE:
    case SENNIT_PEER_LOST:
      return peer_error();
    case SENNIT_BAD_KEY:
    case SENNIT_OUT_OF_RANGE:
      return MPI_ERR_RMA_RANGE;
    case SENNIT_INVALID_ARGUMENT:
      return MPI_ERR_ARG;
    case SENNIT_EXHAUSTED:
      return MPI_ERR_NO_MEM;
    default:
      return MPI_ERR_OTHER;
  }
}

void send_unattended(Lock& lock, sennit_peer* to, iovec bytes, std::uint64_t tag, std::uint64_t value) {
  const sennit_outgoing message{sizeof message, &bytes, 1, tag, value, SENNIT_UNTIL_SENT, 1};
  auto leaving = std::make_unique<Unattended>();
  post_patiently(lock,
                 [&] { return sennit_send_segments(network->endpoint(), to, &message, leaving.get()); });
  std::ignore = leaving.release();
}

Network::Network(void (*on_lost)()) : on_lost_(on_lost) {
  const std::string rank = std::to_string(OMPI_PROC_MY_NAME->vpid);
  const Name name = openmpi::name_of(*OMPI_PROC_MY_NAME);
  const std::string neighbours =
      std::to_string(std::clamp<std::int64_t>(opal_process_info.num_local_peers, 0, 16384));
  const std::array<const char*, 3> settings{"host_peers", neighbours.c_str()};
  const sennit_options options{
      .struct_size = sizeof options,
      .flags = SENNIT_MANUAL_PROGRESS,
      .name = rank.c_str(),
      .features = name,
      .settings = std::getenv("FI_SENNIT_HOST_PEERS") == nullptr ? settings.data() : nullptr};
  check(sennit_open(&options, &endpoint_));
  try {
    ++starts;
    publish(key_for(true), sennit_address(endpoint_));
    if (starts > 1) publish(key_for(false), sennit_address(endpoint_));
    check(sennit_next_event(endpoint_, this));
  } catch (...) {
    sennit_endpoint_free(endpoint_);
    throw;
  }
}

Network::~Network() {
  sennit_release(&sight_);
  sennit_release(&lone_);
  for (const auto& [known, name] : names_) sennit_peer_release(endpoint_, known);
  sennit_endpoint_free(endpoint_);
}

sennit_peer* Network::peer_of(Name name) {
  if (const auto known = peers_.find(name); known != peers_.end()) return known->second;
  const bool self = name == openmpi::name_of(*OMPI_PROC_MY_NAME);
  sennit_peer* found = nullptr;
  check(sennit_peer_at(endpoint_, self ? sennit_address(endpoint_) : look_up(name).c_str(), &found));
  if (!names_.emplace(found, name).second) sennit_peer_release(endpoint_, found);
  return peers_[name] = found;
}

Name Network::name_of(sennit_peer* of) {
  if (const auto known = names_.find(of); known != names_.end()) return known->second;
  const Name name = names_[of] = query(endpoint_, of).features;
  sennit_peer_hold(endpoint_, of);
  peers_.emplace(name, of);
  return name;
}

void Network::await_connection(Lock& lock, sennit_peer* to) {
  // A look for a message that never comes starts the connection, and tells if that fails.
  while (!connected(to)) {
    const sennit_status answer = sennit_peek(endpoint_, to, UINT64_MAX, 0, &sight_);
    if (answer != SENNIT_NO_MESSAGE) check(answer);
    lock.pause();
  }
}

bool Network::meet_neighbour(Name name) {
  sennit_request dial = SENNIT_REQUEST_INIT;
  const std::unique_ptr<sennit_request, decltype(&sennit_release)> releaser(&dial, sennit_release);
  if (sennit_connect(endpoint_, look_up(name).c_str(), SENNIT_FOREVER, &dial) != SENNIT_OK ||
      sennit_wait(&dial, SENNIT_FOREVER) != SENNIT_OK) {
    return false;
  }
  name_of(dial.peer);
  return link(dial.peer) == "shm";
}

std::string_view Network::link(sennit_peer* to) const { return query(endpoint_, to).link; }

void Network::on_end() noexcept {
  if (status != SENNIT_OK) return;
  try {
    const Name name = name_of(peer);
    // Under fault tolerance, the launcher decides who has failed.
    if (value == SENNIT_LOST && sennit_peer_left(endpoint_, peer) == 0 && !tolerant()) {
      explain(sennit_peer_status(endpoint_, peer));
      lost_.insert(name);
      on_lost_();
    }
  } catch (...) {
    // Only memory can have run out. Requests that name the peer still fail.
  }
  sennit_next_event(endpoint_, this);
}

}  // namespace sennit::openmpi
