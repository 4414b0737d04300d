#pragma once

#include "links/shm/loan.hpp"

namespace sennit::links::shm {

/// Chooses for which sizes the reader asks for loans, by the pace at which payloads then come.
///
/// A loan wins between distant cores, unless the program works on the bytes at both ends: then it only moves
/// the cache misses into the program. So the measure is the time from one payload to the next, not a copy's.
class LoanChooser {
 public:
  /// A payload has begun to arrive.
  void note(unsigned size_class, bool lent, os::Time now);
  /// A loan came to nothing.
  void note_failure(unsigned size_class);
  /// A bit for each class.
  [[nodiscard]] std::uint32_t wanted() const { return wanted_; }

 private:
  using Period = std::chrono::nanoseconds;

  struct Class {
    bool trying = false;
    unsigned differing = 0;  ///< Periods in a row that were far from `chosen`.
    Period usual{};          ///< The latest, outside a trial.
    Period chosen{};         ///< At the end of the last trial.
    Period cost{};           ///< Of that trial.
    Period busy{};  ///< The traffic since then. Pauses earn no trial, or each burst would pay for one.
  };

  void judge(unsigned size_class, Period period);
  [[nodiscard]] bool wants(unsigned size_class) const { return (wanted_ >> size_class & 1) != 0; }

  std::array<Class, loan_classes + 1> classes_;
  std::uint32_t wanted_ = 0;
  unsigned last_class_ = 0;  ///< 0 if the last payload starts no sample.
  os::Time last_time_;
  std::array<Period, 7> samples_{};
  std::size_t sampled_ = 0;
};

}  // namespace sennit::links::shm
