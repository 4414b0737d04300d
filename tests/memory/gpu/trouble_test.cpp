// What endpoints say and do when device memory cannot take the best path, or something fails.
#include "memory/gpu/routes.hpp"

namespace sennit::test::gpu {
namespace {

class Trouble : public Passing {};
INSTANTIATE_TEST_SUITE_P(Gpu, Trouble, testing::ValuesIn(vendors()), EachVendor::label);
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(Trouble);

TEST_P(Trouble, WarnsOnceOfAFallbackWithItsReason) {
  on_route(over_tcp, {vendor}, [&](Rank& rank) {
    testing::internal::CaptureStderr();
    pass(rank, Memory(vendor, 100), 1);
    EXPECT_EQ(testing::internal::GetCapturedStderr(), "");
    testing::internal::CaptureStderr();
    for (unsigned seed = 0; seed < 3; ++seed) pass(rank, Memory(vendor, MiB), seed);
    const std::string printed = testing::internal::GetCapturedStderr();
    EXPECT_TRUE(mentions(printed, "the link to the peer cannot reach GPU memory"));
    EXPECT_EQ(std::ranges::count(printed, '\n'), 1);
  });
}

TEST_P(Trouble, PrintsItsPathsWhenAsked) {
  on_route(with(with(across_processes, "stats", "on"), "verbose", "on"), {vendor}, [&](Rank& rank) {
    testing::internal::CaptureStderr();
    pass(rank, Memory(vendor, MiB), 1);
    pass(rank, Memory(vendor, 100), 1);
    rank.meet();
    rank.close();
    const std::string printed = testing::internal::GetCapturedStderr();
    EXPECT_TRUE(mentions(printed, "GPU path ipc"));
    EXPECT_TRUE(mentions(printed, "GPU bytes: ipc 1048576, small 100"));
  });
}

TEST_P(Trouble, StrictMakesAFallbackAnErrorAtBothEnds) {
  for (const bool strict_rank : {true, false}) {
    for (const auto mode : {memory::PeerToPeer::strict, memory::PeerToPeer::required}) {
      on_route(over_tcp, {vendor}, [&](Rank& rank) {
        if (rank.first == strict_rank)
          rank->with_engine([&](auto& engine) { engine.set_peer_to_peer(mode); });
        const Memory mine(vendor, MiB);
        const Outcome large = try_to_pass(rank, {mine.data(), MiB});
        EXPECT_EQ(large.error, Errc::unsupported);
        EXPECT_TRUE(mentions(large.reason, "forbids staging"));
        EXPECT_TRUE(mentions(large.reason, "the link to the peer"));
        const Outcome small = try_to_pass(rank, {mine.data(), 8});
        EXPECT_TRUE(rank.first != strict_rank ||
                    (small.error == Errc::ok) == (mode == memory::PeerToPeer::strict));
      });
    }
  }
  on_route(with(over_tcp, "strict", "on"), {vendor}, [&](Rank& rank) {
    const Memory mine(vendor, MiB);
    EXPECT_TRUE(mentions(try_to_pass(rank, {mine.data(), MiB}).reason, "FI_SENNIT_STRICT"));
  });
}

TEST_P(Trouble, RequiredTakesEvenOneByteByIpc) {
  on_route(across_processes, {vendor}, [&](Rank& rank) {
    rank->with_engine([](auto& engine) { engine.set_peer_to_peer(memory::PeerToPeer::required); });
    const Memory mine(vendor, 3);
    exchange(rank, mine, &rank->expose(mine.data(), 3), 1);
    EXPECT_EQ(rank->bytes_by(Path::ipc), 3U);
    EXPECT_EQ(get(vendor, "staged_copies"), 0);
  });
}

TEST_P(Trouble, ADriverErrorEndsOneOperationAndNamesTheCause) {
  NEEDS_THE_DOUBLE();
  const char* pin_call = vendor == Kind::cuda ? "fail_cuMemHostRegister_v2" : "fail_hsa_amd_memory_lock";
  for (const Route& route : {over_tcp, windowed, across_processes}) {
    const bool staged = route.link == "tcp" || route.prepare;
    on_route(route, {vendor}, [&](Rank& rank) {
      const Memory mine(vendor, 2 * MiB);
      const auto expect_failure = [&](bool at_source, const char* call, long nth, std::size_t size,
                                      const char* cause) {
        SCOPED_TRACE(std::string(call) + (at_source ? " at the source" : " at the sink"));
        if (rank.first == at_source) set(vendor, call, nth);
        const Outcome outcome = try_to_pass(rank, {mine.data(), size});
        // The sender of a small message does not hear of its fate.
        if (size == 8 && !at_source && rank.first) return;
        EXPECT_EQ(outcome.error, call == pin_call ? Errc::exhausted : Errc::device);
        EXPECT_TRUE(mentions(outcome.reason, cause));
      };
      const char* refusal = vendor == Kind::cuda ? "CUDA_ERROR_ILLEGAL_ADDRESS" : "HSA_STATUS_ERROR";
      const char* fault = vendor == Kind::cuda ? refusal : "copy engine";
      for (const bool at_source : {true, false}) {
        if (staged) expect_failure(at_source, pin_call, 1, mine.size(), "cannot pin host memory");
      }
      for (const bool at_source : {true, false}) {
        if (at_source && !staged) continue;
        for (const long nth : {1, staged ? 4 : 1}) {
          expect_failure(at_source, copy_call(), nth, mine.size(), refusal);
          expect_failure(at_source, "fail_landing", nth, mine.size(), fault);
        }
        expect_failure(at_source, "fail_landing", 1, 8, fault);
      }
      pass(rank, mine, 1);
      EXPECT_EQ(get(vendor, "running_copies"), 0);
      rank.meet();
      rank.close();
      expect_no_leaks();
    });
  }
}

TEST_P(Trouble, AFailedQueryIsAnErrorOnlyForMemoryThatIsNotTheHosts) {
  NEEDS_THE_DOUBLE();
  const char* query = vendor == Kind::cuda ? "fail_cuPointerGetAttributes" : "fail_hsa_amd_pointer_info";
  on_route(across_processes, {vendor}, [&](Rank& rank) {
    const Memory device(vendor, MiB);
    const Memory host(Kind::host, MiB);
    set(vendor, query, -1);
    const Outcome outcome = rank->wait(rank->send({device.data(), MiB}));
    EXPECT_EQ(outcome.error, Errc::device);
    EXPECT_TRUE(mentions(outcome.reason, "driver failed when asked"));
    EXPECT_EQ(rank->wait(rank->receive({host.data(), MiB})).error, Errc::device);
    pass(rank, host, 1);
    set(vendor, query, 0);
    pass(rank, device, 1);
  });
}

TEST_P(Trouble, ASourceInThisProcessIsNotReadOnceItIsTakenBack) {
  NEEDS_THE_DOUBLE();
  on_route(within_a_process, {vendor}, [&](Rank& rank) {
    const Memory mine(vendor, MiB);
    pass(rank, mine, 1);
    const Ticket ticket = rank.first ? rank->send({mine.data(), MiB}) : rank->receive({mine.data(), MiB});
    if (rank.first) {
      const engine::OperationId id = rank->last_id;
      rank.partner.hear();
      rank->with_engine([&](auto& engine) { engine.operations().abort(id); });
      EXPECT_EQ(get(vendor, "running_copies"), 0);
      rank.partner.say();
    } else {
      for (int polls = 0; polls < 100'000 && get(vendor, "running_copies") == 0; ++polls) rank->progress();
      // Inside the lock, so that this end does nothing about its copy.
      rank->with_engine([&](auto&) {
        rank.partner.say();
        rank.partner.hear();
      });
    }
    rank->wait(ticket);
  });
}

TEST_P(Trouble, AFullDeviceIsNamedAndCanBeRetried) {
  NEEDS_THE_DOUBLE();
  on_route(across_processes, {vendor}, [&](Rank& rank) {
    const Memory mine(vendor, MiB);
    set(vendor, vendor == Kind::cuda ? "fail_cuStreamCreate" : "fail_hsa_signal_create", 1);
    const Outcome outcome = try_to_pass(rank, {mine.data(), MiB});
    EXPECT_EQ(outcome.error, Errc::exhausted);
    EXPECT_TRUE(
        mentions(outcome.reason, vendor == Kind::cuda ? "CUDA_ERROR_OUT_OF_MEMORY" : "OUT_OF_RESOURCES"));
    pass(rank, mine, 1);
  });
}

// The link has been promised bytes of a chunk, which another transfer of that endpoint then needs.
TEST_P(Trouble, APeerThatStallsHoldsUpNobodyElse) {
  on_route(with(over_tcp, "staging_size", "1M"), {vendor}, [&](Rank& rank) {
    const Memory mine(vendor, 24 * MiB);
    pass(rank, Memory(vendor, 8), 1);
    mine.fill(rank.first ? 1 : 2, mine.size());
    const Local local(mine.data(), mine.size());
    const Ticket ticket = rank.first ? rank->send(local) : rank->receive(local);
    if (rank.first) {
      // More transfers to itself than the pool has chunks, over and over, while the large one runs.
      rank.partner.hear([&] { rank->progress(); });
      rank->meet(rank->address());
      const Memory device(vendor, 12 * 200 * KiB);
      const Memory other(vendor, device.size());
      rank->with_engine([](auto& engine) { engine.set_peer_to_peer(memory::PeerToPeer::disabled); });
      for (unsigned seed = 0; seed < 3; ++seed) {
        device.fill(seed, device.size());
        std::vector<Ticket> tickets;
        for (std::size_t at = 0; at < device.size(); at += 200 * KiB) {
          tickets.push_back(rank->send({device.data() + at, 200 * KiB}));
          tickets.push_back(rank->receive({other.data() + at, 200 * KiB}));
        }
        for (const Ticket one : tickets) rank->complete(one);
        EXPECT_TRUE(other.holds(seed, other.size()));
      }
      EXPECT_LE(get(vendor, "pinned_bytes"), MiB);
      rank.partner.say();
    } else {
      while (!real() && get(vendor, "staged_copies") < 3) rank->progress();
      // Inside the lock, so that not even the endpoint's own thread reads.
      rank->with_engine([&](auto&) {
        rank.partner.say();
        rank.partner.hear();
      });
    }
    rank->complete(ticket);
    EXPECT_TRUE(mine.holds(1, mine.size()));
  });
}

TEST_P(Trouble, StagesWhileTheDeviceIsTooFullToMap) {
  NEEDS_THE_DOUBLE();
  on_route(across_processes, {vendor}, [&](Rank& rank) {
    const Memory mine(vendor, MiB);
    set(vendor, ("fail_" + map_call()).c_str(), 1);
    pass(rank, mine, 1);
    pass(rank, mine, 3);
    EXPECT_EQ(rank->bytes_by(Path::staged), MiB);
    EXPECT_EQ(rank->bytes_by(Path::ipc), MiB);
  });
}

TEST_P(Trouble, APointerOfTheWrongKindIsNamed) {
  on_route(across_processes, {vendor}, [&](Rank& rank) {
    const Memory host(Kind::host, MiB);
    const memory::Region& region = rank->expose(host.data(), MiB, vendor);
    const std::string cause = "registered as " + std::string(name(vendor)) + " memory, but it is host memory";
    rank.meet();
    for (const std::size_t size : {std::size_t{8}, MiB}) {
      EXPECT_TRUE(mentions(rank->wait(rank->send({host.data(), size, &region})).reason, cause));
      EXPECT_TRUE(mentions(rank->wait(rank->receive({host.data(), size})).reason, cause));
      EXPECT_TRUE(mentions(rank->wait(rank->write({host.data(), size}, {{1, 0, size}})).reason, cause));
      const Outcome received = try_to_pass(rank, {host.data(), size, rank.first ? nullptr : &region});
      EXPECT_TRUE(rank.first || mentions(received.reason, cause));
    }
    const Memory device(vendor, 4 * MiB);
    EXPECT_THROW(rank->expose(device.data() + 1, 64 * MiB), Error);
  });
}

TEST_P(Trouble, ASourceThatIsTakenBackIsNeverReceived) {
  on_route(across_processes, {vendor}, [&](Rank& rank) {
    const Memory mine(vendor, MiB);
    pass(rank, mine, 1);
    if (rank.first) {
      // The receiver holds the first offer by a claim, so only the shared count can tell it of the abort.
      const Ticket aborted = rank->send({mine.data(), MiB});
      const engine::OperationId id = rank->last_id;
      const Ticket kept = rank->send({mine.data(), MiB});
      rank.meet();
      rank->with_engine([&](auto& engine) { engine.operations().abort(id); });
      EXPECT_EQ(rank->wait(aborted).error, Errc::canceled);
      rank.meet();
      rank->complete(kept);
      // An offer that holds no ticket has the count too.
      rank->with_engine([](auto& engine) { engine.set_peer_to_peer(memory::PeerToPeer::disabled); });
      return pass(rank, mine, 3);
    }
    const auto peek = [](auto& engine, const auto& request) { return engine.receiver().peek(request); };
    while (rank->wait(rank->post({nullptr, 0}, engine::option::claim, peek)).error != Errc::ok)
      rank->progress();
    rank.meet();
    rank.meet();
    const auto claimed = [](auto& engine, const auto& request) {
      return engine.receiver().receive_claimed(request, request.context);
    };
    EXPECT_EQ(rank->wait(rank->post({mine.data(), MiB}, 0, claimed)).error, Errc::canceled);
    rank->complete(rank->receive({mine.data(), MiB}));
    EXPECT_EQ(rank->bytes_by(Path::ipc), 2 * MiB);
    pass(rank, mine, 3);
  });
}

TEST_P(Trouble, ClosingInTheMiddleLeavesNoCopyAndNoHang) {
  for (const Route& route : {across_processes, windowed, over_tcp}) {
    for (const bool closer : {true, false}) {
      on_route(route, {vendor}, [&](Rank& rank) {
        const Memory mine(vendor, 16 * MiB);
        pass(rank, Memory(vendor, MiB), 1);
        mine.fill(rank.first ? 1 : 2, mine.size());
        const long copies = get(vendor, "landing");
        const Local local(mine.data(), mine.size());
        const Ticket ticket = rank.first ? rank->send(local) : rank->receive(local);
        if (rank.first == closer) {
          // The source of a pull makes no copy to wait for.
          const bool copier = !rank.first || route.link == "tcp" || route.prepare;
          while (!real() && copier && get(vendor, "landing") == copies) rank->progress();
          rank.close();
          mine.fill(3, mine.size());
        } else if (rank->wait(ticket).error == Errc::ok && !rank.first) {
          EXPECT_TRUE(mine.holds(1, mine.size()));
        }
        EXPECT_EQ(get(vendor, "running_copies"), 0);
      });
    }
  }
}

}  // namespace
}  // namespace sennit::test::gpu
