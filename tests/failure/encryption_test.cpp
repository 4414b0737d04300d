// Which pairs encrypt, and what a relay between two hosts can learn from them or do to them.
#include <sennit/sennit.hpp>

#include "failure/relay.hpp"
#include "failure/stage.hpp"
#include "os/socket.hpp"

namespace sennit::test {
namespace {

struct Place {
  const char* address;
  const char* encrypt;
};

/// Each end prints its path. An address that names no network is reached by a route.
Scene paths(const char* name, Place first, Place second, const std::vector<std::string>& expected,
            const char* rail = "") {
  return two_hosts(name, [=](const Host& here, const Host& there) {
    here.cable("test0", first.address, there, second.address);
    const auto role = [&](const Host& host, Place own, Place other, const Pipe& pipe) {
      if (std::strchr(other.address, '/') == nullptr)
        host.run(fmt::format("ip route add {} dev test0", other.address));
      host.enter();
      set("ENCRYPT", own.encrypt);
      set("RAIL", rail);
      converse(defaults(), pipe);
    };
    Actor other([&](const Pipe& parent) { role(there, second, first, parent); });
    role(here, first, second, other);
    EXPECT_TRUE(other.succeeded());
    for (const std::string& part : expected) EXPECT_HAS(printed(), part);
  });
}

TEST(Encryption, IsForPublicAddressesOrAnEndThatAsks) {
  const std::string local = "in the clear, since its network is local";
  const std::string distant = "encrypted, since its address is public";
  const std::string asked = "encrypted, since the peer asks";
  together({paths("private", {"10.0.0.1", ""}, {"172.31.0.2", ""}, {local}),
            paths("attached", {"203.0.113.1/24", ""}, {"203.0.113.2/24", ""}, {local}),
            paths("attached IPv6", {"2001:db8::1/64", ""}, {"2001:db8::2/64", ""}, {local}),
            paths("public", {"203.0.113.1", ""}, {"198.51.100.2", ""}, {distant}),
            paths("public IPv6", {"2001:db8:1::1", ""}, {"2001:db8:2::2", ""}, {distant}),
            paths("public to one", {"203.0.113.1", ""}, {"10.0.0.2", ""}, {distant, asked}),
            paths("off", {"203.0.113.1", "off"}, {"198.51.100.2", "off"}, {"in the clear, since FI_SENNIT"}),
            paths("on against off", {"10.0.0.1/24", "on"}, {"10.0.0.2/24", "off"},
                  {"encrypted, since FI_SENNIT_ENCRYPT is on", asked})});
}

TEST(Encryption, RulesOutTheNicLink) {
  const auto with_no_other_link = [] {
    set("ENCRYPT", "on");
    const Options options = use_link("ofi");
    Node node(options);
    const Node other(options);
    node.send(node.insert(other), "text", {.id = 1});
    EXPECT_HAS(await(node, 1).text, "the NIC link cannot encrypt). Add tcp");
  };
  const std::vector<std::string> by_tcp{"uses tcp", "the NIC link cannot encrypt; encrypted"};
  together(
      {paths("not wanted", {"10.0.0.1/24", ""}, {"10.0.0.2/24", ""}, {"uses ofi", "in the clear"}, "tcp"),
       paths("on", {"10.0.0.1/24", "on"}, {"10.0.0.2/24", ""}, by_tcp, "tcp"),
       paths("public", {"203.0.113.1", ""}, {"198.51.100.2", ""}, {by_tcp[1], "in place of the NIC"}, "tcp"),
       {"with no other link", with_no_other_link}});
}

using Harm = Relay::Harm;

constexpr Timeout in_time = 30s;
constexpr std::size_t small = 1000;
constexpr std::size_t lane_count = 4;
const SocketAddress served_at{Ip::parse("10.0.0.2").value(), 7000};

std::string repeated(std::string_view word, std::size_t size) {
  std::string bytes(word);
  while (bytes.size() < size) bytes += bytes;
  return bytes.substr(0, size);
}

std::string goods(std::size_t size) { return repeated(size == small ? "<message>" : "<bulk>", size); }

/// An order is a message whose tag is the size of the goods that it asks for. The server says how each ended.
void serve_goods(const Pipe& parent) {
  const Endpoint endpoint = Endpoint::open({.listen = served_at.text(), .name = "<name>"}).value();
  parent.say();
  for (;;) {
    const Result<Status> order = endpoint.recv_message().wait();
    if (order.code() != Errc::ok) continue;
    const std::string bytes = goods(order.value().tag);
    Request send = order.value().source.send(bytes, load<std::uint64_t>(bytes_of("<a tag>!").data()));
    parent.say(send.wait().code() == Errc::ok ? "sent" : "failed");
  }
}

/// A server on one host. On another, this process dials it through a relay.
struct Relayed {
  explicit Relayed(const char* encrypt, bool with_lanes = false)
      : server([&](const Pipe& parent) {
          // Heartbeats show a loss at the end of the stream.
          set("PEER_TIMEOUT", "5s");
          set("ENCRYPT", encrypt);
          set("TCP_STREAMS", with_lanes ? "4" : "1");
          parent.hear();
          there.enter();
          serve_goods(parent);
        }) {
    here.cable("test0", "10.0.0.1/24", there, "10.0.0.2/24");
    // Further streams are for a socket that stays full.
    if (with_lanes) there.run(CAP_FLOWS " 100mbit; echo 4096 786432 786432 >/proc/sys/net/ipv4/tcp_wmem");
    server.say();
    server.hear();
    here.enter();
    relay.emplace(served_at, encrypt == std::string_view("on"));
    connect();
    // The second round that ends with all lanes there has used them.
    for (int rounds = 0, striped = 0; with_lanes && striped < 2; ++rounds) {
      if (rounds == 40) throw std::runtime_error("no further streams were opened");
      EXPECT_EQ(fetch(large), "right, sent");
      striped += relay->connections() > lane_count && relay->from_listener(lane_count).size() > 100 * KiB;
    }
  }

