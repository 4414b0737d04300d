// The bodies of the engine's frames. docs/wire.md has the rules.
#pragma once

#include <cstdint>

#include "base/bytes.hpp"
#include "base/error.hpp"
#include "wire/header.hpp"

namespace sennit::wire {

/// Names an operation to the peer, which only ever hands it back. 0 names none.
enum class Id : std::uint64_t { none = 0 };

/// Messages match only receives of their own space.
enum class Space : std::uint8_t { untagged, tagged, notification, collective };
constexpr std::size_t space_count = 4;

/// Header::flags.
namespace flag {
constexpr std::uint8_t space_mask = 3;
constexpr std::uint8_t has_data = 4;  ///< The sender's 64 bits of completion data are present.
constexpr std::uint8_t has_id = 8;    ///< The sender waits for `done`.
constexpr std::uint8_t follows = 16;  ///< The bytes come as payload, not in this frame.
constexpr std::uint8_t offered = 32;  ///< The bytes stay with the sender; the rest of the frame is a ticket.
constexpr std::uint8_t device_ticket = 64;   ///< The ticket is for GPU memory, and not the link's.
constexpr std::uint8_t wants_receipt = 128;  ///< Of an eager message: it counts towards `receipt`.
constexpr std::uint8_t withdrawn = 16;  ///< Of an offer: its sender gave it up, so it only fails a receive.
constexpr std::uint8_t credit_request = 1;
constexpr std::uint8_t credit_answer = 2;
}  // namespace flag

/// What a receiver is charged for holding a message, besides its bytes.
constexpr std::size_t message_overhead = 256;
constexpr std::size_t max_blocks = 256;
constexpr std::size_t max_atomic_size = 2048;
/// The most offers, and the most reads, writes and atomics, that one endpoint has open at another.
constexpr std::size_t max_open_offers = 2 * 1024 * 1024;
constexpr std::size_t max_open_accesses = 4096;

/// A range of a remote region.
struct Block {
  std::uint64_t key;
  std::uint64_t address;
  std::uint64_t size;
};

/// Starts `write`, `read` and `atomic`; the blocks follow.
struct Access {
  Id id;
  std::uint64_t data;
  std::uint32_t blocks;
  std::uint8_t operation;  ///< This and the next two belong to `atomic`.
  std::uint8_t datatype;
  std::uint8_t fetch;
  std::uint8_t bulk;  ///< Not 0 in a part of a large transfer, which small ones may pass.
};

/// Asks for the memory of a region that can be mapped. The answer is `mapping`, or `done` with an error.
struct Query {
  Id id;
  std::uint64_t key;
};

struct Mapping {
  Id id;
  std::uint32_t descriptor;  ///< The number under which the link has passed it.
  std::uint32_t writer;      ///< What the asker marks its writes with; see memory::SharedRegion.
};

/// The sink asks the source to stream `size` bytes. A sink in GPU memory adds a byte: its memory::Detour.
struct Fetch {
  Id source;
  Id sink;
  std::uint64_t size;
};

/// The next `size` bytes for a sink.
struct Data {
  Id sink;
  std::uint64_t size;
};

/// The answer to a read that the sink may pull; a ticket follows.
struct Exposed {
  Id sink;
  Id source;
};

struct Done {
  Id id;
  std::uint64_t error;  ///< An Errc. A text that gives the cause may follow.
};

/// What two endpoints on one host say about GPU memory.
enum class DeviceFrame : std::uint8_t {
  ask = 1,       ///< An Ask.
  ticket,        ///< The sink's Id, and a device ticket.
  same_process,  ///< The sink has found that both ends are in one process.
  window,        ///< The 32-bit number under which a staging window's descriptor is lent.
  no_window,     ///< The sink cannot map it.
  filled,        ///< A Filled.
  emptied,       ///< A byte with a bit for each chunk of the window that the source may fill.
  describe,      ///< A Describe.
  layout,        ///< The answer; memory/gpu/ticket.hpp has its form.
  unmap,         ///< The 64-bit number of a share that has ended.
  unmapped,      ///< The answer, with that number.
};

/// Starts a device ticket: the source's count of recalls. memory/gpu/ticket.hpp has the rest.
struct Recalls {
  std::uint64_t count;
};

/// The sink wants a ticket for the source's bytes from `position` on.
struct Ask {
  Id source;
  Id sink;
  std::uint64_t position;
  std::uint64_t process;  ///< The sink's token.
};

/// The sink wants a share's layout from its extent `first` on.
struct Describe {
  std::uint64_t share;
  std::uint64_t first;
};

/// The next bytes for a sink are at the start of a chunk of the window.
struct Filled {
  Data data;
  std::uint64_t chunk;
};

constexpr std::size_t max_error_text = 512;

/// A later release may know more codes.
constexpr Errc error_of(std::uint64_t code) {
  return code > static_cast<std::uint64_t>(last_errc) ? Errc::system : static_cast<Errc>(code);
}

/// Takes fields from the front of a body, and throws if the body ends first.
class Reader {
 public:
  explicit Reader(Bytes bytes) : bytes_(bytes) {}

  Bytes take(std::size_t size) {
    if (size > bytes_.size()) [[unlikely]]
      fail(Errc::protocol, "it sent a frame that is too short");
    const Bytes taken = bytes_.first(size);
    bytes_ = bytes_.subspan(size);
    return taken;
  }

  template <typename Field>
  Field take() {
    return load<Field>(take(sizeof(Field)).data());
  }

  [[nodiscard]] Bytes rest() const { return bytes_; }

 private:
  Bytes bytes_;
};

/// Starts `message`, `long_message` and `offer`. Fields that the flags leave out take no room.
struct Envelope {
  std::uint8_t flags;
  std::uint64_t tag;
  std::uint64_t data;
  Id id;

  [[nodiscard]] Space space() const { return static_cast<Space>(flags & flag::space_mask); }
  [[nodiscard]] bool has_data() const { return (flags & flag::has_data) != 0; }
  [[nodiscard]] bool has_id() const { return (flags & flag::has_id) != 0; }
  [[nodiscard]] std::size_t size() const { return 8 + (has_data() ? 8 : 0) + (has_id() ? 8 : 0); }

  std::byte* write(std::byte* to) const {
    to = store(to, tag);
    if (has_data()) to = store(to, data);
    return has_id() ? store(to, id) : to;
  }

  static Envelope read(std::uint8_t flags, Reader& reader) {
    Envelope envelope{flags, reader.take<std::uint64_t>()};
    if (envelope.has_data()) envelope.data = reader.take<std::uint64_t>();
    if (envelope.has_id()) envelope.id = reader.take<Id>();
    return envelope;
  }
};

constexpr std::size_t max_envelope = 24;

static_assert(sizeof(Access) + max_blocks * sizeof(Block) + max_ticket <= guaranteed_body);

}  // namespace sennit::wire
