#pragma once

#include <array>
#include <cstdint>
#include <span>

namespace sennit::transport::shm {

/// How a payload crosses from one process to the other.
enum class Way : std::uint8_t {
  ring,      ///< Two copies. It wins between cores that share a cache, and stalls while the sender computes.
  attach,    ///< One copy by cross-memory attach: a pull, or a loan of an eager payload.
  streamed,  ///< The ring, written around the writer's cache. Memory can be faster than a distant core's
             ///< cache.
};
constexpr unsigned way_count = 3;

/// Keeps to the fastest way for payloads of about one size, and now and then gives the others a trial, since
/// a virtual machine's cores move during a run. Trials are paid for by traffic, so pauses earn none.
class Chooser {
 public:
  struct Terms {
    std::span<const Way> ways;  ///< The first is the preferred one. If it is alone, it is forced.
    double margin;              ///< Another must be faster than the preferred one by this fraction.
    unsigned samples_per_trial;
    double rarity;  ///< Trials lose one part in this many of the time.
  };
  explicit Chooser(const Terms& terms) : terms_(terms) {}

  [[nodiscard]] Way way() const { return terms_.ways[present_]; }
  [[nodiscard]] bool in_trial() const { return present_ != leader_; }
  /// By way(), that many units, such as bytes, have taken `cost` nanoseconds each.
  void note(double cost, double units);
  /// Returns to the preferred way until the next trial. `loss`, in nanoseconds, puts that off.
  void fall_back(double loss);

 private:
  void note_in_trial(double cost, double units);
  void try_next();
  [[nodiscard]] unsigned fastest() const;

  Terms terms_;
  std::array<double, way_count> costs_{};  ///< This and the next two go by the place in Terms::ways.
  unsigned leader_ = 0;
  unsigned present_ = 0;
  unsigned samples_ = 0;    ///< Since a trial last changed the way.
  unsigned differing_ = 0;  ///< Samples in a row that do not fit the last trial's result.
  bool doubted_ = false;    ///< The last trial changed the leader, and the next is due at once.
  double judged_ = 0;       ///< The leader's cost at the end of that trial; 0 before the first.
  double loss_ = 0;         ///< What a trial takes beyond the leader's time, in nanoseconds.
  double traffic_ = 0;      ///< Nanoseconds of it since the last trial.
};

}  // namespace sennit::transport::shm
