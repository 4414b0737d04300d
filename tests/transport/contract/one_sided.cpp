// What transport/contract promises of reads and writes that the target takes no part in.
#include "transport/contract/site.hpp"

namespace sennit::test {
namespace {

#define NEEDS_ONE_SIDED() \
  if (!GetParam().one_sided) GTEST_SKIP() << "this link leaves every access to the target's engine"

TEST_P(LinkContract, ReadsAndWritesScatteredBlocksWhileTheTargetIsStopped) {
  NEEDS_ONE_SIDED();
  const Lent lent(*there_, 5, MiB);
  until([&] { return near_->channel->prepare_access(5); }, "the link to get ready");
  there_->paused = !GetParam().needs_target;
  for (const bool writes : {false, true, false}) {
    Scatter scatter(*here_, lent, writes);
    scatter.refill();
    EXPECT_TRUE(scatter.run(*near_));
    EXPECT_TRUE(scatter.moved());
  }
  EXPECT_TRUE(far_->frames.empty());
}

TEST_P(LinkContract, MovesNothingOfAnAccessWithABadKeyRangeOrRight) {
  NEEDS_ONE_SIDED();
  const Lent lent(*there_, 5, MiB);
  const Lent read_only(*there_, 6, MiB, memory::right::read);
  const std::function<void(wire::Block&)> faults[] = {
      [](wire::Block& block) { block.key = 7; }, [](wire::Block& block) { block.key = 6; },
      [](wire::Block& block) { block.address = 4095; },
      [](wire::Block& block) { block.address = 4096 + MiB - block.size + 1; },
      [](wire::Block& block) { block.address = UINT64_MAX; }};
  for (const auto& spoil : faults) {
    Scatter scatter(*here_, lent, true);
    spoil(scatter.blocks.back());
    EXPECT_FALSE(scatter.run(*near_));
    EXPECT_TRUE(lent.bytes == noise(MiB, 5) && read_only.bytes == noise(MiB, 6));
  }
  Scatter scatter(*here_, read_only, false);
  EXPECT_TRUE(scatter.run(*near_) && scatter.moved());
}

TEST_P(LinkContract, LetsNobodyTouchARegionThatWasClosedHalfway) {
  NEEDS_ONE_SIDED();
  for (const bool writes : {false, true}) {
    for (const int polls : {0, 2, 5}) {
      Lent lent(*there_, 5, 2 * MiB);
      Scatter scatter(*here_, lent, writes);
      until([&] { return near_->channel->prepare_access(5); }, "the link to get ready");
      ASSERT_TRUE(scatter.run(*near_)) << "a key that is used again must name the new region";
      ASSERT_TRUE(scatter.moved());
      scatter.refill();
      ASSERT_TRUE(scatter.start(*near_));
      int polled = 0;
      until([&] { return polled++ >= polls || !near_->pulled.empty(); }, "the access");
      lent.close();
      const std::string last = lent.bytes;
      std::ranges::fill(lent.bytes, '!');
      const bool succeeded = scatter.outcome(*near_);
      idle(std::chrono::milliseconds(2));
      EXPECT_EQ(lent.bytes.find_first_not_of('!'), std::string::npos) << "after " << polls << " polls";
      EXPECT_EQ(scatter.local.bytes.find("!!!!!!!!"), std::string::npos) << "after " << polls << " polls";
      last.copy(lent.bytes.data(), last.size());
      EXPECT_TRUE(!succeeded || scatter.moved()) << "after " << polls << " polls";
    }
  }
}

TEST_P(LinkContract, LeavesTheBufferOfAnAccessThatWasAbandoned) {
  NEEDS_ONE_SIDED();
  const Lent lent(*there_, 5, 2 * MiB);
  for (const bool writes : {false, true}) {
    for (const int polls : {0, 2, 5}) {
      Scatter scatter(*here_, lent, writes);
      ASSERT_TRUE(scatter.run(*near_) && scatter.moved());
      ASSERT_TRUE(scatter.start(*near_));
      int polled = 0;
      until([&] { return polled++ >= polls || !near_->pulled.empty(); }, "the access");
      if (near_->pulled.erase(Scatter::id) == 0) near_->channel->abandon(Scatter::id);
      std::ranges::fill(scatter.local.bytes, '!');
      idle(std::chrono::milliseconds(5));
      EXPECT_EQ(scatter.local.bytes.find_first_not_of('!'), std::string::npos)
          << "after " << polls << " polls";
      EXPECT_EQ(lent.bytes.find("!!!!!!!!"), std::string::npos) << "after " << polls << " polls";
      EXPECT_TRUE(near_->pulled.empty());
    }
  }
}

}  // namespace
}  // namespace sennit::test
