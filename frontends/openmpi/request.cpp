#include "openmpi/request.hpp"

#include "openmpi/calls.hpp"

namespace sennit::openmpi {
namespace {

int cancel_request(ompi_request_t* handle, int /*complete*/) {
  // A message that was sent before a barrier may not have been read yet, but programs expect it to match.
  if (!tolerant()) progress(1);
  {
    const Lock lock;
    int error = MPI_SUCCESS;
#if SENNIT_ULFM
    // Fault tolerance sets the error first. With this one it only warns, and the program cancels.
    int& noted = handle->req_status.MPI_ERROR;
    if (noted == MPI_ERR_PROC_FAILED_PENDING) noted = MPI_SUCCESS;
    if (noted == MPI_ERR_PROC_FAILED || noted == MPI_ERR_REVOKED) error = noted;
#endif
    Request::of(handle).cancel(error);
  }
  progress(0);
  return OMPI_SUCCESS;
}

}  // namespace

int free_request(ompi_request_t** handle) noexcept {
  requests->drop(Request::of(std::exchange(*handle, MPI_REQUEST_NULL)));
  return OMPI_SUCCESS;
}

Request::Request() : mca_pml_base_request_t() {
  OBJ_CONSTRUCT(&req_ompi, ompi_request_t);
  context = this;
  req_ompi.req_type = OMPI_REQUEST_PML;
  req_ompi.req_start = entry<start>;
  req_ompi.req_free = free_request;
  req_ompi.req_cancel = entry<cancel_request>;
}

// Open MPI's tables and the attached buffer are gone by now, and its own destructor would free nothing.
Request::~Request() {
  sennit_release(this);
  std::ignore = attached.release();
}

void Request::cancel(int error) {
  if (stage_ == Stage::idle) return;
  if (stage_ == Stage::forsaken) {
    req_ompi.req_status._cancelled = error == MPI_SUCCESS ? 1 : 0;
    return finish(error);
  }
  if (error == MPI_SUCCESS) {
    // Open MPI's own transports never cancel a send, and programs count on its message.
    if (stage_ != Stage::receiving) return;
    wish_ = Wish::cancellation;
    return sennit_cancel(this);
  }
  failure_ = error;
  if (stage_ == Stage::streaming) return stream_->abort(error);
  stage_ == Stage::sending || stage_ == Stage::announcing ? sennit_abort(this) : sennit_cancel(this);
}

void Request::on_end() noexcept try {
  if (stage_ == Stage::receiving && (status == SENNIT_OK || status == SENNIT_TRUNCATED)) [[likely]] {
    on_received();
  } else if (status != SENNIT_OK) {
    on_failed();
  } else if (stage_ == Stage::announcing) {
    start_stream(Convertor::packing, receiver_);
  } else {
    finish(MPI_SUCCESS);
  }
} catch (...) {
  finish(current_failure());
}

[[gnu::noinline]] void Request::on_failed() {
  const bool receives = stage_ == Stage::receiving;
  const bool left = network->has_left(status, receives ? peer : receiver_);
  if (failure_ != MPI_SUCCESS && (status == SENNIT_CANCELED || left)) {
    finish(failure_);
  } else if (wish_ == Wish::cancellation && (status == SENNIT_CANCELED || left)) {
    req_ompi.req_status._cancelled = 1;
    finish(MPI_SUCCESS);
  } else if (status == SENNIT_CANCELED) {
    finish(withdrawal_error(req_tag));
  } else if (left && receives && wish_ == Wish::unknown && req_tag >= MPI_ANY_TAG && !tolerant()) {
    stage_ = Stage::forsaken;
  } else {
    // A receiver that has finalised wanted no more.
    finish(left && abandoned_ ? MPI_SUCCESS : result_of(*this));
  }
}

void Request::start_stream(Convertor::Use use, sennit_peer* with) {
  stream_ = std::make_unique<Stream>(*this, use, with, value);
  stage_ = Stage::streaming;
  stream_->advance();
}

[[gnu::noinline]] void Requests::grow() { spare_ = &all_.emplace_back(); }

[[gnu::noinline]] void Requests::drop_slowly(Request& request) noexcept {
  {
    const Lock lock;
    if (request.stage_ != Request::Stage::idle && request.req_type == MCA_PML_REQUEST_SEND) {
      request.abandoned_ = true;
      ++abandoned_;
    }
  }
  let_go(request);
}

void Requests::let_go(Request& request) noexcept {
  if (const Lock lock; --request.holds_ > 0) return;
  ompi_communicator_t* comm = request.req_ompi.req_mpi_object.comm;
  if (request.holds_type_) release(request.req_datatype);
  // In case its post has failed.
  request.attached.reset();
  request.packed_.reset();
  request.unpacker_.reset();
  OMPI_REQUEST_FINI(&request.req_ompi);
  {
    const Lock lock;
    request.next_ = std::exchange(spare_, &request);
  }
  release(comm);
}

[[gnu::noinline]] int Requests::report() noexcept {
  for (int count = 0;; ++count) {
    Request* request = nullptr;
    bool unseen = false;
    {
      const Lock lock;
      if ((request = finished_) == nullptr) return count;
      if ((finished_ = request->next_) == nullptr) last_finished_ = &finished_;
      if (request->packed_ || request->unpacker_ || request->stream_ || request->attached ||
          request->abandoned_ || request->failure_ != MPI_SUCCESS) [[unlikely]] {
        request->packed_.reset();
        request->unpacker_.reset();
        request->stream_.reset();
        request->attached.reset();
        request->failure_ = MPI_SUCCESS;
        unseen = std::exchange(request->abandoned_, false);
        abandoned_ -= unseen ? 1 : 0;
      }
    }
    ompi_request_t& handle = request->req_ompi;
    if (handle.req_status.MPI_ERROR != MPI_SUCCESS) any_failed_.store(true, std::memory_order_relaxed);
    // Its receiver would wait for ever.
    if (unseen && handle.req_status.MPI_ERROR != MPI_SUCCESS && !tolerant()) [[unlikely]] {
      ompi_communicator_t* comm = handle.req_mpi_object.comm;
      ompi_errhandler_invoke(comm->error_handler, comm, comm->errhandler_type, handle.req_status.MPI_ERROR,
                             "a send");
    }
    ompi_request_complete(&handle, true);
    let_go(*request);
  }
}

void Requests::fail_wildcards() {
  for (Request& request : all_) {
    if (request.stage_ == Request::Stage::receiving && request.req_peer == MPI_ANY_SOURCE &&
        Communicator::of(request.req_ompi.req_mpi_object.comm).broken()) {
      request.cancel(peer_error());
    }
  }
}

void Requests::detach_sends() {
  for (Request& request : all_) {
    if (request.stage_ == Request::Stage::sending) sennit_detach(&request);
  }
}

}  // namespace sennit::openmpi
