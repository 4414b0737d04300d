// Sennit's C++ API. docs/api.md is the manual.
//
// Failures come back in a Result; a call that gives a Request reports its failure through that request.
// Objects may be destroyed in any order. Unless Options::thread_safe is set, one thread at a time may use,
// copy or destroy an endpoint and all that came from it.
#pragma once

#include <memory>
#include <string_view>

#include "sennit/result.hpp"
#include "sennit/types.hpp"

namespace sennit {

namespace engine {
class Peer;
}
namespace native {
class Core;
struct Task;
struct RegionState;
struct RemoteState;
struct Plan;
}  // namespace native

class Request;
class Remote;

/// "0.1.0", of the library that is loaded.
SENNIT_EXPORT const char* version() noexcept;

/// One life of another endpoint. Once it is lost it stays lost; connect again to reach its successor.
class SENNIT_EXPORT Peer {
 public:
  Peer() = default;
  Peer(const Peer& other) noexcept;
  Peer(Peer&& other) noexcept
      : core_(std::exchange(other.core_, nullptr)), peer_(std::exchange(other.peer_, nullptr)) {}
  Peer& operator=(Peer other) noexcept {
    std::swap(core_, other.core_);
    std::swap(peer_, other.peer_);
    return *this;
  }
  ~Peer() {
    if (core_ != nullptr) release();
  }

  explicit operator bool() const noexcept { return core_ != nullptr; }
  bool operator==(const Peer& other) const noexcept { return core_ == other.core_ && id() == other.id(); }
  /// Differs for every peer that the endpoint has had; 0 for an empty Peer.
  [[nodiscard]] std::uint64_t id() const noexcept;

  /// Done when the buffer may be used again.
  Request send(ConstBuffer message, std::uint64_t tag = 0) const noexcept;
  // As in Endpoint, but from this peer only. These fail if it is lost.
  Request recv(Buffer into, Match match = any_tag) const noexcept;
  Request recv_message(Match match = any_tag) const noexcept;
  Request notification() const noexcept;
  /// Sends a notification that follows no transfer.
  Request notify(ConstBuffer notice) const noexcept;

  /// Asks the peer for the region that a Region::handle() of its names, and maps it if it can.
  /// With no timeout, it waits for the setting connect_timeout.
  Result<Remote> attach(ConstBuffer handle, Timeout timeout = forever) const noexcept;

  [[nodiscard]] bool alive() const noexcept;
  [[nodiscard]] Path path() const;
  [[nodiscard]] Statistics statistics() const noexcept;

 private:
  friend class native::Core;
  void release() noexcept;

  native::Core* core_ = nullptr;
  engine::Peer* peer_ = nullptr;
};

/// What a request did.
struct Status {
  std::size_t size = 0;  ///< The bytes that moved.
  std::uint64_t tag = 0;
  std::uint64_t value = 0;            ///< What an atomic found.
  Peer source;                        ///< The sender of a message or notification.
  std::shared_ptr<std::byte[]> data;  ///< The `size` bytes that recv_message() or notification() got.

  [[nodiscard]] ConstBuffer bytes() const { return {data.get(), data ? size : 0}; }
  [[nodiscard]] std::string_view text() const {
    return {reinterpret_cast<const char*>(data.get()), bytes().size()};
  }
};

/// An operation in flight. Destroying it ends the operation at once; nothing touches its buffer afterwards.
class [[nodiscard, gnu::visibility("default")]] Request {
 public:
  /// A request that is done, and moved nothing.
  Request() = default;
  Request(Request && other) noexcept
      : task_(std::exchange(other.task_, nullptr)), size_(other.size_), tag_(other.tag_) {}
  Request& operator=(Request&& other) noexcept {
    Request old(std::move(other));
    std::swap(task_, old.task_);
    size_ = old.size_;
    tag_ = old.tag_;
    return *this;
  }
  ~Request() {
    if (task_ != nullptr) release();
  }

  /// Errc::timed_out leaves the request open. Once it is done, every call gives the same answer.
  Result<Status> wait(Timeout timeout = forever) noexcept {  // NOLINT(bugprone-exception-escape)
    return task_ == nullptr ? own_result() : wait_for_task(timeout);
  }
  /// Whether it has ended, in success or failure. It makes no progress; Endpoint::progress() does.
  [[nodiscard]] bool done() const noexcept { return task_ == nullptr || task_done(); }
  /// It never started, because of its arguments or a closed endpoint.
  [[nodiscard]] bool refused() const noexcept;
  /// Ends a read or write now, and anything else if no message is lost by that. wait() tells the outcome.
  void cancel() noexcept;

 private:
  friend class native::Core;
  // NOLINTNEXTLINE(bugprone-exception-escape): the result has a value.
  [[nodiscard]] Result<Status> own_result() const noexcept {
    Result<Status> result(std::in_place);
    result->size = size_;
    result->tag = tag_;
    return result;
  }
  Result<Status> wait_for_task(Timeout timeout) noexcept;
  [[nodiscard]] bool task_done() const noexcept;
  void release() noexcept;

