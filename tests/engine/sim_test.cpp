// The seeded simulation, and the engine's limits, which random runs are too small to reach.
#include <gtest/gtest.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>

#include "engine/front_end.hpp"
#include "engine/world.hpp"

namespace sennit::sim {
namespace {

std::uint64_t number_from(const char* variable, std::uint64_t otherwise) {
  const char* text = std::getenv(variable);
  return text == nullptr ? otherwise : std::strtoull(text, nullptr, 10);
}

TEST(Simulation, AgreesWithTheReference) {
  constexpr std::uint64_t usual_seeds = 500;
  const std::uint64_t first = number_from("SENNIT_SIM_SEED", 1);
  const std::uint64_t count = number_from("SENNIT_SIM_SEEDS", usual_seeds);
  Tally tally;
  for (std::uint64_t seed = first; seed < first + count; ++seed) {
    // Before the run, so that a crash has its seed too.
    std::printf("\rseed %lu ", seed);
    std::fflush(stdout);
    failure().clear();
    World(seed, tally).run();
    if (!failure().empty())
      ADD_FAILURE() << "SENNIT_SIM_SEED=" << seed << " SENNIT_SIM_SEEDS=1: " << failure();
  }
  for (const auto& [event, times] : tally) std::printf("\n%9zu times %s", times, event.data());
  std::puts("");
  if (count >= usual_seeds) {
    EXPECT_EQ(tally.size(), 26U) << "The seeds no longer reach every kind of event.";
  }
}

TEST(Index, KeepsEachQueueInOrderThroughGrowthAndRemoval) {
  struct Item {
    engine::Pattern pattern;
    engine::IndexHook<Item> hook;
  };
  struct Access {
    static engine::IndexHook<Item>& hook(Item& item) { return item.hook; }
    static const engine::Pattern& pattern(const Item& item) { return item.pattern; }
  };
  Random random(1);
  engine::Index<Item, Access> index;
  std::map<std::pair<std::uint64_t, std::uint64_t>, std::list<Item>> reference;
  for (unsigned step = 0; step < 60'000; ++step) {
    // Tags that differ only in their low or their high bits, as MPI's do.
    const engine::Pattern pattern{nullptr, random.below(1 + step / 50) << random.among({0, 48}),
                                  random.below(2)};
    std::list<Item>& queue = reference[{pattern.tag, pattern.ignore}];
    ASSERT_EQ(index.front(pattern), queue.empty() ? nullptr : &queue.front()) << step;
    if (queue.empty() || random.one_in(3)) {
      index.push_back(queue.emplace_back(Item{pattern}));
    } else {
      const auto item = std::next(queue.begin(), random.below(queue.size()));
      index.remove(*item);
      queue.erase(item);
    }
  }
}

TEST(Matcher, FindsTheOldestInDeepQueuesOfManyShapes) {
  Random random(2);
  FrontEnd side;
  const std::array<engine::Peer*, 3> sources{&side.add_peer(), &side.add_peer(), nullptr};
  engine::PostedQueue posted;
  engine::UnexpectedQueue unexpected;
  std::list<engine::Operation> receives;
  std::list<engine::UnexpectedMessage> messages;
  for (unsigned step = 0; step < 6000; ++step) {
    const std::uint64_t ignore = random.among({0, 0, 1, 2, 4, 8, 0xf0});
    const engine::Pattern pattern{random.pick(sources), random.below(1024) & ~ignore, ignore};
    engine::Peer* from = sources[random.below(2)];
    const std::uint64_t tag = random.below(1024);
    if (receives.size() < 300) {
      receives.emplace_back().pattern = pattern;
      posted.push_back(receives.back());
    }
    if (messages.size() < 300) {
      // Some are given back, and so are older than others that wait.
      const std::uint64_t sequence = (random.one_in(3) ? random.below(step + 1) : step) << 16 | step;
      engine::UnexpectedMessage& message = *messages.emplace(
          std::ranges::find_if(messages, [&](auto& one) { return one.sequence > sequence; }));
      message.sequence = sequence;
      message.peer = from;
      message.envelope.tag = tag ^ 512;
      unexpected.insert(message);
    }
    if (random.one_in(500)) posted.drop_index();

    const auto receive =
        std::ranges::find_if(receives, [&](auto& one) { return one.pattern.matches(from, tag); });
    ASSERT_EQ(posted.find(from, tag), receive == receives.end() ? nullptr : &*receive) << step;
    if (receive != receives.end()) {
      posted.remove(*receive);
      receives.erase(receive);
    }
    const auto message = std::ranges::find_if(
        messages, [&](auto& one) { return pattern.matches(one.peer, one.envelope.tag); });
    ASSERT_EQ(unexpected.find(pattern), message == messages.end() ? nullptr : &*message) << step;
    if (message != messages.end()) {
      unexpected.remove(*message);
      messages.erase(message);
    }
  }
}

class Limits : public testing::Test, public Tap {
 protected:
  /// Links two sides, and gives the first one's handle on the second.
  engine::Peer& link(FrontEnd& one, FrontEnd& other) {
    End& near = ends.emplace_back(random, Manner{}, *this);
    End& far = ends.emplace_back(random, Manner{}, *this);
    End::join(near, far);
    other.add_peer(far);
    return one.add_peer(near);
  }

