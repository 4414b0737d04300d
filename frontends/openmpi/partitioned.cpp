// Partitioned sends and receives. When a send is made, it tells its terms to the receive that matches. Each
// of the sender's partitions is then one message, whatever the receiver's are.
#include <algorithm>
#include <climits>
#include <optional>
#include <span>

#include "openmpi/calls.hpp"

#if OMPI_MAJOR_VERSION >= 5
namespace sennit::openmpi {
namespace {

struct Terms {
  std::uint64_t first_tag;
  std::uint64_t partitions;
  std::uint64_t size;  ///< Of each.
};

/// What a program holds. Every call needs the lock.
class Partitioned : public ompi_request_t {
 public:
  /// `first` is the first partition.
  Partitioned(const Data& first, std::size_t partitions, int rank, ompi_communicator_t* comm)
      : ompi_request_t(),
        first_(first),
        partitions_(partitions),
        peer_(rank == MPI_PROC_NULL ? nullptr : Communicator::of(comm).peer(rank)) {
    OBJ_CONSTRUCT(static_cast<ompi_request_t*>(this), ompi_request_t);
    OMPI_REQUEST_INIT(this, true)
    req_type = OMPI_REQUEST_PART;
    req_status = ompi_status_empty;
    req_mpi_object.comm = comm;
    OBJ_RETAIN(comm);
    OBJ_RETAIN(first.type);
  }
  Partitioned(const Partitioned&) = delete;
  Partitioned& operator=(const Partitioned&) = delete;
  /// Outside the lock.
  virtual ~Partitioned() {
    release(first_.type);
    release(req_mpi_object.comm);
    OMPI_REQUEST_FINI(this)
  }

  void start() {
    req_complete = REQUEST_PENDING;
    req_state = OMPI_REQUEST_ACTIVE;
    req_status = ompi_status_empty;
    open_ = 1;
    on_start();
  }
  [[nodiscard]] bool active() const { return open_ > 0; }
  void check_range(std::size_t first, std::size_t last) const {
    if (first > last || last >= partitions_) throw Failure{MPI_ERR_ARG};
  }

 protected:
  virtual void on_start() = 0;

  /// One of the things that it waits for has ended.
  void count_down(int error = MPI_SUCCESS) {
    if (req_status.MPI_ERROR == MPI_SUCCESS) req_status.MPI_ERROR = error;
    if (--open_ == 0) ompi_request_complete(this, true);
  }

  const Data first_;
  const std::size_t partitions_;
  sennit_peer* const peer_;  ///< Null for MPI_PROC_NULL.
  std::size_t open_ = 0;
};

class PartitionedSend final : public Partitioned {
 public:
  using Partitioned::Partitioned;

  void tell_terms(Lock& lock, int tag) {
    static std::uint64_t numbers = 0;
    first_tag_ = own_bit | partition_bit | std::exchange(numbers, numbers + partitions_);
    if (peer_ == nullptr) return;
    Terms terms{first_tag_, partitions_, first_.size()};
    const iovec whole{&terms, sizeof terms};
    const sennit_outgoing message{
        sizeof message,    &whole, 1, Communicator::of(req_mpi_object.comm).tag(tag) | partition_bit, 0,
        SENNIT_UNTIL_SENT, 1};
    auto leaving = std::make_unique<Unattended>();
    post_patiently(lock,
                   [&] { return sennit_send_segments(network->endpoint(), peer_, &message, leaving.get()); });
    std::ignore = leaving.release();
  }

  void send(Lock& lock, std::size_t partition) {
    if (!active() || ready_[partition]) throw Failure{MPI_ERR_REQUEST};
    ready_[partition] = true;
    try {
      if (peer_ != nullptr && !post(lock, partition)) return;
    } catch (...) {
      count_down(current_failure());
      throw;
    }
    count_down();
  }

 private:
  struct Piece final : Operation {
    void on_end() noexcept override {
      const std::unique_ptr<Piece> self(this);
      whole->count_down(result_of(*this));
    }
    PartitionedSend* whole = nullptr;
    Bytes packed;
  };

  void on_start() override {
    ready_.assign(partitions_, false);
    open_ += partitions_;
    count_down();
  }

