// The link contract, as the engine sees it: one Channel for each peer, and the Receiver behind it.
//
// A channel carries frames reliably and in order, and reports its end once. It knows no tags or requests.
// All calls, in both directions, are made under the endpoint's lock. A channel calls its receiver only from
// Link::poll or a poller event, never from inside one of the calls below; the receiver may call any of them.
#pragma once

#include <atomic>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "base/bytes.hpp"
#include "base/error.hpp"
#include "memory/buffer.hpp"
#include "wire/frames.hpp"

namespace sennit::transport {

/// The engine's name for a pull or an access, and a channel's name for a buffer that it has exposed.
enum class PullId : std::uint64_t {};
enum class ExposureId : std::uint64_t {};

/// A read or write of a peer's regions, or one part of a long list. Its lists last until it ends.
struct Access {
  bool writes = false;
  memory::Buffer local;
  std::span<const wire::Block> blocks;  ///< They add up to the size of `local`, which is not 0.
  /// For a link that must register local memory: sorted ranges around it that stay valid for as long as any
  /// part is open. There may be none.
  memory::Segments extents;
  std::uint64_t family = 0;  ///< The same for the parts of one list.
  std::size_t total = 0;     ///< The bytes of all parts.
};

class Receiver {
 public:
  /// Any frame but payload. The body is valid during the call, and the peer may be able to change it.
  virtual void on_frame(wire::Header header, const std::byte* body) = 0;
  /// The next bytes of payload, in pieces of any size.
  virtual void on_payload(Bytes bytes) = 0;

  /// Where up to `limit` of the next payload bytes belong, for a link that can put them there itself. If the
  /// answer is empty, use on_payload. It holds until the next call; report what was put there by on_landed.
  virtual memory::Segments landing(std::span<iovec> room, std::size_t limit) = 0;
  virtual void on_landed(std::size_t size) = 0;

  /// A pull or an access has ended. If it did not succeed, the engine moves the bytes with the peer's help.
  virtual void on_pulled(PullId pull, bool succeeded) = 0;

  /// The channel's end, after every frame that arrived. Unfinished pulls get no on_pulled. The receiver
  /// withdraws and abandons everything during the call; after it, the channel is as if closed.
  virtual void on_closed(const Error& reason) = 0;

  /// Set when a message has used up the posted receives. A link may clear it and leave its further frames for
  /// the next poll, by when the program may have posted more; otherwise each would be copied twice.
  bool stop_polling = false;

 protected:
  ~Receiver() = default;
};

struct Traits {
  std::string_view link;  ///< "self", "shm", "tcp" or "ofi".
  std::string reason;     ///< Why this link serves this peer, for people.
  std::size_t max_body = wire::guaranteed_body;
  std::size_t eager_limit = 0;     ///< Larger transfers wait until their destination is known.
  bool commit_is_arrival = false;  ///< A committed frame no longer depends on this process or a network.
  /// The peer's host takes bytes with no help from its process, and Channel::undelivered() shows that.
  bool host_acknowledges = false;
  bool keeps_receipts = false;  ///< One that is committed with `more` leaves even if this process ends.
  bool encrypted = false;
  bool lends_descriptors = false;  ///< Channel::lend_descriptor can work.
};

class Channel {
 public:
  virtual ~Channel() = default;

  [[nodiscard]] const Traits& traits() const { return traits_; }
  void attach(Receiver& receiver) { receiver_ = &receiver; }

  /// Room for a body of up to max_body bytes, or null if there is none now. Commit follows at once.
  /// After null, the link makes sure that a poll reports work, and wakes a sleeper, once there is room.
  virtual std::byte* reserve(std::size_t size) = 0;
  /// Sends the reserved body, of the size reserved. `more` allows, but never requires, holding it back for
  /// later frames. A link that holds bytes back sends them at its next poll, and calls Host::poll_soon.
  virtual void commit(wire::Header header, bool more) = 0;
  /// The same for a body that was written slowly, so that the link gains nothing by readying the next one's.
  virtual void commit_produced(wire::Header header) { commit(header, false); }

