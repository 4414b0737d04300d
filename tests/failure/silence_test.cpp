// Networks that are cut, and peers that only seem dead.
#include "failure/stage.hpp"

namespace sennit::test {
namespace {

/// `send_after` the cut, if at all, bytes are sent into it.
Scene cut(const char* link, std::chrono::seconds timeout, std::optional<Clock::duration> send_after) {
  return {fmt::format("a cut under {} with a timeout of {} s", link, timeout.count()), [=] {
            const Host here;
            const Host there;
            here.cable("net", "10.0.0.1/24", there, "10.0.0.2/24");
            const Options options = use_link(link);
            set("PEER_TIMEOUT", std::to_string(timeout.count()));
            const Actor other([&](const Pipe& parent) {
              there.enter();
              stay(options, parent);
            });
            here.enter();
            const std::string bytes = pattern(large);
            Node node(options);
            const fi_addr_t peer = meet(node, other);
            exchange(node, peer);
            other.hear();
            EXPECT_HAS(printed(), fmt::format("uses {}", link));
            node.receive(peer, {}, {.id = 1, .tag = never_sent});
            here.cut("net");
            there.cut("net");
            const auto start = Clock::now();
            if (send_after) {
              idle(node, *send_after);
              node.write(peer, bytes, 0, key, {.id = 2});
              expect_lost(await(node, 2));
            }
            expect_lost(await(node, 1), "FI_SENNIT_PEER_TIMEOUT");
            EXPECT_LT(Clock::now() - start, timeout + slack);
          }};
}

enum class Mishap { kill, cut, stop };

/// The network caps each flow, so bulk data is on several streams, in both directions, when it happens.
void strike_the_streams(Mishap mishap) {
  const Host here;
  const Host there;
  here.cable("test0", "10.0.0.1/24", there, "10.0.0.2/24");
  for (const Host* host : {&here, &there}) host->run(CAP_FLOWS " 100mbit");
  set("PEER_TIMEOUT", "3s");
  const Actor other([&](const Pipe& parent) {
    there.enter();
    stay(defaults(), parent);
  });
  here.enter();
  const std::string bytes = pattern(large);
  std::string room(large, '.');
  Node node(defaults());
  const fi_addr_t peer = node.insert(other.hear());
  const std::size_t descriptors = entries_in("/proc/self/fd");
  other.say(node.address());
  exchange(node, peer);
  other.hear();
  const auto write = [&](unsigned count) {
    for (unsigned i = 0; i < count; ++i) node.write(peer, bytes, 0, key, {.id = 1});
    for (unsigned i = 0; i < count; ++i) check(-await(node, 1).err, "writing");
  };
  write(1);
  for (const auto start = Clock::now(); entries_in("/proc/self/fd") < descriptors + 5;) {
    ASSERT_LT(Clock::now() - start, 60s) << "no further streams were opened";
    write(4);
  }
  write(1);

  constexpr unsigned count = 6;
  for (unsigned i = 0; i < count / 2; ++i) {
    node.write(peer, bytes, 0, key, {.id = 2});
    node.read(peer, room, 0, key, {.id = 2});
  }
  node.receive(peer, {}, {.id = 3, .tag = never_sent});
  idle(node, 20ms);
  if (mishap == Mishap::stop) {
    other.stop();
    idle(node, 5s);
    other.resume();
    for (unsigned i = 0; i < count; ++i) EXPECT_EQ(await(node, 2).err, 0);
    EXPECT_TRUE(room == bytes);
    return;
  }
  if (mishap == Mishap::kill) {
    other.kill();
  } else {
    for (const Host* host : {&here, &there}) host->cut("test0");
  }
  const auto start = Clock::now();
  expect_lost(await(node, 3));
  for (unsigned i = 0; i < count; ++i) await(node, 2);
  EXPECT_LT(Clock::now() - start, (mishap == Mishap::kill ? 1s : 3s) + slack);
}

/// Both ends have more to send than any buffer holds when one stops, or just makes no call, for long.
void outlast_the_timeouts(const Options& options, bool stops) {
  constexpr unsigned count = 24;
  set("PEER_TIMEOUT", "3s");
  const std::string bytes = pattern(1 << 20);
  const auto flood = [&](const Pipe& pipe, const std::function<void(Node&, const Step&)>& around) {
    Node node(options);
    const Region region(node, bytes.size(), key);
    const fi_addr_t peer = meet(node, pipe);
    exchange(node, peer);
    around(node, [&] {
      for (unsigned i = 0; i < count; ++i) node.write(peer, bytes, 0, key);
    });
    node.complete(count);
    exchange(node, peer);
    EXPECT_TRUE(region.bytes == bytes);
    pipe.say();
    pipe.hear();
  };
  Actor other([&](const Pipe& parent) {
    flood(parent, [&](Node&, const Step& post) {
      post();
      parent.say();
      parent.hear();
    });
  });
  flood(other, [&](Node& node, const Step& post) {
    other.hear();
    if (stops) other.stop();
    post();
    idle(node, 8s);
    other.resume();
    other.say();
  });
  EXPECT_TRUE(other.succeeded());
}

/// As under a debugger: the peer is stopped before the first message, for longer than a dial may take.
void stop_before_first_contact() {
  set("CONNECT_TIMEOUT", "1s");
  Actor other([](const Pipe& parent) {
    Node node(defaults());
    parent.say(node.address());
    node.receive(anyone, {}, {.id = 1});
    EXPECT_EQ(await(node, 1).err, 0);
  });
  Node node(defaults());
  const fi_addr_t peer = node.insert(other.hear());
  other.stop();
  node.send(peer, {}, {.id = 1});
  idle(node, 3s);
  other.resume();
  EXPECT_EQ(await(node, 1).err, 0);
  EXPECT_TRUE(other.succeeded());
  EXPECT_HAS(printed(), "uses shm");
}

void close_before_first_contact() {
  set("CONNECT_TIMEOUT", "1s");
  set("CLOSE_TIMEOUT", "1s");
  const Actor other([](const Pipe& parent) { stay(defaults(), parent); });
  Node node(defaults());
  const fi_addr_t peer = node.insert(other.hear());
  other.stop();
  check(fi_tinject(node.endpoint.get(), "unheard", 7, peer, 0), "fi_tinject");
  const auto start = Clock::now();
  node.endpoint.reset();
  EXPECT_LT(Clock::now() - start, 2s + slack);
}

TEST(Silence, OfTheNetworkIsDeathAndOfAStoppedOrBusyPeerIsNot) {
  SKIP_IF_SANITIZED("it mostly waits");
  std::vector<Scene> scenes =
      on_each_link([](const Options& options) { outlast_the_timeouts(options, true); });
  for (Scene& scene : on_each_link([](const Options& options) { outlast_the_timeouts(options, false); }))
    scenes.push_back({"busy " + scene.name, scene.body});
  for (const char* link : {"tcp", "ofi"})
    scenes.insert(scenes.end(), {cut(link, 3s, std::nullopt), cut(link, 4s, 0s), cut(link, 7s, 4500ms)});
  for (const Mishap mishap : {Mishap::kill, Mishap::cut, Mishap::stop})
    scenes.push_back(
        {fmt::format("streams, mishap {}", static_cast<int>(mishap)), [=] { strike_the_streams(mishap); }});
  scenes.push_back({"stopped before first contact", stop_before_first_contact});
  scenes.push_back({"closing before first contact", close_before_first_contact});
  together(scenes);
}

}  // namespace
}  // namespace sennit::test
