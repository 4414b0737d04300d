// How the ofi link begins and ends when NICs, networks or peers fail.
#include <sys/resource.h>
#include <sys/socket.h>
#include <unistd.h>

#include "transport/ofi/format.hpp"
#include "transport/ofi/pair.hpp"
#include "transport/ofi/support.hpp"

namespace sennit::test {
namespace {

using namespace std::chrono_literals;
using strict::snapshot;

/// With no TCP allowed, the socket does not stand in for a NIC.
Settings no_way_round() { return {.links = {"ofi"}, .peer_timeout = 400ms}; }

/// Both ends must pass on a socket that is as the greeting left it.
void expect_declined(const Ends& ends, const std::string& reason) {
  ASSERT_TRUE(ends.near.declined && ends.far.declined);
  EXPECT_PRED2(contains, ends.near.declined->remarks, reason);
  EXPECT_PRED2(contains, ends.far.declined->remarks, reason);
  for (const auto& [from, to] : {std::pair(&ends.near, &ends.far), std::pair(&ends.far, &ends.near)}) {
    ASSERT_EQ(send(from->declined->socket.get(), "next", 4, 0), 4);
    idle(1ms);
    char received[8] = {};
    until([&, to = to] { return recv(to->declined->socket.get(), received, 7, 0) > 0; },
          "the next link's bytes");
    EXPECT_STREQ(received, "next");
  }
}

TEST(Agreement, DeclinesAPeerWithAnotherKindOfNic) {
  Site here(rig("efa"));
  Site there(rig("cxi"));
  expect_declined(adopt(here, there, greet(here, there, false)), "one end has strict-");
}

TEST(Agreement, DeclinesAnInventoryThatIsCutOrOfAnotherVersion) {
  Site here(rig("efa"));
  Site there(rig("efa"));
  Sockets cut = greet(here, there, false);
  cut.leader.peer_inventory.pop_back();
  expect_declined(adopt(here, there, std::move(cut)), "malformed");
  Sockets newer = greet(here, there, false);
  newer.follower.peer_inventory[0] = std::byte{9};
  expect_declined(adopt(here, there, std::move(newer)), "versions 4 and 9");
}

TEST(Agreement, DeclinesWhenPacketsGetThroughOneWayOrNotAtAll) {
  STRICT(nic_count = 2);
  Site here({.make = transport::make_ofi_link, .rail = "strict-cxi:nic0"}, {.connect_timeout = 1s});
  Site there({.make = transport::make_ofi_link, .rail = "strict-cxi:nic1"}, {.connect_timeout = 1s});
  STRICT(nics[1].drops_packets = true);
  expect_declined(adopt(here, there, greet(here, there, false)), "no packet came through in 500");
  STRICT(nics[1] = {.network = 1});
  expect_declined(adopt(here, there, greet(here, there, false)), "no packet came through");
}

TEST(Agreement, SurvivesAPacketThatOutrunsTheSocket) {
  Site leader(rig("cxi"));
  Site follower(rig("cxi"));
  Sockets sockets = greet(leader, follower, false);
  const End& far = follower.adopt(std::move(sockets.follower));
  follower.paused = true;
  const End& near = leader.adopt(std::move(sockets.leader));
  until([] { return snapshot().nics[0].bytes_sent > 0; }, "the leader's packet");
  follower.link->poll();  // With no event dispatched, the NIC is read before the socket.
  follower.paused = false;
  until([&] { return (near.channel != nullptr && far.channel != nullptr) || near.declined; },
        "the agreement");
  EXPECT_FALSE(near.declined);
}

TEST(Agreement, NeverLetsTheFirstPacketsCross) {
  STRICT(connects_on_first_send = true);
  Site server(rig("efa"));
  for (int round = 0; round < 20; ++round) {
    Site client(rig("efa"));
    connect(client, server);
  }
  EXPECT_EQ(snapshot().crossed, 0U);
}

TEST(Agreement, AdmitsEveryShortLivedClientOverLibfabricsTcp) {
  const Rig tcp{.make = transport::make_ofi_link, .rail = "tcp"};
  Site server(tcp);
  for (int round = 0; round < 100; ++round) {
    Site client(tcp);
    const Ends ends = round % 2 == 0 ? connect(client, server) : connect(server, client);
    ends.near.send("hello");
    until([&] { return !ends.far.frames.empty(); }, "a frame");
  }
}

TEST(Agreement, SurvivesTheLossOfEitherEndsFirstPackets) {
  STRICT(nic_count = 2);
  for (const int nic : {0, 1}) {
    Site leader({.make = transport::make_ofi_link, .rail = "strict-efa:nic0"});
    Site follower({.make = transport::make_ofi_link, .rail = "strict-efa:nic1"});
    STRICT(nics[nic].fails_next = 2);
    connect(leader, follower).near.send("through");
    EXPECT_EQ(snapshot().nics[nic].fails_next, 0);
  }
}

TEST(Agreement, FailsIfThePeerEndsRightAfterItsVerdict) {
  for (const bool packet_arrives : {true, false}) {
    STRICT(nic_count = 2);
    Site leader({.make = transport::make_ofi_link, .rail = "strict-cxi:nic0"});
    Site follower({.make = transport::make_ofi_link, .rail = "strict-cxi:nic1"});
    STRICT(nics[1].drops_packets = !packet_arrives);
    const std::size_t before = snapshot().nics[0].bytes_sent;
    Sockets sockets = greet(leader, follower, false);
    follower.adopt(std::move(sockets.follower));
    const End& near = leader.adopt(std::move(sockets.leader));
    follower.paused = true;
    until([&] { return snapshot().nics[0].bytes_sent > before; }, "the leader's packet");
    for (int polls = 0; polls < 100; ++polls) follower.poll();
    follower.link.reset();
    until([&] { return near.failed || near.declined || near.closed; }, "the end");
    ASSERT_TRUE(near.failed || near.closed);
    EXPECT_EQ((near.failed ? near.failed : near.closed)->code(), Errc::peer_lost);
  }
}

TEST(Failure, OfReadsFailsThePullAndLeavesTheChannel) {
  for (const auto fault : {&strict::Nic::fails_reads, &strict::Nic::holds_reads}) {
    Pair pair(rig("efa-direct"), {.peer_timeout = 1500ms});
    ASSERT_TRUE(pair.pull(100));
    STRICT(nics[0].*fault = true);
    EXPECT_FALSE(pair.pull(100'000));
    STRICT(nics[0].*fault = false);
    until([&] { return pair.pull(100'000); }, "the lane to be tried again");
  }
}

TEST(Failure, OfPacketsEndsTheChannelAtBothEnds) {
  const std::pair<bool strict::Nic::*, const char*> faults[] = {
      {&strict::Nic::fails_sends, "No route to host"},
      {&strict::Nic::queue_is_broken, "fi_cq_read"},
      {&strict::Nic::drops_packets, "the peer is alive"}};
  for (const auto& [fault, reason] : faults) {
    Pair pair(rig("efa-direct"), no_way_round());
    strict::with_state([fault = fault](strict::State& state) { state.nics[0].*fault = true; });
    pair.near.send("into the void");
    until([&] { return pair.near.closed && pair.far.closed; }, "the end");
    EXPECT_PRED2(contains, pair.near.closed->what(), reason);
    EXPECT_PRED2(contains, pair.near.closed->what(), "nic0");
    EXPECT_EQ(pair.far.closed->code(), Errc::peer_lost);
    STRICT(nics[0] = {});
  }
}

TEST(Failure, OfOnePacketIsFoundThoughLaterOnesArrive) {
  Pair pair(rig("cxi"), no_way_round());
  STRICT(nics[0].drops_packets = true);
  pair.near.send("lost");
  until([] { return strict::snapshot().nics[0].packets_lost > 0; }, "the loss");
  STRICT(nics[0].drops_packets = false);
  pair.near.send("after the gap");
  until([&] { return pair.near.closed && pair.far.closed; }, "the end");
  EXPECT_TRUE(pair.far.frames.empty());
}

TEST(Failure, IsNotSuspectedOfAPeerThatOnlyComputes) {
  Pair pair(rig("cxi"), {.peer_timeout = 100ms});
  pair.there.paused = true;
  pair.near.send("when you have time");
  idle(500ms);
  pair.there.paused = false;
  idle(300ms);
  EXPECT_EQ(pair.far.frames.size(), 1U);
  EXPECT_FALSE(pair.near.closed || pair.far.closed);
}

TEST(Failure, OfThePeerToKeepTheFormatEndsTheChannel) {
  for (const wire::Type type :
       {transport::ofi::notice::introduce, transport::ofi::notice::lease, wire::Type{200}}) {
    Pair pair(rig("cxi"));
    ASSERT_NE(pair.near.channel->reserve(0), nullptr);
    pair.near.channel->commit({0, type}, false);
    pair.near.send("after it");
    until([&] { return pair.far.closed.has_value(); }, "the end");
    EXPECT_EQ(pair.far.closed->code(), Errc::peer_lost);
    EXPECT_TRUE(pair.far.frames.empty());
  }
}

TEST(Failure, OnTheEventQueueIsTakenAndLeavesTheChannel) {
  STRICT(emulates_reads = true);
  Pair pair(rig("efa"), {.peer_timeout = 500ms});
  ASSERT_TRUE(pair.pull(100));
  STRICT(nics[0].fails_reads = true);
  EXPECT_FALSE(pair.pull(100'000));
  EXPECT_GT(snapshot().events, 0U);
  EXPECT_EQ(snapshot().events_taken, snapshot().events);
  STRICT(nics[0].fails_reads = false);
  EXPECT_TRUE(pair.pull(100'000));
}

/// Leaves the process only so many free descriptors.
class Shortage {
 public:
  explicit Shortage(int spare) {
    getrlimit(RLIMIT_NOFILE, &before_);
    const rlimit low{256, before_.rlim_max};
    setrlimit(RLIMIT_NOFILE, &low);
    for (int taken = 0; (taken = dup(STDERR_FILENO)) >= 0;) taken_.push_back(taken);
    give_back(taken_.size() - spare);
  }
  ~Shortage() {
    give_back(0);
    setrlimit(RLIMIT_NOFILE, &before_);
  }

 private:
  void give_back(std::size_t kept) {
    for (; taken_.size() > kept; taken_.pop_back()) close(taken_.back());
  }

  rlimit before_{};
  std::vector<int> taken_;
};

/// Over libfabric's tcp, which needs a descriptor at each end of a connection. No timeout comes to the
/// rescue.
class OutOfDescriptors : public testing::TestWithParam<int> {
 protected:
  const Rig tcp_{.make = transport::make_ofi_link, .rail = "tcp"};
  const Settings patient_{.connect_timeout = 1h, .peer_timeout = 1h};
};
INSTANTIATE_TEST_SUITE_P(Spare, OutOfDescriptors, testing::Values(0, 1));

TEST_P(OutOfDescriptors, APeerIsDeclinedWithTheLimitNamed) {
  Site here(tcp_, patient_);
  Site there(tcp_, patient_);
  Sockets sockets = greet(here, there, false);
  {
    const Shortage shortage(GetParam());
    expect_declined(adopt(here, there, std::move(sockets)), "RLIMIT_NOFILE");
  }
  connect(here, there).near.send("there is room again");
}

TEST_P(OutOfDescriptors, APullEndsSoThatItsBytesCanBeStreamed) {
  Pair pair(tcp_, patient_);
  const Shortage shortage(GetParam());
  EXPECT_FALSE(pair.pull(100'000));
  pair.round_trip();
}

/// What the near end has not delivered, as the engine asks when the channel ends.
std::size_t undelivered_at_end(Pair& pair) {
  std::size_t bytes = SIZE_MAX;
  pair.near.at_end = [&] { bytes = pair.near.channel->undelivered(); };
  until([&] { return pair.near.closed.has_value(); }, "the end");
  EXPECT_EQ(pair.near.closed->code(), Errc::peer_lost);
  return bytes;
}

TEST(Undelivered, IsWhatABrokenNicNeverCarried) {
  for (const auto fault :
       {&strict::Nic::fails_sends, &strict::Nic::queue_is_broken, &strict::Nic::drops_packets}) {
    Pair pair(rig("cxi"), no_way_round());
    pair.round_trip();
    until([&] { return pair.near.channel->undelivered() == 0; }, "delivery");
    pair.there.paused = fault == &strict::Nic::queue_is_broken;
    STRICT(nics[0].*fault = true);
    pair.near.send(noise(1000, 1));
    EXPECT_EQ(undelivered_at_end(pair), sizeof(wire::Header) + 1000);
    STRICT(nics[0] = {});
  }
}

TEST(Undelivered, LeavesOutWhatOnlyThePeersNicHasTakenIfThatIsHardware) {
  for (const bool software : {false, true}) {
    STRICT(is_software = software);
    Pair pair(rig("efa"));
    EXPECT_EQ(pair.near.channel->traits().host_acknowledges, !software);
    pair.there.paused = true;
    pair.near.send(noise(1000, 1));
    idle(50ms);
    const std::size_t expected = software ? sizeof(wire::Header) + 1000 : 0;
    EXPECT_EQ(pair.near.channel->undelivered(), expected);
    pair.there.link.reset();
    EXPECT_EQ(undelivered_at_end(pair), expected);
  }
}

TEST(Undelivered, CountsWhatIsStillOnItsWay) {
  STRICT(nic_count = 2);
  Site here({.make = transport::make_ofi_link, .rail = "strict-efa:nic0"});
  Site there({.make = transport::make_ofi_link, .rail = "strict-efa:nic1"});
  const Ends ends = connect(here, there);
  STRICT(nics[1].network = 1);
  ends.near.send(noise(1000, 1));
  idle(50ms);
  EXPECT_EQ(ends.near.channel->undelivered(), sizeof(wire::Header) + 1000);
}

TEST(Undelivered, IsNoneOnlyIfAPeerThatWasStoppedGetsItAll) {
  Pair pair(rig("efa"));
  pair.there.paused = true;
  for (int frame = 0; frame < 60; ++frame) pair.near.send(noise(10'000, frame));
  until([&] { return pair.near.channel->undelivered() == 0; }, "delivery");
  pair.here.paused = true;
  pair.here.link.reset();
  // It learns of the death, and is then held up for longer than it waits for late packets.
  pair.there.polling = true;
  pair.there.poller().dispatch(1000);
  pair.there.link->tick(os::now() + 10s);
  pair.there.paused = false;
  until([&] { return pair.far.closed.has_value(); }, "the end");
  EXPECT_EQ(pair.far.frames.size(), 60U);
}

TEST(Undelivered, LeavesOutWhatThePeerGotBeforeItClosed) {
  for (const bool sends_more : {false, true}) {
    Pair pair(rig("cxi"));
    pair.near.send("got");
    until([&] { return !pair.far.frames.empty(); }, "a frame");
    if (sends_more) pair.far.send("makes the close linger");
    pair.far.close();
    if (sends_more) {
      ASSERT_TRUE(pair.near.try_send(noise(1000, 1)));
    }
    EXPECT_EQ(undelivered_at_end(pair), sends_more ? sizeof(wire::Header) + 1000 : 0);
  }
}

}  // namespace
}  // namespace sennit::test
