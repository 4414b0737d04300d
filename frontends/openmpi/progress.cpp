#include "openmpi/waiting.hpp"

namespace sennit::openmpi {
namespace {

ompi_request_fns_t usual_waits;

[[gnu::noinline]] int progress_among_threads(unsigned rounds) {
  int count = 0;
  {
    // Whoever has it will report what it finishes, or leave that to the next call.
    const Lock lock(std::try_to_lock);
    if (!lock.held() || network == nullptr) return 0;
    count = poll<false>(rounds);
    if (!requests->any_finished()) return count;
  }
  return count + requests->report();
}

[[gnu::noinline]] void await_carefully(ompi_request_t& request) {
  ompi_request_wait_completion(&request);
  // After a failure, a receive from any source stays open, but this caller has no handle to keep.
  if (!REQUEST_COMPLETE(&request)) {
    request.req_status.MPI_ERROR = peer_error();
    ompi_request_cancel(&request);
  }
  while (!REQUEST_COMPLETE(&request)) opal_progress();
}

/// Waits for a request and frees it. False if Open MPI must do that, as for all once any has failed.
[[gnu::always_inline]] inline bool wait_quickly(ompi_request_t*& handle, ompi_status_public_t* status) {
  ompi_request_t& request = *handle;
  if (&request == &ompi_request_empty) {
    copy_status(request.req_status, status);
  } else {
    if (request.req_free != free_request || request.req_persistent) return false;
    if (!REQUEST_COMPLETE(&request)) Request::of(&request).insist();
    for (Wait wait; !REQUEST_COMPLETE(&request) && !requests->any_failed();) wait.step();
    if (requests->any_failed()) return false;
    copy_status(request.req_status, status);
    requests->drop(Request::of(&request));
  }
  handle = MPI_REQUEST_NULL;
  return true;
}

int wait_one(ompi_request_t** handle, ompi_status_public_t* status) {
  return !opal_using_threads() && wait_quickly(*handle, status) ? OMPI_SUCCESS
                                                                : usual_waits.req_wait(handle, status);
}

int wait_all(std::size_t count, ompi_request_t** handles, ompi_status_public_t* statuses) {
  if (opal_using_threads()) return usual_waits.req_wait_all(count, handles, statuses);
  for (; count > 0 && wait_quickly(*handles, statuses); --count, ++handles) {
    if (statuses != MPI_STATUSES_IGNORE) (statuses++)->MPI_ERROR = MPI_SUCCESS;
  }
  return count == 0 ? OMPI_SUCCESS : usual_waits.req_wait_all(count, handles, statuses);
}

}  // namespace

int progress(unsigned rounds) noexcept {
  if (opal_using_threads()) return progress_among_threads(rounds);
  return network == nullptr ? 0 : progress_alone(rounds);
}

void keep_waiting() noexcept { opal_using_threads() ? void(opal_progress()) : Wait().step(); }

void Lock::pause() {
  ++pauses;
  if (shared_) mutex_.unlock();
  keep_waiting();
  lock();
}

void Lock::poll() {
  if (shared_) mutex_.unlock();
  opal_progress();
  lock();
}

int await(ompi_request_t& request, ompi_status_public_t* status) noexcept {
  if (opal_using_threads() || tolerant()) [[unlikely]]
    await_carefully(request);
  for (Wait wait; !REQUEST_COMPLETE(&request);) wait.step();
  copy_status(request.req_status, status);
  return request.req_status.MPI_ERROR;
}

void take_over_waits() {
  usual_waits = ompi_request_functions;
  if (tolerant()) return;
  ompi_request_functions.req_wait = wait_one;
  ompi_request_functions.req_wait_all = wait_all;
}

void give_waits_back() { ompi_request_functions = usual_waits; }

}  // namespace sennit::openmpi
