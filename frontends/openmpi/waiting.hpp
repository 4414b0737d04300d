// How a rank polls while it waits.
#pragma once

#include "openmpi/calls.hpp"
#include "openmpi/spin_chooser.hpp"

namespace sennit::openmpi {

/// Under the lock. Returns how many operations have ended. Where Open MPI yields the core, Sennit does not.
template <bool alone>
[[gnu::always_inline]] inline int poll(unsigned rounds) {
  std::array<sennit_request*, 64> ended;
  const std::size_t count = opal_progress_yield_when_idle && rounds > 0
                                ? sennit_poll(network->endpoint(), ended.data(), ended.size(), 0)
                                : sennit_spin(network->endpoint(), ended.data(), ended.size(), rounds);
  for (std::size_t i = 0; i < count; ++i) {
    auto* request = static_cast<Request*>(ended[i]->context);
    if (!alone || request == nullptr || !request->end_quickly()) static_cast<Operation*>(ended[i])->on_end();
  }
  return static_cast<int>(count);
}

[[gnu::always_inline]] inline int progress_alone(unsigned rounds) {
  const int count = poll<true>(rounds);
  return requests->any_finished() ? count + requests->report() : count;
}

/// One wait of a program without threads.
class Wait {
 public:
  /// Open MPI's own loop around a poll is long, and would notice an answer late.
  static constexpr unsigned quick_polls = 64;

  /// The rest of Open MPI gets a turn if nothing has ended here, and otherwise now and then, so that its
  /// nonblocking collectives advance.
  template <unsigned polls_for_each_look = quick_polls, typename Done>
  [[gnu::always_inline]] void step(Done done) {
    const auto spin = [&] {
      for (unsigned polls = 0; polls < quick_polls; polls += polls_for_each_look) {
        if (progress_alone(polls_for_each_look) > 0 || done()) return true;
      }
      return false;
    };
    if (!(opal_progress_yield_when_idle ? poll_politely(done) : spin())) {
      opal_progress();
    } else if (++fruitful_steps_ % 128 == 0) [[unlikely]] {
      const bool yields = std::exchange(opal_progress_yield_when_idle, false);
      opal_progress();
      opal_progress_yield_when_idle = yields;
    }
  }
  [[gnu::always_inline]] void step() {
    step([] { return false; });
  }

  /// For what ends no operation in the queue. `done` is not asked again once it has been true.
  template <typename Done>
  [[gnu::always_inline]] void until(Done done) {
    bool ended = false;
    const auto has_ended = [&] { return ended || (ended = done()); };
    while (!has_ended()) step(has_ended);
  }

 private:
  /// Where Open MPI would yield. True if it has ended anything.
  template <typename Done>
  [[gnu::noinline]] bool poll_politely(Done& done) {
    using Clock = std::chrono::steady_clock;
    const auto found = [&] { return progress(1) > 0 || done(); };
    if (found()) return has_yielded_ = false, true;
    // A long wait must not keep the core from ranks that spin for each other.
    if (std::exchange(has_yielded_, true)) return false;
    const Clock::time_point start = Clock::now();
    if (!spin_chooser_.spins(start)) return false;
    bool ended = false;
    for (unsigned polls = 1; !ended && (polls % 8 != 0 || Clock::now() < start + SpinChooser::spin); ++polls)
      ended = found();
    spin_chooser_.note(ended);
    has_yielded_ = !ended;
    return ended;
  }

  static inline SpinChooser spin_chooser_;
  static inline unsigned fruitful_steps_ = 0;
  bool has_yielded_ = false;  ///< Since anything last ended.
};

}  // namespace sennit::openmpi
