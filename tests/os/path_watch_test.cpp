// The watch against a model of Linux's retransmission timer, for timeouts too long to play in real time.
#include "os/path_watch.hpp"

#include <gtest/gtest.h>

namespace sennit::os {
namespace {

using namespace std::chrono_literals;
using std::chrono::milliseconds;

/// Bytes are written at time 0 into a cut of that length. Returns when the peer is lost, if it is. The watch
/// does not look from `stopped` on.
std::optional<milliseconds> play(bool caps_pauses, milliseconds timeout, milliseconds cut,
                                 milliseconds first_try, milliseconds stopped = milliseconds::max()) {
  constexpr auto most_tries = 15U;
  PathWatch watch(timeout);
  TcpState state{.queued = true, .pause = first_try, .caps_pauses = caps_pauses};
  milliseconds timer = first_try;
  for (milliseconds now = 0ms;; now += 10ms, state.since_sending += 10ms) {
    if (now >= timer) {
      // As tcp_write_timeout() and tcp_clamp_rto_to_user_timeout() do.
      const milliseconds limit = watch.user_timeout();
      if (limit > 0ms ? now - first_try >= limit : state.tries == most_tries) return now;
      if (now >= cut) return std::nullopt;
      ++state.tries;
      state.since_sending = 0ms;
      state.pause = std::min(2 * state.pause, watch.longest_pause() > 0ms ? watch.longest_pause() : 120s);
      timer = limit > 0ms ? std::min(now + state.pause, first_try + limit) : now + state.pause;
    }
    const bool looks = now < stopped && now % (watch.stalled() ? 100ms : 200ms) == 70ms;
    if (looks && watch.is_dead(state, Time(1h + now))) return now;
  }
}

TEST(PathWatch, OutlastsEveryShorterCutAndEndsALongerOneSoon) {
  std::vector<milliseconds> timeouts{100ms, 500ms, 5min, 30min, 2h};
  for (auto timeout = 1000ms; timeout < 70s; timeout += 370ms) timeouts.push_back(timeout);
  for (const milliseconds timeout : timeouts) {
    for (const milliseconds first_try : {210ms, 290ms, 420ms}) {
      SCOPED_TRACE(testing::Message() << timeout.count() << " ms, first try at " << first_try.count());
      for (const bool caps_pauses : {false, true}) {
        EXPECT_EQ(play(caps_pauses, timeout, timeout, first_try), std::nullopt);
        const auto late = !caps_pauses ? 2000ms : timeout < 4s ? 1400ms : 400ms;
        EXPECT_LE((play(caps_pauses, timeout, 24h, first_try).value() - timeout).count(), late.count());
      }
    }
  }
}

TEST(PathWatch, LeavesNoLimitThatEndsAShortCutWhileItsProcessIsStopped) {
  for (auto stopped = 0ms; stopped < 31s; stopped += 300ms)
    EXPECT_EQ(play(true, 30s, 30s, 210ms, stopped), std::nullopt) << stopped.count();
}

TEST(PathWatch, CountsACutFromTheFirstLostProbe) {
  PathWatch watch(30s);
  TcpState state{
      .queued = true, .unanswered_probes = 9, .since_acknowledgement = 10s, .since_receiving = 10s};
  Time now(1h);
  for (; !watch.is_dead(state, now); now += 100ms) ++state.tries;
  EXPECT_GT(now - Time(1h), 21s);
  EXPECT_LT(now - Time(1h), 21500ms);
}

TEST(PathWatch, ProbesAnIdlePathForAWholeTimeoutAfterTheFirstLoss) {
  for (const milliseconds timeout :
       std::initializer_list<milliseconds>{100ms, 2500ms, 30s, 125s, 126s, 127s, 8h}) {
    const Keepalive keepalive(timeout);
    EXPECT_GE((keepalive.count - 1) * keepalive.interval, timeout);
    EXPECT_LE(keepalive.count, 127) << "the kernel's limit";
  }
}

}  // namespace
}  // namespace sennit::os
