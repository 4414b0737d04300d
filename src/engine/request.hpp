// What a face and the engine say to each other.
#pragma once

#include <cstdint>
#include <span>

#include "engine/arithmetic.hpp"
#include "memory/gpu/path.hpp"
#include "memory/region.hpp"
#include "wire/frames.hpp"

namespace sennit::engine {

class Peer;

using wire::Block;
using wire::Space;
using OperationId = wire::Id;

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
  /// That of a region around the segments, if the face knows one. It saves asking the GPU's driver.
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

struct Completion {
  void* context = nullptr;
  std::uint64_t cookie = 0;
  std::size_t size = 0;    ///< The bytes moved; for a peek, the message's size.
  void* buffer = nullptr;  ///< This and the next three describe a received message.
  std::uint64_t data = 0;
  std::uint64_t tag = 0;
  std::size_t overflow = 0;  ///< The bytes that did not fit.
  Peer* peer = nullptr;      ///< Valid during the call.
  Errc error = Errc::ok;
  bool has_data = false;
  bool has_message = true;  ///< False if it only says that a multiple receive has ended.
  bool released = false;    ///< The last completion of a multiple receive.
  const char* reason =
      nullptr;  ///< The cause of an error, valid during the call; null if describe() says all.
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

/// The face. It is called under the endpoint's lock, also from inside a post, and must not call the engine.
class Listener {
 public:
  /// Exactly once for each request that was accepted, and once for each message of a multiple receive.
  virtual void on_complete(const Completion& completion) = 0;
  virtual void on_access(const Access& access) = 0;

 protected:
  ~Listener() = default;
};

struct DeviceSettings {
  bool locate = false;  ///< Whether a buffer may be device memory. If not, no driver is ever asked.
  memory::PeerToPeer mode = memory::PeerToPeer::allowed;
  std::size_t staging_size = MiB;
  std::size_t mappings = 1;
  bool verbose = false;
};

namespace limit {
/// Open operations of one endpoint, for each direction. Beyond that a post answers Errc::again.
constexpr std::size_t operations = wire::max_open_offers;
/// Copies of injected bytes that one endpoint holds.
constexpr std::size_t copied_bytes = 128 * MiB;
constexpr std::size_t atomic_blocks = 64;
}  // namespace limit

}  // namespace sennit::engine
