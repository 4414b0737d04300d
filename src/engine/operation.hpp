// What the engine remembers: requests that have not ended, and messages that nobody has asked for yet.
#pragma once

#include <array>
#include <cassert>
#include <optional>
#include <string>
#include <vector>

#include "base/list.hpp"
#include "engine/index.hpp"
#include "engine/request.hpp"
#include "transport/contract/channel.hpp"

namespace sennit::memory {
class CopyJob;
}

namespace sennit::engine {

class Mover;
struct DeviceState;
struct Operation;
struct UnexpectedMessage;

enum class Role : std::uint8_t {
  none,  ///< In the pool.
  receive,
  send,
  write,
  read,
  atomic,
  query,        ///< For the memory of a peer's region.
  transfer,     ///< A read or write that is done by parts or by a copy job, and may end with a notification.
  serve_write,  ///< This and the next are a peer's requests.
  serve_read,
};

/// docs/architecture.md has the transitions.
enum class Stage : std::uint8_t {
  posted,     ///< A receive in the matcher.
  queued,     ///< In its peer's send queue.
  sending,    ///< Its first frame has left, and its bytes follow.
  offered,    ///< A source whose sink has yet to pull or fetch.
  streaming,  ///< A source that sends `data` frames.
  waiting,    ///< Only an answer, or the end of its parts, is missing.
  arriving,   ///< A sink for the payload that follows its frame.
  pulling,    ///< A sink that the link or a device fills.
  fetching,   ///< A sink for `data` frames.
  copying,    ///< A transfer in which the peer takes no part.
};

/// What a started operation counts as, for fences and limits.
enum class Outstanding : std::uint8_t { none, message, eager_write, offered_write, read, service };

/// What came of trying to send an operation's next frame.
enum class Step : std::uint8_t {
  done,
  no_room,  ///< The link is full, and reports work once it has room.
  held,     ///< It waits for a frame from the peer, which wakes the queue.
  pending,  ///< It waits for a device, so it is tried again at every poll.
};

struct DeviceStateReturn {
  void operator()(DeviceState* state) const noexcept;
};

/// The bytes on their way. This is the movers' state.
struct Transit {
  Mover* mover = nullptr;  ///< Null until one has been chosen.
  memory::Cursor cursor;   ///< The bytes that are still to be streamed.
  std::optional<transport::ExposureId> exposure;
  bool streamed_by_choice = false;  ///< The link could have pulled it, and wants to hear of its end.
  std::unique_ptr<DeviceState, DeviceStateReturn> device;
  std::shared_ptr<memory::CopyJob> job;
};

/// The state of a receive that has its message.
struct Matched {
  std::uint64_t sequence = 0;
  std::size_t overflow = 0;
  std::size_t charge = 0;  ///< Credit to give back.
  OwnedBytes owned;        ///< The buffer, if the engine made it.
  /// A receive that was given back in mid-transfer goes on into `owned`. It fills an unexpected message, and
  /// once a later receive has taken that, it is the `filler` of that `taker`.
  UnexpectedMessage* fills = nullptr;
  Operation* taker = nullptr;
  Operation* filler = nullptr;
};

/// The state of a transfer or a multiple receive, which ends after its parts.
struct Whole {
  std::uint32_t open_parts = 0;
  std::size_t used = 0;   ///< The bytes of a transfer's finished parts, or of a multiple receive's messages.
  Errc error = Errc::ok;  ///< The first among its parts.
  bool writes = false;
  enum class Notify : std::uint8_t { no, later, started } notify = Notify::no;
};

/// The state that the fast path of a small message does not need.
struct Extras {
  Transit transit;
  Matched matched;
  Whole whole;
  Operation* parent = nullptr;
  wire::Id remote = wire::Id::none;  ///< The peer's operation that waits for our `done` or `data`.
  Outstanding outstanding = Outstanding::none;
  bool bulk = false;           ///< It belongs to a large transfer, which small ones may pass.
  bool two_sided = false;      ///< Of an access: the link has failed to do it by itself.
  bool awaits_answer = false;  ///< Of an access that the peer's engine has been asked for.
  bool retracted = false;      ///< Of a send: the peer has been asked to drop the offer.
  Errc withdrawn = Errc::ok;   ///< Of a send that only keeps the place of one that ended with this.
  bool atomic = false;         ///< Of a service.
  Operator operation{};
  Datatype datatype{};
  std::uint64_t receipt = 0;  ///< The count that a receipt must reach to end this send.
  OwnedBytes copy;            ///< Injected bytes, atomic operands or a notification.
  std::size_t copied = 0;
  const memory::Region* region = nullptr;  ///< Of a service.
  std::shared_ptr<RemoteRegion> queried;
};

/// These keep their room when an operation is reused.
struct Lists {
  std::vector<iovec> segments;
  std::vector<Block> blocks;
  std::vector<iovec> extents;   ///< As in transport::Access.
  std::vector<wire::Id> parts;  ///< Some may have ended.
  std::string reason;           ///< For Whole::error.
};

struct Details : Extras, Lists {
  /// Keeps the first error. Without memory for the reason, the code must do.
  void note_error(Errc code, const char* text) noexcept {
    if (whole.error != Errc::ok) return;
    whole.error = code;
    try {
      reason = text == nullptr ? "" : text;
    } catch (const std::bad_alloc&) {
      reason.clear();
    }
  }

