// What transport/contract promises, as cases that every link must pass.
#include <sys/mman.h>

#include <deque>
#include <random>

#include "transport/contract/site.hpp"

namespace sennit::test {
namespace {

using namespace std::chrono_literals;
using transport::PullId;

void await_frames(const End& end, std::size_t count) {
  until([&] { return end.frames.size() >= count; }, "frames");
}

/// Shows that the channel still works.
void exchange(End& first, End& second) {
  for (const auto& [from, to] : {std::pair(&first, &second), std::pair(&second, &first)}) {
    from->send("still there?");
    until([&, to = to] { return !to->frames.empty() && to->frames.back().body == "still there?"; },
          "an answer");
    to->frames.clear();
  }
}

/// Sends numbered frames, without polling, until there is no room. Returns how many.
std::size_t fill(const End& end) {
  std::size_t count = 0;
  while (count < 20'000 && end.try_send(noise(wire::guaranteed_body, count))) ++count;
  return count;
}

/// Cuts memory into segments at those offsets.
std::vector<iovec> cut(std::string& bytes, std::initializer_list<std::size_t> offsets) {
  std::vector<iovec> segments;
  std::size_t start = 0;
  for (const std::size_t offset : offsets) {
    segments.push_back({bytes.data() + start, offset - start});
    start = offset;
  }
  segments.push_back({bytes.data() + start, bytes.size() - start});
  return segments;
}

/// A link to oneself has no peer that could close, die or stop.
#define NEEDS_A_PEER() \
  if (GetParam().self) GTEST_SKIP()

/// A link that has no direct transfers must say so at every size.
#define NEEDS_PULLS(exposed)        \
  if (!(exposed)) {                 \
    ASSERT_FALSE(GetParam().pulls); \
    GTEST_SKIP();                   \
  }

TEST_P(LinkContract, DescribesItself) {
  for (const End* end : {near_, far_}) {
    const transport::Traits& traits = end->channel->traits();
    EXPECT_EQ(traits.link, end->site->link->name());
    EXPECT_FALSE(traits.reason.empty());
    EXPECT_GE(traits.max_body, wire::guaranteed_body);
    EXPECT_LE(end->site->link->inventory().size(), transport::max_inventory);
  }
}

TEST_P(LinkContract, CarriesFramesOfEverySize) {
  const std::size_t largest = near_->channel->traits().max_body;
  std::vector<std::size_t> sizes{1000, wire::guaranteed_body, largest - 9, largest - 1, largest};
  for (std::size_t size = 0; size < 300; ++size) sizes.push_back(size);
  for (const std::size_t size : sizes) near_->send(noise(size, size), false, static_cast<std::uint8_t>(size));
  await_frames(*far_, sizes.size());
  for (std::size_t index = 0; index < sizes.size(); ++index) {
    const End::Frame& frame = far_->frames[index];
    EXPECT_EQ(frame.type, wire::Type::message);
    EXPECT_EQ(frame.flags, static_cast<std::uint8_t>(sizes[index]));
    ASSERT_TRUE(frame.body == noise(sizes[index], sizes[index])) << "at size " << sizes[index];
  }
}

// A quick run of one size is what makes shared memory try reading the sender's buffer in place.
TEST_P(LinkContract, ReadsNoPayloadThatHasBeenTakenOrReclaimed) {
  constexpr std::size_t size = 24 * KiB;
  far_->landing_zone.resize(size);
  const std::string bytes = noise(2 * size, 1);
  std::mt19937 random(3);
  for (std::size_t round = 0; round < 600; ++round) {
    const std::string_view message = std::string_view(bytes).substr(round, size);
    std::array<std::string, 2> copies{std::string(message), std::string(message)};
    std::size_t in_use = 0;
    std::size_t sent = 0;
    far_->payload.clear();
    until(
        [&] {
          const iovec rest{&copies[in_use][sent], size - sent};
          sent += sent < size ? near_->channel->write_payload({&rest, 1}, false) : 0;
          if (sent < size && in_use == 0 && random() % 16 == 0) {
            near_->channel->reclaim_payload();
            in_use = 1;
          }
          if (sent == size || in_use == 1) copies[0].assign(size, '!');
          return sent == size && far_->payload.size() == size;
        },
        "a payload");
    ASSERT_TRUE(far_->payload == message) << "in round " << round;
  }
}

TEST_P(LinkContract, KeepsTheOrderOfFramesAndPayloadBothWays) {
  struct Direction {
    End* from;
    End* to;
    std::vector<End::Frame> frames;
    std::string payload;
  };
  std::vector<Direction> directions{{near_, far_}};
  if (!GetParam().self) directions.push_back({far_, near_});
  far_->landing_zone.resize(100'000);

  std::mt19937 random(7);
  for (int step = 0; step < 1500; ++step) {
    Direction& direction = directions[random() % directions.size()];
    const bool has_payload = random() % 16 == 0;
    const std::string body = noise(random() % (random() % 8 == 0 ? wire::guaranteed_body : 100), random());
    direction.from->send(body, has_payload || random() % 2 == 0);
    direction.frames.push_back({.body = body, .payload_before = direction.payload.size()});
    if (has_payload) {
      const std::string payload = noise(1 + random() % (random() % 16 == 0 ? 400'000 : 20'000), random());
      direction.from->send_payload(payload);
      direction.payload += payload;
    }
  }

  for (const Direction& direction : directions) {
    const End& to = *direction.to;
    until(
        [&] {
          return to.frames.size() >= direction.frames.size() && to.payload.size() >= direction.payload.size();
        },
        "everything");
    ASSERT_EQ(to.frames.size(), direction.frames.size());
    EXPECT_TRUE(to.payload == direction.payload);
    for (std::size_t index = 0; index < to.frames.size(); ++index) {
      ASSERT_TRUE(to.frames[index].body == direction.frames[index].body) << "frame " << index;
      ASSERT_EQ(to.frames[index].payload_before, direction.frames[index].payload_before) << "frame " << index;
    }
  }
}

TEST_P(LinkContract, LetsAReceiverAnswerFromInsideItsCall) {
  constexpr std::size_t rounds = 300;
  for (End* end : {near_, far_}) {
    end->after_frame = [end] {
      if (end->frames.size() < rounds) {
        EXPECT_TRUE(end->try_send("again"));
      }
    };
  }
  near_->send("again");
  await_frames(*far_, rounds);
}

TEST_P(LinkContract, GoesOnDeliveringToASatedReceiver) {
  NEEDS_A_PEER();
  far_->after_frame = [&] { far_->stop_polling = true; };
  for (int count = 0; count < 10; ++count) near_->send("one of many");
  if (GetParam().name == "shm") {
    there_->poll();
    EXPECT_EQ(far_->frames.size(), 1U);
    EXPECT_FALSE(there_->link->arm()) << "the others are still to be read";
  }
  await_frames(*far_, 10);
}

TEST_P(LinkContract, AsksForAPollIfItHoldsAFrameBack) {
  NEEDS_A_PEER();
  exchange(*near_, *far_);
  idle(5ms);
  here_->poll_requested = false;
  ASSERT_TRUE(near_->try_send("held", true));
  here_->paused = true;
  until(
      [&] {
        if (here_->poll_requested) here_->poll();
        return !far_->frames.empty();
      },
      "the frame");
}

TEST_P(LinkContract, PushesBackAndThenDeliversEverything) {
  const std::size_t count = fill(*near_);
  EXPECT_LT(count, 20'000U) << "it buffers without limit";
  near_->send("last");
  await_frames(*far_, count + 1);
  for (std::size_t index = 0; index < count; ++index) {
    ASSERT_TRUE(far_->frames[index].body == noise(wire::guaranteed_body, index)) << "frame " << index;
  }
  EXPECT_EQ(far_->frames[count].body, "last");
}

TEST_P(LinkContract, WakesASleeperForAFrame) {
  NEEDS_A_PEER();
  for (std::size_t round = 1; round <= 20; ++round) {
    ASSERT_TRUE(there_->sleep(20'000, [&] {
      near_->send("wake up");
      // A NIC may have no room for it at first.
      for (int polls = 0; polls < 32; ++polls) here_->poll();
    }));
    await_frames(*far_, round);
  }
}

TEST_P(LinkContract, WakesASleepingWriterWhenThereIsRoom) {
  NEEDS_A_PEER();
  there_->paused = true;
  std::size_t count = 0;
  for (std::size_t more = fill(*near_); more > 0; more = fill(*near_)) {
    count += more;
    idle(5ms);
  }
  // The reader runs only while the writer sleeps, so the writer depends on being woken.
  const os::Time deadline = os::now() + 20s;
  while (!near_->try_send(noise(wire::guaranteed_body, 0))) {
    if (here_->poll()) continue;
    const bool woken = here_->sleep(20, [&] {
      for (int polls = 0; polls < 1000 && there_->poll(); ++polls) {
      }
    });
    ASSERT_LT(os::now(), deadline);
    if (!woken) {
      ASSERT_FALSE(here_->poll() && far_->frames.size() == count)
          << "there was room, and nothing woke the writer";
    }
  }
  there_->paused = false;
  await_frames(*far_, count + 1);
}

TEST_P(LinkContract, DoesNotLetASleeperMissWhatItSentToItself) {
  if (!GetParam().self) GTEST_SKIP();
  near_->send("mine");
  EXPECT_FALSE(here_->link->arm());
  await_frames(*near_, 1);
}

TEST_P(LinkContract, DeliversEveryFrameBeforeItReportsAClose) {
  NEEDS_A_PEER();
  for (int index = 0; index < 200; ++index) near_->send(noise(3000, index), index % 3 != 0);
  until([&] { return near_->channel->undelivered() == 0; }, "delivery");
  near_->close();
  here_.reset();
  until([&] { return far_->closed.has_value(); }, "the end");
  ASSERT_EQ(far_->frames.size(), 200U);
  EXPECT_TRUE(far_->frames.back().body == noise(3000, 199));
  EXPECT_EQ(far_->closed->code(), Errc::peer_lost);
  idle(30ms);
}

TEST_P(LinkContract, TellsThePeerOfACloseWhileItsLinkLivesOn) {
  NEEDS_A_PEER();
  near_->send("goodbye");
  near_->close();
  until([&] { return far_->closed.has_value(); }, "the end");
  ASSERT_EQ(far_->frames.size(), 1U);

  const Ends again = connect(*there_, *here_, GetParam().local);
  exchange(again.near, again.far);
}

TEST_P(LinkContract, StopsCallingAReceiverThatClosesFromInsideItsCall) {
  far_->after_frame = [&] { far_->close(); };
  for (int index = 0; index < 10; ++index) ASSERT_TRUE(near_->try_send("one of several", index < 9));
  await_frames(*far_, 1);
  idle(30ms);
  EXPECT_EQ(far_->frames.size(), 1U);
}

TEST_P(LinkContract, ReportsAPeerThatDiesEvenToABlockedWriter) {
  NEEDS_A_PEER();
  fill(*near_);
  there_.reset();
  until(
      [&] {
        if (!near_->closed) near_->try_send("anybody?");
        return near_->closed.has_value();
      },
      "the end");
  EXPECT_EQ(near_->closed->code(), Errc::peer_lost);
  idle(5ms);
}

TEST_P(LinkContract, WakesASleeperWhenItsPeerDies) {
  NEEDS_A_PEER();
  EXPECT_TRUE(here_->sleep(20'000, [&] { there_.reset(); }));
  until([&] { return near_->closed.has_value(); }, "the end");
}

TEST_P(LinkContract, AnswersForAConnectionWhosePeerNeverCame) {
  NEEDS_A_PEER();
  for (const bool leads : {true, false}) {
    Sockets sockets =
        leads ? greet(*here_, *there_, GetParam().local) : greet(*there_, *here_, GetParam().local);
    const End& end = here_->adopt(std::move(leads ? sockets.leader : sockets.follower));
    sockets = {};
    until([&] { return end.failed || end.closed; }, "the end");
  }
  exchange(*near_, *far_);
}

TEST_P(LinkContract, KeepsPeersApartAndServesTheOthersWhileOneIsStopped) {
  NEEDS_A_PEER();
  there_->paused = true;
  const std::size_t stuck = fill(*near_);

  std::deque<Site> sites;
  std::vector<Ends> peers;
  for (int index = 0; index < 3; ++index) {
    Site& site = sites.emplace_back(GetParam());
    const Ends ends =
        index == 1 ? connect(site, *here_, GetParam().local) : connect(*here_, site, GetParam().local);
    peers.push_back(index == 1 ? Ends{ends.far, ends.near} : ends);
  }
  constexpr std::size_t count = 150;
  for (std::size_t frame = 0; frame < count * peers.size(); ++frame) {
    peers[frame % peers.size()].near.send(noise(2000, frame));
    peers[frame % peers.size()].far.send(noise(500, frame));
  }
  for (std::size_t frame = 0; frame < count * peers.size(); ++frame) {
    const Ends& ends = peers[frame % peers.size()];
    await_frames(ends.far, count);
    await_frames(ends.near, count);
    ASSERT_TRUE(ends.far.frames[frame / peers.size()].body == noise(2000, frame));
    ASSERT_TRUE(ends.near.frames[frame / peers.size()].body == noise(500, frame));
  }
  EXPECT_TRUE(near_->frames.empty());
  there_->paused = false;
  await_frames(*far_, stuck);
}

TEST_P(LinkContract, GivesALatePeerAsMuchRoomAsTheFirstOnceItIsBusy) {
  if (GetParam().name != "shm") GTEST_SKIP();
  std::deque<Site> early;
  for (int index = 0; index < 8; ++index) connect(early.emplace_back(GetParam()), *there_, true);
  const Ends late = connect(*here_, *there_, true);
  const auto room = [](const End& from, End& to) {
    const std::size_t count = fill(from);
    await_frames(to, count);
    to.frames.clear();
    idle(0ms);
    return count;
  };
  const std::size_t ample = room(*near_, *far_);
  EXPECT_LT(room(late.near, late.far), ample / 4);
  for (std::size_t frames = 0; frames < 3 * ample;) frames += room(late.near, late.far) + 1;
  EXPECT_GE(room(late.near, late.far), ample - 1);
}

TEST_P(LinkContract, PullsBuffersOfEverySize) {
  for (const std::size_t size : {4 * MiB + 3, std::size_t{1}, 4 * KiB, 64 * KiB + 1, 1 * MiB}) {
    std::string source = noise(size, size);
    const Exposed exposed(*near_, source);
    NEEDS_PULLS(exposed);
    const Sink sink(size);
    ASSERT_TRUE(far_->channel->pull(PullId{size}, exposed.ticket, sink.buffer()));
    ASSERT_TRUE(far_->outcome(PullId{size}));
    EXPECT_TRUE(sink.bytes == source) << "at size " << size;
  }
}

TEST_P(LinkContract, PullsAPrefixBetweenSegmentsThatAreCutDifferently) {
  std::string source = noise(2 * MiB, 1);
  const Exposed exposed(*near_, cut(source, {5, 5, 700'001}));
  NEEDS_PULLS(exposed);
  std::string sink(source.size(), '.');
  const std::vector<iovec> segments = cut(sink, {0, 4096, 1'000'003});
  constexpr std::size_t size = 1'500'000;
  ASSERT_TRUE(far_->channel->pull(PullId{1}, exposed.ticket, {segments, size}));
  ASSERT_TRUE(far_->outcome(PullId{1}));
  EXPECT_TRUE(sink == source.substr(0, size) + std::string(source.size() - size, '.'));
}

TEST_P(LinkContract, PullsFromMemoryThatIsReadOnlyOrWasMappedAnew) {
  constexpr std::size_t size = 256 * KiB;
  void* const pages = mmap(nullptr, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  const std::shared_ptr<void> owner(pages, [](void* start) { munmap(start, size); });
  for (int seed = 0; seed <= 3; ++seed) {
    ASSERT_EQ(mmap(pages, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0),
              pages);
    std::memcpy(pages, noise(size, seed).data(), size);
    const bool read_only = seed == 3;
    ASSERT_EQ(mprotect(pages, size, read_only ? PROT_READ : PROT_READ | PROT_WRITE), 0);
    const Exposed exposed(*near_, {{pages, size}});
    if (read_only && !exposed) return;  // verbs registers memory only for writing too.
    NEEDS_PULLS(exposed);
    const Sink sink(size);
    ASSERT_TRUE(far_->channel->pull(PullId{1}, exposed.ticket, sink.buffer()));
    ASSERT_TRUE(far_->outcome(PullId{1}));
    EXPECT_TRUE(sink.bytes == noise(size, seed));
  }
}

TEST_P(LinkContract, RunsManyPullsBothWaysAmongFrames) {
  constexpr std::size_t count = 80;
  std::deque<std::string> sources;
  std::deque<Sink> sinks;
  std::deque<Exposed> exposures;
  const auto sink_of = [&](std::size_t index) { return index % 2 == 0 ? far_ : near_; };
  for (std::size_t index = 0; index < count; ++index) {
    std::string& source = sources.emplace_back(noise(70'000 + index, index));
    const Exposed& exposed = exposures.emplace_back(*sink_of(index + 1), source);
    if (index == 0) NEEDS_PULLS(exposed);
    ASSERT_TRUE(exposed);
    ASSERT_TRUE(sink_of(index)->channel->pull(PullId{index}, exposed.ticket,
                                              sinks.emplace_back(source.size()).buffer()));
    near_->send("between");
  }
  for (std::size_t index = 0; index < count; ++index) {
    ASSERT_TRUE(sink_of(index)->outcome(PullId{index}));
    EXPECT_TRUE(sinks[index].bytes == sources[index]) << "pull " << index;
  }
  await_frames(*far_, count);
}

TEST_P(LinkContract, NeverCallsAPullGoodThatReadAfterTheWithdrawal) {
  std::string source = noise(3 * MiB, 1);
  const std::string original = source;
  // The first round leaves the link ready, so that the others withdraw at each stage of a real transfer.
  for (const int polls : {INT_MAX, -1, 0, 1, 2, 5, INT_MAX}) {
    source = original;
    Exposed exposed(*near_, source);
    NEEDS_PULLS(exposed);
    const auto withdraw = [&] {
      exposed.withdraw();
      std::memset(source.data(), 'x', source.size());
    };
    if (polls < 0) withdraw();
    const Sink sink(source.size());
    if (!far_->channel->pull(PullId{1}, exposed.ticket, sink.buffer())) {
      EXPECT_LT(polls, 0);
      continue;
    }
    int polled = 0;
    until([&] { return polled++ >= polls || !far_->pulled.empty(); }, "the pull");
    withdraw();
    const bool succeeded = far_->outcome(PullId{1});
    EXPECT_TRUE(!succeeded || sink.bytes == original) << "after " << polls << " polls";
    EXPECT_TRUE(succeeded || polls != INT_MAX);
    EXPECT_EQ(sink.bytes.find("xxxxxxxx"), std::string::npos) << "after " << polls << " polls";
    exchange(*near_, *far_);
  }
}

TEST_P(LinkContract, WritesNothingForAPullThatWasAbandoned) {
  std::string source = noise(6 * MiB, 1);
  for (const int polls : {INT_MAX, 0, 1, 3, INT_MAX}) {
    const Exposed exposed(*near_, source);
    NEEDS_PULLS(exposed);
    Sink sink(source.size());
    ASSERT_TRUE(far_->channel->pull(PullId{1}, exposed.ticket, sink.buffer()));
    int polled = 0;
    until([&] { return polled++ >= polls || !far_->pulled.empty(); }, "the pull");
    if (!far_->pulled.empty()) {
      EXPECT_TRUE(far_->outcome(PullId{1}) && sink.bytes == source);
      continue;
    }
    far_->channel->abandon(PullId{1});
    const std::string left = sink.bytes;
    exchange(*near_, *far_);
    idle(20ms);
    EXPECT_TRUE(sink.bytes == left) << "after " << polls << " polls";
    EXPECT_TRUE(far_->pulled.empty());
  }
}

TEST_P(LinkContract, RefusesATicketThatIsCutOrTooSmall) {
  std::string source = noise(100'000, 1);
  const Exposed exposed(*near_, source);
  const Sink sink(source.size());
  const Sink larger(source.size() + 1);
  const auto succeeds = [&](Bytes ticket, const Sink& into) {
    return far_->channel->pull(PullId{1}, ticket, into.buffer()) && far_->outcome(PullId{1});
  };
  EXPECT_FALSE(succeeds({}, sink));
  EXPECT_FALSE(succeeds(std::vector<std::byte>(wire::max_ticket, std::byte{0xff}), sink));
  if (exposed) {
    EXPECT_FALSE(succeeds(Bytes(exposed.ticket).first(exposed.ticket.size() - 1), sink));
    EXPECT_FALSE(succeeds(exposed.ticket, larger));
    EXPECT_TRUE(succeeds(exposed.ticket, sink));
  }
  exchange(*near_, *far_);
}

TEST_P(LinkContract, EndsAPullWhoseSourceDies) {
  NEEDS_A_PEER();
  std::string source = noise(6 * MiB, 1);
  const Sink sink(source.size());
  {
    const Exposed exposed(*near_, source);
    NEEDS_PULLS(exposed);
    ASSERT_TRUE(far_->channel->pull(PullId{1}, exposed.ticket, sink.buffer()));
    ASSERT_TRUE(far_->outcome(PullId{1}));
    const Exposed second(*near_, source);
    ASSERT_TRUE(far_->channel->pull(PullId{2}, second.ticket, sink.buffer()));
  }
  far_->at_end = [&] {
    if (far_->pulled.empty()) far_->channel->abandon(PullId{2});
    far_->close();
  };
  here_.reset();
  until([&] { return far_->closed.has_value(); }, "the end");
  idle(5ms);
}

}  // namespace
}  // namespace sennit::test
