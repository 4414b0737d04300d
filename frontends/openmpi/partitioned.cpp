// Partitioned sends and receives. When a send is made, it tells its terms to the receive that matches. Each
// of the sender's partitions is then one message, whatever the receiver's are.
#include <algorithm>
#include <climits>
#include <list>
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

class Partitioned;
/// Those that the program holds.
std::unordered_set<Partitioned*>& partitioned_requests() {
  static auto* const requests = new std::unordered_set<Partitioned*>;
  return *requests;
}

/// Every call needs the lock.
class Partitioned : public ompi_request_t {
 public:
  /// `first` is the first partition.
  Partitioned(const Data& first, std::size_t partitions, int rank, ompi_communicator_t* comm)
      : ompi_request_t(),
        first_(first),
        partitions_(partitions),
        peer_(rank == MPI_PROC_NULL ? nullptr : Communicator::of(comm).peer(rank)) {
    partitioned_requests().insert(this);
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
    {
      const Lock lock;
      partitioned_requests().erase(this);
    }
    release(first_.type);
    release(req_mpi_object.comm);
    OMPI_REQUEST_FINI(this)
  }

  void start() {
    req_complete = REQUEST_PENDING;
    req_state = OMPI_REQUEST_ACTIVE;
    req_status = ompi_status_empty;
    active_ = true;
    unposted_ = 1;
    try {
#if SENNIT_ULFM
      if (ompi_comm_is_revoked(req_mpi_object.comm)) throw Failure{MPI_ERR_REVOKED};
#endif
      on_start();
    } catch (...) {
      fail(current_failure());
    }
  }
  /// It ends with that error, once nothing touches its buffer.
  void fail(int error) noexcept {
    if (!active_) return;
    if (req_status.MPI_ERROR == MPI_SUCCESS) req_status.MPI_ERROR = error;
    unposted_ = 0;
    for (Piece& piece : pieces_) stop(piece);
    end_if_done();
  }
  [[nodiscard]] bool active() const { return active_; }
  void check_range(std::size_t first, std::size_t last) const {
    if (first > last || last >= partitions_) throw Failure{MPI_ERR_ARG};
    if (req_state == OMPI_REQUEST_ACTIVE) check(req_status.MPI_ERROR);
  }

 protected:
  /// The message of one of the sender's partitions.
  struct Piece final : Operation {
    void on_end() noexcept override { whole->on_piece_end(*this); }
    Partitioned* whole = nullptr;
    std::list<Piece>::iterator place;
    std::size_t index = 0;
    Bytes packed;
  };

  virtual void on_start() = 0;
  virtual void stop(Piece& piece) noexcept = 0;
  /// Throws if the piece has failed.
  virtual void on_piece(Piece& piece) = 0;

  template <typename Post>
  void add_piece(Post&& post) {
    std::list<Piece> one(1);
    one.front().whole = this;
    one.front().place = one.begin();
    post(one.front());
    pieces_.splice(pieces_.end(), one);
  }
  void end_if_done() {
    if (unposted_ == 0 && pieces_.empty() && std::exchange(active_, false)) ompi_request_complete(this, true);
  }
  [[nodiscard]] Data partition(std::size_t index) const {
    const std::ptrdiff_t extent = first_.type->super.ub - first_.type->super.lb;
    return {reinterpret_cast<void*>(reinterpret_cast<std::uintptr_t>(first_.address) +
                                    index * first_.count * extent),
            first_.count, first_.type};
  }

  const Data first_;
  const std::size_t partitions_;
  sennit_peer* const peer_;   ///< Null for MPI_PROC_NULL.
  std::size_t unposted_ = 0;  ///< Steps that must come before its end, and have no piece yet.

 private:
  void on_piece_end(Piece& piece) noexcept {
    int error = MPI_SUCCESS;
    try {
      if (req_status.MPI_ERROR == MPI_SUCCESS) on_piece(piece);
    } catch (...) {
      error = current_failure();
    }
    pieces_.erase(piece.place);
    error == MPI_SUCCESS ? end_if_done() : fail(error);
  }

