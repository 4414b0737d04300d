// The C interface: one transfer over many regions.
#include <algorithm>
#include <cstring>
#include <numeric>

#include "capi/c_support.hpp"

namespace sennit::test {
namespace {

using List = std::vector<std::uint64_t>;

constexpr std::size_t region_size = 1 << 20;

class CTransfers : public CPair {
 protected:
  struct Shared {
    std::string storage;
    sennit_region* region = nullptr;
    sennit_region_info info{.struct_size = sizeof info};
    sennit_remote* remote = nullptr;
  };

  ~CTransfers() override { unshare(); }

  void unshare() {
    for (Shared& one : shared) {
      sennit_remote_free(std::exchange(one.remote, nullptr));
      sennit_region_free(std::exchange(one.region, nullptr));
    }
  }

  /// The first `allocated` of the regions are allocated, and the others registered.
  void share(std::size_t allocated, sennit_timeout timeout = patience) {
    unshare();
    for (std::size_t i = 0; i < shared.size(); ++i) {
      Shared& one = shared[i];
      one.storage.resize(region_size);
      ASSERT_OK(i < allocated ? sennit_allocate(far, region_size, SENNIT_HOST, 0, &one.region)
                              : sennit_register(far, one.storage.data(), region_size, 0, &one.region));
      ASSERT_OK(sennit_region_query(one.region, &one.info));
      noise(region_size, i).copy(static_cast<char*>(one.info.memory), region_size);
      sennit_progress(far);
      ASSERT_OK(sennit_attach(near, peer, one.info.handle, one.info.handle_size, timeout, &one.remote));
    }
  }

  /// A call to the far end shows this thread what that end's thread has written.
  std::string contents(std::size_t index) {
    sennit_progress(far);
    return {static_cast<const char*>(shared[index].info.memory), region_size};
  }

  [[nodiscard]] sennit_blocks pages(std::size_t index, std::string& local, std::size_t count,
                                    std::uint64_t size) const {
    return {sizeof(sennit_blocks), local.data(),     local.size(),   shared[index].remote, count,
            {.stride = size},      {.stride = size}, {.first = size}};
  }

  void expect_one_notification(std::uint64_t tag) {
    Request request;
    ASSERT_OK(sennit_recv_notification(far, nullptr, 0, SENNIT_ANY_TAG, &request));
    ASSERT_OK(request.wait());
    EXPECT_EQ(request.tag, tag);
    expect_no_notification();
  }

  void expect_no_notification() {
    arrive();
    Request request;
    ASSERT_OK(sennit_recv_notification(far, nullptr, 0, SENNIT_ANY_TAG, &request));
    EXPECT_EQ(sennit_test(&request), SENNIT_PENDING);
  }

  /// Moves shuffled pages of each region, and every other page of a local buffer for each.
  void check_pages(sennit_direction direction, std::uint64_t page, bool prepared) {
    const std::size_t count = region_size / page / 2;
    List table(2 * count - 1);
    std::iota(table.begin(), table.end(), 0);
    std::ranges::shuffle(table, std::mt19937_64(page));
    std::array<std::string, 3> local;
    std::array<std::string, 3> expected_local;
    std::array<std::string, 3> expected_remote;
    std::array<sennit_blocks, 3> lists{};
    for (std::size_t i = 0; i < lists.size(); ++i) {
      expected_local[i] = local[i] = noise(region_size, page + i + 10);
      expected_remote[i] = noise(region_size, i);
      lists[i] = pages(i, local[i], count, page);
      lists[i].local_offsets.stride = i == 1 ? page : 2 * page;
      lists[i].remote_offsets = {i == 2 ? nullptr : table.data(), i, page};
      for (std::size_t block = 0; block < count; ++block) {
        char* here = &expected_local[i][block * lists[i].local_offsets.stride];
        char* there = &expected_remote[i][i + page * (i == 2 ? block : table[block])];
        direction == SENNIT_READ ? std::memcpy(here, there, page) : std::memcpy(there, here, page);
      }
    }
    const sennit_notice notice{"moved", 5, page};
    Request request;
    if (prepared) {
      sennit_transfer* transfer = nullptr;
      ASSERT_OK(sennit_prepare(direction, lists.data(), lists.size(), &transfer));
      EXPECT_EQ(sennit_transfer_size(transfer), 3 * count * page);
      arrive();
      ASSERT_TRUE(
          soon([&] { return !on_shm() || !all_allocated || sennit_remote_mapped(shared[2].remote); }));
      ASSERT_OK(sennit_transfer_post(transfer, &notice, &request));
      sennit_transfer_free(transfer);
    } else {
      ASSERT_OK(sennit_move(direction, lists.data(), lists.size(), &notice, &request));
    }
    std::ranges::fill(table, 0);
    for (Shared& one : shared) sennit_remote_free(std::exchange(one.remote, nullptr));
    ASSERT_OK(request.wait());
    EXPECT_EQ(request.size, 3 * count * page);
    expect_one_notification(page);
    for (std::size_t i = 0; i < lists.size(); ++i) {
      EXPECT_TRUE(local[i] == expected_local[i]) << i;
      EXPECT_TRUE(contents(i) == expected_remote[i]) << i;
    }
  }