  /// True if it has left within the call.
  bool post(Lock& lock, std::size_t partition) {
    const std::ptrdiff_t extent = first_.type->super.ub - first_.type->super.lb;
    Data data = first_;
    data.address = reinterpret_cast<void*>(reinterpret_cast<std::uintptr_t>(data.address) +
                                           partition * data.count * extent);
    Bytes packed = data.contiguous() ? nullptr : pack(data);
    const iovec bytes{packed ? packed.get() : data.start(), data.size()};
    const sennit_outgoing message{sizeof message, &bytes, 1, first_tag_ + partition, 0, SENNIT_UNTIL_SENT};
    if (sennit_try_inject(network->endpoint(), peer_, bytes.iov_base, bytes.iov_len, message.tag) ==
        SENNIT_OK)
      return true;
    auto piece = std::make_unique<Piece>();
    piece->whole = this;
    piece->packed = std::move(packed);
    post_patiently(lock,
                   [&] { return sennit_send_segments(network->endpoint(), peer_, &message, piece.get()); });
    std::ignore = piece.release();
    return false;
  }

  std::uint64_t first_tag_ = 0;
  std::vector<bool> ready_;
};

class PartitionedReceive final : public Partitioned {
 public:
  using Partitioned::Partitioned;
  ~PartitionedReceive() override {
    const Lock lock;
    if (hearing_ != nullptr) hearing_->whole = nullptr;
  }

  void ask_terms(int rank, int tag) {
    source_ = rank;
    if (peer_ == nullptr) return;
    tag_ = tag;
    auto hearing = std::make_unique<Hearing>();
    hearing->whole = this;
    check(sennit_recv(network->endpoint(), peer_, &hearing->terms, sizeof(Terms),
                      Communicator::of(req_mpi_object.comm).tag(tag) | partition_bit, 0, hearing.get()));
    hearing_ = hearing.release();
  }

  [[nodiscard]] bool arrived(std::size_t partition) const {
    if (req_status.MPI_ERROR != MPI_SUCCESS && req_state == OMPI_REQUEST_ACTIVE)
      throw Failure{req_status.MPI_ERROR};
    return !active() || missing_[partition] == 0;
  }

 private:
  /// It outlasts a receive that is freed early, so that the next one does not get these terms.
  struct Hearing final : Operation {
    void on_end() noexcept override {
      const std::unique_ptr<Hearing> self(this);
      if (whole != nullptr) whole->on_terms(*this);
    }
    PartitionedReceive* whole = nullptr;
    Terms terms{};
  };

  struct Piece final : Operation {
    void on_end() noexcept override {
      const std::unique_ptr<Piece> self(this);
      whole->on_piece(*this);
    }
    PartitionedReceive* whole = nullptr;
    std::size_t offset = 0;
    Bytes packed;
  };

  [[nodiscard]] Data all() const { return {first_.address, partitions_ * first_.count, first_.type}; }

  void on_start() override {
    missing_.assign(partitions_, first_.size());
    req_status.MPI_SOURCE = source_;
    req_status.MPI_TAG = tag_;
    if (hearing_ == nullptr) post_all();
  }

  void on_terms(Hearing& hearing) noexcept {
    hearing_ = nullptr;
    // A sender that has finalised is no error until the program wants its data.
    if (hearing.status == SENNIT_OK) terms_ = hearing.terms;
    if (active()) post_all();
  }

  void post_all() noexcept try {
    if (peer_ == nullptr) return count_down();
    if (!terms_) return count_down(explain(sennit_peer_status(network->endpoint(), peer_)));
    const Data data = all();
    for (std::size_t partition = 0; partition < terms_->partitions; ++partition) {
      auto piece = std::make_unique<Piece>();
      piece->whole = this;
      piece->offset = std::min<std::size_t>(partition * terms_->size, data.size());
      const std::size_t room = std::min<std::size_t>(terms_->size, data.size() - piece->offset);
      if (!data.contiguous()) piece->packed = allocate(room);
      check(sennit_recv(network->endpoint(), peer_,
                        piece->packed ? piece->packed.get() : data.start() + piece->offset, room,
                        terms_->first_tag + partition, 0, piece.get()));
      std::ignore = piece.release();
      ++open_;
    }
    count_down();
  } catch (...) {
    count_down(current_failure());
  }

  void on_piece(Piece& piece) noexcept try {
    if (piece.status != SENNIT_TRUNCATED) check(result_of(piece));
    if (piece.packed) {
      Convertor convertor(all(), Convertor::unpacking);
      convertor.seek(piece.offset);
      convertor.unpack(piece.packed.get(), piece.size);
    }
    const std::size_t end = piece.offset + piece.size;
    for (std::size_t at = piece.offset; at < end;) {
      const std::size_t partition = at / first_.size();
      const std::size_t next = std::min(end, (partition + 1) * first_.size());
      missing_[partition] -= next - std::exchange(at, next);
    }
    req_status._ucount += piece.size;
    count_down(piece.status == SENNIT_OK ? MPI_SUCCESS : MPI_ERR_TRUNCATE);
  } catch (...) {
    count_down(current_failure());
  }

