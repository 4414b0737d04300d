// Sennit's C++ API: a header over the C interface. docs/api.md is the manual.
//
// Failures come back in a Result; a call that gives a Request reports its failure through that request.
// Objects may be destroyed in any order. Unless Options::thread_safe is set, one thread at a time may use,
// copy or destroy an endpoint and all that came from it. get() gives the handle for the calls of sennit.h.
#pragma once

#include <memory>
#include <string_view>

#include "sennit/result.hpp"
#include "sennit/sennit.h"
#include "sennit/types.hpp"

namespace sennit {

namespace detail {
struct Flight;

template <auto end>
struct Deleter {
  template <typename Handle>
  void operator()(Handle* handle) const noexcept {
    end(handle);
  }
};
}  // namespace detail

class Request;
class Remote;

/// "0.1.0", of the library that is loaded.
inline const char* version() noexcept;

/// One life of another endpoint. Once it is lost it stays lost; connect again to reach its successor.
class Peer {
 public:
  Peer() = default;
  /// Holds a peer of the C interface.
  inline Peer(sennit_endpoint* endpoint, sennit_peer* peer) noexcept;
  Peer(const Peer& other) noexcept : Peer(other.endpoint_, other.peer_) {}
  Peer(Peer&& other) noexcept
      : endpoint_(std::exchange(other.endpoint_, nullptr)), peer_(std::exchange(other.peer_, nullptr)) {}
  Peer& operator=(Peer other) noexcept {
    std::swap(endpoint_, other.endpoint_);
    std::swap(peer_, other.peer_);
    return *this;
  }
  ~Peer() {
    if (peer_ != nullptr) sennit_peer_release(endpoint_, peer_);
  }

  [[nodiscard]] sennit_peer* get() const noexcept { return peer_; }
  [[nodiscard]] sennit_endpoint* endpoint() const noexcept { return endpoint_; }
  explicit operator bool() const noexcept { return peer_ != nullptr; }
  bool operator==(const Peer& other) const noexcept { return peer_ == other.peer_; }
  /// Differs for every peer that the endpoint has had; 0 for an empty Peer.
  [[nodiscard]] std::uint64_t id() const noexcept { return query().id; }
  /// Its Options::name.
  [[nodiscard]] std::string name() const { return query().name; }

  /// Done when the buffer may be used again, and the message will arrive however this process ends.
  inline Request send(ConstBuffer message, std::uint64_t tag = 0) const noexcept;
  // As in Endpoint, but from this peer only. These fail if it is lost.
  inline Request recv(Buffer into, Match match = any_tag) const noexcept;
  inline Request recv_message(Match match = any_tag) const noexcept;
  inline Request notification() const noexcept;
  /// Sends a notification that follows no transfer.
  inline Request notify(ConstBuffer notice) const noexcept;

  /// Takes a Region::handle() of the peer's. If the region can be mapped, it waits for that: for `timeout`,
  /// or with none for 2 seconds. Until the mapping comes, transfers go through the peer.
  inline Result<Remote> attach(ConstBuffer handle, Timeout timeout = forever) const noexcept;

  [[nodiscard]] bool alive() const noexcept { return sennit_peer_status(endpoint_, peer_) == SENNIT_OK; }
  [[nodiscard]] inline Path path() const;
  [[nodiscard]] inline Statistics statistics() const noexcept;
  /// Ends the connection, cancels the requests that name the peer, and drops its messages.
  void close() const noexcept { sennit_peer_close(endpoint_, peer_); }

 private:
  [[nodiscard]] inline sennit_peer_info query() const noexcept;

  sennit_endpoint* endpoint_ = nullptr;
  sennit_peer* peer_ = nullptr;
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

/// An operation in flight. Destroying it aborts it.
class [[nodiscard]] Request {
 public:
  /// A request that is done, and moved nothing.
  Request() = default;
  /// One that was refused.
  explicit Request(const Error& refusal) noexcept : refusal_(refusal) {}
  /// A send or transfer that ended within its call.
  Request(std::size_t size, std::uint64_t tag) noexcept : size_(size), tag_(tag) {}
  Request(Request&& other) noexcept
      : flight_(std::exchange(other.flight_, nullptr)),
        size_(other.size_),
        tag_(other.tag_),
        refusal_(std::move(other.refusal_)) {}
  Request& operator=(Request&& other) noexcept {
    detail::Flight* taken = std::exchange(other.flight_, nullptr);
    if (flight_ != nullptr) release();
    flight_ = taken;
    size_ = other.size_;
    tag_ = other.tag_;
    refusal_ = other.refusal_;
    return *this;
  }
  ~Request() {
    if (flight_ != nullptr) release();
  }

