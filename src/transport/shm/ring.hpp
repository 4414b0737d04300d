// A ring of frames with one writer and one reader. Neither trusts what the other keeps in shared memory.
#pragma once

#include <algorithm>

#include "transport/shm/layout.hpp"

namespace sennit::transport::shm {

/// One side's position in a ring.
class Ring {
 public:
  Ring(std::byte* memory, Geometry geometry)
      : control_(reinterpret_cast<Control*>(memory)),
        slots_(reinterpret_cast<Slot*>(memory + Geometry::slots_offset)),
        data_(memory + geometry.data_offset()),
        geometry_(geometry),
        slot_mask_((geometry.slots - 1) * sizeof(Slot)) {}

  [[nodiscard]] Control& control() const { return *control_; }
  [[nodiscard]] const Geometry& geometry() const { return geometry_; }
  /// How many bytes of the ring have been passed, slots included.
  [[nodiscard]] std::uint64_t volume() const { return bytes_ + frames_ * sizeof(Slot); }

  /// Each side calls it right after the frame `moved`. The count of frames jumps so far that the writer finds
  /// no room until the reader has followed, and starts a lap in which a cleared slot is no frame.
  void move_to(Geometry geometry) {
    geometry_ = geometry;
    slot_mask_ = (geometry.slots - 1) * sizeof(Slot);
    data_ = reinterpret_cast<std::byte*>(control_) + geometry.data_offset();
    frames_ = round_up(frames_ + Geometry::most_slots, std::size_t{1} << 16);
  }

  [[nodiscard]] bool starts_batch() const { return frames_ % batch == 0; }
  static bool fits_slot(std::size_t size) { return size <= sizeof(Slot::body); }
  static constexpr std::size_t long_body = least_line_copy + 2 * cache_line;

 protected:
  static constexpr std::uint64_t batch = 16;  ///< Frames.

  [[nodiscard]] Slot& slot(std::uint64_t ahead = 0) const {
    constexpr std::uint64_t step = Geometry::stride * sizeof(Slot);
    return *reinterpret_cast<Slot*>(reinterpret_cast<std::byte*>(slots_) +
                                    ((frames_ * step + ahead * step) & slot_mask_));
  }
  [[nodiscard]] std::uint16_t sequence() const { return static_cast<std::uint16_t>(frames_ + 1); }
  [[nodiscard]] std::byte* data_at(std::uint64_t position) const {
    return data_ + (position & (geometry_.bytes - 1));
  }

  /// Where the next body starts: it skips the end of the data ring if it would not fit there.
  [[nodiscard]] std::uint64_t start_of(std::size_t size) const {
    const std::uint64_t to_end = geometry_.bytes - (bytes_ & (geometry_.bytes - 1));
    return size <= to_end ? bytes_ : bytes_ + to_end;
  }

  /// A body ends where a line does, so the bytes of a message of a round size start where one does.
  [[nodiscard]] std::byte* body_at(std::size_t size) const {
    return data_at(start_of(size)) + (round_up(size, cache_line) - size);
  }

  void advance(std::size_t size) {
    ++frames_;
    if (!fits_slot(size)) bytes_ = start_of(size) + round_up(size, cache_line);
  }

  Control* control_;
  Slot* slots_;
  std::byte* data_;
  Geometry geometry_;
  std::uint64_t slot_mask_;  ///< For an offset in bytes.
  std::uint64_t frames_ = 0;
  std::uint64_t bytes_ = 0;
};

class Writer : public Ring {
 public:
  using Ring::Ring;

  /// Null if the ring is full.
  std::byte* reserve(std::size_t size) {
    if (!has_room(size)) [[unlikely]] {
      look_at_reader();
      if (!has_room(size)) return nullptr;
    }
    return fits_slot(size) ? slot().body.data() : body_at(size);
  }

  /// Sends a frame whose body is `word` and 8 to 16 more bytes, unless the ring may be full.
  bool send_short(wire::Header header, std::uint64_t word, const std::byte* rest) {
    const std::uint64_t frames = frames_;
    const std::size_t size = header.size - sizeof word;
    if (!is_short(size) || frames - slots_read_ >= geometry_.slots) return false;
    Slot& next = slot();
    copy_short(store(next.body.data(), word), rest, size);
    next.header.store(std::bit_cast<std::uint64_t>(header) | (frames + 1) << 48, std::memory_order_release);
    frames_ = frames + 1;
    return true;
  }

  void commit(wire::Header header) {
    header.link = sequence();
    // The reader polls the header alone, so it must be the last store of the frame.
    slot().header.store(std::bit_cast<std::uint64_t>(header), std::memory_order_release);
    advance(header.size);
  }

  // Stores leave a core in order, so each that misses holds up all behind it. These three take the lines of
  // later frames early, and several at a time, so that their misses overlap.

