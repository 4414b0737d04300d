// Strangers, exhausted limits, and what the log says of bad requests.
#include <poll.h>
#include <sys/resource.h>

#include <fstream>
#include <list>
#include <thread>

#include "failure/stage.hpp"
#include "os/socket.hpp"
#include "wire/greeting.hpp"

namespace sennit::test {
namespace {

wire::Address decoded(const std::string& address) {
  return wire::Address::decode(std::as_bytes(std::span(address)));
}

std::string encoded(const wire::Address& address) {
  const wire::Address::Encoded bytes = address.encode();
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

bool becomes(const os::Descriptor& socket, short events) {
  pollfd entry{socket.get(), events};
  return poll(&entry, 1, patience_ms) == 1;
}

/// Connects to an endpoint of this scene with no greeting but these bytes.
os::Descriptor knock(const wire::Address& address, bool local, std::string_view bytes) {
  os::Descriptor socket = local ? os::connect_unix("sennit-" + wire::Identity::of(address.secret).text())
                                : os::connect_tcp({Ip::loopback4(), address.port});
  if (!socket || !becomes(socket, POLLOUT)) check(-errno, "connecting");
  os::send_bytes(socket.get(), std::as_bytes(std::span(bytes)));
  return socket;
}

void try_a_wrong_secret(const Options& options) {
  Node server(options);
  Node stranger(options);
  const Region region(server, 8, key);
  wire::Address address = decoded(server.address());
  address.secret[15] ^= std::byte{1};
  const fi_addr_t peer = stranger.insert(encoded(address));
  std::string room(8, '#');
  server.receive(anyone, {});
  stranger.write(peer, "8 bytes.", 0, key);
  stranger.read(peer, room, 0, key);
  stranger.send(peer, {});
  for (int i = 0; i < 3; ++i) EXPECT_EQ(stranger.next().err, FI_EHOSTUNREACH);
  EXPECT_EQ(region.bytes + room, "........########");
  EXPECT_TRUE(server.completions.empty());
}

/// Passes bytes both ways until one end closes, and returns those from the first.
std::string record(const os::Descriptor& from, const os::Descriptor& to) {
  std::string recording;
  std::array<pollfd, 2> ends{{{from.get(), POLLIN}, {to.get(), POLLIN}}};
  while (poll(ends.data(), ends.size(), patience_ms) > 0) {
    const std::size_t end = ends[0].revents != 0 ? 0 : 1;
    std::array<char, 4096> bytes{};
    const ssize_t count = read(ends[end].fd, bytes.data(), bytes.size());
    if (count <= 0 || send(ends[1 - end].fd, bytes.data(), count, MSG_NOSIGNAL) != count) break;
    if (end == 0) recording.append(bytes.data(), count);
  }
  return recording;
}

void replay_a_greeting() {
  const Options options = use_link("tcp");
  Node server(options);
  const wire::Address address = decoded(server.address());
  const os::Descriptor tap = os::listen_tcp({Ip::loopback4(), 0});
  wire::Address tapped = address;
  tapped.port = os::local_address(tap.get()).port;
  std::string recording;
  std::string room(16, '.');
  server.receive(anyone, room, {.id = 1});
  server.receive(anyone, room, {.id = 2});
  {
    const std::jthread recorder([&] {
      if (becomes(tap, POLLIN)) recording = record(os::accept_from(tap.get()), knock(address, false, ""));
    });
    Node client(options);
    client.send(client.insert(encoded(tapped)), "pay the bearer");
    EXPECT_EQ(server.take(1).err, 0);
  }
  EXPECT_HAS(recording, "pay the bearer");
  await(
      server, [] { return printed().find("lost peer") != std::string::npos; }, "the client's end");
  EXPECT_TRUE(becomes(knock(address, false, recording), POLLRDHUP));
  idle(server, 100ms);
  EXPECT_TRUE(server.completions.empty());
}

TEST(Strangers, GetNothingWithoutTheSecretOrFromARecording) {
  std::vector<Scene> scenes = on_each_link(try_a_wrong_secret);
  scenes.push_back({"replay", replay_a_greeting});
  together(scenes);
}

void flood_with_strangers(const Options& options) {
  constexpr unsigned strangers = 800;
  set("CONNECT_TIMEOUT", "3s");
  Actor server([&](const Pipe& parent) {
    limit(RLIMIT_NOFILE, 256);
    Node node(options);
    const fi_addr_t first = meet(node, parent);
    exchange(node, first);
    const std::size_t heap = heap_in_use();
    parent.say();

    parent.hear();
    EXPECT_LT(heap_in_use(), heap + (1 << 20));
    EXPECT_EQ(take_descriptors(100).size(), 100U) << "the strangers hold the program's descriptors";
    exchange(node, first);
    const fi_addr_t late = meet(node, parent);
    node.receive(anyone, {}, {.id = 1});
    await(node, 1);
    exchange(node, late);
    parent.hear();
  });
  Node node(options);
  const std::string address = server.hear();
  server.say(node.address());
  const fi_addr_t peer = node.insert(address);
  exchange(node, peer);
  server.hear();

  limit(RLIMIT_NOFILE, 4096);
  const bool local = options.links == "shm";
  const std::vector<std::byte> opening = wire::stream_opening({});
  const std::string false_stream(reinterpret_cast<const char*>(opening.data()), opening.size());
  std::vector<os::Descriptor> sockets;
  for (unsigned i = 0; i < strangers; ++i) {
    const std::array<std::string, 5> kinds{"", "SENN", false_stream, pattern(i, i),
                                           "SENNIT" + pattern(8 * i, i)};
    sockets.push_back(knock(decoded(address), local, kinds[i % kinds.size()]));
    if (i % 7 == 0) sockets.pop_back();
  }
  // The endpoint has seen them all when it has turned the last one away.
  EXPECT_TRUE(becomes(knock(decoded(address), local, "GET / HTTP/1.1\r\n\r\n"), POLLRDHUP));
  server.say();
  exchange(node, peer);
  Node late(options);
  const fi_addr_t again = meet(late, server);
  late.send(again, {});
  exchange(late, again);
  for (const os::Descriptor& socket : sockets) ASSERT_TRUE(becomes(socket, POLLRDHUP));
  server.say();
  EXPECT_TRUE(server.succeeded());
}

TEST(Strangers, ThatStallOrBabbleAreDroppedAndDisturbNobody) {
  together({{"shm", [] { flood_with_strangers(use_link("shm")); }},
            {"tcp", [] { flood_with_strangers(use_link("tcp")); }}});
}

enum class Short { opener, dialer, listener };

/// One end can open only `spare` more descriptors. Either all works, or an error names the limit.
void run_short(Short who, std::size_t spare) {
  set("CONNECT_TIMEOUT", "1s");
  std::vector<os::Descriptor> taken;
  const auto squeeze = [&](Short end) {
    if (end != who) return;
    limit(RLIMIT_NOFILE, 200);
    taken = take_descriptors(SIZE_MAX);
    taken.resize(taken.size() - spare);
  };
  const Actor listener([&](const Pipe& parent) {
    Node node(defaults());
    squeeze(Short::listener);
    parent.say(node.address());
    parent.hear();
    taken.clear();
    parent.say();
    pause();
  });
  const std::string address = listener.hear();
  std::optional<Node> node;
  squeeze(Short::opener);
  try {
    node.emplace(defaults());
  } catch (const std::runtime_error&) {
    taken.clear();
    EXPECT_HAS(printed(), "The limit RLIMIT_NOFILE is 200");
    return;
  }
  squeeze(Short::dialer);
  const fi_addr_t peer = node->insert(address);
  const auto send = [&] {
    node->send(peer, {}, {.id = 1, .flags = FI_COMPLETION | FI_DELIVERY_COMPLETE});
    return await(*node, 1);
  };
  const Completion first = send();
  taken.clear();
  if (spare == 0) {
    EXPECT_NE(first.err, 0);
  }
  if (first.err == 0) {
    if (printed().find("uses shm") != std::string::npos) return;
    EXPECT_HAS(printed(), "RLIMIT_NOFILE");
    return;
  }
  EXPECT_HAS(first.text, "RLIMIT_NOFILE");
  listener.say();
  listener.hear();
  EXPECT_EQ(send().err, 0) << "once there are descriptors again";
}

/// As when many ranks meet at once: this user has more descriptors inside sockets than the limit allows.
void crowd_the_sockets(bool for_good) {
  Actor other([](const Pipe& parent) { converse(defaults(), parent); });
  ASSERT_EQ(unshare(CLONE_NEWUSER), 0);  // The real root is exempt.
  limit(RLIMIT_NOFILE, 100);
  const os::Descriptor unread = os::listen_unix("unread");
  const os::Descriptor socket = os::connect_unix("unread");
  std::byte carrier{};
  const iovec segment{&carrier, 1};
  while (os::send_segments(socket.get(), {&segment, 1}, std::array{STDERR_FILENO}) == 1) {
  }
  limit(RLIMIT_NOFILE, 50);
  const std::jthread relief([&] {
    std::this_thread::sleep_for(300ms);
    if (!for_good) os::accept_from(unread.get());
  });
  converse(defaults(), other);
  EXPECT_TRUE(other.succeeded());
  EXPECT_HAS(printed(), for_good ? "The limit RLIMIT_NOFILE is 50" : "uses shm");
}

TEST(Limits, TooManyDescriptorsInFlightAreWaitedOutOrNamed) {
  SKIP_IF_SANITIZED("a sanitizer's own thread prevents new namespaces");
  // One after the other, since the count is the user's.
  together({{"for a moment", [] { crowd_the_sockets(false); }}});
  together({{"for good", [] { crowd_the_sockets(true); }}});
}

TEST(Limits, RunningOutOfDescriptorsNamesTheLimit) {
  SKIP_IF_SANITIZED("the sanitizers need descriptors of their own");
  std::vector<Scene> scenes;
  for (const Short who : {Short::opener, Short::dialer, Short::listener}) {
    for (std::size_t spare = 0; spare < (who == Short::opener ? 12 : 5); ++spare)
      scenes.push_back(
          {fmt::format("end {} with {}", static_cast<int>(who), spare), [=] { run_short(who, spare); }});
  }
  together(scenes);
}

/// Leaves this process no memory at all, until the result is dropped.
std::vector<std::unique_ptr<char[]>> take_all_memory() {
  std::vector<std::unique_ptr<char[]>> blocks;
  blocks.reserve(1 << 20);
  std::size_t pages = 0;
  std::ifstream("/proc/self/statm") >> pages;
  limit(RLIMIT_AS, pages * getpagesize());
  for (std::size_t size = 1 << 20; size >= 8; size -= size > 2048 ? size / 2 : 8) {
    while (char* block = new (std::nothrow) char[size]) blocks.emplace_back(block);
  }
  return blocks;
}

TEST(Limits, RunningOutOfMemoryNamesTheLimitAndEndsWhatItMust) {
  SKIP_IF_SANITIZED("the sanitizers cannot run under a limit on the address space");
  together(on_each_link([](const Options& options) {
    const Actor sender([&](const Pipe& parent) {
      Node node(options);
      const fi_addr_t peer = meet(node, parent);
      exchange(node, peer);
      parent.hear();
      const std::string bytes = pattern(60'000);
      for (int i = 0; i < 400; ++i) node.send(peer, bytes);
      idle(node, 20s);
    });
    Node node(options);
    const fi_addr_t peer = meet(node, sender);
    exchange(node, peer);
    node.receive(peer, {}, {.id = 1, .tag = 1});

    // Nothing here may allocate.
    auto blocks = take_all_memory();
    sender.say();
    fi_cq_tagged_entry entry{};
    ssize_t result = -FI_EAGAIN;
    for (int ms = 0; result == -FI_EAGAIN && ms < patience_ms; ++ms) {
      result = fi_cq_read(node.queue.get(), &entry, 1);
      std::this_thread::sleep_for(1ms);
    }
    blocks.clear();
    limit(RLIMIT_AS, RLIM_INFINITY);

    EXPECT_EQ(result, -FI_EAVAIL);
    const Completion completion = await(node, 1);
    EXPECT_EQ(completion.err, FI_ENOMEM);
    EXPECT_HAS(completion.text, "ulimit -v");
  }));
}

std::size_t shared_kibibytes() {
  std::ifstream status("/proc/self/status");
  for (std::string word; status >> word && word != "RssShmem:";) {
  }
  std::size_t size = 0;
  status >> size;
  return size;
}

// The late peer starts with the smallest ring, and moves to a larger one in the middle of its stream.
void stream_after_a_crowd(const Options& options) {
  constexpr unsigned crowd = 100;
  limit(RLIMIT_NOFILE, 4096);
  Node hub(options);
  std::list<Node> nodes;
  for (unsigned i = 0; i <= crowd; ++i) {
    Node& node = nodes.emplace_back(options);
    node.detach();
    node.send(node.insert(hub), {});
    hub.receive(anyone, {});
  }
  hub.complete(crowd + 1);
  Node late(options);
  const fi_addr_t peer = late.insert(hub);
  const std::string bytes = pattern(64 << 10);
  std::vector<std::string> rooms(64, bytes);
  const std::size_t before = shared_kibibytes();
  std::size_t moved = 0;
  for (auto end = Clock::time_point::max(); Clock::now() < end;) {
    const auto part = [&](std::size_t i) {
      return std::string_view(bytes).substr(i, (moved + i * i) % 9000);
    };
    for (std::size_t i = 0; i < rooms.size(); ++i) hub.receive(anyone, rooms[i], {.id = i});
    for (std::size_t i = 0; i < rooms.size(); ++i) late.send(peer, part(i));
    late.complete(rooms.size());
    std::size_t total = 0;
    for (std::size_t i = 0; i < rooms.size(); ++i) {
      ASSERT_TRUE(std::string_view(rooms[i]).substr(0, hub.take(i).len) == part(i));
      total += part(i).size();
    }
    moved += total;
    // Both ends map the ring, and its pages show only once it has grown.
    if (end == Clock::time_point::max() && moved > (8 << 20) && shared_kibibytes() > before + 1000)
      end = Clock::now() + 100ms;
  }
}

TEST(Load, APeerThatComesAfterACrowdEarnsALargeRing) {
  together({{"shm", [] { stream_after_a_crowd(use_link("shm")); }}});
}

TEST(Log, NamesTheHintOrSettingThatIsWrong) {
  together({{"log", [] {
               const auto refusal = [](const std::function<void(fi_info&)>& change) {
                 const std::size_t before = printed().size();
                 const Owned<fi_info> hints = make_hints({});
                 change(*hints);
                 EXPECT_FALSE(find_info(hints.get()));
                 return printed().substr(before);
               };
               EXPECT_HAS(refusal([](fi_info& hints) { hints.caps |= FI_MULTICAST; }),
                          "caps asks for FI_MULTICAST");
               EXPECT_HAS(refusal([](fi_info& hints) { hints.ep_attr->type = FI_EP_DGRAM; }),
                          "ep_attr->type");
               EXPECT_HAS(refusal([](fi_info& hints) { hints.tx_attr->inject_size = 1 << 30; }),
                          "tx_attr->inject_size is 1073741824");
               set("TCP_STREAM", "2");
               set("PEER_TIMEOUT", "30 secnds");
               const std::string text = refusal([](fi_info&) {});
               EXPECT_HAS(
                   text, "FI_SENNIT_TCP_STREAM is not a Sennit setting. Did you mean FI_SENNIT_TCP_STREAMS?");
               EXPECT_HAS(text, "FI_SENNIT_PEER_TIMEOUT cannot be '30 secnds'. Did you mean 30 s?");
             }}});
}

}  // namespace
}  // namespace sennit::test
