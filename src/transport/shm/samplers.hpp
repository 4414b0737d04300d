// The two measures that a reader's choosers are fed: a large transfer's time, and the pace of eager payloads.
#pragma once

#include <optional>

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

}  // namespace sennit::transport::shm
