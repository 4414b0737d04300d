#include "runtime/progress_thread.hpp"

#include <algorithm>
#include <thread>

namespace sennit::runtime {
namespace {

using namespace std::chrono_literals;
using Served = ProgressThread::Client::Served;

/// Held bytes leave between these two times, unless the program polls first.
constexpr auto shortest_hold = 250us;
constexpr auto longest_hold = 700us;
constexpr auto tick_period = 100ms;
constexpr auto shortest_patience = 1ms;
/// With automatic progress, the looks at a program that keeps polling grow this far apart.
constexpr auto longest_automatic_patience = 8ms;

/// A program that has not polled for this long since a peer's page is taken to be busy.
constexpr auto paged_patience = 30us;

/// In a build for finding races, the thread looks often, and stands in now and then for a program that polls.
constexpr bool restless = SENNIT_RESTLESS;
constexpr auto restless_patience = 200us;

}  // namespace

void ProgressThread::start(int greeter, int worker) {
  thread_.start("sennit", [this, greeter, worker] { run(greeter, worker); });
}

void ProgressThread::stop() noexcept {
  stopping_.store(true);
  signal_.raise();
  thread_.join();
}

// A timer that fires costs the program's core tens of microseconds, so it is pushed back before it can.
void ProgressThread::set_timer() {
  const os::Time now = os::now();
  if (now + shortest_hold < expiry_) return;
  expiry_ = now + longest_hold;
  timer_.start(longest_hold);
}

void ProgressThread::serve(bool watch) {
  state_ = client_.serve(signal_, watch, automatic_ && watch);
  // If bytes are still held, such as behind a full ring, sleep until there is room in place of polling for
  // it.
  if (state_ == Served::done && !watch && poll_is_wanted()) state_ = client_.serve(signal_, true, false);
}

void ProgressThread::run(int greeter, int worker) {
  os::Time now = os::now();
  os::Time greet_at = now;
  os::Time tick_at = now + tick_period;
  os::Time looked_at = now;
  std::uint64_t polls_seen = 0;
  std::chrono::milliseconds patience = shortest_patience;
  bool paged = false;
  while (!stopping_.load()) {
    const bool watching = state_ == Served::watching;
    const os::Time look_at = looked_at + (paged                ? paged_patience
                                          : restless           ? restless_patience
                                          : joining.load() > 0 ? shortest_patience
                                          : automatic_         ? patience
                                                               : tick_period);
    std::array<pollfd, 5> ready{{{greeter, POLLIN},
                                 {signal_.descriptor(), POLLIN},
                                 {timer_.descriptor(), POLLIN},
                                 {watching ? worker : -1, POLLIN},
                                 {paged ? -1 : pager_.descriptor(), POLLIN}}};
    os::sleep_on(ready, state_ == Served::busy ? now
                        : watching             ? std::min(greet_at, tick_at)
                                               : std::min({greet_at, tick_at, look_at}));
    now = os::now();
    try {
      if (!signal_.intact()) return client_.on_descriptors_closed();
      if (ready[0].revents != 0 || now >= greet_at) greet_at = client_.greet(now);
      if (ready[1].revents != 0) {
        signal_.clear();
        state_ = Served::done;
        looked_at = now;
        polls_seen = polls_.load();
        // The timer is ignored while we watch, and poll_soon() starts it only for the first request.
        if (poll_is_wanted()) timer_.start(longest_hold);
      }
      if (ready[4].revents != 0) {
        pager_.clear();
        paged = true;
        looked_at = now;
        polls_seen = polls_.load();
      }
      const bool ticks = now >= tick_at;
      if (ticks) {
        client_.request_tick();
        tick_at = now + tick_period;
      }
      const bool flushes = ready[2].revents != 0 && timer_.take_expiry() && poll_is_wanted();
      bool stands_in =
          state_ == Served::busy || (state_ == Served::watching && (ready[3].revents != 0 || ticks));
      if (state_ == Served::done && now >= look_at && looked_at != now) {
        const std::uint64_t polls = polls_.load();
        const bool stalled = std::exchange(polls_seen, polls) == polls || (restless && polls % 3 == 0);
        stands_in = stalled && sleepers.load() == 0;
        patience = stands_in || !patient_
                       ? shortest_patience
                       : std::min<std::chrono::milliseconds>(2 * patience, longest_automatic_patience);
        looked_at = now;
        paged = false;
      }
      paged = paged && state_ == Served::done;
      if (stands_in) {
        serve(true);
      } else if (state_ == Served::done &&
                 (flushes || (ticks && now >= tick_due.load() && sleepers.load() > 0))) {
        serve(false);
      }
    } catch (const std::exception&) {
      // Only memory can have run out. The program's own calls report that, and this tries again.
      state_ = Served::done;
      greet_at = now + tick_period;
      std::this_thread::sleep_for(shortest_patience);
    }
  }
}

}  // namespace sennit::runtime
