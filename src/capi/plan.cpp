#include "capi/plan.hpp"

#include <algorithm>
#include <atomic>

namespace sennit::native {
namespace {

/// The lists of the last long plan, emptied. Getting their pages anew would be most of the time of a post.
std::atomic<Lists*> spare{nullptr};
constexpr std::size_t least_spare_blocks = 4096;
constexpr std::size_t most_spare_blocks = 256 * 1024;

std::size_t room_of(const Lists& lists) { return std::max(lists.blocks.capacity(), lists.copies.capacity()); }

Lists lists_for(std::size_t blocks) {
  const std::unique_ptr<Lists> kept(blocks < least_spare_blocks ? nullptr : spare.exchange(nullptr));
  // A prepared transfer may live long, so it does not get much more than it needs.
  return kept && room_of(*kept) <= 4 * blocks ? std::move(*kept) : Lists();
}

bool inside(std::uint64_t offset, std::uint64_t size, std::uint64_t total) {
  return offset <= total && size <= total - offset;
}

/// Signed, since a huge number here is most likely a negative one.
[[noreturn, gnu::cold]] void reject(std::size_t index, std::uint64_t offset, std::uint64_t size,
                                    const char* what, std::uint64_t total) {
  fail(Errc::out_of_range, "block {} ({} bytes at offset {}) is not inside the {}, which has {} bytes", index,
       static_cast<std::int64_t>(size), static_cast<std::int64_t>(offset), what, total);
}

/// Visits each block, after checking it.
template <typename Visitor>
void for_each_piece(const Target& target, Buffer local, const Blocks& list, Visitor&& visit) {
  const auto locals = list.local_offsets.all();
  const auto remotes = list.remote_offsets.all();
  if (locals.size() != remotes.size()) {
    fail(Errc::invalid_argument,
         "there are {} local offsets and {} remote offsets. Give one of each for every block.", locals.size(),
         remotes.size());
  }
  if (!list.sizes && locals.size() > 1)
    fail(Errc::invalid_argument, "{} blocks need sizes: one for each, or one for all", locals.size());
  const std::uint64_t rest =
      locals.empty() ? 0 : local.size() - std::min<std::uint64_t>(locals[0], local.size());
  const Numbers given = list.sizes.value_or(Numbers(rest));
  const auto sizes = given.all();
  if (given.is_list() && sizes.size() != locals.size()) {
    fail(Errc::invalid_argument,
         "there are {} sizes for {} blocks. Give one for each, or one number for all.", sizes.size(),
         locals.size());
  }
  const std::size_t step = given.is_list() ? 1 : 0;
  for (std::size_t i = 0; i < locals.size(); ++i) {
    const Piece piece{locals[i], remotes[i], sizes[i * step]};
    if (!inside(piece.local, piece.size, local.size()))
      reject(i, piece.local, piece.size, "local buffer", local.size());
    if (!inside(piece.remote, piece.size, target.size))
      reject(i, piece.remote, piece.size, "remote region", target.size);
    visit(piece);
  }
}

void add_for_engine(Plan& plan, std::uint64_t key, std::byte* local, const Piece& piece, bool follows) {
  iovec* last = plan.segments.empty() ? nullptr : &plan.segments.back();
  if (last != nullptr && static_cast<std::byte*>(last->iov_base) + last->iov_len == local) {
    last->iov_len += piece.size;
  } else {
    plan.segments.push_back({local, piece.size});
  }
  if (follows) {
    plan.blocks.back().size += piece.size;
  } else {
    plan.blocks.push_back({key, piece.remote, piece.size});
  }
}

/// `room` is what the last chunk can still take.
void add_copy(Plan& plan, Copy copy, std::size_t& room) {
  while (copy.size > 0) {
    const bool new_chunk = room == 0;
    if (new_chunk) {
      plan.chunks.push_back(plan.copies.size());
      room = chunk_size;
    }
    const std::size_t part = std::min(copy.size, room);
    Copy* last = new_chunk ? nullptr : &plan.copies.back();
    if (last != nullptr && last->to + last->size == copy.to && last->from + last->size == copy.from) {
      last->size += part;
    } else {
      plan.copies.push_back({copy.to, copy.from, part});
    }
    copy = {copy.to + part, copy.from + part, copy.size - part};
    room -= part;
  }
}

}  // namespace

void check_right(const Target& target, Direction direction) {
  if (direction == Direction::write && (target.rights & memory::right::write) == 0)
    fail(Errc::denied, "the peer registered this region as read-only");
}

bool can_copy(const Target& target, Buffer local) {
  memory::Placement placement;
  return target.mapping && !(memory::devices_present() && memory::locate(local.data(), placement));
}

Copy copy_of(const Target& target, Direction direction, Buffer local, const Piece& piece) {
  std::byte* ours = local.data() + piece.local;
  std::byte* theirs = target.mapping->data() + piece.remote;
  return direction == Direction::read ? Copy{ours, theirs, piece.size} : Copy{theirs, ours, piece.size};
}

std::optional<Piece> single_piece(const Target& target, Direction direction, Buffer local,
                                  const Blocks& list) {
  if (list.local_offsets.all().size() != 1) return std::nullopt;
  check_right(target, direction);
  Piece only{};
  for_each_piece(target, local, list, [&](const Piece& piece) { only = piece; });
  return only;
}

Plan::Plan(const Target& target, Direction direction, Buffer local, const Blocks& list)
    : Lists(lists_for(list.local_offsets.all().size())), direction(direction) {
  check_right(target, direction);
  const std::size_t count = list.local_offsets.all().size();
  if (can_copy(target, local)) {
    mapping = target.mapping;
    copies.reserve(count + count / 8);
  } else {
    segments.reserve(count);
    blocks.reserve(count);
  }
  std::size_t room = 0;
  std::uint64_t remote_end = 0;
  for_each_piece(target, local, list, [&](const Piece& piece) {
    if (piece.size == 0) return;
    const bool follows = size > 0 && piece.remote == remote_end;
    remote_end = piece.remote + piece.size;
    remote_blocks += follows ? 0 : 1;
    size += piece.size;
    if (mapping) {
      add_copy(*this, copy_of(target, direction, local, piece), room);
    } else {
      add_for_engine(*this, target.key, local.data() + piece.local, piece, follows);
    }
  });
  if (mapping) chunks.push_back(copies.size());
}

Plan::~Plan() {
  if (room_of(*this) < least_spare_blocks || room_of(*this) > most_spare_blocks) return;
  segments.clear();
  blocks.clear();
  copies.clear();
  chunks.clear();
  delete spare.exchange(new (std::nothrow) Lists(std::move(*this)));
}

}  // namespace sennit::native