  void clear() {
    Extras fresh;  // Not `{}`, which the compiler clears with a string instruction that is slow to start.
    static_cast<Extras&>(*this) = std::move(fresh);
    segments.clear();
    blocks.clear();
    extents.clear();
    parts.clear();
    reason.clear();
  }
};

struct alignas(cache_line) Operation : ListHook<> {
  Pattern pattern;  ///< Of a receive. Afterwards, and in a send, `tag` is the message's.
  iovec segment{};  ///< The buffer, unless it has several segments.
  Role role = Role::none;
  Stage stage = Stage::posted;
  Space space = Space::untagged;
  bool plain = true;  ///< A posted receive with one segment in host memory, and no use of `details`.
  std::uint32_t options = 0;
  void* context = nullptr;
  std::uint64_t cookie = 0;
  Peer* peer = nullptr;
  union {
    std::uint64_t order = 0;  ///< Of posting, among the receives in an index.
    Operation* next_free;
  };
  IndexHook<Operation> indexed;
  std::uint32_t slot = 0;
  std::uint32_t generation = 1;
  // A receive of a small message touches only the two cache lines above.
  std::uint64_t data = 0;
  memory::Buffer buffer;
  /// Made on first need and kept, so that a posted receive stays small and reuse allocates nothing.
  std::unique_ptr<Details> details;

  [[nodiscard]] wire::Id id() const { return wire::Id{std::uint64_t{generation} << 32 | slot}; }
  [[nodiscard]] bool has(std::uint32_t option) const { return (options & option) != 0; }
  [[nodiscard]] bool is_service() const { return role >= Role::serve_write; }
  /// Whether close waits for it, instead of aborting it.
  [[nodiscard]] bool outlasts_close() const {
    return has(option::inject | option::detached) ||
           (!plain && details->parent != nullptr && details->parent->has(option::detached));
  }
  [[nodiscard]] Transit& transit() const { return details->transit; }
  [[nodiscard]] Matched& matched() const { return details->matched; }
  [[nodiscard]] Whole& whole() const { return details->whole; }

  void use_details() {
    if (!details) details = std::make_unique<Details>();
    plain = false;
  }

  /// For host memory.
  void set_buffer(memory::Segments segments, std::size_t size) {
    segment = segments.empty() ? iovec{} : segments.front();
    if (segments.size() > 1 && details->segments.data() != segments.data())
      details->segments.assign(segments.begin(), segments.end());
    buffer = {segments.size() > 1 ? memory::Segments(details->segments) : memory::Segments(&segment, 1),
              size};
  }

  void set_buffer(std::byte* bytes, std::size_t size) {
    segment = {bytes, size};
    buffer = {{&segment, 1}, size};
  }

  void rewind() const { transit().cursor = {buffer.segments, buffer.size}; }
};
static_assert(sizeof(Operation) == 3 * cache_line);

/// A message that came before its receive. It is in the queue of its space, and in its sender's list.
struct UnexpectedMessage : ListHook<>, ListHook<Peer> {
  static constexpr std::size_t shapes = 4;

  enum class Kind : std::uint8_t {
    eager,     ///< bytes() has the message, or its start while the rest arrives. It is charged to credit.
    offer,     ///< bytes() has the ticket, and the message is with its sender.
    returned,  ///< A receive gave it back. bytes() has it, unless `filler` is still at work.
    failed,    ///< It cannot be delivered. bytes() has the reason.
  };

  Peer* peer = nullptr;
  wire::Envelope envelope{};
  std::uint64_t sequence = 0;
  std::size_t size = 0;
  std::size_t stored = 0;  ///< How much is in bytes().
  Kind kind = Kind::eager;
  Errc error = Errc::ok;
  bool claimed = false;    ///< A peek has taken it out of its queue.
  bool expires = false;    ///< It has failed, and goes once enough later ones have.
  bool aside = false;      ///< It was given back, and is in a queue that receives do not search.
  bool displaced = false;  ///< It is in its queue, but not where its sequence number belongs.
  std::uint32_t slot = 0;
  union {
    Operation* filler = nullptr;
    UnexpectedMessage* next_free;
  };
  OwnedBytes large;
  std::array<std::byte, 32> small{};
  std::array<IndexHook<UnexpectedMessage>, shapes> indexed;

  std::byte* bytes() { return large ? large.get() : small.data(); }
  /// All of it is here, so it does not depend on its sender.
  [[nodiscard]] bool whole() const {
    return (kind == Kind::eager || kind == Kind::returned) && stored == size;
  }
};
static_assert(sizeof(UnexpectedMessage) <= wire::message_overhead);

}  // namespace sennit::engine
