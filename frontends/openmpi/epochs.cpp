// A window's synchronisation. The active kinds send empty messages in the window's own communicator.
#include <algorithm>

#include "openmpi/window.hpp"

namespace sennit::openmpi {
namespace {

enum Signal { arrived, exposed, completed };

void signal(int rank, Signal what, ompi_communicator_t* comm) {
  check(send(nullptr, 0, MPI_BYTE, rank, what, MCA_PML_BASE_SEND_STANDARD, comm));
}

void await_signal(int rank, Signal what, ompi_communicator_t* comm) {
  check(recv(nullptr, 0, MPI_BYTE, rank, what, comm, MPI_STATUS_IGNORE));
}

void require(bool order) {
  if (!order) throw Failure{MPI_ERR_RMA_SYNC};
}

bool checks(int assertions) { return (assertions & MPI_MODE_NOCHECK) == 0; }

}  // namespace

/// A program may poll its own window between flushes or epochs, so those with nothing to wait for still make
/// progress. One that follows an access does so only now and then, since Open MPI may yield the core in it.
void Window::poll_instead(Lock& lock) {
  if (!std::exchange(accessed_, false) || ++quick_flushes_ % 16 == 0) lock.poll();
}

void Window::flush(int rank) {
  // Open MPI checks the rank of every other call.
  if (rank == MPI_PROC_NULL) return;
  if (static_cast<std::size_t>(rank) >= targets_.size()) throw Failure{MPI_ERR_RANK};
  Lock lock;
  const Target* to = targets_[rank].get();
  if (to == nullptr || to->open == 0) poll_instead(lock);
  while (to != nullptr && to->open > 0) lock.pause();
  check(std::exchange(error_, MPI_SUCCESS));
}

void Window::flush_all() {
  Lock lock;
  if (open == 0) poll_instead(lock);
  while (open > 0) lock.pause();
  check(std::exchange(error_, MPI_SUCCESS));
}

/// Unlike the communicator's own, it works while MPI_Finalize frees a window that the program has left.
void Window::barrier() {
  const int rank = ompi_comm_rank(comm_);
  const int size = ompi_comm_size(comm_);
  for (int distance = 1; distance < size; distance *= 2) {
    signal((rank + distance) % size, arrived, comm_);
    await_signal((rank + size - distance) % size, arrived, comm_);
  }
}

void Window::fence(int assertions) {
  require(locks_ == 0 && all_locked_ == All::no && !started_ && !posted_);
  flush_all();
  barrier();
  fenced_ = (assertions & MPI_MODE_NOSUCCEED) == 0;
}

std::vector<int> Window::ranks_of(ompi_group_t* group) const {
  const Lock lock;
  std::vector<int> ranks;
  for (int i = 0; i < ompi_group_size(group); ++i) {
    ranks.push_back(Communicator::of(comm_).rank_of(name_of(*group, i)));
    if (ranks.back() == MPI_UNDEFINED) throw Failure{MPI_ERR_GROUP};
  }
  std::ranges::sort(ranks);
  return ranks;
}

void Window::start(ompi_group_t* group, int assertions) {
  require(locks_ == 0 && all_locked_ == All::no && !started_);
  std::vector<int> ranks = ranks_of(group);
  for (const int rank : ranks) {
    if (checks(assertions)) await_signal(rank, exposed, comm_);
  }
  started_ = std::move(ranks);
  fenced_ = false;
}

void Window::complete() {
  require(started_.has_value());
  flush_all();
  for (const int rank : std::exchange(started_, std::nullopt).value_or(std::vector<int>()))
    signal(rank, completed, comm_);
}

void Window::post(ompi_group_t* group, int assertions) {
  require(!posted_);
  const std::vector<int> ranks = ranks_of(group);
  std::vector<ompi_request_t*>& ends = posted_.emplace(ranks.size(), MPI_REQUEST_NULL);
  for (std::size_t i = 0; i < ranks.size(); ++i) {
    check(irecv(nullptr, 0, MPI_BYTE, ranks[i], completed, comm_, &ends[i]));
    if (checks(assertions)) signal(ranks[i], exposed, comm_);
  }
}

bool Window::test() {
  if (!posted_) throw Failure{MPI_ERR_RMA_SYNC};
  for (std::vector<ompi_request_t*>& ends = *posted_; !ends.empty() && REQUEST_COMPLETE(ends.back());) {
    const int error = ends.back()->req_status.MPI_ERROR;
    ompi_request_free(&ends.back());
    ends.pop_back();
    check(error);
  }
  if (!posted_->empty()) return false;
  posted_.reset();
  return true;
}

void Window::take(Lock& lock, Target& from, bool exclusive) {
  from.hold = Target::Hold::acquiring;
  try {
    from.acquire(lock, offsetof(Words, epoch_lock), exclusive);
  } catch (...) {
    from.hold = Target::Hold::none;
    throw;
  }
  from.hold = exclusive ? Target::Hold::exclusive : Target::Hold::shared;
}

void Window::give_back(Lock& lock, Target& to) {
  const Target::Hold hold = std::exchange(to.hold, Target::Hold::none);
  if (hold >= Target::Hold::shared)
    to.release(lock, offsetof(Words, epoch_lock), hold == Target::Hold::exclusive);
}

void Window::lock(int type, int rank, int assertions) {
  Lock lock;
  Target& found = target(lock, rank);
  require(found.hold == Target::Hold::none && all_locked_ == All::no && !started_);
  checks(assertions) ? take(lock, found, type == MPI_LOCK_EXCLUSIVE)
                     : void(found.hold = Target::Hold::unchecked);
  ++locks_;
  fenced_ = false;
}

void Window::unlock(int rank) {
  Lock lock;
  Target* found = targets_[rank].get();
  require(found != nullptr && found->hold != Target::Hold::none && all_locked_ == All::no);
  if (found->open == 0) poll_instead(lock);
  while (found->open > 0) lock.pause();
  --locks_;
  give_back(lock, *found);
  // Whoever polls its own window under a lock must let others have that too.
  if (rank == ompi_comm_rank(comm_)) lock.poll();
  check(std::exchange(error_, MPI_SUCCESS));
}

void Window::lock_all(int assertions) {
  Lock lock;
  require(locks_ == 0 && all_locked_ == All::no && !started_);
  // The program may use its own memory with no further call.
  if (checks(assertions)) take(lock, target(lock, ompi_comm_rank(comm_)), false);
  all_locked_ = checks(assertions) ? All::checked : All::unchecked;
  fenced_ = false;
}

void Window::unlock_all() {
  Lock lock;
  require(all_locked_ != All::no);
  if (open == 0) poll_instead(lock);
  while (open > 0) lock.pause();
  all_locked_ = All::no;
  for (const int rank : std::vector(met_)) give_back(lock, *targets_[rank]);
  check(std::exchange(error_, MPI_SUCCESS));
}

}  // namespace sennit::openmpi
