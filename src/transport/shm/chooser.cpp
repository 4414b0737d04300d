#include "transport/shm/chooser.hpp"

#include <algorithm>
#include <limits>

namespace sennit::transport::shm {
namespace {

constexpr double rarity_after_change = 8;
/// The peer's own trial changes the speed too, but not for this long.
constexpr unsigned samples_for_change = 3;
constexpr unsigned samples_before_first_trial = 2;
constexpr unsigned samples_between_trials = 48;
/// One long stall must not bar a way for good.
constexpr double most_samples_between_trials = 4096;

}  // namespace

void Chooser::note(double cost, double units) {
  ++samples_;
  if (in_trial()) return note_in_trial(cost, units);
  double& usual = costs_[leader_];
  // One preemption must not outweigh many samples.
  usual = usual == 0 ? cost : cost < usual ? (usual + cost) / 2 : (7 * usual + std::min(cost, 4 * usual)) / 8;
  traffic_ += cost * units;
  const bool differs = cost > 2 * judged_ || judged_ > 2 * cost;
  differing_ = differs ? differing_ + 1 : 0;
  const bool changed = differing_ >= samples_for_change;
  const double price = std::min(loss_ * (changed ? rarity_after_change : terms_.rarity),
                                most_samples_between_trials * usual * units);
  const unsigned least =
      judged_ == 0 ? samples_before_first_trial : samples_between_trials / (changed ? 4 : 1);
  if (doubted_ ? samples_ >= samples_before_first_trial : traffic_ >= price && samples_ >= least)
    return try_next();
  // A way that has become slower than another was is left at once.
  if (judged_ > 0) leader_ = present_ = fastest();
}

void Chooser::note_in_trial(double cost, double units) {
  // The first sample finds the caches as the other way left them.
  costs_[present_] = samples_ == 1 ? cost : std::min(costs_[present_], cost);
  if (samples_ < terms_.samples_per_trial && cost < 8 * costs_[leader_]) return;
  try_next();
  if (in_trial()) return;
  // The old leader may have been timed during a disturbance, and so gets one trial of its own.
  doubted_ = !doubted_ && fastest() != leader_;
  leader_ = present_ = fastest();
  judged_ = costs_[leader_];
  loss_ = traffic_ = 0;
  differing_ = 0;
  for (unsigned place = 0; place < terms_.ways.size(); ++place)
    loss_ += std::max(0.0, costs_[place] - judged_) * units * terms_.samples_per_trial;
}

void Chooser::try_next() {
  present_ = (present_ + 1) % terms_.ways.size();
  samples_ = 0;
}

unsigned Chooser::fastest() const {
  const auto costs = std::span(costs_).first(terms_.ways.size());
  const auto least = std::ranges::min_element(costs);
  return *least * (1 + terms_.margin) < costs.front() ? static_cast<unsigned>(least - costs.begin()) : 0;
}

void Chooser::fall_back(double loss) {
  if (present_ != 0) traffic_ = samples_ = 0;
  std::fill(costs_.begin() + 1, costs_.end(), std::numeric_limits<double>::infinity());
  leader_ = present_ = 0;
  doubted_ = false;
  loss_ += loss;
}

}  // namespace sennit::transport::shm
