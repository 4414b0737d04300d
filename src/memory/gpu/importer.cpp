#include "memory/gpu/importer.hpp"

#include "memory/gpu/driver.hpp"

namespace sennit::memory {
namespace {

using Method = SharedExtent::Method;

constexpr unsigned uses_between_retries = 256;
constexpr unsigned most_fruitless = 64;
/// ROCm waits ten seconds for an owner that is gone or in another network namespace, and would for each
/// share.
constexpr std::chrono::seconds longest_refusal{2};

/// Every mapping of plain memory in this process, by its owner and its address there. It needs lock_pulls().
std::multimap<std::pair<ProcessToken, std::uint64_t>, Import*>& all_mapped() {
  static auto& all = *new std::multimap<std::pair<ProcessToken, std::uint64_t>, Import*>;
  return all;
}

/// Under lock_pulls(). The caller unmaps, once no copy reads the memory.
std::unique_ptr<Mapping> unlist(Import& import) noexcept {
  for (auto [entry, end] = all_mapped().equal_range({import.owner, import.layout.whole.address});
       entry != end;) {
    entry = entry->second == &import ? all_mapped().erase(entry) : std::next(entry);
  }
  import.mapped.reset();
  return std::move(import.mapping);
}

/// CUDA refuses a handle while the process still has freed memory of that address mapped, through whichever
/// endpoint. Two allocations never overlap, so whatever overlaps this one has been freed.
void unmap_overlaps(ProcessToken owner, const LayoutHeader& layout) {
  const auto lock = lock_pulls();
  std::vector<Import*> stale;
  auto entry = all_mapped().lower_bound({owner, layout.whole.address + layout.whole.size});
  while (entry != all_mapped().begin() && (--entry)->first.first == owner) {
    const LayoutHeader& old = entry->second->layout;
    if (old.whole.address + old.whole.size <= layout.whole.address) break;
    if (old.allocation != layout.allocation) stale.push_back(entry->second);
  }
  if (!stale.empty()) settle_pulls();
  for (Import* import : stale) unlist(*import);
}

struct Arrived {
  SharedExtent extent;
  os::Descriptor descriptor;
};

/// All descriptors are collected, so that those of no use are closed.
std::vector<Arrived> collect_extents(Bytes extents, const Collect& collect) {
  if (extents.size() > most_extents * sizeof(SharedExtent)) fail_as_malformed();
  // The owner cannot lend while the link's socket is full, and any look for a descriptor empties it.
  if (extents.empty()) os::Descriptor::try_open([&] { return collect(UINT32_MAX); });
  std::vector<Arrived> all;
  while (!extents.empty()) {
    Arrived& one = all.emplace_back(Arrived{take_from<SharedExtent>(extents), {}});
    if (one.extent.method < Method::handle || one.extent.method > Method::fabric) fail_as_malformed();
    if (one.extent.method != Method::descriptor) continue;
    const int descriptor = collect(one.extent.loan);
    one.descriptor = os::Descriptor::try_open([&] { return descriptor; });
  }
  return all;
}

// The drivers' error codes do not say whether a failure is temporary, so the mapping is retried later.
bool refuse(Import& import, Detour detour, const std::string& detail) {
  import.unfinished.reset();
  import.refusal = detour;
  import.detail = detail;
  import.uses_to_retry = import.refusals++ == 0 ? 1 : uses_between_retries;
  return true;
}

}  // namespace

void fail_as_malformed() { fail(Errc::protocol, "the peer sent a malformed ticket for GPU memory"); }

Import::Import(ShareId id, const Placement& by) : share(id), reader(by) {}

Import::~Import() {
  auto lock = lock_pulls();
  const std::unique_ptr<Mapping> ending = unlist(*this);
  lock.unlock();
}

Importer::~Importer() {
  if (!imports_.empty()) batches_.wait();
}

Import& Importer::find(ShareId share, const Placement& reader) {
  Import& import = imports_.try_emplace({share, reader.context}, share, reader).first->second;
  if (import.uses_to_retry == 0) import.refusal = Detour::none;
  return import;
}

Import& Importer::use(ShareId share, const Placement& reader) {
  Import& import = find(share, reader);
  if (import.refusal != Detour::none) {
    --import.uses_to_retry;
  } else if (!import.mapped && !import.asked) {
    wanted_.emplace_back(share, reader.context);
    import.asked = true;
  }
  return import;
}

void Importer::offer(Bytes layout, const Placement& reader) {
  auto lock = lock_pulls();
  Import& import = find(load<LayoutHeader>(layout.data()).share, reader);
  if (import.mapped || import.asked || import.refusal != Detour::none) return;
  lock.unlock();
  if (!map(import, layout, [](std::uint32_t) { return -1; })) import.unfinished.reset();
}

std::optional<Importer::Wanted> Importer::next() {
  while (!asking_ && !wanted_.empty()) {
    const auto found = imports_.find(wanted_.front());
    asking_ = found != imports_.end();
    if (asking_)
      return Wanted{found->second.share, found->second.unfinished ? found->second.layout.first : 0};
    wanted_.pop_front();
  }
  return std::nullopt;
}

bool Importer::take(Bytes layout, const Collect& collect) {
  if (!std::exchange(asking_, false))
    fail(Errc::protocol, "it described GPU memory that was not asked about");
  const auto found = imports_.find(wanted_.front());
  if (found == imports_.end() || !found->second.asked) {
    take_from<LayoutHeader>(layout);
    collect_extents(layout, collect);
  } else if (map(found->second, layout, collect)) {
    found->second.asked = false;
  } else {
    return false;
  }
  wanted_.pop_front();
  return true;
}

/// False if further extents are needed.
bool Importer::map(Import& import, Bytes layout, const Collect& collect) {
  const auto header = take_from<LayoutHeader>(layout);
  const std::vector<Arrived> extents = collect_extents(layout, collect);
  if (header.extents == 0) return refuse(import, Detour::not_exportable, "");
  if (!import.unfinished) import.layout = header;
  LayoutHeader& known = import.layout;
  if (header.share != import.share || header.first != (import.unfinished ? known.first : 0) ||
      known.whole.size == 0 || known.whole.size > ~known.whole.address ||
      extents.size() > known.extents - known.first) {
    fail_as_malformed();
  }
  if (!hung_.empty()) return refuse(import, Detour::not_reachable, hung_);
  const bool plain = !extents.empty() && extents[0].extent.method == Method::handle;
  auto began = std::chrono::steady_clock::now();
  try {
    ++import.fruitless;
    for (const auto& [extent, descriptor] : extents) {
      if (extent.method == Method::descriptor && !descriptor) break;  // It was lost, and is asked for again.
      if (plain) unmap_overlaps(*process, known);
      began = std::chrono::steady_clock::now();
      if (!import.unfinished)
        import.unfinished = import.reader.driver->open_mapping(import.reader, known, plain);
      import.unfinished->add(extent, descriptor.get());
      import.fruitless = 0;
      ++known.first;
    }
    if (import.fruitless >= most_fruitless) {
      import.fruitless = 0;
      fail(Errc::exhausted,
           "the descriptors of the peer's memory do not arrive. Raise `ulimit -n` at both ends.");
    }
    if (known.first < known.extents) return false;
    const Placement placement = import.unfinished->finish();
    const auto lock = lock_pulls();
    import.owner = *process;
    if (plain) all_mapped().emplace(std::pair(*process, known.whole.address), &import);
    import.mapping = std::move(import.unfinished);
    import.mapped.emplace(placement, std::vector{Extent { placement.base, placement.size }});
    return true;
  } catch (const Error& error) {
    if (plain && std::chrono::steady_clock::now() > began + longest_refusal) hung_ = error.what();
    return refuse(import, Detour::not_reachable, error.what());
  }
}

void Importer::drop(ShareId share) noexcept {
  auto import = imports_.lower_bound({share, nullptr});
  // Unmapping is rare and slow anyway, so it waits for all of the endpoint's copies.
  if (import != imports_.end() && import->first.first == share) batches_.wait();
  while (import != imports_.end() && import->first.first == share) import = imports_.erase(import);
}

}  // namespace sennit::memory
