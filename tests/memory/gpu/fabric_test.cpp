// What needs libfabric: FI_HMEM through the provider, and device memory over the NIC link.
#include "frontends/libfabric/harness.hpp"
#include "memory/gpu/routes.hpp"
#include "transport/ofi/strict/strict.hpp"

namespace sennit::test::gpu {
namespace {

constexpr int cuda_api_permitted = 10;
constexpr std::uint64_t mr_dmabuf = std::uint64_t{1} << 40;

fi_hmem_iface iface_of(Kind kind) {
  return kind == Kind::cuda ? FI_HMEM_CUDA : kind == Kind::rocm ? FI_HMEM_ROCR : FI_HMEM_SYSTEM;
}

Options with_hmem(const std::string& links = "shm") {
  Options options{.links = links, .mr_mode = FI_MR_HMEM | FI_MR_ALLOCATED};
  options.caps |= FI_HMEM;
  return options;
}

int try_to_register(Node& node, const void* range, fi_hmem_iface iface, std::uint64_t access,
                    std::uint64_t key, Owned<fid_mr>& region, std::uint64_t flags = 0) {
  fi_mr_attr attributes{
      .mr_iov = static_cast<const iovec*>(range), .iov_count = 1, .access = access, .requested_key = key};
  attributes.iface = iface;
  fid_mr* made = nullptr;
  const int result = fi_mr_regattr(node.domain.get(), &attributes, flags, &made);
  region.reset(made);
  return result;
}

Owned<fid_mr> must_register(Node& node, iovec range, Kind kind, std::uint64_t access, std::uint64_t key) {
  Owned<fid_mr> region;
  check(try_to_register(node, &range, iface_of(kind), access, key, region), "fi_mr_regattr");
  return region;
}

int set_peer_to_peer(Node& node, int mode) {
  return fi_setopt(&node.endpoint->fid, FI_OPT_ENDPOINT, FI_OPT_FI_HMEM_P2P, &mode, sizeof mode);
}

int peer_to_peer(Node& node) {
  int mode = -1;
  std::size_t size = sizeof mode;
  check(fi_getopt(&node.endpoint->fid, FI_OPT_ENDPOINT, FI_OPT_FI_HMEM_P2P, &mode, &size), "fi_getopt");
  return mode;
}

/// One of two processes that have met through the provider.
struct Party {
  Party(const Partner& other, const std::string& links) : partner(other), first(other.rank() == 0) {
    setenv("FI_SENNIT_INTERFACES", "lo", 1);
    node.emplace(with_hmem(links));
    partner.say(node->address());
    peer = node->insert(partner.hear());
  }

  void meet() {
    partner.say();
    partner.hear([&] {
      node->poll();
      std::this_thread::yield();
    });
  }

  /// Sends from the first party to the second.
  Completion pass(std::byte* data, std::size_t size, void* descriptor) {
    fid_ep* endpoint = node->endpoint.get();
    node->post([&] {
      return first ? fi_tsend(endpoint, data, size, descriptor, peer, 5, nullptr)
                   : fi_trecv(endpoint, data, size, descriptor, peer, 5, 0, nullptr);
    });
    return node->next();
  }

