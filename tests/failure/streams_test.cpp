// Bulk data on several TCP streams, over a network that caps each flow.
#include "failure/stage.hpp"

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
            {"the listener allows fewer", [] { stripe_messages(8, 3); }}});
}

}  // namespace
}  // namespace sennit::test
