#include "transport/shm/samplers.hpp"

#include <algorithm>

namespace sennit::transport::shm {
namespace {

constexpr std::array eager_ways{Way::ring, Way::attach, Way::streamed};
constexpr std::array transfer_ways{Way::attach, Way::ring};
constexpr std::array burst_ways{Way::ring, Way::streamed};

/// Nanoseconds a byte. A fresh ring that is slower than this is waiting for the sender, not for its pages.
constexpr double most_for_new_pages = 4;
/// A stream that never pauses is timed in stretches of this size.
constexpr std::size_t longest_run = 256 * MiB;
/// Nanoseconds a byte. Slower messages are no burst.
constexpr double slowest_burst = 1;
constexpr double nanoseconds_lost_by_failure = 1e6;

/// A program that is slower than this spends its time elsewhere, and gains most from a send that ends at
/// once.
std::chrono::microseconds slowest_period(unsigned size_class) {
  return std::chrono::microseconds(16 << size_class);
}

/// A forced way that is not among them counts as the ring.
std::span<const Way> allowed(std::span<const Way> ways, std::optional<Way> forced) {
  if (!forced) return ways;
  const auto found = std::ranges::find(ways, *forced);
  return {found != ways.end() ? found : std::ranges::find(ways, Way::ring), 1};
}

template <std::size_t count>
std::array<Chooser, count> choosers(const Chooser::Terms& terms) {
  return [&]<std::size_t... index>(std::index_sequence<index...>) {
    return std::array{(static_cast<void>(index), Chooser(terms))...};
  }
  (std::make_index_sequence<count>());
}

}  // namespace

TransferSampler::TransferSampler(std::optional<Way> forced)
    : choosers_(choosers<3>(
          {.ways = allowed(transfer_ways, forced), .margin = 0, .samples_per_trial = 2, .rarity = 64})) {}

Way TransferSampler::begin(std::size_t size, os::Time now, bool fresh) {
  if (left_ > 0 && total_ >= longest_run && total_ > left_) end(now);
  if (left_ == 0) {
    size_class_ = size < 512 * KiB ? 0 : size < 4 * MiB ? 1 : 2;
    way_ = choosers_[size_class_].way();
    fresh_ = fresh;
    total_ = 0;
    started_ = now;
  }
  total_ += size;
  left_ += size;
  return way_;
}

void TransferSampler::end(os::Time now) {
  const auto bytes = static_cast<double>(total_ - std::exchange(left_, 0));
  const double cost = std::chrono::duration<double, std::nano>(now - started_).count() / bytes;
  if (way_ != Way::ring || !fresh_ || cost >= most_for_new_pages) choosers_[size_class_].note(cost, bytes);
}

PaceSampler::PaceSampler(std::optional<Way> forced)
    : choosers_(choosers<loan_classes>(
          {.ways = allowed(eager_ways, forced), .margin = 0.125, .samples_per_trial = 1, .rarity = 256})) {}

void PaceSampler::note(unsigned size_class, Way way, os::Time now) {
  const bool counts = way == choosers_[size_class - 1].way();
  const bool follows = std::exchange(last_class_, counts ? size_class : 0) == size_class && counts;
  const Period period = now - std::exchange(last_time_, now);
  if (!follows) {
    count_ = 0;
    return;
  }
  periods_[count_++] = period;
  if (count_ < periods_.size()) return;
  count_ = 0;
  auto* const median = periods_.begin() + periods_.size() / 2;
  std::ranges::nth_element(periods_, median);
  judge(size_class, *median);
}

void PaceSampler::judge(unsigned size_class, Period period) {
  Chooser& chooser = choosers_[size_class - 1];
  const Way before = chooser.way();
  const Period slowest = slowest_period(size_class);
  if (period > slowest && !chooser.in_trial()) {
    chooser.fall_back(0);
  } else {
    // A trial that met a pause of the program's must not put the next one off for long.
    chooser.note(std::min(period, 1.5 * slowest).count(), static_cast<double>(periods_.size()));
  }
  if (chooser.way() != before) last_class_ = 0;
}

void PaceSampler::note_failure(unsigned size_class) {
  Chooser& chooser = choosers_[size_class - 1];
  last_class_ = 0;
  if (chooser.way() != Way::attach) return;
  // A program whose loans fail may still gain from streaming, so a trial goes on without them.
  if (chooser.in_trial()) return judge(size_class, 2 * slowest_period(size_class));
  chooser.fall_back(nanoseconds_lost_by_failure);
}

std::uint32_t PaceSampler::wanted() const {
  std::uint32_t wishes = 0;
  for (unsigned size_class = 1; size_class <= loan_classes; ++size_class)
    wishes |= wish_for(choosers_[size_class - 1].way(), size_class);
  return wishes;
}

BurstSampler::BurstSampler(std::optional<Way> forced)
    : chooser_(
          {.ways = allowed(burst_ways, forced), .margin = 0.125, .samples_per_trial = 3, .rarity = 512}) {}

void BurstSampler::mark(os::Time now) {
  if (untimed_ > most_untimed) {
    count_ = untimed_ = 0;
    return chooser_.fall_back(nanoseconds_lost_by_failure);
  }
  const auto bytes = static_cast<double>(std::exchange(bytes_, 0));
  const double cost =
      std::chrono::duration<double, std::nano>(now - std::exchange(started_, now)).count() / bytes;
  if (count_ == first_timed) return;
  untimed_ = 0;
  const Way before = chooser_.way();
  chooser_.note(std::min(cost, slowest_burst), bytes);
  count_ = chooser_.way() == before ? first_timed : 0;
}

}  // namespace sennit::transport::shm
