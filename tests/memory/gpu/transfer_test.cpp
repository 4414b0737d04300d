// Device memory through whole endpoints, over the links that need no libfabric.
#include <deque>
#include <filesystem>
#include <fstream>

#include "memory/gpu/routes.hpp"

namespace sennit::test::gpu {
namespace {

using engine::Datatype;
using engine::Operator;

const std::vector<Route> routes{across_processes, within_a_process, over_tcp};

class Transfer : public Passing {};
INSTANTIATE_TEST_SUITE_P(Gpu, Transfer, testing::ValuesIn(vendors()), EachVendor::label);
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(Transfer);

// libfabric PR 12066: without peer access a registration lost its descriptor and its kind.
TEST_P(Transfer, KeepsKindAndBytesWithPeerAccessOn) {
  const int second_device = std::min(device_count(vendor), 2) - 1;
  for (const Route& route : routes) {
    on_route(route, {vendor}, [&](Rank& rank) {
      // Two real devices may lack peer access, which the next case covers.
      exchange_all_sizes(rank, vendor, rank.first || real() ? 0 : second_device, true, route.best());
    });
  }
}

TEST_P(Transfer, KeepsKindAndBytesWithPeerAccessAbsent) {
  NEEDS_THE_DOUBLE();
  for (Route route : {across_processes, within_a_process}) {
    route.prepare = [&] { set(vendor, "peer_access", 0); };
    on_route(route, {vendor}, [&](Rank& rank) {
      exchange_all_sizes(rank, vendor, rank.first ? 0 : 1, true, Path::staged);
      EXPECT_EQ(rank->statistics().detour, Detour::not_reachable);
      EXPECT_LE(get(vendor, map_call().c_str()), 2) << "a refusal is asked about once more, and then kept";
    });
  }
}

TEST_P(Transfer, KeepsKindAndBytesWithPeerAccessDisabled) {
  for (Route route : routes) {
    route.prepare = [] { setenv("FI_HMEM_DISABLE_P2P", "1", 1); };
    on_route(route, {vendor}, [&](Rank& rank) {
      rank->with_engine([](auto& engine) { engine.set_peer_to_peer(memory::PeerToPeer::required); });
      exchange_all_sizes(rank, vendor, 0, true, Path::staged);
      EXPECT_EQ(rank->statistics().detour, Detour::disabled);
      EXPECT_EQ(get(vendor, "device_copies"), 0);
    });
  }
}

// UCX PR 11681: what was known of a buffer depended on the thread that registered it.
TEST_P(Transfer, IsTheSameFromEveryThread) {
  for (const Route& route : {across_processes, over_tcp}) {
    on_route(route, {vendor}, [&](Rank& rank) {
      const Memory mine(vendor, MiB + 2);
      std::vector<std::vector<std::uint64_t>> records;
      const auto use = [&] {
        void* const context = current_context(vendor);
        const engine::Statistics before = rank->statistics();
        const long copies = get(vendor, "staged_copies");
        const memory::Region& region = rank->expose(mine.data(), mine.size(), vendor);
        for (const std::size_t size : {std::size_t{100}, MiB}) {
          exchange(rank, mine, &region, size, region.key);
          exchange(rank, mine, nullptr, size, region.key);
        }
        rank->withdraw(region);
        std::vector<std::uint64_t>& record = records.emplace_back();
        record = {region.placement.exportable, region.placement.dmabuf,
                  std::uint64_t(get(vendor, "staged_copies") - copies)};
        for (std::size_t path = 0; path < before.device_bytes.size(); ++path) {
          record.push_back(rank->statistics().device_bytes[path] - before.device_bytes[path]);
        }
        EXPECT_EQ(current_context(vendor), context);
        rank.meet();
      };
      // No context comes first, so that it is also the thread on which streams and pinned memory are made.
      std::jthread(use).join();
      for (int device = std::min(start(vendor), 2); device-- > 0;) {
        std::jthread([&] {
          enter_context(vendor, device);
          use();
        }).join();
      }
      for (const auto& record : records) EXPECT_EQ(record, records.back());
      EXPECT_GE(rank->bytes_by(route.best()), 6 * MiB * records.size());
      rank.meet();
      std::jthread([&] { rank.close(); }).join();
      EXPECT_EQ(get(vendor, "pinned_bytes"), 0);
      EXPECT_EQ(get(vendor, "mappings"), 0);
    });
  }
}

// Open MPI PR 11076, the part that needs no keys: buffers that were never registered.
TEST(Pairings, OfEveryKindWorkWithNoDescriptor) {
  std::vector<Kind> kinds{Kind::host};
  for (const Kind vendor : vendors()) {
    if (device_count(vendor) > 0) kinds.push_back(vendor);
  }
  for (const Route& route : routes) {
    for (const Kind first : kinds) {
      for (const Kind second : kinds) {
        if (first == Kind::host && second == Kind::host) continue;
        SCOPED_TRACE(std::string(name(first)) + " and " + std::string(name(second)));
        on_route(route, {first, second}, [&](Rank& rank) {
          exchange_all_sizes(rank, rank.first ? first : second, 0, false,
                             first == second ? route.best() : Path::staged);
        });
      }
    }
  }
}

TEST_P(Transfer, ReachesItsOwnEndpoint) {
  alone(vendor, [&] {
    Endpoint self({.links = {"shm"}});
    self.meet(self.address());
    for (const Kind kind : {vendor, Kind::host}) {
      for (const std::size_t size : {std::size_t{1}, 3 * MiB}) {
        const Memory device(vendor, size);
        const Memory other(kind, size);
        const std::vector<wire::Block> remote{{self.expose(other.data(), size).key, 0, size}};
        device.fill(1, size);
        const Ticket sent = self.send({device.data(), size});
        self.complete(self.receive({other.data(), size}));
        self.complete(sent);
        EXPECT_TRUE(other.holds(1, size));
        device.fill(2, size);
        self.complete(self.write({device.data(), size}, remote));
        EXPECT_TRUE(other.holds(2, size));
        other.fill(3, size);
        self.complete(self.read({device.data(), size}, remote));
        EXPECT_TRUE(device.holds(3, size));
      }
      // Both ends are counted here, the read's target once a later message has come round.
      self.complete(self.send({nullptr, 0}));
      self.complete(self.receive({nullptr, 0}));
      EXPECT_GE(self.bytes_by(kind == vendor ? Path::copy : Path::staged), (kind == vendor ? 18 : 9) * MiB);
    }
  });
}

TEST_P(Transfer, ARegionIsAskedAboutOnlyOnce) {
  NEEDS_THE_DOUBLE();
  on_route(across_processes, {vendor}, [&](Rank& rank) {
    const Memory mine(vendor, MiB + 2);
    const memory::Region& region = rank->expose(mine.data(), mine.size());
    const long asked = get(vendor, "classifications");
    for (const std::size_t size : {std::size_t{8}, MiB}) exchange(rank, mine, &region, size);
    EXPECT_EQ(get(vendor, "classifications"), asked);
    EXPECT_EQ(get(vendor, map_call().c_str()), 1);
  });
}

TEST_P(Transfer, TakesUnexpectedTruncatedInjectedAndMultipleMessages) {
  for (const Route& route : routes) {
    on_route(route, {vendor}, [&](Rank& rank) {
      const Memory mine(vendor, 2 * MiB);
      const Memory host(Kind::host, 100 * KiB);
      mine.fill(rank.first ? 1 : 2, mine.size());
      host.fill(1, host.size());
      if (rank.first) {
        std::vector<Ticket> sent{rank->send({mine.data(), 0}), rank->send({mine.data(), 100}),
                                 rank->send({host.data(), host.size()}), rank->send({mine.data(), MiB})};
        sent.push_back(rank->send({mine.data(), 64}, engine::option::inject));
        const Memory scratch(vendor, 64);
        scratch.fill(7, 64);
        sent.push_back(rank->send({scratch.data(), 64}, engine::option::inject));
        scratch.fill(8, 64);
        sent.push_back(rank->send({mine.data(), MiB}));
        rank->complete(sent[1]);
        rank.meet();
        for (const std::size_t i : {0, 2, 3, 4, 5, 6}) rank->complete(sent[i]);
        return;
      }
      rank.meet();
      rank->complete(rank->receive({mine.data(), 10}));
      for (const std::size_t room : {std::size_t{50}, 20 * KiB, 500 * KiB}) {
        EXPECT_EQ(rank->wait(rank->receive({mine.data(), room})).error, Errc::truncated);
        EXPECT_TRUE(mine.holds(1, room));
        EXPECT_TRUE(mine.holds(2 + room, 100, room));
      }
      const Ticket all = rank->receive({mine.data(), MiB + 128}, engine::option::multiple);
      for (int i = 0; i < 3; ++i) rank->complete(all);
      EXPECT_TRUE(mine.holds(1, 64) && mine.holds(7, 64, 64) && mine.holds(1, MiB, 128));
    });
  }
}

TEST_P(Transfer, GathersAndScattersManyBlocksOfMixedMemory) {
  for (const Route& route : routes) {
    for (const Kind last : {vendor, Kind::host}) {
      on_route(route, {vendor}, [&](Rank& rank) {
        constexpr std::size_t count = 600;
        constexpr std::size_t size = 500;
        const std::array<Memory, 2> mine{{{vendor, count * size}, {last, count * size}}};
        std::vector<iovec> segments;
        std::vector<wire::Block> blocks;
        for (unsigned part = 0; part < 2; ++part) {
          mine[part].fill(rank.first ? part : 9, count * size);
          const std::uint64_t key = rank->expose(mine[part].data(), count * size).key;
          for (std::size_t i = count; i-- > 0;) {
            segments.push_back({mine[part].data() + i * size, size});
            blocks.push_back({key, i * size, size});
          }
        }
        rank.meet();
        if (rank.first) {
          rank->complete(rank->write(segments, blocks));
          for (const Memory& memory : mine) memory.fill(9, count * size);
          rank->complete(rank->read(segments, blocks));
        }
        rank.meet();
        for (unsigned part = 0; part < 2; ++part) EXPECT_TRUE(mine[part].holds(part, count * size));
        EXPECT_GT(rank->bytes_by(route.best()), count * size / 2);
      });
    }
  }
}

TEST_P(Transfer, AppliesAtomicsToAndFromDeviceMemory) {
  for (const Route& route : routes) {
    for (const auto& kinds :
         {std::pair(vendor, vendor), std::pair(Kind::host, vendor), std::pair(vendor, Kind::host)}) {
      on_route(route, {vendor}, [&](Rank& rank) {
        using Words = std::array<std::uint64_t, 4>;
        const Memory mine(rank.first ? kinds.first : kinds.second, sizeof(Words));
        const auto words = [&] { return load<Words>(mine.read(sizeof(Words)).data()); };
        mine.write(bytes_of(rank.first ? Words{5, 110, 0, 0} : Words{1, 100, 3, 4}));
        rank->expose(mine.data(), mine.size());
        rank.meet();
        if (rank.first) {
          const Local operand(mine.data(), 8);
          const std::array<iovec, 3> at{{{mine.data() + 8, 8}, {mine.data() + 16, 8}, {mine.data() + 24, 8}}};
          const wire::Block target{1, 8, 8};
          rank->complete(rank->atomic(operand, target, {Operator::sum, Datatype::uint64}));
          rank->complete(rank->atomic(operand, target, {Operator::sum, Datatype::uint64, {}, {&at[1], 1}}));
          rank->complete(rank->atomic(operand, target,
                                      {Operator::swap_if_equal, Datatype::uint64, {&at[0], 1}, {&at[2], 1}}));
          EXPECT_EQ(words(), (Words{5, 110, 105, 110}));
        }
        rank.meet();
        EXPECT_TRUE(rank.first || words() == (Words{1, 5, 3, 4}));
      });
    }
  }
}

TEST_P(Transfer, ATargetThatMakesNoCallIsServedByItsOwnThread) {
  for (const Kind kind : {vendor, Kind::host}) {
    on_route(across_processes, {vendor}, [&](Rank& rank) {
      const Memory mine(rank.first ? vendor : kind, 100);
      mine.fill(rank.first ? 1 : 2, mine.size());
      rank->expose(mine.data(), mine.size());
      rank.meet();
      if (rank.first) {
        rank.partner.hear();
        rank->complete(rank->write({mine.data(), mine.size()}, {{1, 0, mine.size()}}));
      } else {
        rank.partner.say();
        rank.partner.wait();
      }
      rank.meet();
      EXPECT_TRUE(mine.holds(1, mine.size()));
    });
  }
}

TEST_P(Transfer, AtomicsThroughTwoEndpointsLoseNoUpdate) {
  alone(vendor, [&] {
    const Memory counter(vendor, 8);
    counter.write(bytes_of(std::uint64_t{0}));
    const auto add = [&] {
      Endpoint self({.links = {"shm"}});
      self.meet(self.address());
      self.expose(counter.data(), 8);
      std::uint64_t one = 1;
      for (int i = 0; i < 2000; ++i)
        self.complete(self.atomic({&one, 8}, {1, 0, 8}, {Operator::sum, Datatype::uint64}));
    };
    {
      const std::jthread other(add);
      add();
    }
    EXPECT_EQ(load<std::uint64_t>(counter.read(8).data()), 4000U);
  });
}

TEST_P(Transfer, AWriteHasLandedBeforeTheNextAccess) {
  on_route(over_tcp, {vendor}, [&](Rank& rank) {
    const Memory mine(rank.first ? Kind::host : vendor, 2 * MiB);
    mine.fill(rank.first ? 1 : 2, mine.size());
    rank->expose(mine.data(), mine.size());
    rank.meet();
    if (!rank.first) return static_cast<void>(rank.meet());
    std::uint64_t seen = 0;
    const iovec result{&seen, 8};
    const Ticket written = rank->write({mine.data(), MiB}, {{1, 0, MiB}});
    rank->complete(
        rank->atomic({nullptr, 0}, {1, MiB - 8, 8}, {Operator::read, Datatype::uint64, {}, {&result, 1}}));
    rank->complete(written);
    EXPECT_EQ(seen, load<std::uint64_t>(mine.data() + MiB - 8));
    rank.meet();
  });
}

TEST_P(Transfer, NoticesFreeAndReallocationAndKeepsFewMappings) {
  on_route(with(across_processes, "ipc_mappings", "2"), {vendor}, [&](Rank& rank) {
    const void* address = nullptr;
    for (unsigned seed = 0; seed < 8; seed += 2) {
      const Memory mine(vendor, MiB);
      EXPECT_TRUE(real() || seed == 0 || !rank.first || mine.data() == address);
      address = mine.data();
      pass(rank, mine, seed);
      EXPECT_LE(get(vendor, "mappings"), 1);
    }
    std::deque<Memory> many;
    std::vector<Ticket> tickets;
    for (unsigned seed = 0; seed < 6; ++seed) {
      many.emplace_back(vendor, MiB).fill(rank.first ? seed : 9, MiB);
      const Local local(many.back().data(), MiB);
      tickets.push_back(rank.first ? rank->send(local) : rank->receive(local));
    }
    for (unsigned seed = 0; seed < 6; ++seed) {
      rank->complete(tickets[seed]);
      EXPECT_TRUE(many[seed].holds(seed, MiB));
    }
    // Each is mapped while it is in use, and then only as many as the setting allows.
    rank.meet();
    while (get(vendor, "mappings") > 2) rank->progress();
    rank.meet();
    EXPECT_EQ(rank->bytes_by(Path::ipc), 10 * MiB);
  });
}

TEST_P(Transfer, ARegionOverFreedMemoryNeverHandsOutTheOldBytes) {
  NEEDS_THE_DOUBLE();
  on_route(across_processes, {vendor}, [&](Rank& rank) {
    std::optional<Memory> mine(std::in_place, vendor, MiB + 2);
    const memory::Region& region = rank->expose(mine->data(), mine->size());
    exchange(rank, *mine, &region, MiB - 1);
    rank.meet();
    mine.emplace(vendor, MiB + 2);
    exchange(rank, *mine, &region, MiB);
  });
}

TEST(Cuda, SharesVirtualMemoryByDescriptorAndStagesWhatItCannotShare) {
  for (const auto& kind :
       {std::pair(Flavour::shareable_virtual, Detour::none),
        std::pair(Flavour::private_virtual, Detour::not_exportable),
        std::pair(Flavour::managed, Detour::managed), std::pair(Flavour::pool, Detour::pool)}) {
    for (const Route& route : {across_processes, within_a_process}) {
      on_route(route, {Kind::cuda}, [&](Rank& rank) {
        const Detour detour = route.processes == 1 ? Detour::none : kind.second;
        const auto open_descriptors = [] {
          return std::ranges::distance(std::filesystem::directory_iterator("/proc/self/fd"));
        };
        // More pieces than one ticket names. The second allocation is at the first one's address.
        const std::size_t size = (detour == Detour::none && route.processes == 2 ? 15 : 3) * MiB;
        std::ptrdiff_t descriptors = 0;
        for (std::size_t round = 0; round < 2; ++round) {
          const Memory mine(Kind::cuda, size + 2, 0, kind.first);
          const memory::Region& region = rank->expose(mine.data(), mine.size());
          exchange(rank, mine, nullptr, size - round, region.key);
          rank->withdraw(region);
          rank.meet();
          if (round == 0) descriptors = open_descriptors();
          // A leak would add one for each of eight pieces. Some close only once the peer has answered.
          const auto leaks = [&] {
            return route.processes > 1 && !real() && open_descriptors() > descriptors + 2;
          };
          for (const auto end = os::now() + std::chrono::seconds(10); leaks() && os::now() < end;)
            rank->progress();
          EXPECT_FALSE(leaks());
          rank.meet();
        }
        EXPECT_EQ(rank->bytes_by(detour == Detour::none ? route.best() : Path::staged), 6 * size - 3);
        EXPECT_EQ(rank->statistics().detour, detour);
      });
    }
  }
}

TEST_P(Transfer, StagesManyTransfersBothWaysThroughTheSmallestPool) {
  for (const Route& route : {windowed, over_tcp}) {
    on_route(with(route, "staging_size", "1M"), {vendor}, [&](Rank& rank) {
      constexpr std::size_t count = 12;
      constexpr std::size_t size = 700 * KiB;
      const Memory out(vendor, count * size);
      const Memory in(vendor, count * size);
      out.fill(rank.first ? 1 : 2, out.size());
      std::vector<Ticket> tickets;
      for (std::size_t i = 0; i < count; ++i) {
        tickets.push_back(rank->receive({in.data() + i * size, size}));
        tickets.push_back(rank->send({out.data() + i * size, size}));
      }
      for (const Ticket ticket : tickets) rank->complete(ticket);
      EXPECT_TRUE(in.holds(rank.first ? 2 : 1, in.size()));
      EXPECT_LE(get(vendor, "pinned_bytes"), MiB);
      EXPECT_TRUE(real() || get(vendor, "most_running_copies") >= 4);
    });
  }
}

TEST_P(Transfer, StagesOnOneHostThroughNothingButAWindow) {
  NEEDS_THE_DOUBLE();
  on_route(windowed, {vendor}, [&](Rank& rank) {
    pass(rank, Memory(vendor, 16 * MiB), 1);
    std::ifstream maps("/proc/self/maps");
    EXPECT_TRUE(mentions({std::istreambuf_iterator<char>(maps), {}}, "sennit-staging"));
    EXPECT_EQ(get(vendor, "staged_copies"), 16);
    EXPECT_LE(get(vendor, "pinned_bytes"), 4 * MiB);
  });
}

}  // namespace
}  // namespace sennit::test::gpu
