// Whole KV caches: what a long list costs in calls of the driver, and when peers map and unmap.
#include "memory/gpu/cache.hpp"

#include <climits>

#include "memory/gpu/routes.hpp"

namespace sennit::test::gpu {
namespace {

constexpr Shape layers{80, 1250, 64, 1250 * 256};
constexpr Shape expandable{4, 25'000, 64, 100 * MiB, Flavour::shareable_virtual};
constexpr Shape few{3, 400, 64, 5 * MiB};

const Route strictly = with(across_processes, "strict", "on");

/// The first rank reads or writes the list. Returns the calls that both ranks made of the driver meanwhile.
long move_list(Rank& rank, Kind vendor, const Cache& cache, bool writes, unsigned seed) {
  const std::size_t step = cache.remote.size() > 10'000 ? 97 : 1;
  cache.fill(rank.first, rank.first == writes ? seed : seed + 1, step);
  rank.meet();
  long calls = -get(vendor, "calls");
  rank.meet();
  if (rank.first)
    rank->complete(writes ? rank->write(cache.local, cache.remote) : rank->read(cache.local, cache.remote));
  // The target has heard of a read's end once this has reached it.
  rank->complete(rank.first ? rank->send({nullptr, 0}) : rank->receive({nullptr, 0}));
  calls += get(vendor, "calls");
  calls += std::stol(rank.meet(std::to_string(calls)));
  EXPECT_TRUE(cache.holds(rank.first, seed, step));
  return calls;
}

void expect_few_calls(Kind vendor, const Shape& shape, bool local_is_registered, long mappings) {
  on_route(strictly, {vendor}, [&](Rank& rank) {
    const Cache cache(rank, vendor, shape, !rank.first || local_is_registered);
    const long modules = get(vendor, "modules_loaded");
    for (const bool writes : {false, true}) {
      move_list(rank, vendor, cache, writes, 1);
      EXPECT_TRUE(!local_is_registered || get(vendor, "modules_loaded") == modules) << "on the data path";
      const long made = get(vendor, "mappings_made");
      EXPECT_TRUE(real() || made == (writes || rank.first ? mappings : 0)) << made;
      // A rank that loses its processor for long splits a batch, so a pass is given a few tries.
      long calls = LONG_MAX;
      for (unsigned pass = 0; pass < 4 && calls >= 500; ++pass)
        calls = move_list(rank, vendor, cache, writes, 3 + 2 * pass);
      EXPECT_LT(calls, 500) << (writes ? "to write" : "to read");
      EXPECT_EQ(get(vendor, "mappings_made"), made);
    }
    EXPECT_EQ(rank->bytes_by(Path::staged), 0U);
  });
}

/// Both ranks make progress until the double's counter has that value in the rank that `looks`.
void await_count(Rank& rank, bool looks, Kind vendor, const char* counter, long value) {
  while (looks && !real() && get(vendor, counter) != value) rank->progress();
  rank.meet();
}

class Caches : public Passing {};
INSTANTIATE_TEST_SUITE_P(Gpu, Caches, testing::ValuesIn(vendors()), EachVendor::label);
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(Caches);

TEST_P(Caches, OfEightyTensorsMoveInFewCalls) {
  for (const bool registered : {true, false}) expect_few_calls(vendor, layers, registered, 80);
}

TEST(Cuda, ACacheOfTwoHundredHandlesMovesInFewCalls) { expect_few_calls(Kind::cuda, expandable, true, 200); }

TEST_P(Caches, MoveByWhateverTheDriverHas) {
  NEEDS_THE_DOUBLE();
  for (const bool batch : {true, false}) {
    for (const Route& route : {strictly, windowed}) {
      on_route(route, {vendor}, [&](Rank& rank) {
        set(vendor, "jit", 0);
        set(vendor, "batch", batch ? 1 : 0);
        // More copies than ROCm has signals.
        const Cache cache(rank, vendor, {3, 1600, 64, MiB}, true);
        for (const bool writes : {false, true}) move_list(rank, vendor, cache, writes, writes ? 1 : 3);
        EXPECT_TRUE(batch || get(vendor, "batches") == 0);
      });
    }
  }
}

TEST_P(Caches, MoveWhenTheirBlocksAreCutDifferentlyAtTheTwoEnds) {
  for (const Route& route : {strictly, within_a_process}) {
    on_route(route, {vendor}, [&](Rank& rank) {
      const Memory mine(vendor, 12 * MiB);
      mine.fill(rank.first ? 1 : 2, mine.size());
      rank->enrol(mine.data(), mine.size());
      std::vector<iovec> segments;
      std::vector<wire::Block> blocks;
      // One is too large for a list, one takes several steps of the kernel, and the others are small.
      for (std::size_t at = 0, size = 5 * MiB; at < mine.size();
           at += size, size = at == 5 * MiB ? 200 * KiB : 3001)
        blocks.push_back({1, at, std::min(size, mine.size() - at)});
      for (std::size_t at = 0, size = 6 * MiB; at < mine.size(); at += size, size = 6002)
        segments.push_back({mine.data() + at, std::min(size, mine.size() - at)});
      rank.meet();
      if (rank.first) rank->complete(rank->read(segments, blocks));
      rank.meet();
      EXPECT_TRUE(mine.holds(2, mine.size()));
    });
  }
}

TEST_P(Caches, AreGatheredForStagingInFewCalls) {
  for (const Route& route : {windowed, over_tcp}) {
    on_route(route, {vendor}, [&](Rank& rank) {
      const Cache cache(rank, vendor, {4, 2560, 64, MiB}, true);
      for (const bool writes : {false, true}) {
        move_list(rank, vendor, cache, writes, 1);
        EXPECT_LT(move_list(rank, vendor, cache, writes, 3), cache.remote.size() / 4);
      }
    });
  }
}

TEST_P(Caches, MoveBetweenTwoGpus) {
  if (device_count(vendor) < 2) GTEST_SKIP() << "needs two GPUs";
  for (const Flavour flavour : {Flavour::plain, Flavour::shareable_virtual}) {
    for (const Route& route : {across_processes, within_a_process}) {
      if (vendor != Kind::cuda && flavour != Flavour::plain) continue;
      on_route(route, {vendor}, [&](Rank& rank) {
        Shape shape = few;
        shape.flavour = flavour;
        const Cache cache(rank, vendor, shape, true, rank.first ? 0 : 1);
        move_list(rank, vendor, cache, true, 1);
        move_list(rank, vendor, cache, false, 3);
        EXPECT_TRUE(real() || rank->bytes_by(route.best()) == 2 * shape.bytes());
        // Or the copies from all peers would queue for one engine of the reader's.
        EXPECT_TRUE(real() || vendor != Kind::rocm || !rank.first || get(vendor, "copying_device") == 1);
      });
    }
  }
}

TEST(Cuda, SharesMemoryWithAFabricHandle) {
  NEEDS_THE_DOUBLE();
  for (const bool imex : {true, false}) {
    on_route(across_processes, {Kind::cuda}, [&](Rank& rank) {
      set(Kind::cuda, "imex", imex ? 1 : 0);
      Shape shape = few;
      shape.flavour = Flavour::fabric_virtual;
      const Cache cache(rank, Kind::cuda, shape, true);
      testing::internal::CaptureStderr();
      move_list(rank, Kind::cuda, cache, false, 1);
      const std::string printed = testing::internal::GetCapturedStderr();
      EXPECT_EQ(rank->bytes_by(imex ? Path::ipc : Path::staged), shape.bytes());
      EXPECT_TRUE(imex || !rank.first || mentions(printed, "IMEX channel"));
    });
  }
}

TEST_P(Caches, AreUnmappedWhenTheirLastRegionCloses) {
  for (const Flavour flavour : {Flavour::plain, Flavour::shareable_virtual}) {
    if (vendor != Kind::cuda && flavour != Flavour::plain) continue;
    on_route(strictly, {vendor}, [&](Rank& rank) {
      // Two tensors of one allocation, which in virtual memory have a handle in common.
      const Memory mine(vendor, 6 * MiB, 0, flavour);
      const std::array regions{&rank->enrol(mine.data(), 3 * MiB),
                               &rank->enrol(mine.data() + 3 * MiB, 3 * MiB)};
      const auto read = [&](std::uint64_t key) {
        mine.fill(rank.first ? 0 : key, 3 * MiB, (key - 1) * 3 * MiB);
        rank.meet();
        if (rank.first) rank->complete(rank->read({mine.data(), 3 * MiB}, {{key, 0, 3 * MiB}}));
        EXPECT_TRUE(!rank.first || mine.holds(key, 3 * MiB));
        rank.meet();
      };
      const bool plain = flavour == Flavour::plain;
      read(1);
      read(2);
      rank->withdraw(*regions[0]);
      read(2);
      await_count(rank, rank.first, vendor, "mappings", plain ? 1 : 2);
      EXPECT_TRUE(real() || !rank.first || get(vendor, "mappings_made") == (plain ? 1 : 4));
      rank->withdraw(*regions[1]);
      await_count(rank, rank.first, vendor, "mappings", 0);
    });
  }
}

TEST_P(Caches, MemoryThatWasNeverRegisteredIsUnmappedOnceItIsFreed) {
  NEEDS_THE_DOUBLE();
  on_route(strictly, {vendor}, [&](Rank& rank) {
    const Memory kept(vendor, MiB);
    pass(rank, kept, 1);
    pass(rank, Memory(vendor, MiB), 1);
    await_count(rank, !rank.first, vendor, "mappings", 1);
    pass(rank, kept, 3);
    EXPECT_EQ(get(vendor, "mappings_made"), rank.first ? 0 : 2);
  });
}

TEST_P(Caches, SennitsOwnMemoryIsFreedOnlyOncePeersHaveUnmappedIt) {
  on_route(strictly, {vendor}, [&](Rank& rank) {
    memory::DeviceMemory mine(vendor, 0, MiB);
    const memory::Region& region = rank->enrol(mine.data(), MiB);
    rank.meet();
    if (rank.first) rank->complete(rank->read({mine.data(), MiB}, {{1, 0, MiB}}));
    rank->complete(rank.first ? rank->send({nullptr, 0}) : rank->receive({nullptr, 0}));
    // Inside the lock, so that the reader cannot unmap meanwhile.
    if (rank.first) {
      rank->with_engine([&](auto&) {
        rank.partner.say();
        rank.partner.hear();
      });
    } else {
      rank.partner.hear();
      rank->withdraw(region);
      rank->with_engine([&](auto& engine) { engine.devices().dispose(std::move(mine)); });
      EXPECT_EQ(get(vendor, "freed"), 0);
      rank.partner.say();
    }
    await_count(rank, !rank.first, vendor, "freed", 1);
    EXPECT_EQ(get(vendor, "freed_while_mapped"), 0);
    if (rank.first) rank->withdraw(region);
  });
}

TEST_P(Caches, AStaleMappingOfAnotherEndpointIsNotInTheWay) {
  on_route(strictly, {vendor}, [&](Rank& rank) {
    Settings settings{.links = {"shm"}};
    settings.strict = true;
    pass(rank, Memory(vendor, MiB), 1);
    Rank other(rank.partner, settings);
    pass(other, Memory(vendor, MiB), 3);
    other.meet();
  });
}

TEST(Rocm, AnOwnerThatDoesNotAnswerIsWaitedForOnceAndHoldsUpNoOtherEndpoint) {
  NEEDS_THE_DOUBLE();
  constexpr Kind rocm = Kind::rocm;
  on_route(across_processes, {rocm}, [&](Rank& rank) {
    set(rocm, "attach_milliseconds", 2100);
    set(rocm, "fail_hsa_amd_ipc_memory_attach", -1);
    const Cache cache(rank, rocm, few, true);
    std::atomic<bool> locked = false;
    const std::jthread other([&](const std::stop_token& stop) {
      // The double counts the call only after its delay.
      for (int tries = 0; !stop.stop_requested() && tries < 10; ++tries) usleep(100'000);
      const auto lock = memory::lock_pulls();
      locked = get(rocm, "hsa_amd_ipc_memory_attach") == 0;
    });
    move_list(rank, rocm, cache, false, 1);
    EXPECT_TRUE(!rank.first || (locked && get(rocm, "hsa_amd_ipc_memory_attach") == 1));
  });
}

TEST(Cuda, VirtualMemoryWithAHoleIsRefusedAndAReplacedHandleIsNoticed) {
  on_route(strictly, {Kind::cuda}, [&](Rank& rank) {
    const Memory mine(Kind::cuda, 6 * MiB, 0, Flavour::shareable_virtual);
    const Local local(mine.data(), mine.size());
    for (const unsigned seed : {1, 3}) {
      replace_piece(mine.data() + 2 * MiB, true);
      mine.fill(rank.first ? seed : 0, mine.size());
      rank->complete(rank.first ? rank->send(local) : rank->receive(local));
      EXPECT_TRUE(mine.holds(seed, mine.size()));
      rank.meet();
    }
    EXPECT_EQ(get(Kind::cuda, "cuCtxSetFlags"), 0);
    rank->withdraw(rank->expose(mine.data(), mine.size()));
    EXPECT_TRUE(real() || get(Kind::cuda, "cuCtxSetFlags") == 1) << "it is set at registration";
    if (!rank.first) replace_piece(mine.data() + 2 * MiB, false);
    EXPECT_NE(rank->wait(rank.first ? rank->send(local) : rank->receive(local)).error, Errc::ok);
    if (!rank.first) {
      EXPECT_THROW(rank->expose(mine.data(), mine.size()), Error);
    }
  });
}

TEST_P(Caches, PinnedHostMemoryIsNotStagedAgain) {
  for (const Route& route : {across_processes, within_a_process}) {
    on_route(route, {vendor}, [&](Rank& rank) {
      const Memory device(vendor, 2 * MiB);
      // Pinned for good, so it is never freed.
      auto* host = static_cast<std::byte*>(std::aligned_alloc(64 * KiB, device.size()));
      device.pin(host, device.size());
      const Local local(rank.first ? device.data() : host, device.size());
      device.fill(1, device.size());
      rank->complete(rank.first ? rank->send(local) : rank->receive(local));
      EXPECT_TRUE(rank.first ||
                  std::ranges::equal(pattern(1, device.size()), std::span(host, device.size())));
      device.fill(2, device.size());
      rank->complete(rank.first ? rank->receive(local) : rank->send(local));
      EXPECT_TRUE(!rank.first || device.holds(1, device.size()));
      // Another process's host memory is out of a GPU's reach.
      const std::size_t direct = (route.processes == 1 ? 2 : 1) * device.size();
      EXPECT_EQ(rank->bytes_by(route.best()), rank.first ? direct : 0);
      EXPECT_EQ(rank->bytes_by(Path::staged), rank.first ? 2 * device.size() - direct : 0);

      // What cannot be mapped lands in it as in any host memory.
      if (vendor != Kind::cuda) return;
      const Memory managed(vendor, device.size(), 0, Flavour::managed);
      managed.fill(5, managed.size());
      rank->complete(rank.first ? rank->send({managed.data(), managed.size()}) : rank->receive(local));
      EXPECT_TRUE(rank.first ||
                  std::ranges::equal(pattern(5, device.size()), std::span(host, device.size())));
    });
  }
}

}  // namespace
}  // namespace sennit::test::gpu
