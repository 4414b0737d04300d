// Sleeping, threads, and peers in other processes.
#include <poll.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <csignal>
#include <random>
#include <thread>

#include "frontends/libfabric/fixture.hpp"

namespace sennit::test {
namespace {

using Clock = std::chrono::steady_clock;

using Waiting = Pair;
ON_EACH_LINK(Waiting);

/// Takes one entry, asleep in fi_cq_sread or on the queue's descriptor. A lost wake-up is a timeout.
void sleep_for_entry(Node& node, bool on_descriptor) {
  fi_cq_tagged_entry entry{};
  const auto start = Clock::now();
  ssize_t result =
      on_descriptor ? -FI_EAGAIN : fi_cq_sread(node.queue.get(), &entry, 1, nullptr, patience_ms);
  while (on_descriptor && (result = fi_cq_read(node.queue.get(), &entry, 1)) == -FI_EAGAIN) {
    fid* queue = &node.queue->fid;
    if (fi_trywait(node.fabric.get(), &queue, 1) != 0) continue;
    pollfd waited{-1, POLLIN, 0};
    check(fi_control(queue, FI_GETWAIT, &waited.fd), "FI_GETWAIT");
    if (poll(&waited, 1, patience_ms) == 0) break;
  }
  check(result, "sleeping for an entry");
  if (Clock::now() - start >= std::chrono::milliseconds(patience_ms)) check(-FI_ETIMEDOUT, "waking");
}

TEST_P(Waiting, NoWakeUpIsLost) {
  options.wait = FI_WAIT_FD;
  options.selective = true;
  open();
  catch_up();
  a->detach();
  b->detach();
  const auto play = [](Node& node, fi_addr_t peer, bool serves) {
    std::minstd_rand random(serves ? 1 : 2);
    for (int i = 0; i < (sanitized ? 3000 : 100'000); ++i) {
      node.receive(anyone, {});
      if (!serves) sleep_for_entry(node, random() % 2 == 0);
      // Mostly short, and now and then longer than any spin before a sleep.
      const auto end = Clock::now() + std::chrono::microseconds(random() % (i % 100 == 0 ? 800 : 8));
      while (Clock::now() < end) {
      }
      node.send(peer, {}, {.flags = 0});
      if (serves) sleep_for_entry(node, random() % 2 == 0);
    }
  };
  std::thread other(play, std::ref(*b), to_a, false);
  play(*a, to_b, true);
  other.join();
}

TEST_P(Waiting, SleepersFinishALargeTransfer) {
  options.wait = FI_WAIT_FD;
  const std::string sent = pattern(16 << 20);
  for (const bool on_descriptor : {false, true}) {
    open();
    std::string room(sent.size(), '.');
    b->receive(anyone, room);
    std::thread receiver(sleep_for_entry, std::ref(*b), on_descriptor);
    b->detach();
    a->send(to_b, sent);
    sleep_for_entry(*a, on_descriptor);
    receiver.join();
    EXPECT_TRUE(room == sent);
  }
}

TEST_P(Waiting, AnIdleWaitSleepsUntilItsTimeout) {
  options.wait = FI_WAIT_UNSPEC;
  options.counted = FI_RECV;
  open();
  catch_up();
  const auto switches = [] {
    rusage usage{};
    getrusage(RUSAGE_THREAD, &usage);
    return usage.ru_nvcsw;
  };
  const long before = switches();
  const auto start = Clock::now();
  fi_cq_tagged_entry entry{};
  EXPECT_EQ(fi_cq_sread(b->queue.get(), &entry, 1, nullptr, 0), -FI_EAGAIN);
  EXPECT_EQ(fi_cq_sread(b->queue.get(), &entry, 1, nullptr, 100), -FI_EAGAIN);
  EXPECT_EQ(fi_cntr_wait(b->counter.get(), 1, 0), 0);
  EXPECT_EQ(fi_cntr_wait(b->counter.get(), 2, 0), -FI_ETIMEDOUT);
  EXPECT_EQ(fi_cntr_wait(b->counter.get(), 2, 100), -FI_ETIMEDOUT);
  EXPECT_GE(Clock::now() - start, std::chrono::milliseconds(198));
  EXPECT_LE(switches() - before, 50) << "it kept waking to look";
  // On a crowded machine a short wait can be over before it has had the time to fall asleep.
  if (switches() == before) fi_cq_sread(b->queue.get(), &entry, 1, nullptr, 3000);
  EXPECT_GE(switches() - before, 1) << "it spun";
}

TEST_P(Waiting, AnotherThreadEndsAWait) {
  options.threading = FI_THREAD_SAFE;
  options.wait = FI_WAIT_UNSPEC;
  options.counted = FI_RECV;
  open();
  b->detach();
  // The pause makes it likely that the waiter is asleep; the outcome is the same if it is not.
  const auto expect_wake = [](const std::function<ssize_t()>& wait, const std::function<void()>& wake,
                              ssize_t result) {
    const auto start = Clock::now();
    std::thread waiter([&] { EXPECT_EQ(wait(), result); });
    usleep(10'000);
    wake();
    waiter.join();
    EXPECT_LT(Clock::now() - start, std::chrono::milliseconds(patience_ms));
  };
  fi_cq_tagged_entry entry{};
  const auto read = [&] { return fi_cq_sread(b->queue.get(), &entry, 1, nullptr, patience_ms); };
  const auto count_to = [&](std::uint64_t goal) {
    return [this, goal] { return fi_cntr_wait(b->counter.get(), goal, patience_ms); };
  };
  expect_wake(
      read, [&] { check(fi_cq_signal(b->queue.get()), "fi_cq_signal"); }, -FI_EAGAIN);
  expect_wake(
      count_to(5), [&] { check(fi_cntr_add(b->counter.get(), 5), "fi_cntr_add"); }, 0);
  b->receive(anyone, {});
  expect_wake(
      count_to(6), [&] { a->send(to_b, {}), a->complete(); }, 0);
  b->complete();
  a->send(to_b, {});
  a->complete();
  expect_wake(
      read, [&] { b->receive(anyone, {}); }, 1);
  b->receive(anyone, {}, {.id = 1});
  expect_wake(
      read, [&] { fi_cancel(&b->endpoint->fid, context_of(1)); }, -FI_EAVAIL);
}

TEST_P(Waiting, AutomaticProgressServesATargetThatNeverPolls) {
  options.progress = FI_PROGRESS_AUTO;
  open();
  EXPECT_EQ(b->info->domain_attr->data_progress, FI_PROGRESS_AUTO);
  b->detach();
  for (const std::size_t size : kinds_of_size) {
    const Region region(*b, size, 1);
    const std::string sent = pattern(size);
    std::string room(size, '-');
    a->write(to_b, sent, 0, 1, {.flags = FI_COMPLETION | FI_DELIVERY_COMPLETE});
    a->complete();
    a->read(to_b, room, 0, 1);
    a->complete();
    EXPECT_TRUE(room == sent);
  }
}

TEST_P(Waiting, ThreadsShareEndpointsAQueueAndAnAddressVector) {
  options.threading = FI_THREAD_SAFE;
  options.wait = FI_WAIT_UNSPEC;
  const Node node(options);
  const std::array endpoints{node.open_endpoint(), node.open_endpoint(), node.open_endpoint()};
  constexpr std::size_t threads = 4;
  // Whichever thread reads an entry credits it to the one that posted.
  std::array<std::atomic<int>, threads> pending{};
  const auto read_entries = [&] {
    std::array<fi_cq_tagged_entry, 4> entries{};
    const ssize_t count = fi_cq_sread(node.queue.get(), entries.data(), entries.size(), nullptr, 1);
    if (count != -FI_EAGAIN) check(count, "fi_cq_sread");
    for (ssize_t i = 0; i < count; ++i) --*static_cast<std::atomic<int>*>(entries[i].op_context);
  };
  const auto work = [&](std::size_t me) {
    fid_ep* from = endpoints[me % 3].get();
    fid_ep* to = endpoints[(me + 1) % 3].get();
    const fi_addr_t peer = node.insert(Node::address_of(*to));
    for (std::size_t round = 0; round < 100; ++round) {
      const std::string sent = pattern(round % 10 == 0 ? 200'000 : round * 40, me);
      std::string room(sent.size(), '.');
      pending[me] = 2;
      check(fi_trecv(to, room.data(), room.size(), nullptr, anyone, me, 0, &pending[me]), "fi_trecv");
      while (fi_tsend(from, sent.data(), sent.size(), nullptr, peer, me, &pending[me]) == -FI_EAGAIN)
        read_entries();
      const auto deadline = Clock::now() + std::chrono::milliseconds(patience_ms);
      while (pending[me] > 0 && Clock::now() < deadline) read_entries();
      ASSERT_TRUE(pending[me] == 0 && room == sent);
    }
  };
  std::vector<std::thread> workers;
  for (std::size_t me = 0; me < threads; ++me) workers.emplace_back(work, me);
  for (std::thread& worker : workers) worker.join();
}

TEST(Links, OneDescriptorCoversThemAll) {
  Node waiter({.wait = FI_WAIT_FD});
  waiter.detach();
  std::array senders{Node({.links = "shm"}), Node({.links = "tcp"})};
  for (int round = 0; round < 4; ++round) {
    Node& sender = senders[round % 2];
    waiter.receive(anyone, {});
    std::thread sleeper(sleep_for_entry, std::ref(waiter), true);
    sender.send(sender.insert(waiter), {});
    sender.complete();
    sleeper.join();
  }
}

using Processes = Pair;
ON_EACH_LINK(Processes);

TEST_P(Processes, LargeTransfersCrossBothWays) {
  const std::string sent = pattern((6 << 20) + 5);
  Process child([&](const Pipe& parent) {
    Node node(options);
    Region region(node, sent.size(), 1);
    const fi_addr_t peer = meet(node, parent);
    node.receive(peer, {});
    node.complete();
    node.send(peer, region.bytes);
    node.receive(peer, {});
    node.complete(2);
  });
  Node node(options);
  const fi_addr_t peer = meet(node, child);
  std::array rooms{std::string(sent.size(), '-'), std::string(sent.size(), '-')};
  node.write(peer, sent, 0, 1, {.flags = FI_COMPLETION | FI_DELIVERY_COMPLETE});
  node.complete();
  node.read(peer, rooms[0], 0, 1);
  node.receive(peer, rooms[1]);
  node.send(peer, {});
  node.complete(3);
  node.send(peer, {});
  node.complete();
  EXPECT_TRUE(rooms[0] == sent && rooms[1] == sent);
  EXPECT_TRUE(child.succeeded());
}

TEST_P(Processes, ACompletedSendArrivesThoughTheSenderHasExited) {
  constexpr std::size_t count = 50;
  Process child([&](const Pipe& parent) {
    Node node(options);
    const fi_addr_t peer = meet(node, parent);
    for (std::size_t i = 0; i < count; ++i) {
      const std::string sent = pattern(i * 20, i);
      node.send(peer, sent);
      node.complete();
    }
  });
  Node node(options);
  const fi_addr_t peer = meet(node, child);
  ASSERT_TRUE(child.succeeded());
  for (std::size_t i = 0; i < count; ++i) {
    std::string room(i * 20, '.');
    node.receive(peer, room);
    node.complete();
    ASSERT_EQ(room, pattern(i * 20, i));
  }
}

TEST_P(Processes, AHandlerThatExitsInsideACallEndsTheProcess) {
  if (sanitized) GTEST_SKIP() << "the sanitizers report an exit() in a handler";
  for (const fi_threading threading : {FI_THREAD_DOMAIN, FI_THREAD_SAFE}) {
    options.threading = threading;
    Process child([&](const Pipe&) {
      Node node(options);
      std::signal(SIGALRM, SIG_DFL);
      alarm(20);
      // NOLINTNEXTLINE(bugprone-signal-handler): programs do this.
      std::signal(SIGSEGV, [](int) { std::exit(0); });
      // Reading the buffer raises the signal at a known place.
      const void* unreadable = mmap(nullptr, 4096, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
      node.send(node.insert(node), {static_cast<const char*>(unreadable), 8}, {.flags = FI_INJECT});
      _exit(1);
    });
    EXPECT_TRUE(child.succeeded());
  }
}

TEST_P(Processes, InjectedBytesLeaveThoughTheSenderNeverCallsAgain) {
  constexpr std::size_t count = 40;
  Process child([&](const Pipe& parent) {
    Node node(options);
    const fi_addr_t peer = meet(node, parent);
    // The first burst finds no connection, and the second a busy one.
    for (int burst = 0; burst < 2; ++burst) {
      for (std::size_t i = 0; i < count; ++i)
        node.post([&] { return fi_tinject(node.endpoint.get(), &i, 1, peer, 0); });
      parent.hear();
    }
  });
  Node node(options);
  const fi_addr_t peer = meet(node, child);
  for (std::size_t i = 0; i < 2 * count; ++i) {
    char byte = -1;
    node.receive(peer, {&byte, 1});
    node.complete();
    ASSERT_EQ(byte, static_cast<char>(i % count));
    if (i % count == count - 1) child.say();
  }
  EXPECT_TRUE(child.succeeded());
}

TEST_P(Processes, BatchedWritesLeaveThoughTheSenderNeverCallsAgain) {
  constexpr std::size_t block = 4 << 10;
  const std::string sent = pattern(3 * block);
  const Process child([&](const Pipe& parent) {
    Node node(options);
    const fi_addr_t peer = meet(node, parent);
    node.receive(peer, {});
    node.complete();
    for (std::size_t at = 0; at < sent.size(); at += block)
      node.write(peer, {&sent[at], block}, at, key, {.flags = FI_REMOTE_CQ_DATA | FI_MORE});
    parent.hear();
  });
  Node node(options);
  const Region region(node, sent.size(), key);
  node.send(meet(node, child), {});
  node.complete(1 + sent.size() / block);
  EXPECT_TRUE(region.bytes == sent);
}

}  // namespace
}  // namespace sennit::test
