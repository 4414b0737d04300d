#include "memory/gpu/atlas.hpp"

#include <algorithm>

#include "base/log.hpp"
#include "memory/gpu/driver.hpp"

namespace sennit::memory {
namespace {

constexpr std::uint64_t idle_ticks_to_check = 10;
constexpr unsigned checks_per_tick = 32;

[[noreturn, gnu::cold]] void fail_as_overrun(std::size_t excess, Kind kind) {
  fail(Errc::invalid_argument, "the buffer runs {} bytes past the end of its {} allocation. Check its size.",
       excess, name(kind));
}

Extent whole_of(const Placement& placement) { return {placement.base, placement.size, placement.allocation}; }

Atlas::Held allocation_of(const Placement& placement, const Extent& extent) {
  return std::make_shared<Allocation>(placement, std::vector{extent});
}

}  // namespace

std::vector<Extent> extents_under(Placement placement, std::byte* address, std::size_t size) {
  const Kind kind = placement.kind;
  if (placement.origin != Origin::virtual_memory) {
    if (!placement.holds(address, size))
      fail_as_overrun(size - static_cast<std::size_t>(placement.base + placement.size - address), kind);
    return {whole_of(placement)};
  }
  // The program places virtual memory, so a range may span handles, and even reservations.
  std::vector<Extent> extents;
  for (std::size_t done = 0; done < size;) {
    std::byte* at = address + done;
    const bool reserved =
        placement.holds(at, 1) || (locate(at, placement) && placement.origin == Origin::virtual_memory);
    const std::optional<Extent> extent =
        reserved ? placement.driver->mapping_at(placement, at) : std::nullopt;
    if (!extent) fail_as_overrun(size - done, kind);
    extents.push_back(*extent);
    done = static_cast<std::size_t>(extent->base + extent->size - address);
  }
  return extents;
}

Allocation::Allocation(const Placement& where, std::vector<Extent> parts)
    : base(parts.front().base),
      size(static_cast<std::size_t>(parts.back().base - base) + parts.back().size),
      placement(where),
      extents(std::move(parts)) {}

void Atlas::close(const Region& region) noexcept {
  if (const auto found = lasting_.find(region.memory); found != lasting_.end() && found->second == &region)
    lasting_.erase(found);
  if (const auto node = regions_.extract(&region); node && node.mapped()) --node.mapped()->regions;
  forget(region.memory, region.memory + region.size, false);
}

Atlas::Held Atlas::find(const std::byte* address, const Placement* hint) {
  if (const auto after = lasting_.upper_bound(address); after != lasting_.begin()) {
    const Region& region = *std::prev(after)->second;
    if (address < region.memory + region.size) {
      Held whole = find(region);
      if (whole && whole->holds(address)) return whole;
    }
  }
  return find_bare(address, hint);
}

Atlas::Held Atlas::find(const Region& region) {
  Held& held = regions_[&region];
  if (held && confirm(*held)) return held;
  Held found = find_bare(region.memory, &region.placement);
  if (found && found->placement.origin == Origin::virtual_memory) {
    try {
      found = std::make_shared<Allocation>(found->placement,
                                           extents_under(found->placement, region.memory, region.size));
      touch(*found);
    } catch (const Error&) {
      found.reset();  // Part of it has been freed. Whatever uses that part fails.
    }
  }
  if (held) --held->regions;
  held = found && found->placement.origin != Origin::mistaken ? found : nullptr;
  if (!held) return found;
  ++held->regions;
  const auto lasting = lasting_.find(region.memory);
  held->lasting |= lasting != lasting_.end() && lasting->second == &region;
  return held;
}

Atlas::Held Atlas::find_bare(const std::byte* address, const Placement* hint) {
  if (const auto after = bare_.upper_bound(address); after != bare_.begin()) {
    Held known = std::prev(after)->second;
    if (known->holds(address) && confirm(*known)) return known;
  }
  Placement placement;
  if (hint != nullptr && hint->driver != nullptr && hint->origin == Origin::plain &&
      hint->holds(address, 1) && hint->driver->unchanged(*hint, whole_of(*hint), false)) {
    placement = *hint;
  } else if (!locate(address, placement)) {
    return nullptr;
  }
  std::optional<Extent> extent = whole_of(placement);
  if (placement.origin == Origin::virtual_memory) extent = placement.driver->mapping_at(placement, address);
  if (!extent || (placement.origin != Origin::mistaken && extent->size == 0))
    placement = unusable(address, placement.kind, placement.driver);
  if (placement.origin == Origin::mistaken) return allocation_of(placement, whole_of(placement));

  Held fresh = allocation_of(placement, *extent);
  forget(fresh->base, fresh->base + fresh->size, true);  // Whatever overlaps it has been freed.
  bare_.emplace(fresh->base, fresh);
  ++fresh->uses;
  touch(*fresh);
  trim();
  --fresh->uses;
  return fresh;
}

bool Atlas::confirm(Allocation& allocation) noexcept {
  const Placement& placement = allocation.placement;
  if (!allocation.freed &&
      (allocation.uses > 0 ||
       placement.driver->unchanged(placement, allocation.extents[0], bool(allocation.share)))) {
    touch(allocation);
    return true;
  }
  allocation.freed = true;
  allocation.share.reset();
  allocation.unlink();
  if (const auto found = bare_.find(allocation.base);
      found != bare_.end() && found->second.get() == &allocation)
    bare_.erase(found);
  return false;
}

void Atlas::touch(Allocation& allocation) noexcept {
  allocation.unlink();
  by_age_.push_back(allocation);
  allocation.looked_at = ticks_;
}

void Atlas::forget(const std::byte* from, const std::byte* to, bool with_regions) noexcept {
  for (auto after = bare_.lower_bound(to); after != bare_.begin();) {
    Allocation& allocation = *std::prev(after)->second;
    if (allocation.base + allocation.size <= from) return;
    if (allocation.regions > 0 && !with_regions) {
      --after;
      continue;
    }
    allocation.freed = with_regions;
    if (allocation.uses == 0) allocation.share.reset();
    allocation.unlink();
    bare_.erase(std::prev(after));
  }
}

void Atlas::trim() noexcept {
  constexpr unsigned most_passed_over = 8;
  for (unsigned passed = 0; bare_.size() > limit_ + regions_.size() && passed < most_passed_over;) {
    Allocation& oldest = *by_age_.front();
    const auto found = bare_.find(oldest.base);
    if (oldest.uses > 0 || oldest.regions > 0 || found == bare_.end() || found->second.get() != &oldest) {
      touch(oldest);
      ++passed;
      continue;
    }
    if (oldest.share && oldest.placement.driver->unchanged(oldest.placement, oldest.extents[0], false)) {
      warn_once("mappings",
                "more unregistered GPU allocations are sent from than peers may keep mapped, so they are "
                "mapped again and again. Register the memory, or raise FI_SENNIT_IPC_MAPPINGS.");
    }
    bare_.erase(found);
  }
}

bool Atlas::tick() noexcept {
  ++ticks_;
  trim();
  bool watching = false;
  unsigned checks = 0;
  by_age_.for_each([&](Allocation& allocation) {
    if (!allocation.share || (allocation.lasting && allocation.regions > 0)) return;
    watching = true;
    if (ticks_ - allocation.looked_at >= idle_ticks_to_check && checks++ < checks_per_tick)
      confirm(allocation);
  });
  return watching;
}

Places::~Places() {
  for (const Atlas::Held& allocation : held_) --allocation->uses;
}

Allocation* Places::hold(Atlas::Held allocation) {
  if (!allocation) return nullptr;
  if (allocation->placement.origin == Origin::mistaken) throw mistake(allocation->placement);
  const auto after = std::ranges::upper_bound(held_, allocation->base, {}, &Allocation::base);
  if (after != held_.begin() && *std::prev(after) == allocation) return last_ = allocation.get();
  last_ = held_.insert(after, std::move(allocation))->get();
  ++last_->uses;
  return last_;
}

Allocation* Places::look_up(const std::byte* address, const Placement* hint) {
  const auto after = std::ranges::upper_bound(held_, address, {}, &Allocation::base);
  if (after != held_.begin() && (*std::prev(after))->holds(address)) return last_ = std::prev(after)->get();
  Atlas::Held found = atlas_.find(address, hint);
  return hold(found || !pinned_ ? std::move(found) : find_pinned(address));
}

Atlas::Held find_pinned(const std::byte* address) {
  for (const Kind kind : {Kind::cuda, Kind::rocm}) {
    const std::optional<Pinned> pinned = available(kind) ? driver_for(kind).pinned(address) : std::nullopt;
    if (!pinned || pinned->placement.context == nullptr || !pinned->placement.holds(address, 1)) continue;
    Atlas::Held found = allocation_of(pinned->placement, whole_of(pinned->placement));
    found->shift = pinned->shift;
    return found;
  }
  return nullptr;
}

Piece Pieces::cut(Piece piece) const {
  const std::size_t inside = piece.allocation->after(piece.address);
  const Placement& placement = piece.allocation->placement;
  if (placement.origin != Origin::virtual_memory && placement.origin != Origin::pinned)
    fail_as_overrun(in_segment_ - inside, placement.kind);
  piece.size = std::min(piece.size, inside);
  return piece;
}

void Pieces::seek(std::size_t position) {
  if (position < this->position()) {
    next_ = buffer_.segments.data();
    in_segment_ = 0;
    left_ = buffer_.size;
  }
  while (this->position() < position) {
    enter_segment();
    skip(std::min(in_segment_, position - this->position()));
  }
}

}  // namespace sennit::memory
