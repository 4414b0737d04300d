// The watch against a model of Linux's retransmission timer, for timeouts too long to play in real time.
#include "os/path_watch.hpp"

#include <gtest/gtest.h>

namespace sennit::os {
namespace {

using namespace std::chrono_literals;
using std::chrono::milliseconds;

/// Bytes are written at time 0 into a cut of that length. Returns when the peer is lost, if it is.
std::optional<milliseconds> play(milliseconds timeout, milliseconds cut, milliseconds first_try) {
  constexpr auto most_tries = 15U;
  PathWatch watch(timeout);
  TcpState state{.queued = true};
  milliseconds pause = first_try;
  milliseconds timer = first_try;
  for (milliseconds now = 0ms;; now += 10ms) {
    if (now >= timer) {
      // As tcp_write_timeout() and tcp_clamp_rto_to_user_timeout() do.
      const milliseconds limit = watch.user_timeout();
      if (limit > 0ms ? now - first_try >= limit : state.tries == most_tries) return now;
      if (now >= cut) return std::nullopt;
      ++state.tries;
      pause = std::min<milliseconds>(2 * pause, 120s);
      timer = limit > 0ms ? std::min(now + pause, first_try + limit) : now + pause;
    }
    if (now % 250ms == 100ms && watch.is_dead(state, Time(1h + now))) return now;
  }
}

TEST(PathWatch, OutlastsEveryShorterCutAndEndsALongerOneSoon) {
  std::vector<milliseconds> timeouts{100ms, 500ms, 5min, 30min, 2h};
  for (auto timeout = 1000ms; timeout < 70s; timeout += 370ms) timeouts.push_back(timeout);
  for (const milliseconds timeout : timeouts) {
    for (const milliseconds first_try : {210ms, 290ms, 420ms}) {
      SCOPED_TRACE(testing::Message() << timeout.count() << " ms, first try at " << first_try.count());
      EXPECT_EQ(play(timeout, timeout, first_try), std::nullopt);
      EXPECT_LT(play(timeout, 24h, first_try).value(), timeout + 2500ms);
    }
  }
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
