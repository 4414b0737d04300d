// A NIC fails while its peer lives.
#include <random>

#include "frontends/libfabric/harness.hpp"
#include "transport/ofi/pair.hpp"

namespace sennit::test {
namespace {

constexpr std::array nic_faults{&strict::Nic::fails_sends, &strict::Nic::queue_is_broken,
                                &strict::Nic::drops_packets, &strict::Nic::down};

/// Numbered frames in both directions.
class Chatter {
 public:
  explicit Chatter(Pair& pair) : pair_(pair) {}

  void say(std::size_t most) {
    for (const int side : {0, 1}) {
      for (std::size_t count = 0; count < most && end(side).try_send(frame(sent_[side]), count % 3 == 0);
           ++count)
        ++sent_[side];
    }
  }

  /// Each must have come once, in its turn.
  void hear() {
    for (const int side : {0, 1}) {
      const End& other = end(1 - side);
      until([&] { return other.frames.size() >= sent_[side] || other.closed; }, "the frames");
      ASSERT_FALSE(other.closed) << other.closed->what();
      ASSERT_EQ(other.frames.size(), sent_[side]);
      for (std::size_t number = 0; number < sent_[side]; ++number)
        ASSERT_TRUE(other.frames[number].body == frame(number));
    }
  }

  void await(const std::string& words) {
    until(
        [&] {
          return contains(pair_.near.channel->traits().reason, words) &&
                 contains(pair_.far.channel->traits().reason, words);
        },
        words.c_str());
  }

 private:
  static std::string frame(std::size_t number) { return noise(1 + number * 997 % 5000, number); }
  [[nodiscard]] End& end(int side) const { return side == 0 ? pair_.near : pair_.far; }

