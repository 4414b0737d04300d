// How long a wait spins before it sleeps or yields.
#include <gtest/gtest.h>

#include "runtime/waiting.hpp"

namespace sennit::runtime {
namespace {

using namespace std::chrono_literals;

TEST(Spin, OutlastsAnswersThatComeSoonAndShrinksWhenIdle) {
  Spin spin;
  EXPECT_EQ(spin.time(), 20us);
  spin.after_wake_up(60us);
  EXPECT_EQ(spin.time(), 120us);
  spin.after_wake_up(200us);
  EXPECT_EQ(spin.time(), 250us);
  for (int sleeps = 0; sleeps < 4; ++sleeps) spin.after_wake_up(1ms);
  EXPECT_EQ(spin.time(), 20us);
  spin.after_wake_up(60us);
  spin.after_timeout();
  EXPECT_EQ(spin.time(), 60us);
}

TEST(Holdout, FollowsALostSliceAndLastsWhileAnswersCome) {
  const os::Time now = os::Time() + 1s;
  Holdout holdout;
  EXPECT_FALSE(holdout.after_yield(now - 5us, now));
  EXPECT_FALSE(holdout.goes_on(now));
  EXPECT_TRUE(holdout.after_yield(now - 3ms, now));
  EXPECT_TRUE(holdout.goes_on(now + 200us));
  holdout.note_answer();
  EXPECT_TRUE(holdout.goes_on(now + 1ms));
  EXPECT_TRUE(holdout.goes_on(now + 1200us));
  EXPECT_FALSE(holdout.goes_on(now + 1300us));
}

TEST(Holdout, IsTriedOnlyNowAndThenUnlessItPays) {
  for (const int answers : {1, 10}) {
    Holdout holdout;
    int holdouts = 0;
    for (auto time = 0ms; time < 2s; time += 4ms) {
      holdouts += holdout.after_yield(os::Time() + time, os::Time() + time + 3ms) ? 1 : 0;
      for (int i = 0; i < answers; ++i) holdout.note_answer();
    }
    EXPECT_EQ(holdouts, answers == 1 ? 16 : 500);
  }
}

}  // namespace
}  // namespace sennit::runtime
