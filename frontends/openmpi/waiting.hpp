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

inline SpinChooser spin_chooser;

/// Polls where Open MPI would yield. True if that has ended anything.
template <typename Done>
[[gnu::noinline]] bool spin_briefly(Done& done) {
  using Clock = std::chrono::steady_clock;
  const auto found = [&] { return progress(1) > 0 || done(); };
  if (found()) return true;
  const Clock::time_point start = Clock::now();
  if (!spin_chooser.spins(start)) return false;
  bool ended = false;
  while (!ended && Clock::now() < start + SpinChooser::spin) ended = found();
  spin_chooser.note(ended);
  return ended;
}

inline unsigned fruitful_steps = 0;
/// Open MPI's own loop around a poll is long, and would notice an answer late.
constexpr unsigned quick_polls = 64;

/// One step of a wait without threads. The rest of Open MPI gets a turn if nothing has ended here, and
/// otherwise now and then, so that its nonblocking collectives advance.
template <unsigned polls_for_each_look = quick_polls, typename Done>
[[gnu::always_inline]] inline void step_alone(Done done) {
  const auto spin = [&] {
    for (unsigned polls = 0; polls < quick_polls; polls += polls_for_each_look) {
      if (progress_alone(polls_for_each_look) > 0 || done()) return true;
    }
    return false;
  };
  if (!(opal_progress_yield_when_idle ? spin_briefly(done) : spin())) {
    opal_progress();
  } else if (++fruitful_steps % 128 == 0) [[unlikely]] {
    const bool yields = std::exchange(opal_progress_yield_when_idle, false);
    opal_progress();
    opal_progress_yield_when_idle = yields;
  }
}

/// For what ends no operation in the queue. `done` is not asked again once it has been true.
template <typename Done>
[[gnu::always_inline]] inline void wait_alone_until(Done done) {
  bool ended = false;
  const auto has_ended = [&] { return ended || (ended = done()); };
  while (!has_ended()) step_alone(has_ended);
}

}  // namespace sennit::openmpi
