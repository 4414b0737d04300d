#include "openmpi/waiting.hpp"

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

/// Most programs receive each message before they probe for the next.
ompi_message_t* spare_handle = nullptr;

ompi_message_t* wrap(sennit_message* claimed, int source, std::size_t size, ompi_communicator_t* comm) {
  ompi_message_t* message =
      spare_handle != nullptr ? std::exchange(spare_handle, nullptr) : OBJ_NEW(ompi_message_t);
  if (message == nullptr) {
    sennit_message_give_back(claimed);
    throw std::bad_alloc();
  }
  OBJ_RETAIN(comm);
  message->comm = comm;
  message->req_ptr = claimed;
  message->peer = source;
  message->count = size;
  return message;
}

sennit_status peek(const Pattern& wanted, sennit_envelope& envelope) {
  sennit_request& seen = network->sight();
  const sennit_status answer =
      sennit_peek(network->endpoint(), wanted.peer, wanted.tag, wanted.ignore, &seen);
  envelope = {sizeof envelope, seen.peer, seen.tag, seen.size, seen.value};
  return answer;
}

/// With a place for a message, it takes what it finds.
template <bool waits>
bool look(int rank, int tag, ompi_communicator_t* comm, ompi_message_t** message,
          ompi_status_public_t* status) {
  const Lock lock;
  Communicator& ours = Communicator::of(comm);
  const Pattern wanted = ours.pattern(rank, tag);
  sennit_envelope seen{.struct_size = sizeof seen};
  sennit_message* claimed = nullptr;
  const sennit_status answer = message == nullptr ? peek(wanted, seen)
                                                  : sennit_probe(network->endpoint(), wanted.peer, wanted.tag,
                                                                 wanted.ignore, &seen, &claimed);
  if (answer == SENNIT_NO_MESSAGE || (!waits && network->has_left(answer, wanted.peer)))
    return check(obstacle(rank, comm)), false;
  check(answer);
  const int source = rank == MPI_ANY_SOURCE ? ours.rank(seen.peer) : rank;
  const std::size_t size =
      seen.value != 0 && (seen.tag & receipt_bit) == 0 ? Stream::size_of(seen.value) : seen.size;
  if (message != nullptr) *message = wrap(claimed, source, size, comm);
  copy_status({source, static_cast<int>(seen.tag), 0, 0, size}, status);
  return true;
}

}  // namespace

Probed unwrap(ompi_message_t*& handle) {
  ompi_message_t& message = *std::exchange(handle, MPI_MESSAGE_NULL);
  const Probed probed{static_cast<sennit_message*>(message.req_ptr), message.peer, message.comm};
  if (const int index = std::exchange(message.m_f_to_c_index, MPI_UNDEFINED); index != MPI_UNDEFINED)
    opal_pointer_array_set_item(&ompi_message_f_to_c_table, index, nullptr);
  if (ompi_message_t* older = std::exchange(spare_handle, &message)) release(older);
  return probed;
}

int mprobe(int rank, int tag, ompi_communicator_t* comm, ompi_message_t** message,
           ompi_status_public_t* status) {
  const auto found = [&] { return look<true>(rank, tag, comm, message, status); };
  if (opal_using_threads()) {
    while (!found()) opal_progress();
  } else {
    Wait().until(found);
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
