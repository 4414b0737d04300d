#pragma once

#include "transport/shm/loan.hpp"

namespace sennit::transport::shm {

/// Chooses the carriage that the reader asks for at each size, by the pace at which payloads then come.
///
/// The plain ring wins between cores that share a cache. Between distant ones a loan or streaming does, but a
/// loan may only move the cache misses into the program. So the measure is the time from one payload to the
/// next, not a copy's.
class LoanChooser {
 public:
  /// A payload has begun to arrive.
  void note(unsigned size_class, Carriage carriage, os::Time now);
  /// A loan came to nothing.
  void note_failure(unsigned size_class);
  /// For Control::loans_wanted.
  [[nodiscard]] std::uint32_t wanted() const { return wanted_; }

 private:
  using Period = std::chrono::nanoseconds;

  struct Class {
    unsigned trying = 0;     ///< The carriages that the present trial has begun.
    unsigned differing = 0;  ///< Periods in a row that were far from `chosen`.
    std::array<Period, carriages> latest{};
    Period chosen{};  ///< At the end of the last trial.
    Period cost{};    ///< Of that trial.
    Period busy{};    ///< The traffic since then. Pauses earn no trial, or each burst would pay for one.
  };

  void judge(unsigned size_class, Period period);
  void conclude(unsigned size_class);
  void want(unsigned size_class, Carriage carriage);

  std::array<Class, loan_classes + 1> classes_;
  std::uint32_t wanted_ = 0;
  unsigned last_class_ = 0;  ///< 0 if the last payload starts no sample.
  os::Time last_time_;
  std::array<Period, 7> samples_{};
  std::size_t sampled_ = 0;
};

}  // namespace sennit::transport::shm