  /// For a writer at the start of a batch: the slots of the next.
  [[gnu::noinline]] void prepare_batch() {
    if (!has_slots(2 * batch)) look_at_reader();
    if (!has_slots(2 * batch)) return;
    for (std::uint64_t ahead = batch; ahead < 2 * batch; ++ahead) take_line(slot(ahead).body.data());
  }

  void prepare_answer() const {
    if (has_slots(1)) take_line(slot().body.data());
  }

  /// For another body of that size.
  void prepare_body(std::size_t size) const {
    if (size <= Slot::in_first_line || size > longest_prepared || !has_room(size)) return;
    if (fits_slot(size)) return take_line(&slot().body.back());
    std::byte* lines = data_at(start_of(size));
    for (std::size_t at = 0; at < size; at += cache_line) take_line(lines + at);
  }

 private:
  static constexpr std::size_t longest_prepared = 16 * KiB + 2 * cache_line;

  void look_at_reader() {
    slots_read_ = control_->slots_read.load(std::memory_order_acquire);
    bytes_read_ = control_->bytes_read.load(std::memory_order_acquire);
  }
  [[nodiscard]] bool has_slots(std::uint64_t count) const {
    return frames_ - slots_read_ <= geometry_.slots - count;
  }
  [[nodiscard]] bool has_room(std::size_t size) const {
    return has_slots(1) &&
           (fits_slot(size) || start_of(size) + round_up(size, cache_line) - bytes_read_ <= geometry_.bytes);
  }

  // The reader's position when last looked at; the look is rare because it costs a cache miss.
  std::uint64_t slots_read_ = 0;
  std::uint64_t bytes_read_ = 0;
};

class Reader : public Ring {
 public:
  using Ring::Ring;

  /// False if the next frame has not been committed yet.
  bool peek(wire::Header& header) const {
    header = std::bit_cast<wire::Header>(slot().header.load(std::memory_order_acquire));
    return header.link == sequence();
  }

  void look_ahead() const { __builtin_prefetch(&slot(4)); }
  /// For a reader that has found no frame. Fetching ahead now would take the lines that the writer is about
  /// to fill, and hold it to the reader's pace for good. So the writer first gets a lead.
  void note_caught_up() { behind_from_ = frames_ + 4; }

  /// peek() and take() at once, if the next frame is a message that fits its slot. Otherwise null.
  const std::byte* take_small_message(wire::Header& header) {
    const std::uint64_t frames = frames_;
    const Slot& next = slot();
    const std::uint64_t word = next.header.load(std::memory_order_acquire);
    header = std::bit_cast<wire::Header>(word);
    // One comparison checks the sequence number, the type and the size.
    constexpr auto flags = std::bit_cast<std::uint64_t>(wire::Header{.flags = 0xff});
    constexpr auto message = std::bit_cast<std::uint64_t>(wire::Header{.type = wire::Type::message});
    if (!fits_slot(((word & ~flags) ^ message) - ((frames + 1) << 48))) return nullptr;
    if (frames >= behind_from_) look_ahead();
    frames_ = frames + 1;
    return next.body.data();
  }

  /// Steps over the frame that peek() found, and gives its body; null if no body can be that large.
  const std::byte* take(wire::Header header) {
    if (header.size > geometry_.max_body()) [[unlikely]]
      return nullptr;
    const std::byte* body = fits_slot(header.size) ? slot().body.data() : body_at(header.size);
    advance(header.size);
    // The body is on its way while its place is looked for, and the next frame while a long one is copied.
    const std::size_t early = std::min<std::size_t>(header.size, least_line_copy);
    for (std::size_t at = 0; at < early; at += cache_line) __builtin_prefetch(body + at);
    if (header.size >= long_body) __builtin_prefetch(&slot());
    return body;
  }

  /// In the first lap of the data ring, both ends still pay for each new page.
  [[nodiscard]] bool is_fresh() const { return bytes_ - first_byte_ < geometry_.bytes; }

  /// The new slots cover what was data, which must not be taken for frames.
  void follow_to(Geometry geometry) {
    move_to(geometry);
    first_byte_ = bytes_;
    for (Slot& cleared : std::span(slots_, geometry.slots))
      cleared.header.store(0, std::memory_order_relaxed);
  }

  /// Gives the room of every frame taken back to the writer.
  void release() {
    control_->bytes_read.store(bytes_, std::memory_order_release);
    control_->slots_read.store(frames_, std::memory_order_release);
  }

 private:
  std::uint64_t behind_from_ = 0;  ///< The first frame at which it fetches ahead.
  std::uint64_t first_byte_ = 0;   ///< The position at which this geometry began.
};

}  // namespace sennit::transport::shm
