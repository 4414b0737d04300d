// What a front end and the engine say to each other.
#pragma once

#include <cstdint>
#include <memory>
#include <span>

#include "engine/arithmetic.hpp"
#include "memory/gpu/path.hpp"
#include "memory/region.hpp"
#include "wire/frames.hpp"

namespace sennit::engine {

class Peer;
struct Operation;

using wire::Block;
using wire::Space;
using OperationId = wire::Id;
using OwnedBytes = std::unique_ptr<std::byte[]>;

/// Bits for Request::options.
namespace option {
constexpr std::uint32_t has_data = wire::flag::has_data;
/// The buffer is the caller's again when the call returns, and close waits until the bytes have left.
constexpr std::uint32_t inject = 1U << 3;
/// Another request follows at once, so the link may hold this one back.
constexpr std::uint32_t more = 1U << 4;
// A send completes when its buffer is free, unless one of these three asks for more.
constexpr std::uint32_t on_arrival = 1U << 5;   ///< It no longer depends on this process or a network.
constexpr std::uint32_t on_delivery = 1U << 6;  ///< The peer's engine has taken it.
constexpr std::uint32_t on_match = 1U << 7;     ///< A receive has taken it.
// Requests to one peer start in order. These also hold one back until earlier ones have ended.
constexpr std::uint32_t after_all = 1U << 8;
constexpr std::uint32_t after_writes = 1U << 9;
constexpr std::uint32_t after_reads = 1U << 10;
/// A receive whose buffer takes message after message.
constexpr std::uint32_t multiple = 1U << 11;
// What a peek does with the message that it finds.
constexpr std::uint32_t claim = 1U << 12;
constexpr std::uint32_t discard = 1U << 13;
/// A receive with no buffer. The engine allocates one for the message, and the completion hands it over.
constexpr std::uint32_t any_size = 1U << 14;
/// A read or write that later requests may pass, and that a cancel ends however far it has come.
constexpr std::uint32_t unordered = 1U << 15;
/// No completion is wanted.
constexpr std::uint32_t silent = 1U << 16;
/// Nobody will wait for it, so close does, as for option::inject.
constexpr std::uint32_t detached = 1U << 17;
/// A receive whose bytes go to Listener::on_bytes. Its one segment has a size, but no address.
constexpr std::uint32_t consumed = 1U << 18;
/// A read or write in which the peer's engine takes part. Unless it is unordered, it passes no message.
constexpr std::uint32_t served = 1U << 24;
}  // namespace option

/// The engine keeps nothing of this but the memory that the segments describe.
struct Request {
  Peer* peer = nullptr;  ///< Null in a receive from any source.
  memory::Segments segments;
  std::size_t size = 0;  ///< The segments' total.
  void* context = nullptr;
  std::uint64_t cookie = 0;  ///< Comes back in the completion, like the context.
  std::uint64_t tag = 0;
  std::uint64_t ignore = 0;
  std::uint64_t data = 0;
  std::uint32_t options = 0;
  Space space = Space::untagged;
  /// That of a region around the segments, if the front end knows one. It saves asking the GPU's driver.
  const memory::Placement* placement = nullptr;
  OperationId* id = nullptr;  ///< If set, gets a name for cancel(), unless the request ends within the call.
};

/// The operands are the request's segments, and are copied before the call returns, like `compare`.
struct Atomic {
  Operator operation;
  Datatype datatype;
  memory::Segments compare;
  memory::Segments result;  ///< Gets the old values; empty if they are not wanted.
};

/// What the peer is told once a transfer has succeeded. It is copied before the call returns.
struct Notification {
  Bytes bytes;
  std::uint64_t tag = 0;
};

enum class Direction : std::uint8_t { read, write };

/// A peer's region, as its handle describes it.
struct RemoteRegion {
  std::uint64_t key = 0;
  std::uint64_t size = 0;
  std::uint8_t rights = 0;
  bool mappable = false;
  bool querying = false;  ///< The peer has been asked for its memory, and has not answered.
  bool closed = false;    ///< It has answered that the region is closed.
  std::shared_ptr<const memory::SharedRegion> mapping;
};

struct Completion {
  void* context = nullptr;
  std::uint64_t cookie = 0;
  std::size_t size = 0;    ///< The bytes moved; for a peek, the message's size.
  void* buffer = nullptr;  ///< This and the next three describe a received message.
  std::uint64_t data = 0;
  std::uint64_t tag = 0;
  std::size_t overflow = 0;     ///< The bytes that did not fit.
  std::uint64_t sequence = 0;   ///< The message's place in the order of arrival; 0 if none was matched.
  OwnedBytes* bytes = nullptr;  ///< The whole message, if the engine holds it, for the listener to take.
  Peer* peer = nullptr;         ///< Valid during the call.
  Errc error = Errc::ok;
  bool has_data = false;
  bool has_message = true;  ///< False if it only says that a multiple receive has ended.
  bool released = false;    ///< The last completion of a multiple receive.
  const char* reason =
      nullptr;  ///< The cause of an error, valid during the call; null if describe() says all.
};

/// The outcome of a receive that the program never saw, for a later receive to get.
struct ReturnedMessage {
  Peer& peer;
  Space space;
  std::uint64_t tag;
  std::optional<std::uint64_t> data;
  std::uint64_t sequence;
  std::size_t size;
  memory::Segments segments;  ///< Where the message is now, unless it is in `owned`.
  OwnedBytes owned;
  Errc error;  ///< What the receive failed with, as the next one then does.
  std::string_view reason;
};

/// An open request, for people.
struct Pending {
  std::string_view kind;  ///< Such as "send" or "read".
  Peer* peer;             ///< Null in a receive from any source.
  std::uint64_t tag;
  std::size_t size;
  std::size_t moved;
  std::string_view waits_for;
};

/// A peer's read, write or atomic on a region here, which has just ended.
struct Access {
  Peer* peer;
  const memory::Region* region;  ///< That of the first block; null if there was none.
  std::size_t size;
  std::uint64_t data;
  bool has_data;
  bool read;  ///< The peer got bytes: a read or a fetching atomic.
  bool atomic;
};

/// The front end. It is called under the endpoint's lock, also from inside a post, and must not call the
/// engine.
class Listener {
 public:
  /// Exactly once for each request that was accepted, and once for each message of a multiple receive.
  virtual void on_complete(const Completion& completion) = 0;
  /// The same for a receive of one segment that got a whole message, so that a front end can save making the
  /// Completion. The operation has been closed, and its pattern has the message's tag.
  virtual void on_received(const Operation& receive, Peer& peer, std::size_t size, std::uint64_t sequence,
                           bool has_data) noexcept;
  /// The next bytes of a receive with option::consumed. The peer may be able to change them.
  virtual void on_bytes(void* /*context*/, Bytes /*bytes*/) {}
  virtual void on_access(const Access& access) = 0;
  /// The peer has connected, has ended, or could not be reached.
  virtual void on_peer(Peer& /*peer*/) {}

