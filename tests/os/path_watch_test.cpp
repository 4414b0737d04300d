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

/// As above, but this host refuses the bytes, which are a heartbeat in a cut that began after the last one.
std::optional<milliseconds> play_held(bool caps_pauses, milliseconds timeout, milliseconds cut) {
  PathWatch watch(timeout);
  const Keepalive keepalive(timeout);
  const milliseconds written = watch.heartbeat_period() + 200ms;
  TcpState state{
      .queued = true,
      .unanswered_probes = static_cast<std::uint32_t>((written - keepalive.idle) / keepalive.interval + 1),
      .since_acknowledgement = written,
      .since_sending = written,
      .since_receiving = written,
      .pause = 200ms,
      .caps_pauses = caps_pauses,
      .held = true};
  milliseconds pause = state.pause;
  for (milliseconds now = written, timer = now + pause;; now += 100ms, state.since_sending += 100ms) {
    if (now >= timer) {
      // As tcp_probe_timer() does.
      if (state.unanswered_probes++ >= 15) return now;
      ++state.tries;
      pause = std::min(2 * pause, watch.longest_pause() > 0ms ? watch.longest_pause() : 120s);
      timer = now + pause;
    }
    if (watch.is_dead(state, Time(1h + now))) return now;
    if (now >= cut) return std::nullopt;
  }
}

TEST(PathWatch, OutlastsAShorterCutInThisHost) {
  for (const bool caps_pauses : {false, true}) {
    for (const milliseconds timeout : {3s, 10s, 30s, 45s, 120s, 300s}) {
      EXPECT_EQ(play_held(caps_pauses, timeout, timeout - 100ms), std::nullopt) << timeout.count();
      EXPECT_LT(play_held(caps_pauses, timeout, 1h).value(), timeout * 9 / 8 + 2500ms) << timeout.count();
    }
  }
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
