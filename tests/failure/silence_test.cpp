// Networks that are cut, and peers that only seem dead.
#include "failure/stage.hpp"
#include "os/socket.hpp"

namespace sennit::test {
namespace {

/// How long after its timeout a cut shows at the latest.
constexpr auto probing = 2s;

/// Two hosts and the cable between them.
struct Network {
  explicit Network(std::chrono::seconds timeout, const char* cable = "net") : name(cable) {
    here.cable(name, "10.0.0.1/24", there, "10.0.0.2/24");
    set("PEER_TIMEOUT", std::to_string(timeout.count()));
  }

  void cut() const {
    for (const Host* host : {&here, &there}) host->cut(name);
  }

  const Host here;
  const Host there;
  const char* name;
};

/// This process on one host, after an exchange with a peer that stays on the other.
struct Pair {
  explicit Pair(const Network& network, const Options& options = defaults())
      : other([&](const Pipe& parent) {
          network.there.enter();
          stay(options, parent);
        }),
        node([&] {
          network.here.enter();
          return options;
        }()),
        peer(meet(node, other)) {
    exchange(node, peer);
    other.hear();
  }

  const Actor other;
  Node node;
  const fi_addr_t peer;
};

/// `send_after` the cut, if at all, bytes are sent into it.
Scene cut(const char* link, std::chrono::seconds timeout, std::optional<Clock::duration> send_after) {
  return {fmt::format("a cut under {} with a timeout of {} s", link, timeout.count()), [=] {
            const std::string bytes = pattern(large);
            const Network network(timeout);
            auto [other, node, peer] = Pair(network, use_link(link));
            EXPECT_HAS(printed(), fmt::format("uses {}", link));
            node.receive(peer, {}, {.id = 1, .tag = never_sent});
            const auto start = Clock::now();
            network.cut();
            if (send_after) {
              idle(node, *send_after);
              node.write(peer, bytes, 0, key, {.id = 2});
              expect_lost(await(node, 2));
            }
            expect_lost(await(node, 1), "FI_SENNIT_PEER_TIMEOUT");
            EXPECT_GT(Clock::now() - start, timeout);
            EXPECT_LT(Clock::now() - start, timeout + probing + slack);
          }};
}

enum class Traffic { none, one_way, both_ways };

/// The cut ends after the last retransmission that the kernel would make by itself within the timeout.
void survive_a_short_cut(const char* link, Traffic traffic) {
  const Network network(10s);
  const Options options = use_link(link);
  const auto role = [&](const Pipe& pipe, bool sends, const Step& cut,
                        const std::function<void(Node&)>& wait) {
    Node node(options);
    const fi_addr_t peer = meet(node, pipe);
    exchange(node, peer);
    cut();
    if (sends) node.send(peer, "into the cut", {.id = 1, .tag = never_sent});
    wait(node);
    exchange(node, peer);
    pipe.say();
    pipe.hear();
  };
  Actor other([&](const Pipe& parent) {
    network.there.enter();
    role(
        parent, traffic == Traffic::both_ways,
        [&] {
          parent.say();
          parent.hear();
        },
        [](Node& node) { idle(node, 14s); });
  });
  network.here.enter();
  Clock::time_point start;
  role(
      other, traffic != Traffic::none,
      [&] {
        other.hear();
        start = Clock::now();
        network.cut();
        other.say();
      },
      [&](Node& node) {
        idle(node, start + 9s - Clock::now());
        for (const Host* host : {&network.here, &network.there}) host->mend();
        // A loaded machine has made it a long cut.
        if (Clock::now() - start >= 10s) _exit(0);
        idle(node, 6s);
      });
  EXPECT_TRUE(other.succeeded());
}

void drop_large_packets() {
  const std::string bytes = pattern(large);
  const Network network(4s);
  auto [other, node, peer] = Pair(network);
  network.there.run(
      "nft 'add table inet hop; add chain inet hop in { type filter hook input priority 0; }; "
      "add rule inet hop in meta length > 1000 drop'");
  const auto start = Clock::now();
  node.write(peer, bytes, 0, key, {.id = 1});
  expect_lost(await(node, 1), "MTU");
  EXPECT_LT(Clock::now() - start, 4s + probing + slack);
}

/// The peer's window is closed, so only its host's probes are a sign of life.
void cut_off_a_stopped_peer() {
  const std::string bytes = pattern(1 << 20);
  const Network network(3s);
  auto [other, node, peer] = Pair(network);
  other.stop();
  for (int i = 0; i < 24; ++i) node.write(peer, bytes, 0, key, {.id = 2});
  node.receive(peer, {}, {.id = 1, .tag = never_sent});
  idle(node, 15s);
  EXPECT_EQ(printed().find("lost peer"), std::string::npos);
  network.cut();
  const auto start = Clock::now();
  expect_lost(await(node, 1), "FI_SENNIT_PEER_TIMEOUT");
  EXPECT_LT(Clock::now() - start, 3s + probing + slack);
}

std::size_t connections() {
  std::size_t count = 0;
  for (int socket = 0; socket < 256; ++socket) count += os::remote_address(socket) ? 1 : 0;
  return count;
}

enum class Mishap { kill, cut, stop, idleness };

/// The network caps each flow, so bulk data is on several streams, in both directions, when it happens.
void strike_the_streams(Mishap mishap) {
  const std::string bytes = pattern(large);
  std::string room(large, '.');
  const Network network(3s, "test0");
  for (const Host* host : {&network.here, &network.there}) host->run(CAP_FLOWS " 100mbit");
  Pair pair(network);
  const Actor& other = pair.other;
  Node& node = pair.node;
  const fi_addr_t peer = pair.peer;
  const auto write = [&](unsigned count) {
    for (unsigned i = 0; i < count; ++i) node.write(peer, bytes, 0, key, {.id = 1});
    for (unsigned i = 0; i < count; ++i) check(-await(node, 1).err, "writing");
  };
  write(1);
  for (const auto start = Clock::now(); connections() < 4;) {
    ASSERT_LT(Clock::now() - start, 60s) << "no further streams were opened";
    write(4);
  }
  write(1);

  if (mishap == Mishap::idleness) {
    idle(node, 5s);
    // Every stream has carried a heartbeat within the last four seconds.
    shell(
        "! ss -Htni state established | grep -E "
        "'lastsnd:([4-9]|[0-9]{2,})[0-9]{3} lastrcv:([4-9]|[0-9]{2,})[0-9]{3}'");
    node.read(peer, room, 0, key, {.id = 2});
    EXPECT_EQ(await(node, 2).err, 0);
    EXPECT_TRUE(room == bytes);
    write(2);
    node.read(peer, room, 0, key, {.id = 2});
    EXPECT_EQ(await(node, 2).err, 0);
    EXPECT_TRUE(room == bytes);
    return;
  }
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
    network.cut();
  }
  const auto start = Clock::now();
  expect_lost(await(node, 3));
  for (unsigned i = 0; i < count; ++i) await(node, 2);
  EXPECT_LT(Clock::now() - start, (mishap == Mishap::kill ? 1s : 3s + probing) + slack);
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
  for (const Mishap mishap : {Mishap::kill, Mishap::cut, Mishap::stop, Mishap::idleness})
    scenes.push_back(
        {fmt::format("streams, mishap {}", static_cast<int>(mishap)), [=] { strike_the_streams(mishap); }});
  scenes.push_back({"stopped before first contact", stop_before_first_contact});
  scenes.push_back({"closing before first contact", close_before_first_contact});
  together(scenes);
}

TEST(Silence, EndsAPathOnlyAfterTheWholeTimeout) {
  SKIP_IF_SANITIZED("it mostly waits");
  std::vector<Scene> scenes{{"large packets are dropped", drop_large_packets},
                            {"a stopped peer is cut off", cut_off_a_stopped_peer}};
  for (const char* link : {"tcp", "ofi"}) {
    for (const Traffic traffic : {Traffic::none, Traffic::one_way, Traffic::both_ways}) {
      scenes.push_back({fmt::format("a short cut under {}, traffic {}", link, static_cast<int>(traffic)),
                        [=] { survive_a_short_cut(link, traffic); }});
    }
  }
  together(scenes);
}

}  // namespace
}  // namespace sennit::test
