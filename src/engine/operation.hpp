// What the engine remembers: requests that have not ended, and messages that nobody has asked for yet.
#pragma once

#include <array>
#include <memory>
#include <optional>
#include <vector>

#include "base/list.hpp"
#include "engine/index.hpp"
#include "engine/request.hpp"
#include "transport/contract/channel.hpp"

namespace sennit::engine {

using OwnedBytes = std::unique_ptr<std::byte[]>;

enum class Role : std::uint8_t {
  none,  ///< In the pool.
  receive,
  send,
  write,
  read,
  atomic,
  group,        ///< A read or write with too many blocks for one frame; its parts do the work.
  serve_write,  ///< This and the next are a peer's requests.
  serve_read,
};

enum class Stage : std::uint8_t {
  posted,     ///< A receive in the matcher.
  queued,     ///< In its peer's backlog.
  sending,    ///< Its first frame has left, and its bytes follow.
  offered,    ///< A source whose sink has yet to pull or fetch.
  streaming,  ///< A source that sends `data` frames.
  waiting,    ///< Only `done`, or the end of its parts, is missing.
  arriving,   ///< A sink for the payload that follows its frame.
  pulling,    ///< A sink that the link fills.
  fetching,   ///< A sink for `data` frames.
};

/// What a started operation counts as, for fences and limits.
enum class Debt : std::uint8_t { none, message, eager_write, offered_write, read, service };

struct Passage;
struct PassageReturn {
  void operator()(Passage* passage) const noexcept;
};

/// How far an operation has come. A small message never needs this.
struct Progress {
  OwnedBytes copy;  ///< Injected bytes or atomic operands.
  std::size_t copied = 0;
  std::unique_ptr<Passage, PassageReturn> passage;  ///< Only for device memory.
  memory::Cursor cursor;                            ///< The bytes that are still to be streamed.
  std::optional<transport::ExposureId> exposure;
  wire::Id remote = wire::Id::none;  ///< The peer's operation that waits for our `done` or `data`.
  const memory::Region* region = nullptr;
  std::size_t overflow = 0;
  std::size_t charge = 0;  ///< Credit to give back.
  std::size_t used = 0;    ///< How much of a multiple receive's buffer is taken.
  struct Operation* parent = nullptr;
  std::uint32_t parts = 0;
  Errc error = Errc::ok;  ///< The first among its parts.
  std::string reason;
  Debt debt = Debt::none;
  Operator operation{};
  Datatype datatype{};
  bool retracted = false;
  bool streamed_by_choice = false;  ///< The link could have pulled it, and wants to hear of its end.
  bool atomic = false;              ///< A service that is an atomic.
};

struct Extras : Progress {
  std::vector<iovec> segments;
  std::vector<Block> blocks;

  /// Without memory for the reason, the code must do.
  void set_error(Errc code, const char* text) noexcept {
    error = code;
    try {
      reason = text == nullptr ? "" : text;
    } catch (const std::bad_alloc&) {
      reason.clear();
    }
  }

  /// The vectors keep their room.
  void clear() {
    Progress fresh;  // Not `{}`, which the compiler clears with a string instruction that is slow to start.
    static_cast<Progress&>(*this) = std::move(fresh);
    segments.clear();
    blocks.clear();
  }
};

struct alignas(cache_line) Operation : ListHook<> {
  Pattern pattern;  ///< Of a receive. Afterwards, and in a send, `tag` is the message's.
  iovec segment{};  ///< The buffer, unless it has several segments.
  Role role = Role::none;
  Stage stage = Stage::posted;
  Space space = Space::untagged;
  bool plain = true;  ///< One segment, and nothing in `extras`.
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
  std::unique_ptr<Extras> extras;

  [[nodiscard]] wire::Id id() const { return wire::Id{std::uint64_t{generation} << 32 | slot}; }
  [[nodiscard]] bool has(std::uint32_t option) const { return (options & option) != 0; }

  Extras& more() {
    if (!extras) extras = std::make_unique<Extras>();
    plain = false;
    return *extras;
  }
};
static_assert(sizeof(Operation) == 3 * cache_line);

/// A message that came before its receive.
struct UnexpectedMessage : ListHook<> {
  static constexpr std::size_t shapes = 4;

  Peer* peer = nullptr;
  wire::Envelope envelope{};
  std::size_t size = 0;
  std::size_t stored = 0;  ///< How much of the message, or of an offer's ticket, is in bytes().
  bool offered = false;
  std::uint32_t slot = 0;
  UnexpectedMessage* next_free = nullptr;
  OwnedBytes large;
  std::array<std::byte, 32> small{};
  std::array<IndexHook<UnexpectedMessage>, shapes> indexed;

  std::byte* bytes() { return large ? large.get() : small.data(); }
};
static_assert(sizeof(UnexpectedMessage) <= wire::message_overhead);

}  // namespace sennit::engine
