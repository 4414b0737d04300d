#include "memory/region.hpp"

#include <algorithm>

namespace sennit::memory {
namespace {

/// Regions may lie inside each other. A search passes over this many that start nearer and end too soon.
constexpr int most_passed_over = 16;

std::pair<std::uintptr_t, const Region*> place_of(const Region& region) {
  return {reinterpret_cast<std::uintptr_t>(region.memory), &region};
}

}  // namespace

bool RegionTable::add(const Region& region) {
  const std::lock_guard lock(mutex_);
  if (region.rights != 0 && by_key_.contains(region.key)) return false;
  // A region from the null pointer stands for the whole address space, so it says nothing about any buffer.
  if (region.memory != nullptr && region.size > 0) by_address_.emplace(place_of(region), false);
  if (region.rights == 0) return true;
  try {
    by_key_.emplace(region.key, Entry{&region});
  } catch (...) {
    by_address_.erase(place_of(region));
    throw;
  }
  list(region);
  return true;
}

bool RegionTable::remove(const Region& region) {
  const std::lock_guard lock(mutex_);
  const auto placed = by_address_.extract(place_of(region));
  if (region.rights == 0) return placed && placed.mapped();
  by_key_.erase(region.key);
  unlist(region);
  return true;
}

void RegionTable::watch(const Region& region) {
  const std::lock_guard lock(mutex_);
  if (region.rights == 0) return;
  by_key_.at(region.key).watched = true;
  unlist(region);
}

const Region* RegionTable::find(std::uint64_t key) const {
  const std::lock_guard lock(mutex_);
  const auto found = by_key_.find(key);
  return found == by_key_.end() ? nullptr : found->second.region;
}

const Region* RegionTable::find_lendable(std::uint64_t key) const {
  const std::lock_guard lock(mutex_);
  const auto found = by_key_.find(key);
  return found == by_key_.end() || found->second.watched ? nullptr : found->second.region;
}

const Region* RegionTable::around(const void* start, std::size_t size) const {
  const std::lock_guard lock(mutex_);
  const auto address = reinterpret_cast<std::uintptr_t>(start);
  auto next = by_address_.lower_bound({address + 1, nullptr});
  for (int passed = 0; passed <= most_passed_over && next != by_address_.begin(); ++passed) {
    const auto& [first, region] = (--next)->first;
    if (address - first > region->size || size > region->size - (address - first)) continue;
    next->second = true;
    return region;
  }
  return nullptr;
}

const Listing::Bucket* RegionTable::listings() const {
  const std::lock_guard lock(mutex_);
  if (listings_) return listings_.get();
  // Only the pages that list something are ever touched.
  listings_.reset(static_cast<Listing::Bucket*>(std::calloc(Listing::buckets, sizeof(Listing::Bucket))));
  for (const auto& [key, entry] : by_key_) {
    if (!entry.watched) list(*entry.region);
  }
  return listings_.get();
}

void RegionTable::list(const Region& region) const {
  if (!listings_ || region.placement.kind != Kind::host) return;
  Listing::Bucket& bucket = listings_[Listing::bucket_of(region.key)];
  auto* free = std::ranges::find(bucket, 0U, &Listing::check);
  if (free == bucket.end()) return;
  *free = {region.key, place_of(region).first, region.size, region.origin, region.rights, 0};
  free->check = free->sum();
}

void RegionTable::unlist(const Region& region) {
  if (!listings_) return;
  for (Listing& listing : listings_[Listing::bucket_of(region.key)]) {
    if (listing.check != 0 && listing.key == region.key) listing = {};
  }
}

}  // namespace sennit::memory
