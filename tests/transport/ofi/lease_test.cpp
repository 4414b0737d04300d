// One-sided accesses over the strict provider: what only NICs bring.
#include "transport/ofi/pair.hpp"

namespace sennit::test {
namespace {

struct Habit {
  const char* name;
  const char* profile;
  bool caches = false;
  bool always_caches = false;
  bool emulates = false;
  bool cuts = true;  ///< Closing a region must end the lanes.
};

class Revoking : public testing::TestWithParam<Habit> {
 protected:
  Revoking() {
    STRICT(caches_keys = GetParam().caches);
    STRICT(always_caches = GetParam().always_caches);
    STRICT(emulates_reads = GetParam().emulates);
  }
};
INSTANTIATE_TEST_SUITE_P(
    Strict, Revoking,
    testing::Values(Habit{.name = "plain", .profile = "efa", .cuts = false},
                    Habit{.name = "cached", .profile = "efa", .caches = true, .cuts = false},
                    Habit{"always_cached", "efa", true, true},
                    Habit{.name = "emulated", .profile = "efa", .emulates = true}, Habit{"cxi", "cxi"}),
    [](const auto& habit) { return habit.param.name; });

TEST_P(Revoking, StopsAccessesThatTheNicHoldsAndSparesOtherPeers) {
  for (const bool writes : {false, true}) {
    Pair pair(rig(GetParam().profile));
    Site third(rig(GetParam().profile));
    const Ends other = connect(third, pair.there);
    Lent closed(pair.there, 1, 2 * MiB);
    const Lent kept(pair.there, 2, 2 * MiB);
    Scatter doomed(pair.here, closed, writes);
    Scatter innocent(third, kept, writes);
    ASSERT_TRUE(doomed.run(pair.near) && innocent.run(other.near));

    doomed.refill();
    innocent.refill();
    STRICT(nics[0].holds_reads = true);
    ASSERT_TRUE(doomed.start(pair.near) && innocent.start(other.near));
    idle(std::chrono::milliseconds(1));
    const std::size_t places = strict::snapshot().queue_places;
    pair.here.paused = true;
    closed.close();
    std::ranges::fill(closed.bytes, '!');
    STRICT(nics[0].holds_reads = false);
    EXPECT_TRUE(innocent.outcome(other.near) && innocent.moved());
    EXPECT_EQ(strict::snapshot().queue_places > places, GetParam().cuts);
    pair.here.paused = false;
    EXPECT_FALSE(doomed.outcome(pair.near));
    EXPECT_EQ(closed.bytes.find_first_not_of('!'), std::string::npos);
    EXPECT_EQ(doomed.local.bytes.find("!!!!!!!!"), std::string::npos);
    EXPECT_TRUE(Scatter(pair.here, kept, writes, 8).run(pair.near));
  }
}

TEST(Leasing, IsRefusedForARegionThatCannotBeRegisteredAndEndsWithTheRegion) {
  Pair pair(rig("efa-direct"));
  ASSERT_TRUE(Scatter(pair.here, Lent(pair.there, 1, 2 * MiB), false).run(pair.near));
  const std::size_t regions = strict::snapshot().live_regions;
  ASSERT_TRUE(Scatter(pair.here, Lent(pair.there, 2, 2 * MiB), true).run(pair.near));
  EXPECT_EQ(strict::snapshot().live_regions, regions);
  STRICT(refuses_host_buffers = true);
  EXPECT_FALSE(Scatter(pair.here, Lent(pair.there, 3, 2 * MiB), true).run(pair.near));
  pair.round_trip();
}

TEST(Leasing, EndsForAPeerThatHasNotHeardThoughTheAddressComesBack) {
  Pair pair(rig("cxi"));
  Site third(rig("cxi"));
  const Ends other = connect(third, pair.there);
  Lent closed(pair.there, 1, 2 * MiB);
  Scatter late(pair.here, closed, true);
  ASSERT_TRUE(late.run(pair.near));
  pair.here.paused = true;
  closed.close();
  std::ranges::fill(closed.bytes, '!');
  ASSERT_TRUE(Scatter(third, Lent(pair.there, 2, 2 * MiB), true).run(other.near));
  const Lent kept(pair.there, 3, 2 * MiB);
  ASSERT_TRUE(Scatter(third, kept, true).run(other.near));
  ASSERT_TRUE(late.start(pair.near));
  idle(std::chrono::milliseconds(5));
  pair.here.paused = false;
  EXPECT_FALSE(late.outcome(pair.near));
  EXPECT_EQ(closed.bytes.find_first_not_of('!'), std::string::npos);
}

TEST(Leasing, RecoversFromARegistrationThatFailedOnce) {
  Pair pair(rig("efa-direct"));
  const Lent lent(pair.there, 1, 2 * MiB);
  ASSERT_TRUE(Scatter(pair.here, lent, false).run(pair.near));
  Scatter scatter(pair.here, lent, false);
  STRICT(refuses_host_buffers = true);
  EXPECT_FALSE(scatter.run(pair.near));
  STRICT(refuses_host_buffers = false);
  idle(std::chrono::milliseconds(1050));
  EXPECT_TRUE(scatter.run(pair.near) && scatter.moved());
}

TEST(Leasing, UsesTheNetworkThatThePeerIsOn) {
  STRICT(nic_count = 2);
  STRICT(nics[1].network = 1);
  STRICT(has_ip = true);
  for (const char* nic : {":nic0", ":nic1"}) {
    Rig narrow = rig("efa-direct");
    narrow.rail += nic;
    Site here(narrow, {.peer_timeout = std::chrono::seconds(1)});
    Site there(rig("efa-direct"));
    const Ends ends = connect(here, there);
    EXPECT_TRUE(Scatter(here, Lent(there, 1, 512 * KiB), false).run(ends.near)) << nic;
  }
}

TEST_P(Revoking, LetsPullsGoOnWhenAnotherPeersBufferIsTakenBack) {
  Pair pair(rig(GetParam().profile));
  Site third(rig(GetParam().profile));
  const Ends other = connect(third, pair.here);
  ASSERT_TRUE(pair.pull(MiB));
  std::string bytes = noise(MiB, 1);
  const Exposed wanted(pair.near, {{bytes.data(), MiB}});
  Exposed unwanted(other.far, {{bytes.data(), MiB}});
  const Sink sink(MiB);
  const Sink other_sink(MiB);
  STRICT(nics[0].holds_reads = true);
  STRICT(nics[0].reads_words = true);
  ASSERT_TRUE(pair.far.channel->pull(PullId{1}, wanted.ticket, sink.buffer()));
  ASSERT_TRUE(other.near.channel->pull(PullId{1}, unwanted.ticket, other_sink.buffer()));
  idle(std::chrono::milliseconds(5));
  unwanted.withdraw();
  idle(std::chrono::milliseconds(5));
  STRICT(nics[0].holds_reads = false);
  EXPECT_TRUE(pair.far.outcome(PullId{1}) && sink.bytes == bytes);
  EXPECT_FALSE(other.near.outcome(PullId{1}));
}

TEST(Transfers, ThatAreStuckEndThoughOthersMove) {
  Pair pair(rig("efa-direct"), {.peer_timeout = std::chrono::milliseconds(200)});
  const Lent lent(pair.there, 1, 2 * MiB);
  Scatter stuck(pair.here, lent, false, 8);
  ASSERT_TRUE(stuck.run(pair.near));
  STRICT(nics[0].holds_reads = true);
  STRICT(nics[0].reads_words = true);
  ASSERT_TRUE(stuck.start(pair.near));
  const iovec word{&stuck.local.bytes[stuck.local.bytes.size() - 8], 8};
  const wire::Block block{lent.region.key, lent.region.origin, 8};
  until(
      [&] {
        if (pair.near.channel->access(PullId{900}, {false, {{&word, 1}, 8}, {&block, 1}, {}, 2, 8}) ==
            transport::Channel::Start::started) {
          pair.near.outcome(PullId{900});
        }
        return pair.near.pulled.contains(stuck.id);
      },
      "the stuck transfer to end");
  EXPECT_FALSE(stuck.outcome(pair.near));
}

TEST(Leasing, SpreadsOneListOverTheNics) {
  STRICT(nic_count = 3);
  Pair pair(rig("efa-direct"));
  const Lent lent(pair.there, 1, 8 * MiB);
  Scatter scatter(pair.here, lent, true);
  for (int round = 0; round < 4; ++round) ASSERT_TRUE(scatter.run(pair.near) && scatter.moved());
  for (std::size_t nic = 0; nic < 3; ++nic) EXPECT_GT(strict::snapshot().nics[nic].bytes_written, MiB) << nic;
}

}  // namespace
}  // namespace sennit::test
