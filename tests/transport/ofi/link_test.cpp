// The ofi link over the strict provider: the link contract on each profile, and what only NICs bring.
#include <sched.h>
#include <unistd.h>

#include <deque>
#include <fstream>

#include "memory/gpu/support.hpp"
#include "transport/ofi/discovery.hpp"
#include "transport/ofi/format.hpp"
#include "transport/ofi/pair.hpp"
#include "transport/ofi/support.hpp"

namespace sennit::test {
namespace {

using namespace std::chrono_literals;
using strict::snapshot;

INSTANTIATE_TEST_SUITE_P(Strict, LinkContract,
                         testing::Values(rig("efa"), rig("efa-direct"), rig("efa-direct-plain"), rig("cxi"),
                                         rig("cxi-keyed")),
                         testing::PrintToStringParamName());

std::string error_of(const std::string& rail) {
  try {
    const Site site({.make = transport::make_ofi_link, .rail = rail});
  } catch (const Error& error) {
    return error.what();
  }
  return "none";
}

TEST(Opening, GivesNoLinkOnAHostWithoutANic) {
  if (transport::ofi::host_has_nic()) GTEST_SKIP();
  Site site(rig("efa"));
  const_cast<Settings&>(site.settings()).rail.clear();
  EXPECT_EQ(transport::make_ofi_link(site), nullptr);
}

TEST(Opening, SaysWhyARailCannotBeHad) {
  EXPECT_PRED2(contains, error_of("nonesuch"), "FI_SENNIT_RAIL is 'nonesuch'");
  EXPECT_PRED2(contains, error_of("strict-nonesuch"), "no such NIC");
  EXPECT_PRED2(contains, error_of("strict"), "no such NIC");
  EXPECT_PRED2(contains, error_of("Sennit"), "names the provider under Sennit");
  EXPECT_PRED2(contains, error_of(":nic0"), "cannot be");
  EXPECT_PRED2(contains, error_of("strict-cxi:nic0,nic7"), "'nic7'");
  STRICT(nics[0].opens = false);
  EXPECT_PRED2(contains, error_of("strict-cxi"),
               "cannot open the strict-cxi NIC nic0: fi_domain: Permission denied");
}

TEST(Opening, TakesTheNamedNicsAndThoseThatOpen) {
  STRICT(nic_count = 3);
  STRICT(nics[1].opens = false);
  const Pair pair({.make = transport::make_ofi_link, .rail = "Strict-CXI:nic1, nic2"});
  EXPECT_PRED2(contains, pair.near.channel->traits().reason, "using the NIC nic2");
}

TEST(Opening, PrefersEfaDirectWhereItHasRma) {
  const std::array<std::string_view, 3> families{"nonesuch", "strict-efa-direct", "strict-efa"};
  EXPECT_EQ(transport::ofi::discover_best(families).family, "strict-efa-direct");
  STRICT(lacks_direct_rma = true);
  EXPECT_EQ(transport::ofi::discover_best(families).family, "strict-efa");
  EXPECT_EQ(transport::ofi::discover_best(std::span(families).first(2)).family, "strict-efa-direct");
}

TEST(Opening, AsksForShallowQueuesAndADescriptorToSleepOn) {
  STRICT(nic_count = 4);
  Pair pair(rig("efa"));
  ASSERT_TRUE(pair.pull(100));
  EXPECT_LT(snapshot().queue_places, 8192U) << "all endpoints together, against one of efa's own queues";
  EXPECT_FALSE(pair.there.sleep(20, [] {})) << "a timer has woken it";
  EXPECT_GT(snapshot().sleeps, 0U);
}

TEST(Packets, HaveAWindowThatDoesNotShrinkToNothingWithManyPeers) {
  Site hub(rig("efa-direct"));
  std::deque<Site> sites;
  const End* last = nullptr;
  for (int index = 0; index < 40; ++index) last = &connect(sites.emplace_back(rig("efa-direct")), hub).near;
  idle(10ms);
  hub.paused = true;
  int sent = 0;
  for (int round = 0; round < 200; ++round) {
    sent += last->try_send(noise(5000, round)) ? 1 : 0;
    idle(0ms);
  }
  EXPECT_GE(sent, 16);
  EXPECT_EQ(snapshot().unexpected, 0U);
}

TEST(Packets, AreReorderedAndNeverOutrunTheReceives) {
  Pair pair(rig("efa-direct"));
  const std::string payload = noise(1 * MiB, 1);
  pair.near.send_payload(payload);
  until([&] { return pair.far.payload.size() == payload.size(); }, "the payload");
  EXPECT_TRUE(pair.far.payload == payload);
  EXPECT_GT(snapshot().overtaken, 0U);
  EXPECT_EQ(snapshot().unexpected, 0U);
  EXPECT_EQ(snapshot().largest_send, 8192U);
}

TEST(Packets, FromManyPeersShareTheReceives) {
  Site hub(rig("efa-direct"));
  std::deque<Site> sites;
  std::vector<Ends> peers;
  for (int index = 0; index < 12; ++index) sites.emplace_back(rig("efa-direct"));
  for (Site& site : sites) peers.push_back(connect(site, hub));
  // The first peers were granted more than their final share, so they spend that first.
  for (const Ends& ends : peers) {
    for (int frame = 0; frame < 70; ++frame) ends.near.send("spend");
    until([&] { return ends.far.frames.size() == 70; }, "frames");
  }
  idle(10ms);
  hub.paused = true;
  for (int round = 0; round < 100; ++round) {
    for (const Ends& ends : peers) ends.near.try_send(noise(5000, round));
    idle(0ms);
  }
  EXPECT_EQ(snapshot().unexpected, 0U);
}

TEST(Packets, ToManyPeersWithNoPollFitInTheCompletionQueue) {
  Site hub(rig("efa"));
  std::deque<Site> sites;
  std::vector<Ends> peers;
  for (int index = 0; index < 44; ++index) sites.emplace_back(rig("efa"));
  for (Site& site : sites) peers.push_back(connect(hub, site));
  hub.paused = true;
  for (const Ends& ends : peers) {
    for (int frame = 0; frame < 64; ++frame) ASSERT_TRUE(ends.near.try_send(noise(8, frame)));
    idle(0ms);
  }
  hub.paused = false;
  for (const Ends& ends : peers) {
    until([&] { return ends.far.frames.size() == 64; }, "frames");
    for (int frame = 0; frame < 64; ++frame) ASSERT_EQ(ends.far.frames[frame].body, noise(8, frame));
  }
}

class Profiles : public testing::TestWithParam<Rig> {};
INSTANTIATE_TEST_SUITE_P(Strict, Profiles, testing::Values(rig("efa"), rig("efa-direct"), rig("cxi")),
                         testing::PrintToStringParamName());

TEST_P(Profiles, ReadsInPiecesWithinTheLimitAndCopiesNothing) {
  STRICT(read_limit = 100'000);
  Pair pair(GetParam());
  EXPECT_TRUE(pair.pull(4 * MiB));
  EXPECT_EQ(snapshot().largest_read, 100'000U);
  EXPECT_LT(snapshot().nics[0].bytes_sent, 4 * KiB);
}

TEST_P(Profiles, KeepsAThousandRegionsAliveAndNoneAfterwards) {
  Pair pair(GetParam());
  ASSERT_TRUE(pair.pull(100));
  const std::size_t before = snapshot().live_regions;
  std::deque<std::string> sources;
  std::deque<Exposed> exposures;
  for (int index = 0; index < 1000; ++index)
    ASSERT_TRUE(exposures.emplace_back(pair.near, sources.emplace_back(noise(100, index))));
  EXPECT_EQ(snapshot().live_regions, before + 1000);
  for (int index = 0; index < 1000; ++index) {
    const Sink sink(100);
    ASSERT_TRUE(pair.far.channel->pull(PullId{1}, exposures[index].ticket, sink.buffer()) &&
                pair.far.outcome(PullId{1}));
    ASSERT_EQ(sink.bytes, sources[index]);
  }
  exposures.clear();
  EXPECT_EQ(snapshot().live_regions, before);
}

TEST_P(Profiles, FailsAPullOfAWithdrawnBufferThatTheProviderStillServes) {
  STRICT(caches_keys = true);
  Pair pair(GetParam());
  std::string source = noise(100'000, 1);
  Exposed exposed(pair.near, source);
  exposed.withdraw();
  const Exposed in_the_same_slot(pair.near, source);
  const Sink sink(source.size());
  ASSERT_TRUE(pair.far.channel->pull(PullId{1}, exposed.ticket, sink.buffer()));
  EXPECT_FALSE(pair.far.outcome(PullId{1}));
  EXPECT_TRUE(sink.bytes == Sink(source.size()).bytes);
}

TEST_P(Profiles, LeavesOnlyOldAndNewBytesWhenAPullEndsHalfway) {
  STRICT(read_limit = 8192);
  STRICT(caches_keys = true);
  const std::function<void(Pair&, Exposed&)> endings[] = {
      [](Pair& pair, Exposed&) { pair.far.channel->abandon(PullId{1}); },
      [](Pair& pair, Exposed& exposed) {
        exposed.withdraw();
        std::memset(exposed.start(), '!', 6 * MiB);
        EXPECT_FALSE(pair.far.outcome(PullId{1}));
      },
      [](Pair& pair, Exposed&) {
        STRICT(nics[0].fails_reads = true);
        EXPECT_FALSE(pair.far.outcome(PullId{1}));
        STRICT(nics[0].fails_reads = false);
      }};
  for (const auto& end : endings) {
    Pair pair(GetParam());
    std::string source(6 * MiB, 'n');
    Exposed exposed(pair.near, source);
    const Sink sink(source.size());
    ASSERT_TRUE(pair.far.channel->pull(PullId{1}, exposed.ticket, sink.buffer()));
    until([&] { return sink.bytes.front() == 'n'; }, "the first piece");
    end(pair, exposed);
    EXPECT_EQ(sink.bytes.find_first_not_of("n."), std::string::npos);
  }
}

TEST_P(Profiles, AbandonsAReadThatNeverEndsWithoutHarmToOtherPeers) {
  Pair pair(GetParam());
  Site third(GetParam());
  const Ends other = connect(third, pair.there);
  std::string source = noise(100'000, 1);
  const Exposed first(pair.near, source);
  const Exposed second(other.near, source);
  const Sink sinks[] = {Sink(source.size()), Sink(source.size())};
  ASSERT_TRUE(pair.pull(100));
  ASSERT_TRUE(other.far.channel->pull(PullId{2}, second.ticket, sinks[1].buffer()) &&
              other.far.outcome(PullId{2}));

  STRICT(nics[0].holds_reads = true);
  STRICT(nics[0].reads_words = true);
  ASSERT_TRUE(pair.far.channel->pull(PullId{1}, first.ticket, sinks[0].buffer()));
  ASSERT_TRUE(other.far.channel->pull(PullId{2}, second.ticket, sinks[1].buffer()));
  idle(5ms);
  pair.far.channel->abandon(PullId{1});
  STRICT(nics[0].holds_reads = false);
  // The other pull ends, to be streamed if it must, and the next one works.
  other.far.outcome(PullId{2});
  EXPECT_TRUE(other.far.channel->pull(PullId{3}, second.ticket, sinks[1].buffer()) &&
              other.far.outcome(PullId{3}));
  EXPECT_EQ(sinks[0].bytes.find(source.substr(0, 16)), std::string::npos);
  EXPECT_TRUE(pair.pull(100));
}

TEST_P(Profiles, RefusesBuffersThatCannotBeRegistered) {
  Pair pair(GetParam());
  ASSERT_TRUE(pair.pull(100));
  std::string source = noise(100'000, 1);
  const Exposed exposed(pair.near, source);
  STRICT(refuses_host_buffers = true);
  EXPECT_FALSE(Exposed(pair.near, source));
  const Sink sink(source.size());
  const bool pulled =
      pair.far.channel->pull(PullId{1}, exposed.ticket, sink.buffer()) && pair.far.outcome(PullId{1});
  EXPECT_EQ(pulled, GetParam().name == "cxi") << "only cxi needs no registration to read into";
  STRICT(refuses_host_buffers = false);
  EXPECT_TRUE(pair.pull(100'000));
}

/// Has hwloc see two sockets. GPU 0 and nic0 share a switch on the one that this thread does not run on;
/// GPU 1 and nic1 share a switch on the other.
class TwoSockets {
 public:
  TwoSockets() {
    sched_getaffinity(0, sizeof before_, &before_);
    const int processor = sched_getcpu();
    cpu_set_t one;
    CPU_ZERO(&one);
    CPU_SET(processor, &one);
    sched_setaffinity(0, sizeof one, &one);
    std::ofstream(path_) << fmt::format(
        "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<topology version=\"2.0\">\n<object type=\"Machine\" "
        "os_index=\"0\" {0}>"
        "<object type=\"NUMANode\" os_index=\"0\" {0}/>{1}{2}</object></topology>\n",
        sets({processor, processor + 1}), socket(1, processor), socket(0, processor + 1));
    setenv("HWLOC_XMLFILE", path_.c_str(), 1);
  }
  ~TwoSockets() {
    unsetenv("HWLOC_XMLFILE");
    unlink(path_.c_str());
    sched_setaffinity(0, sizeof before_, &before_);
  }

 private:
  static std::string sets(std::initializer_list<int> processors) {
    std::vector<std::uint32_t> words(std::max(processors) / 32 + 1);
    for (const int processor : processors) words[processor / 32] |= 1U << processor % 32;
    std::string mask;
    for (const std::uint32_t word : words)
      mask = fmt::format("{:#010x}{}{}", word, mask.empty() ? "" : ",", mask);
    return fmt::format(R"(cpuset="{0}" complete_cpuset="{0}" nodeset="0x1" complete_nodeset="0x1")", mask);
  }

  static std::string socket(int number, int processor) {
    return fmt::format(
        R"(<object type="Package" os_index="{0}" {1}><object type="PU" os_index="{2}" {1}/>)"
        R"(<object type="Bridge" bridge_type="0-1" depth="0" bridge_pci="0000:[{3:x}-{4:x}]">)"
        R"(<object type="PCIDev" pci_busid="0000:{3:x}:00.0" pci_type="0302 [0000:0000] [0000:0000] 00"/>)"
        R"(<object type="PCIDev" pci_busid="0000:{4:x}:00.0" pci_type="0207 [0000:0000] [0000:0000] 00"/>)"
        "</object></object>",
        number, sets({processor}), processor, 0x10 * (number + 1), 0x10 * (number + 1) + 1);
  }

  std::string path_ = testing::TempDir() + "sennit-topology-" + std::to_string(getpid()) + ".xml";
  cpu_set_t before_{};
};

TEST(SeveralNics, SendByTheNearestAndStripeBulkDataOverAll) {
  const TwoSockets host;
  STRICT(nic_count = 3);
  Pair pair(rig("cxi"));
  EXPECT_PRED2(contains, pair.near.channel->traits().reason, "the NIC nic1, and up to 3 NICs");
  ASSERT_TRUE(pair.pull(100'000));
  EXPECT_EQ(snapshot().nics[0].domains + snapshot().nics[2].domains, 0U) << "they open on first use";

  for (int count = 0; count < 8; ++count) ASSERT_TRUE(pair.pull(6 * MiB));
  for (std::size_t nic = 0; nic < 3; ++nic) {
    EXPECT_GE(snapshot().nics[nic].bytes_read, 6 * MiB) << "nic" << nic;
    EXPECT_EQ(snapshot().nics[nic].bytes_sent > 0, nic == 1);
  }
}

TEST(SeveralNics, DoWithoutOneThatCannotRead) {
  const TwoSockets host;
  STRICT(nic_count = 2);
  for (const auto fault : {&strict::Nic::fails_reads, &strict::Nic::holds_reads}) {
    STRICT(nics[0] = {});
    STRICT(nics[0].*fault = true);
    Pair pair(rig("cxi"));
    EXPECT_TRUE(pair.pull(2 * MiB));
    EXPECT_TRUE(pair.pull(2 * MiB));
  }
}

/// Device memory with a pattern, and what Sennit knows of it.
struct OnDevice {
  OnDevice(memory::Kind kind, std::size_t size, unsigned seed, int device = 0,
           gpu::Flavour flavour = gpu::Flavour::plain)
      : memory(kind, size + 512, device, flavour), segments{{memory.data() + 256, size}} {
    memory.fill(seed, size, 256);
    EXPECT_TRUE(memory::locate(memory.data(), placement));
  }
  [[nodiscard]] memory::Buffer buffer() const { return {segments, segments[0].iov_len, &placement}; }
  [[nodiscard]] bool holds(unsigned seed) const { return memory.holds(seed, segments[0].iov_len, 256); }

  gpu::Memory memory;
  std::vector<iovec> segments;
  memory::Placement placement;
};

class Devices : public testing::TestWithParam<memory::Kind> {
 protected:
  void SetUp() override {
    for (const memory::Kind vendor : gpu::vendors()) ASSERT_GT(gpu::start(vendor), 1);
    memory::discover_devices();
  }
};
INSTANTIATE_TEST_SUITE_P(Strict, Devices, testing::ValuesIn(gpu::vendors()),
                         [](const auto& vendor) { return std::string(memory::name(vendor.param)); });
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(Devices);

TEST_P(Devices, AreReadAndFilledByTheNicAndRegisteredOnce) {
  for (const char* profile : {"efa", "efa-direct", "cxi"}) {
    Pair pair(rig(profile));
    STRICT(device_registrations = state.dmabuf_registrations = 0);
    const OnDevice source(GetParam(), 1 * MiB, 1);
    const OnDevice sink(GetParam(), 1 * MiB, 2, 1);
    for (int round = 0; round < 3; ++round)
      ASSERT_TRUE(pair.pull(source.segments, sink.buffer(), &source.placement));
    EXPECT_TRUE(sink.holds(1));
    EXPECT_EQ(snapshot().device_registrations, 2U);
    EXPECT_EQ(snapshot().dmabuf_registrations,
              transport::ofi::library().version >= FI_VERSION(1, 20) ? 2U : 0U);
  }
}

TEST_P(Devices, AreRegisteredAnewWhenFreedAndLetGoWhenIdle) {
  Pair pair(rig("efa-direct"));
  ASSERT_TRUE(pair.pull(100));
  const std::size_t regions = snapshot().live_regions;
  const Sink sink(100'000);
  for (unsigned seed = 1; seed <= 3; ++seed) {
    const OnDevice source(GetParam(), sink.bytes.size(), seed);
    ASSERT_TRUE(pair.pull(source.segments, sink.buffer(), &source.placement));
    EXPECT_EQ(std::memcmp(sink.bytes.data(), gpu::pattern(seed, sink.bytes.size()).data(), sink.bytes.size()),
              0);
    EXPECT_EQ(snapshot().device_registrations, seed);
  }
  EXPECT_GT(snapshot().live_regions, regions);
  pair.here.link->tick(os::now());
  pair.here.link->tick(os::now() + 2s);
  EXPECT_EQ(snapshot().live_regions, regions);
}

TEST_P(Devices, AreOutOfThePeersReachOnceWithdrawnUnread) {
  Pair pair(rig("efa-direct"));
  const OnDevice source(GetParam(), 100'000, 1);
  Exposed exposed(pair.near, source.segments, &source.placement);
  exposed.withdraw();
  const Sink sink(100'000);
  ASSERT_TRUE(pair.far.channel->pull(PullId{1}, exposed.ticket, sink.buffer()));
  EXPECT_FALSE(pair.far.outcome(PullId{1}));
  EXPECT_LT(snapshot().nics[0].bytes_read, 100U);
}

TEST_P(Devices, AreRefusedByANicThatCannotReachThem) {
  using strict::Gpu;
  for (const Gpu reach : {Gpu::not_offered, Gpu::bounced, Gpu::refused, Gpu::no_descriptor}) {
    STRICT(gpu = reach);
    Pair pair(rig("efa"));
    const OnDevice device(GetParam(), 100'000, 1);
    const Sink host(100'000);
    EXPECT_FALSE(pair.pull(device.segments, host.buffer(), &device.placement));
    EXPECT_FALSE(pair.pull({host.segment}, device.buffer()));
    EXPECT_TRUE(device.holds(1));
    EXPECT_TRUE(pair.pull(100'000));
  }
}

TEST_P(Devices, GoByTheNicNearestToThem) {
  const TwoSockets host;
  STRICT(nic_count = 2);
  Pair pair(rig("efa-direct"));
  for (const int device : {0, 1}) {
    STRICT(nics = {});
    const OnDevice source(GetParam(), 100'000, 1, device);
    const OnDevice sink(GetParam(), 100'000, 2, device);
    const Exposed exposed(pair.near, source.segments, &source.placement);
    // The inventory lists nic1 first, as the nearest to the process.
    EXPECT_EQ(load<transport::ofi::Way>(exposed.ticket.data() + transport::ofi::ticket_size(1, 0)).nic.number,
              1U - device);
    ASSERT_TRUE(pair.pull(source.segments, sink.buffer(), &source.placement));
    EXPECT_GE(snapshot().nics[device].bytes_read, 100'000U);
    EXPECT_EQ(snapshot().nics[1 - device].bytes_read, 0U);
  }
}

TEST(TheProvider, NotesRulesThatAreBroken) {
  using namespace transport::ofi;
  const Info info = std::move(discover("strict-cxi-keyed").nics.front());
  const auto fabric = open_object<fid_fabric>(
      "fabric", [&](auto made) { return library().fabric(info->fabric_attr, made, nullptr); });
  const auto domain = open_object<fid_domain>(
      "domain", [&](auto made) { return fi_domain(fabric.get(), info.get(), made, nullptr); });
  const Sink memory(100);
  fi_mr_attr attributes{.mr_iov = &memory.segment, .iov_count = 1, .access = FI_REMOTE_READ};
  const auto region = open_object<fid_mr>(
      "region", [&](auto made) { return fi_mr_regattr(domain.get(), &attributes, 0, made); });
  EXPECT_EQ(fi_mr_key(region.get()), FI_KEY_NOTAVAIL);
  fid_mr* second = nullptr;
  EXPECT_EQ(fi_mr_regattr(domain.get(), &attributes, 0, &second), -FI_ENOKEY);
  attributes.requested_key = std::uint64_t{1} << 32;
  EXPECT_EQ(fi_mr_regattr(domain.get(), &attributes, 0, &second), -FI_EKEYREJECTED);
  EXPECT_EQ(fi_mr_enable(region.get()), -FI_EINVAL);
  EXPECT_EQ(fi_close(&domain->fid), -FI_EBUSY);
  EXPECT_EQ(snapshot().violations.size(), 4U);
  STRICT(violations.clear());
}

}  // namespace
}  // namespace sennit::test
