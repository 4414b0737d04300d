#include "engine/overlap.hpp"

#include <algorithm>
#include <bit>

namespace sennit::engine {
namespace {

/// The memory that a list may write to: a range of addresses, or of offsets in the region with that key.
struct Destination {
  std::uint64_t key;
  std::uint64_t start;
  std::uint64_t end;
  const BlockList* list;
  const Numbers* offsets;
};

using Group = std::span<const Destination>;

template <typename Visitor>
void for_each_range(Group group, Visitor&& visit) {
  for (const Destination& destination : group) {
    const Numbers offsets = *destination.offsets;
    const Numbers sizes = destination.list->sizes;
    for (std::size_t i = 0, count = destination.list->count; i < count; ++i) {
      if (const std::uint64_t size = sizes[i]; size > 0) visit(destination.start + offsets[i], size);
    }
  }
}

/// Sets a range of bits. True if one of them was set before.
bool mark(std::vector<std::uint64_t>& words, std::uint64_t first, std::uint64_t count) {
  std::uint64_t twice = 0;
  while (count > 0) {
    const std::uint64_t part = std::min(count, 64 - first % 64);
    const std::uint64_t mask = UINT64_MAX >> (64 - part) << first % 64;
    twice |= words[first / 64] & mask;
    words[first / 64] |= mask;
    first += part;
    count -= part;
  }
  return twice != 0;
}

/// Pages in order, and pages of one pool in any order, are cleared with no sorting.
bool plainly_apart(Group group) {
  const std::uint64_t base = group.front().start;
  std::uint64_t count = 0;
  std::uint64_t end = 0;
  std::uint64_t total = 0;
  std::uint64_t low_bits = 0;
  bool ascending = true;
  for_each_range(group, [&](std::uint64_t start, std::uint64_t size) {
    ascending &= start >= end;
    end = std::max(end, start + size);
    low_bits |= (start - base) | size;
    total += size;
    ++count;
  });
  if (ascending) return true;
  const int shift = std::countr_zero(low_bits);
  const std::uint64_t words = ((end - base) >> shift) / 64 + 1;
  if (words > 8 * count || total > end - base) return false;
  std::vector<std::uint64_t> bitmap(words);
  bool twice = false;
  for_each_range(group, [&](std::uint64_t start, std::uint64_t size) {
    twice = twice || mark(bitmap, (start - base) >> shift, size >> shift);
  });
  return !twice;
}

void check(Group group, Direction direction) {
  if (plainly_apart(group)) return;
  std::vector<std::pair<std::uint64_t, std::uint64_t>> ranges;
  for_each_range(group,
                 [&](std::uint64_t start, std::uint64_t size) { ranges.emplace_back(start, start + size); });
  std::ranges::sort(ranges);
  const auto found =
      std::ranges::adjacent_find(ranges, [](auto one, auto next) { return next.first < one.second; });
  if (found == ranges.end()) return;
  fail(Errc::invalid_argument, "two blocks overlap at offset {} of the {}. Give each byte there one source.",
       found[1].first - group.front().start, direction == Direction::read ? "local buffer" : "remote region");
}

}  // namespace

void refuse_overlap(Direction direction, std::span<const BlockList> lists) {
  if (lists.size() == 1 && lists[0].count <= 1) return;
  std::vector<Destination> all;
  all.reserve(lists.size());
  for (const BlockList& list : lists) {
    const auto address = reinterpret_cast<std::uintptr_t>(list.local.data());
    all.push_back(direction == Direction::read
                      ? Destination{0, address, address + list.local.size(), &list, &list.local_offsets}
                      : Destination{list.region().key, 0, list.region().size, &list, &list.remote_offsets});
  }
  std::ranges::stable_sort(all, {}, [](const Destination& one) { return std::pair(one.key, one.start); });
  for (auto first = all.begin(); first != all.end();) {
    auto next = first + 1;
    for (std::uint64_t end = first->end; next != all.end() && next->key == first->key && next->start < end;
         ++next)
      end = std::max(end, next->end);
    check({first, next}, direction);
    first = next;
  }
}

}  // namespace sennit::engine
