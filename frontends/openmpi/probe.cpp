#include "openmpi/calls.hpp"

namespace sennit::openmpi {
namespace {

/// Why no message may ever come from this rank.
int obstacle(int rank, ompi_communicator_t* comm) {
#if SENNIT_ULFM
  if (tolerant()) {
    if (ompi_comm_is_revoked(comm)) return MPI_ERR_REVOKED;
    const bool alive = rank == MPI_ANY_SOURCE
                           ? ompi_comm_is_any_source_enabled(comm)
                           : ompi_comm_is_proc_active(comm, rank, OMPI_COMM_IS_INTER(comm));
    return alive ? MPI_SUCCESS : MPI_ERR_PROC_FAILED;
  }
#endif
  return rank == MPI_ANY_SOURCE && Communicator::of(comm).broken() ? peer_error() : MPI_SUCCESS;
}

ompi_message_t* claim(const sennit_request& seen, int source, std::size_t size, ompi_communicator_t* comm) {
  ompi_message_t* message = OBJ_NEW(ompi_message_t);
  if (message == nullptr) throw std::bad_alloc();
  sennit_envelope envelope{.struct_size = sizeof envelope};
  sennit_message* claimed = nullptr;
  const sennit_status status = sennit_probe(network->endpoint(), seen.peer, seen.tag, 0, &envelope, &claimed);
  if (status != SENNIT_OK) release(message);
  // Its sender may have been lost just now.
  if (status == SENNIT_NO_MESSAGE) return nullptr;
  check(status);
  OBJ_RETAIN(comm);
  message->comm = comm;
  message->req_ptr = claimed;
  message->peer = source;
  message->count = size;
  return message;
}

/// With a place for a message, it takes what it finds.
template <bool waits>
bool look(int rank, int tag, ompi_communicator_t* comm, ompi_message_t** message,
          ompi_status_public_t* status) {
  const Lock lock;
  Communicator& ours = Communicator::of(comm);
  const Pattern wanted = ours.pattern(rank, tag);
  sennit_request& seen = network->sight();
  const sennit_status answer =
      sennit_peek(network->endpoint(), wanted.peer, wanted.tag, wanted.ignore, &seen);
  if (answer == SENNIT_NO_MESSAGE || (!waits && network->has_left(answer, wanted.peer)))
    return check(obstacle(rank, comm)), false;
  check(answer);
  const int source = rank == MPI_ANY_SOURCE ? ours.rank(seen.peer) : rank;
  const std::size_t size =
      seen.value != 0 && (seen.tag & receipt_bit) == 0 ? Stream::size_of(seen.value) : seen.size;
  if (message != nullptr) {
    ompi_message_t* claimed = claim(seen, source, size, comm);
    if (claimed == nullptr) return false;
    *message = claimed;
  }
  if (status != MPI_STATUS_IGNORE) *status = {source, static_cast<int>(seen.tag), status->MPI_ERROR, 0, size};
  return true;
}

}  // namespace

int mprobe(int rank, int tag, ompi_communicator_t* comm, ompi_message_t** message,
           ompi_status_public_t* status) {
  // A message that nobody awaits ends no operation, so this looks after every poll.
  for (unsigned polls = 1; !look<true>(rank, tag, comm, message, status); ++polls) {
    if (polls % 32 == 0 || opal_progress_yield_when_idle)
      opal_progress();
    else
      progress(1);
  }
  return MPI_SUCCESS;
}

int improbe(int rank, int tag, ompi_communicator_t* comm, int* found, ompi_message_t** message,
            ompi_status_public_t* status) {
  *found = 0;
  if (message != nullptr) *message = MPI_MESSAGE_NULL;
  *found = look<false>(rank, tag, comm, message, status) ||
           (opal_progress(), look<false>(rank, tag, comm, message, status));
  return MPI_SUCCESS;
}

int probe(int rank, int tag, ompi_communicator_t* comm, ompi_status_public_t* status) {
  return mprobe(rank, tag, comm, nullptr, status);
}

int iprobe(int rank, int tag, ompi_communicator_t* comm, int* found, ompi_status_public_t* status) {
  return improbe(rank, tag, comm, found, nullptr, status);
}

}  // namespace sennit::openmpi
