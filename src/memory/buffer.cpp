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
    if (piece > 0) visit(piece);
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
  walk(size, [](std::size_t) {});
}

/// The processor cannot foresee the jump to the next segment, and would wait for memory at the start of each.
Bytes Cursor::upcoming(std::size_t piece, std::size_t left) const {
  constexpr std::size_t least = 2 * KiB;
  constexpr std::size_t most = 8 * KiB;
  if (piece < least || left == piece || offset_ + piece < segment_->iov_len) return {};
  return {static_cast<const std::byte*>(segment_[1].iov_base), std::min(segment_[1].iov_len, most)};
}

void Cursor::gather(std::byte* to, std::size_t size) {
  std::size_t left = left_;
  walk(size, [&](std::size_t piece) {
    const std::byte* from = here();
    const Bytes next = upcoming(piece, left);
    // Fetching and copying take turns, since a long run of fetches would stall the copy behind it.
    constexpr std::size_t turn = 2 * KiB;
    std::size_t done = 0;
    for (; done + turn <= std::min(piece, next.size()); done += turn) {
      for (std::size_t at = done; at < done + turn; at += cache_line) __builtin_prefetch(&next[at], 0, 2);
      copy_bytes(to + done, from + done, turn);
    }
    copy_bytes(to + done, from + done, piece - done);
    left -= piece;
    to += piece;
  });
}

void Cursor::scatter(const std::byte* from, std::size_t size) {
  std::size_t left = left_;
  walk(size, [&](std::size_t piece) {
    std::byte* to = here();
    // Whole lines are written without being read, so only the pages need finding.
    const Bytes next = upcoming(piece, left);
    for (std::size_t at = 0; at < next.size(); at += 4 * KiB) __builtin_prefetch(&next[at]);
    left -= piece;
    copy_bytes(to, from, piece);
    from += piece;
  });
}

}  // namespace sennit::memory
