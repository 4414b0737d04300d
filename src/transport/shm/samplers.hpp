// The measures that a reader's choosers are fed: a large transfer's time, and the pace of eager payloads and
// of long messages.
#pragma once

#include <optional>
#include <utility>

#include "transport/shm/loan.hpp"

namespace sennit::transport::shm {

/// For transfers above the eager limit, whose start and end the reader sees.
class TransferSampler {
 public:
  explicit TransferSampler(std::optional<Way> forced = {});

  /// The way for a transfer that starts now. Transfers that overlap go the same way and are timed as one.
  /// A `fresh` ring has pages that are still to be touched, and is not judged by them.
  Way begin(std::size_t size, os::Time now, bool fresh = false);
  /// Bytes have arrived that way. True if that ends the timed transfers, and end() must be called.
  bool arrived(Way way, std::size_t size) {
    if (left_ == 0 || way != way_) return false;
    left_ -= std::min(left_, size);
    return left_ == 0;
  }
  void end(os::Time now);
  /// A timed transfer will not arrive.
  void give_up() { left_ = 0; }

 private:
  std::array<Chooser, 3> choosers_;
  std::size_t size_class_ = 0;
  Way way_ = Way::attach;
  bool fresh_ = false;
  std::size_t total_ = 0;
  std::size_t left_ = 0;
  os::Time started_;
};

/// For eager payloads that could be lent. A loan may only move the cache misses into the program, so the
/// measure is the time from one payload to the next, not a copy's.
class PaceSampler {
 public:
  explicit PaceSampler(std::optional<Way> forced = {});

  /// A payload has begun to arrive.
  void note(unsigned size_class, Way way, os::Time now);
  /// A loan came to nothing.
  void note_failure(unsigned size_class);
  /// For Control::loans_wanted.
  [[nodiscard]] std::uint32_t wanted() const;

 private:
  using Period = std::chrono::duration<double, std::nano>;

  void judge(unsigned size_class, Period period);

  std::array<Chooser, loan_classes> choosers_;
  unsigned last_class_ = 0;  ///< 0 if the last payload starts no period.
  os::Time last_time_;
  std::array<Period, 7> periods_{};
  std::size_t count_ = 0;
};

/// For messages that each fill a long frame, and come in bursts. The clock would slow them, so it is read
/// only at the ends of a run.
class BurstSampler {
 public:
  explicit BurstSampler(std::optional<Way> forced = {});

  /// A message has come. True if mark() must be called. `sent` counts what has gone the other way; a message
  /// that follows any of that may have waited for it.
  bool arrived(Way way, std::size_t size, std::uint64_t sent) {
    if (std::exchange(sent_, sent) != sent || way != chooser_.way()) count_ = 0;
    bytes_ += size;
    untimed_ += way == Way::streamed ? 1 : 0;
    return ++count_ % run == first_timed || untimed_ > most_untimed;
  }
  void mark(os::Time now);
  /// For Control::loans_wanted.
  [[nodiscard]] std::uint32_t wanted() const { return wish_for(chooser_.way(), 0); }

 private:
  static constexpr unsigned run = 16;
  static constexpr unsigned first_timed = 3;  ///< So a message that gets an answer never waits for the clock.
  /// Bursts that are too short to be timed go back to the ring after this many streamed messages.
  static constexpr unsigned most_untimed = 256;

  Chooser chooser_;
  unsigned count_ = 0;
  unsigned untimed_ = 0;
  std::size_t bytes_ = 0;
  std::uint64_t sent_ = 0;
  os::Time started_;
};

}  // namespace sennit::transport::shm