  void connect() {
    endpoint.emplace(Endpoint::open().value());
    peer = endpoint->connect(relay->address(), in_time).value();
  }

  /// What came, and how the server's send ended.
  std::string fetch(std::size_t size) {
    std::string room(size, '.');
    Request receive = peer.recv(room);
    const Request order = peer.send({}, size);
    const Result<Status> got = receive.wait(in_time);
    const std::string outcome = got.code() != Errc::ok ? got.error().what()
                                : room == goods(size)  ? "right"
                                                       : "wrong";
    return outcome + ", " + server.hear();
  }

  Host here;
  Host there;
  Actor server;
  std::optional<Relay> relay;
  std::optional<Endpoint> endpoint;
  Peer peer;
};

void look_for_markers(const char* encrypt) {
  Relayed pair(encrypt, true);
  const bool clear = encrypt == std::string_view("off");
  EXPECT_EQ(pair.peer.path().encrypted, !clear);
  EXPECT_HAS(pair.peer.path().reason, clear ? "; in the clear, since" : "; encrypted, since");
  EXPECT_EQ(pair.fetch(small), "right, sent");
  EXPECT_EQ(pair.peer.notify(std::string_view("<notification>")).wait(in_time).code(), Errc::ok);
  for (const char* marker : {"<message>", "<a tag>!", "<notification>", "<bulk>"})
    EXPECT_EQ(pair.relay->has_seen(marker), clear) << marker;
  for (std::size_t lane = 1; lane <= lane_count; ++lane)
    EXPECT_EQ(pair.relay->from_listener(lane).find("<bulk>") != std::string::npos, clear) << lane;
  EXPECT_FALSE(pair.relay->has_seen("<name>")) << "the greeting is encrypted in any case";
}

TEST(Encryption, HidesMessagesTagsNotificationsAndBulkDataOnEveryStream) {
  together({{"on", [] { look_for_markers("on"); }}, {"off", [] { look_for_markers("off"); }}});
}

void spoil_record(Harm harm, std::size_t size, bool on_lane) {
  Relayed pair("on", on_lane);
  if (!on_lane) {
    EXPECT_EQ(pair.fetch(size), "right, sent");
    pair.connect();
  }
  pair.relay->spoil(harm, std::min(size, 16 * KiB));
  const std::string outcome = pair.fetch(size);
  // The first copy of a repeated record is genuine, and may have been read before the second came.
  if (harm == Harm::repeated && size == small && outcome.starts_with("right")) {
    EXPECT_HAS(pair.peer.recv_message().wait(in_time).error().what(), "were changed on the way");
  } else {
    EXPECT_HAS(outcome, "were changed on the way");
    EXPECT_HAS(outcome, ", failed");
  }
  EXPECT_FALSE(pair.peer.alive());
}

/// The server is never idle for as long as a heartbeat needs.
void lengthen_in_a_trickle() {
  Relayed pair("on");
  pair.relay->spoil(Harm::lengthened, small);
  std::string room(small, '.');
  Request receive = pair.peer.recv(room);
  std::vector<Request> orders;
  for (orders.push_back(pair.peer.send({}, small)); pair.peer.alive() && orders.size() < 100;) {
    std::this_thread::sleep_for(300ms);
    orders.push_back(pair.peer.send({}, 0));
  }
  EXPECT_HAS(receive.wait(1s).error().what(), "were changed on the way");
}

/// Every frame that follows its marker waits for that record, and no data comes behind it on the lane.
void lengthen_a_lanes_heartbeat() {
  Relayed pair("on", true);
  pair.relay->spoil(Harm::lengthened, 16 * KiB);
  EXPECT_HAS(pair.peer.recv_message().wait(in_time).error().what(), "were changed on the way");
}

TEST(Encryption, DoesNotWaitLongForTheRestOfALengthenedRecord) {
  together({{"trickle", lengthen_in_a_trickle}, {"heartbeat of a lane", lengthen_a_lanes_heartbeat}});
}

TEST(Encryption, ASendSucceedsIfItsReceiverEndsAtOnceWithNoClose) {
  const auto converse_and_end = [] {
    constexpr int rounds = 50;
    set("LINKS", "tcp");
    set("ENCRYPT", "on");
    Actor receiver([](const Pipe& parent) {
      const Endpoint endpoint = Endpoint::open().value();
      parent.say(endpoint.address());
      for (int round = 0;; ++round) {
        const Peer peer = endpoint.recv_message().wait().value().source;
        if (round == rounds) _exit(0);
        peer.send({}).wait().value();
      }
    });
    const Endpoint endpoint = Endpoint::open().value();
    const Peer peer = endpoint.connect(receiver.hear()).value();
    for (int round = 0; round < rounds; ++round) {
      const Request send = peer.send({});
      peer.recv_message().wait(in_time).value();
    }
    EXPECT_EQ(peer.send({}).wait(in_time).code(), Errc::ok);
  };
  together({{"tcp", converse_and_end}});
}

TEST(Encryption, LosesThePeerAtARecordThatIsNotGenuine) {
  for (const auto& [size, on_lane] : {std::pair(small, false), {large, false}, {large, true}}) {
    std::vector<Scene> scenes;
    for (const Harm harm : {Harm::changed, Harm::lengthened, Harm::dropped, Harm::repeated, Harm::spliced}) {
      scenes.push_back({fmt::format("harm {} to {} bytes, lane {}", static_cast<int>(harm), size, on_lane),
                        [harm, size = size, on_lane = on_lane] { spoil_record(harm, size, on_lane); }});
    }
    together(scenes);
  }
}

TEST(Encryption, RefusesARecordedConnection) {
  const auto replay = [] {
    Relayed pair("on");
    EXPECT_EQ(pair.fetch(small), "right, sent");
    pair.connect();
    const std::string recording = pair.relay->from_dialer(0);
    const os::Descriptor socket = dial_blocking(served_at);
    os::send_bytes(socket.get(), std::as_bytes(std::span(recording)));
    std::size_t answered = 0;
    std::array<std::byte, 4 * KiB> room{};
    for (ssize_t count = 0; (count = os::receive_bytes(socket.get(), room)) > 0;) answered += count;
    EXPECT_LT(answered, small);
    // Had the order been taken again, the server would tell of that one first.
    EXPECT_EQ(pair.fetch(small), "right, sent");
  };
  together({{"replay", replay}});
}

}  // namespace
}  // namespace sennit::test
