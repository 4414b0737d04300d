// Threads that use a new peer at once, calling the back end as NIXL does, so that it runs under the
// sanitizers.
#include <dlfcn.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <chrono>
#include <memory>
#include <thread>

#include "nixl/abi.hpp"

namespace sennit::nixl {
namespace {

constexpr std::size_t threads = 3;
constexpr std::size_t block = 64 * 1024;

const Plugin& plugin() {
  return *static_cast<const Plugin*>(dlsym(dlopen(BACK_END, RTLD_NOW | RTLD_NODELETE), "sennit_nixl_plugin"));
}

struct Side {
  Side(const char* name, const char* link, char fill)
      : options{{"links", link}}, memory(threads * block, fill) {
    const Creation creation{name, "SENNIT", &options};
    calls.reset(plugin().create(&creation));
    EXPECT_EQ(calls->register_mem(card, Memory::host, region), Status::ok);
    EXPECT_EQ(calls->get_public_data(region, card.handle), Status::ok);
    EXPECT_EQ(calls->get_conn_info(address), Status::ok);
  }
  ~Side() { calls->deregister_mem(region); }

  Options options;
  std::vector<char> memory;
  Registration card{reinterpret_cast<std::uintptr_t>(memory.data()), memory.size()};
  std::unique_ptr<BackEnd, void (*)(BackEnd*)> calls{nullptr, plugin().destroy};
  Region* region = nullptr;
  std::string address;
};

template <typename Condition>
bool eventually(Condition&& condition) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(60);
  while (!condition()) {
    if (std::chrono::steady_clock::now() > deadline) return false;
    std::this_thread::yield();
  }
  return true;
}

/// Thread 0 releases its read in flight, and thread 1 has no blocks.
void read_block(Side& near, Side& far, Region* remote, std::size_t number) {
  Descriptors ours{};
  Descriptors theirs{};
  if (number != 1) {
    ours.all = {{near.card.address + number * block, block, 0, near.region}};
    theirs.all = {{far.card.address + number * block, block, 0, remote}};
  }
  BackEnd& calls = *near.calls;
  const PostOptions post{std::to_string(number), number != 0};
  Transfer* transfer = nullptr;
  ASSERT_EQ(calls.prep_xfer(Operation::read, ours, theirs, "far", transfer, &post), Status::ok);
  EXPECT_GE(calls.post_xfer(Operation::read, ours, theirs, "far", transfer, &post), Status::ok);
  if (number != 0) {
    EXPECT_TRUE(eventually([&] { return calls.check_xfer(transfer) == Status::ok; }));
  }
  calls.release_req_h(transfer);
}

TEST(Nixl, PostsRaceWithTheDial) {
  for (int round = 0; round < 20; ++round) {
    const char* link = round % 2 == 0 ? "shm" : "tcp";
    Side far("far", link, 'f');
    Side near("near", link, 'n');
    Region* remote = nullptr;
    ASSERT_EQ(near.calls->load_remote_conn_info("far", far.address), Status::ok);
    ASSERT_EQ(near.calls->load_remote_md(far.card, Memory::host, "far", remote), Status::ok);
    std::vector<std::thread> readers;
    for (std::size_t i = 0; i < threads; ++i)
      readers.emplace_back([&, i] { read_block(near, far, remote, i); });
    EXPECT_EQ(near.calls->gen_notif("far", "alone"), Status::ok);
    for (std::thread& reader : readers) reader.join();
    near.calls->unload_md(remote);
    near.calls->disconnect("far");

    Notifications got;
    EXPECT_TRUE(eventually([&] { return far.calls->get_notifs(got) == Status::ok && got.size() >= 3; }));
    std::ranges::sort(got);
    EXPECT_EQ(got, (Notifications{{"near", "1"}, {"near", "2"}, {"near", "alone"}}));
    EXPECT_EQ(std::count(near.memory.begin() + block, near.memory.end(), 'f'), block);
  }
}

}  // namespace
}  // namespace sennit::nixl
