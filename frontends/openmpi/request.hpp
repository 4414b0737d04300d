// One MPI send or receive, and the pool of them.
#pragma once

#include <atomic>
#include <deque>

#include "openmpi/communicator.hpp"
#include "openmpi/stream.hpp"

namespace sennit::openmpi {

/// Room in the buffer of MPI_Buffer_attach.
struct Detach {
  void operator()(void* room) const { mca_pml_base_bsend_request_free(room); }
};
using Attached = std::unique_ptr<void, Detach>;

/// Open MPI's fault tolerance reads every field of its own base class, so a request is one of those.
/// Every call needs the lock, unless it says otherwise.
class Request final : public mca_pml_base_request_t, public Operation {
 public:
  /// A forsaken receive names a rank that has finalised, which is no error if the program cancels it.
  enum class Stage : std::uint8_t {
    idle,
    sending,
    announcing,
    awaiting_receipt,
    receiving,
    forsaken,
    streaming
  };

  Request();
  ~Request() override;
  static Request& of(ompi_request_t* request) {
    return static_cast<Request&>(*reinterpret_cast<mca_pml_base_request_t*>(request));
  }

  [[nodiscard]] Data data() const { return {req_addr, req_count, req_datatype}; }

  // send.cpp
  void send(Lock& lock);
  // receive.cpp
  void receive();
  void receive(sennit_message* message);

  /// Without threads, reports the end of the usual operation at once. False, with nothing done, for any
  /// other.
  bool end_quickly() {
    if (!plain_ || status != SENNIT_OK || holds_ != 2 || req_ompi.req_complete_cb != nullptr) return false;
    if (stage_ == Stage::receiving) {
      if (((tag & receipt_bit) | value) != 0) return false;
      req_ompi.req_status.MPI_TAG = static_cast<int>(tag);
      req_ompi.req_status._ucount = size;
    }
    stage_ = Stage::idle;
    holds_ = 1;
    // Otherwise one of Open MPI's own waits has left its mark there.
    if (req_ompi.req_complete == REQUEST_PENDING) [[likely]]
      req_ompi.req_complete = REQUEST_COMPLETED;
    else
      ompi_request_complete(&req_ompi, true);
    return true;
  }
  /// Its end is reported to Open MPI by the next progress.
  void finish(int error) noexcept;
  /// With an error, it ends soon with that, unless its message is on the way in.
  void cancel(int error);
  /// The program waits for it, and so will not cancel it.
  void insist() noexcept {
    wish_ = Wish::message;
    if (stage_ == Stage::forsaken) [[unlikely]]
      finish(result_of(*this));
  }

  /// A buffered send leaves as a copy.
  mca_pml_base_send_mode_t mode = MCA_PML_BASE_SEND_STANDARD;
  Attached attached;  ///< What it sends, until its end.

 private:
  friend class Requests;
  enum class Wish : std::uint8_t { unknown, cancellation, message };

  void describe(const Data& data, int rank, int message_tag, ompi_communicator_t* comm,
                mca_pml_base_request_type_t type) {
    req_ompi.req_mpi_object.comm = comm;
    req_type = type;
    req_addr = data.address;
    req_count = data.count;
    req_datatype = data.type;
    req_peer = rank;
    req_tag = message_tag;
  }
  void activate(Stage stage, bool plain = false) {
    req_ompi.req_complete = REQUEST_PENDING;
    req_ompi.req_state = OMPI_REQUEST_ACTIVE;
    req_ompi.req_status.MPI_ERROR = MPI_SUCCESS;
    req_ompi.req_status._cancelled = 0;
    stage_ = stage;
    wish_ = Wish::unknown;
    plain_ = plain && !tolerant();
    ++holds_;
  }
  bool send_for_receipt(Lock& lock, const Data& all);
  void post_send(Lock& lock, const iovec* segments, std::size_t count, std::uint64_t announcement = 0);
  iovec landing();
  void receive_slowly(Communicator& ours, Pattern wanted);
  bool unpacks_on_arrival();
  static void unpack(sennit_request* request, const void* bytes, std::size_t size) noexcept;
  void on_end() noexcept override;
  void on_failed();
  void on_received();
  void on_unusual_message();
  void start_stream(Convertor::Use use, sennit_peer* with);

