// The choice between the ring and cross-memory attach, on a clock that the test drives.
#include "transport/shm/samplers.hpp"

#include <gtest/gtest.h>

#include "base/bytes.hpp"

namespace sennit::transport::shm {
namespace {

using namespace std::chrono_literals;

class Choosing : public testing::Test {
 protected:
  /// How many of 2,000 transfers, one after another, take the ring when each way takes that long.
  unsigned by_ring(std::chrono::microseconds attach, std::chrono::microseconds ring, std::size_t size = MiB) {
    unsigned count = 0;
    for (unsigned i = 0; i < 2000; ++i) {
      const Way way = chooser.begin(size, now, count < fresh_runs);
      now += way == Way::attach ? attach : count < fresh_runs ? ring + 500us : ring;
      count += way == Way::ring ? 1 : 0;
      EXPECT_TRUE(chooser.arrived(way, size));
      chooser.end(now);
      now += pause;
    }
    return count;
  }

  TransferSampler chooser;
  std::chrono::microseconds pause{};
  unsigned fresh_runs = 0;  ///< The first ones through the ring, which pay for its pages.
  os::Time now = os::Time() + 1s;
};

TEST_F(Choosing, FollowsTheFasterWayWhenThatChanges) {
  EXPECT_GT(by_ring(100us, 50us), 1850U);
  EXPECT_LT(by_ring(100us, 200us), 150U);
  EXPECT_GT(by_ring(100us, 50us), 1700U);
}

TEST_F(Choosing, KeepsToAForcedWay) {
  chooser = TransferSampler(Way::ring);
  EXPECT_EQ(by_ring(100us, 10ms), 2000U);
  chooser = TransferSampler(Way::attach);
  EXPECT_EQ(by_ring(100us, 1us), 0U);
}

TEST_F(Choosing, SeldomTriesAWayThatStalls) { EXPECT_EQ(by_ring(100us, 10ms), 1U); }

TEST_F(Choosing, ForgivesOneLongStall) {
  EXPECT_EQ(by_ring(100us, 10s), 1U);
  by_ring(100us, 50us);
  EXPECT_GT(by_ring(100us, 50us), 1700U);
}

TEST_F(Choosing, ReturnsAtOnceToAWayThatWasTimedDuringADisturbance) {
  for (int i = 0; i < 2; ++i) {
    ASSERT_TRUE(chooser.arrived(chooser.begin(MiB, now), MiB));
    chooser.end(now += 50ms);
  }
  EXPECT_LT(by_ring(100us, 200us), 150U);
}

TEST_F(Choosing, EarnsNoTrialByPausing) {
  pause = 1s;
  EXPECT_EQ(by_ring(100us, 10ms), 1U);
}

TEST_F(Choosing, DoesNotJudgeTheRingByItsFirstLap) {
  fresh_runs = 8;
  EXPECT_GT(by_ring(15us, 7us, 256 * KiB), 1850U);
}

TEST_F(Choosing, GivesUpOnAFreshRingThatStalls) {
  fresh_runs = 8;
  EXPECT_EQ(by_ring(100us, 10ms), 1U);
}

TEST_F(Choosing, LearnsEachSizeByItself) {
  EXPECT_GT(by_ring(30us, 15us, 256 * KiB), 1850U);
  EXPECT_LT(by_ring(1000us, 2000us, 16 * MiB), 150U);
  EXPECT_GT(by_ring(30us, 15us, 256 * KiB), 1850U);
}

TEST_F(Choosing, TimesOverlappingTransfersAsOneAndForgetsThoseThatFail) {
  const Way way = chooser.begin(MiB, now);
  EXPECT_EQ(chooser.begin(MiB, now), way);
  EXPECT_FALSE(chooser.arrived(way, MiB));
  chooser.give_up();
  EXPECT_FALSE(chooser.arrived(way, MiB));
  EXPECT_GT(by_ring(100us, 50us), 1850U);
}

}  // namespace
}  // namespace sennit::transport::shm