  native::Task* task_ = nullptr;
  std::size_t size_ = 0;  ///< This and the tag are the result of a request that ended within its call.
  std::uint64_t tag_ = 0;
};

/// Memory that peers can read and write. Destroying it closes it, and frees what allocate() gave.
class SENNIT_EXPORT Region {
 public:
  Region() noexcept;
  Region(Region&& other) noexcept;
  Region& operator=(Region&& other) noexcept;
  ~Region();

  /// Give these bytes to a peer for Peer::attach(). They last as long as the region.
  [[nodiscard]] ConstBuffer handle() const noexcept;
  [[nodiscard]] Buffer bytes() const noexcept;
  [[nodiscard]] Device device() const noexcept;
  /// Peers' transfers fail from here on, those under way too. The memory stays.
  void close() noexcept;

 private:
  friend class Endpoint;
  std::unique_ptr<native::RegionState> state_;
};

/// A read or write whose blocks have been checked and merged once, to be posted any number of times.
class SENNIT_EXPORT Transfer {
 public:
  Request post(Notice notify = {}) const noexcept;
  /// The bytes that each post moves.
  [[nodiscard]] std::size_t size() const noexcept;
  /// How many blocks of the remote region are left after neighbours were merged.
  [[nodiscard]] std::size_t blocks() const noexcept;

 private:
  friend class Remote;
  std::shared_ptr<const native::RemoteState> remote_;
  std::shared_ptr<const native::Plan> plan_;
};

/// A peer's region. Transfers are in no order among themselves; one that is done is visible at the target.
class SENNIT_EXPORT Remote {
 public:
  Request read(Buffer local, const Blocks& blocks = {}, Notice notify = {}) const noexcept;
  Request write(ConstBuffer local, const Blocks& blocks = {}, Notice notify = {}) const noexcept;
  Result<Transfer> prepare_read(Buffer local, const Blocks& blocks = {}) const noexcept;
  Result<Transfer> prepare_write(ConstBuffer local, const Blocks& blocks = {}) const noexcept;

  // Atomics on the 64-bit word at an offset that is a multiple of 8. Status::value is its old value.
  Request fetch_add(std::uint64_t offset, std::uint64_t amount) const noexcept;
  Request exchange(std::uint64_t offset, std::uint64_t value) const noexcept;
  Request compare_exchange(std::uint64_t offset, std::uint64_t expected, std::uint64_t value) const noexcept;

  [[nodiscard]] std::size_t size() const noexcept;
  /// The region is in this process's address space, so a transfer of host memory is one plain copy.
  [[nodiscard]] bool mapped() const noexcept;

 private:
  friend class Peer;
  std::shared_ptr<const native::RemoteState> state_;
};

class SENNIT_EXPORT Endpoint {
 public:
  static Result<Endpoint> open(const Options& options = {}) noexcept;
  Endpoint() = default;
  Endpoint(Endpoint&& other) noexcept : core_(std::exchange(other.core_, nullptr)) {}
  Endpoint& operator=(Endpoint&& other) noexcept {
    Endpoint old(std::move(other));
    std::swap(core_, old.core_);
    return *this;
  }
  ~Endpoint();

  /// Cancels open requests, closes the regions, and lets what counts as sent leave.
  void close() noexcept;

  /// A short text that lets its holder connect, so keep it as private as the data.
  [[nodiscard]] std::string address() const;
  /// The TCP port that it listens on; 0 if it can be reached on this host only.
  [[nodiscard]] std::uint16_t port() const noexcept;
  /// Takes an address() or "HOST:PORT", and waits until the peer has been reached.
  Result<Peer> connect(std::string_view address, Timeout timeout = forever) const noexcept;
  /// Those that are connected now, whichever end asked.
  [[nodiscard]] std::vector<Peer> peers() const;

  /// Receives from any peer. A longer message fills the buffer and gives Errc::truncated.
  Request recv(Buffer into, Match match = any_tag) const noexcept;
  /// Receives a message of any size into Status::data.
  Request recv_message(Match match = any_tag) const noexcept;
  /// Receives a notification into Status::data. Unless wait() returns it, a later request gets it.
  Request notification() const noexcept;

  /// The memory must outlive the region. Peers can write to it unless it is read-only.
  Result<Region> register_memory(Buffer memory) const noexcept;
  Result<Region> register_read_only(ConstBuffer memory) const noexcept;
  /// Host memory starts as zeros, and peers on this host map it.
  Result<Region> allocate(std::size_t size, Device device = {}) const noexcept;

  /// Does what can be done without waiting. True if anything happened.
  bool progress() const noexcept;  // NOLINT(modernize-use-nodiscard)
  /// For an event loop: call arm(), look at the requests, and if arm() gave true, sleep until this is
  /// readable.
  [[nodiscard]] Result<int> descriptor() const noexcept;
  [[nodiscard]] bool arm() const noexcept;

 private:
  native::Core* core_ = nullptr;
};

}  // namespace sennit
