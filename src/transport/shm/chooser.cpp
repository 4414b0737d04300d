#include "transport/shm/chooser.hpp"

#include <utility>

#include "base/bytes.hpp"

namespace sennit::transport::shm {
namespace {

constexpr unsigned runs_before_first_trial = 2;
constexpr unsigned runs_between_trials = 48;
/// One long stall must not bar a way for good.
constexpr double most_runs_between_trials = 4096;
/// The first run after a change of way finds the caches as the other way left them.
constexpr unsigned runs_in_trial = 2;
/// Trials that lose take at most one part in this many of the time.
constexpr double patience = 64;
/// Nanoseconds a byte. A fresh ring that is slower than this is waiting for the sender, not for its pages.
constexpr double most_for_new_pages = 4;
/// A stream that never pauses is timed in stretches of this size.
constexpr std::size_t longest_run = 256 * MiB;

}  // namespace

Chooser::Way Chooser::begin(std::size_t size, os::Time now, bool fresh) {
  if (left_ > 0 && total_ >= longest_run && total_ > left_) end(now);
  if (left_ == 0) {
    class_ = &classes_[size < 512 * KiB ? 0 : size < 4 * MiB ? 1 : 2];
    const auto& [attach, ring] = class_->cost;
    const bool ring_leads = ring > 0 && ring < attach;
    if (class_->trials_left == 0) {
      const bool due =
          class_->runs >= (ring > 0 ? runs_between_trials : runs_before_first_trial) && class_->wait <= 0;
      class_->trials_left = due ? runs_in_trial : 0;
      class_->tried = ring_leads ? Way::attach : Way::ring;
    }
    way_ = class_->trials_left > 0 ? class_->tried : ring_leads ? Way::ring : Way::attach;
    fresh_ = fresh;
    total_ = 0;
    started_ = now;
  }
  total_ += size;
  left_ += size;
  return way_;
}

void Chooser::end(os::Time now) {
  const auto bytes = static_cast<double>(total_ - std::exchange(left_, 0));
  const double sample = std::chrono::duration<double, std::nano>(now - started_).count() / bytes;
  if (way_ == Way::ring && fresh_ && sample < most_for_new_pages) return;
  double& cost = class_->cost[static_cast<std::size_t>(way_)];
  if (class_->trials_left == 0) {
    ++class_->runs;
    class_->wait -= sample * bytes;
    // One preemption must not outweigh many runs.
    cost = cost == 0       ? sample
           : sample < cost ? (cost + sample) / 2
                           : (7 * cost + std::min(sample, 4 * cost)) / 8;
    return;
  }
  cost = class_->trials_left-- == runs_in_trial ? sample : std::min(cost, sample);
  const double usual = class_->cost[1 - static_cast<std::size_t>(way_)];
  if (sample > 8 * usual) class_->trials_left = 0;
  class_->runs = 0;
  class_->wait = std::min(patience * std::max(0.0, sample - usual), most_runs_between_trials * usual) * bytes;
}

}  // namespace sennit::transport::shm
