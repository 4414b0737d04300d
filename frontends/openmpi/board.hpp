// Where the ranks of a communicator on one host meet. They go in steps: each posts a note, and waits for the
// notes of all others. So no rank is ever more than one step ahead of another.
#pragma once

#include <array>
#include <atomic>
#include <vector>

#include "openmpi/network.hpp"
#include "openmpi/shared_pages.hpp"

namespace sennit::openmpi {

/// One thread at a time uses it, outside the lock.
class Board {
 public:
  /// Every rank reads a line of every other in each step, which a tree of messages beats among many.
  static constexpr int most_ranks = 16;

  struct alignas(64) Note {
    std::atomic<std::uint64_t> step;
    std::uint64_t terms;
    std::array<char, 48> bytes;
  };

  /// `peers` has one for each rank.
  Board(int rank, std::vector<sennit_peer*> peers);

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int ranks() const { return ranks_; }
  SharedPages& pages() { return pages_; }
  [[nodiscard]] std::size_t size() const;
  [[nodiscard]] std::size_t tray_size() const { return tray_size_; }

  /// Starts a step, and gives this rank's note to fill.
  Note& begin_step() {
    ++step_;
    return note(rank_);
  }
  void post();
  /// Throws if a rank that it waits for has gone.
  void await_all();
  void meet() {
    begin_step();
    post();
    await_all();
  }

  /// A rank's note of this step.
  [[nodiscard]] Note& note(int of) const { return note_at(of, step_); }
  /// As large as a tray, and written like a note: by one rank before it posts, for all to read until they
  /// begin the next step.
  [[nodiscard]] char* sheet(int of) const {
    return bulk(ranks_ * ranks_ + static_cast<int>(step_ % 2) * ranks_ + of);
  }
  /// Each pair of ranks has two trays, and holds one each. A rank thus writes to the lines that it has just
  /// read, which halves the traffic between the caches.
  [[nodiscard]] char* tray(int with) const {
    return bulk(swapped_ ? with * ranks_ + rank_ : rank_ * ranks_ + with);
  }
  /// All ranks call it after the same steps.
  void swap_trays() { swapped_ = !swapped_; }

 private:
  static constexpr std::size_t notes_each = 64;
  static constexpr std::size_t page = 4096;

  /// They follow each other in strides that no prefetcher follows.
  [[nodiscard]] Note& note_at(int of, std::uint64_t step) const {
    return reinterpret_cast<Note*>(pages_.data())[of * notes_each + step * 27 % notes_each];
  }
  /// Large buffers from malloc start just after a page does, and a copy to just after its source's place in a
  /// page runs at half speed.
  [[nodiscard]] std::size_t bulk_offset(int index) const {
    return ranks_ * page + page / 2 + index * tray_size_;
  }
  [[nodiscard]] char* bulk(int index) const { return pages_.data() + bulk_offset(index); }
  [[nodiscard]] bool has_posted(int of) const {
    return note(of).step.load(std::memory_order_acquire) == step_;
  }
  void check_peers() const;

  const int rank_;
  const int ranks_;
  const std::size_t tray_size_;
  std::uint64_t step_ = 0;
  bool swapped_ = false;
  SharedPages pages_;
  const std::vector<sennit_peer*> peers_;
};

}  // namespace sennit::openmpi
