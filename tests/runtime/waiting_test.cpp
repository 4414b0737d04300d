#include "runtime/waiting.hpp"

#include <gtest/gtest.h>

#include <thread>

namespace sennit::runtime {
namespace {

using namespace std::chrono_literals;

// As when a completion is taken from a queue. One of these calls is the last look before a sleep.
TEST(WaitSet, EndsAtAConditionThatIsTrueOnlyOnce) {
  for (int lucky = 1; lucky <= 40; ++lucky) {
    WaitSet set(true);
    int calls = 0;
    const auto ready = [&] {
      std::this_thread::sleep_for(50us);
      set.interrupt();
      return ++calls >= lucky;
    };
    EXPECT_TRUE(set.wait(os::now() + 30s, ready));
    EXPECT_EQ(calls, lucky);
  }
}

}  // namespace
}  // namespace sennit::runtime