  void settle() {
    for (unsigned idle = 0; idle < 2; ++idle) {
      for (FrontEnd& side : sides) idle = side.engine.progress() ? 0 : idle;
      for (End& end : ends) {
        while (end.step()) idle = 0;
      }
    }
  }

  engine::Request request(engine::Peer* peer, std::size_t size, std::uint32_t options = 0) {
    segment = {bytes.data(), size};
    return {.peer = peer, .segments = {&segment, 1}, .size = size, .options = options};
  }

  Task* on_commit(wire::Header header, Bytes /*body*/) override {
    reads += header.type == wire::Type::read ? 1 : 0;
    return nullptr;
  }
  void on_frame(wire::Header /*header*/, Bytes /*body*/, Task* /*task*/) override {}
  void on_payload(std::size_t /*size*/) override {}

  Random random{3};
  std::string bytes = std::string(4 * MiB, 'x');
  iovec segment{};
  std::size_t reads = 0;
  std::deque<End> ends;
  std::array<FrontEnd, 4> sides;
};

TEST_F(Limits, AFloodTakesBoundedMemoryAndHidesNoMessage) {
  const std::size_t before = heap().used;
  for (FrontEnd& sender : std::span(sides).subspan(1)) {
    engine::Peer& peer = link(sender, sides[0]);
    for (int count = 0; count < 20'000; ++count)
      ASSERT_EQ(sender.engine.sender().send(request(&peer, 64 * KiB)), Errc::ok);
    engine::Request last = request(&peer, 8);
    last.tag = 1;
    sender.engine.sender().send(last);
  }
  settle();
  EXPECT_LT(heap().used - before, 256 * MiB);
  engine::Request wanted = request(nullptr, 8);
  wanted.tag = 1;
  for (int count = 0; count < 3; ++count) sides[0].engine.receiver().receive(wanted);
  settle();
  EXPECT_EQ(std::ranges::count(sides[0].completions, Errc::ok, &engine::Completion::error), 3);
}

TEST_F(Limits, SendersThatFloodAndLeaveTakeBoundedMemory) {
  engine::Engine& receiver = sides[0].engine;
  const auto flood_and_leave = [&] {
    engine::Peer& peer = link(sides[1], sides[0]);
    for (int count = 0; count < 600; ++count) sides[1].engine.sender().send(request(&peer, 128 * KiB));
    settle();
    sides[1].engine.end(peer, {Errc::peer_lost, "it has left"});
    settle();
    return std::ranges::count(std::exchange(sides[1].completions, {}), Errc::ok, &engine::Completion::error);
  };
  const std::size_t before = heap().used;
  const auto first = flood_and_leave();
  for (int sender = 0; sender < 5; ++sender) flood_and_leave();
  EXPECT_LT(heap().used - before, 256 * MiB);
  for (int count = 0; count < 6 * 600; ++count)
    receiver.receiver().peek(request(nullptr, 0, option::discard));
  EXPECT_EQ(flood_and_leave(), first) << "the credit has come back";
}

TEST_F(Limits, APeerThatHasEndedLeavesFewRecordsButAllThatKeepAnOrder) {
  const auto leave = [&](bool deliverable_last) {
    engine::Peer& peer = link(sides[1], sides[0]);
    for (int count = 0; count < 300; ++count) sides[1].engine.sender().send(request(&peer, MiB));
    if (deliverable_last) sides[1].engine.sender().send(request(&peer, 8));
    settle();
    sides[1].engine.end(peer, {Errc::peer_lost, "it has left"});
    settle();
  };
  const auto receive_all = [&] {
    sides[0].completions.clear();
    while (sides[0].engine.receiver().oldest_held(wire::Space::untagged, {}) != UINT64_MAX)
      sides[0].engine.receiver().receive(request(nullptr, 8));
    return std::ranges::count(sides[0].completions, Errc::peer_lost, &engine::Completion::error);
  };
  leave(true);
  EXPECT_EQ(receive_all(), 300);
  EXPECT_EQ(sides[0].completions.back().error, Errc::ok);
  leave(false);
  EXPECT_EQ(receive_all(), 64);
  for (int peers = 0; peers < 20; ++peers) leave(false);
  EXPECT_EQ(receive_all(), 1024);
}

TEST_F(Limits, ASmallReadPassesALargeOne) {
  const memory::Region region{
      .key = 1, .memory = reinterpret_cast<std::byte*>(bytes.data()), .size = 4 * MiB, .rights = 3};
  sides[1].regions.add(region);
  engine::Peer& peer = link(sides[0], sides[1]);
  std::string room(64 * MiB, '.');
  const iovec large{room.data(), room.size()};
  const std::vector blocks(8192, wire::Block{1, 0, 8 * KiB});
  engine::RemoteAccess& access = sides[0].engine.access();
  access.transfer(engine::Direction::read,
                  {.peer = &peer, .segments = {&large, 1}, .size = room.size(), .options = option::unordered},
                  blocks);
  access.transfer(engine::Direction::read, request(&peer, 8, option::unordered),
                  std::array{wire::Block{1, 8, 8}});
  for (int rounds = 0; rounds < 1000 && sides[0].completions.empty(); ++rounds) {
    for (FrontEnd& side : sides) side.engine.progress();
    for (End& end : ends) end.step();
  }
  ASSERT_EQ(sides[0].completions.size(), 1U);
  EXPECT_EQ(sides[0].completions[0].size, 8U);
  EXPECT_EQ(room[8 * MiB], '.');
  settle();
}

TEST_F(Limits, APeerIsSatedByTheLastPostedReceive) {
  engine::Peer& to = link(sides[0], sides[1]);
  for (const std::size_t size : {std::size_t{8}, 64 * KiB}) {
    std::string room(size, '.');
    const iovec into{room.data(), size};
    for (int count = 0; count < 2; ++count)
      sides[1].engine.receiver().receive({.segments = {&into, 1}, .size = size});
    for (const bool last : {false, true}) {
      sides[0].engine.sender().send(request(&to, size));
      settle();
      EXPECT_EQ(sides[1].completions.back().peer->stop_polling, last) << size;
    }
  }
}

TEST(Spares, AreReusedForLikeSizesAndTakeBoundedMemory) {
  engine::Spares spares;
  engine::OwnedBytes first = spares.take(MiB);
  const std::byte* address = first.get();
  spares.give(std::move(first), MiB);
  EXPECT_NE(spares.take(MiB + 1).get(), address);
  EXPECT_NE(spares.take(MiB / 2).get(), address);
  EXPECT_EQ(spares.take(MiB - 100).get(), address);

  Random random(5);
  const std::size_t before = heap().used;
  for (int round = 0; round < 200; ++round) {
    const std::size_t size = random.spread(2 * MiB);
    std::vector<engine::OwnedBytes> taken(size < 64 * KiB ? 100 : 6);
    for (engine::OwnedBytes& bytes : taken) (bytes = spares.take(size))[size - 1] = std::byte{1};
    for (engine::OwnedBytes& bytes : taken) spares.give(std::move(bytes), size);
    ASSERT_LT(heap().used, before + engine::Spares::most_bytes + MiB);
  }
}

TEST_F(Limits, PostsAreRefusedAtTheirLimits) {
  engine::Engine& engine = sides[0].engine;
  engine::Peer& silent = sides[0].add_peer();
  std::size_t injected = 0;
  while (injected < 100 && engine.sender().send(request(&silent, 4 * MiB, option::inject)) == Errc::ok)
    ++injected;
  EXPECT_EQ(injected * 4 * MiB, engine::limit::copied_bytes);

  const std::array<iovec, 2> halves{{{bytes.data(), 1}, {&bytes[2], 1}}};
  EXPECT_EQ(sides[1].engine.receiver().receive({.segments = halves, .size = 2, .options = option::multiple}),
            Errc::invalid_argument);
}

TEST_F(Limits, AccessesBeyondTheWiresLimitWaitTheirTurn) {
  const memory::Region region{
      .key = 1, .memory = reinterpret_cast<std::byte*>(&bytes[1]), .size = 1, .rights = 3};
  sides[1].regions.add(region);
  engine::Peer& peer = link(sides[0], sides[1]);
  for (int count = 0; count < 5000; ++count)
    sides[0].engine.access().transfer(engine::Direction::read, request(&peer, 1),
                                      std::array{wire::Block{1, 0, 1}});
  while (sides[0].engine.progress()) {
  }
  EXPECT_EQ(reads, wire::max_open_accesses);
  settle();
  EXPECT_EQ(std::ranges::count(sides[0].completions, Errc::ok, &engine::Completion::error), 5000);
}

TEST_F(Limits, APeerThatReadsNoAnswersIsDroppedEvenBehindAPayload) {
  const memory::Region region{
      .key = 1, .memory = reinterpret_cast<std::byte*>(bytes.data()), .size = 4 * MiB, .rights = 3};
  sides[0].regions.add(region);
  engine::Peer& peer = link(sides[0], sides[1]);
  struct Frame {
    wire::Access access;
    wire::Block block;
  };
  feed(peer, wire::Type::read, 0, bytes_of(Frame{{wire::Id{1}, 0, 1}, {1, 0, 4 * MiB}}));
  sides[0].engine.progress();
  const Frame fetch{
      {wire::Id{2}, 0, 1, std::uint8_t(engine::Operator::read), std::uint8_t(engine::Datatype::uint64), 1},
      {1, 0, wire::max_atomic_size}};
  for (int count = 0; count < 200'000 && !peer.failure(); ++count) {
    feed(peer, wire::Type::atomic, 0, bytes_of(fetch));
    sides[0].engine.progress();
  }
  ASSERT_TRUE(peer.failure());
  EXPECT_STREQ(peer.failure()->what(), "lost the peer: it sends requests and does not read the answers");
}

TEST_F(Limits, ClosingARegionSparesAnotherThatHasTakenItsKey) {
  const memory::Region old{.key = 1};
  const memory::Region region{
      .key = 1, .memory = reinterpret_cast<std::byte*>(&bytes[2 * MiB]), .size = 2 * MiB, .rights = 3};
  sides[1].regions.add(region);
  sides[0].engine.access().transfer(engine::Direction::write, request(&link(sides[0], sides[1]), 2 * MiB),
                                    std::array{wire::Block{1, 0, 2 * MiB}});
  sides[0].engine.progress();
  ends[1].step();
  ends[1].step();
  sides[1].engine.server().forget(old);
  settle();
  EXPECT_EQ(std::ranges::count(sides[0].completions, Errc::ok, &engine::Completion::error), 1);
}

}  // namespace
}  // namespace sennit::sim
