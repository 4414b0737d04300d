// Peers that die, stop, restart, fork or are cut off.
#include <sys/mount.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <csignal>
#include <ctime>
#include <fstream>
#include <list>
#include <random>
#include <thread>

#include "failure/stage.hpp"
#include "sennit/sennit.hpp"

namespace sennit::test {
namespace {

TEST(Death, EndsEveryOperationOnThePeerAndNoOther) {
  together(on_each_link([](const Options& options) {
    const std::string bytes = pattern(large);
    Actor victim([&](const Pipe& parent) {
      Node node(options);
      const Region region(node, large, key);
      const fi_addr_t peer = meet(node, parent);
      node.send(peer, bytes, {.id = 1, .tag = 1});
      node.send(peer, "last words", {.id = 2, .tag = 2, .flags = FI_COMPLETION | FI_DELIVERY_COMPLETE});
      await(node, 2);
      parent.say();
      pause();
    });
    Actor bystander([&](const Pipe& parent) {
      Node node(options);
      const fi_addr_t peer = meet(node, parent);
      exchange(node, peer);
      parent.hear();
      node.send(peer, "still here", {.id = 3, .tag = 3});
      exchange(node, peer);
      parent.hear();
    });
    Node node(options);
    const fi_addr_t doomed = meet(node, victim);
    const fi_addr_t other = meet(node, bystander);
    exchange(node, other);
    victim.hear();
    victim.stop();

    std::string room(large, '.');
    std::string words(10, '.');
    const std::uint64_t one = 1;
    node.receive(anyone, words, {.id = 3, .tag = 3});
    node.receive(doomed, room, {.id = 10, .tag = never_sent});
    node.receive(doomed, room, {.id = 11, .tagged = false});
    node.send(doomed, bytes, {.id = 12});
    node.send(doomed, "answer", {.id = 13, .flags = FI_COMPLETION | FI_DELIVERY_COMPLETE});
    // With the right key, these would not need the peer.
    node.write(doomed, bytes, 0, key + 1, {.id = 14});
    node.read(doomed, room, 0, key + 1, {.id = 15});
    node.post([&] {
      return fi_fetch_atomic(node.endpoint.get(), &one, 1, nullptr, room.data(), nullptr, doomed, 0, key,
                             FI_UINT64, FI_SUM, context_of(16));
    });
    idle(node, 20ms);
    EXPECT_TRUE(node.completions.empty());

    victim.kill();
    const auto killed = Clock::now();
    for (std::uintptr_t id = 10; id <= 16; ++id) expect_lost(await(node, id));
    EXPECT_LT(Clock::now() - killed, 1s + slack);

    node.receive(doomed, room, {.id = 2, .tag = 2});
    EXPECT_EQ(room.substr(0, await(node, 2).len), "last words");
    // Only the offer of the large message had come.
    node.receive(doomed, room, {.id = 1, .tag = 1});
    node.receive(doomed, room, {.id = 20, .tag = never_sent});
    node.receive(doomed, {}, {.id = 21, .tag = never_sent, .flags = FI_COMPLETION | FI_PEEK});
    node.send(doomed, "too late", {.id = 22});
    for (const std::uintptr_t id : {1, 20, 21, 22}) expect_lost(await(node, id));

    bystander.say();
    exchange(node, other);
    EXPECT_EQ(await(node, 3).err, 0);
    EXPECT_EQ(words, "still here");
    bystander.say();
    EXPECT_TRUE(bystander.succeeded());
  }));
}

TEST(Death, WakesAProgramThatSleeps) {
  together(on_each_link([](Options options) {
    const Actor victim([&](const Pipe& parent) { stay(options, parent); });
    options.wait = FI_WAIT_UNSPEC;
    Node node(options);
    const fi_addr_t peer = meet(node, victim);
    exchange(node, peer);
    node.receive(peer, {}, {.id = 1, .tag = never_sent});
    const std::jthread killer([&] {
      std::this_thread::sleep_for(300ms);
      victim.kill();
    });
    fi_cq_tagged_entry entry{};
    const auto start = Clock::now();
    EXPECT_EQ(fi_cq_sread(node.queue.get(), &entry, 1, nullptr, patience_ms), -FI_EAVAIL);
    EXPECT_LT(Clock::now() - start, 1300ms + slack);
    expect_lost(node.take(1));
  }));
}

TEST(Death, BeforeTheAddressIsInsertedLosesNoMessage) {
  together(on_each_link([](const Options& options) {
    Actor victim([&](const Pipe& parent) {
      Node node(options);
      node.send(meet(node, parent), "early", {.id = 1, .flags = FI_COMPLETION | FI_DELIVERY_COMPLETE});
      await(node, 1);
      raise(SIGKILL);
    });
    Node node(options);
    victim.say(node.address());
    const std::string address = victim.hear();
    await(
        node, [] { return printed().find("lost peer") != std::string::npos; }, "the peer's death");
    const fi_addr_t peer = node.insert(address);
    std::string room(5, '.');
    node.receive(peer, room, {.id = 1});
    EXPECT_EQ(await(node, 1).err, 0);
    EXPECT_EQ(room, "early");
  }));
}

void kill_self_after(std::chrono::microseconds delay) {
  sigevent event{};
  event.sigev_notify = SIGEV_SIGNAL;
  event.sigev_signo = SIGKILL;
  timer_t timer{};
  const itimerspec once{.it_value = {0, std::chrono::nanoseconds(delay).count() + 1}};
  ASSERT_EQ(timer_create(CLOCK_MONOTONIC, &event, &timer) | timer_settime(timer, 0, &once, nullptr), 0);
}

struct Usage {
  std::size_t descriptors = entries_in("/proc/self/fd");
  std::size_t heap = heap_in_use();
  std::size_t shared_mappings = 0;