  /// All but the first have a Status::source, and give their result back unless the program has seen it.
  enum class Kind : std::uint8_t { acts, receives_into, receives_whole, takes_notification };
  /// Owns a request of sennit.h. `post` passes it to a call there, and returns that call's status.
  template <typename Post>
  static Request start(sennit_endpoint* endpoint, Kind kind, Post&& post) noexcept;

  /// Null if it ended within its call.
  [[nodiscard]] inline sennit_request* get() const noexcept;
  /// Errc::timed_out leaves the request open. Once it is done, every call gives the same answer.
  inline Result<Status> wait(Timeout timeout = forever) noexcept;  // NOLINT(bugprone-exception-escape)
  /// Whether it has ended, in success or failure. It makes no progress; Endpoint::progress() does.
  [[nodiscard]] inline bool done() const noexcept;
  /// It never started, because of its arguments or a closed endpoint.
  [[nodiscard]] bool refused() const noexcept { return refusal_.has_value(); }
  /// Ends a read or write now, and anything else if no message is lost by that. wait() tells the outcome.
  inline void cancel() noexcept;
  /// Ends it now; nothing touches its buffer afterwards. A receive gives its message to the next one, unless
  /// wait() has returned it, or done() has said that the buffer holds it.
  inline void abort() noexcept;

 private:
  friend class Endpoint;
  friend class Peer;

  static inline Request receive(sennit_endpoint* endpoint, sennit_peer* from, Buffer into,
                                Match match) noexcept;
  static inline Request receive(sennit_endpoint* endpoint, sennit_peer* from, Kind kind,
                                Match match) noexcept;
  inline Result<Status> success() noexcept;  // NOLINT(bugprone-exception-escape)
  inline void release() noexcept;

  detail::Flight* flight_ = nullptr;
  std::size_t size_ = 0;  ///< This and the tag are the result if it ended within its call.
  std::uint64_t tag_ = 0;
  std::optional<Error> refusal_;
};

/// Memory that peers can read and write. Destroying it closes it, and frees what allocate() gave.
class Region {
 public:
  [[nodiscard]] sennit_region* get() const noexcept { return region_.get(); }
  /// Give these bytes to a peer for Peer::attach(). They last as long as the region.
  [[nodiscard]] ConstBuffer handle() const noexcept { return {query().handle, query().handle_size}; }
  [[nodiscard]] Buffer bytes() const noexcept { return {query().memory, query().size}; }
  [[nodiscard]] Device device() const noexcept {
    return {static_cast<MemoryKind>(query().kind), query().device};
  }
  /// Peers' transfers fail from here on, those under way too. The memory stays.
  void close() noexcept { sennit_region_close(region_.get()); }

 private:
  friend class Endpoint;
  [[nodiscard]] inline sennit_region_info query() const noexcept;

  std::unique_ptr<sennit_region, detail::Deleter<sennit_region_free>> region_;
};

/// A read or write whose blocks have been checked and merged once, to be posted any number of times.
class Transfer {
 public:
  [[nodiscard]] sennit_transfer* get() const noexcept { return transfer_.get(); }
  inline Request post(Notice notify = {}) const noexcept;
  /// The bytes that each post moves.
  [[nodiscard]] std::size_t size() const noexcept { return sennit_transfer_size(get()); }
  /// How many blocks of the remote region are left after neighbours were merged.
  [[nodiscard]] std::size_t blocks() const noexcept { return sennit_transfer_blocks(get()); }

 private:
  friend class Remote;
  std::shared_ptr<sennit_transfer> transfer_;
};

/// A peer's region. Transfers are in no order among themselves; one that is done is visible at the target.
class Remote {
 public:
  [[nodiscard]] sennit_remote* get() const noexcept { return remote_.get(); }

  Request read(Buffer local, const Blocks& blocks = {}, Notice notify = {}) const noexcept {
    return move(SENNIT_READ, local, blocks, notify);
  }
  Request write(ConstBuffer local, const Blocks& blocks = {}, Notice notify = {}) const noexcept {
    return move(SENNIT_WRITE, local, blocks, notify);
  }
  Result<Transfer> prepare_read(Buffer local, const Blocks& blocks = {}) const noexcept {
    return prepare(SENNIT_READ, local, blocks);
  }
  Result<Transfer> prepare_write(ConstBuffer local, const Blocks& blocks = {}) const noexcept {
    return prepare(SENNIT_WRITE, local, blocks);
  }

