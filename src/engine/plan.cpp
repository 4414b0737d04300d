#include "engine/plan.hpp"

#include <algorithm>

#include "engine/overlap.hpp"

namespace sennit::engine {

void check_right(const RemoteRegion& remote, Direction direction) {
  if (direction == Direction::write && (remote.rights & memory::right::write) == 0)
    fail(Errc::denied, "the peer registered this region as read-only");
}

void check_pointer(const void* buffer, std::size_t size) {
  if (buffer == nullptr && size > 0)
    fail(Errc::invalid_argument, "the buffer of {} bytes is a null pointer", size);
}

/// Error texts show numbers as signed, since a huge one was most likely passed as a negative one.
[[gnu::cold]] void Piece::reject(std::size_t index, std::uint64_t offset, const char* what,
                                 std::uint64_t total) const {
  fail(Errc::out_of_range, "block {} ({} bytes at offset {}) is not inside the {}, which has {} bytes", index,
       static_cast<std::int64_t>(size), static_cast<std::int64_t>(offset), what, total);
}

[[gnu::noinline]] bool in_host_memory(const void* address) {
  if (!memory::devices_present()) return true;
  memory::Placement placement;
  return !memory::locate(address, placement);
}

Plan::Plan(Direction direction, std::span<const BlockList> lists, bool mapped) : direction(direction) {
  std::size_t count = 0;
  for (const BlockList& list : lists) {
    check_right(list.region(), direction);
    check_pointer(list.local.data(), list.local.size());
    if (list.count > limit::blocks - count)
      fail(Errc::too_large, "a transfer has at most {} blocks. Split it.", limit::blocks);
    count += list.count;
    in_host = in_host && in_host_memory(list.local.data());
    mappable = mappable && in_host && list.region().mappable;
  }
  std::shared_ptr<memory::CopyList> copies;
  if (mapped && mappable) {
    copies_ = copies = std::make_shared<memory::CopyList>(direction == Direction::write);
    copies->copies.make_room(count + count / 8);
  } else {
    segments.make_room(count);
    blocks.make_room(count);
  }
  for (const BlockList& list : lists) {
    add(list, copies.get());
    if (mappable && !copies) awaited_.emplace_back(*list.remote, blocks.size());
  }
  merge_extents();
  refuse_overlap(direction, lists);
}

void Plan::merge_extents() {
  const auto start = [](const iovec& extent) { return reinterpret_cast<std::uintptr_t>(extent.iov_base); };
  std::ranges::sort(extents, {}, start);
  std::size_t kept = 0;
  for (const iovec extent : extents) {
    iovec* last = kept == 0 ? nullptr : &extents[kept - 1];
    if (last != nullptr && start(extent) < start(*last) + last->iov_len) {
      last->iov_len = std::max(last->iov_len, start(extent) + extent.iov_len - start(*last));
    } else {
      extents[kept++] = extent;
    }
  }
  extents.resize(kept);
}

void Plan::add(const BlockList& list, memory::CopyList* copies) {
  std::uint64_t remote_end = UINT64_MAX;
  std::uint64_t lowest = UINT64_MAX;
  std::uint64_t highest = 0;
  for (std::size_t i = 0; i < list.count; ++i) {
    const Piece piece(list, i);
    if (piece.size == 0) continue;
    const bool follows = std::exchange(remote_end, piece.remote + piece.size) == piece.remote;
    std::byte* local = list.local.data() + piece.local;
    remote_blocks += follows ? 0 : 1;
    size += piece.size;
    if (copies != nullptr) {
      copies->add(list.region().mapping, copy_of(direction, local, list.region(), piece.remote, piece.size));
      continue;
    }
    // Not across lists, whose buffers may be neighbours in different kinds of memory.
    if (highest > 0 && static_cast<std::byte*>(segments.back().iov_base) + segments.back().iov_len == local) {
      segments.back().iov_len += piece.size;
    } else {
      segments.push_back({local, piece.size});
    }
    lowest = std::min(lowest, piece.local);
    highest = std::max(highest, piece.local + piece.size);
    follows ? void(blocks.back().size += piece.size)
            : blocks.push_back({list.region().key, piece.remote, piece.size});
  }
  if (highest > 0) extents.push_back({list.local.data() + lowest, highest - lowest});
}

const std::shared_ptr<const memory::CopyList>& Plan::copies() {
  if (awaited_.empty() ||
      !std::ranges::all_of(awaited_, [](const auto& list) { return bool(list.first->mapping); }))
    return copies_;
  auto copies = std::make_shared<memory::CopyList>(direction == Direction::write);
  memory::Cursor cursor(segments, size);
  std::size_t next = 0;
  for (const auto& [remote, end] : awaited_) {
    for (; next < end; ++next) {
      for (Block block = blocks[next]; block.size > 0;) {
        iovec local{};
        cursor.skip(cursor.peek({&local, 1}, block.size).front().iov_len);
        copies->add(remote->mapping, copy_of(direction, static_cast<std::byte*>(local.iov_base), *remote,
                                             block.address, local.iov_len));
        block.address += local.iov_len;
        block.size -= local.iov_len;
      }
    }
  }
  awaited_.clear();
  return copies_ = std::move(copies);
}

}  // namespace sennit::engine
