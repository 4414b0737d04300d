// How a window is made and freed, and what it exposes.
#include "openmpi/window.hpp"

#include <algorithm>
#include <atomic>

namespace sennit::openmpi {
namespace {

/// The words of all windows. A region of its own for each would cost a descriptor.
class WordStore {
 public:
  Words* take(Introduction& introduction) {
    if (spare_.empty()) grow();
    const auto [words, slab] = spare_.back();
    introduction.words = slabs_[slab].exposure;
    introduction.words_offset = reinterpret_cast<std::uintptr_t>(words) - introduction.words.address;
    used_.emplace(words, slab);
    spare_.pop_back();
    *words = {};
    // Other ranks must be served while this one computes.
    sennit_set_manual_progress(network->endpoint(), 0);
    return words;
  }

  /// True if no window is left.
  bool give_back(Words* words) {
    spare_.emplace_back(words, used_.extract(words).mapped());
    if (used_.empty()) sennit_set_manual_progress(network->endpoint(), 1);
    return used_.empty();
  }

 private:
  struct Slab {
    Region region;
    Exposure exposure;
  };

  void grow() {
    constexpr std::size_t count = 512;
    constexpr std::size_t spacing = 64;
    sennit_region* made = nullptr;
    check(sennit_allocate(network->endpoint(), count * spacing, SENNIT_HOST, 0, &made));
    Region region(made);
    const Exposure exposure(*region);
    spare_.reserve((slabs_.size() + 1) * count);
    slabs_.push_back({std::move(region), exposure});
    for (std::size_t i = count; i-- > 0;)
      spare_.emplace_back(reinterpret_cast<Words*>(exposure.address + i * spacing), slabs_.size() - 1);
  }

  std::vector<Slab> slabs_;
  std::vector<std::pair<Words*, std::size_t>> spare_;
  std::unordered_map<Words*, std::size_t> used_;
};

WordStore* word_store = nullptr;

Region open_region(void* memory, std::size_t size) {
  sennit_region* made = nullptr;
  check(sennit_register(network->endpoint(), memory, size, SENNIT_SOLE_UPDATER, &made));
  return Region(made);
}

}  // namespace

Window::Window(ompi_win_t& win, void** base, std::size_t size, int unit, ompi_communicator_t* comm,
               int flavor)
    : ompi_osc_base_module_t(), handle(win), flavor_(flavor) {
  try {
    // Unlike a duplicate, this copies no attributes.
    check(ompi_comm_split(comm, 0, ompi_comm_rank(comm), &comm_, false));
    introductions_.resize(ompi_comm_size(comm_));
    targets_.resize(introductions_.size());
    const Introduction ours = expose(base, size, unit);
    check(PMPI_Allgather(&ours, sizeof ours, MPI_BYTE, introductions_.data(), sizeof ours, MPI_BYTE, comm_));
    for (const Introduction& theirs : introductions_) check(static_cast<int>(theirs.error));
  } catch (...) {
    let_go();
    throw;
  }
}

/// A failure is told to the other ranks, so that they do not wait for this one.
Introduction Window::expose(void** base, std::size_t size, int unit) try {
  const Lock lock;
  Introduction ours{.unit = unit};
  if (word_store == nullptr) word_store = new WordStore;
  words_ = word_store->take(ours);
  if (flavor_ == MPI_WIN_FLAVOR_DYNAMIC) {
    table_ = std::make_unique<Exposure[]>(most_attachments);
    memory_ = open_region(table_.get(), most_attachments * sizeof(Exposure));
  } else if (size > 0 && flavor_ == MPI_WIN_FLAVOR_CREATE) {
    memory_ = open_region(*base, size);
  } else if (size > 0) {
    sennit_region* made = nullptr;
    check(sennit_allocate_with(network->endpoint(), size, SENNIT_HOST, 0, SENNIT_SOLE_UPDATER, &made));
    memory_.reset(made);
  }
  if (memory_) ours.memory = Exposure(*memory_);
  if (flavor_ == MPI_WIN_FLAVOR_ALLOCATE) *base = reinterpret_cast<void*>(ours.memory.address);
  return ours;
} catch (...) {
  return {.error = current_failure()};
}

Window::~Window() { let_go(); }

void Window::let_go() noexcept {
  {
    const Lock lock;
    targets_.clear();
    attached_.clear();
    memory_.reset();
    if (words_ != nullptr && word_store->give_back(words_)) delete std::exchange(word_store, nullptr);
  }
  if (comm_ != nullptr) ompi_comm_free(&comm_);
}

void Window::attach(void* base, std::size_t size) {
  if (flavor_ != MPI_WIN_FLAVOR_DYNAMIC) throw Failure{MPI_ERR_RMA_FLAVOR};
  if (size == 0) return;
  const Lock lock;
  const auto first = reinterpret_cast<std::uintptr_t>(base);
  const auto overlaps = [&](const Exposure& other) {
    return first < other.address + other.size && other.address < first + size;
  };
  const auto index = static_cast<std::size_t>(std::ranges::find(attached_, Region()) - attached_.begin());
  if (index == most_attachments || std::any_of(table_.get(), table_.get() + attached_.size(), overlaps))
    throw Failure{MPI_ERR_RMA_ATTACH};
  attached_.resize(std::max(attached_.size(), index + 1));
  Region region = open_region(base, size);
  change_table(index, Exposure(*region));
  attached_[index] = std::move(region);
}

void Window::detach(const void* base) {
  if (flavor_ != MPI_WIN_FLAVOR_DYNAMIC) throw Failure{MPI_ERR_RMA_FLAVOR};
  const Lock lock;
  // An attachment of no bytes has no entry.
  for (std::size_t index = 0; index < attached_.size(); ++index) {
    if (!attached_[index] || table_[index].address != reinterpret_cast<std::uintptr_t>(base)) continue;
    change_table(index, {});
    attached_[index].reset();
  }
}

void Window::change_table(std::size_t index, const Exposure& entry) {
  const std::atomic_ref changes(words_->attachments);
  ++changes;
  table_[index] = entry;
  ++changes;
}

Target& Window::target(Lock& lock, int rank) {
  if (!targets_[rank]) [[unlikely]] {
    auto made = std::make_unique<Target>(lock, Communicator::of(comm_).peer(rank), introductions_[rank],
                                         flavor_ == MPI_WIN_FLAVOR_DYNAMIC);
    // Another thread may have been quicker.
    if (targets_[rank]) return *targets_[rank];
    met_.push_back(rank);
    targets_[rank] = std::move(made);
  }
  return *targets_[rank];
}

Target& Window::target_for_access(Lock& lock, int rank) {
  constexpr std::size_t most_open = 16384;
  while (open >= most_open) lock.pause();
  Target& found = target(lock, rank);
  // MPI_Win_lock_all leaves each lock until it is needed.
  if (all_locked_ == All::checked && found.hold == Target::Hold::none) take(lock, found, false);
  while (found.hold == Target::Hold::acquiring) lock.pause();
  if (found.hold == Target::Hold::none && all_locked_ == All::no && !fenced_ &&
      !(started_ && std::ranges::binary_search(*started_, rank))) {
    throw Failure{MPI_ERR_RMA_SYNC};
  }
  found.refresh(lock);
  accessed_ = true;
  return found;
}

}  // namespace sennit::openmpi