  std::array<Shared, 3> shared;
  bool all_allocated = false;
};
ON_EACH_LINK(CTransfers);

TEST_P(CTransfers, OnlyAShortBlockOnThisHostMovesWithNoRequest) {
  share(1);
  const auto try_move = [](sennit_direction direction, sennit_blocks blocks) {
    return sennit_try_move(direction, &blocks);
  };
  // The first region is mapped, and the second is not.
  for (const std::size_t index : {0, 1}) {
    std::string local(region_size, '.');
    EXPECT_EQ(try_move(SENNIT_READ, pages(index, local, 2, 8)), SENNIT_AGAIN);
    EXPECT_EQ(try_move(SENNIT_READ, pages(index, local, 1, region_size + 1)), SENNIT_AGAIN);
    EXPECT_EQ(try_move(SENNIT_WRITE, pages(index, local, 1, 4)), on_shm() ? SENNIT_OK : SENNIT_AGAIN);
    EXPECT_EQ(local.find_first_not_of('.'), std::string::npos);
    if (!on_shm()) continue;
    EXPECT_OK(try_move(SENNIT_READ, pages(index, local, 1, 8)));
    EXPECT_EQ(local.substr(0, 9), "...." + noise(8, index).substr(4) + ".");
    sennit_region_close(shared[index].region);
    EXPECT_EQ(try_move(SENNIT_READ, pages(index, local, 1, 8)), SENNIT_AGAIN);
    EXPECT_EQ(try_move(SENNIT_WRITE, pages(index, local, 1, 8)), SENNIT_AGAIN);
  }
}

TEST_P(CTransfers, ATargetServesOnRequestUnlessItsRegionIsMapped) {
  share(1);
  arrive();
  Request event;
  ASSERT_OK(sennit_next_event(far, &event));
  ASSERT_OK(event.wait());
  const auto served = [&] {
    sennit_peer_info info{.struct_size = sizeof info};
    EXPECT_OK(sennit_peer_query(far, event.peer, &info));
    return info.bytes_received + info.bytes_sent;
  };
  for (const std::size_t index : {0, 1}) {
    for (const std::size_t count : {1, 3000}) {
      for (const std::uint32_t flags : {0U, unsigned{SENNIT_SERVED}}) {
        std::string sent = noise(8 * count, count + flags), back(8 * count, 0);
        const std::uint64_t before = served();
        for (const sennit_direction direction : {SENNIT_WRITE, SENNIT_READ}) {
          sennit_blocks blocks = pages(index, direction == SENNIT_WRITE ? sent : back, count, 8);
          blocks.remote_offsets.stride = 16;
          Request request(flags);
          ASSERT_OK(sennit_move(direction, &blocks, 1, nullptr, &request));
          ASSERT_OK(request.wait());
        }
        EXPECT_TRUE(back == sent);
        EXPECT_EQ(served() - before, !on_shm() || (flags != 0 && index == 1) ? 16 * count : 0);
      }
    }
  }
}

TEST_P(CTransfers, ListsAndStridesOverManyRegionsMoveTheRightBytes) {
  for (const std::size_t allocated : {0, 2, 3}) {
    all_allocated = allocated == shared.size();
    for (const sennit_direction direction : {SENNIT_READ, SENNIT_WRITE}) {
      for (const std::uint64_t page : {100, 65536}) {
        for (const bool prepared : {false, true}) {
          SCOPED_TRACE(testing::Message() << allocated << ' ' << direction << ' ' << page << ' ' << prepared);
          share(allocated);
          EXPECT_EQ(sennit_remote_mapped(shared[0].remote), on_shm() && allocated > 0);
          check_pages(direction, page, prepared);
        }
      }
    }
  }
}

TEST_P(CTransfers, ATransferThatWasPreparedBeforeTheMappingCameUsesIt) {
  if (!on_shm()) GTEST_SKIP() << "only peers on one host map regions";
  all_allocated = true;
  for (const sennit_direction direction : {SENNIT_READ, SENNIT_WRITE}) {
    share(3, 0);
    sennit_peer_info before{.struct_size = sizeof before};
    sennit_peer_info after = before;
    ASSERT_OK(sennit_peer_query(near, peer, &before));
    check_pages(direction, 100, true);
    ASSERT_OK(sennit_peer_query(near, peer, &after));
    EXPECT_EQ(after.direct_bytes - before.direct_bytes, 3 * (region_size / 200) * 100);
  }
}

TEST_P(CTransfers, ATransferOfNothingStillNotifies) {
  for (const std::size_t allocated : {0, 3}) {
    share(allocated);
    std::string local;
    for (const std::size_t count : {0, 1, 2}) {
      const sennit_blocks blocks = pages(0, local, count, 0);
      const sennit_notice notice{nullptr, 0, count};
      Request request;
      ASSERT_OK(sennit_move(SENNIT_WRITE, &blocks, 1, &notice, &request));
      ASSERT_OK(request.wait());
      expect_one_notification(count);
    }
  }
}

TEST_P(CTransfers, OneClosedRegionFailsTheWholeAndSendsNoNotification) {
  for (const std::size_t allocated : {0, 3}) {
    share(allocated);
    std::string local = noise(region_size, 9);
    const std::array lists{pages(0, local, 8, 4096), pages(1, local, 8, 4096), pages(2, local, 8, 4096)};
    sennit_region_close(shared[1].region);
    const sennit_notice notice{};
    Request request;
    ASSERT_OK(sennit_move(SENNIT_WRITE, lists.data(), lists.size(), &notice, &request));
    EXPECT_EQ(request.wait(), SENNIT_BAD_KEY);
    expect_no_notification();
    EXPECT_TRUE(contents(1) == noise(region_size, 1));
  }
}

TEST_P(CTransfers, NumbersThatOverflowOrLeaveTheRegionAreRefused) {
  share(3);
  std::string local(4096, 0);
  const List huge{0, std::uint64_t{1} << 63};
  Request request;
  for (const sennit_numbers offsets :
       {sennit_numbers{huge.data(), 0, 2}, sennit_numbers{nullptr, 8, UINT64_MAX},
        sennit_numbers{nullptr, 0, region_size - 7}}) {
    sennit_blocks blocks = pages(0, local, 2, 8);
    blocks.remote_offsets = offsets;
    EXPECT_EQ(sennit_move(SENNIT_READ, &blocks, 1, nullptr, &request), SENNIT_OUT_OF_RANGE);
    EXPECT_TRUE(error_says("block 1")) << sennit_last_error();
  }
  EXPECT_EQ(local, std::string(4096, 0));
}

TEST_P(CTransfers, ListsOfALaterReleaseAreSteppedThroughByTheirSize) {
  share(0);
  struct Later {
    sennit_blocks known;
    std::uint64_t more;
  };
  std::array<std::string, 2> local{std::string(8, 0), std::string(8, 0)};
  std::array lists{Later{pages(0, local[0], 1, 8)}, Later{pages(1, local[1], 1, 8)}};
  for (Later& list : lists) list.known.struct_size = sizeof list;
  Request request;
  ASSERT_OK(sennit_move(SENNIT_READ, &lists[0].known, 2, nullptr, &request));
  ASSERT_OK(request.wait());
  EXPECT_EQ(local[1], noise(8, 1));
  lists[1].more = 1;
  EXPECT_EQ(sennit_move(SENNIT_READ, &lists[0].known, 2, nullptr, &request), SENNIT_UNSUPPORTED);
}

TEST_P(CTransfers, OverlapAcrossListsIsRefusedExactlyWhenAByteHasTwoSources) {
  share(2);
  std::string local(region_size, 0);
  std::array<int, 2> verdicts{};
  for (unsigned seed = 0; seed < 4000; ++seed) {
    std::mt19937_64 random(seed);
    const sennit_direction direction = seed % 2 == 0 ? SENNIT_READ : SENNIT_WRITE;
    const std::uint64_t unit = std::array{1, 3, 64}[random() % 3];
    const std::uint64_t slots = std::array{16, 100, 4000}[random() % 3];
    const std::uint64_t longest = std::array{1, 4, 100}[random() % 3];
    std::vector<sennit_blocks> lists(1 + random() % 4);
    std::vector<std::array<List, 2>> numbers(lists.size());
    std::vector<std::array<std::uint64_t, 3>> ranges;
    for (std::size_t i = 0; i < lists.size(); ++i) {
      auto& [offsets, sizes] = numbers[i];
      const std::uint64_t target = random() % 2;
      const std::uint64_t base = direction == SENNIT_READ ? random() % slots * unit : 0;
      for (std::uint64_t left = random() % 6; left > 0; --left) {
        offsets.push_back(random() % slots * unit);
        sizes.push_back(random() % (longest + 1) * unit);
        ranges.push_back({direction == SENNIT_READ ? 0 : target, base + offsets.back(), sizes.back()});
      }
      lists[i] = {sizeof(sennit_blocks), &local[base], (slots + longest) * unit, shared[target].remote,
                  sizes.size()};
      (direction == SENNIT_READ ? lists[i].local_offsets : lists[i].remote_offsets).list = offsets.data();
      lists[i].sizes.list = sizes.data();
    }
    bool overlap = false;
    for (const auto& one : ranges) {
      for (const auto& other : ranges) {
        overlap |= &one != &other && one[0] == other[0] &&
                   std::max(one[1], other[1]) < std::min(one[1] + one[2], other[1] + other[2]);
      }
    }
    sennit_transfer* transfer = nullptr;
    ASSERT_EQ(sennit_prepare(direction, lists.data(), lists.size(), &transfer),
              overlap ? SENNIT_INVALID_ARGUMENT : SENNIT_OK)
        << seed;
    sennit_transfer_free(transfer);
    ++verdicts[overlap ? 1 : 0];
  }
  EXPECT_GT(std::ranges::min(verdicts), 1000);
}

}  // namespace
}  // namespace sennit::test