  Usage() {
    std::ifstream maps("/proc/self/maps");
    for (std::string line; std::getline(maps, line);) shared_mappings += line.find("memfd:") != line.npos;
  }
};

// Each life ends at a moment of its own: in the greeting, in a link's handshake, or in any kind of transfer.
// However slow the host is, the last of each wave outlasts its transfers, so the warm-up opens all that a
// link opens at first use.
TEST(Death, AtAnyMomentEndsAllAndAHundredRestartsLeakNothing) {
  constexpr unsigned lives = 10;
  constexpr unsigned warm_up = sanitized ? 0 : 2;
  constexpr unsigned waves = warm_up + (sanitized ? 1 : 10);
  together(on_each_link([](const Options& options) {
    const std::array bytes{pattern(24), pattern(40'000), pattern(1'100'000)};
    const Actor nursery([&](const Pipe& parent) {
      std::mt19937 random(1);
      for (;;) {
        const std::string address = parent.hear();
        std::list<Actor> victims;
        for (unsigned life = 0; life < lives; ++life) {
          const std::chrono::microseconds span(random() % (200U << life));
          victims.emplace_back([&](const Pipe&) {
            Node node(options);
            const Region region(node, bytes[2].size(), key);
            std::string room = region.bytes;
            const fi_addr_t peer = node.insert(address);
            parent.say(node.address());
            parent.hear();
            const bool last = life + 1 == lives;
            if (!last) kill_self_after(span);
            for (unsigned i = 0; i < bytes.size(); ++i)
              node.send(
                  peer, bytes[i],
                  {.id = i, .tag = i, .flags = last ? FI_COMPLETION | FI_DELIVERY_COMPLETE : FI_COMPLETION});
            node.receive(peer, room, {.id = bytes.size()});
            for (unsigned id = 0; last && id <= bytes.size(); ++id) await(node, id);
            if (last) kill_self_after(span);
            idle(node, 10s);
          });
        }
        for (Actor& victim : victims) victim.succeeded();
        parent.say();
      }
    });
    Node node(options);
    std::vector<std::array<std::string, 4>> rooms(lives, {bytes[0], bytes[1], bytes[2], bytes[2]});
    std::optional<Usage> before;
    unsigned arrived = 0;
    for (unsigned wave = 0; wave < waves; ++wave) {
      nursery.say(node.address());
      std::array<fi_addr_t, lives> peers{};
      for (fi_addr_t& peer : peers) peer = node.insert(nursery.hear());
      for (unsigned life = 0; life < lives; ++life) nursery.say();
      for (unsigned life = 0; life < lives; ++life) {
        for (unsigned i = 0; i < bytes.size(); ++i) {
          std::ranges::fill(rooms[life][i], '.');
          node.receive(peers[life], rooms[life][i], {.id = 10 * life + i, .tag = i});
        }
        node.read(peers[life], rooms[life][3], 0, key, {.id = 10 * life + 3});
        node.write(peers[life], bytes[2], 0, key, {.id = 10 * life + 4});
        node.send(peers[life], bytes[2], {.id = 10 * life + 5});
        node.receive(peers[life], {}, {.id = 10 * life + 6, .tag = never_sent});
      }
      const auto posted = Clock::now();
      for (unsigned id = 0; id < 10 * lives; ++id) {
        if (id % 10 > 6) continue;
        const Completion completion = await(node, id);
        EXPECT_TRUE(completion.err == FI_ECONNRESET || completion.err == FI_EHOSTUNREACH ||
                    (completion.err == 0 && id % 10 != 6))
            << completion.text;
        if (completion.err != 0 || id % 10 >= bytes.size()) continue;
        EXPECT_TRUE(rooms[id / 10][id % 10] == bytes[id % 10]);
        ++arrived;
      }
      EXPECT_LT(Clock::now() - posted, 1s + 3 * slack) << "some operation waited for a timeout";
      nursery.hear();
      check(fi_av_remove(node.av.get(), peers.data(), peers.size(), 0), "fi_av_remove");
      if (wave + 1 != warm_up) continue;
      idle(node, 500ms);
      before.emplace();
    }
    if (!before) return;
    EXPECT_GE(arrived, waves * bytes.size());
    EXPECT_LT(arrived, waves * lives * bytes.size());
    const std::size_t most_heap = before->heap + (64 << 10);
    const auto deadline = Clock::now() + 3 * slack;
    Usage after;
    while ((after.descriptors > before->descriptors || after.shared_mappings > before->shared_mappings ||
            after.heap > most_heap) &&
           Clock::now() < deadline) {
      idle(node, 100ms);
      after = {};
    }
    EXPECT_LE(after.descriptors, before->descriptors);
    EXPECT_LE(after.shared_mappings, before->shared_mappings);
    EXPECT_LE(after.heap, most_heap);
  }));
}

// So does a peer that dies between its connect() and its first word.
TEST(Death, OfADialerThatSaidNothingLeavesNoSocket) {
  together(on_each_link([](const Options& options) {
    const Actor partner([&](const Pipe& parent) { stay(options, parent); });
    Node node(options);
    exchange(node, meet(node, partner));
    idle(node, 100ms);
    const std::size_t before = Usage().descriptors;
    unsigned dialled = 0;
    for (int listener = 0; listener < 256; ++listener) {
      int listens = 0;
      socklen_t size = sizeof listens;
      if (getsockopt(listener, SOL_SOCKET, SO_ACCEPTCONN, &listens, &size) != 0 || listens == 0) continue;
      sockaddr_storage storage{};
      auto* address = reinterpret_cast<sockaddr*>(&storage);
      size = sizeof storage;
      ASSERT_EQ(getsockname(listener, address, &size), 0);
      const int dialer = socket(address->sa_family, SOCK_STREAM, 0);
      dialled += connect(dialer, address, size) == 0;
      close(dialer);
    }
    EXPECT_GT(dialled, 0U);
    const auto deadline = Clock::now() + 3 * slack;
    do {
      errno = EAGAIN;
      idle(node, 200ms);
    } while (Usage().descriptors > before && Clock::now() < deadline);
    EXPECT_LE(Usage().descriptors, before);
  }));
}

TEST(Restart, OnTheSamePortIsANewPeerWhoseOldKeysFail) {
  together(on_each_link([](Options options) {
    options.mr_mode = FI_MR_PROV_KEY;
    const auto life = [&](const Pipe& parent) {
      parent.hear();
      set("PORT_RANGE", "20000");
      Node node(options);
      const Region region(node, 8, 0);
      parent.say(node.address());
      parent.say(std::to_string(fi_mr_key(region.mr.get())));
      pause();
    };
    Actor first(life);
    const Actor second(life);
    Node node(options);
    const auto write = [&](fi_addr_t peer, std::uint64_t region) {
      node.write(peer, "8 bytes.", 0, region, {.id = 1});
      return await(node, 1).err;
    };
    first.say();
    const std::string old_address = first.hear();
    const fi_addr_t old_peer = node.insert(old_address);
    const std::uint64_t old_key = std::stoull(first.hear());
    EXPECT_EQ(write(old_peer, old_key), 0);
    first.kill();
    first.succeeded();

    second.say();
    const fi_addr_t new_peer = node.insert(second.hear());
    const std::uint64_t new_key = std::stoull(second.hear());
    EXPECT_EQ(write(old_peer, new_key), FI_ECONNRESET);
    EXPECT_EQ(write(node.insert(old_address), new_key), FI_EHOSTUNREACH);
    EXPECT_EQ(write(new_peer, old_key), FI_EKEYREJECTED);
    EXPECT_EQ(write(new_peer, new_key), 0);
  }));
}

TEST(Death, OfAWholeJobLeavesNoFile) {
  together(on_each_link([](const Options& options) {
    const std::array folders{"/tmp", "/var/tmp", "/run", "/dev/shm"};
    for (const char* folder : folders) ASSERT_EQ(mount("tmpfs", folder, "tmpfs", 0, nullptr), 0);
    ASSERT_EQ(chdir("/tmp") | unsetenv("TMPDIR") | unsetenv("XDG_RUNTIME_DIR"), 0);
    {
      const Actor first([&](const Pipe& parent) { stay(options, parent); });
      const Actor second([&](const Pipe& parent) { stay(options, parent); });
      first.say(second.hear());
      second.say(first.hear());
      first.hear();
      second.hear();
    }
    for (const char* folder : folders) EXPECT_EQ(entries_in(folder), 0U) << folder;
  }));
}

enum class Ending { cancel, close_receiver, close_reader, close_region };

void end_a_transfer_midway(const Options& options, Ending ending) {
  constexpr std::size_t size = 12 << 20;
  set("CLOSE_TIMEOUT", "200ms");
  Actor source([&](const Pipe& parent) {
    Node node(options);
    const Region region(node, size, key);
    const fi_addr_t peer = meet(node, parent);
    exchange(node, peer);
    node.receive(peer, {}, {.id = 2, .tag = 2});
    if (ending == Ending::close_region) {
      node.write(peer, region.bytes, 0, key, {.id = 1});
    } else if (ending != Ending::close_reader) {
      node.send(peer, region.bytes, {.id = 1});
    }
    if (ending != Ending::close_reader) node.take(1);
    node.take(2);
  });
  Node node(options);
  Region sink(node, size, key);
  std::ranges::fill(sink.bytes, ' ');
  const fi_addr_t peer = meet(node, source);
  exchange(node, peer);
  if (ending == Ending::close_reader) {
    node.read(peer, sink.bytes, 0, key, {.id = 1});
  } else if (ending != Ending::close_region) {
    node.receive(peer, sink.bytes, {.id = 1});
  }
  node.until([&] { return sink.bytes.front() == '.' || sink.bytes.back() == '.'; }, "the first bytes");
  source.stop();

  if (ending == Ending::cancel) {
    // A receive that has taken its message runs on, so the buffer is ours when its completion says so.
    check(fi_cancel(&node.endpoint->fid, context_of(1)), "fi_cancel");
    source.resume();
    EXPECT_EQ(node.take(1).err, 0);
    EXPECT_EQ(sink.bytes.find(' '), std::string::npos);
  } else if (ending == Ending::close_region) {
    sink.mr.reset();
  } else {
    node.endpoint.reset();
  }
  std::ranges::fill(sink.bytes, '#');
  source.resume();
  if (node.endpoint) node.send(peer, {}, {.tag = 2});
  EXPECT_TRUE(source.succeeded());
  idle(node, 50ms);
  EXPECT_EQ(sink.bytes.find('.'), std::string::npos);
}

/// The native API does end a read at once, wherever it is.
void cancel_a_read_midway(const Options& options) {
  constexpr std::size_t size = 12 << 20;
  set("LINKS", options.links);
  const Actor source([](const Pipe& parent) {
    const Endpoint endpoint = Endpoint::open().value();
    std::string bytes(size, '.');
    const sennit::Region region = endpoint.register_memory(bytes).value();
    parent.say(endpoint.address());
    parent.say({reinterpret_cast<const char*>(region.handle().data()), region.handle().size()});
    pause();
  });
  const Endpoint endpoint = Endpoint::open({.automatic_progress = false}).value();
  const Peer peer = endpoint.connect(source.hear()).value();
  const std::string handle = source.hear();
  const Remote remote = peer.attach(handle).value();
  std::string room(size, ' ');
  Request read = remote.read(room);
  while (room.front() != '.' && room.back() != '.' && !read.done()) endpoint.progress();
  source.stop();
  read.cancel();
  const Errc outcome = read.wait(0s).code();
  EXPECT_TRUE(outcome == Errc::canceled || outcome == Errc::ok) << static_cast<int>(outcome);
  std::ranges::fill(room, '#');
  source.resume();
  std::string again(size, ' ');
  remote.read(again).wait().value();
  EXPECT_EQ(again.find(' '), std::string::npos);
  EXPECT_EQ(room.find('.'), std::string::npos);
}

TEST(Buffers, AreLeftAloneAfterACancelOrCloseWithAStoppedPeer) {
  SKIP_IF_SANITIZED("it watches a buffer while that is being filled");
  std::vector<Scene> scenes = on_each_link(cancel_a_read_midway);
  for (const Ending ending :
       {Ending::cancel, Ending::close_receiver, Ending::close_reader, Ending::close_region}) {
    for (Scene& scene : on_each_link([=](const Options& options) { end_a_transfer_midway(options, ending); }))
      scenes.push_back({fmt::format("ending {} on {}", static_cast<int>(ending), scene.name), scene.body});
  }
  together(scenes);
}

void close_in_two_threads() {
  // Otherwise the stopped peer's kernel may take all that the credit allows, and nothing is left to wait for.
  shell("echo 4096 65536 65536 >/proc/sys/net/ipv4/tcp_rmem");
  set("LINKS", "tcp");
  set("CLOSE_TIMEOUT", "1s");
  const Actor deaf([](const Pipe& parent) {
    const Endpoint endpoint = Endpoint::open().value();
    parent.say(endpoint.address());
    pause();
  });
  Endpoint endpoint = Endpoint::open({.thread_safe = true}).value();
  const Peer peer = endpoint.connect(deaf.hear()).value();
  const std::string bytes(256 << 10, '.');
  peer.send(bytes).wait().value();  // The peer has given credit.
  deaf.stop();
  std::vector<Request> sends;
  for (int i = 0; i < 64; ++i) sends.push_back(peer.send(bytes));
  const auto close = [&, start = Clock::now()] {
    endpoint.close();
    EXPECT_GE(Clock::now() - start, 1s) << "it returned while the other was waiting for the peer";
  };
  const std::jthread other(close);
  close();
}

TEST(Closing, ReturnsInNoThreadBeforeItIsOver) { together({{"tcp", close_in_two_threads}}); }

/// Python's subprocess module uses vfork, which runs no fork handlers and shares this process's memory.
void run_as_python_does() {
  const pid_t child = vfork();
  if (child == 0) {
    close_range(3, UINT_MAX, 0);
    execl("/bin/true", "true", nullptr);
    _exit(1);
  }
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
}

TEST(Fork, DuringTransfersCorruptsNothing) {
  SKIP_IF_SANITIZED("the sanitizers do not support the child of a process with threads");
  constexpr unsigned rounds = 8;
  together(on_each_link([](const Options& options) {
    const auto transfer = [&](const Pipe& pipe, bool forks) {
      std::optional<Node> node(options);
      const fi_addr_t peer = meet(*node, pipe);
      for (unsigned round = 0; round < rounds; ++round) {
        std::string bytes = pattern(large, round);
        std::string room(large, '.');
        node->receive(peer, room);
        node->send(peer, bytes);
        node->poll();
        if (forks && round % 4 == 0) shell("true");
        if (forks && round % 4 == 1) run_as_python_does();
        if (forks && round % 4 >= 2) {
          Actor child([&](const Pipe&) {
            std::ranges::fill(bytes, 'x');
            std::ranges::fill(room, 'x');
            // As a library does that finalizes when the child exits.
            EXPECT_LT(fi_tinject(node->endpoint.get(), "child", 5, peer, 0), 0);
            EXPECT_THROW(node->poll(), std::runtime_error);
            if (round % 4 == 2) node.reset();
            std::exit(testing::Test::HasFailure() ? 1 : 0);
          });
          EXPECT_TRUE(child.succeeded());
        }
        node->complete(2);
        EXPECT_TRUE(room == bytes) << "round " << round;
      }
      pipe.say();
      pipe.hear();
    };
    Actor other([&](const Pipe& parent) { transfer(parent, false); });
    transfer(other, true);
    EXPECT_TRUE(other.succeeded());
  }));
}

TEST(Fork, AChildThatOutlivesItsParentDoesNotHideItsDeath) {
  SKIP_IF_SANITIZED("the sanitizers do not support the child of a process with threads");
  together(on_each_link([](const Options& options) {
    const Actor victim([&](const Pipe& parent) {
      Node node(options);
      exchange(node, meet(node, parent));
      const pid_t child = fork();
      if (child == 0) parent.say(parent.hear());
      if (child == 0) _exit(0);
      raise(SIGKILL);
    });
    Node node(options);
    const fi_addr_t peer = meet(node, victim);
    node.receive(peer, {}, {.id = 1, .tag = never_sent});
    try {
      exchange(node, peer);
    } catch (const std::runtime_error&) {
      // The death may overtake the last answer.
    }
    expect_lost(await(node, 1));
    victim.say("alive");
    EXPECT_EQ(victim.hear(), "alive");
  }));
}

}  // namespace
}  // namespace sennit::test
