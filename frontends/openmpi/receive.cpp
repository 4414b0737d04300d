#include "openmpi/waiting.hpp"

namespace sennit::openmpi {
namespace {

void begin(Held& held, const Data& data, int rank, int tag, ompi_communicator_t* comm, bool blocks) {
  const Lock lock;
  held.take(requests->make(data, rank, tag, comm, MCA_PML_REQUEST_RECV)).receive();
  if (blocks) held->insist();
}

void begin(Held& held, const Data& data, ompi_message_t*& handle) {
  const Lock lock;
  const Probed probed = unwrap(handle);
  held.take(requests->make(data, probed.rank, 0, probed.comm, MCA_PML_REQUEST_RECV));
  release(probed.comm);  // The message's hold, which is not the last.
  held->receive(probed.message);
  held->insist();  // It cannot be cancelled.
}

[[gnu::noinline]] int begin_slowly(void* buffer, std::size_t count, ompi_datatype_t* type, int rank, int tag,
                                   ompi_communicator_t* comm, ompi_request_t** handle) {
  Held held;
  begin(held, {buffer, count, type}, rank, tag, comm, false);
  *handle = held.pass();
  return MPI_SUCCESS;
}

/// A sender that has gone needs none.
void send_receipt(sennit_request& receive) {
  sennit_inject(network->endpoint(), receive.peer, &receive, 0,
                receive.value != 0 ? receive.value : receive.tag | own_bit);
}

/// The usual blocking receive, which needs no request of MPI's.
class LoneReceive {
 public:
  static bool suits(const Data& data) {
    return !opal_using_threads() && !tolerant() && !open_ && data.contiguous();
  }
  explicit LoneReceive(const Data& data)
      : place(data.size() == 0 ? static_cast<void*>(&request) : data.start()) {
    open_ = true;
  }
  LoneReceive(const LoneReceive&) = delete;
  LoneReceive& operator=(const LoneReceive&) = delete;
  ~LoneReceive() { open_ = false; }

  /// False if it has taken no message, and a Request must.
  bool wait(int rank, ompi_communicator_t* comm, ompi_status_public_t* status) {
    sennit_status answer = SENNIT_PENDING;
    Wait().until([&] {
      return (answer = sennit_test(&request)) != SENNIT_PENDING ||
             (rank == MPI_ANY_SOURCE && Communicator::of(comm).broken());
    });
    const bool wants_receipt = (request.tag & receipt_bit) != 0;
    if (answer == SENNIT_PENDING || (answer == SENNIT_OK && request.value != 0 && !wants_receipt))
        [[unlikely]] {
      sennit_abort(&request);
      sennit_release(&request);
      return false;
    }
    if (answer != SENNIT_OK && answer != SENNIT_TRUNCATED) [[unlikely]]
      throw Failure{answer == SENNIT_CANCELED ? peer_error() : explain(answer)};
    if (wants_receipt) send_receipt(request);
    if (status != MPI_STATUS_IGNORE) {
      const int source = rank == MPI_ANY_SOURCE ? Communicator::of(comm).rank(request.peer) : rank;
      copy_status({source, static_cast<int>(request.tag), 0, 0, request.size}, status);
    }
    if (answer == SENNIT_TRUNCATED) throw Failure{MPI_ERR_TRUNCATE};
    return true;
  }

  sennit_request& request = network->lone();
  void* const place;

