#include "memory/copy_job.hpp"

#include <algorithm>
#include <optional>
#include <utility>

#include "base/streaming.hpp"

namespace sennit::memory {
namespace {

/// A transfer this large cannot stay in the cache, so its stores go around it and save reading the old bytes.
constexpr std::size_t least_to_stream = 32 * MiB;

void stream_all(std::span<const Copy> copies) {
  constexpr std::size_t page = 4 * KiB;
  constexpr std::size_t small = 4 * page;
  for (std::size_t i = 0; i < copies.size(); ++i) {
    // Finding a page takes longer than fetching a line, so that starts earlier still.
    const Copy& later = copies[std::min(i + 3, copies.size() - 1)];
    for (std::size_t at = 0; at < std::min(later.size, small); at += page) {
      __builtin_prefetch(later.from + at);
      __builtin_prefetch(later.to + at);
    }
    const bool jumps = copies[i].size <= small && i + 1 < copies.size();
    stream_bytes(copies[i].to, copies[i].from, copies[i].size,
                 jumps ? copies[i + 1].from : copies[i].from + 2 * page);
  }
  finish_streaming();
}

void copy_all(std::span<const Copy> copies, bool streams) {
  if (streams) return stream_all(copies);
  for (const Copy& copy : copies) copy_bytes(copy.to, copy.from, copy.size);
}

}  // namespace

void CopyList::add(const std::shared_ptr<const SharedRegion>& region, Copy copy) {
  if (regions.empty() || regions.back() != region) {
    regions.push_back(region);
    room_ = 0;
  }
  size += copy.size;
  while (copy.size > 0) {
    if (room_ == 0 || (writes && chunks.back().count == SharedRegion::max_ranges)) {
      chunks.push_back({region.get(), copies.size(), 0});
      room_ = chunk_size;
    }
    const std::size_t part = std::min(copy.size, room_);
    Copy* last = chunks.back().count == 0 ? nullptr : &copies.back();
    if (last != nullptr && last->to + last->size == copy.to && last->from + last->size == copy.from) {
      last->size += part;
    } else {
      copies.push_back({copy.to, copy.from, part});
      ++chunks.back().count;
    }
    copy = {copy.to + part, copy.from + part, copy.size - part};
    room_ -= part;
  }
}

CopyJob::CopyJob(std::shared_ptr<const CopyList> list) : list_(std::move(list)) {
  set_chunks(list_->chunks.size());
}

bool CopyJob::step(End end) {
  const Claims claims = unclaimed();
  if (claims.empty()) return false;
  const CopyList::Chunk& chunk = list_->chunks[claims.next(end)];
  const auto copies = std::span(list_->copies).subspan(chunk.first, chunk.count);
  std::optional<SharedRegion::Write> write;
  if (list_->writes && !write.emplace(*chunk.region)) return false;
  if (!claim(claims, end)) return true;

  if (write) {
    for (const Copy& copy : copies) write->name(copy.to, copy.size);
  }
  if ((write ? write->begin() : chunk.region->state()) == SharedRegion::State::open)
    copy_all(copies, list_->size >= least_to_stream);
  write.reset();
  const SharedRegion::State state = chunk.region->state();
  if (state != SharedRegion::State::open) found_.store(state, std::memory_order_relaxed);
  finish(state == SharedRegion::State::open);
  return true;
}

std::size_t CopyJob::copied() const {
  const std::size_t chunks = list_->chunks.size();
  return chunks == 0 ? 0 : list_->size / chunks * (chunks - unfinished());
}

}  // namespace sennit::memory
