// How long a wait spins before it sleeps.
#include <gtest/gtest.h>

#include "api/waiting.hpp"

namespace sennit::api {
namespace {

using namespace std::chrono_literals;

TEST(Spin, OutlastsAnswersThatComeSoonAndShrinksWhenIdle) {
  Spin spin;
  EXPECT_EQ(spin.time(), 20us);
  spin.after_sleep(60us);
  EXPECT_EQ(spin.time(), 120us);
  spin.after_sleep(200us);
  EXPECT_EQ(spin.time(), 250us);
  for (int sleeps = 0; sleeps < 4; ++sleeps) spin.after_sleep(1ms);
  EXPECT_EQ(spin.time(), 20us);
}

}  // namespace
}  // namespace sennit::api
