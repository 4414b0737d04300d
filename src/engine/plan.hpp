// The blocks of a read or write: checked, merged, and in the form that their mover needs.
#pragma once

#include "engine/request.hpp"
#include "memory/copy_job.hpp"

namespace sennit::engine {

/// Number i is first + stride * i, or with a list, first + stride * list[i].
struct Numbers {
  const std::uint64_t* list = nullptr;
  std::uint64_t first = 0;
  std::uint64_t stride = 0;

  /// UINT64_MAX, which no check lets pass, if it overflows.
  std::uint64_t operator[](std::size_t i) const {
    std::uint64_t number = 0;
    const bool overflows = __builtin_mul_overflow(stride, list != nullptr ? list[i] : i, &number) ||
                           __builtin_add_overflow(number, first, &number);
    return overflows ? UINT64_MAX : number;
  }
};

/// Blocks between one local buffer and one remote region.
struct BlockList {
  MutableBytes local;
  const std::shared_ptr<RemoteRegion>* remote = nullptr;
  std::size_t count = 0;
  Numbers local_offsets;
  Numbers remote_offsets;
  Numbers sizes;

  [[nodiscard]] const RemoteRegion& region() const { return **remote; }
};

/// These throw an Error that names the fault.
void check_right(const RemoteRegion& remote, Direction direction);
void check_pointer(const void* buffer, std::size_t size);

inline bool is_inside(std::uint64_t offset, std::uint64_t size, std::uint64_t total) {
  return offset <= total && size <= total - offset;
}

/// One block, checked against its buffer and its region.
struct Piece {
  Piece(const BlockList& list, std::size_t index)
      : local(list.local_offsets[index]), remote(list.remote_offsets[index]), size(list.sizes[index]) {
    if (!is_inside(local, size, list.local.size())) [[unlikely]]
      reject(index, local, "local buffer", list.local.size());
    if (!is_inside(remote, size, list.region().size)) [[unlikely]]
      reject(index, remote, "remote region", list.region().size);
  }

  std::uint64_t local;
  std::uint64_t remote;
  std::uint64_t size;

 private:
  [[noreturn]] void reject(std::size_t index, std::uint64_t offset, const char* what,
                           std::uint64_t total) const;
};

/// Whether the processor can copy to and from this memory.
bool in_host_memory(const void* address);
inline memory::Copy copy_of(Direction direction, std::byte* local, const RemoteRegion& remote,
                            std::uint64_t offset, std::size_t size) {
  std::byte* theirs = remote.mapping->data() + offset;
  return direction == Direction::read ? memory::Copy{local, theirs, size} : memory::Copy{theirs, local, size};
}

/// It touches no engine, so a long one can be made outside the endpoint's lock.
class Plan {
 public:
  /// Throws, naming the block at fault, unless every block is in range and no two overlap at their
  /// destination. `mapped` says that every region has its mapping.
  Plan(Direction direction, std::span<const BlockList> lists, bool mapped);

  /// Null unless plain copies can do the transfer. Regions may be mapped after the plan was made.
  const std::shared_ptr<const memory::CopyList>& copies();

  const Direction direction;
  bool mappable = true;  ///< The local memory is the host's, and every region is mapped or may yet be.
  bool in_host = true;   ///< The local memory is the host's.
  std::size_t size = 0;
  std::size_t remote_blocks = 0;  ///< After neighbours were merged.
  // Unless it began with copies: the two sides, each merged by itself.
  RecycledVector<iovec> segments;
  RecycledVector<Block> blocks;
  std::vector<iovec> extents;  ///< As in transport::Access.

 private:
  void add(const BlockList& list, memory::CopyList* copies);
  void merge_extents();

  std::shared_ptr<const memory::CopyList> copies_;
  /// The region of each list and the end of its blocks, while all of those may yet be mapped.
  std::vector<std::pair<std::shared_ptr<const RemoteRegion>, std::size_t>> awaited_;
};

}  // namespace sennit::engine
