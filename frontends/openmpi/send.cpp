#include <chrono>
#include <span>

#include "openmpi/calls.hpp"

namespace sennit::openmpi {
namespace {

using namespace std::chrono_literals;

/// Programs count on Open MPI to buffer messages of up to this size, though MPI does not promise it.
constexpr std::size_t customary_buffering = 4096;

[[gnu::noinline]] bool pack_now(const Data& data, sennit_peer* peer, std::uint64_t tag) {
  if (data.size() > most_packed) return false;
  Convertor convertor(data, Convertor::packing);
  // Only a device's copy can fail.
  const auto produce = [](void* from, void* room, std::size_t size) {
    static_cast<Convertor*>(from)->pack(room, size);
  };
  return !convertor.on_device() && sennit_try_inject_through(network->endpoint(), peer, produce, &convertor,
                                                             data.size(), tag) == SENNIT_OK;
}

/// True if the message has left, with no request.
bool send_now(const Data& data, int rank, std::uint64_t flags, int tag, ompi_communicator_t* comm) {
  Communicator& ours = Communicator::of(comm);
  if (!data.contiguous()) [[unlikely]]
    return pack_now(data, ours.peer(rank), ours.tag(tag) | flags);
  return sennit_try_inject(network->endpoint(), ours.peer(rank), data.start(), data.size(),
                           ours.tag(tag) | flags) == SENNIT_OK;
}

bool send_now(const Data& data, int rank, int tag, mca_pml_base_send_mode_t mode, ompi_communicator_t* comm) {
  const Lock lock;
  return mode != MCA_PML_BASE_SEND_SYNCHRONOUS && send_now(data, rank, 0, tag, comm);
}

void begin(Held& held, const Data& data, int rank, int tag, mca_pml_base_send_mode_t mode,
           ompi_communicator_t* comm) {
  Lock lock;
  held.take(requests->make(data, rank, tag, comm, MCA_PML_REQUEST_SEND)).mode = mode;
  held->send(lock);
}

void send_buffered(const Data& data, int rank, int tag, ompi_communicator_t* comm) {
  Held held;
  if (data.size() <= customary_buffering)
    return begin(held, data, rank, tag, MCA_PML_BASE_SEND_BUFFERED, comm);
  Attached attached;
  // A try that fails makes progress, which may free room.
  for (int tries = 0; tries < 2 && !attached; ++tries)
    attached.reset(mca_pml_base_bsend_request_alloc_buf(data.size()));
  if (!attached) throw Failure{MPI_ERR_BUFFER};
  const Data room(attached.get(), data.size(), MPI_BYTE);
  if (!data.contiguous()) Convertor(data, Convertor::packing).pack(room.address, room.count);
  Lock lock;
  if (data.contiguous()) copy(lock, data, room);
  held.take(requests->make(room, rank, tag, comm, MCA_PML_REQUEST_SEND)).mode = MCA_PML_BASE_SEND_STANDARD;
  held->attached = std::move(attached);
  held->send(lock);
}

/// It waits a little, which slows a sender that its receiver cannot follow, and then lets a copy go on alone.
int send_small(const Data& data, int rank, int tag, ompi_communicator_t* comm) {
  Held held;
  begin(held, data, rank, tag, MCA_PML_BASE_SEND_BUFFERED, comm);
  const auto start = std::chrono::steady_clock::now();
  while (!REQUEST_COMPLETE(&held->req_ompi)) {
    keep_waiting();
    const Lock lock;
    if (std::chrono::steady_clock::now() - start > (requests->abandoned() == 0 ? 2000us : 10us) &&
        !REQUEST_COMPLETE(&held->req_ompi) && network->connected(Communicator::of(comm).peer(rank))) {
      return MPI_SUCCESS;
    }
  }
  return await(held->req_ompi, MPI_STATUS_IGNORE);
}

[[gnu::noinline]] int send_slowly(const Data& data, int rank, int tag, mca_pml_base_send_mode_t mode,
                                  ompi_communicator_t* comm) {
  if (mode == MCA_PML_BASE_SEND_BUFFERED) return send_buffered(data, rank, tag, comm), MPI_SUCCESS;
  if (mode != MCA_PML_BASE_SEND_SYNCHRONOUS && data.size() <= customary_buffering && !tolerant())
    return send_small(data, rank, tag, comm);
  Held held;
  begin(held, data, rank, tag, mode, comm);
  return await(held->req_ompi, MPI_STATUS_IGNORE);
}

[[gnu::noinline]] ompi_request_t* isend_slowly(const Data& data, int rank, int tag,
                                               mca_pml_base_send_mode_t mode, ompi_communicator_t* comm) {
  if (mode == MCA_PML_BASE_SEND_BUFFERED) return send_buffered(data, rank, tag, comm), &ompi_request_empty;
  Held held;
  begin(held, data, rank, tag, mode, comm);
  return held.pass();
}

void start_send(Request& request) {
  ompi_request_t& handle = request.req_ompi;
  ompi_communicator_t* comm = handle.req_mpi_object.comm;
  if (!send_now(request.data(), request.req_peer, request.req_tag, request.mode, comm)) {
    if (request.mode != MCA_PML_BASE_SEND_BUFFERED) {
      Lock lock;
      return request.send(lock);
    }
    send_buffered(request.data(), request.req_peer, request.req_tag, comm);
  }
  handle.req_status = {ompi_comm_rank(comm), request.req_tag, MPI_SUCCESS, 0, request.data().size()};
  handle.req_state = OMPI_REQUEST_ACTIVE;
  ompi_request_complete(&handle, false);
}

}  // namespace

/// This takes one round trip, where a send until its match takes two, and the bytes are there for the
/// receive. A receipt with no number does not say which message it is for, so only one such may be awaited.
bool Request::send_for_receipt(Lock& lock, const Data& all) {
  static std::uint32_t numbers = 0;
  if (tolerant() || !all.contiguous()) return false;
  ompi_communicator_t* comm = req_ompi.req_mpi_object.comm;
  Communicator& ours = Communicator::of(comm);
  const Request* last = ours.last_for_receipt;
  const std::uint64_t wanting = ours.tag(req_tag) | receipt_bit;
  std::uint64_t receipt = wanting | own_bit;
  receiver_ = ours.peer(req_peer);
  if ((last == nullptr || last->stage_ != Stage::awaiting_receipt) &&
      send_now(all, req_peer, receipt_bit, req_tag, comm)) {
    ours.last_for_receipt = this;
  } else if (all.size() <= customary_buffering) {
    receipt = numbered_receipt | numbers++;
    send_unattended(lock, receiver_, {all.start(), all.size()}, wanting, receipt);
  } else {
    return false;
  }
  check(sennit_recv(network->endpoint(), receiver_, this, 0, receipt, 0, this));
  activate(Stage::awaiting_receipt, true);
  return true;
}

void Request::send(Lock& lock) {
  const Data all = data();
  ompi_communicator_t* comm = req_ompi.req_mpi_object.comm;
  req_ompi.req_status = {ompi_comm_rank(comm), req_tag, MPI_SUCCESS, 0, all.size()};
  if (mode == MCA_PML_BASE_SEND_SYNCHRONOUS && send_for_receipt(lock, all)) return;
  if (all.contiguous()) {
    const iovec whole{all.start(), all.size()};
    return post_send(lock, &whole, 1);
  }
  if (all.size() <= most_packed) {
    packed_ = pack(all);
    const iovec whole{packed_.get(), all.size()};
    return post_send(lock, &whole, 1);
  }
  const std::vector<iovec> blocks = long_blocks(all);
  post_send(lock, blocks.data(), blocks.size(), blocks.empty() ? Stream::announce(all.size()) : 0);
}

void Request::post_send(Lock& lock, const iovec* segments, std::size_t count, std::uint64_t announcement) {
  Communicator& ours = Communicator::of(req_ompi.req_mpi_object.comm);
  receiver_ = ours.peer(req_peer);
  const bool until_matched = mode == MCA_PML_BASE_SEND_SYNCHRONOUS || announcement != 0;
  const sennit_outgoing message{sizeof message,
                                segments,
                                count,
                                ours.tag(req_tag),
                                announcement,
                                until_matched ? SENNIT_UNTIL_MATCHED : SENNIT_UNTIL_SENT,
                                mode == MCA_PML_BASE_SEND_BUFFERED && !packed_};
  post_patiently(lock, [&] { return sennit_send_segments(network->endpoint(), receiver_, &message, this); });
  value = announcement;
  if (data().size() <= customary_buffering)
    requests->queued_sends_.store(requests->queued_sends() + 1, std::memory_order_relaxed);
  activate(announcement != 0 ? Stage::announcing : Stage::sending,
           announcement == 0 && !packed_ && !attached);
}

[[gnu::flatten]] int send(const void* buffer, std::size_t count, ompi_datatype_t* type, int rank, int tag,
                          mca_pml_base_send_mode_t mode, ompi_communicator_t* comm) {
  return send_now({buffer, count, type}, rank, tag, mode, comm)
             ? MPI_SUCCESS
             : send_slowly({buffer, count, type}, rank, tag, mode, comm);
}

[[gnu::flatten]] int isend(const void* buffer, std::size_t count, ompi_datatype_t* type, int rank, int tag,
                           mca_pml_base_send_mode_t mode, ompi_communicator_t* comm,
                           ompi_request_t** handle) {
  *handle = send_now({buffer, count, type}, rank, tag, mode, comm)
                ? &ompi_request_empty
                : isend_slowly({buffer, count, type}, rank, tag, mode, comm);
  return MPI_SUCCESS;
}

int isend_init(const void* buffer, std::size_t count, ompi_datatype_t* type, int rank, int tag,
               mca_pml_base_send_mode_t mode, ompi_communicator_t* comm, ompi_request_t** handle) {
  const Lock lock;
  Request& request = requests->make({buffer, count, type}, rank, tag, comm, MCA_PML_REQUEST_SEND, true);
  request.mode = mode;
  request.req_ompi.req_status = ompi_status_empty;
  *handle = &request.req_ompi;
  return MPI_SUCCESS;
}

int start(std::size_t count, ompi_request_t** handles) {
  for (ompi_request_t* handle : std::span(handles, count)) {
    if (handle == nullptr || handle->req_type != OMPI_REQUEST_PML) continue;
    Request& request = Request::of(handle);
    if (request.req_type == MCA_PML_REQUEST_SEND) {
      start_send(request);
    } else {
      const Lock lock;
      request.receive();
    }
  }
  return MPI_SUCCESS;
}

}  // namespace sennit::openmpi