  /// Both in one call, for a body that is `word` and then the bytes at `rest`. False if there is no room.
  virtual bool send_frame(wire::Header header, std::uint64_t word, const std::byte* rest);

  /// Sends a prefix of these host bytes as payload and returns its size. After a short count, later calls
  /// offer the rest, which the link may read meanwhile. The default copies them into frames.
  virtual std::size_t write_payload(memory::Segments segments, bool more);
  /// The rest of the payload is about to change or to move. The link no longer reads it where it was.
  virtual void reclaim_payload() {}

  // Direct transfers are optional. The source exposes a buffer and sends the ticket in a frame; the sink
  // pulls.

  /// False if the link expects streaming to be faster than exposing this buffer.
  virtual bool prefers_exposure(const memory::Buffer& /*buffer*/) { return true; }
  /// Lets the peer pull `buffer`. Writes at most wire::max_ticket bytes and shrinks `ticket` to them.
  virtual std::optional<ExposureId> expose(const memory::Buffer& buffer, MutableBytes& ticket);
  /// Ends an exposure. When it returns, the peer reads no more of the buffer, and a pull that had not read
  /// all its bytes does not succeed. That may cost other transfers a new start.
  virtual void withdraw(ExposureId exposure);
  /// Ends one that the peer is known not to be reading.
  virtual void release(ExposureId exposure) { withdraw(exposure); }
  /// Asked once before each pull of host memory. False if the link expects streaming to be faster now.
  virtual bool prefers_pull(const memory::Buffer& /*into*/) { return true; }
  /// The stream that prefers_pull() asked for has ended, with all its bytes or not.
  virtual void end_stream(const memory::Buffer& /*into*/, bool /*arrived*/) {}
  /// Starts to fill `into` from the start of the peer's exposed buffer. False if it cannot. The ticket comes
  /// from the peer, so it is checked, and it is valid only during the call.
  virtual bool pull(PullId pull, Bytes ticket, const memory::Buffer& into);
  /// Ends an unfinished pull or access with no on_pulled. When it returns, nothing touches its buffer any
  /// more.
  virtual void abandon(PullId pull);

  // One-sided accesses are optional too. They reach the regions that the other Host lends, whose engine
  // is not told. A write that has succeeded is visible there.

  enum class Start : std::uint8_t { declined, started, done };
  /// It declines whatever is wrong, and leaves the error to the peer's engine.
  virtual Start access(PullId /*id*/, const Access& /*access*/) { return Start::declined; }
  /// The same for one block and host memory, if it can be done within the call.
  virtual bool access_now(bool /*writes*/, const wire::Block& /*block*/, void* /*local*/) { return false; }
  /// Accesses to that region are to come. True once the first of them will need nothing more from the peer.
  /// Until then, a poll that brings that nearer reports work.
  virtual bool prepare_access(std::uint64_t /*key*/) { return true; }
  /// Whether requests are open that only the peer's engine can end, whatever its program does.
  virtual void await_answers(bool /*any*/) {}

  /// Hands a copy of a descriptor to a peer on this host, which collects it by the number returned.
  virtual std::optional<std::uint32_t> lend_descriptor(int descriptor);
  /// The caller owns the result and must close it; negative if there is none of that number.
  virtual int collect_descriptor(std::uint32_t number);
  /// Two counters in memory that both ends share, or null. An end raises its own when it takes back device
  /// memory that the other may be reading, which no frame could say in time.
  enum class End : std::uint8_t { ours, theirs };
  virtual std::atomic<std::uint64_t>* recalls(End /*end*/) { return nullptr; }

  /// How many committed bytes would be lost if this process ended now. Close waits while it shrinks.
  /// It is also asked during Receiver::on_closed, and then counts what the peer never got.
  [[nodiscard]] virtual std::size_t undelivered() { return 0; }

  /// The engine is done with the channel, and has withdrawn and abandoned everything. The receiver is not
  /// called again. The link destroys the channel later, so this is safe from inside a receiver's call.
  virtual void close() = 0;

 protected:
  Traits traits_;
  Receiver* receiver_ = nullptr;
};

}  // namespace sennit::transport
