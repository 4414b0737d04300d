#include "nixl/blocks.hpp"

#include <algorithm>

#include "nixl/failure.hpp"

namespace sennit::nixl {
namespace {

/// Neighbouring descriptors between the same two regions.
struct Run {
  const Region* local;
  const Region* remote;
  std::size_t first;
  std::size_t end;

  [[nodiscard]] bool joins(const Region* ours, const Region* theirs) const {
    return local == ours && remote == theirs;
  }
};

/// Those of one pair of regions come together, since Sennit looks each list's memory up.
std::vector<Run> runs_of(const std::vector<Descriptor>& local, const std::vector<Descriptor>& remote) {
  std::vector<Run> runs;
  for (std::size_t i = 0; i < local.size(); ++i) {
    if (runs.empty() || !runs.back().joins(local[i].region, remote[i].region))
      runs.push_back({local[i].region, remote[i].region, i, i});
    ++runs.back().end;
  }
  if (runs.size() > 1) {
    std::ranges::stable_sort(
        runs, {}, [](const Run& run) { return std::pair(run.local->address, run.remote->address); });
  }
  return runs;
}

sennit_status try_prepare(sennit_direction direction, const std::vector<Descriptor>& local,
                          const std::vector<Descriptor>& remote, sennit_transfer** transfer) {
  std::vector<std::uint64_t> numbers(3 * local.size());
  std::uint64_t* ours = numbers.data();
  std::uint64_t* theirs = ours + local.size();
  std::uint64_t* sizes = theirs + local.size();
  std::vector<sennit_blocks> lists;
  const Run* last = nullptr;
  for (const Run& run : runs_of(local, remote)) {
    if (last == nullptr || !last->joins(run.local, run.remote)) {
      lists.push_back({.struct_size = sizeof(sennit_blocks),
                       .local = reinterpret_cast<void*>(run.local->address),
                       .local_size = run.local->size,
                       .remote = run.remote->remote.get(),
                       .local_offsets = {ours},
                       .remote_offsets = {theirs},
                       .sizes = {sizes}});
    }
    last = &run;
    lists.back().count += run.end - run.first;
    for (std::size_t i = run.first; i < run.end; ++i) {
      *ours++ = local[i].address - run.local->address;
      *theirs++ = remote[i].address - run.remote->address;
      *sizes++ = local[i].size;
    }
  }
  return sennit_prepare(direction, lists.data(), lists.size(), transfer);
}

/// NIXL lets blocks overlap at their destination, where any one of them may win. Sennit does not.
void trim_overlaps(std::vector<Descriptor>& sources, std::vector<Descriptor>& destinations) {
  std::vector<std::pair<std::uintptr_t, std::size_t>> starts;
  for (std::size_t i = 0; i < destinations.size(); ++i) starts.emplace_back(destinations[i].address, i);
  std::ranges::sort(starts);
  std::uintptr_t covered = 0;
  for (const auto& [start, i] : starts) {
    const std::size_t cut = covered > start ? std::min(covered - start, destinations[i].size) : 0;
    covered = std::max(covered, start + destinations[i].size);
    for (Descriptor* end : {&sources[i], &destinations[i]}) {
      end->address += cut;
      end->size -= cut;
    }
  }
}

}  // namespace

Blocks::Blocks(sennit_direction direction, const std::vector<Descriptor>& local,
               const std::vector<Descriptor>& remote)
    : direction_(direction) {
  if (local.size() != remote.size()) throw Failure(Status::invalid, "the two lists differ in length");
  if (local.size() == 1) {
    remote_ = remote[0].region->remote;
    only_ = {.struct_size = sizeof only_,
             .local = reinterpret_cast<void*>(local[0].address),
             .local_size = local[0].size,
             .remote = remote_.get(),
             .count = 1,
             .remote_offsets = {.first = remote[0].address - remote[0].region->address},
             .sizes = {.first = local[0].size}};
    return;
  }
  sennit_transfer* transfer = nullptr;
  sennit_status status = local.empty() ? SENNIT_OK : try_prepare(direction, local, remote, &transfer);
  if (status == SENNIT_INVALID_ARGUMENT) {
    std::vector<Descriptor> ours = local;
    std::vector<Descriptor> theirs = remote;
    direction == SENNIT_READ ? trim_overlaps(theirs, ours) : trim_overlaps(ours, theirs);
    status = try_prepare(direction, ours, theirs, &transfer);
  }
  check(status);
  prepared_.reset(transfer);
}

}  // namespace sennit::nixl
