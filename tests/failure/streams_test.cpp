// How TCP connections are set up: their pacing, and further streams where a network caps each flow.
#include <netinet/in.h>
#include <netinet/tcp.h>

#include <fstream>
#include <set>

#include "failure/stage.hpp"
#include "os/socket.hpp"

namespace sennit::test {
namespace {

constexpr std::array<std::size_t, 6> striped_sizes{large, 40, 300'000, 1 << 20, 70'000, 1 << 20};

/// The listener sends rounds of messages. After the last, whose sends complete early, it closes and exits.
void stripe_messages(unsigned dialer_allows, unsigned listener_allows) {
  const Host here;
  const Host there;
  here.cable("test0", "10.0.0.1/24", there, "10.0.0.2/24");
  for (const Host* host : {&here, &there}) host->run(CAP_FLOWS " 100mbit");
  const std::string bytes = pattern(2 * large);
  const auto message = [&](std::size_t i) { return std::string_view(bytes).substr(i, striped_sizes[i]); };
  const Actor other([&](const Pipe& parent) {
    there.enter();
    set("TCP_STREAMS", std::to_string(listener_allows));
    Node node(defaults());
    parent.say(node.address());
    const fi_addr_t peer = node.insert(parent.hear());
    for (char order = 0; order != 'l';) {
      node.receive(anyone, {&order, 1}, {.id = 1});
      check(-await(node, 1).err, "hearing an order");
      for (std::size_t i = 0; i < striped_sizes.size(); ++i) node.send(peer, message(i), {.id = 2});
      for (std::size_t i = 0; i < striped_sizes.size(); ++i) check(-await(node, 2).err, "sending");
    }
  });
  here.enter();
  set("TCP_STREAMS", std::to_string(dialer_allows));
  Node node(defaults());
  const fi_addr_t peer = node.insert(other.hear());
  const std::size_t wanted = entries_in("/proc/self/fd") + 1 + std::min(dialer_allows, listener_allows);
  other.say(node.address());
  const auto round = [&](std::string_view order) {
    std::array<std::string, striped_sizes.size()> rooms;
    for (std::size_t i = 0; i < rooms.size(); ++i) {
      rooms[i].resize(striped_sizes[i]);
      node.receive(peer, rooms[i], {.id = 10 + i});
    }
    node.send(peer, order);
    for (std::size_t i = 0; i < rooms.size(); ++i) {
      EXPECT_EQ(await(node, 10 + i).err, 0);
      EXPECT_TRUE(rooms[i] == message(i));
    }
  };
  for (const auto start = Clock::now(); entries_in("/proc/self/fd") < wanted;) {
    ASSERT_LT(Clock::now() - start, 60s) << "no further streams were opened";
    round("m");
  }
  round("m");
  EXPECT_EQ(entries_in("/proc/self/fd"), wanted);
  round("l");
}

TEST(Streams, CarryMessagesWholeAndAreAsManyAsBothEndsAllow) {
  together({{"equal", [] { stripe_messages(4, 4); }},
            {"the dialer allows fewer", [] { stripe_messages(2, 4); }},
            {"the listener allows fewer", [] { stripe_messages(8, 3); }},
            {"encrypted", [] {
               set("ENCRYPT", "on");
               stripe_messages(4, 4);
             }}});
}

std::string congestion_control_of(int socket) {
  std::array<char, 17> name{};
  socklen_t size = name.size() - 1;
  getsockopt(socket, IPPROTO_TCP, TCP_CONGESTION, name.data(), &size);
  return name.data();
}

/// That of each of this process's TCP connections.
std::set<std::string> congestion_controls() {
  std::set<std::string> names;
  for (int socket = 0; socket < 256; ++socket) {
    if (os::remote_address(socket)) names.insert(congestion_control_of(socket));
  }
  return names;
}

/// `usual` is the system's choice. One end dials and the other listens.
void expect_congestion_control(const std::string& usual, const char* pacing, const std::string& wanted) {
  shell(fmt::format("echo {} >/proc/sys/net/ipv4/tcp_congestion_control", usual));
  // A socket that was ever connected under BBR would stay paced, whatever its name says later.
  const os::Descriptor listener = os::listen_tcp({Ip::loopback4(), 0});
  EXPECT_EQ(congestion_control_of(listener.get()), "reno");
  EXPECT_EQ(congestion_control_of(os::connect_tcp(os::local_address(listener.get())).get()), "reno");
  set("TCP_PACING", pacing);
  const auto role = [&](const Pipe& pipe) {
    converse(use_link("tcp"), pipe, [&] { EXPECT_TRUE(congestion_controls().contains(wanted)); });
  };
  Actor other(role);
  role(other);
  EXPECT_TRUE(other.succeeded());
}

bool has_bbr() {
  std::string allowed;
  std::getline(std::ifstream("/proc/sys/net/ipv4/tcp_allowed_congestion_control"), allowed);
  return allowed.find("bbr") != std::string::npos;
}

TEST(Pacing, IsOffNearbyUnlessItIsAskedFor) {
  if (!has_bbr()) GTEST_SKIP() << "this kernel does not offer BBR";
  together({{"by default", [] { expect_congestion_control("bbr", "off", "reno"); }},
            {"asked for", [] { expect_congestion_control("bbr", "on", "bbr"); }},
            {"not the system's choice", [] { expect_congestion_control("reno", "on", "reno"); }}});
}

TEST(Pacing, IsOnForALongRoundTrip) {
  // Each packet empties the bucket, so its answer waits 2 ms.
  const std::string delay = "tc qdisc add dev lo root tbf rate 240mbit burst 66000 mpu 65000 limit 32m";
  if (!has_bbr() || std::system(("unshare --net " + delay).c_str()) != 0)
    GTEST_SKIP() << "this kernel does not offer BBR and token buckets";
  const auto far_away = [&] {
    shell(delay);
    expect_congestion_control("bbr", "off", "bbr");
  };
  together({{"far away", far_away}});
}

}  // namespace
}  // namespace sennit::test
