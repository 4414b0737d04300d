#pragma once

#include <sys/uio.h>

#include <cstddef>
#include <span>

#include "base/bytes.hpp"

namespace sennit::memory {

/// What is known of a piece of device memory.
struct Placement;

using Segments = std::span<const iovec>;

std::size_t total_size(Segments segments);

/// A view of the memory of one operation. The segments stay valid until that operation ends.
struct Buffer {
  Segments segments;
  std::size_t size = 0;                  ///< The bytes to move; the segments may hold more.
  const Placement* placement = nullptr;  ///< Null for host memory.
};

/// A position in a list of segments, and how many bytes may still be taken from there.
class Cursor {
 public:
  Cursor() = default;
  Cursor(Segments segments, std::size_t size) : segment_(segments.data()), left_(size) {}

  [[nodiscard]] std::size_t left() const { return left_; }

  /// The same position, limited to the next `size` bytes.
  [[nodiscard]] Cursor first(std::size_t size) const {
    Cursor part = *this;
    part.left_ = size;
    return part;
  }

  /// Describes up to `limit` of the next bytes in `room`, without moving.
  [[nodiscard]] Segments peek(std::span<iovec> room, std::size_t limit) const;

  // These move the position. They take host memory only, and at most left() bytes.
  void skip(std::size_t size);
  void gather(std::byte* to, std::size_t size);
  void scatter(const std::byte* from, std::size_t size);

 private:
  [[nodiscard]] std::byte* here() const { return static_cast<std::byte*>(segment_->iov_base) + offset_; }
  template <typename Visitor>
  void walk(std::size_t size, Visitor&& visit);
  [[nodiscard]] Bytes upcoming(std::size_t piece, std::size_t left) const;

  const iovec* segment_ = nullptr;
  std::size_t offset_ = 0;
  std::size_t left_ = 0;
};

}  // namespace sennit::memory
