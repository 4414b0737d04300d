// The C++ API, through its public header and the shared library, on each link.
#include <gtest/gtest.h>
#include <poll.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <numeric>
#include <random>
#include <sennit/sennit.hpp>
#include <thread>

namespace sennit {
namespace {

using namespace std::chrono_literals;
using List = std::vector<std::uint64_t>;
using Data = std::vector<std::byte>;

constexpr Timeout patience = 30s;
constexpr std::size_t MiB = std::size_t{1} << 20;

Status finish(Request request) { return request.wait(patience).value(); }
Errc outcome(Request request) { return request.wait(patience).code(); }
ConstBuffer text(std::string_view words) { return words; }

void fill(Buffer buffer, std::uint64_t seed) {
  std::mt19937_64 random(seed);
  // A period that no block size divides, so that bytes from the wrong place differ.
  std::array<std::uint64_t, 4099> words{};
  std::ranges::generate(words, random);
  for (std::size_t at = 0; at < buffer.size(); at += sizeof words - 1)
    std::memcpy(buffer.data() + at, words.data(), std::min(sizeof words - 1, buffer.size() - at));
}

Data pattern(std::size_t size, std::uint64_t seed) {
  Data data(size);
  fill(data, seed);
  return data;
}

bool same(std::span<const std::byte> left, std::span<const std::byte> right) {
  return left.size() == right.size() &&
         (left.empty() || std::memcmp(left.data(), right.data(), left.size()) == 0);
}

struct Case {
  const char* link;
  bool allocated;
};

class Pair : public testing::TestWithParam<Case> {
 protected:
  static Endpoint open(bool thread_safe = false) {
    return Endpoint::open(
               {.settings = {{"links", GetParam().link}, {"rail", "tcp"}}, .thread_safe = thread_safe})
        .value();
  }
  static bool maps() { return GetParam().allocated && GetParam().link == std::string_view("shm"); }

  Region share(std::size_t size) {
    if (GetParam().allocated) return far.allocate(size).value();
    storage.resize(size);
    return far.register_memory(storage).value();
  }

  /// Shows this thread what the far end's thread has written, as any call to that endpoint does.
  Buffer settled(const Region& region) {
    far.progress();
    return region.bytes();
  }

