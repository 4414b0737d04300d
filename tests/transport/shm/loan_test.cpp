// Loans of payload, and the choice of when to ask for them, on a clock that the test drives.
#include <gtest/gtest.h>
#include <sys/socket.h>
#include <unistd.h>

#include "transport/shm/samplers.hpp"

namespace sennit::transport::shm {
namespace {

using namespace std::chrono_literals;
using Outcome = Lender::Outcome;

class Lending : public testing::Test {
 protected:
  void SetUp() override { ASSERT_EQ(socketpair(AF_UNIX, SOCK_STREAM, 0, sockets.data()), 0); }
  void TearDown() override {
    for (const int socket : sockets) close(socket);
  }

  bool take(const Loan& loan, std::size_t size) {
    Attach attach(*control, *control, sockets[0], {.process = getpid(), .ours = true});
    const iovec into{room.data(), size};
    return take_loan(*control, attach, loan, {&into, 1});
  }
  Loan open() { return lender.open({bytes.data(), bytes.size()}, now); }

  std::unique_ptr<Control> control = std::make_unique<Control>();
  Lender lender{*control};
  std::array<int, 2> sockets{};
  std::string bytes = std::string(20'000, 'x');
  std::string room = std::string(20'000, '.');
  os::Time now = os::Time() + 1s;
};

TEST_F(Lending, ATakenLoanStaysTaken) {
  const Loan loan = open();
  EXPECT_EQ(lender.check(now), Outcome::waiting);
  EXPECT_TRUE(take(loan, room.size()));
  EXPECT_EQ(room, bytes);
  lender.end();
  EXPECT_EQ(lender.check(now + 1s), Outcome::taken);
  EXPECT_FALSE(lender.is_open());
}

TEST_F(Lending, NobodyTakesALoanThatHasEndedOrExpired) {
  const Loan ended = open();
  lender.end();
  EXPECT_FALSE(take(ended, room.size()));
  EXPECT_EQ(lender.check(now), Outcome::returned);
  const Loan expired = open();
  EXPECT_EQ(lender.check(now + 1ms), Outcome::returned);
  open();
  EXPECT_FALSE(take(expired, room.size()));
  EXPECT_EQ(lender.check(now), Outcome::waiting) << "an old frame must not touch the next loan";
  EXPECT_EQ(room, std::string(room.size(), '.'));
}

TEST_F(Lending, ALoanComesBackIfItDoesNotFitOrItsWriterHasGone) {
  EXPECT_FALSE(take(open(), room.size() - 1));
  EXPECT_EQ(lender.check(now), Outcome::returned);
  shutdown(sockets[1], SHUT_RDWR);
  EXPECT_FALSE(take(open(), room.size()));
}

using Pulling = Lending;

TEST_F(Pulling, ASmallPullPassesAHugeOneButDoesNotStarveIt) {
  const auto other = std::make_unique<Control>();
  const Attach::Rights rights{getpid(), true, true};
  Attach source(*other, *control, sockets[0], rights);
  Attach sink(*control, *other, sockets[0], rights);
  const auto pull = [&](transport::PullId id, std::string& from, std::string& into) {
    std::array<std::byte, wire::max_ticket> space{};
    MutableBytes ticket(space);
    const std::array<iovec, 2> ends{{{from.data(), from.size()}, {into.data(), into.size()}}};
    const auto exposure = source.expose({.segments = std::span(ends).first(1), .size = from.size()}, ticket);
    EXPECT_TRUE(sink.pull(id, ticket, {.segments = std::span(ends).last(1), .size = into.size()}));
    return exposure.value();
  };
  constexpr transport::PullId huge{1};
  constexpr transport::PullId small{2};
  std::string huge_bytes(32 * MiB, 'h');
  std::string huge_room(32 * MiB, '.');
  pull(huge, huge_bytes, huge_room);
  transport::ExposureId exposure = pull(small, bytes, room);
  unsigned small_ones = 0;
  for (Attach::Step step; step.ended != huge; step = sink.advance()) {
    if (step.ended != small) continue;
    ASSERT_LT(++small_ones, 100U);
    source.withdraw(exposure);
    exposure = pull(small, bytes, room);
  }
  EXPECT_GT(small_ones, 30U);
  EXPECT_EQ(room, bytes);
  EXPECT_TRUE(huge_room == huge_bytes);
}

class ChoosingLoans : public testing::Test {
 protected:
  static constexpr unsigned size_class = loan_class(64 * KiB);

  using Paces = std::array<std::chrono::microseconds, way_count>;

  /// How many payloads come by `counted`, when they come that far apart by the ring, lent and streamed.
  unsigned count_of_many(Way counted, const Paces& paces, unsigned many = 10'000) {
    unsigned count = 0;
    for (unsigned i = 0; i < many; ++i) {
      Way way = way_in(chooser.wanted(), size_class);
      if (way == Way::attach && loans_fail) {
        chooser.note_failure(size_class);
        way = Way::ring;
      } else {
        chooser.note(size_class, way, now);
      }
      now += paces[static_cast<unsigned>(way)];
      count += way == counted ? 1 : 0;
    }
    return count;
  }
  unsigned lent_of_many(std::chrono::microseconds lent, std::chrono::microseconds by_ring,
                        unsigned many = 10'000) {
    return count_of_many(Way::attach, {by_ring, lent, by_ring}, many);
  }

  bool loans_fail = false;
  PaceSampler chooser;
  os::Time now = os::Time() + 1s;
};

TEST_F(ChoosingLoans, FollowsTheFasterWayWhenThatChanges) {
  EXPECT_LT(lent_of_many(15us, 8us), 100U);
  EXPECT_GT(lent_of_many(20us, 60us), 9800U);
  EXPECT_LT(lent_of_many(110us, 90us), 300U);
}

TEST_F(ChoosingLoans, StreamsOnlyWhileThatIsFastest) {
  EXPECT_GT(count_of_many(Way::ring, {3us, 11us, 7us}), 9800U);
  EXPECT_GT(count_of_many(Way::streamed, {13us, 11us, 7us}), 9700U);
  EXPECT_GT(count_of_many(Way::ring, {3us, 11us, 7us}, 100'000), 90'000U);
}

TEST_F(ChoosingLoans, KeepsToAForcedWay) {
  for (const Way way : {Way::ring, Way::attach, Way::streamed}) {
    chooser = PaceSampler(way);
    EXPECT_EQ(count_of_many(way, {13us, 11us, 7us}), 10'000U);
  }
}

TEST_F(ChoosingLoans, StreamsEvenIfEveryLoanFails) {
  loans_fail = true;
  EXPECT_GT(count_of_many(Way::streamed, {13us, 1us, 7us}), 9800U);
}

TEST_F(ChoosingLoans, LeavesAProgramThatComputesWithTheRing) { EXPECT_EQ(lent_of_many(500us, 1000us), 0U); }

TEST_F(ChoosingLoans, ForgivesATrialThatMetAPause) {
  EXPECT_LT(lent_of_many(100ms, 60us, 100), 10U);
  EXPECT_GT(lent_of_many(20us, 60us), 5000U);
}

TEST_F(ChoosingLoans, EarnsNoTrialByPausing) {
  unsigned lent = 0;
  for (int burst = 0; burst < 100; ++burst, now += 1s) lent += lent_of_many(15us, 8us, 100);
  EXPECT_LT(lent, 100U);
}

TEST_F(ChoosingLoans, StopsAskingAfterAFailure) {
  lent_of_many(20us, 60us);
  chooser.note_failure(size_class);
  EXPECT_EQ(chooser.wanted(), 0U);
}

class ChoosingForBursts : public testing::Test {
 protected:
  /// The share that is streamed, when messages of 4 KiB come that far apart, with an answer after each burst.
  double share_streamed(std::chrono::nanoseconds by_ring, std::chrono::nanoseconds streamed,
                        unsigned burst = 64) {
    constexpr unsigned many = 500'000;
    unsigned count = 0;
    for (unsigned i = 0; i < many; ++i) {
      if (i % burst == 0) ++answers, now += 1ms;
      const Way way = i % burst < 4 ? Way::ring : way_in(chooser.wanted(), 0);  // As a writer does.
      now += way == Way::ring ? by_ring : streamed;
      if (chooser.arrived(way, 4 * KiB, answers)) chooser.mark(now), ++clock_reads;
      count += way == Way::streamed ? 1 : 0;
    }
    return double(count) / many;
  }

  BurstSampler chooser;
  std::uint64_t answers = 0;
  unsigned clock_reads = 0;
  os::Time now = os::Time() + 1s;
};

TEST_F(ChoosingForBursts, StreamsOnlyWhileThatIsFaster) {
  EXPECT_LT(share_streamed(220ns, 420ns), 0.02);
  EXPECT_GT(share_streamed(950ns, 620ns), 0.9);
  EXPECT_LT(share_streamed(220ns, 420ns), 0.1) << "only the next trial tells of this change";
}

TEST_F(ChoosingForBursts, LeavesASlowProgramWithTheRing) { EXPECT_LT(share_streamed(90us, 50us), 0.1); }

TEST_F(ChoosingForBursts, LeavesBurstsThatCannotBeTimedWithTheRing) {
  for (const unsigned burst : {8, 19, 21}) {
    share_streamed(950ns, 620ns);
    EXPECT_LT(share_streamed(220ns, 420ns, burst), 0.02) << burst;
  }
}

TEST_F(ChoosingForBursts, DoesNotTimeMessagesThatAreAnswered) {
  EXPECT_EQ(share_streamed(950ns, 620ns, 1), 0);
  EXPECT_EQ(clock_reads, 0U);
}

}  // namespace
}  // namespace sennit::transport::shm
