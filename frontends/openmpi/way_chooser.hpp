// On one host, a rank that is in MPI serves short blocks of its window sooner than the kernel copies them.
// One that computes does so much later, since its thread must wake.
#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>

namespace sennit::openmpi {

/// Chooses between the two for one target. Its times count the steps of this rank's waits.
class WayChooser {
 public:
  enum class Way : std::uint8_t {
    direct,
    question,  ///< The owner serves it, and the two notes below must follow.
    task,      ///< The owner serves it, sooner even if its thread must wake.
  };

  /// With more ranks than cores, any answer takes a switch of processes.
  explicit WayChooser(bool crowded) : crowded_(crowded) {}

  Way choose(std::size_t blocks, std::size_t bytes) {
    // The kernel takes as long to find each block's page as two ranks take to pass some KiB.
    if (bytes > (blocks == 1 ? 128 : blocks * 8192)) return Way::direct;
    if (blocks >= 512) return Way::task;
    if (crowded_) return Way::direct;
    return direct_left_ == 0 ? Way::question : (--direct_left_, Way::direct);
  }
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

  const bool crowded_;
  std::uint64_t heard_at_ = 0;
  unsigned questions_ = 0;
  unsigned direct_left_ = 16;  ///< A few accesses do not repay one late answer.
  unsigned penalty_ = 0;
};

}  // namespace sennit::openmpi
