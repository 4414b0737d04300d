#include "transport/shm/loan_chooser.hpp"

#include <algorithm>

namespace sennit::transport::shm {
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

void LoanChooser::note(unsigned size_class, Carriage carriage, os::Time now) {
  const bool counts = carriage == carriage_in(wanted_, size_class);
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
  const auto present = static_cast<unsigned>(carriage_in(wanted_, size_class));
  known.latest[present] = period;
  if (known.trying == carriages - 1) return conclude(size_class);
  if (known.trying == 0) {
    if (period > slowest_period(size_class)) return want(size_class, Carriage::ring);
    const bool differs = period > 2 * known.chosen || known.chosen > 2 * period;
    known.differing = differs ? known.differing + 1 : 0;
    const bool changed = known.differing >= periods_for_change;
    known.busy += period * samples_.size();
    if (known.busy < known.cost * (changed ? trial_rarity_after_change : trial_rarity)) return;
  }
  ++known.trying;
  want(size_class, static_cast<Carriage>((present + 1) % carriages));
}

void LoanChooser::conclude(unsigned size_class) {
  Class& known = classes_[size_class];
  const auto period_of = [&](Carriage carriage) { return known.latest[static_cast<unsigned>(carriage)]; };
  Carriage best =
      period_of(Carriage::lent) < period_of(Carriage::streamed) ? Carriage::lent : Carriage::streamed;
  if (period_of(best) + period_of(best) / 8 >= period_of(Carriage::ring)) best = Carriage::ring;
  const Period chosen = period_of(best);
  Period loss{};
  // A trial that met a pause of the program's must not put the next one off for good.
  for (const Period period : known.latest)
    loss += std::min<Period>(std::chrono::abs(period - chosen), slowest_period(size_class));
  known = {.chosen = chosen, .cost = std::max<Period>(loss * (samples_.size() + 1), least_trial_cost)};
  want(size_class, best);
}

void LoanChooser::want(unsigned size_class, Carriage carriage) {
  const Carriage before = carriage_in(wanted_, size_class);
  wanted_ ^= wish_for(before, size_class) ^ wish_for(carriage, size_class);
  if (carriage != before) last_class_ = 0;
}

void LoanChooser::note_failure(unsigned size_class) {
  // A program whose loans fail may still gain from streaming, so a trial goes on without them.
  Class& known = classes_[size_class];
  if (known.trying > 0 && carriage_in(wanted_, size_class) == Carriage::lent)
    return judge(size_class, 2 * slowest_period(size_class));
  want(size_class, Carriage::ring);
  classes_[size_class] = {.cost = std::chrono::milliseconds(1)};
  last_class_ = 0;
}

}  // namespace sennit::transport::shm