  Stage stage_ = Stage::idle;
  Wish wish_ = Wish::unknown;
  std::uint8_t holds_ = 0;  ///< The program's handle, and each start whose end has not been reported.
  bool holds_type_ = false;
  bool plain_ = false;      ///< It owns nothing, and knows its peer.
  bool abandoned_ = false;  ///< Nobody will look at its end.
  int failure_ = MPI_SUCCESS;
  Request* next_ = nullptr;  ///< Among the spare or the finished ones.
  Bytes packed_;
  std::unique_ptr<Unpacker> unpacker_;
  sennit_peer* receiver_ = nullptr;
  std::unique_ptr<Stream> stream_;
};

class Requests {
 public:
  /// The caller holds it.
  Request& make(const Data& data, int rank, int tag, ompi_communicator_t* comm,
                mca_pml_base_request_type_t type, bool persistent = false) {
    if (spare_ == nullptr) [[unlikely]]
      grow();
    Request& request = *std::exchange(spare_, spare_->next_);
    OMPI_REQUEST_INIT(&request.req_ompi, persistent)
    request.describe(data, rank, tag, comm, type);
    OBJ_RETAIN(comm);
    request.holds_ = 1;
    request.holds_type_ = (data.type->super.flags & OPAL_DATATYPE_FLAG_PREDEFINED) == 0;
    if (request.holds_type_) [[unlikely]]
      OBJ_RETAIN(data.type);
    return request;
  }

  /// make() and Request::receive() in few steps, for the usual receive without threads. Null for any other.
  Request* receive_plainly(const Data& data, int rank, int tag, ompi_communicator_t* comm);

  /// These two run outside the lock. The first gives up the caller's hold, and the second says how many.
  void drop(Request& request) noexcept {
    opal_object_t& comm = *reinterpret_cast<opal_object_t*>(request.req_ompi.req_mpi_object.comm);
    if (opal_using_threads() || request.holds_ > 1 || request.holds_type_ || comm.obj_reference_count == 1 ||
        request.req_ompi.req_f_to_c_index != MPI_UNDEFINED) [[unlikely]] {
      return drop_slowly(request);
    }
    comm.obj_reference_count = comm.obj_reference_count - 1;
    request.req_ompi.req_state = OMPI_REQUEST_INVALID;
    request.next_ = std::exchange(spare_, &request);
  }
  int report() noexcept;

  [[nodiscard]] bool any_finished() const { return finished_ != nullptr; }
  [[nodiscard]] bool any_failed() const { return any_failed_.load(std::memory_order_relaxed); }
  /// How many sends go on that nobody waits for.
  [[nodiscard]] std::size_t abandoned() const { return abandoned_; }
  /// How many small sends have ever had to queue. It needs no lock.
  [[nodiscard]] std::uint64_t queued_sends() const { return queued_sends_.load(std::memory_order_relaxed); }
  void fail_wildcards();
  /// Before the endpoint closes.
  void detach_sends();

 private:
  friend class Request;

  void grow();
  void drop_slowly(Request& request) noexcept;
  void let_go(Request& request) noexcept;

  Request* spare_ = nullptr;
  Request* finished_ = nullptr;
  Request** last_finished_ = &finished_;
  std::size_t abandoned_ = 0;
  std::atomic<bool> any_failed_{false};
  std::atomic<std::uint64_t> queued_sends_{0};
  std::deque<Request> all_;
};

inline Requests* requests = nullptr;

/// The `req_free` of every Request, and of nothing else.
int free_request(ompi_request_t** handle) noexcept;

inline void Request::finish(int error) noexcept {
  if (error != MPI_SUCCESS) [[unlikely]]
    req_ompi.req_status.MPI_ERROR = error;
  stage_ = Stage::idle;
  next_ = nullptr;
  *std::exchange(requests->last_finished_, &next_) = this;
}

/// A caller's hold on a request, until it passes that to the program. It must outlive the caller's lock.
class Held {
 public:
  Held() = default;
  Held(const Held&) = delete;
  Held& operator=(const Held&) = delete;
  ~Held() {
    if (request_ != nullptr) requests->drop(*request_);
  }

  Request& take(Request& request) { return *(request_ = &request); }
  Request* operator->() const { return request_; }
  ompi_request_t* pass() { return &std::exchange(request_, nullptr)->req_ompi; }

 private:
  Request* request_ = nullptr;
};

}  // namespace sennit::openmpi