 protected:
  ~Listener() = default;
};

/// What the engine needs from the endpoint around it.
class Environment {
 public:
  /// Starts to reach the peer. Engine::connect or Engine::give_up follows, but not inside this call.
  virtual void dial(Peer& peer) = 0;
  /// Has Engine::progress called within a millisecond, even if the program never calls again.
  virtual void poll_soon() = 0;
  /// "peer 3", for error texts.
  virtual std::string name_of(const Peer& peer) = 0;
  /// The peer has just ended; its channel is still open.
  virtual void on_ended(Peer& peer) = 0;

 protected:
  ~Environment() = default;
};

struct DeviceSettings {
  bool locate = false;  ///< Whether a buffer may be device memory. If not, no driver is ever asked.
  memory::PeerToPeer mode = memory::PeerToPeer::allowed;
  std::size_t staging_size = MiB;
  std::size_t mappings = 16;
  bool verbose = false;
};

namespace limit {
/// Open sends and accesses of one endpoint, and its copies of injected bytes. Beyond either, a post answers
/// Errc::again. Both limits double while that has lasted for seconds, up to `growth` times these.
constexpr std::size_t operations = 131072;
constexpr std::size_t copied_bytes = 128 * MiB;
constexpr std::size_t growth = wire::max_open_offers / operations;
/// Open receives. Beyond that a post answers Errc::exhausted, since a retry might never succeed.
constexpr std::size_t receives = 16 * 1024 * 1024;
constexpr std::size_t atomic_blocks = 64;
constexpr std::size_t blocks = 64 * 1024 * 1024;  ///< Of one transfer.
/// A receive that is too small allocates no more than this for the whole message, in case it gives that back.
constexpr std::size_t uncut = 256 * MiB;
/// Transfers of up to this size pass larger ones to the same peer.
constexpr std::size_t small_transfer = 256 * KiB;
}  // namespace limit

}  // namespace sennit::engine
