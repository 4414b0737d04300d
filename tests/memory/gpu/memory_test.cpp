// The memory layer by itself: what it finds out about memory, its pipelines, and its tickets.
#include <fcntl.h>

#include <random>
#include <thread>

#include "memory/gpu/device_memory.hpp"
#include "memory/gpu/dmabuf.hpp"
#include "memory/gpu/exporter.hpp"
#include "memory/gpu/fixture.hpp"
#include "memory/gpu/pull.hpp"
#include "memory/gpu/staging.hpp"

namespace sennit::test::gpu {
namespace {

using namespace memory;

Placement placement_of(const Memory& memory) {
  discover_devices();
  Placement placement;
  EXPECT_TRUE(locate(memory.data(), placement));
  return placement;
}

/// A Buffer with what it points to.
struct View {
  explicit View(std::vector<iovec> list) : segments(std::move(list)) {
    discover_devices();
    buffer = {segments, total_size(segments), locate(segments, placement) ? &placement : nullptr};
  }
  explicit View(const Memory& memory) : View({{memory.data(), memory.size()}}) {}

  std::vector<iovec> segments;
  Placement placement;
  Buffer buffer;
};

std::string text_of(const Failure& failure) { return failure ? failure->what() : "no failure"; }

/// The two ends of tickets, with no link between them.
struct Ends {
  std::string ticket_for(const Buffer& buffer, std::size_t position = 0) {
    std::string ticket(768, '\0');
    Pieces pieces(buffer, places);
    pieces.seek(position);
    ticket.resize(exporter.write(this, pieces, false, std::as_writable_bytes(std::span(ticket))));
    return ticket;
  }

