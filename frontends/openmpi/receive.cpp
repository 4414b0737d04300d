#include "openmpi/calls.hpp"

namespace sennit::openmpi {
namespace {

void begin(Held& held, const Data& data, int rank, int tag, ompi_communicator_t* comm, bool blocks) {
  const Lock lock;
  held.take(requests->make(data, rank, tag, comm, MCA_PML_REQUEST_RECV)).receive();
  if (blocks) held->insist();
}

void begin(Held& held, const Data& data, ompi_message_t*& handle) {
  ompi_message_t& message = *std::exchange(handle, MPI_MESSAGE_NULL);
  ompi_communicator_t* comm = message.comm;
  auto* matched = static_cast<sennit_message*>(message.req_ptr);
  const int rank = message.peer;
  if (message.m_f_to_c_index != MPI_UNDEFINED)
    opal_pointer_array_set_item(&ompi_message_f_to_c_table, message.m_f_to_c_index, nullptr);
  release(&message);
  const Lock lock;
  held.take(requests->make(data, rank, 0, comm, MCA_PML_REQUEST_RECV));
  release(comm);  // The message's hold, which is not the last.
  held->receive(matched);
  held->insist();  // It cannot be cancelled.
}

}  // namespace

/// Memory that is allocated and never touched costs nothing, as when a stream comes instead.
iovec Request::landing() {
  const Data all = data();
  capacity_ = all.size();
  value = 0;
  if (all.contiguous()) [[likely]] {
    return {capacity_ == 0 ? static_cast<void*>(this) : all.start(), capacity_};
  }
  packed_ = allocate(capacity_);
  return {packed_.get(), capacity_};
}

void Request::receive() {
  Communicator& ours = Communicator::of(req_ompi.req_mpi_object.comm);
  const Pattern wanted = ours.pattern(req_peer, req_tag);
  req_ompi.req_status.MPI_SOURCE = req_peer;
  req_ompi.req_status._ucount = 0;
  if (wanted.peer == nullptr || !data().contiguous()) [[unlikely]]
    return receive_slowly(ours, wanted);
  const iovec place = landing();
  check(sennit_recv(network->endpoint(), wanted.peer, place.iov_base, place.iov_len, wanted.tag,
                    wanted.ignore, this));
  activate(Stage::receiving, true);
}

[[gnu::noinline]] void Request::receive_slowly(Communicator& ours, Pattern wanted) {
  if (data().contiguous() || data().size() <= most_packed || !receive_in_blocks(wanted)) {
    const iovec place = landing();
    check(sennit_recv(network->endpoint(), wanted.peer, place.iov_base, place.iov_len, wanted.tag,
                      wanted.ignore, this));
  }
  activate(Stage::receiving);
  if (wanted.peer == nullptr && ours.broken()) cancel(peer_error());
}

bool Request::receive_in_blocks(const Pattern& wanted) {
  const std::vector<iovec> blocks = long_blocks(data());
  if (blocks.empty()) return false;
  capacity_ = data().size();
  value = 0;
  check(sennit_recv_segments(network->endpoint(), wanted.peer, blocks.data(), blocks.size(), wanted.tag,
                             wanted.ignore, this));
  return true;
}

void Request::receive(sennit_message* message) {
  const iovec place = landing();
  check(sennit_message_recv(message, place.iov_base, place.iov_len, this));
  req_ompi.req_status.MPI_SOURCE = req_peer;
  activate(Stage::receiving, !packed_);
}

void Request::on_received() {
  ompi_status_public_t& result = req_ompi.req_status;
  if (req_peer == MPI_ANY_SOURCE) {
    // The world is gone if the program has finalised with this receive open.
    const ompi_communicator_t* comm = req_ompi.req_mpi_object.comm;
    if (comm->c_pml_comm != nullptr) result.MPI_SOURCE = Communicator::of(comm).rank(peer);
  }
  result.MPI_TAG = static_cast<int>(tag);
  result.MPI_ERROR = MPI_SUCCESS;  // Fault tolerance may have doubted that it would come.
  result._ucount = size;
  if ((tag & receipt_bit) != 0 || value != 0 || packed_ || status != SENNIT_OK) [[unlikely]]
    return on_unusual_message();
  finish(MPI_SUCCESS);
}

[[gnu::noinline]] void Request::on_unusual_message() {
  ompi_status_public_t& result = req_ompi.req_status;
  // A sender that has gone needs no receipt.
  if ((tag & receipt_bit) != 0) {
    sennit_inject(network->endpoint(), peer, this, 0, value != 0 ? value : tag | own_bit);
  } else if (value != 0) {
    packed_.reset();
    result._ucount = std::min(Stream::size_of(value), capacity_);
    if (Stream::size_of(value) > capacity_) result.MPI_ERROR = MPI_ERR_TRUNCATE;
    return start_stream(Convertor::unpacking, peer);
  }
  if (packed_) Convertor(data(), Convertor::unpacking).unpack(packed_.get(), size);
  finish(status == SENNIT_OK ? MPI_SUCCESS : MPI_ERR_TRUNCATE);
}

[[gnu::flatten]] int recv(void* buffer, std::size_t count, ompi_datatype_t* type, int rank, int tag,
                          ompi_communicator_t* comm, ompi_status_public_t* status) {
  Held held;
  begin(held, {buffer, count, type}, rank, tag, comm, true);
  return await(held->req_ompi, status);
}

[[gnu::flatten]] int irecv(void* buffer, std::size_t count, ompi_datatype_t* type, int rank, int tag,
                           ompi_communicator_t* comm, ompi_request_t** handle) {
  Held held;
  begin(held, {buffer, count, type}, rank, tag, comm, false);
  *handle = held.pass();
  return MPI_SUCCESS;
}

int irecv_init(void* buffer, std::size_t count, ompi_datatype_t* type, int rank, int tag,
               ompi_communicator_t* comm, ompi_request_t** handle) {
  const Lock lock;
  *handle = &requests->make({buffer, count, type}, rank, tag, comm, MCA_PML_REQUEST_RECV, true).req_ompi;
  (*handle)->req_status = ompi_status_empty;
  return MPI_SUCCESS;
}

int mrecv(void* buffer, std::size_t count, ompi_datatype_t* type, ompi_message_t** message,
          ompi_status_public_t* status) {
  Held held;
  begin(held, {buffer, count, type}, *message);
  return await(held->req_ompi, status);
}

int imrecv(void* buffer, std::size_t count, ompi_datatype_t* type, ompi_message_t** message,
           ompi_request_t** handle) {
  Held held;
  begin(held, {buffer, count, type}, *message);
  *handle = held.pass();
  return MPI_SUCCESS;
}

}  // namespace sennit::openmpi
