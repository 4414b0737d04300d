// The process's one endpoint, and which of its peers is which MPI process.
#pragma once

#include <sennit/sennit.h>
#include <sys/uio.h>

#include <mutex>
#include <string_view>
#include <unordered_map>
#include <unordered_set>

#include "openmpi/open_mpi.hpp"

namespace sennit::openmpi {

/// Guards all that the component has, the endpoint included, if the program's threads call MPI at once.
/// Open MPI's progress, its requests' callbacks and the release of a communicator run outside it.
class Lock {
 public:
  Lock() { lock(); }
  explicit Lock(std::try_to_lock_t /*tag*/) : held_(!shared_ || mutex_.try_lock()) {}
  Lock(const Lock&) = delete;
  Lock& operator=(const Lock&) = delete;
  ~Lock() {
    if (shared_ && held_) [[unlikely]]
      mutex_.unlock();
  }

  [[nodiscard]] bool held() const { return held_; }
  /// These let go for a moment: for a step of a wait, and for one turn of all that Open MPI polls.
  void pause();
  void poll();
  /// How often any thread has paused.
  static inline std::uint64_t pauses = 0;

 private:
  void lock() const {
    if (shared_) [[unlikely]]
      mutex_.lock();
  }

  static inline std::mutex mutex_;
  const bool shared_ = opal_using_threads();
  const bool held_ = true;
};

/// A request to Sennit, whose end is handled under the lock.
struct Operation : sennit_request {
  Operation() : sennit_request(SENNIT_REQUEST_INIT) { flags = SENNIT_QUEUED; }
  Operation(const Operation&) = delete;
  Operation& operator=(const Operation&) = delete;
  virtual ~Operation() { sennit_release(this); }

  virtual void on_end() noexcept = 0;
};

/// A process's job and its rank in that.
using Name = std::uint64_t;
inline Name name_of(opal_process_name_t name) { return std::uint64_t{name.jobid} << 32 | name.vpid; }
inline Name name_of(ompi_group_t& group, int rank) { return name_of(ompi_group_get_proc_name(&group, rank)); }

/// Prints the cause of this thread's last failure in Sennit, and returns the MPI code for it.
[[gnu::cold]] int explain(sennit_status status) noexcept;
/// The MPI code for an operation that has ended.
inline int result_of(sennit_request& request) noexcept {
  return request.status == SENNIT_OK ? MPI_SUCCESS : explain(sennit_test(&request));
}
inline void check(sennit_status status) {
  if (status != SENNIT_OK) [[unlikely]]
    throw Failure{explain(status)};
}
/// Repeats a post for as long as the endpoint has too many requests open.
template <typename Post>
void post_patiently(Lock& lock, Post&& post) {
  sennit_status status = SENNIT_OK;
  while ((status = post()) == SENNIT_AGAIN) lock.pause();
  check(status);
}

/// An operation whose end matters to nobody.
struct Unattended final : Operation {
  void on_end() noexcept override { delete this; }
};

/// Sends a copy, whose end matters to nobody.
void send_unattended(Lock& lock, sennit_peer* to, iovec bytes, std::uint64_t tag, std::uint64_t value = 0);

/// An operation that its caller waits for.
class Awaited final : public Operation {
 public:
  template <typename Post>
  Awaited(Lock& lock, Post&& post) {
    post_patiently(lock, [&] { return post(this); });
  }
  /// Returns its `value`.
  std::uint64_t wait(Lock& lock) {
    while (!ended_) lock.pause();
    check(result_of(*this));
    return value;
  }

 private:
  void on_end() noexcept override { ended_ = true; }

  bool ended_ = false;
};

/// Every call needs the lock.
class Network final : Operation {
 public:
  /// Opens the endpoint, and tells the launcher its address. `on_lost` hears of peers that die or are cut
  /// off.
  explicit Network(void (*on_lost)());
  ~Network() override;

  [[nodiscard]] sennit_endpoint* endpoint() const { return endpoint_; }
  /// It connects when it is first used.
  sennit_peer* peer_of(Name name);
  Name name_of(sennit_peer* of);
  /// Connects now, asleep. False if that fails or gives another link than shared memory.
  bool meet_neighbour(Name name);
  void await_connection(Lock& lock, sennit_peer* to);
  /// Empty until it is connected.
  [[nodiscard]] std::string_view link(sennit_peer* to) const;
  [[nodiscard]] bool connected(sennit_peer* to) const { return !link(to).empty(); }
  /// Whether the status means that this peer, which may be null, has finalised.
  [[nodiscard]] bool has_left(sennit_status answer, sennit_peer* who) const {
    return answer == SENNIT_PEER_LOST && who != nullptr && sennit_peer_left(endpoint_, who) != 0;
  }
  /// A request for sennit_peek().
  sennit_request& sight() { return sight_; }
  /// One for a receive that its caller waits for, outside the queue.
  sennit_request& lone() { return lone_; }
  [[nodiscard]] const std::unordered_set<Name>& lost() const { return lost_; }

 private:
  void on_end() noexcept override;

  sennit_endpoint* endpoint_ = nullptr;
  void (*const on_lost_)();
  sennit_request sight_ = SENNIT_REQUEST_INIT;
  sennit_request lone_ = SENNIT_REQUEST_INIT;
  std::unordered_map<Name, sennit_peer*> peers_;
  std::unordered_map<sennit_peer*, Name> names_;  ///< It holds each of them.
  std::unordered_set<Name> lost_;
};

/// Set from the choice of the component until it is finalised. A process that ends before that leaves it be.
inline Network* network = nullptr;

}  // namespace sennit::openmpi
