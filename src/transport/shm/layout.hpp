// What two processes share. docs/wire.md has the rules. The peer can change any of it at any time.
#pragma once

#include <sys/uio.h>

#include <array>
#include <atomic>
#include <bit>
#include <cstdint>

#include "base/bytes.hpp"
#include "wire/header.hpp"

namespace sennit::transport::shm {

/// Processors fetch lines in pairs, so words with different writers stay this far apart.
constexpr std::size_t apart = 2 * cache_line;
constexpr std::size_t page = 4096;

/// One frame, in a pair of lines that come together. A body that does not fit is next in the data ring.
struct alignas(apart) Slot {
  /// A wire::Header whose `link` is the low bits of the frame's number, counted from 1.
  std::atomic<std::uint64_t> header;
  std::array<std::byte, apart - sizeof(wire::Header)> body;

  static constexpr std::size_t in_first_line = cache_line - sizeof(wire::Header);  ///< Of the body.
};

/// Whether a ring's reader watches it. The writer fences and looks at this after it has published something.
enum class Attention : std::uint32_t {
  cold,  ///< The writer changes this to wary, and rings the doorbell.
  wary,  ///< It may turn cold at any time.
};

/// The cross-memory copy that one side is making now.
struct alignas(apart) Copier {
  std::atomic<std::uint64_t> grant;  ///< Which grant it serves; 0 between copies.
  std::atomic<std::int32_t> thread;
  iovec remote;  ///< Handed to the kernel from here, so that the other side can empty it.
};

/// One exposed buffer, which both sides copy chunk by chunk: the sink from the front, the source from the
/// back.
struct alignas(cache_line) Grant {
  std::atomic<std::uint64_t> claims;   ///< See Claims in attach.cpp.
  std::atomic<std::uint64_t> helped;   ///< The generation, and how many chunks the source has finished.
  std::atomic<std::uint64_t> address;  ///< This and the next two describe the sink's buffer.
  std::atomic<std::uint64_t> size;
  std::atomic<std::uint64_t> chunk;
};

constexpr std::size_t grant_count = 64;

/// The copy that one thread is making to or from the other side's regions.
struct alignas(apart) Visit {
  static constexpr std::size_t max_ranges = 32;

  std::atomic<std::uint32_t> count;  ///< Odd during a copy.
  std::atomic<std::int32_t> thread;
  /// Handed to the kernel from here, so that the other side can turn the addresses to null.
  std::array<iovec, max_ranges> remote;
};

/// The start of the memory for one direction. Slots and the data ring follow.
struct Control {
  // Written by the reader.
  alignas(apart) std::atomic<std::uint64_t> slots_read;
  std::atomic<std::uint64_t> bytes_read;
  alignas(apart) std::atomic<Attention> attention;
  std::atomic<std::uint32_t> expectant;     ///< The reader sleeps until there is room or a chunk is done.
  std::atomic<std::uint64_t> invitation;    ///< A larger Geometry that the writer may move to, or 0.
  std::atomic<std::uint32_t> loans_wanted;  ///< See wish_for() in loan.hpp.
  // Written by the writer.
  Copier copier;
  std::array<Grant, grant_count> grants;
  std::atomic<std::uint64_t> recalls;  ///< See transport::Channel::recalls.
  std::atomic<std::uint64_t>
      listings;  ///< The address of its memory::Listing buckets; 0 if it lends nothing.
  std::atomic<std::uint64_t> closings;  ///< Grows whenever it takes a listed region back.
  std::atomic<std::uint64_t> pager;     ///< Its os::Pager::Number.
  std::array<Visit, 2> visits;          ///< By memory::SharedJob::End.
  // Written by both.
  alignas(apart) std::atomic<std::uint64_t> loan;
};

struct Geometry {
  std::uint32_t slots;
  std::uint32_t bytes;

  static constexpr std::uint32_t most_slots = 16384;
  /// This puts the data in mid-page. A copy runs at half speed to just after its source's place in a page,
  /// and large buffers from malloc start just after a page does.
  static constexpr std::size_t slots_offset = page + page / 2;
  static_assert(sizeof(Control) <= slots_offset);
  /// Frames take the slots in strides that a processor's prefetchers do not follow. Otherwise a reader that
  /// has caught up would keep fetching the lines that the writer is about to fill.
  static constexpr std::size_t stride = 397;
  [[nodiscard]] std::size_t data_offset() const { return slots_offset + slots * sizeof(Slot); }
  [[nodiscard]] std::size_t size() const { return round_up(data_offset() + bytes, page); }
  [[nodiscard]] std::size_t max_body() const { return bytes / 4; }

  [[nodiscard]] bool valid() const {
    return std::has_single_bit(slots) && slots >= 64 && slots <= most_slots && std::has_single_bit(bytes) &&
           max_body() >= wire::guaranteed_body && bytes <= 16 * MiB;
  }
};

/// The last frame before a writer moves to the geometry that it was invited to. It has no body.
constexpr wire::Type moved = wire::Type::first_private;
/// Stands for payload that the reader may copy from the writer's buffer. Its body is a Loan.
constexpr wire::Type lent{static_cast<std::uint8_t>(moved) + 1};
/// A `message` that was written around its writer's cache.
constexpr wire::Type streamed_message{static_cast<std::uint8_t>(moved) + 2};

/// One for each endpoint, shared with all its peers: it tells which cold rings have news.
struct Doorbell {
  static constexpr std::uint32_t bells = 256 * 64;

  alignas(apart) std::atomic<std::uint64_t> summary;  ///< Bit n: look at every word whose index is n mod 64.
  alignas(apart) std::atomic<std::uint32_t> asleep;   ///< Whoever rings also writes a byte to its socket.
  alignas(apart) std::array<std::atomic<std::uint64_t>, bells / 64> words;
};
static_assert(sizeof(Doorbell) <= page);

}  // namespace sennit::transport::shm
