// Sennit's provider over the strict one: whole endpoints, as a program sees them.
#include <unistd.h>

#include <cstdlib>
#include <deque>
#include <optional>

#include "frontends/libfabric/harness.hpp"
#include "memory/gpu/support.hpp"
#include "transport/ofi/support.hpp"

namespace sennit::test {
namespace {

using strict::snapshot;

constexpr std::size_t mebibyte = 1 << 20;

/// An endpoint on a host with that NIC, or with none.
struct Host {
  explicit Host(const std::string& rail, const Options& options = {.links = "ofi"}) {
    setenv("FI_SENNIT_RAIL", rail.c_str(), 1);
    node.emplace(options);
    unsetenv("FI_SENNIT_RAIL");
  }
  Node* operator->() { return &*node; }

  std::optional<Node> node;
};

/// Returns the bytes that NICs carried for it.
std::size_t send(Host& from, Host& to, std::size_t size, bool tagged = true) {
  const auto carried = [] {
    std::size_t bytes = 0;
    for (const strict::Nic& nic : snapshot().nics) bytes += nic.bytes_sent + nic.bytes_read;
    return bytes;
  };
  const std::size_t before = carried();
  const std::string bytes = pattern(size, size);
  std::string room(size, '.');
  to->receive(FI_ADDR_UNSPEC, room, {.tagged = tagged});
  from->send(from->insert(*to.node), bytes, {.tagged = tagged});
  from->complete();
  to->complete();
  EXPECT_TRUE(room == bytes) << "at size " << size;
  return carried() - before;
}

class Endpoints : public testing::TestWithParam<std::string> {
 protected:
  const std::string rail_ = "strict-" + GetParam();
  const bool reads_ = GetParam() != "efa-direct-plain";
};
INSTANTIATE_TEST_SUITE_P(Strict, Endpoints,
                         testing::Values("efa", "efa-direct", "efa-direct-plain", "cxi", "cxi-keyed"),
                         [](const auto& profile) { return identifier(profile.param); });

// libfabric pull request 10802: efa-direct advertised its limit for RMA to callers whose sends stop at 8 KiB.
TEST_P(Endpoints, KeepTheirAdvertisedLimitsForEachSetOfCapabilities) {
  STRICT(read_limit = 256 << 10);
  for (const std::uint64_t caps :
       std::initializer_list<std::uint64_t>{FI_MSG, FI_TAGGED, FI_RMA, FI_MSG | FI_RMA, 0}) {
    Host here(rail_, {.links = "ofi", .caps = caps});
    Host there(rail_, {.links = "ofi", .caps = caps});
    const fi_addr_t peer = here->insert(*there.node);
    const std::uint64_t granted = here->info->caps;
    const std::size_t limit = here->info->ep_attr->max_msg_size;
    const std::string injected = pattern(here->info->tx_attr->inject_size + 1);

    // The largest size is capped for the test's memory, far above any limit of the NIC's.
    for (const std::size_t size : {injected.size() - 1, mebibyte, std::min(limit, 5 * mebibyte)}) {
      if ((granted & FI_MSG) != 0) send(here, there, size, false);
      if ((granted & FI_TAGGED) != 0) send(here, there, size, true);
      if ((granted & FI_RMA) == 0) continue;
      const Region region(*there.node, size, 1);
      const std::string bytes = pattern(size);
      std::string room(size, '.');
      here->write(peer, bytes, 0, 1, {.flags = FI_COMPLETION | FI_DELIVERY_COMPLETE});
      here->complete();
      here->read(peer, room, 0, 1);
      here->complete();
      EXPECT_TRUE(region.bytes == bytes && room == bytes);
    }

    if ((granted & FI_MSG) != 0) {
      fid_ep* endpoint = here->endpoint.get();
      std::string room(injected.size() - 1, '.');
      there->receive(FI_ADDR_UNSPEC, room, {.tagged = false});
      here->post([&] { return fi_inject(endpoint, injected.data(), room.size(), peer); });
      there->complete();
      EXPECT_TRUE(injected.starts_with(room));
      EXPECT_EQ(fi_inject(endpoint, injected.data(), injected.size(), peer), -FI_EMSGSIZE);
      ASSERT_LT(limit, SIZE_MAX);
      EXPECT_EQ(fi_send(endpoint, injected.data(), limit + 1, nullptr, peer, nullptr), -FI_EMSGSIZE);
    }
  }
  EXPECT_LE(snapshot().largest_send, GetParam().starts_with("efa-direct") ? 8192U : 16384U);
  EXPECT_EQ(snapshot().largest_read, reads_ ? 256U << 10 : 0U);
}

// Open MPI pull request 11076: every registration asked for key 0, which Slingshot refused.
TEST_P(Endpoints, CarryAThousandLiveRegionsWithKeysOfTheCallersChoice) {
  Host here(rail_);
  Host there(rail_);
  const fi_addr_t peer = here->insert(*there.node);
  constexpr std::size_t count = 1000;
  const std::string bytes = pattern(70'000 + count);
  const auto piece = [&](std::size_t index) { return std::string_view(bytes).substr(index, 70'000); };
  const auto key = [](std::size_t index) { return UINT32_MAX - 4099 * index; };

  std::deque<Region> regions;
  for (std::size_t index = 0; index < count; ++index)
    regions.emplace_back(*there.node, piece(0).size(), key(index));
  for (std::size_t index = 0; index < count; ++index) {
    here->write(peer, piece(index), 0, key(index), {.flags = FI_COMPLETION | FI_DELIVERY_COMPLETE});
  }
  here->complete(count);
  if (GetParam().starts_with("cxi")) {
    EXPECT_GE(snapshot().live_regions, count);
  }
  for (std::size_t index = 0; index < count; ++index)
    ASSERT_TRUE(regions[index].bytes == piece(index)) << index;
}

TEST_P(Endpoints, MoveBulkDataWithNoCopyWhereTheNicReads) {
  Host here(rail_);
  Host there(rail_);
  EXPECT_GE(send(here, there, 4 * mebibyte), 4 * mebibyte);
  EXPECT_EQ(snapshot().nics[0].bytes_sent < 8192, reads_);
}

// libfabric pull request 12066: without peer-to-peer, a GPU registration succeeded but was of no use.
TEST(GpuEndpoints, MoveDeviceMemoryWhetherOrNotTheNicReachesIt) {
  using strict::Gpu;
  for (const gpu::Kind vendor : gpu::vendors()) gpu::start(vendor);
  const Options options{.links = "ofi", .caps = FI_TAGGED | FI_RMA | FI_HMEM};
  for (const gpu::Kind vendor : gpu::vendors()) {
    for (const Gpu reach : {Gpu::reached, Gpu::not_offered, Gpu::bounced, Gpu::refused, Gpu::no_descriptor}) {
      STRICT(gpu = reach);
      Host here("strict-efa", options);
      Host there("strict-efa", options);
      const fi_addr_t peer = here->insert(*there.node);
      const gpu::Memory ours(vendor, 4 * mebibyte);
      const gpu::Memory theirs(vendor, 4 * mebibyte, 1);
      const iovec range{theirs.data(), theirs.size()};
      const fi_mr_attr attributes{.mr_iov = &range,
                                  .iov_count = 1,
                                  .access = remote_access | FI_RECV,
                                  .requested_key = 1,
                                  .iface = vendor == gpu::Kind::cuda ? FI_HMEM_CUDA : FI_HMEM_ROCR,
                                  .device = {.cuda = 1}};
      fid_mr* made = nullptr;
      check(fi_mr_regattr(there->domain.get(), &attributes, 0, &made), "fi_mr_regattr");
      const Owned<fid_mr> region(made);
      ASSERT_NE(fi_mr_desc(made), nullptr);

      unsigned seed = 0;
      for (const std::size_t size : {std::size_t{1}, std::size_t{65535}, std::size_t{65537}, 4 * mebibyte}) {
        SCOPED_TRACE(testing::Message()
                     << memory::name(vendor) << ", reach " << int(reach) << ", size " << size);
        STRICT(nics[0].bytes_read = state.nics[0].bytes_written = 0);
        const std::span<char> buffer(reinterpret_cast<char*>(ours.data()), size);
        ours.fill(++seed, size);
        there->receive(FI_ADDR_UNSPEC, {reinterpret_cast<char*>(theirs.data()), size},
                       {.descriptor = fi_mr_desc(made)});
        here->send(peer, {buffer.data(), size});
        here->complete();
        there->complete();
        EXPECT_TRUE(theirs.holds(seed, size));
        ours.fill(++seed, size);
        here->write(peer, {buffer.data(), size}, 0, 1, {.flags = FI_COMPLETION | FI_DELIVERY_COMPLETE});
        here->complete();
        EXPECT_TRUE(theirs.holds(seed, size));
        theirs.fill(++seed, size);
        here->read(peer, buffer, 0, 1);
        here->complete();
        EXPECT_TRUE(ours.holds(seed, size));
      }
      EXPECT_EQ(snapshot().nics[0].bytes_read + snapshot().nics[0].bytes_written >= 12 * mebibyte,
                reach == Gpu::reached);
    }
  }
}

TEST(GpuEndpoints, NeverRegisterARegionWhoseMemoryWasFreed) {
  const Options options{.links = "ofi", .caps = FI_TAGGED | FI_RMA | FI_HMEM};
  for (const gpu::Kind vendor : gpu::vendors()) gpu::start(vendor);
  for (const gpu::Kind vendor : gpu::vendors()) {
    Host here("strict-efa", options);
    Host there("strict-efa", options);
    std::optional<gpu::Memory> theirs(std::in_place, vendor, mebibyte);
    const std::byte* address = theirs->data();
    fid_mr* made = nullptr;
    check(fi_mr_reg(there->domain.get(), address, mebibyte, remote_access, 0, 1, 0, &made, nullptr),
          "fi_mr_reg");
    const Owned<fid_mr> region(made);
    theirs.emplace(vendor, mebibyte);
    ASSERT_EQ(theirs->data(), address);
    theirs->fill(2, mebibyte);
    std::string room(mebibyte, '.');
    here->read(here->insert(*there.node), room, 0, 1);
    here->complete();
    EXPECT_TRUE(std::ranges::equal(std::as_bytes(std::span(room)), gpu::pattern(2, mebibyte)));
    EXPECT_EQ(snapshot().device_registrations, 0U);
  }
}

TEST(Registering, IsLeftToLargerBuffersWhereItIsDearUnlessTheyAreInARegion) {
  for (const bool cached : {false, true}) {
    STRICT(caches_keys = cached);
    Host here("strict-efa");
    Host there("strict-efa");
    const auto is_read = [&](const std::string& bytes) {
      STRICT(nics[0].bytes_read = 0);
      std::string room(bytes.size(), '.');
      there->receive(FI_ADDR_UNSPEC, room);
      here->send(here->insert(*there.node), bytes);
      here->complete();
      there->complete();
      EXPECT_TRUE(room == bytes);
      return snapshot().nics[0].bytes_read >= bytes.size();
    };
    EXPECT_EQ(is_read(pattern(200'000)), cached);
    EXPECT_TRUE(is_read(pattern(mebibyte)));
    const Region region(*here.node, 200'000, 1, FI_SEND);
    EXPECT_TRUE(is_read(region.bytes));
    const std::size_t before = snapshot().registrations;
    EXPECT_TRUE(is_read(region.bytes));
    EXPECT_EQ(snapshot().registrations, before + 1) << "only the destination is registered again";
  }
}

TEST(Fences, ThatFallBackWaitForNothingThatCameLater) {
  Options options{.links = "ofi"};
  options.caps |= FI_FENCE;
  Host here("strict-efa", options);
  Host there("strict-efa", options);
  send(here, there, 8);
  const fi_addr_t peer = here->insert(*there.node);
  const Region source(*here.node, 2 * mebibyte, 1);
  const Region target(*there.node, 2 * mebibyte, 2);
  STRICT(refuses_host_buffers = true);
  here->write(peer, source.bytes, 0, 2, {.id = 1, .flags = FI_COMPLETION | FI_FENCE});
  here->send(peer, source.bytes, {.id = 2});
  here->complete();
  EXPECT_TRUE(target.bytes == source.bytes);
  std::string room(source.bytes.size(), '.');
  there->receive(FI_ADDR_UNSPEC, room);
  there->complete();
  here->complete();
}

TEST(MixedHosts, EachPairTakesTheBestLinkThatBothHave) {
  const Options apart{.links = "ofi,tcp"};
  Host first("strict-cxi", apart);
  Host second("strict-cxi", apart);
  Host without("", apart);
  Host other("strict-efa", apart);
  for (const std::size_t size : {std::size_t{10'000}, mebibyte}) {
    EXPECT_GE(send(first, second, size), size);
    for (Host* peer : {&without, &other}) {
      EXPECT_LT(send(first, *peer, size), 1000U);
      EXPECT_LT(send(*peer, second, size), 1000U);
    }
  }
}

TEST(MixedHosts, SharedMemoryServesThePeersBesideUs) {
  Host here("strict-cxi", {.links = "shm,ofi,tcp"});
  Host there("strict-cxi", {.links = "shm,ofi,tcp"});
  EXPECT_EQ(send(here, there, mebibyte), 0U);
}

TEST(FailingNic, EndsItsOperationsInErrors) {
  Host here("strict-efa-direct");
  Host there("strict-efa-direct");
  const fi_addr_t peer = here->insert(*there.node);
  const Region region(*there.node, mebibyte, 1);
  std::string room(mebibyte, '.');
  send(here, there, 100);
  STRICT(nics[0].fails_sends = true);
  here->send(peer, room, {.id = 1});
  here->read(peer, room, 0, 1, {.id = 2});
  for (const std::uintptr_t id : {1, 2}) {
    const Completion failed = here->take(id);
    EXPECT_NE(failed.err, 0);
    EXPECT_PRED2(contains, failed.text, "nic0");
  }
}

/// A transfer of a mebibyte with a region, whose NIC reads have been posted but do not move.
struct Stalled {
  template <typename Post>
  explicit Stalled(Post&& post) {
    STRICT(caches_keys = true);
    STRICT(nics[0].holds_reads = true);
    STRICT(nics[0].reads_words = true);
    post(here, here->insert(*there.node));
    here->until([] { return snapshot().nics[0].reads_held > 0; }, "the reads");
  }

  Host there{"strict-cxi"};
  Region region{*there.node, mebibyte, 1};
  Host here{"strict-cxi"};
};

TEST(FailedTransfer, NeverErasesTheRegionThatItWrites) {
  const std::string bytes = pattern(mebibyte);
  Stalled write([&](Host& here, fi_addr_t peer) { here->write(peer, bytes, 0, 1); });
  const std::string before = write.region.bytes;
  STRICT(nics[0].holds_reads = false);
  STRICT(nics[0].fails_reads = true);
  STRICT(nics[0].fails_sends = true);
  EXPECT_NE(write.here->next().err, 0);
  write.here.node.reset();
  write.region.mr.reset();
  EXPECT_TRUE(write.region.bytes == before);
}

TEST(FailedTransfer, NeverShowsWhatARegionHeldAfterItWasClosed) {
  std::string room(mebibyte, '-');
  Stalled read([&](Host& here, fi_addr_t peer) { here->read(peer, room, 0, 1); });
  read.region.mr.reset();
  std::ranges::fill(read.region.bytes, '!');
  STRICT(nics[0].holds_reads = false);
  EXPECT_NE(read.here->next().err, 0);
  EXPECT_EQ(room.find('!'), std::string::npos);
}

TEST(FailingNic, LeavesBulkDataToPacketsIfOnlyItsReadsFail) {
  Host here("strict-efa-direct");
  Host there("strict-efa-direct");
  send(here, there, mebibyte);
  STRICT(nics[0] = {.fails_reads = true});
  send(here, there, mebibyte);
  EXPECT_GE(snapshot().nics[0].bytes_sent, mebibyte);
}

TEST(ForcedNic, ThatCannotReachThePeerGivesTheReasonAndNoTcp) {
  Host here("strict-cxi");
  Host there("strict-efa");
  here->send(here->insert(*there.node), "hello", {.flags = FI_COMPLETION | FI_DELIVERY_COMPLETE});
  const Completion failed = here->next();
  EXPECT_NE(failed.err, 0);
  EXPECT_PRED2(contains, failed.text, "one end has strict-");
}

/// Three endpoints exchange messages, in a process of its own because a warning is given once a process.
void expect_one_warning(const std::function<void(strict::State&)>& fault, const std::string& reason) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto exchange = [&] {
    strict::with_state(fault);
    setenv("FI_SENNIT_CONNECT_TIMEOUT", "2s", 1);
    std::deque<Host> hosts;
    for (int count = 0; count < 3; ++count) hosts.emplace_back("strict-efa", Options{.links = "ofi,tcp"});
    send(hosts[0], hosts[1], mebibyte);
    send(hosts[2], hosts[1], mebibyte);
    _exit(testing::Test::HasFailure() ? 1 : 0);
  };
  EXPECT_EXIT(exchange(), testing::ExitedWithCode(0), "^sennit: warning: [^\n]*" + reason + "[^\n]*\n$");
}

TEST(Fallback, IsToTcpWithOneWarningIfTheNicCannotOpen) {
  expect_one_warning([](strict::State& state) { state.nics[0].opens = false; },
                     "TCP[^\n]*nic0: fi_domain: Permission denied");
}

TEST(Fallback, IsToTcpWithOneWarningIfTheNicCannotReachThePeer) {
  expect_one_warning([](strict::State& state) { state.nics[0].fails_sends = true; },
                     "nic0 cannot reach the peer[^\n]*Using TCP");
}

}  // namespace
}  // namespace sennit::test
