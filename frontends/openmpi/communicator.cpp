#include "openmpi/communicator.hpp"

#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <memory>

namespace sennit::openmpi {
namespace {

std::unordered_set<std::uint64_t>& session_contexts() {
  static std::unordered_set<std::uint64_t> contexts;
  return contexts;
}

std::uint64_t context_of(const ompi_communicator_t& comm) {
#if OMPI_MAJOR_VERSION == 4
  return std::uint64_t{comm.c_contextid} << 32;
#else
  if (OMPI_COMM_IS_GLOBAL_INDEX(&comm)) return std::uint64_t{comm.c_index} << 32;
  // Its index differs between its ranks. The launcher counts these, and some releases number children below.
  const std::uint64_t child = (comm.c_contextid.cid_sub.u64 * 0x9E3779B97F4A7C15) >> 36;
  return session_bit | ((comm.c_contextid.cid_base ^ child) & max_context) << 32;
#endif
}

}  // namespace

Communicator::Communicator(ompi_communicator_t& comm)
    : context_(context_of(comm)), group_(*comm.c_remote_group) {}

int Communicator::add(ompi_communicator_t* comm) {
  std::unique_ptr<Communicator> made(new Communicator(*comm));
  const Lock lock;
  if ((made->context_ & session_bit) != 0 && !session_contexts().insert(made->context_).second) {
    dprintf(STDERR_FILENO,
            "sennit: a new communicator has the context of an old one. Free that one first.\n");
    return OMPI_ERR_OUT_OF_RESOURCE;
  }
  comm->c_pml_comm = reinterpret_cast<mca_pml_comm_t*>(made.release());
  return OMPI_SUCCESS;
}

int Communicator::remove(ompi_communicator_t* comm) {
  const Lock lock;
  const std::unique_ptr<Communicator> gone(
      reinterpret_cast<Communicator*>(std::exchange(comm->c_pml_comm, nullptr)));
  if (!gone) return OMPI_SUCCESS;
  if ((gone->context_ & session_bit) != 0) session_contexts().erase(gone->context_);
  if (network != nullptr) gone->drop_messages();
  return OMPI_SUCCESS;
}

/// The next communicator with this context must not get them.
void Communicator::drop_messages() const {
  sennit_request& found = network->sight();
  while (sennit_peek(network->endpoint(), nullptr, context_, receipt_bit | partition_bit | UINT32_MAX,
                     &found) == SENNIT_OK) {
    auto* drain = new (std::nothrow) Unattended;
    if (sennit_recv(network->endpoint(), found.peer, nullptr, 0, found.tag, 0, drain) == SENNIT_OK) continue;
    delete drain;
    break;
  }
}

[[gnu::noinline]] sennit_peer* Communicator::find_peer(int rank) {
  peers_.resize(std::max<std::size_t>(peers_.size(), rank + 1));
  return peers_[rank] = network->peer_of(name_of(group_, rank));
}

[[gnu::noinline]] int Communicator::find_rank(sennit_peer* of) {
  last_rank_ = rank_of(network->name_of(of));
  last_sender_ = of;
  return last_rank_;
}

int Communicator::rank_of(Name name) {
  // Most communicators keep the job's own order.
  const auto in_job = static_cast<std::uint32_t>(name);
  if (in_job < static_cast<std::uint32_t>(group_.grp_proc_count) &&
      name_of(group_, static_cast<int>(in_job)) == name)
    return static_cast<int>(in_job);
  for (auto rank = static_cast<int>(ranks_.size()); rank < group_.grp_proc_count; ++rank)
    ranks_.emplace(name_of(group_, rank), rank);
  const auto found = ranks_.find(name);
  return found == ranks_.end() ? MPI_UNDEFINED : found->second;
}

bool Communicator::has_lost() {
  return std::ranges::any_of(network->lost(), [&](Name name) { return rank_of(name) != MPI_UNDEFINED; });
}

}  // namespace sennit::openmpi
