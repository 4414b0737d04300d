#include "memory/buffer.hpp"

#include <algorithm>

namespace sennit::memory {

std::size_t total_size(Segments segments) {
  std::size_t total = 0;
  for (const iovec& segment : segments) {
    if (__builtin_add_overflow(total, segment.iov_len, &total)) return SIZE_MAX;
  }
  return total;
}

template <typename Visitor>
void Cursor::walk(std::size_t size, Visitor&& visit) {
  left_ -= size;
  while (size > 0) {
    const std::size_t piece = std::min(size, segment_->iov_len - offset_);
    if (piece > 0) visit(static_cast<std::byte*>(segment_->iov_base) + offset_, piece);
    size -= piece;
    offset_ += piece;
    if (offset_ == segment_->iov_len) {
      ++segment_;
      offset_ = 0;
    }
  }
}

Segments Cursor::peek(std::span<iovec> room, std::size_t limit) const {
  std::size_t count = 0;
  std::size_t offset = offset_;
  limit = std::min(limit, left_);
  for (const iovec* segment = segment_; limit > 0 && count < room.size(); ++segment, offset = 0) {
    const std::size_t piece = std::min(limit, segment->iov_len - offset);
    if (piece > 0) room[count++] = {static_cast<std::byte*>(segment->iov_base) + offset, piece};
    limit -= piece;
  }
  return room.first(count);
}

void Cursor::skip(std::size_t size) {
  walk(size, [](std::byte*, std::size_t) {});
}

void Cursor::gather(std::byte* to, std::size_t size) {
  walk(size, [&](const std::byte* from, std::size_t piece) {
    copy_bytes(to, from, piece);
    to += piece;
  });
}

void Cursor::scatter(const std::byte* from, std::size_t size) {
  walk(size, [&](std::byte* to, std::size_t piece) {
    copy_bytes(to, from, piece);
    from += piece;
  });
}

}  // namespace sennit::memory