 private:
  static inline bool open_ = false;  ///< Open MPI's progress may come back to a blocking receive.
};

bool receive_alone(const Data& data, int rank, int tag, ompi_communicator_t* comm,
                   ompi_status_public_t* status) {
  if (!LoneReceive::suits(data)) return false;
  const Pattern wanted = Communicator::of(comm).pattern(rank, tag);
  LoneReceive lone(data);
  check(sennit_recv(network->endpoint(), wanted.peer, lone.place, data.size(), wanted.tag, wanted.ignore,
                    &lone.request));
  return lone.wait(rank, comm, status);
}

[[gnu::noinline]] int receive_and_wait(const Data& data, int rank, int tag, ompi_communicator_t* comm,
                                       ompi_status_public_t* status) {
  Held held;
  begin(held, data, rank, tag, comm, true);
  return await(held->req_ompi, status);
}

}  // namespace

/// Memory that is allocated and never touched costs nothing, as when a stream comes instead.
iovec Request::landing() {
  const Data all = data();
  if (all.contiguous()) [[likely]] {
    return {all.size() == 0 ? static_cast<void*>(this) : all.start(), all.size()};
  }
  packed_ = allocate(all.size());
  return {packed_.get(), all.size()};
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

inline Request* Requests::receive_plainly(const Data& data, int rank, int tag, ompi_communicator_t* comm) {
  constexpr unsigned simple = OPAL_DATATYPE_FLAG_PREDEFINED | OPAL_DATATYPE_FLAG_NO_GAPS;
  if (opal_using_threads()) return nullptr;
  const Communicator& ours = Communicator::of(comm);
  sennit_peer* peer = ours.known_peer(rank);
  if (tolerant() || spare_ == nullptr || peer == nullptr || tag == MPI_ANY_TAG ||
      (data.type->super.flags & simple) != simple) [[unlikely]] {
    return nullptr;
  }
  Request& request = *spare_;
  ompi_request_t& handle = request.req_ompi;
  handle.req_status = {rank, tag, MPI_SUCCESS};
  handle.req_complete = REQUEST_PENDING;
  handle.req_state = OMPI_REQUEST_ACTIVE;
  handle.req_persistent = false;
  handle.req_complete_cb = nullptr;
  request.describe(data, rank, tag, comm, MCA_PML_REQUEST_RECV);
  void* place = data.count == 0 ? &request : data.address;
  check(sennit_recv(network->endpoint(), peer, place, data.size(), ours.tag(tag), receipt_bit, &request));
  spare_ = request.next_;
  opal_object_t& holder = *reinterpret_cast<opal_object_t*>(handle.req_mpi_object.comm);
  holder.obj_reference_count = holder.obj_reference_count + 1;
  request.stage_ = Request::Stage::receiving;
  request.wish_ = Request::Wish::unknown;
  request.holds_ = 2;
  request.holds_type_ = false;
  request.plain_ = true;
  return &request;
}

[[gnu::noinline]] void Request::receive_slowly(Communicator& ours, Pattern wanted) {
  if (const auto blocks =
          !data().contiguous() && data().size() > most_packed ? long_blocks(data()) : std::vector<iovec>();
      !blocks.empty()) {
    check(sennit_recv_segments(network->endpoint(), wanted.peer, blocks.data(), blocks.size(), wanted.tag,
                               wanted.ignore, this));
  } else if (unpacks_on_arrival()) {
    check(sennit_recv_through(network->endpoint(), wanted.peer, unpack, data().size(), wanted.tag,
                              wanted.ignore, this));
  } else {
    const iovec place = landing();
    check(sennit_recv(network->endpoint(), wanted.peer, place.iov_base, place.iov_len, wanted.tag,
                      wanted.ignore, this));
  }
  activate(Stage::receiving);
  if (wanted.peer == nullptr && ours.broken()) cancel(peer_error());
}

/// False for data that needs no unpacking, or that the endpoint's own thread could not reach.
bool Request::unpacks_on_arrival() {
  if (data().contiguous()) return false;
  unpacker_ = std::make_unique<Unpacker>(data());
  if (unpacker_->on_device()) unpacker_.reset();
  return unpacker_ != nullptr;
}

void Request::unpack(sennit_request* request, const void* bytes, std::size_t size) noexcept {
  static_cast<Request*>(request->context)->unpacker_->add(static_cast<const char*>(bytes), size);
}

void Request::receive(sennit_message* message) {
  if (unpacks_on_arrival()) {
    check(sennit_message_recv_through(message, unpack, data().size(), this));
  } else {
    const iovec place = landing();
    check(sennit_message_recv(message, place.iov_base, place.iov_len, this));
  }
  req_ompi.req_status.MPI_SOURCE = req_peer;
  activate(Stage::receiving, data().contiguous());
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
  if ((tag & receipt_bit) != 0 || value != 0 || packed_ || unpacker_ || status != SENNIT_OK) [[unlikely]]
    return on_unusual_message();
  finish(MPI_SUCCESS);
}

[[gnu::noinline]] void Request::on_unusual_message() {
  ompi_status_public_t& result = req_ompi.req_status;
  if ((tag & receipt_bit) != 0) {
    send_receipt(*this);
  } else if (value != 0) {
    packed_.reset();
    result._ucount = std::min(Stream::size_of(value), data().size());
    if (Stream::size_of(value) > data().size()) result.MPI_ERROR = MPI_ERR_TRUNCATE;
    return start_stream(Convertor::unpacking, peer);
  }
  if (packed_) Convertor(data(), Convertor::unpacking).unpack(packed_.get(), size);
  if (unpacker_) unpacker_->finish();
  finish(status == SENNIT_OK ? MPI_SUCCESS : MPI_ERR_TRUNCATE);
}

[[gnu::flatten]] int recv(void* buffer, std::size_t count, ompi_datatype_t* type, int rank, int tag,
                          ompi_communicator_t* comm, ompi_status_public_t* status) {
  return receive_alone({buffer, count, type}, rank, tag, comm, status)
             ? MPI_SUCCESS
             : receive_and_wait({buffer, count, type}, rank, tag, comm, status);
}

[[gnu::flatten]] int irecv(void* buffer, std::size_t count, ompi_datatype_t* type, int rank, int tag,
                           ompi_communicator_t* comm, ompi_request_t** handle) {
  Request* request = requests->receive_plainly({buffer, count, type}, rank, tag, comm);
  if (request == nullptr) [[unlikely]]
    return begin_slowly(buffer, count, type, rank, tag, comm, handle);
  *handle = &request->req_ompi;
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
  // A message of this size is no stream.
  if (const Data data(buffer, count, type); LoneReceive::suits(data) && (*message)->count <= most_packed) {
    const Probed probed = unwrap(*message);
    release(probed.comm);
    LoneReceive lone(data);
    check(sennit_message_recv(probed.message, lone.place, data.size(), &lone.request));
    lone.wait(probed.rank, nullptr, status);
    return MPI_SUCCESS;
  }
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
