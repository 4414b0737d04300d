// How long a wait spins before it sleeps.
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

}  // namespace
}  // namespace sennit::runtime