  Pair& pair_;
  std::array<std::size_t, 2> sent_{};
};

class FailingProfiles : public testing::TestWithParam<Rig> {};
INSTANTIATE_TEST_SUITE_P(Strict, FailingProfiles, testing::Values(rig("efa-direct"), rig("cxi")),
                         testing::PrintToStringParamName());

const Settings hasty{.peer_timeout = std::chrono::milliseconds(400)};

TEST_P(FailingProfiles, MoveToTheSocketAndBackWithEveryFrameInItsTurn) {
  for (const auto fault : nic_faults) {
    Pair pair(GetParam(), hasty);
    Chatter chatter(pair);
    chatter.say(30);
    STRICT(nics[0].*fault = true);
    chatter.say(30);
    chatter.hear();
    chatter.await("the pair's socket stands in");
    chatter.say(200);
    chatter.hear();
    STRICT(nics[0].*fault = false);
    chatter.say(30);
    chatter.await("nic0 failed, and works again");
    STRICT(nics[0].bytes_sent = 0);
    until(
        [&] {
          chatter.say(5);
          return strict::snapshot().nics[0].bytes_sent > 30'000;
        },
        "the NIC to carry frames");
    chatter.hear();
    EXPECT_TRUE(pair.pull(100'000));
    EXPECT_TRUE(Scatter(pair.here, Lent(pair.there, 1, 2 * MiB), true).run(pair.near));
    Site newcomer(GetParam());
    connect(newcomer, pair.there);
    connect(pair.here, newcomer);
  }
}

TEST(Failover, TakesAnotherNicForPacketsAndForRegions) {
  STRICT(nic_count = 2);
  for (const auto fault : {&strict::Nic::queue_is_broken, &strict::Nic::down}) {
    Pair pair(rig("efa-direct"), hasty);
    const bool first = contains(pair.near.channel->traits().reason, "the NIC nic0");
    const Lent lent(pair.there, 1, 4 * MiB);
    Scatter scatter(pair.here, lent, false);
    ASSERT_TRUE(scatter.run(pair.near));
    Chatter chatter(pair);
    STRICT(nics[first ? 0 : 1].*fault = true);
    chatter.say(30);
    chatter.await(first ? "so nic1 has taken over" : "so nic0 has taken over");
    chatter.say(30);
    chatter.hear();
    scatter.refill();
    EXPECT_TRUE(scatter.run(pair.near) && scatter.moved());
    STRICT(nics = {});
  }
}

TEST(Failover, IsForbiddenByEitherEnd) {
  Site here(rig("efa"));
  Site there(rig("efa"), {.links = {"ofi"}});
  const Ends ends = connect(here, there);
  STRICT(nics[0].fails_sends = true);
  ends.near.send("into the void");
  until([&] { return ends.near.closed && ends.far.closed; }, "the end");
  EXPECT_PRED2(contains, ends.near.closed->what(), "the NIC nic0 lost the peer");
}

TEST(Failover, LosesNothingWhereverASeedCutsThePath) {
  for (unsigned seed = 1; seed <= 12 && !HasFailure(); ++seed) {
    SCOPED_TRACE(fmt::format("seed {}", seed));
    std::mt19937 random(seed);
    STRICT(nic_count = 1 + seed % 2);
    Pair pair(rig(std::array{"efa", "efa-direct", "cxi"}[seed % 3]), hasty);
    Chatter chatter(pair);
    for (int step = 0; step < 60; ++step) {
      chatter.say(random() % 8);
      pair.here.paused = random() % 5 == 0;
      pair.there.paused = random() % 5 == 0;
      idle(std::chrono::milliseconds(random() % 4 == 0 ? random() % 50 : 0));
      const std::size_t nic = random() % (1 + seed % 2);
      if (random() % 6 == 0) STRICT(nics[nic].*nic_faults[random() % nic_faults.size()] = true);
      if (random() % 3 == 0) STRICT(nics[nic] = {});
    }
    pair.here.paused = pair.there.paused = false;
    chatter.hear();
    STRICT(nics = {});
  }
}

/// Messages, atomics, a write and a read, through the provider. True if the call that was to fail did.
bool work_with_a_failure(std::size_t call) {
  const Options options{.links = "ofi,tcp"};
  Node here(options);
  Node there(options);
  const fi_addr_t peer = here.insert(there);
  const Region target(there, 200'000, 1);
  Region counter(there, 8, 2);
  Region local(here, 2 * target.bytes.size(), 3);
  counter.bytes.assign(8, 0);
  there.receive(FI_ADDR_UNSPEC, {});
  here.send(peer, {});
  here.complete();
  there.complete();

  STRICT(fails_call = call);
  const std::string bytes = pattern(target.bytes.size(), call);
  bytes.copy(local.bytes.data(), bytes.size());
  std::array rooms{std::string(100, '.'), std::string(bytes.size(), '.')};
  for (std::string& room : rooms) {
    const std::uint64_t one = 1;
    there.receive(FI_ADDR_UNSPEC, room);
    here.send(peer, {local.bytes.data(), room.size()});
    here.post([&] {
      return fi_atomic(here.endpoint.get(), &one, 1, nullptr, peer, 0, 2, FI_UINT64, FI_SUM, nullptr);
    });
  }
  here.write(peer, {local.bytes.data(), bytes.size()}, 0, 1);
  here.complete(5);
  there.complete(2);
  here.read(peer, {&local.bytes[bytes.size()], bytes.size()}, 0, 1);
  here.complete();
  EXPECT_TRUE(bytes.starts_with(rooms[0]) && rooms[1] == bytes && target.bytes == bytes &&
              local.bytes == bytes + bytes);
  EXPECT_EQ(load<std::uint64_t>(reinterpret_cast<const std::byte*>(counter.bytes.data())), 2U);
  const bool failed = strict::snapshot().fails_call == 0;
  STRICT(fails_call = 0);
  return failed;
}

TEST_P(FailingProfiles, FinishEverythingWhicheverCallFails) {
  setenv("FI_SENNIT_RAIL", GetParam().rail.c_str(), 1);
  std::size_t call = 0;
  for (bool failed = true; failed && !HasFailure();) {
    SCOPED_TRACE(fmt::format("call {}", ++call));
    failed = work_with_a_failure(call);
  }
  unsetenv("FI_SENNIT_RAIL");
  EXPECT_GT(call, 30U);
}

}  // namespace
}  // namespace sennit::test