  // Atomics on the 64-bit word at an offset that is a multiple of 8. Status::value is its old value.
  Request fetch_add(std::uint64_t offset, std::uint64_t amount) const noexcept {
    return atomic(SENNIT_FETCH_ADD, offset, amount, 0);
  }
  Request exchange(std::uint64_t offset, std::uint64_t value) const noexcept {
    return atomic(SENNIT_EXCHANGE, offset, value, 0);
  }
  Request compare_exchange(std::uint64_t offset, std::uint64_t expected, std::uint64_t value) const noexcept {
    return atomic(SENNIT_COMPARE_EXCHANGE, offset, value, expected);
  }

  [[nodiscard]] std::size_t size() const noexcept { return sennit_remote_size(get()); }
  /// The region is in this process's address space, so a transfer of host memory is one plain copy.
  [[nodiscard]] bool mapped() const noexcept { return sennit_remote_mapped(get()) != 0; }

 private:
  friend class Peer;
  inline Request move(sennit_direction direction, ConstBuffer local, const Blocks& blocks,
                      const Notice& notify) const noexcept;
  inline Result<Transfer> prepare(sennit_direction direction, ConstBuffer local,
                                  const Blocks& blocks) const noexcept;
  inline Request atomic(sennit_operator operation, std::uint64_t offset, std::uint64_t operand,
                        std::uint64_t expected) const noexcept;

  std::shared_ptr<sennit_remote> remote_;
};

class Endpoint {
 public:
  static inline Result<Endpoint> open(const Options& options = {}) noexcept;
  [[nodiscard]] sennit_endpoint* get() const noexcept { return endpoint_.get(); }

  /// Cancels open requests, and closes the regions.
  void close() noexcept { sennit_close(endpoint_.get()); }

  /// A short text that lets its holder connect, so keep it as private as the data.
  [[nodiscard]] std::string address() const { return sennit_address(get()); }
  /// The TCP port that it listens on; 0 if it can be reached on this host only.
  [[nodiscard]] std::uint16_t port() const noexcept { return sennit_port(get()); }
  /// Takes an address() or "HOST:PORT", and waits until the peer has been reached.
  inline Result<Peer> connect(std::string_view address, Timeout timeout = forever) const noexcept;
  /// Those that are connected now, whichever end asked.
  [[nodiscard]] inline std::vector<Peer> peers() const;

  /// Receives from any peer. A longer message fills the buffer and gives Errc::truncated.
  Request recv(Buffer into, Match match = any_tag) const noexcept {
    return Request::receive(get(), nullptr, into, match);
  }
  /// Receives a message of any size into Status::data.
  Request recv_message(Match match = any_tag) const noexcept {
    return Request::receive(get(), nullptr, Request::Kind::receives_whole, match);
  }
  /// Receives a notification into Status::data. Unless wait() returns it, a later request gets it.
  Request notification() const noexcept {
    return Request::receive(get(), nullptr, Request::Kind::takes_notification, any_tag);
  }

  /// Requests on this GPU memory that are posted from here on wait for the work that is now queued on a CUDA
  /// or HIP stream. This does not wait itself; see sennit_follow_stream().
  inline Result<std::monostate> follow_stream(ConstBuffer memory, void* stream) const noexcept;

  /// The memory must outlive the region. Peers can write to it unless it is read-only.
  inline Result<Region> register_memory(Buffer memory) const noexcept;
  inline Result<Region> register_read_only(ConstBuffer memory) const noexcept;
  /// Host memory starts as zeros, and peers on this host map it.
  inline Result<Region> allocate(std::size_t size, Device device = {}, bool read_only = false) const noexcept;

  /// Does what can be done without waiting. True if anything happened.
  bool progress() const noexcept { return sennit_progress(get()) != 0; }  // NOLINT(modernize-use-nodiscard)
  /// For an event loop: call arm(), look at the requests, and if arm() gave true, sleep until this is
  /// readable.
  [[nodiscard]] inline Result<int> descriptor() const noexcept;
  [[nodiscard]] bool arm() const noexcept { return sennit_arm(get()) != 0; }

 private:
  static inline Result<Region> region_of(sennit_status status, sennit_region* const& made) noexcept;

  std::unique_ptr<sennit_endpoint, detail::Deleter<sennit_endpoint_free>> endpoint_;
};

}  // namespace sennit

#include "sennit/inline.hpp"
