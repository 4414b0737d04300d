// Regions, and one-sided reads and writes.
#include <sys/wait.h>

#include <sys/mman.h>
#include <csignal>

#include <utility>

#include "frontends/libfabric/fixture.hpp"

namespace sennit::test {
namespace {

constexpr With delivered{.flags = FI_COMPLETION | FI_DELIVERY_COMPLETE};

using Memory = Pair;
ON_EACH_LINK(Memory);

TEST(Regions, KeysClashOnlyAmongRemoteRegions) {
  Node node;
  std::vector<Region> local;
  local.reserve(100);
  for (int i = 0; i < 100; ++i) {
    EXPECT_NE(fi_mr_desc(local.emplace_back(node, 64, 0, FI_SEND | FI_RECV | FI_READ | FI_WRITE).mr.get()),
              nullptr);
  }
  for (const std::uint64_t wanted : {0UL, key}) {
    Region first(node, 64, wanted);
    EXPECT_EQ(fi_mr_key(first.mr.get()), wanted);
    EXPECT_NE(fi_mr_desc(first.mr.get()), nullptr);
    fid_mr* second = nullptr;
    EXPECT_EQ(
        fi_mr_reg(node.domain.get(), first.bytes.data(), 1, FI_REMOTE_READ, 0, wanted, 0, &second, nullptr),
        -FI_ENOKEY);
    first.mr.reset();
    EXPECT_NO_THROW(Region(node, 64, wanted));
  }
}

TEST_P(Memory, WritesAndReadsEverySizeAtAnOffset) {
  open();
  for (const std::size_t size : edge_sizes()) {
    SCOPED_TRACE(size);
    const Region region(*b, size + 6, key);
    const std::string sent = pattern(size, size);
    a->write(to_b, sent, 3, key, delivered);
    const Completion written = a->next();
    ASSERT_EQ(written.err, 0) << written.text;
    EXPECT_EQ(written.flags & ~FI_COMPLETION, FI_RMA | FI_WRITE);
    ASSERT_TRUE(region.bytes == "..." + sent + "...");

    std::string room(size + 1, '-');
    a->read(to_b, {room.data(), size}, 3, key);
    EXPECT_EQ(a->next().flags & ~FI_COMPLETION, FI_RMA | FI_READ);
    ASSERT_TRUE(room == sent + "-");
  }
  EXPECT_TRUE(b->completions.empty());
}

TEST_P(Memory, ObeysTheGrantedKeyAndAddressModes) {
  constexpr int basic = 1;  // FI_MR_BASIC, of which libfabric 2 warns.
  for (const int mode :
       {FI_MR_VIRT_ADDR, FI_MR_PROV_KEY, FI_MR_VIRT_ADDR | FI_MR_PROV_KEY | FI_MR_ALLOCATED, basic}) {
    options.mr_mode = mode;
    open();
    const int granted = b->info->domain_attr->mr_mode;
    EXPECT_EQ(granted, mode & ~FI_MR_ALLOCATED);
    const Region other(*b, 8, 1);
    const Region region(*b, 8, (granted & (FI_MR_PROV_KEY | basic)) != 0 ? 1 : 2);
    const bool by_address = (granted & (FI_MR_VIRT_ADDR | basic)) != 0;
    const std::uint64_t base = by_address ? reinterpret_cast<std::uintptr_t>(region.bytes.data()) : 0;
    a->write(to_b, "text", base + 2, fi_mr_key(region.mr.get()), delivered);
    a->complete();
    EXPECT_EQ(region.bytes + other.bytes, "..text..........") << mode;
  }
}

// As MPICH does for a dynamic window.
TEST_P(Memory, ARegionMayCoverEveryAddress) {
  open();
  fid_mr* all = nullptr;
  check(fi_mr_reg(b->domain.get(), nullptr, UINTPTR_MAX, remote_access, 0, key, 0, &all, nullptr),
        "fi_mr_reg");
  const Owned<fid_mr> owner(all);
  std::string target(4, '.');
  a->write(to_b, "text", reinterpret_cast<std::uintptr_t>(target.data()), key, delivered);
  a->complete();
  EXPECT_EQ(target, "text");
}

TEST_P(Memory, GathersAndScattersAcrossRegions) {
  open();
  ASSERT_GE(a->info->tx_attr->rma_iov_limit, 2U);
  for (const std::size_t half : {6UL, 300'000UL}) {
    const Region first(*b, half + 1, 1);
    const Region second(*b, half, 2);
    const std::string expected = pattern(2 * half);
    std::string local = expected;
    const std::array<iovec, 3> segments{
        {{&local[0], 1}, {&local[1], half + 1}, {&local[half + 2], half - 2}}};
    const std::array<fi_rma_iov, 2> places{{{1, half, 1}, {0, half, 2}}};
    const fi_msg_rma message{segments.data(), nullptr, 3, to_b, places.data(), 2};
    a->post([&] { return fi_writemsg(a->endpoint.get(), &message, delivered.flags); });
    a->complete();
    EXPECT_TRUE(first.bytes + second.bytes == "." + expected);
    local.assign(local.size(), '-');
    a->post([&] { return fi_readmsg(a->endpoint.get(), &message, FI_COMPLETION); });
    a->complete();
    EXPECT_TRUE(local == expected);
  }
}

TEST_P(Memory, EachShortCallCountsOnceAtBothEnds) {
  options.caps |= FI_RMA_EVENT;
  options.counted = FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE;
  options.selective = true;
  open();
  const Region region(*b, 6, key);
  fid_ep* from = a->endpoint.get();
  std::string local = "abcde---";
  const iovec out{&local[4], 1};
  const iovec in{&local[6], 2};
  a->post([&] { return fi_write(from, &local[0], 1, nullptr, to_b, 0, key, nullptr); });
  a->post([&] { return fi_writedata(from, &local[1], 1, nullptr, 11, to_b, 1, key, nullptr); });
  a->post([&] { return fi_inject_write(from, &local[2], 1, to_b, 2, key); });
  a->post([&] { return fi_inject_writedata(from, &local[3], 1, 12, to_b, 3, key); });
  local[2] = local[3] = '!';
  a->post([&] { return fi_writev(from, &out, nullptr, 1, to_b, 4, key, nullptr); });
  b->until([&] { return fi_cntr_read(b->counter.get()) == 5; }, "counting remote writes");
  a->post([&] { return fi_read(from, &local[5], 1, nullptr, to_b, 0, key, nullptr); });
  a->post([&] { return fi_readv(from, &in, nullptr, 1, to_b, 2, key, nullptr); });
  a->until([&] { return fi_cntr_read(a->counter.get()) >= 7; }, "counting writes and reads");
  catch_up();
  EXPECT_EQ(region.bytes, "abcde.");
  EXPECT_EQ(local, "ab!!eacd");
  EXPECT_EQ(fi_cntr_read(a->counter.get()), 7U);
  EXPECT_EQ(fi_cntr_read(b->counter.get()), 7U);
  EXPECT_TRUE(a->completions.empty());
  EXPECT_EQ(b->next().data, 11U);
  EXPECT_EQ(b->next().data, 12U);
}

TEST_P(Memory, ACounterBoundToARegionCountsOnlyItsWrites) {
  options.caps |= FI_RMA_EVENT;
  options.counted = FI_SEND;
  open();
  const Region other(*b, 4, 1);
  const Region region(*b, 4, 2, remote_access, FI_RMA_EVENT);
  check(fi_mr_bind(region.mr.get(), &b->counter->fid, FI_REMOTE_WRITE), "fi_mr_bind");
  check(fi_mr_enable(region.mr.get()), "fi_mr_enable");
  for (const std::uint64_t target : {2, 1, 2}) a->write(to_b, "text", 0, target, delivered);
  a->complete(3);
  EXPECT_EQ(fi_cntr_read(b->counter.get()), 2U);
}

TEST_P(Memory, WriteDataIsReportedAfterItsBytesAndTakesNoReceive) {
  open();
  b->receive(anyone, {}, {.tagged = false});
  for (const std::size_t size : kinds_of_size) {
    const Region region(*b, size, key);
    const std::string sent = pattern(size);
    a->write(to_b, sent, 0, key, {.data = key + size, .flags = FI_COMPLETION | FI_REMOTE_CQ_DATA});
    const Completion event = b->next();
    EXPECT_EQ(event.flags & ~FI_COMPLETION, FI_RMA | FI_REMOTE_WRITE | FI_REMOTE_CQ_DATA);
    EXPECT_EQ(event.op_context, nullptr);
    EXPECT_EQ(event.data, key + size);
    EXPECT_EQ(event.len, size);
    EXPECT_EQ(event.source, to_a);
    EXPECT_TRUE(region.bytes == sent);
    a->complete();
  }
}

TEST_P(Memory, ABadAccessFailsAndTouchesNothing) {
  open();
  for (const std::size_t size : {8UL, 40'000UL, 1UL << 20}) {
    const Region region(*b, size, 1);
    const Region read_only(*b, size, 2, FI_REMOTE_READ);
    const Region write_only(*b, size, 3, FI_REMOTE_WRITE);
    const Region local_only(*b, size, 4, FI_SEND | FI_RECV);
    Region closed(*b, size, 5);
    closed.mr.reset();
    const std::string sent = pattern(size);
    const std::string dots(size, '.');
    std::string room(size, '-');
    const auto expect_error = [&](const char* what) {
      const Completion completion = a->next();
      EXPECT_NE(completion.err, 0) << what;
      EXPECT_EQ(completion.id(), 6U);
      EXPECT_FALSE(completion.text.empty());
    };
    const std::array<std::pair<std::uint64_t, std::uint64_t>, 7> places{
        {{0, 99}, {0, 4}, {0, 5}, {1, 1}, {size, 1}, {UINT64_MAX - 3, 1}, {0 - size, 1}}};
    for (const auto& [at, wrong] : places) {
      SCOPED_TRACE(testing::Message() << size << " bytes at " << at << " with key " << wrong);
      a->write(to_b, sent, at, wrong, {.id = 6});
      expect_error("write");
      a->read(to_b, room, at, wrong, {.id = 6});
      expect_error("read");
      if (size > 8) continue;
      a->post([&, at = at, wrong = wrong] {
        return fi_atomic(a->endpoint.get(), sent.data(), 1, nullptr, to_b, at, wrong, FI_UINT64, FI_SUM,
                         context_of(6));
      });
      expect_error("atomic");
    }
    a->write(to_b, sent, 0, 2, {.id = 6});
    expect_error("write without the right");
    a->read(to_b, room, 0, 3, {.id = 6});
    expect_error("read without the right");

    // The first place is good, so it must be checked together with the second.
    const iovec segment{const_cast<char*>(sent.data()), size};
    const std::array<fi_rma_iov, 2> halves{{{0, size / 2, 1}, {0, size / 2, 99}}};
    const fi_msg_rma message{&segment, nullptr, 1, to_b, halves.data(), 2, context_of(6)};
    a->post([&] { return fi_writemsg(a->endpoint.get(), &message, FI_COMPLETION); });
    expect_error("write to a good and a bad place");

    catch_up();
    for (const Region* target : {&region, &read_only, &write_only, &local_only, &std::as_const(closed)}) {
      EXPECT_TRUE(target->bytes == dots);
    }
    EXPECT_TRUE(room == std::string(size, '-'));
    a->write(to_b, sent, 0, 1, delivered);
    a->complete();
    EXPECT_TRUE(region.bytes == sent);
  }
}

TEST_P(Memory, NoPeerTouchesARegionOnceItIsClosed) {
  open();
  catch_up();
  const std::string sent = pattern(8 << 20);
  const std::string secret(sent.size(), '!');
  for (int polls = 0; polls < 8; ++polls) {
    Region region(*b, sent.size(), key);
    std::string room(sent.size(), '-');
    a->write(to_b, sent, 0, key);
    a->read(to_b, room, 0, key);
    for (int i = 0; i < polls; ++i) (i % 2 == 0 ? b : a)->poll();
    ASSERT_EQ(fi_close(&region.mr.release()->fid), 0);
    secret.copy(region.bytes.data(), secret.size());
    a->next();
    a->next();
    catch_up();
    EXPECT_TRUE(region.bytes == secret) << polls;
    EXPECT_EQ(room.find("!!!!!!!!"), std::string::npos) << polls;
  }
}

TEST_P(Memory, AFenceWaitsForAllBeforeIt) {
  options.caps |= FI_FENCE;
  open();
  constexpr std::size_t size = 4 << 20;
  Region region(*b, size, key);
  const std::string first = pattern(size, 1);
  const std::string second = pattern(size, 2);
  std::string room(size, '-');
  constexpr With fenced{.flags = FI_COMPLETION | FI_FENCE};
  b->receive(anyone, {});
  a->write(to_b, first, 0, key);
  a->read(to_b, room, 0, key, fenced);
  a->write(to_b, second, 0, key, fenced);
  a->send(to_b, {}, fenced);
  b->complete();
  EXPECT_TRUE(region.bytes == second);
  a->complete(4);
  EXPECT_TRUE(room == first);
}

TEST_P(Memory, KeepsEachOrderThatIsAskedFor) {
  const std::string large = pattern(4 << 20);
  const std::size_t last = large.size() - 1;
  for (const std::uint64_t order : {FI_ORDER_WAW, FI_ORDER_RMA_WAW, FI_ORDER_RAW, FI_ORDER_RMA_RAW,
                                    FI_ORDER_WAR, FI_ORDER_RMA_WAR, FI_ORDER_SAW}) {
    SCOPED_TRACE(order);
    options.orders = order;
    open();
    const fi_ep_attr& limits = *a->info->ep_attr;
    ASSERT_GT(std::min({limits.max_order_raw_size, limits.max_order_war_size, limits.max_order_waw_size}),
              last);
    const Region region(*b, large.size(), key);
    std::string room(large.size(), '-');
    if ((order & (FI_ORDER_WAR | FI_ORDER_RMA_WAR)) != 0) {
      a->read(to_b, room, 0, key);
      a->write(to_b, "!", last, key, delivered);
      a->complete(2);
      EXPECT_EQ(room.back(), '.');
      continue;
    }
    a->write(to_b, large, 0, key, delivered);
    if ((order & (FI_ORDER_WAW | FI_ORDER_RMA_WAW)) != 0) {
      a->write(to_b, "!", last, key, delivered);
      a->complete(2);
      EXPECT_EQ(region.bytes.back(), '!');
    } else if (order == FI_ORDER_SAW) {
      b->receive(anyone, {});
      a->send(to_b, {});
      b->complete();
      EXPECT_TRUE(region.bytes == large);
      a->complete(2);
    } else {
      a->read(to_b, {room.data(), 1}, last, key);
      a->complete(2);
      EXPECT_EQ(room.front(), large.back());
    }
  }
}

TEST_P(Memory, AnOrderedReadDoesNotOvertakeALargeOne) {
  options.orders = FI_ORDER_RMA_RAR;
  open();
  const Region region(*b, 8 << 20, key);
  std::string large(region.bytes.size(), '-');
  std::string small(1, '-');
  a->read(to_b, large, 0, key, {.id = 1});
  a->read(to_b, small, 0, key, {.id = 2});
  EXPECT_EQ(a->next().id(), 1U);
  EXPECT_EQ(a->next().id(), 2U);
  EXPECT_TRUE(large == region.bytes);
}

TEST_P(Memory, ABatchCompletesThoughItsLastPostIsRefused) {
  open();
  constexpr std::size_t block = 8 << 10;
  constexpr std::size_t count = 500;
  const Region region(*b, block * count, key);
  const std::string sent = pattern(block * count);
  for (std::size_t i = 0; i < count; ++i) {
    const std::size_t at = i * 7 % count * block;
    a->write(to_b, {&sent[at], block}, at, key, {.flags = delivered.flags | FI_MORE});
  }
  EXPECT_THROW(a->write(to_b, sent, 0, key, {.flags = FI_INJECT}), std::runtime_error);
  a->complete(count);
  EXPECT_TRUE(region.bytes == sent);
}

/// The arguments of every call that takes a message struct, for one peer.
struct Calls {
  iovec segment;
  fi_ioc elements;
  void* descriptor;
  fi_rma_iov place;
  fi_rma_ioc atomic_place;
  fi_msg untagged;
  fi_msg_tagged tagged;
  fi_msg_rma rma;
  fi_msg_atomic atomic;
};

TEST(Peers, EachCallReachesItsOwnPeerAndOnlyReadsItsArguments) {
  std::deque<Node> nodes;
  for (const char* links : {"tcp", "shm,tcp", "shm,tcp", "shm,tcp", "shm,tcp"})
    nodes.emplace_back(Options{.links = links});
  const std::size_t count = nodes.size();
  std::deque<Region> regions;
  std::vector<std::vector<fi_addr_t>> names(count, std::vector<fi_addr_t>(count));
  for (std::size_t me = 0; me < count; ++me) {
    regions.emplace_back(nodes[me], count * 8, key + me);
    for (std::size_t step = 0; step < count; ++step) {
      const std::size_t peer = (me + 2 * step + 1) % count;
      names[me][peer] = nodes[me].insert(nodes[peer]);
    }
    check(fi_av_remove(nodes[me].av.get(), &names[me][2], 1, 0), "fi_av_remove");
    names[me][2] = nodes[me].insert(nodes[2]);
  }

  std::vector<std::string> expected(count, regions[0].bytes);
  for (std::size_t pair = 0; pair < count * count; ++pair) {
    const std::size_t me = pair / count;
    const std::size_t peer = pair % count;
    SCOPED_TRACE(testing::Message() << me << " to " << peer);
    Node& node = nodes[me];
    Region local(node, 8, 0, FI_SEND | FI_READ | FI_WRITE);
    const std::string sent = pattern(8, pair);
    const fi_addr_t to = names[me][peer];
    // The structs are on a read-only page, which is gone as soon as the call returns.
    const auto call = [&](const std::function<ssize_t(fid_ep*, const Calls&)>& use) {
      void* page = mmap(nullptr, sizeof(Calls), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
      Calls& calls = *static_cast<Calls*>(page);
      calls = {{local.bytes.data(), 8},
               {local.bytes.data(), 8},
               fi_mr_desc(local.mr.get()),
               {me * 8, 8, key + peer},
               {me * 8, 8, key + peer},
               {&calls.segment, &calls.descriptor, 1, to},
               {&calls.segment, &calls.descriptor, 1, to},
               {&calls.segment, &calls.descriptor, 1, to, &calls.place, 1},
               {&calls.elements, &calls.descriptor, 1, to, &calls.atomic_place, 1, FI_UINT8, FI_BXOR}};
      mprotect(page, sizeof(Calls), PROT_READ);
      node.post([&] { return use(node.endpoint.get(), calls); });
      munmap(page, sizeof(Calls));
      ASSERT_EQ(node.take(0).err, 0);
    };
    sent.copy(local.bytes.data(), 8);
    for (const bool tagged : {false, true}) {
      std::string room(8, '.');
      nodes[peer].receive(names[peer][me], room, {.id = 1, .tagged = tagged});
      call([&](fid_ep* from, const Calls& calls) {
        return tagged ? fi_tsendmsg(from, &calls.tagged, 0) : fi_sendmsg(from, &calls.untagged, 0);
      });
      EXPECT_EQ(nodes[peer].take(1).source, names[peer][me]);
      EXPECT_EQ(room, sent);
    }
    call(
        [](fid_ep* from, const Calls& calls) { return fi_writemsg(from, &calls.rma, FI_DELIVERY_COMPLETE); });
    call([](fid_ep* from, const Calls& calls) {
      return fi_atomicmsg(from, &calls.atomic, FI_DELIVERY_COMPLETE);
    });
    std::string before(8, '.');
    fi_ioc result{before.data(), 8};
    call([&](fid_ep* from, const Calls& calls) {
      return fi_fetch_atomicmsg(from, &calls.atomic, &result, nullptr, 1, 0);
    });
    EXPECT_EQ(before, std::string(8, 0));
    local.bytes.assign(8, '-');
    call([](fid_ep* from, const Calls& calls) { return fi_readmsg(from, &calls.rma, 0); });
    EXPECT_EQ(local.bytes, sent);
    expected[peer].replace(me * 8, 8, sent);
    for (std::size_t other = 0; other < count; ++other)
      ASSERT_EQ(regions[other].bytes, expected[other]) << other;
  }
}

TEST_P(Memory, IsReadAndWrittenWhileItsOwnerIsStopped) {
  const char* rail = std::getenv("FI_SENNIT_RAIL");
  const bool on_a_nic = options.links == "ofi" && (rail == nullptr || std::string_view(rail) == "verbs");
  if (options.links != "shm" && !on_a_nic) GTEST_SKIP() << "software needs the owner's process";
  constexpr std::size_t count = 300;
  constexpr std::size_t block = 5000;
  const std::string original = pattern(2 * count * block);
  const Process child([&](const Pipe& parent) {
    Node node(options);
    Region region(node, original.size(), key);
    original.copy(region.bytes.data(), original.size());
    node.receive(meet(node, parent), {});
    node.complete();
    parent.say();
    parent.hear();
  });
  Node node(options);
  const fi_addr_t peer = meet(node, child);
  Region local(node, original.size(), 1, FI_READ | FI_WRITE);
  // NICs have to meet first.
  if (on_a_nic) node.read(peer, local.bytes, 0, key);
  node.complete(on_a_nic ? 1 : 0);
  node.send(peer, {}, {.flags = FI_COMPLETION | FI_DELIVERY_COMPLETE});
  node.complete();
  child.hear();
  ASSERT_EQ(kill(child.id(), SIGSTOP), 0);
  ASSERT_EQ(waitpid(child.id(), nullptr, WUNTRACED), child.id());

  const auto there = [](std::size_t index) { return index * 7 % count * 2 * block; };
  const auto read_all = [&] {
    for (std::size_t i = 0; i < count; ++i) node.read(peer, {&local.bytes[i * block], block}, there(i), key);
    node.complete(count);
  };
  read_all();
  for (std::size_t i = 0; i < count; ++i)
    ASSERT_EQ(local.bytes.compare(i * block, block, original, there(i), block), 0);
  const std::string written = pattern(count * block, 2);
  written.copy(&local.bytes[written.size()], written.size());
  for (std::size_t i = 0; i < count; ++i)
    node.write(peer, {&local.bytes[(count + i) * block], block}, there(i), key);
  node.complete(count);
  read_all();
  EXPECT_TRUE(local.bytes.starts_with(written));
}

}  // namespace
}  // namespace sennit::test