  Data storage;
  Endpoint near = open();
  Endpoint far = open();
  Peer peer = near.connect(far.address()).value();
};

using Messages = Pair;
using Regions = Pair;

std::string name_of(const testing::TestParamInfo<Case>& info) {
  return info.param.link + std::string(info.param.allocated ? "_allocated" : "");
}
INSTANTIATE_TEST_SUITE_P(Links, Messages, testing::Values(Case{"shm"}, Case{"tcp"}), name_of);
#ifdef SENNIT_HAS_OFI
INSTANTIATE_TEST_SUITE_P(Nic, Messages, testing::Values(Case{"ofi"}), name_of);
INSTANTIATE_TEST_SUITE_P(Nic, Regions, testing::Values(Case{"ofi"}), name_of);
#endif
INSTANTIATE_TEST_SUITE_P(Links, Regions,
                         testing::Values(Case{"shm"}, Case{"shm", true}, Case{"tcp"}, Case{"tcp", true}),
                         name_of);

TEST_P(Messages, ArriveWithTheirSizeTagAndSource) {
  EXPECT_EQ(peer.path().link, GetParam().link);
  EXPECT_FALSE(peer.path().reason.empty());
  std::size_t total = 0;
  for (const std::size_t size : List{0, 8, 9000, 200'000, 5 * MiB}) {
    const Data message = pattern(size, size);
    Data room(size + 3);
    Request sent = peer.send(message, size + 1);
    const Status got = finish(far.recv(room));
    EXPECT_EQ(finish(std::move(sent)).size, size);
    EXPECT_EQ(got.tag, size + 1);
    EXPECT_TRUE(same(std::span(room).first(got.size), message));
    EXPECT_EQ(got.source, far.connect(near.address()).value());
    total += size;
  }
  EXPECT_EQ(peer.statistics().bytes_sent, total);
  EXPECT_EQ(near.peers(), std::vector{peer});
}

TEST_P(Messages, OfUnknownSizeAreMatchedByTag) {
  Request early = far.recv_message({2});
  const Data large = pattern(3 * MiB, 1);
  finish(peer.send(text("one"), 1));
  // The far end makes no call, yet this ends.
  finish(peer.send(large, 2));
  EXPECT_TRUE(same(finish(std::move(early)).bytes(), large));
  EXPECT_EQ(finish(far.recv_message({1})).text(), "one");
}

TEST_P(Messages, ThatDoNotFitSaySo) {
  std::array<char, 4> room{};
  finish(peer.send(text("too long")));
  const Result<Status> result = far.recv(room).wait(patience);
  EXPECT_EQ(result.code(), Errc::truncated);
  EXPECT_NE(std::strstr(result.error().what(), "8 bytes"), nullptr);
  EXPECT_THROW((void)result.value(), Error);
}

TEST_P(Messages, AreNotLostToTimeoutsCancelsOrDroppedRequests) {
  std::array<char, 4> room{};
  Request canceled = far.recv(room);
  EXPECT_EQ(canceled.wait(1ms).code(), Errc::timed_out);
  canceled.cancel();
  EXPECT_EQ(outcome(std::move(canceled)), Errc::canceled);
  (void)far.recv(room);
  (void)far.recv_message();
  Request kept = far.recv(room);
  EXPECT_EQ(kept.wait(0s).code(), Errc::timed_out);
  {
    const Request ignored = far.notification();
    finish(peer.notify(text("kept")));
    finish(peer.send(text("data")));
    EXPECT_EQ(kept.wait(patience)->size, 4);
  }
  EXPECT_EQ(finish(far.notification()).text(), "kept");

  const Data large(4 * MiB);
  Request offered = peer.send(large, 9);
  offered.cancel();
  EXPECT_EQ(outcome(std::move(offered)), Errc::canceled);
}

TEST_P(Messages, FailWhenThePeerCloses) {
  std::array<char, 4> room{};
  Request sized = peer.recv(room);
  Request whole = peer.recv_message();
  Request own = far.recv(room);
  far.close();
  EXPECT_EQ(outcome(std::move(own)), Errc::canceled);
  EXPECT_EQ(outcome(std::move(sized)), Errc::peer_lost);
  EXPECT_EQ(outcome(std::move(whole)), Errc::peer_lost);
  EXPECT_EQ(outcome(peer.notification()), Errc::peer_lost);
  EXPECT_EQ(outcome(peer.send(room)), Errc::peer_lost);
  EXPECT_FALSE(peer.alive());
  EXPECT_TRUE(far.recv(room).refused());
}

// The greeting ends on the endpoint's own thread, which races with the close.
TEST_P(Messages, FailWhenThePeerClosesAsItIsReached) {
  std::array<char, 4> room{};
  std::vector<Endpoint> closed;
  std::vector<Request> waiting;
  for (int round = 0; round < 40; ++round) {
    Endpoint& brief = closed.emplace_back(open());
    waiting.push_back(near.connect(brief.address()).value().recv(room));
    brief.close();
  }
  // Well before any limit on the time that a link may take to come up.
  for (Request& request : waiting) ASSERT_EQ(request.wait(8s).code(), Errc::peer_lost);
}

TEST_P(Messages, WakeAnEventLoop) {
  std::array<char, 4> room{};
  const Request request = far.recv(room);
  pollfd ready{far.descriptor().value(), POLLIN};
  while (!far.arm()) {
  }
  finish(peer.send(text("ping")));
  for (bool may_sleep = true; !request.done(); may_sleep = far.arm()) {
    ASSERT_TRUE(!may_sleep || poll(&ready, 1, 60'000) == 1);
  }
}

TEST_P(Messages, FlowBetweenManyThreadsUntilTheEndpointCloses) {
  Endpoint left = open(true);
  const Endpoint right = open(true);
  const Peer other = left.connect(right.address()).value();
  std::vector<std::jthread> threads;
  for (std::uint64_t tag = 0; tag < 3; ++tag) {
    threads.emplace_back([&, tag] {
      for (std::uint64_t i = 0; i < 200; ++i) {
        const Status got = finish(right.recv_message({tag}));
        finish(got.source.send(got.bytes(), tag));
      }
    });
    threads.emplace_back([other, tag] {
      for (std::uint64_t i = 0, echo = 0; i < 200; ++i) {
        finish(other.send({&i, sizeof i}, tag));
        finish(other.recv({&echo, sizeof echo}, {tag}));
        EXPECT_EQ(echo, i);
      }
    });
  }
  const std::jthread sleeper([&] { EXPECT_EQ(outcome(left.notification()), Errc::canceled); });
  threads.clear();
  left.close();
}

TEST_P(Regions, MoveScatteredBlocksBothWays) {
  constexpr std::size_t size = 6 * MiB;
  const Region region = share(size);
  const Remote remote = peer.attach(region.handle()).value();
  EXPECT_EQ(remote.mapped(), maps());
  EXPECT_EQ(remote.size(), size);
  for (const std::size_t count : List{1, 2, 257, 3000, 5000}) {
    std::mt19937_64 random(count);
    const std::size_t slot = size / count;
    List ours(count);
    List sizes(count);
    for (std::size_t i = 0; i < count; ++i) {
      ours[i] = i * slot;
      sizes[i] = random() % 2 == 0 ? slot : random() % slot;
    }
    List theirs = ours;
    // Half stay in order, so that some blocks are neighbours on one side or both.
    std::shuffle(theirs.begin(), theirs.begin() + static_cast<std::ptrdiff_t>(count / 2), random);
    for (const bool writes : {false, true}) {
      fill(settled(region), random());
      far.progress();
      Data local = pattern(size, random());
      const Buffer from = writes ? Buffer(local) : region.bytes();
      const Buffer to = writes ? region.bytes() : Buffer(local);
      Data expected(to.begin(), to.end());
      for (std::size_t i = 0; i < count; ++i)
        std::memcpy(&expected[(writes ? theirs : ours)[i]], &from[(writes ? ours : theirs)[i]], sizes[i]);
      far.progress();
      const Blocks blocks{ours, theirs, sizes};
      Request request =
          writes ? remote.write(local, blocks, text("done")) : remote.read(local, blocks, text(""));
      // The near end makes no call before the notification has come, and the data with it.
      EXPECT_EQ(finish(far.notification()).text(), writes ? "done" : "");
      EXPECT_TRUE(!writes || same(to, expected)) << count;
      EXPECT_EQ(finish(std::move(request)).size, std::reduce(sizes.begin(), sizes.end()));
      EXPECT_TRUE(same(to, expected)) << count;
    }
  }
}

TEST_P(Regions, MoveLargeUnalignedRanges) {
  constexpr std::size_t size = 33 * MiB;
  const Region region = share(size + 100);
  const Remote remote = peer.attach(region.handle()).value();
  const Data sent = pattern(size, 3);
  Data back(size + 1);
  finish(remote.write(sent, {.remote_offsets = 37}));
  finish(remote.read(back, {.local_offsets = 1, .remote_offsets = 37}));
  EXPECT_TRUE(same(std::span(back).subspan(1), sent));
  EXPECT_EQ(settled(region)[36], std::byte{0});
  EXPECT_EQ(settled(region)[size + 37], std::byte{0});
  EXPECT_TRUE(!maps() || peer.statistics().direct_bytes == 2 * size);
}

TEST_P(Regions, ServePreparedTransfersManyTimes) {
  const Region region = share(64);
  Data local(64);
  const Transfer transfer =
      peer.attach(region.handle())->prepare_write(local, {List{0, 8, 16, 40}, List{8, 16, 24, 0}, 8}).value();
  EXPECT_EQ(transfer.blocks(), 2);
  EXPECT_EQ(transfer.size(), 32);
  for (std::uint64_t round = 0; round < 5; ++round) {
    fill(local, round);
    finish(transfer.post(text("go")));
    finish(far.notification());
    EXPECT_TRUE(same(region.bytes().subspan(8, 24), std::span(local).first(24)));
    EXPECT_TRUE(same(region.bytes().first(8), std::span(local).subspan(40, 8)));
    far.progress();
  }
}

TEST_P(Regions, RefuseBadBlocksBeforeAnythingMoves) {
  const Region region = share(100);
  const Remote remote = peer.attach(region.handle()).value();
  const Data local = pattern(200, 1);
  const auto refusal = [&](const Blocks& blocks) {
    Request request = remote.write(local, blocks, text("never"));
    EXPECT_TRUE(request.refused());
    return outcome(std::move(request));
  };
  EXPECT_EQ(refusal({}), Errc::out_of_range);
  EXPECT_EQ(refusal({List{0, 0}, List{0, 91}, 10}), Errc::out_of_range);
  EXPECT_EQ(refusal({List{0, 191}, List{0, 0}, 10}), Errc::out_of_range);
  EXPECT_EQ(refusal({0, UINT64_MAX, 2}), Errc::out_of_range);
  EXPECT_EQ(refusal({List{0, 1}, 0, 1}), Errc::invalid_argument);
  EXPECT_EQ(refusal({List{0, 1}, List{0, 1}, List{1}}), Errc::invalid_argument);
  EXPECT_EQ(refusal({List{0, 1}, List{0, 1}}), Errc::invalid_argument);
  EXPECT_EQ(outcome(remote.fetch_add(96, 1)), Errc::out_of_range);
  EXPECT_EQ(outcome(remote.fetch_add(4, 1)), Errc::invalid_argument);
  EXPECT_EQ(finish(remote.write(local, {List{}, List{}, 8})).size, 0);
  EXPECT_TRUE(same(settled(region), Data(100)));
  EXPECT_FALSE(far.notification().done());

  const Region constant = far.register_read_only(local).value();
  EXPECT_EQ(outcome(peer.attach(constant.handle())->write(local)), Errc::denied);
}

TEST_P(Regions, ApplyAtomicsFromEveryPath) {
  const Region region = share(16);
  const Remote remote = peer.attach(region.handle()).value();
  EXPECT_EQ(finish(remote.exchange(8, 5)).value, 0);
  EXPECT_EQ(finish(remote.compare_exchange(8, 4, 9)).value, 5);
  EXPECT_EQ(finish(remote.compare_exchange(8, 5, 0)).value, 5);
  const auto count = [&](const Remote& counter) {
    for (int i = 0; i < 300; ++i) finish(counter.fetch_add(8, 1));
  };
  {
    const Remote own = far.connect(far.address())->attach(region.handle()).value();
    const std::jthread other([&] { count(own); });
    count(remote);
  }
  EXPECT_EQ(finish(remote.fetch_add(8, 0)).value, 600);
}

TEST_P(Messages, ANotificationOutlivesEveryWaitThatIsGivenUp) {
  const Data large = pattern(3 * MiB, 1);
  const Request first = peer.notify(large);
  const Request second = peer.notify(text("second"));
  // Each of these requests is dropped unanswered: before, during or after the notification's arrival.
  for (bool arrived = false; !arrived; far.progress()) arrived = far.notification().done();
  {
    // These take one each, and are dropped in the other order.
    const std::array both{far.notification(), far.notification()};
    for (const Request& request : both) {
      while (!request.done()) far.progress();
    }
  }
  EXPECT_TRUE(same(finish(far.notification()).bytes(), large));
  EXPECT_EQ(finish(far.peers().at(0).notification()).text(), "second");
  EXPECT_EQ(far.notification().wait(0s).code(), Errc::timed_out);
}

TEST_P(Messages, ThatAClosingPeerNeverTookFail) {
  const Data large = pattern(3 * MiB, 1);
  Request sent = peer.send(large, 1);
  finish(peer.send(text("after"), 2));
  finish(far.recv_message({2}));
  far.close();
  EXPECT_EQ(outcome(std::move(sent)), Errc::peer_lost);
}

static_assert(!std::is_constructible_v<ConstBuffer, decltype("literal")>);

TEST_P(Regions, FailOnceClosedAndSendNoNotification) {
  Region region = share(2 * MiB);
  const Remote remote = peer.attach(region.handle()).value();
  const Data local = pattern(2 * MiB, 1);
  region.close();
  EXPECT_EQ(outcome(remote.write(local, {}, text("never"))), Errc::bad_key);
  EXPECT_EQ(outcome(remote.write(local, {.sizes = 8}, text("never"))), Errc::bad_key);
  EXPECT_EQ(outcome(remote.fetch_add(0, 1)), Errc::bad_key);
  Result<Remote> late = peer.attach(region.handle());
  EXPECT_EQ(late ? outcome(late->fetch_add(0, 1)) : late.code(), Errc::bad_key);
  finish(peer.notify(text("first")));
  EXPECT_EQ(finish(far.notification()).text(), "first");
  EXPECT_TRUE(same(region.bytes(), Data(2 * MiB)));
}

TEST_P(Regions, LeaveTheBufferAloneOnceARequestIsDropped) {
  const Region region = share(16 * MiB);
  fill(region.bytes(), 1);
  settled(region);
  const Remote remote = peer.attach(region.handle()).value();
  Data local(16 * MiB);
  (void)remote.read(local);
  std::memset(local.data(), 0, local.size());
  Data again(16 * MiB);
  finish(remote.read(again));
  EXPECT_TRUE(same(again, region.bytes()));
  EXPECT_TRUE(same(local, Data(16 * MiB)));
}

TEST_P(Regions, OutliveTheirEndpoints) {
  const Region region = share(8);
  const Remote remote = peer.attach(region.handle()).value();
  Data local(8);
  far = {};
  EXPECT_EQ(outcome(remote.read(local)), Errc::peer_lost);
  near = {};
  EXPECT_EQ(outcome(remote.read(local)), Errc::canceled);
  EXPECT_EQ(region.bytes()[0], std::byte{0});
}

TEST(Endpoints, ExplainBadInput) {
  EXPECT_EQ(Endpoint::open({.listen = "seven"}).code(), Errc::invalid_argument);
  EXPECT_EQ(Endpoint::open({.settings = {{"lynx", "tcp"}}}).code(), Errc::invalid_argument);
  const Endpoint endpoint = Endpoint::open().value();
  for (const char* address : {"", "7000", "sennit:AAAA", "127.0.0.1:99999"})
    EXPECT_NE(endpoint.connect(address).code(), Errc::ok) << address;
  EXPECT_EQ(endpoint.allocate(0).code(), Errc::invalid_argument);
  EXPECT_EQ(endpoint.allocate(SIZE_MAX).code(), Errc::exhausted);
  EXPECT_EQ(outcome(Peer().send({})), Errc::invalid_argument);
  EXPECT_EQ(outcome(Remote().read({})), Errc::invalid_argument);

  const Peer self = endpoint.connect(endpoint.address()).value();
  const Region region = endpoint.allocate(8).value();
  Data handle(region.handle().begin(), region.handle().end());
  EXPECT_EQ(self.attach(std::span(handle).first(31)).code(), Errc::invalid_argument);
  handle[7] = std::byte{1};
  EXPECT_EQ(self.attach(handle).code(), Errc::version);
}

TEST(Endpoints, TellARestartedServerFromTheOldOne) {
  const std::string key = testing::TempDir() + "sennit-key-" + std::to_string(getpid());
  const Options client{.settings = {{"key_file", key}}};
  Options options = client;
  options.listen = "127.0.0.1:7000";
  const Endpoint near = Endpoint::open(client).value();
  Endpoint server = Endpoint::open(options).value();
  EXPECT_EQ(server.port(), 7000);
  EXPECT_EQ(Endpoint::open(options).code(), Errc::address_in_use);
  const Peer first = near.connect("127.0.0.1:7000").value();
  const Region stale = server.allocate(8).value();
  EXPECT_EQ(first.attach(stale.handle()).code(), Errc::ok);

  server.close();
  server = Endpoint::open(options).value();
  EXPECT_EQ(outcome(first.notification()), Errc::peer_lost);
  const Peer second = near.connect(server.address()).value();
  EXPECT_NE(first, second);
  EXPECT_EQ(second.attach(stale.handle()).code(), Errc::bad_key);
  EXPECT_EQ(second.attach(server.allocate(8)->handle()).code(), Errc::ok);
  unlink(key.c_str());
}

TEST(Endpoints, LetTheProgramInterruptAWait) {
  int asked = 0;
  const Endpoint endpoint = Endpoint::open({.interrupted = [&] { return ++asked == 2; }}).value();
  EXPECT_EQ(endpoint.notification().wait().code(), Errc::timed_out);
  EXPECT_EQ(asked, 2);
}

}  // namespace
}  // namespace sennit
