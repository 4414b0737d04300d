// A whole paged cache through the C interface, over the strict provider, in counts.
#include <deque>
#include <numeric>

#include "capi/c_support.hpp"
#include "memory/gpu/support.hpp"
#include "transport/ofi/support.hpp"

namespace sennit::test {
namespace {

constexpr std::size_t layers = 80;
constexpr std::size_t pages = 1250;
constexpr std::size_t page = 128;
/// Every other page is used, so that none are merged.
constexpr std::size_t layer_size = 2 * pages * page;

/// An endpoint with a tensor for each layer.
struct Holder {
  Holder(const std::string& rail, gpu::Kind kind, int device) {
    const std::array<const char*, 5> settings{"links", "ofi", "rail", rail.c_str(), nullptr};
    const sennit_options options{
        .struct_size = sizeof options, .flags = SENNIT_MANUAL_PROGRESS, .settings = settings.data()};
    EXPECT_OK(sennit_open(&options, &endpoint));
    for (sennit_region*& region : regions)
      EXPECT_OK(sennit_register(endpoint, tensors.emplace_back(kind, layer_size, device).data(), layer_size,
                                0, &region));
  }
  ~Holder() {
    for (sennit_region* region : regions) sennit_region_free(region);
    sennit_endpoint_free(endpoint);
  }

  sennit_endpoint* endpoint = nullptr;
  std::deque<gpu::Memory> tensors;
  std::array<sennit_region*, layers> regions{};
};

void move_a_cache(const std::string& rail, gpu::Kind kind) {
  const Holder ours(rail, kind, 0);
  const Holder theirs(rail, kind, kind == gpu::Kind::host ? 0 : 1);
  const auto finish = [&](Request& request) {
    const auto deadline = std::chrono::steady_clock::now() + std::chrono::minutes(2);
    while (sennit_test(&request) == SENNIT_PENDING && std::chrono::steady_clock::now() < deadline) {
      sennit_progress(ours.endpoint);
      sennit_progress(theirs.endpoint);
    }
    return sennit_test(&request);
  };
  Request connection;
  ASSERT_OK(sennit_connect(ours.endpoint, sennit_address(theirs.endpoint), patience, &connection));
  ASSERT_OK(finish(connection));

  std::vector<std::uint64_t> order(pages);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::shuffle(order, std::mt19937(1));
  std::vector<sennit_blocks> lists;
  std::vector<std::unique_ptr<sennit_remote, decltype(&sennit_remote_free)>> remotes;
  for (std::size_t layer = 0; layer < layers; ++layer) {
    sennit_region_info info{.struct_size = sizeof info};
    ASSERT_OK(sennit_region_query(theirs.regions[layer], &info));
    sennit_remote* remote = nullptr;
    ASSERT_OK(sennit_attach(ours.endpoint, connection.peer, info.handle, info.handle_size, 0, &remote));
    remotes.emplace_back(remote, sennit_remote_free);
    lists.push_back({sizeof(sennit_blocks),
                     ours.tensors[layer].data(),
                     layer_size,
                     remote,
                     pages,
                     {.stride = 2 * page},
                     {.list = order.data(), .stride = 2 * page},
                     {.first = page}});
  }

  unsigned seed = 0;
  for (const sennit_direction direction : {SENNIT_READ, SENNIT_WRITE}) {
    for (const bool first_use : {true, false}) {
      const Holder& source = direction == SENNIT_READ ? theirs : ours;
      for (const gpu::Memory& tensor : source.tensors) tensor.fill(++seed, layer_size);
      const strict::State before = strict::snapshot();
      Request request;
      const sennit_notice notice{"done", 4, 7};
      ASSERT_OK(sennit_move(direction, lists.data(), layers, &notice, &request));
      ASSERT_OK(finish(request));
      const strict::State after = strict::snapshot();

      for (std::size_t layer = 0; layer < layers; ++layer) {
        const auto here = ours.tensors[layer].read(layer_size);
        const auto there = theirs.tensors[layer].read(layer_size);
        for (std::size_t i = 0; i < pages; ++i)
          ASSERT_EQ(std::memcmp(&here[2 * page * i], &there[2 * page * order[i]], page), 0)
              << layer << ", " << i;
      }
      const auto moved = [](const strict::State& state) {
        return state.nics[0].bytes_read + state.nics[0].bytes_written;
      };
      EXPECT_GE(moved(after) - moved(before), layers * pages * page);
      if (first_use) continue;
      EXPECT_EQ(after.registrations, before.registrations);
      EXPECT_EQ(after.accesses - before.accesses, layers * pages);
      EXPECT_LT(after.doorbells - before.doorbells, layers * pages / 8);
      EXPECT_LT(after.nics[0].bytes_sent - before.nics[0].bytes_sent, 512U)
          << "only the notification is in packets";
    }
  }
  EXPECT_GE(strict::snapshot().deepest_queue, 128U);
  sennit_peer_info info{.struct_size = sizeof info};
  ASSERT_OK(sennit_peer_query(ours.endpoint, connection.peer, &info));
  EXPECT_EQ(info.direct_bytes, 4 * layers * pages * page);
  EXPECT_EQ(info.device_direct_bytes, kind == gpu::Kind::host ? 0 : info.direct_bytes);
  EXPECT_EQ(info.device_staged_bytes, 0U);
}

class PagedCache : public testing::TestWithParam<std::string> {
 protected:
  static void SetUpTestSuite() {
    for (const gpu::Kind vendor : gpu::vendors()) gpu::start(vendor);
  }
};
INSTANTIATE_TEST_SUITE_P(Strict, PagedCache, testing::Values("efa", "efa-direct", "cxi"),
                         [](const auto& profile) { return identifier(profile.param); });

TEST_P(PagedCache, InHostMemoryGoesStraightToTheNicAndIsRegisteredOnce) {
  move_a_cache("strict-" + GetParam(), gpu::Kind::host);
}

TEST_P(PagedCache, InDeviceMemoryGoesStraightToTheNicAndIsRegisteredOnce) {
  if (gpu::vendors().empty()) GTEST_SKIP() << "this build has no GPU's headers";
  move_a_cache("strict-" + GetParam(), GetParam() == "cxi" ? gpu::vendors().back() : gpu::vendors().front());
}

}  // namespace
}  // namespace sennit::test