  const Partner& partner;
  bool first;
  std::optional<Node> node;
  fi_addr_t peer;
};

/// Loading libfabric's providers takes long, so the children inherit them. A libfabric with GPU support of
/// its own would start a real driver, which they could then not use.
class LoadProviders : public testing::Environment {
  void SetUp() override {
    if (real()) return;
    setenv("FI_PROVIDER_PATH", (std::string(std::getenv("FI_PROVIDER_PATH")) + ":" RAIL_FOLDER).c_str(), 1);
    find_info(make_hints({}).get());
  }
};
[[maybe_unused]] const auto* const providers = testing::AddGlobalTestEnvironment(new LoadProviders);

class Fabric : public EachVendor {};
INSTANTIATE_TEST_SUITE_P(Gpu, Fabric, testing::ValuesIn(vendors()), EachVendor::label);
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(Fabric);

// libfabric PR 12066: without peer access a registration lost its descriptor and its kind.
TEST_P(Fabric, ARegionHasADescriptorAndItsKindWhateverThePeerAccess) {
  for (const std::string_view access : {"on", "absent", "disabled"}) {
    if (real() && access == "absent") continue;
    SCOPED_TRACE(access);
    in_children(2, {vendor}, [&](const Partner& partner) {
      set(vendor, "peer_access", access == "absent" ? 0 : 1);
      if (access == "disabled") setenv("FI_HMEM_DISABLE_P2P", "1", 1);
      setenv("FI_SENNIT_STATS", "on", 1);
      Party party(partner, "shm");
      Node& node = *party.node;
      const Memory mine(vendor, 4 * MiB, party.first || real() ? 0 : 1);
      char* const data = reinterpret_cast<char*>(mine.data());
      Owned<fid_mr> region = must_register(node, {data, mine.size()}, vendor, remote_access, 7);
      void* const descriptor = fi_mr_desc(region.get());
      ASSERT_NE(descriptor, nullptr);
      const long asked = get(vendor, "classifications");
      for (const std::size_t size : {std::size_t{1}, 8 * KiB - 1, 8 * KiB, 8 * KiB + 1, 4 * MiB}) {
        for (unsigned step = 0; step < 3; ++step) {
          mine.fill(party.first == (step < 2) ? step : step + 1, size);
          party.meet();
          if (step == 0) {
            EXPECT_EQ(party.pass(mine.data(), size, descriptor).err, 0);
          } else if (party.first) {
            step == 1 ? node.write(party.peer, {data, size}, 0, 7, {.descriptor = descriptor})
                      : node.read(party.peer, {data, size}, 0, 7, {.descriptor = descriptor});
            node.complete();
          }
          party.meet();
          EXPECT_TRUE(mine.holds(step, size)) << size << " bytes, step " << step;
        }
      }
      EXPECT_EQ(get(vendor, "classifications"), asked) << "the descriptor did not keep the kind";
      party.meet();
      region.reset();
      testing::internal::CaptureStderr();
      party.node.reset();
      EXPECT_TRUE(mentions(testing::internal::GetCapturedStderr(),
                           access == "on" ? "GPU bytes: ipc" : "GPU bytes: staged"));
    });
  }
}

TEST_P(Fabric, APeerUnmapsASourceWhenItsRegionCloses) {
  if (real()) GTEST_SKIP() << "only a double counts mappings";
  in_children(2, {vendor}, [&](const Partner& partner) {
    Party party(partner, "shm");
    const Memory mine(vendor, 4 * MiB);
    Owned<fid_mr> region =
        must_register(*party.node, {mine.data(), mine.size()}, vendor, FI_SEND | FI_RECV, 0);
    EXPECT_EQ(party.pass(mine.data(), mine.size(), fi_mr_desc(region.get())).err, 0);
    EXPECT_EQ(get(vendor, "mappings"), party.first ? 0 : 1);
    party.meet();
    region.reset();
    while (get(vendor, "mappings") > 0) party.node->poll();
    party.meet();
  });
}

// Open MPI PR 11076: it asks for the key 0 for every device buffer, or registers none.
TEST_P(Fabric, TakesManyRegionsWithTheKeyZeroAndBuffersWithNone) {
  for (const char* links : {"shm", "tcp"}) {
    in_children(2, {vendor}, [&](const Partner& partner) {
      constexpr std::size_t count = 1000;
      constexpr std::size_t size = 9000;
      Party party(partner, links);
      Node& node = *party.node;
      EXPECT_EQ(node.info->domain_attr->mr_mode & (FI_MR_HMEM | FI_MR_PROV_KEY), 0);
      const Memory mine(vendor, count * size);
      mine.fill(party.first ? 1 : 2, mine.size());
      std::vector<Owned<fid_mr>> regions(count);
      for (std::size_t i = 0; i < count; ++i) {
        regions[i] = must_register(node, {mine.data() + i * size, size}, vendor, FI_SEND | FI_RECV, 0);
      }
      for (std::size_t i = 0; i < count; ++i) {
        ASSERT_EQ(party.pass(mine.data() + i * size, size, fi_mr_desc(regions[i].get())).err, 0);
      }
      EXPECT_TRUE(mine.holds(1, mine.size()));

      for (const std::size_t length : {std::size_t{1}, MiB}) {
        const Memory unregistered(vendor, length);
        unregistered.fill(party.first ? 3 : 4, length);
        EXPECT_EQ(party.pass(unregistered.data(), length, nullptr).err, 0);
        EXPECT_TRUE(unregistered.holds(3, length));
      }

      const iovec range{mine.data(), size};
      const Owned<fid_mr> remote = must_register(node, range, vendor, remote_access, 0);
      Owned<fid_mr> duplicate;
      EXPECT_EQ(try_to_register(node, &range, iface_of(vendor), remote_access, 0, duplicate), -FI_ENOKEY);
      party.meet();
    });
  }
}

TEST_P(Fabric, InjectsAndFetchesAtomicallyWithDeviceMemory) {
  alone(vendor, [&] {
    Node node(with_hmem());
    const fi_addr_t self = node.insert(node);
    using Words = std::array<std::uint64_t, 4>;
    const Memory mine(vendor, sizeof(Words));
    mine.write(bytes_of(Words{5, 100, 0, 0}));
    // With no kind named, the provider finds it.
    const Owned<fid_mr> region =
        must_register(node, {mine.data(), mine.size()}, Kind::host, remote_access, 1);
    fid_ep* endpoint = node.endpoint.get();
    check(fi_inject_write(endpoint, mine.data(), 8, self, 24, 1), "fi_inject_write");
    check(fi_fetch_atomic(endpoint, mine.data(), 1, nullptr, mine.data() + 16, nullptr, self, 8, 1, FI_UINT64,
                          FI_SUM, nullptr),
          "fi_fetch_atomic");
    node.complete();
    EXPECT_EQ(load<Words>(mine.read(sizeof(Words)).data()), (Words{5, 105, 100, 5}));
  });
}

TEST_P(Fabric, NobodySleepsThroughTheEndOfACopy) {
  alone(vendor, [&] {
    Options options = with_hmem();
    options.wait = FI_WAIT_UNSPEC;
    Node node(options);
    const fi_addr_t self = node.insert(node);
    const Memory from(vendor, 3 * MiB);
    const Memory to(vendor, 3 * MiB);
    from.fill(1, from.size());
    for (const int mode : {FI_HMEM_P2P_ENABLED, FI_HMEM_P2P_DISABLED}) {
      to.fill(2, to.size());
      ASSERT_EQ(set_peer_to_peer(node, mode), 0);
      check(fi_recv(node.endpoint.get(), to.data(), to.size(), nullptr, self, nullptr), "fi_recv");
      check(fi_send(node.endpoint.get(), from.data(), from.size(), nullptr, self, nullptr), "fi_send");
      fi_cq_tagged_entry entry{};
      for (int i = 0; i < 2; ++i)
        ASSERT_EQ(fi_cq_sread(node.queue.get(), &entry, 1, nullptr, patience_ms), 1);
      EXPECT_TRUE(to.holds(1, to.size()));
    }
  });
}

TEST_P(Fabric, RegistersADmabufByItsAddress) {
  alone(vendor, [&] {
    Node node(with_hmem());
    const Memory mine(vendor, 8192);
    mine.fill(1, 8192);
    struct {
      int descriptor;
      std::uint64_t offset;
      std::size_t size;
      void* base;
    } dmabuf{-1, 100, 5000, mine.data()};
    Owned<fid_mr> region;
    ASSERT_EQ(try_to_register(node, &dmabuf, iface_of(vendor), remote_access, 1, region, mr_dmabuf), 0);
    std::string bytes(5000, '.');
    node.read(node.insert(node), bytes, 0, 1);
    node.complete();
    EXPECT_EQ(std::memcmp(bytes.data(), pattern(101, 5000).data(), 5000), 0);
  });
}

TEST_P(Fabric, NamesAPointerOfTheWrongKind) {
  alone(vendor, [&] {
    Node node(with_hmem());
    std::string host(100, '.');
    const iovec range{host.data(), host.size()};
    Owned<fid_mr> region;
    EXPECT_LT(try_to_register(node, &range, FI_HMEM_ZE, FI_SEND, 0, region), 0);
    region = must_register(node, range, vendor, FI_SEND, 0);
    node.send(node.insert(node), host, {.descriptor = fi_mr_desc(region.get())});
    const Completion wrong = node.next();
    EXPECT_EQ(wrong.err, FI_EINVAL);
    EXPECT_TRUE(mentions(wrong.text, "but it is host memory"));

    // The vendor's own host memory may go by the vendor's name.
    const Memory device(vendor, 8);
    static std::array<std::byte, 4096> pinned{};
    device.pin(pinned.data(), pinned.size());
    region = must_register(node, {pinned.data(), 8}, vendor, FI_SEND, 0);
    node.send(0, {reinterpret_cast<char*>(pinned.data()), 8}, {.descriptor = fi_mr_desc(region.get())});
    node.complete();
  });
}

TEST_P(Fabric, FollowsThePeerToPeerOption) {
  in_children(2, {vendor}, [&](const Partner& partner) {
    Party party(partner, "tcp");
    Node& node = *party.node;
    const Memory mine(vendor, MiB);
    EXPECT_EQ(peer_to_peer(node), FI_HMEM_P2P_ENABLED);
    EXPECT_EQ(set_peer_to_peer(node, 99), -FI_EINVAL);
    for (const int mode :
         {FI_HMEM_P2P_REQUIRED, FI_HMEM_P2P_PREFERRED, FI_HMEM_P2P_DISABLED, FI_HMEM_P2P_ENABLED}) {
      ASSERT_EQ(set_peer_to_peer(node, mode), 0);
      EXPECT_EQ(peer_to_peer(node), mode);
      party.meet();
      const Completion completion = party.pass(mine.data(), MiB, nullptr);
      EXPECT_EQ(completion.err != 0, mode == FI_HMEM_P2P_REQUIRED);
      EXPECT_TRUE(completion.err == 0 || mentions(completion.text, "FI_HMEM_P2P_REQUIRED forbids staging"));
    }
    party.meet();
  });
  in_children(2, {vendor}, [&](const Partner& partner) {
    Party party(partner, "shm");
    const Memory mine(vendor, MiB);
    EXPECT_EQ(set_peer_to_peer(*party.node, party.first ? FI_HMEM_P2P_DISABLED : FI_HMEM_P2P_REQUIRED), 0);
    party.meet();
    EXPECT_TRUE(mentions(party.pass(mine.data(), MiB, nullptr).text, "switched off at one end"));
    party.meet();
  });
  alone(vendor, [&] {
    setenv("FI_HMEM_DISABLE_P2P", "1", 1);
    Node node(with_hmem());
    EXPECT_EQ(set_peer_to_peer(node, FI_HMEM_P2P_REQUIRED), 0);
    EXPECT_EQ(peer_to_peer(node), FI_HMEM_P2P_DISABLED);
  });
}

int permit_cuda_calls(bool permitted) {
  const Node node;
  return fi_setopt(&node.endpoint->fid, FI_OPT_ENDPOINT, cuda_api_permitted, &permitted, sizeof permitted);
}

TEST(Cuda, CannotPromiseToMakeNoCalls) {
  alone(Kind::cuda, [] {
    EXPECT_EQ(permit_cuda_calls(true), 0);
    EXPECT_EQ(permit_cuda_calls(false), -FI_EOPNOTSUPP);
  });
}

TEST_P(Fabric, AsksNoDriverForAProgramWithoutHmem) {
  NEEDS_THE_DOUBLE();
  alone(vendor, [&] {
    Node node;
    EXPECT_EQ(node.info->caps & FI_HMEM, 0U);
    std::string room(8, '.');
    node.receive(FI_ADDR_UNSPEC, room);
    node.send(node.insert(node), "8 bytes.", {.descriptor = context_of(1)});
    node.complete(2);
    EXPECT_EQ(get(vendor, "classifications"), 0);
  });
}

TEST(NoGpu, OffersNoDeviceMemoryAndWorksAllTheSame) {
  in_children(1, {}, [](const Partner&) {
    memory::discover_devices();
    if (memory::devices_present()) return;
    EXPECT_EQ(find_info(make_hints(with_hmem()).get()), nullptr);
    EXPECT_EQ(permit_cuda_calls(false), -FI_EINVAL);
    Node node;
    EXPECT_EQ(set_peer_to_peer(node, FI_HMEM_P2P_REQUIRED), -FI_EOPNOTSUPP);
    node.send(node.insert(node), "text");
    node.complete();
  });
}

/// The double of a NIC works within one process, and on the doubles' memory only.
Route over_a_nic(const std::string& profile, strict::Gpu reach = strict::Gpu::reached) {
  return {"ofi", 1, "strict-" + profile, {}, [reach] {
            strict::with_state([&](strict::State& state) { state.gpu = reach; });
          }};
}

void exchange_by_the_rules(Rank& rank, Kind kind, Path path, std::size_t limit = memory::small_transfer) {
  exchange_all_sizes(rank, kind, 0, true, path, limit);
  EXPECT_EQ(strict::snapshot().violations, std::vector<std::string>());
}

TEST_P(Fabric, GoesThroughANicThatReachesTheGpu) {
  NEEDS_THE_DOUBLE();
  for (const char* profile : {"efa", "efa-direct", "cxi"}) {
    on_route(over_a_nic(profile), {vendor},
             [&](Rank& rank) { exchange_by_the_rules(rank, vendor, Path::nic); });
  }
  // Host memory up to the link's eager limit is sent unasked.
  for (const auto& kinds :
       {std::pair(vendor, Kind::host), std::pair(Kind::host, vendor),
        std::pair(vendor, vendor == vendors().front() ? vendors().back() : vendors().front())}) {
    on_route(over_a_nic("efa"), {kinds.first, kinds.second}, [&](Rank& rank) {
      exchange_by_the_rules(rank, rank.first ? kinds.first : kinds.second, Path::nic, 128 * KiB);
    });
  }
}

TEST_P(Fabric, IsStagedOverANicThatDoesNot) {
  NEEDS_THE_DOUBLE();
  Route disabled = over_a_nic("efa");
  disabled.prepare = [prepare = disabled.prepare] {
    prepare();
    setenv("FI_HMEM_DISABLE_P2P", "1", 1);
  };
  for (const Route& route :
       {over_a_nic("efa", strict::Gpu::not_offered), over_a_nic("efa", strict::Gpu::no_descriptor),
        over_a_nic("efa-direct-plain"), disabled}) {
    on_route(route, {vendor}, [&](Rank& rank) { exchange_by_the_rules(rank, vendor, Path::staged); });
  }
}

}  // namespace
}  // namespace sennit::test::gpu
