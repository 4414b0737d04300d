// The component that carries Open MPI's point-to-point messages, and with them its collectives.
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <climits>
#include <cstdio>
#include <span>

#include "openmpi/calls.hpp"
#include "openmpi/variables.hpp"

namespace sennit::openmpi {
namespace {

/// As Open MPI's own shared memory does, MPI_Init joins the ranks of a host. Each dials half of the others,
/// where at first use both ends of a pair would look the other up and dial it.
void meet_neighbours(std::span<ompi_proc_t*> procs) {
  const Name own = name_of(*OMPI_PROC_MY_NAME);
  std::vector<Name> names{own};
  for (const ompi_proc_t* proc : procs) {
    const Name name = name_of(proc->super.proc_name);
    if (OPAL_PROC_ON_LOCAL_NODE(proc->super.proc_flags) && name >> 32 == own >> 32 && name != own)
      names.push_back(name);
  }
  // Each connection takes a descriptor, which a rank that does not need it may lack.
  if (std::ssize(names) > sysconf(_SC_OPEN_MAX) / 4) return;
  std::ranges::sort(names, {}, [&](Name name) { return name - own; });
  const Lock lock;
  for (std::size_t step = 1; 2 * step <= names.size(); ++step) {
    if ((2 * step < names.size() || own < names[step]) && !network->meet_neighbour(names[step])) return;
  }
}

int add_procs(ompi_proc_t** procs, std::size_t count) {
  if (count == 0) return OMPI_SUCCESS;
  if (const int result = mca_pml_base_pml_check_selected("sennit", procs, count); result != OMPI_SUCCESS) {
    dprintf(STDERR_FILENO, "sennit: %s\n", uneven_hosts);
    return result;
  }
  if (ompi_mpi_state == OMPI_MPI_STATE_INIT_STARTED) meet_neighbours({procs, count});
  if (tolerant()) {
    opal_bitmap_t reachable;
    OBJ_CONSTRUCT(&reachable, opal_bitmap_t);
    int result = opal_bitmap_init(&reachable, static_cast<int>(count));
    if (result == OMPI_SUCCESS) result = mca_bml.bml_add_procs(count, procs, &reachable);
    OBJ_DESTRUCT(&reachable);
    return result;
  }
  return OMPI_SUCCESS;
}

int del_procs(ompi_proc_t** procs, std::size_t count) {
  return tolerant() ? mca_bml.bml_del_procs(count, procs) : OMPI_SUCCESS;
}

#if OMPI_MAJOR_VERSION >= 5
/// The last MPI_Session_finalize waits for no other rank, as MPI_Finalize does, so the receivers of the sends
/// that go on alone may still be computing.
void finish_sends(void* /*context*/) noexcept {
  if (ompi_mpi_state == OMPI_MPI_STATE_FINALIZE_PAST_COMM_SELF_DESTRUCT) return;
  using Clock = std::chrono::steady_clock;
  Clock::time_point remark = Clock::now() + std::chrono::minutes(1);
  while (requests->abandoned() > 0) {
    keep_waiting();
    if (Clock::now() < remark) continue;
    remark = Clock::time_point::max();
    dprintf(STDERR_FILENO, "sennit: MPI_Session_finalize waits until %zu messages of rank %u are received.\n",
            requests->abandoned(), OMPI_PROC_MY_NAME->vpid);
  }
}
#endif

int enable(bool /*enable*/) {
#if OMPI_MAJOR_VERSION >= 5
  // From here, it runs while communicators and requests still work.
  opal_finalize_append_cleanup(finish_sends, "finish_sends", nullptr);
  take_over_partitions();
#endif
  return OMPI_SUCCESS;
}

#if SENNIT_ULFM
/// Open MPI then cancels its requests, with the error.
int revoke(ompi_communicator_t* comm, bool collectives_only) {
  if (OMPI_COMM_IS_INTER(comm)) revoke(comm->c_local_comm, collectives_only);
  comm->coll_revoked = true;
  if (collectives_only) return OMPI_SUCCESS;
  comm->comm_revoked = true;
  revoke_partitions(comm);
  return OMPI_SUCCESS;
}
#endif

mca_pml_base_module_t pml_module {
  .pml_add_procs = entry<add_procs>, .pml_del_procs = del_procs, .pml_enable = enable,
  .pml_progress = [] { return progress(1); }, .pml_add_comm = entry<Communicator::add>,
  .pml_del_comm = entry<Communicator::remove>,
#if SENNIT_ULFM
  .pml_revoke_comm = revoke,
#endif
  .pml_irecv_init = entry<irecv_init>, .pml_irecv = entry<irecv>, .pml_recv = entry<recv>,
  .pml_isend_init = entry<isend_init>, .pml_isend = entry<isend>, .pml_send = entry<send>,
  .pml_iprobe = entry<iprobe>, .pml_probe = entry<probe>, .pml_start = entry<start>,
  .pml_improbe = entry<improbe>, .pml_mprobe = entry<mprobe>, .pml_imrecv = entry<imrecv>,
  .pml_mrecv = entry<mrecv>,
  .pml_dump = [](ompi_communicator_t* /*comm*/, int /*verbose*/) -> int { return OMPI_SUCCESS; },
  .pml_max_contextid = max_context, .pml_max_tag = INT_MAX,
#if OMPI_MAJOR_VERSION >= 5
  .pml_flags = MCA_PML_BASE_FLAG_SUPPORTS_EXT_CID,
#endif
};

mca_pml_base_module_t* open_pml(int* priority, bool progress_threads, bool mpi_threads) noexcept try {
  // Revocation, agreement and the failure detector send through a BTL.
  if (tolerant()) check(mca_bml_base_init(progress_threads, mpi_threads));
  auto pool = std::make_unique<Requests>();
  network = new Network([] { requests->fail_wildcards(); });
  requests = pool.release();
  take_over_waits();
  *priority = 100;
  return &pml_module;
} catch (...) {
  return nullptr;
}

int close_pml() {
  const Lock lock;
  if (network == nullptr) return OMPI_SUCCESS;
  give_waits_back();
  requests->detach_sends();
  delete std::exchange(network, nullptr);
  delete std::exchange(requests, nullptr);
  return OMPI_SUCCESS;
}

}  // namespace
}  // namespace sennit::openmpi

extern "C" {
[[gnu::visibility("default")]] mca_pml_base_component_t mca_pml_sennit_component{
    .pmlm_version = SENNIT_COMPONENT("pml", 2, OMPI_MAJOR_VERSION - 4),
    .pmlm_init = sennit::openmpi::open_pml,
    .pmlm_finalize = sennit::openmpi::close_pml};
}
