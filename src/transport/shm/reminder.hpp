#pragma once

#include <algorithm>

#include "os/clock.hpp"

namespace sennit::transport::shm {

/// Says when to page a peer that owes answers, since its program may be computing.
class Reminder {
 public:
  void set(bool awaits) {
    awaits_ = awaits;
    note_answer();
  }
  [[nodiscard]] bool is_set() const { return awaits_; }
  void note_answer() { pause_ = {}; }

  /// True after a silence, and then at growing intervals.
  bool due(os::Time now) {
    const bool first = pause_ == Pause();
    if (!first && now < next_) return false;
    pause_ = first ? first_pause : std::min(2 * pause_, longest_pause);
    next_ = now + pause_;
    return !first;
  }

 private:
  using Pause = std::chrono::microseconds;
  static constexpr Pause first_pause{100};
  static constexpr Pause longest_pause{100'000};

  bool awaits_ = false;
  Pause pause_{};
  os::Time next_;
};

}  // namespace sennit::transport::shm
