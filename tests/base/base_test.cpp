#include <gtest/gtest.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <numeric>
#include <random>
#include <set>
#include <vector>

#include "base/bytes.hpp"
#include "base/error.hpp"
#include "base/ip.hpp"
#include "base/list.hpp"
#include "base/log.hpp"
#include "base/pool.hpp"
#include "base/settings.hpp"
#include "base/streaming.hpp"
#include "base/text.hpp"
#include "memory/buffer.hpp"

namespace sennit {
namespace {

using namespace std::chrono_literals;
using Words = std::vector<std::string>;

TEST(Log, WritesALineInOnePiece) {
  std::array<int, 2> ends{};
  ASSERT_EQ(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends.data()), 0);
  const int original = dup(STDERR_FILENO);
  const std::string text(1000, 'x');
  dup2(ends[0], STDERR_FILENO);
  print_line(text);
  dup2(original, STDERR_FILENO);
  std::string piece(2000, ' ');
  piece.resize(std::max<ssize_t>(0, recv(ends[1], piece.data(), piece.size(), MSG_DONTWAIT)));
  EXPECT_EQ(piece, "sennit: " + text + "\n");
  for (const int descriptor : {ends[0], ends[1], original}) close(descriptor);
}

TEST(Text, ReadsSizesAsPeopleWriteThem) {
  for (const char* text : {"65536", "64k", "64 KiB", " 64KB\r\n", "'64K'", "0.0625M"}) {
    EXPECT_EQ(parse_size(text), 64 * KiB) << text;
  }
  for (const char* text : {"", "k", "-1", "64x", "1e3", "nan", "64 k b", "99999999999999999999"}) {
    EXPECT_FALSE(parse_size(text)) << text;
  }
}

TEST(Text, ReadsDurationsAndSwitches) {
  EXPECT_EQ(parse_duration("30"), 30s);
  EXPECT_EQ(parse_duration("500 ms"), 500ms);
  EXPECT_EQ(parse_duration("1.5min"), 90s);
  EXPECT_FALSE(parse_duration("3 days"));
  EXPECT_EQ(parse_switch("Yes"), true);
  EXPECT_EQ(parse_switch("0"), false);
  EXPECT_FALSE(parse_switch("2"));
  EXPECT_FALSE(parse_count("12 monkeys"));
}

TEST(Text, ReadsBackWhatItFormats) {
  for (const std::size_t size : {0UL, 1UL, 1023UL, 64 * KiB, 64 * KiB + 1, 3072 * MiB}) {
    EXPECT_EQ(parse_size(format_size(size)), size);
  }
  for (const auto duration : {1ms, 1000ms, 1001ms})
    EXPECT_EQ(parse_duration(format_duration(duration)), duration);
}

TEST(Text, SplitsListsAndFindsTheNearestWord) {
  const Words words = split_list(" shm,, tcp;ofi\n");
  EXPECT_EQ(words, (Words{"shm", "tcp", "ofi"}));
  EXPECT_EQ(join(words, "+"), "shm+tcp+ofi");
  EXPECT_EQ(nearest("tpc", words), "tcp");
}

std::string refusal(std::string_view name, std::string_view value) {
  try {
    Settings().set(name, value);
  } catch (const Error& error) {
    EXPECT_EQ(error.code(), Errc::invalid_argument);
    return error.what();
  }
  return "accepted";
}

TEST(Ip, IsPublicOutsideTheLocalRanges) {
  for (const char* local : {"127.0.0.2", "10.255.0.1", "172.16.0.1", "172.31.255.255", "192.168.1.1",
                            "169.254.0.9", "::1", "fe80::1", "fc00::1", "fdff::1"})
    EXPECT_FALSE(Ip::parse(local).value().is_public()) << local;
  for (const char* distant : {"11.0.0.1", "172.15.255.255", "172.32.0.1", "192.169.0.1", "100.64.0.1",
                              "2001:db8::1", "fe00::1", "64:ff9b::10.0.0.1"})
    EXPECT_TRUE(Ip::parse(distant).value().is_public()) << distant;
}

TEST(Settings, EachAcceptsItsOwnDefault) {
  for (const SettingInfo& setting : setting_table()) {
    Settings settings;
    const std::string shown = setting.show(settings);
    settings.set(setting.name, shown);
    EXPECT_EQ(setting.show(settings), shown) << setting.name;
  }
}

TEST(Settings, ARefusalNamesTheVariableAndTheFix) {
  const std::array<std::array<const char*, 3>, 13> cases{{
      {"encrypt", "automatic", "Did you mean auto?"},
      {"links", "shm,tpc", "Did you mean tcp?"},
      {"link", "shm", "Did you mean FI_SENNIT_LINKS?"},
      {"stats", "maybe", "FI_SENNIT_STATS cannot be 'maybe'. It accepts on or off."},
      {"stats", "ture", "Did you mean on?"},
      {"attach", "Disabled", "Did you mean off?"},
      {"tcp_streams", "12", "Did you mean 8?"},
      {"peer_timeout", "1,5 mins", "Did you mean 90 s?"},
      {"peer_timeout", "10ms", "Did you mean 100 ms?"},
      {"staging_size", "32 MiiB", "Did you mean 32 MiB?"},
      {"tcp_streams", "0", "a number from 1 to 8"},
      {"port_range", "5000-4000", "FI_SENNIT_PORT_RANGE"},
      {"port_range", "70000", "FI_SENNIT_PORT_RANGE"},
  }};
  for (const auto& [name, value, expected] : cases) {
    EXPECT_NE(refusal(name, value).find(expected), std::string::npos) << refusal(name, value);
  }
}

TEST(Settings, ComeFromTheEnvironment) {
  setenv("FI_SENNIT_LINKS", "TCP", 1);
  setenv("FI_SENNIT_PEER_TIMEOUT", "", 1);
  setenv("FI_SENNIT_STAT", "1", 1);
  const Settings settings = Settings::from_environment();
  const Words misspelt = misspelt_variables();
  for (const char* name : {"FI_SENNIT_LINKS", "FI_SENNIT_PEER_TIMEOUT", "FI_SENNIT_STAT"}) unsetenv(name);

  EXPECT_TRUE(settings.allows("tcp"));
  EXPECT_FALSE(settings.allows("shm"));
  EXPECT_EQ(settings.peer_timeout, Settings().peer_timeout);
  EXPECT_EQ(misspelt, Words{"FI_SENNIT_STAT is not a Sennit setting. Did you mean FI_SENNIT_STATS?"});
}

TEST(Bytes, CopyTouchesExactlyTheRange) {
  std::array<char, 48> from{};
  std::iota(from.begin(), from.end(), 1);
  for (std::size_t size = 0; size <= 40; ++size) {
    std::array<char, 48> to{};
    std::array<char, 48> expected{};
    copy_bytes(&to[3], &from[1], size);
    std::memcpy(&expected[3], &from[1], size);
    EXPECT_EQ(to, expected) << size;
  }
}

TEST(Bytes, ALongCopyTouchesExactlyTheRangeAtEveryDistanceWithinAPage) {
  constexpr std::size_t half = MiB + 8 * KiB;
  std::vector<std::uint8_t> both(2 * half);
  std::minstd_rand random(1);
  std::generate_n(both.begin(), half, [&] { return random() % 255 + 1; });
  for (const std::size_t size : {2047, 2048, 2049, 4096, 32768, 32769, 70001, 1 << 20, (1 << 20) + 1}) {
    for (const std::size_t distance : {0, 1, 16, 63, 64, 4095}) {
      std::uint8_t* to = &both[half + 1 + distance];
      std::fill(both.begin() + half, both.end(), 0);
      copy_bytes(to, &both[1], size);
      EXPECT_EQ(std::memcmp(to, &both[1], size), 0) << size << ' ' << distance;
      EXPECT_EQ(to[-1] | to[size], 0) << size << ' ' << distance;
    }
  }
}

TEST(Bytes, AStreamedCopyTouchesExactlyTheRangeAtEveryAlignment) {
  std::vector<std::byte> from(1100);
  std::ranges::generate(from, [random = std::minstd_rand(1)]() mutable { return std::byte(random() | 1); });
  for (const std::size_t size : {0, 511, 512, 513, 1000}) {
    for (std::size_t at = 1; at <= cache_line; ++at) {
      std::vector<std::byte> to(from.size());
      std::vector<std::byte> expected(from.size());
      stream_bytes(&to[at], &from[3], size, from.data());
      finish_streaming();
      std::copy_n(&from[3], size, &expected[at]);
      EXPECT_EQ(to, expected) << size << ' ' << at;
    }
  }
}

struct Item : ListHook<> {
  std::uint32_t slot = 0;
  Item* next_free = nullptr;
};

TEST(Pool, KeepsAddressesAndReusesItems) {
  Pool<Item> pool;
  std::set<Item*> taken;
  for (int i = 0; i < 100; ++i) EXPECT_TRUE(taken.insert(&pool.take()).second);
  for (Item* item : taken) EXPECT_EQ(pool.at(item->slot), item);
  const std::size_t capacity = pool.capacity();
  EXPECT_EQ(pool.at(capacity), nullptr);
  for (Item* item : taken) pool.give(*item);
  for (int i = 0; i < 100; ++i) pool.take();
  EXPECT_EQ(pool.capacity(), capacity);
}

TEST(List, KeepsOrderWhileAVisitorRemovesItems) {
  std::array<Item, 5> items;
  List<Item> list;
  for (Item& item : items) list.push_back(item);
  list.for_each([&](Item& item) {
    if ((&item - items.data()) % 2 == 0) item.unlink();
  });
  EXPECT_EQ(list.pop_front(), &items[1]);
  EXPECT_EQ(list.pop_front(), &items[3]);
  EXPECT_EQ(list.pop_front(), nullptr);
}

TEST(Cursor, GathersWhatItScatteredInAnyPieces) {
  std::mt19937 random(1);
  for (int round = 0; round < 200; ++round) {
    std::array<std::array<std::byte, 16>, 6> storage{};
    std::vector<iovec> segments;
    for (auto& piece : storage) segments.push_back({piece.data(), random() % (piece.size() + 1)});
    const std::size_t size = memory::total_size(segments);
    std::vector<std::byte> sent(size);
    std::vector<std::byte> received(size);
    for (std::byte& byte : sent) byte = static_cast<std::byte>(random());

    for (memory::Cursor cursor(segments, size); cursor.left() > 0;) {
      cursor.scatter(&sent[size - cursor.left()], 1 + random() % cursor.left());
    }
    for (memory::Cursor cursor(segments, size); cursor.left() > 0;) {
      std::array<iovec, 6> room{};
      const std::size_t step = 1 + random() % cursor.left();
      ASSERT_EQ(memory::total_size(cursor.peek(room, step)), step);
      cursor.gather(&received[size - cursor.left()], step);
    }
    ASSERT_EQ(received, sent);
  }
}

}  // namespace
}  // namespace sennit