  bool active_ = false;
  std::list<Piece> pieces_;
};

class PartitionedSend final : public Partitioned {
 public:
  using Partitioned::Partitioned;

  void tell_terms(Lock& lock, int tag) {
    static std::uint64_t numbers = 0;
    first_tag_ = own_bit | partition_bit | std::exchange(numbers, numbers + partitions_);
    if (peer_ == nullptr) return;
    Terms terms{first_tag_, partitions_, first_.size()};
    send_unattended(lock, peer_, {&terms, sizeof terms},
                    Communicator::of(req_mpi_object.comm).tag(tag) | partition_bit);
  }

  void send(Lock& lock, std::size_t index) {
    if (unposted_ == 0 || ready_[index]) throw Failure{MPI_ERR_REQUEST};
    ready_[index] = true;
    try {
      if (peer_ != nullptr) post(lock, index);
    } catch (...) {
      fail(current_failure());
      throw;
    }
    --unposted_;
    end_if_done();
  }

 private:
  void on_start() override {
    ready_.assign(partitions_, false);
    unposted_ = partitions_;
    end_if_done();
  }
  void stop(Piece& piece) noexcept override { sennit_abort(&piece); }
  void on_piece(Piece& piece) override { check(result_of(piece)); }

  void post(Lock& lock, std::size_t index) {
    const Data data = partition(index);
    Bytes packed = data.contiguous() ? nullptr : pack(data);
    const iovec bytes{packed ? packed.get() : data.start(), data.size()};
    const sennit_outgoing message{sizeof message, &bytes, 1, first_tag_ + index, 0, SENNIT_UNTIL_SENT};
    if (sennit_try_inject(network->endpoint(), peer_, bytes.iov_base, bytes.iov_len, message.tag) ==
        SENNIT_OK)
      return;
    add_piece([&](Piece& piece) {
      piece.packed = std::move(packed);
      post_patiently(lock, [&] {
        check(req_status.MPI_ERROR);  // It may have failed during a pause.
        return sennit_send_segments(network->endpoint(), peer_, &message, &piece);
      });
    });
  }

  std::uint64_t first_tag_ = 0;
  std::vector<bool> ready_;
};

/// Holds on communicators that were left under the lock, where none may be released.
std::vector<ompi_communicator_t*> stale_holds;

class PartitionedReceive final : public Partitioned {
 public:
  using Partitioned::Partitioned;
  ~PartitionedReceive() override {
    std::vector<ompi_communicator_t*> stale;
    {
      const Lock lock;
      stale.swap(stale_holds);
      if (hearing_ != nullptr) {
        hearing_->whole = nullptr;
        OBJ_RETAIN(hearing_->comm);
      }
    }
    for (ompi_communicator_t* comm : stale) release(comm);
  }

  void ask_terms(int rank, int tag) {
    source_ = rank;
    if (peer_ == nullptr) return;
    tag_ = tag;
    auto hearing = std::make_unique<Hearing>();
    hearing->whole = this;
    hearing->comm = req_mpi_object.comm;
    check(sennit_recv(network->endpoint(), peer_, &hearing->terms, sizeof(Terms),
                      Communicator::of(hearing->comm).tag(tag) | partition_bit, 0, hearing.get()));
    hearing_ = hearing.release();
  }

  [[nodiscard]] bool arrived(std::size_t index) const {
    return !active() || (unposted_ == 0 && missing_[index] == 0);
  }

 private:
  /// It outlasts a receive that is freed early, so that no later one gets these terms. It then holds the
  /// communicator, whose context must not be used again.
  struct Hearing final : Operation {
    void on_end() noexcept override try {
      const std::unique_ptr<Hearing> self(this);
      whole != nullptr ? whole->on_terms(*this) : stale_holds.push_back(comm);
    } catch (const std::bad_alloc&) {
      // The communicator stays until MPI ends.
    }
    PartitionedReceive* whole = nullptr;
    ompi_communicator_t* comm = nullptr;
    Terms terms{};
  };

