// Whom a dial reaches, and how long it tries: late names, routes and servers, NAT and proxies.
#include <poll.h>

#include <fstream>
#include <thread>

#include "failure/stage.hpp"
#include "os/socket.hpp"
#include "sennit/sennit.hpp"

namespace sennit::test {
namespace {

constexpr auto long_enough = std::chrono::milliseconds(patience_ms);

/// Listens, tells its address, and answers each message with `name` until it is killed.
void answer_as(const std::string& name, const std::string& listen, const Pipe& parent) {
  const Endpoint endpoint = Endpoint::open({.listen = listen}).value();
  parent.say(endpoint.address());
  for (;;) (void)endpoint.recv_message().wait().value().source.send(std::string_view(name)).wait();
}

Actor server_on(const Host& host, const std::string& name, const std::string& listen = "7000") {
  return Actor([&](const Pipe& parent) {
    host.enter();
    answer_as(name, listen, parent);
  });
}

std::string ask(const Peer& peer) {
  peer.send(std::string_view("who?")).wait(long_enough).value();
  return std::string(peer.recv_message().wait(long_enough).value().text());
}

std::string ask(const Endpoint& endpoint, const std::string& address) {
  return ask(endpoint.connect(address, long_enough).value());
}

/// Gives the scene a /etc/hosts of its own, and a name server on its own loopback.
void use_names(const std::string& hosts) {
  std::ofstream("/dev/shm/hosts") << "127.0.0.1 localhost\n" << hosts;
  std::ofstream("/dev/shm/resolv.conf") << "nameserver 127.0.0.1\noptions timeout:30 attempts:1\n";
  shell("mount --bind /dev/shm/hosts /etc/hosts; mount --bind /dev/shm/resolv.conf /etc/resolv.conf");
}

/// Two containers have the same address and port. One is behind another host's published port.
void tell_twins_apart(bool through_libfabric) {
  const Host client;
  const Host near;
  const Host router;
  const Host far;
  client.cable("bridge", "172.17.0.1/16", near, "172.17.0.2/16");
  client.cable("net", "10.0.0.1/24", router, "10.0.0.2/24");
  router.cable("bridge", "172.17.0.1/16", far, "172.17.0.2/16");
  far.run("ip route add default via 172.17.0.1");
  router.run(
      "echo 1 >/proc/sys/net/ipv4/ip_forward\n"
      "nft 'add table ip nat; add chain ip nat in { type nat hook prerouting priority 0; }; "
      "add rule ip nat in ip daddr 10.0.0.2 tcp dport 7000 dnat to 172.17.0.2'");
  Options options = defaults();
  options.addr_format = FI_SOCKADDR_IN;
  const auto twin = [&](const Host& host, const std::string& name) {
    return Actor([&](const Pipe& parent) {
      host.enter();
      if (!through_libfabric) answer_as(name, "7000", parent);
      options.service = "7000";
      options.info_flags = FI_SOURCE;
      Node node(options);
      Region region(node, 4, key);
      std::ranges::copy(name, region.bytes.begin());
      parent.say();
      idle(node, 25s);
    });
  };
  const Actor first = twin(far, "far.");
  first.hear();
  const Actor second = twin(near, "near");
  second.hear();
  client.enter();
  if (through_libfabric) {
    Node node(options);
    for (const auto& [ip, name] : {std::pair("10.0.0.2", "far."), std::pair("172.17.0.2", "near")}) {
      sockaddr_storage storage{};
      const socklen_t size = os::to_sockaddr({Ip::parse(ip).value(), 7000}, storage);
      std::string room(4, '#');
      node.read(node.insert(std::string(reinterpret_cast<char*>(&storage), size)), room, 0, key, {.id = 1});
      EXPECT_EQ(await(node, 1).err, 0);
      EXPECT_EQ(room, name);
    }
    return;
  }
  const Endpoint endpoint = Endpoint::open().value();
  const Peer held = endpoint.connect("10.0.0.2:7000").value();
  EXPECT_EQ(ask(held), "far.");
  EXPECT_EQ(ask(endpoint, "172.17.0.2:7000"), "near");
}

/// A client behind NAT has the address and port of a host beside the server, and calls first.
void tell_a_caller_from_its_twin() {
  const Host server;
  const Host near;
  const Host router;
  const Host far;
  server.cable("bridge", "172.17.0.1/16", near, "172.17.0.2/16");
  server.cable("net", "10.0.0.1/24", router, "10.0.0.2/24");
  router.cable("bridge", "172.17.0.1/16", far, "172.17.0.2/16");
  far.run("ip route add default via 172.17.0.1");
  router.run(
      "echo 1 >/proc/sys/net/ipv4/ip_forward\n"
      "nft 'add table ip nat; add chain ip nat out { type nat hook postrouting priority 100; }; "
      "add rule ip nat out oifname net masquerade'");
  Options options = defaults();
  options.addr_format = FI_SOCKADDR_IN;
  options.service = "7000";
  options.info_flags = FI_SOURCE;
  const auto insert = [](Node& node, const char* host) {
    fi_addr_t peer = FI_ADDR_NOTAVAIL;
    EXPECT_EQ(fi_av_insertsvc(node.av.get(), host, "7000", &peer, 0, nullptr), 1);
    return peer;
  };
  const auto twin = [&](const Host& host, const std::string& name) {
    return Actor([&](const Pipe& parent) {
      host.enter();
      Node node(options);
      Region region(node, 4, key);
      std::ranges::copy(name, region.bytes.begin());
      parent.say();
      const std::string address = node.address();
      if (parent.hear() == "call") node.send(insert(node, "10.0.0.1"), address);
      idle(node, 25s);
    });
  };
  const Actor caller = twin(far, "far.");
  caller.hear();
  const Actor neighbour = twin(near, "near");
  neighbour.hear();
  neighbour.say("wait");
  server.enter();
  Node node(options);
  const fi_addr_t inserted_before = insert(node, "172.17.0.2");
  std::string address(64, 0);
  node.receive(anyone, address, {.id = 1});
  caller.say("call");
  address.resize(await(node, 1).len);
  for (const auto& [peer, name] :
       {std::pair(inserted_before, "near"), std::pair(node.insert(address), "far."),
        std::pair(insert(node, "172.17.0.2"), "near")}) {
    std::string room(4, '#');
    node.read(peer, room, 0, key, {.id = 1});
    EXPECT_EQ(await(node, 1).err, 0);
    EXPECT_EQ(room, name);
  }
}

void reach_the_successor(const Host& a, const Host& b) {
  a.cable("net", "10.0.0.1/24", b, "10.0.0.2/24");
  Actor first = server_on(b, "first");
  first.hear();
  const Actor second([&](const Pipe& parent) {
    b.enter();
    parent.hear();
    answer_as("second", "7000", parent);
  });
  a.enter();
  const Endpoint endpoint = Endpoint::open().value();
  const Peer old = endpoint.connect("10.0.0.2:7000").value();
  EXPECT_EQ(ask(old), "first");
  first.kill();
  first.succeeded();
  second.say();
  EXPECT_EQ(ask(endpoint, "10.0.0.2:7000"), "second");
  EXPECT_EQ(old.recv_message().wait(long_enough).code(), Errc::peer_lost);
}

/// Both ends live, and the old peer is still held by a message that nobody has taken.
void connect_again_after_a_reset() {
  set("LINKS", "tcp");
  const Endpoint server = Endpoint::open({.listen = "7000"}).value();
  const Endpoint client = Endpoint::open().value();
  for (const std::string& address : {server.address(), std::string("127.0.0.1:7000"), server.address()}) {
    const Peer peer = client.connect(address, long_enough).value();
    peer.send(std::string_view("hello")).wait(long_enough).value();
    const Peer back = server.recv_message().wait(long_enough).value().source;
    back.send(std::string_view("never taken"), 7).wait(long_enough).value();
    // A kernel that cannot destroy sockets leaves nothing to test.
    if (std::system("ss -HKtn state established dport = 7000 2>&1 | grep -q 127.0.0.1") != 0) return;
    for (const Peer* end : {&peer, &back})
      EXPECT_EQ(end->recv_message({never_sent}).wait(long_enough).code(), Errc::peer_lost);
  }
}

/// The kernel has only the dialled port to give to the dialer's end, and would join the socket to itself.
void never_reach_the_own_socket() {
  set("PORT_RANGE", "20000");
  const Endpoint endpoint = Endpoint::open().value();
  shell("echo 40000 40000 >/proc/sys/net/ipv4/ip_local_port_range");
  const Result<Peer> result = endpoint.connect("127.0.0.1:40000", 300ms);
  EXPECT_EQ(result.code(), Errc::timed_out);
  EXPECT_HAS(result.error().what(), "connection refused");
}

TEST(Dials, ReachWhoeverListensThereNow) {
  together({{"twins", [] { tell_twins_apart(false); }},
            {"twins, by socket address", [] { tell_twins_apart(true); }},
            {"a caller's twin", tell_a_caller_from_its_twin},
            two_hosts("a restart", reach_the_successor),
            {"a reset", connect_again_after_a_reset},
            {"the own socket", never_reach_the_own_socket}});
}

/// All of it takes longer than the setting, and less than the caller's timeout.
void wait_for_name_route_and_server(const Host& a, const Host& b) {
  use_names("");
  set("CONNECT_TIMEOUT", "300ms");
  const Actor server([&](const Pipe& parent) {
    parent.hear();
    std::this_thread::sleep_for(500ms);
    std::ofstream("/etc/hosts", std::ios::app) << "10.0.0.2 late\n";
    std::this_thread::sleep_for(500ms);
    a.cable("net", "10.0.0.1/24", b, "10.0.0.2/24");
    std::this_thread::sleep_for(500ms);
    b.enter();
    answer_as("late", "7000", parent);
  });
  a.enter();
  const Endpoint endpoint = Endpoint::open().value();
  server.say();
  EXPECT_EQ(ask(endpoint, "late:7000"), "late");
}

void listen_under_a_late_name() {
  use_names("");
  const Result<Endpoint> early =
      Endpoint::open({.listen = "pod:7000", .settings = {{"connect_timeout", "300ms"}}});
  EXPECT_HAS(early.error().what(), "cannot resolve the host name 'pod'");
  const std::jthread registrar([] {
    std::this_thread::sleep_for(500ms);
    std::ofstream("/etc/hosts", std::ios::app) << "127.0.0.1 pod\n";
  });
  EXPECT_EQ(Endpoint::open({.listen = "pod:7000"}).value().port(), 7000);
}

void give_up_on_a_mute_name_server() {
  use_names("");
  const auto mute = os::Descriptor::open("open a socket", [] { return socket(AF_INET, SOCK_DGRAM, 0); });
  sockaddr_storage storage{};
  const socklen_t size = os::to_sockaddr({Ip::loopback4(), 53}, storage);
  ASSERT_EQ(bind(mute.get(), reinterpret_cast<sockaddr*>(&storage), size), 0);
  const auto start = Clock::now();
  const Result<Peer> result = Endpoint::open().value().connect("unanswered:7000", 200ms);
  EXPECT_EQ(result.code(), Errc::timed_out);
  EXPECT_HAS(result.error().what(), "name servers");
  EXPECT_LT(Clock::now() - start, 200ms + slack);
}

void leave_nothing_behind() {
  const Endpoint endpoint = Endpoint::open().value();
  const auto fail_often = [&] {
    for (unsigned port = 1000; port < 1500; ++port)
      EXPECT_EQ(endpoint.connect(fmt::format("127.0.0.1:{}", port), 1ms).code(), Errc::timed_out);
    std::this_thread::sleep_for(300ms);
  };
  fail_often();
  const std::size_t descriptors = entries_in("/proc/self/fd");
  const std::size_t heap = heap_in_use();
  fail_often();
  EXPECT_LT(heap_in_use(), heap + 20'000);
  EXPECT_EQ(entries_in("/proc/self/fd"), descriptors);
}

TEST(Dials, LastAsLongAsTheCallerSays) {
  together({two_hosts("all comes late", wait_for_name_route_and_server),
            {"a listener's name comes late", listen_under_a_late_name},
            {"a mute name server", give_up_on_a_mute_name_server},
            {"many timeouts", leave_nothing_behind}});
}

void listen_on_every_address(const Host& a, const Host& b) {
  a.cable("one", "10.1.0.1/24", b, "10.1.0.2/24");
  a.cable("two", "fd00::1/64", b, "fd00::2/64");
  a.cable("other", "10.2.0.1/24", b, "10.2.0.2/24");
  use_names("10.9.9.9 both\n10.1.0.2 both\nfd00::2 both\n");
  const Actor server = server_on(b, "both", "both:7000");
  server.hear();
  a.enter();
  for (const char* address : {"10.1.0.2:7000", "[fd00::2]:7000"})
    EXPECT_EQ(ask(Endpoint::open().value(), address), "both");
  EXPECT_EQ(Endpoint::open().value().connect("10.2.0.2:7000", 200ms).code(), Errc::timed_out);
}

void listen_on_the_own_name(const Host& a, const Host& b) {
  a.cable("net", "10.0.0.1/24", b, "10.0.0.2/24");
  use_names("127.0.1.1 debian\n");
  const Actor named = server_on(b, "named", "debian:7000");
  named.hear();
  const Actor local = server_on(b, "local", "localhost:7001");
  local.hear();
  set("ADVERTISE", "debian");
  const Actor advertised = server_on(b, "advertised", "");
  a.enter();
  const Endpoint endpoint = Endpoint::open().value();
  EXPECT_EQ(ask(endpoint, "10.0.0.2:7000"), "named");
  EXPECT_EQ(ask(endpoint, advertised.hear()), "advertised");
  EXPECT_EQ(endpoint.connect("10.0.0.2:7001", 200ms).code(), Errc::timed_out);
}

void use_link_local_addresses(const Host& a, const Host& b) {
  const Host elsewhere;
  a.cable("dead-end", "fe80::1/64", elsewhere, "fe80::3/64");
  a.cable("net", "fe80::1/64", b, "fe80::2/64");
  const Actor everywhere = server_on(b, "everywhere");
  const std::string address = everywhere.hear();
  const Actor scoped = server_on(b, "scoped", "[fe80::2%net]:7001");
  scoped.hear();
  a.enter();
  EXPECT_EQ(ask(Endpoint::open().value(), "[fe80::2%net]:7000"), "everywhere");
  EXPECT_EQ(ask(Endpoint::open().value(), address), "everywhere");
  EXPECT_EQ(ask(Endpoint::open().value(), "[fe80::2%net]:7001"), "scoped");
}

TEST(Listeners, AreReachedUnderTheirNames) {
  together({two_hosts("several addresses", listen_on_every_address),
            two_hosts("a name on loopback", listen_on_the_own_name),
            two_hosts("link-local", use_link_local_addresses)});
}

/// Ends TCP, and drops a connection that has carried nothing for `idle_ms`.
void relay(int idle_ms, const Pipe& parent) {
  const os::Descriptor door = os::listen_tcp({Ip::loopback4(), 9000});
  parent.say();
  pollfd knock{door.get(), POLLIN};
  poll(&knock, 1, patience_ms);
  const os::Descriptor near = os::accept_from(door.get());
  const os::Descriptor far = os::connect_tcp({Ip::loopback4(), 7000});
  std::array<pollfd, 2> ends{{{near.get(), POLLIN}, {far.get(), POLLIN}}};
  std::array<char, 16384> bytes{};
  while (poll(ends.data(), ends.size(), idle_ms) > 0) {
    const std::size_t end = ends[0].revents != 0 ? 0 : 1;
    const ssize_t count = read(ends[end].fd, bytes.data(), bytes.size());
    if (count <= 0) return;
    for (ssize_t sent = 0; sent < count;) {
      pollfd room{ends[1 - end].fd, POLLOUT};
      if (poll(&room, 1, patience_ms) != 1 || room.revents != POLLOUT) return;
      sent += std::max<ssize_t>(0, send(room.fd, bytes.data() + sent, count - sent, MSG_NOSIGNAL));
    }
  }
}

void go_through_a_proxy(const char* link, bool stops) {
  set("LINKS", use_link(link).links);
  set("PEER_TIMEOUT", "2s");
  const Actor server([](const Pipe& parent) { answer_as("behind", "7000", parent); });
  server.hear();
  const Actor proxy([](const Pipe& parent) { relay(5000, parent); });
  proxy.hear();
  const Endpoint endpoint = Endpoint::open().value();
  const Peer peer = endpoint.connect("127.0.0.1:9000").value();
  EXPECT_EQ(ask(peer), "behind");
  const std::string bytes = pattern(1 << 20);
  std::vector<Request> sends;
  if (stops) server.stop();
  for (int i = 0; stops && i < 24; ++i) sends.push_back(peer.send(std::string_view(bytes)));
  EXPECT_EQ(peer.recv_message().wait(12s).code(), Errc::timed_out);
  server.resume();
  EXPECT_EQ(ask(peer), "behind");
}

TEST(Proxies, LoseNoIdleOrStoppedPeer) {
  SKIP_IF_SANITIZED("it mostly waits");
  std::vector<Scene> scenes;
  for (const char* link : {"tcp", "ofi"}) {
    scenes.push_back({fmt::format("idle under {}", link), [=] { go_through_a_proxy(link, false); }});
    scenes.push_back({fmt::format("stopped under {}", link), [=] { go_through_a_proxy(link, true); }});
  }
  together(scenes);
}

}  // namespace
}  // namespace sennit::test
