#include "links/shm/loan_chooser.hpp"

#include <algorithm>

namespace sennit::links::shm {
namespace {

/// Trials take one part in this many of the time, or after a change of pace one in the smaller number.
constexpr int trial_rarity = 256;
constexpr int trial_rarity_after_change = 8;
/// The peer's own trial changes the pace too, but not for this long.
constexpr unsigned periods_for_change = 3;
constexpr std::chrono::microseconds least_trial_cost{20};

/// A program that is slower than this spends its time elsewhere, and gains most from a send that ends at
/// once.
std::chrono::microseconds slowest_period(unsigned size_class) {
  return std::chrono::microseconds(16 << size_class);
}

}  // namespace

void LoanChooser::note(unsigned size_class, bool lent, os::Time now) {
  const bool counts = lent == wants(size_class);
  const bool follows = std::exchange(last_class_, counts ? size_class : 0) == size_class && counts;
  const Period period = now - std::exchange(last_time_, now);
  if (!follows) {
    sampled_ = 0;
    return;
  }
  samples_[sampled_++] = period;
  if (sampled_ < samples_.size()) return;
  sampled_ = 0;
  auto* const median = samples_.begin() + samples_.size() / 2;
  std::ranges::nth_element(samples_, median);
  judge(size_class, *median);
}

void LoanChooser::judge(unsigned size_class, Period period) {
  Class& known = classes_[size_class];
  const std::uint32_t bit = 1U << size_class;
  const std::uint32_t before = wanted_;
  if (std::exchange(known.trying, false)) {
    const Period lent = wants(size_class) ? period : known.usual;
    const Period by_ring = wants(size_class) ? known.usual : period;
    const bool lends = lent + lent / 8 < by_ring;
    wanted_ = lends ? wanted_ | bit : wanted_ & ~bit;
    known.chosen = lends ? lent : by_ring;
    // A trial that met a pause of the program's must not put the next one off for good.
    const Period loss = std::min<Period>(std::chrono::abs(lent - by_ring), slowest_period(size_class));
    known.cost = std::max<Period>(loss * (samples_.size() + 1), least_trial_cost);
    known.busy = {};
    known.differing = 0;
  } else if (period > slowest_period(size_class)) {
    wanted_ &= ~bit;
  } else {
    const bool differs = period > 2 * known.chosen || known.chosen > 2 * period;
    known.differing = differs ? known.differing + 1 : 0;
    const bool changed = known.differing >= periods_for_change;
    known.usual = period;
    known.busy += period * samples_.size();
    known.trying = known.busy >= known.cost * (changed ? trial_rarity_after_change : trial_rarity);
    if (known.trying) wanted_ ^= bit;
  }
  if (wanted_ != before) last_class_ = 0;
}

void LoanChooser::note_failure(unsigned size_class) {
  wanted_ &= ~(1U << size_class);
  classes_[size_class] = {.cost = std::chrono::milliseconds(1)};
  last_class_ = 0;
}

}  // namespace sennit::links::shm
