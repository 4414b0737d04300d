// Requests that wait for the program's streams, with no wait on the host.
#include <dlfcn.h>

#include "memory/gpu/doubles/hip.hpp"
#include "memory/gpu/routes.hpp"

namespace sennit::test::gpu {
namespace {

constexpr Kind cuda = Kind::cuda;

void follow_stream(Rank& rank, const Memory& memory, const HeldStream& stream) {
  auto mark = memory::mark_stream(memory.data(), stream.handle());
  ASSERT_TRUE(mark);
  rank->with_engine([&](auto& engine) {
    engine.devices().hold_back({memory.data(), memory.size()}, std::move(mark));
  });
}

TEST(Streams, ASourceIsReadOnlyOnceItsStreamHasFilledIt) {
  for (const Route& route : {across_processes, over_tcp}) {
    on_route(route, {cuda}, [&](Rank& rank) {
      for (const std::size_t size : {std::size_t{64}, MiB}) {
        const Memory mine(cuda, 2 * size);
        const Memory result(cuda, 2 * size);
        mine.fill(1, mine.size());
        result.fill(2, result.size());
        const memory::Region& region = rank->expose(mine.data(), mine.size());
        rank.meet();
        if (rank.first) {
          const HeldStream stream;
          stream.copy(mine.data(), result.data(), mine.size());
          follow_stream(rank, mine, stream);
          const Ticket sent = rank->send({mine.data(), size});
          const Ticket written = rank->write({mine.data() + size, size}, {{region.key, size, size}});
          const Ticket later = rank->send({nullptr, 0});
          EXPECT_TRUE(rank->still_open(sent) && rank->still_open(written) && rank->still_open(later));
          stream.release();
          for (const Ticket ticket : {sent, written, later}) rank->complete(ticket);
        } else {
          EXPECT_EQ(rank->wait(rank->receive({mine.data(), size})).size, size);
          rank->complete(rank->receive({nullptr, 0}));
        }
        rank.meet();
        EXPECT_TRUE(mine.holds(2, mine.size()));
        rank->withdraw(region);
      }
    });
  }
}

TEST(Streams, ASinkIsWrittenOnlyOnceItsStreamHasReadIt) {
  for (const Route& route : {across_processes, over_tcp}) {
    for (const Kind source : {cuda, Kind::host}) {
      on_route(route, {cuda}, [&](Rank& rank) {
        // In a frame, as payload and by an offer. The last is read.
        for (const std::size_t size : {std::size_t{64}, 100 * KiB, 2 * MiB, 3 * MiB}) {
          const bool reads = size == 3 * MiB;
          const Memory mine(rank.first ? source : cuda, size);
          mine.fill(rank.first ? 1 : 2, size);
          const memory::Region& region = rank->expose(mine.data(), size);
          rank.meet();
          if (rank.first) {
            const Ticket sent = rank->send({mine.data(), reads ? 0 : size});
            const Ticket next = rank->send({nullptr, 0});
            for (const Ticket ticket : {sent, next}) rank->complete(ticket);
          } else {
            const Memory saved(cuda, size);
            const HeldStream stream;
            stream.copy(saved.data(), mine.data(), size);
            follow_stream(rank, mine, stream);
            if (reads) rank->complete(rank->receive({nullptr, 0}));
            const Local local(mine.data(), size);
            const Ticket ticket = reads ? rank->read(local, {{region.key, 0, size}}) : rank->receive(local);
            rank->complete(rank->receive({nullptr, 0}));  // The message behind it is not held up.
            EXPECT_TRUE(rank->still_open(ticket));
            stream.release();
            rank->complete(ticket);
            EXPECT_TRUE(saved.holds(2, size) && mine.holds(1, size));
          }
          rank.meet();
          rank->withdraw(region);
          // Unmapping may wait for the whole GPU, so it must be over before a stream is held again.
          rank->complete(rank.first ? rank->send({nullptr, 0}) : rank->receive({nullptr, 0}));
        }
      });
    }
  }
}

TEST(Streams, AReceiveThatIsGivenBackAtItsGateLosesNothing) {
  on_route(across_processes, {cuda}, [&](Rank& rank) {
    for (const std::size_t size : {std::size_t{64}, MiB}) {
      const Memory mine(cuda, size);
      mine.fill(rank.first ? 1 : 2, size);
      if (rank.first) {
        for (const Ticket sent : {rank->send({mine.data(), size}), rank->send({nullptr, 0})})
          rank->complete(sent);
        continue;
      }
      const HeldStream stream;
      follow_stream(rank, mine, stream);
      const Ticket dropped = rank->receive({mine.data(), size});
      const engine::OperationId id = rank->last_id;
      rank->complete(rank->receive({nullptr, 0}));
      rank->with_engine([&](auto& engine) {
        engine.receiver().give_back(id);
        engine.receiver().restore_aside();
      });
      stream.release();
      EXPECT_EQ(rank->wait(dropped).error, Errc::canceled);
      const Memory host(Kind::host, size);
      rank->complete(rank->receive({host.data(), size}));
      EXPECT_TRUE(host.holds(1, size) && mine.holds(2, size));
    }
  });
}

TEST(Streams, OneThatFailsOrCapturesIsAnError) {
  NEEDS_THE_DOUBLE();
  on_route(across_processes, {cuda}, [&](Rank& rank) {
    const Memory mine(cuda, MiB);
    set(cuda, "fail_landing", 1);
    const HeldStream stream;
    follow_stream(rank, mine, stream);
    const Ticket sent = rank->send({mine.data(), MiB});
    stream.release();
    EXPECT_TRUE(mentions(rank->wait(sent).reason, "cannot wait for the array's stream"));
    EXPECT_FALSE(memory::mark_stream(mine.data(), stream.handle())) << "an idle stream needs no mark";
    set(cuda, "capturing", 1);
    EXPECT_THROW(memory::mark_stream(mine.data(), stream.handle()), Error);
  });
}

TEST(Streams, OfRocmAreMarkedThroughTheProgramsHip) {
  NEEDS_THE_DOUBLE();
  alone(Kind::rocm, [&] {
    const Memory mine(Kind::rocm, 64, 1);
    gpu_double::HipStream stream{.device = 1};
    const auto mark = [&] {
      return memory::mark_stream(mine.data(), reinterpret_cast<std::uintptr_t>(&stream));
    };
    EXPECT_THROW(mark(), Error);
    void* hip = load_double("libamdhip64.so");
    const auto marked = mark();
    EXPECT_FALSE(marked->passed());
    int device = -1;
    reinterpret_cast<int (*)(int*)>(dlsym(hip, "hipGetDevice"))(&device);
    EXPECT_EQ(device, 0);
    EXPECT_EQ(reinterpret_cast<int (*)()>(dlsym(hip, "hipGetLastError"))(), 0);
    stream.busy = false;
    EXPECT_TRUE(marked->passed());

    stream = {.device = 0};
    EXPECT_FALSE(mark());
    EXPECT_FALSE(stream.busy) << "another GPU's stream is waited for";
    stream.capturing = true;
    EXPECT_THROW(mark(), Error);
  });
}

}  // namespace
}  // namespace sennit::test::gpu