  void on_start() override {
    req_status.MPI_SOURCE = source_;
    req_status.MPI_TAG = tag_;
    if (hearing_ == nullptr) post_all();
  }
  void stop(Piece& piece) noexcept override { sennit_cancel(&piece); }

  void on_terms(const Hearing& hearing) noexcept try {
    hearing_ = nullptr;
    // A sender that has finalised is no error until the program wants its data.
    if (hearing.status == SENNIT_OK) terms_ = hearing.terms;
    if (active()) post_all();
  } catch (...) {
    fail(current_failure());
  }

  /// Partitions are measured in bytes. Empty ones also arrive one by one, so they get equal parts of a whole.
  [[nodiscard]] bool empty() const { return terms_.size == 0 && first_.size() == 0; }
  [[nodiscard]] std::size_t our_length() const { return empty() ? terms_.partitions : first_.size(); }
  [[nodiscard]] std::size_t their_length() const { return empty() ? partitions_ : terms_.size; }
  /// How much comes for one of our partitions.
  [[nodiscard]] std::size_t share_of(std::size_t index) const {
    const std::size_t sent = terms_.partitions * their_length();
    return std::min(our_length(), sent - std::min(sent, index * our_length()));
  }

  void post_all() {
    if (peer_ != nullptr && terms_.first_tag == 0)
      throw Failure{explain(sennit_peer_status(network->endpoint(), peer_))};
    const Data all(first_.address, partitions_ * first_.count, first_.type);
    missing_.resize(partitions_);
    for (std::size_t index = 0; index < partitions_; ++index) missing_[index] = share_of(index);
    if (!all.contiguous() && !packed_) packed_ = allocate(all.size());
    char* start = packed_ ? packed_.get() : all.start();
    for (std::size_t index = 0; index < terms_.partitions; ++index) {
      add_piece([&](Piece& piece) {
        piece.index = index;
        const std::size_t offset = std::min<std::size_t>(index * terms_.size, all.size());
        check(sennit_recv(network->endpoint(), peer_, start + offset,
                          std::min<std::size_t>(terms_.size, all.size() - offset), terms_.first_tag + index,
                          0, &piece));
      });
    }
    unposted_ = 0;
    end_if_done();
  }

  void on_piece(Piece& piece) override {
    if (piece.status == SENNIT_TRUNCATED) {
      // The other pieces stay, since the sender waits for them.
      req_status.MPI_ERROR = MPI_ERR_TRUNCATE;
      return;
    }
    if (piece.status == SENNIT_CANCELED) throw Failure{withdrawal_error(tag_)};
    check(result_of(piece));
    req_status._ucount += piece.size;
    const std::size_t end = (piece.index + 1) * their_length();
    for (std::size_t at = end - their_length(); at < end;) {
      const std::size_t index = at / our_length();
      const std::size_t next = std::min(end, (index + 1) * our_length());
      missing_[index] -= next - std::exchange(at, next);
      if (packed_ && !empty() && missing_[index] == 0)
        Convertor(partition(index), Convertor::unpacking)
            .unpack(&packed_[index * first_.size()], share_of(index));
    }
  }

  int source_ = MPI_PROC_NULL;
  int tag_ = MPI_ANY_TAG;
  Hearing* hearing_ = nullptr;
  Terms terms_{};                     ///< Zeros until they have come.
  Bytes packed_;                      ///< For data that is not contiguous.
  std::vector<std::size_t> missing_;  ///< For each of our partitions.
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

#if SENNIT_ULFM
void revoke_partitions(const ompi_communicator_t* comm) noexcept {
  const Lock lock;
  for (Partitioned* request : partitioned_requests()) {
    if (request->req_mpi_object.comm == comm) request->fail(MPI_ERR_REVOKED);
  }
}
#endif

void take_over_partitions() {
  if (mca_part.part_progress != nullptr) opal_progress_unregister(mca_part.part_progress);
  mca_part.part_precv_init = entry<precv_init>;
  mca_part.part_psend_init = entry<psend_init>;
  mca_part.part_pready = entry<pready>;
  mca_part.part_parrived = entry<parrived>;
}

}  // namespace sennit::openmpi
#endif