  Exporter exporter{[](Reader, ShareId) {}};
  Atlas atlas{16};
  Places places{atlas};
  Puller puller{16};
};

Pull::Need follow(Pull& pull, const std::string& ticket) {
  return pull.follow(std::as_bytes(std::span(ticket)), [] { return true; });
}

class Layer : public EachVendor {};
INSTANTIATE_TEST_SUITE_P(Gpu, Layer, testing::ValuesIn(vendors()), EachVendor::label);
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(Layer);

TEST_P(Layer, TheDoublesMemoryFaultsOnTheProcessorAndItsCopiesLandLate) {
  NEEDS_THE_DOUBLE();
  alone(vendor, [&] {
    const Memory device(vendor, 64);
    int ends[2];
    ASSERT_EQ(pipe(ends), 0);
    EXPECT_EQ(write(ends[1], device.data(), 1), -1);
    EXPECT_EQ(errno, EFAULT);

    Atlas atlas(64);
    Stage stage(atlas, MiB);
    const View view(device);
    Inflow flow(stage, view.buffer);
    flow.write(pattern(1, 64));
    EXPECT_FALSE(flow.idle());
    EXPECT_FALSE(device.holds(1, 64));
    flow.wait();
    EXPECT_TRUE(device.holds(1, 64));
  });
}

TEST_P(Layer, EveryThreadFindsTheSamePlacement) {
  alone(vendor, [&] {
    const Memory device(vendor, MiB);
    const Placement first = placement_of(device);
    EXPECT_EQ(first.kind, vendor);
    EXPECT_TRUE(first.exportable);
    EXPECT_TRUE(first.holds(device.data(), MiB));
    const auto facts = [](const Placement& of) {
      return std::tuple(of.kind, of.origin, of.exportable, of.dmabuf, of.device, of.context, of.base, of.size,
                        of.allocation);
    };
    for (int context = -1; context < std::min(start(vendor), 2); ++context) {
      std::jthread([&] {
        if (context >= 0) enter_context(vendor, context);
        void* const before = current_context(vendor);
        const Placement found = placement_of(device);
        EXPECT_TRUE(facts(found) == facts(first));
        EXPECT_TRUE(real() || export_dmabuf(found, device.data() + 100, 5000));
        EXPECT_TRUE(prepare_for_nic(found));
        EXPECT_TRUE(flush_nic_writes(found));
        EXPECT_EQ(current_context(vendor), before);
      }).join();
    }
    Placement none;
    EXPECT_FALSE(locate(&none, none));
  });
}

TEST_P(Layer, GivesANicADmabufAndAPciAddress) {
  NEEDS_THE_DOUBLE();
  alone(vendor, [&] {
    const Memory device(vendor, 64 * KiB, 1);
    device.fill(3, 64 * KiB);
    const Placement placement = placement_of(device);
    const std::optional<Dmabuf> dmabuf = export_dmabuf(placement, device.data() + 100, 5000);
    ASSERT_TRUE(dmabuf);
    std::byte first{};
    ASSERT_EQ(pread(dmabuf->descriptor.get(), &first, 1, static_cast<off_t>(dmabuf->offset)), 1);
    EXPECT_EQ(first, pattern(3, 101).back());
    EXPECT_FALSE(export_dmabuf(placement, device.data() + 100, 64 * KiB));
    EXPECT_EQ(pci_address(placement)->bus, 0x20);
  });
}

TEST_P(Layer, AllocatesAndSaysWhyItCannot) {
  alone(vendor, [&] {
    const DeviceMemory memory(vendor, 0, 1000);
    EXPECT_EQ(memory.placement().kind, vendor);
    EXPECT_TRUE(memory.placement().holds(memory.data(), 1000));
    const auto refusal = [&](int device, std::size_t size) -> Error {
      try {
        const DeviceMemory refused(vendor, device, size);
        return {Errc::ok, ""};
      } catch (const Error& error) {
        return error;
      }
    };
    EXPECT_TRUE(mentions(refusal(99, 1).what(), "device 99"));
    EXPECT_TRUE(mentions(refusal(0, std::size_t{1} << 44).what(), "cannot allocate"));
    EXPECT_TRUE(real() || refusal(0, std::size_t{1} << 44).code() == Errc::exhausted);
  });
}

// More transfers than the pool has chunks, each over segments in mixed memory, moved in random steps.
TEST_P(Layer, PipelinesShareASmallPoolAndKeepEveryByte) {
  alone(vendor, [&] {
    constexpr std::size_t part = 300 * KiB;
    std::mt19937 random(7);
    Atlas atlas(64);
    Stage stage(atlas, MiB);
    struct Transfer {
      std::deque<Memory> memory;
      std::optional<View> from, into;
      std::optional<Outflow> out;
      std::optional<Inflow> in;
    };
    std::vector<Transfer> transfers(10);
    for (unsigned number = 0; Transfer & transfer : transfers) {
      std::array<std::vector<iovec>, 2> segments;
      for (std::size_t i = 0; i < 6; ++i) {
        const Memory& memory = transfer.memory.emplace_back(i % 3 == number % 4 ? Kind::host : vendor, part);
        if (i < 3) memory.fill(number + i, part);
        const std::size_t cut = random() % part;
        segments[i / 3].insert(segments[i / 3].end(),
                               {{memory.data(), cut}, {nullptr, 0}, {memory.data() + cut, part - cut}});
      }
      transfer.out.emplace(stage, transfer.from.emplace(segments[0]).buffer);
      transfer.in.emplace(stage, transfer.into.emplace(segments[1]).buffer);
      ++number;
    }
    const auto unfinished = [](Transfer& transfer) {
      return transfer.in->left() > 0 || !transfer.in->idle();
    };
    while (std::ranges::any_of(transfers, unfinished)) {
      Transfer& transfer = transfers[random() % transfers.size()];
      const Bytes ready = transfer.out->ready();
      ASSERT_FALSE(transfer.out->failure()) << text_of(transfer.out->failure());
      if (ready.empty()) continue;
      const std::string frame(reinterpret_cast<const char*>(ready.data()), 1 + random() % ready.size());
      transfer.out->consume(frame.size());
      transfer.in->write(std::as_bytes(std::span(frame)));
      ASSERT_LE(get(vendor, "pinned_bytes"), MiB);
    }
    for (unsigned number = 0; Transfer & transfer : transfers) {
      for (unsigned i = 0; i < 3; ++i) EXPECT_TRUE(transfer.memory[3 + i].holds(number + i, part));
      ++number;
    }
  });
}

TEST_P(Layer, PipelinesKeepSeveralCopiesRunningAndLeaveNoneBehind) {
  NEEDS_THE_DOUBLE();
  alone(vendor, [&] {
    const Memory device(vendor, 8 * MiB);
    const View view(device);
    {
      Atlas atlas(64);
      Stage stage(atlas, 32 * MiB);
      std::optional<Outflow> out(std::in_place, stage, view.buffer);
      EXPECT_TRUE(out->ready().empty());
      EXPECT_EQ(get(vendor, "running_copies"), StagingPool::depth);
      out.reset();
      EXPECT_EQ(get(vendor, "running_copies"), 0);

      std::optional<Inflow> in(std::in_place, stage, view.buffer);
      in->write(pattern(1, MiB + 5));
      EXPECT_EQ(get(vendor, "running_copies"), 1);
      in.reset();
      EXPECT_EQ(get(vendor, "running_copies"), 0);
    }
    EXPECT_EQ(get(vendor, "pinned_bytes"), 0);
  });
}

TEST_P(Layer, AWindowTakesBackOnlyWhatThePeerHeld) {
  alone(vendor, [&] {
    Window source(64 * KiB);
    Window sink(dup(source.descriptor()));
    EXPECT_EQ(source.take(), nullptr);
    EXPECT_EQ(sink.claim(0), nullptr);
    EXPECT_TRUE(source.accept(sink.hand_over_idle()));
    EXPECT_FALSE(source.accept(1));
    Chunk& chunk = *source.take();
    chunk.memory()[9] = std::byte{42};
    const unsigned index = source.hand_over(chunk);
    EXPECT_EQ(sink.claim(index)->memory()[9], std::byte{42});
    EXPECT_EQ(sink.claim(index), nullptr);
    EXPECT_EQ(sink.claim(200), nullptr);
    EXPECT_THROW(Window{open("/dev/null", O_RDWR | O_CLOEXEC)}, Error);
  });
}

TEST_P(Layer, ABufferThatOverrunsItsAllocationFails) {
  NEEDS_THE_DOUBLE();
  alone(vendor, [&] {
    const Memory device(vendor, 4096);
    const View view({{device.data() + 4000, 100}});
    Atlas atlas(64);
    Stage stage(atlas, MiB);
    std::array<std::byte, 100> host{};
    EXPECT_TRUE(mentions(text_of(download(stage, view.buffer, host.data())), "4 bytes past the end"));
    EXPECT_TRUE(mentions(text_of(upload(stage, view.buffer, host.data())), "4 bytes past the end"));
  });
}

TEST_P(Layer, ManySegmentsTakeSeveralTickets) {
  alone(vendor, [&] {
    const Memory source(vendor, 200 * 64);
    const Memory sink(vendor, 100 * 64);
    source.fill(5, source.size());
    std::vector<iovec> segments(100);
    for (std::size_t i = 0; i < 100; ++i) segments[i] = {source.data() + 128 * i, 64};
    const View from(segments);
    const View into(sink);
    Ends ends;
    Importer importer(ends.puller.batches);
    Pull pull(ends.puller, importer, into.buffer, ends.places);
    int tickets = 1;
    while (follow(pull, ends.ticket_for(from.buffer, pull.position())) == Pull::Need::ticket) ++tickets;
    ends.puller.batches.wait();
    EXPECT_EQ(tickets, 3);
    for (unsigned i = 0; i < 100; ++i) EXPECT_TRUE(sink.holds(5 + 128 * i, 64, 64 * i));
  });
}

TEST(Cuda, AsksAgainForDescriptorsThatAreLostOrCannotBeLent) {
  in_children(1, {Kind::cuda}, [&](const Partner&) {
    constexpr std::size_t size = 80 * MiB;
    const Memory source(Kind::cuda, size, 0, Flavour::shareable_virtual);
    const Memory sink(Kind::cuda, 4 * MiB);
    source.fill(1, sink.size(), size - sink.size() - 5);
    const Region region{.memory = source.data(), .size = size, .placement = View(source).placement};
    const View from({{source.data() + size - sink.size() - 5, sink.size()}});
    const View into(sink);
    for (const bool any_arrive : {false, true}) {
      Ends ends;
      ends.atlas.open(region);
      Importer importer(ends.puller.batches);
      importer.process = ProcessToken{1};
      Pull pull(ends.puller, importer, into.buffer, ends.places);
      ASSERT_EQ(follow(pull, ends.ticket_for(from.buffer)), Pull::Need::mapping);
      unsigned loans = 0;
      const auto lend = [&](int descriptor) {
        return ++loans % 7 == 0 ? std::nullopt : std::optional<std::uint32_t>(dup(descriptor));
      };
      const auto collect = [&](std::uint32_t loan) {
        if (loan == UINT32_MAX || (any_arrive && ++loans % 5 != 0)) return static_cast<int>(loan);
        return close(static_cast<int>(loan)) - 1;
      };
      while (const auto wanted = importer.next()) {
        Exporter::Layout room{};
        importer.take(ends.exporter.describe(&ends, wanted->share, wanted->first, lend, room), collect);
      }
      EXPECT_EQ(follow(pull, ends.ticket_for(from.buffer)),
                any_arrive ? Pull::Need::nothing : Pull::Need::staging);
      EXPECT_TRUE(any_arrive || mentions(pull.detail(), "ulimit -n"));
      ends.puller.batches.wait();
      EXPECT_EQ(sink.holds(1, sink.size()), any_arrive);
      EXPECT_TRUE(real() || get(Kind::cuda, "mappings") == (any_arrive ? 40 : 0));
    }
  });
}

// Every width of word, every loop and every tail of the kernel.
TEST(Cuda, TheKernelCopiesAnySizeAtAnyAlignment) {
  alone(Kind::cuda, [&] {
    set(Kind::cuda, "interpret", 1);
    const Memory source(Kind::cuda, MiB);
    const Memory sink(Kind::cuda, MiB);
    source.fill(1, MiB);
    sink.fill(2, MiB);
    std::vector<std::byte> expected = sink.read(MiB);
    const Placement placement = placement_of(sink);
    Copies copies;
    std::size_t at = 0;
    const auto add = [&](std::size_t to, std::size_t from, std::size_t size) {
      copies.on({&placement, &placement}).push_back({sink.data() + at + to, source.data() + at + from, size});
      std::ranges::copy(pattern(1 + at + from, size),
                        expected.begin() + static_cast<std::ptrdiff_t>(at + to));
      at += round_up(size + 32, 256);
    };
    for (const std::size_t size : {1, 15, 16, 17, 4095, 4112, 12288, 12304, 16384, 20001, 32768, 70000})
      add(0, 0, size);
    for (const std::size_t size : {3, 4, 1023, 1029, 5002}) {
      for (const auto& [to, from] : {std::pair(4, 0), {0, 8}, {1, 0}, {0, 2}, {3, 3}}) add(to, from, size);
    }
    Queues queues;
    Failure failure;
    copies.start(queues, failure);
    copies.wait(failure);
    EXPECT_FALSE(failure) << text_of(failure);
    EXPECT_TRUE(sink.read(MiB) == expected);
    EXPECT_TRUE(real() || get(Kind::cuda, "cuLaunchKernel") == 1);
  });
}

TEST_P(Layer, ADamagedTicketNeverWritesOutsideTheBuffer) {
  NEEDS_THE_DOUBLE();
  in_children(2, {vendor}, [&](const Partner& partner) {
    const Memory device(vendor, 12288);
    device.fill(partner.rank(), device.size());
    const View view({{device.data() + 4096, 4096}});
    Ends ends;
    if (partner.rank() == 0) {
      partner.say(ends.ticket_for(view.buffer));
      partner.hear();
      return;
    }
    const std::string good = partner.hear();
    std::mt19937 random(11);
    int refused = 0;
    for (int round = 0; round < 1000; ++round) {
      std::string ticket = good;
      ticket[random() % ticket.size()] = static_cast<char>(random());
      if (round % 4 == 0) ticket.resize(random() % ticket.size());
      Importer importer(ends.puller.batches);
      Pull pull(ends.puller, importer, view.buffer, ends.places);
      follow(pull, ticket);
      refused += pull.failure() && pull.failure()->code() == Errc::protocol ? 1 : 0;
    }
    EXPECT_GT(refused, 250);
    EXPECT_TRUE(device.holds(1, 4096));
    EXPECT_TRUE(device.holds(1 + 8192, 4096, 8192));
    EXPECT_EQ(get(vendor, "mappings"), 0);
    expect_no_leaks();
    partner.say();
  });
}

}  // namespace
}  // namespace sennit::test::gpu