  int source_ = MPI_PROC_NULL;
  int tag_ = MPI_ANY_TAG;
  Hearing* hearing_ = nullptr;
  std::optional<Terms> terms_;
  std::vector<std::size_t> missing_;  ///< Bytes, for each of our partitions.
};

template <typename Kind>
Kind& request_of(ompi_request_t* handle) {
  auto* request = dynamic_cast<Kind*>(static_cast<Partitioned*>(handle));
  if (request == nullptr) throw Failure{MPI_ERR_REQUEST};
  return *request;
}

int start_partitioned(std::size_t count, ompi_request_t** handles) {
  const Lock lock;
  for (ompi_request_t* handle : std::span(handles, count)) request_of<Partitioned>(handle).start();
  return MPI_SUCCESS;
}

int free_partitioned(ompi_request_t** handle) {
  if (const Lock lock; request_of<Partitioned>(*handle).active()) return MPI_ERR_REQUEST;
  delete &request_of<Partitioned>(std::exchange(*handle, MPI_REQUEST_NULL));
  return MPI_SUCCESS;
}

/// Open MPI checks none of these arguments. `introduce` runs under the lock.
template <typename Kind, typename Introduce>
ompi_request_t* make_partitioned(const Data& first, std::size_t partitions, int rank, int tag,
                                 ompi_communicator_t* comm, Introduce&& introduce) {
  if (partitions > INT_MAX || first.count > PTRDIFF_MAX) throw Failure{MPI_ERR_COUNT};
  if (rank != MPI_PROC_NULL && ompi_comm_peer_invalid(comm, rank)) throw Failure{MPI_ERR_RANK};
  if (tag < 0) throw Failure{MPI_ERR_TAG};
  if (!ompi_datatype_is_committed(first.type)) throw Failure{MPI_ERR_TYPE};
  std::unique_ptr<Kind> request;
  Lock lock;
  request = std::make_unique<Kind>(first, partitions, rank, comm);
  request->req_start = entry<start_partitioned>;
  request->req_free = entry<free_partitioned>;
  introduce(lock, *request);
  return request.release();
}

int psend_init(const void* buffer, std::size_t partitions, std::size_t count, ompi_datatype_t* type, int rank,
               int tag, ompi_communicator_t* comm, ompi_info_t* /*info*/, ompi_request_t** handle) {
  *handle = make_partitioned<PartitionedSend>(
      {buffer, count, type}, partitions, rank, tag, comm,
      [&](Lock& lock, PartitionedSend& made) { made.tell_terms(lock, tag); });
  return MPI_SUCCESS;
}

int precv_init(void* buffer, std::size_t partitions, std::size_t count, ompi_datatype_t* type, int rank,
               int tag, ompi_communicator_t* comm, ompi_info_t* /*info*/, ompi_request_t** handle) {
  *handle = make_partitioned<PartitionedReceive>(
      {buffer, count, type}, partitions, rank, tag, comm,
      [&](Lock& /*lock*/, PartitionedReceive& made) { made.ask_terms(rank, tag); });
  return MPI_SUCCESS;
}

int pready(std::size_t first, std::size_t last, ompi_request_t* handle) {
  Lock lock;
  auto& request = request_of<PartitionedSend>(handle);
  request.check_range(first, last);
  for (std::size_t partition = first; partition <= last; ++partition) request.send(lock, partition);
  return MPI_SUCCESS;
}

int parrived(std::size_t first, std::size_t last, int* arrived, ompi_request_t* handle) {
  Lock lock;
  const auto& request = request_of<PartitionedReceive>(handle);
  request.check_range(first, last);
  while (first <= last && request.arrived(first)) ++first;
  *arrived = first > last ? 1 : 0;
  if (*arrived == 0) lock.poll();
  return MPI_SUCCESS;
}

}  // namespace

void take_over_partitions() {
  if (mca_part.part_progress != nullptr) opal_progress_unregister(mca_part.part_progress);
  mca_part.part_precv_init = entry<precv_init>;
  mca_part.part_psend_init = entry<psend_init>;
  mca_part.part_start = entry<start_partitioned>;
  mca_part.part_pready = entry<pready>;
  mca_part.part_parrived = entry<parrived>;
}

}  // namespace sennit::openmpi
#endif
