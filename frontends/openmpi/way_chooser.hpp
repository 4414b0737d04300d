// On one host, a rank that is in MPI serves a few bytes of its window sooner than the kernel copies them. One
// that computes does so much later, since its thread must wake.
#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>

namespace sennit::openmpi {

/// Chooses between the two for one target. Its times count the steps of this rank's waits.
class WayChooser {
 public:
  static constexpr std::size_t largest = 128;

  [[nodiscard]] bool asks_owner() const { return direct_left_ == 0; }
  void note_direct() { direct_left_ -= direct_left_ > 0 ? 1 : 0; }
  void note_question(std::uint64_t now) {
    if (questions_++ == 0) heard_at_ = now;
  }
  void note_answer(std::uint64_t now) {
    --questions_;
    if (now - std::exchange(heard_at_, now) > patience) {
      direct_left_ = penalty_ = std::min(4 * penalty_ + 64, most_direct);
    } else if (penalty_ > 0) {
      --penalty_;
    }
  }

 private:
  static constexpr std::uint64_t patience = 64;
  static constexpr unsigned most_direct = 4096;

  std::uint64_t heard_at_ = 0;
  unsigned questions_ = 0;
  unsigned direct_left_ = 16;  ///< A few accesses do not repay one late answer.
  unsigned penalty_ = 0;
};

}  // namespace sennit::openmpi
