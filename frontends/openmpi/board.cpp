#include "openmpi/board.hpp"

#include <bit>

#include "openmpi/waiting.hpp"

namespace sennit::openmpi {
namespace {

/// For all the trays that a rank holds, so that they stay in its core's cache.
constexpr std::size_t room_for_trays = 256 << 10;

}  // namespace

Board::Board(int rank, std::vector<sennit_peer*> peers)
    : rank_(rank),
      ranks_(static_cast<int>(peers.size())),
      tray_size_(std::bit_floor(room_for_trays / peers.size())),
      peers_(std::move(peers)) {
  static_assert(notes_each * sizeof(Note) == page);
}

std::size_t Board::size() const { return bulk_offset(ranks_ * (ranks_ + 2)); }

void Board::post() {
  note(rank_).step.store(step_, std::memory_order_release);
  // This takes a later note's line from its last readers, so that posting it will not have to.
  note_at(rank_, step_ + 2).step.store(0, std::memory_order_relaxed);
}

void Board::await_all() {
  int next = 0;
  const auto all_posted = [&] {
    while (next < ranks_ && (next == rank_ || has_posted(next))) ++next;
    return next == ranks_;
  };
  Wait wait;
  // Even the last to come makes progress, since others may poll between their collectives for what it sends.
  for (unsigned waits = 1;; ++waits) {
    opal_using_threads() ? void(opal_progress()) : wait.step<1>(all_posted);
    if (all_posted()) return;
    if (waits % 64 == 0) check_peers();
  }
}

[[gnu::noinline]] void Board::check_peers() const {
  const Lock lock;
  for (int of = 0; of < ranks_; ++of) {
    if (has_posted(of)) continue;
    // It may have posted just before it went.
    const sennit_status status = sennit_peer_status(network->endpoint(), peers_[of]);
    if (!has_posted(of)) check(status);
  }
}

}  // namespace sennit::openmpi
