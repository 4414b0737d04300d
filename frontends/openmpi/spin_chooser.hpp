// With more ranks than cores, Open MPI yields after every poll. But an answer from a rank that is running
// comes sooner than two switches would take.
#pragma once

#include <algorithm>
#include <chrono>

namespace sennit::openmpi {

/// Chooses whether a wait spins before it yields. That pays only if nearly every spin ends its wait.
class SpinChooser {
 public:
  using Time = std::chrono::steady_clock::time_point;
  /// Longer than two switches, so that a rank which has just yielded is back in time to answer.
  static constexpr std::chrono::microseconds spin{6};

  /// A spin fails unless the other rank spins too, so a host's ranks all hold their trials at the same times.
  [[nodiscard]] bool spins(Time now) const { return score_ > 0 || now.time_since_epoch() % period < trial; }
  void note(bool ended_wait) { score_ = std::clamp(score_ + (ended_wait ? 1 : -4), 0, 32); }

 private:
  static constexpr std::chrono::microseconds period{1000};
  static constexpr std::chrono::microseconds trial{50};

  int score_ = 0;
};

}  // namespace sennit::openmpi
