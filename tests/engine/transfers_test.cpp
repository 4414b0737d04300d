// Seeded runs of transfers over several regions, with their queries, mappings and notifications. A
// notification comes once for each transfer that succeeds, and never before its bytes have moved.
#include <gtest/gtest.h>

#include "engine/duo.hpp"

namespace sennit::sim {
namespace {

using engine::Direction;

class TransferRun {
 public:
  TransferRun(std::uint64_t seed, std::map<std::string, unsigned>& tally)
      : tally_(tally), duo_(seed, manner_of(seed)), random_(duo_.random) {
    for (std::size_t key = 0; key < targets_.size(); ++key) {
      Target& target = targets_[key];
      const bool mappable = duo_.near_end.traits().lends_descriptors && !random_.one_in(5);
      target.region = {key, target.memory.data(), region_size, 0, 3, {}, mappable ? &target.memory : nullptr};
      duo_.far.regions.add(target.region);
      target.remote = duo_.attach(target.region);
    }
  }

  void run() {
    for (std::size_t number = 0; number < most_transfers; ++number) prepare(number);
    for (Transfer& transfer : transfers_) {
      if (random_.one_in(3)) duo_.settle();
      post(transfer);
      for (std::size_t steps = random_.spread(30); steps > 1; --steps) step();
      disturb();
    }
    for (unsigned idle = 0; idle < 2;) idle = step() ? 0 : idle + 1;
    for (const Transfer& transfer : transfers_) check_outcome(transfer);
  }

 private:
  static constexpr std::size_t most_transfers = 6;
  static constexpr std::size_t share = 384 * KiB;  ///< Of each region, for each transfer.
  static constexpr std::size_t region_size = most_transfers * share;

  struct Target {
    memory::SharedRegion memory{region_size};
    memory::Region region;
    std::shared_ptr<engine::RemoteRegion> remote;
  };

  struct Transfer {
    std::uint64_t number = 0;
    Direction direction{};
    std::string local;
    std::vector<engine::BlockList> lists;
    std::optional<engine::Plan> plan;
    std::string_view notice;
    engine::OperationId id{};
    bool stopped = false;
    bool aborted = false;
    unsigned notified = 0;
  };

  static Manner manner_of(std::uint64_t seed) {
    Random random(seed);
    Manner manner = Manner::choose(random);
    manner.accesses = static_cast<Manner::Pulls>(random.below(4));
    manner.one_host = random.one_in(2);
    return manner;
  }

  void prepare(std::uint64_t number) {
    Transfer& transfer = transfers_.emplace_back();
    transfer.number = number;
    transfer.direction = random_.one_in(2) ? Direction::read : Direction::write;
    transfer.local = random_.noise(targets_.size() * share);
    transfer.notice = random_.noise(random_.among({0, 20, 20, 30 * KiB}));
    for (std::size_t key = 0; key < 1 + number % targets_.size(); ++key) {
      const std::size_t count = random_.among({1, 1, 7, 300});
      const std::size_t stride = random_.spread(share / count);
      random_.noise(share).copy(reinterpret_cast<char*>(targets_[key].memory.data()) + number * share, share);
      transfer.lists.push_back({std::as_writable_bytes(std::span(transfer.local)),
                                &targets_[key].remote,
                                count,
                                {nullptr, key * share, stride},
                                {nullptr, number * share, stride},
                                {nullptr, 1 + random_.below(stride), 0}});
    }
    transfer.plan.emplace(transfer.direction, transfer.lists, false);
  }

  void post(Transfer& transfer) {
    const engine::Notification notification{std::as_bytes(std::span(transfer.notice)), transfer.number};
    const engine::Request request{.peer = &duo_.to_far,
                                  .cookie = transfer.number,
                                  .options = engine::option::unordered,
                                  .id = &transfer.id};
    engine::RemoteAccess& access = duo_.near.engine.access();
    ++tally_[transfer.plan->copies() ? "a transfer by copies" : "a transfer by frames"];
    const bool single = transfer.lists.size() == 1 && transfer.lists[0].count == 1;
    EXPECT_EQ(single ? access.transfer(transfer.direction, request, transfer.lists[0], &notification)
                     : access.transfer(request, *transfer.plan, &notification),
              Errc::ok);
    const iovec room{inbox_[transfer.number].data(), inbox_[transfer.number].size()};
    duo_.far.engine.receiver().receive({.segments = {&room, 1},
                                        .size = room.iov_len,
                                        .tag = transfer.number,
                                        .space = wire::Space::notification});
  }

  void disturb() {
    Transfer& transfer = random_.pick(transfers_);
    if (random_.one_in(3) && duo_.near.engine.operations().find(transfer.id) != nullptr) {
      transfer.stopped = true;
      transfer.aborted = random_.one_in(2);
      transfer.aborted ? duo_.near.engine.operations().abort(transfer.id)
                       : void(duo_.near.engine.operations().cancel(transfer.id));
    } else if (random_.one_in(40)) {
      duo_.near_end.sever();
    } else if (random_.one_in(30) && !std::exchange(closed_, true)) {
      duo_.close(targets_[1].region);
    }
  }

  static bool has_moved(const Transfer& transfer, const std::array<Target, 2>& targets) {
    return std::ranges::all_of(transfer.lists, [&](const engine::BlockList& list) {
      for (std::size_t i = 0; i < list.count; ++i) {
        const std::byte* theirs = targets.at(list.region().key).memory.data() + list.remote_offsets[i];
        if (std::memcmp(&list.local[list.local_offsets[i]], theirs, list.sizes[i]) != 0) return false;
      }
      return true;
    });
  }

  bool step() {
    const bool worked = duo_.step();
    for (const engine::Completion& got : std::exchange(duo_.far.completions, {})) {
      if (got.error != Errc::ok) continue;
      Transfer& transfer = transfers_.at(got.tag);
      ++transfer.notified;
      EXPECT_TRUE(has_moved(transfer, targets_)) << "a notification came before its bytes";
      EXPECT_TRUE(std::string_view(inbox_[got.tag].data(), got.size) == transfer.notice);
    }
    return worked;
  }

  void check_outcome(const Transfer& transfer) {
    const auto& all = duo_.near.completions;
    ASSERT_EQ(std::ranges::count(all, transfer.number, &engine::Completion::cookie), 1);
    const engine::Completion& outcome = *std::ranges::find(all, transfer.number, &engine::Completion::cookie);
    const bool severed = duo_.near_end.severed();
    ++tally_[describe(outcome.error)];
    if (outcome.error == Errc::ok) {
      EXPECT_EQ(outcome.size, transfer.plan->size);
      EXPECT_TRUE(has_moved(transfer, targets_));
      EXPECT_TRUE(transfer.notified == 1 || severed) << "a notification is missing";
      return;
    }
    EXPECT_TRUE(outcome.error == Errc::canceled  ? transfer.stopped
                : outcome.error == Errc::bad_key ? closed_
                                                 : outcome.error == Errc::peer_lost && severed);
    EXPECT_TRUE(transfer.notified == 0 || transfer.aborted || severed) << "a failed transfer has notified";
  }

  std::map<std::string, unsigned>& tally_;
  std::array<Target, 2> targets_;
  std::deque<Transfer> transfers_;
  std::vector<std::string> inbox_{most_transfers, std::string(30 * KiB, '.')};
  bool closed_ = false;
  Duo duo_;
  Random& random_;
};

TEST(Transfers, NotifyOnceAndOnlyAfterTheirBytes) {
  std::map<std::string, unsigned> tally;
  for (std::uint64_t seed = 1; seed <= 200 && !HasFailure(); ++seed) {
    SCOPED_TRACE(fmt::format("seed {}", seed));
    TransferRun(seed, tally).run();
    EXPECT_EQ(failure(), "");
  }
  EXPECT_EQ(tally.size(), 6U) << "The seeds no longer reach both movers and all four outcomes.";
}

TEST(Transfers, KeepTheOrderThatTheyAskForWhicheverWayEachTakes) {
  using namespace engine::option;
  for (std::uint64_t seed = 1; seed <= 150 && !HasFailure(); ++seed) {
    Random choices(seed);
    Manner manner = Manner::choose(choices);
    manner.accesses = Manner::Pulls::fickle;
    Duo duo(seed, manner);
    std::string shadow(duo.random.noise(200 * KiB));
    std::string memory = shadow;
    const memory::Region region{1, reinterpret_cast<std::byte*>(memory.data()), memory.size(), 0, 3};
    duo.far.regions.add(region);
    std::deque<std::string> buffers;
    std::deque<std::string> expected;
    for (int count = 0; count < 20; ++count) {
      const bool writes = duo.random.one_in(2);
      const wire::Block block{1, duo.random.below(100), duo.random.spread(memory.size() - 100)};
      std::string& buffer = buffers.emplace_back(duo.random.noise(block.size));
      if (writes) shadow.replace(block.address, block.size, buffer);
      expected.push_back(shadow.substr(block.address, block.size));
      const iovec segment{buffer.data(), buffer.size()};
      const std::uint32_t options =
          after_writes | (writes ? after_reads : 0) | (duo.random.one_in(5) ? served : 0);
      duo.near.engine.access().transfer(
          writes ? Direction::write : Direction::read,
          {.peer = &duo.to_far, .segments = {&segment, 1}, .size = buffer.size(), .options = options},
          {&block, 1});
      for (std::size_t steps = duo.random.below(4); steps > 0; --steps) duo.step();
    }
    duo.settle();
    EXPECT_EQ(std::ranges::count(duo.near.completions, Errc::ok, &engine::Completion::error), 20)
        << "seed " << seed;
    EXPECT_TRUE(buffers == expected && memory == shadow) << "seed " << seed;
  }
  EXPECT_EQ(failure(), "");
}

}  // namespace
}  // namespace sennit::sim
