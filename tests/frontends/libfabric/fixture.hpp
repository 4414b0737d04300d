#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <optional>
#include <vector>

#include "frontends/libfabric/harness.hpp"

namespace sennit::test {

#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
constexpr bool sanitized = true;
#else
constexpr bool sanitized = false;
#endif

constexpr fi_addr_t anyone = FI_ADDR_UNSPEC;
constexpr std::uint64_t key = 0xfedcba9876543210;

/// One size for each way in which a message can travel.
constexpr std::array<std::size_t, 5> kinds_of_size{0, 24, 3000, 40'000, (1 << 20) + 3};

/// Both sides of every power of two at which a protocol may change, and of the links' frame size.
inline std::vector<std::size_t> edge_sizes() {
  std::vector<std::size_t> sizes{0, 7100, 7168, 7169, 4 << 20};
  for (std::size_t power = 2; power <= 1 << 19; power *= 2)
    sizes.insert(sizes.end(), {power - 1, power, power + 1});
  return sizes;
}

/// SENNIT_TEST_LINK names one link to test in place of these, such as ofi with FI_SENNIT_RAIL.
inline std::vector<const char*> links_under_test() {
  const char* link = std::getenv("SENNIT_TEST_LINK");
  return link == nullptr ? std::vector{"shm", "tcp"} : std::vector{link};
}

/// Two nodes, joined by the link that the parameter names.
class Pair : public testing::TestWithParam<const char*> {
 protected:
  Pair() { options.links = GetParam(); }

  /// Opens both with `options`, in place of any that were open.
  void open() {
    a.emplace(options);
    b.emplace(options);
    to_b = a->insert(*b);
    to_a = b->insert(*a);
  }

  /// Returns when b has seen the start of all that a has sent. It adds one send and one receive to counters.
  void catch_up() {
    constexpr With marker{.id = 0xfeed, .tag = 0xfeedfeed};
    b->receive(anyone, {}, marker);
    a->send(to_b, {}, marker);
    check(-a->take(marker.id).err, "sending a marker");
    check(-b->take(marker.id).err, "receiving a marker");
  }

  Options options;
  std::optional<Node> a, b;
  fi_addr_t to_a = 0, to_b = 0;
};

}  // namespace sennit::test

#define ON_EACH_LINK(suite)                                                    \
  INSTANTIATE_TEST_SUITE_P(Link, suite, testing::ValuesIn(links_under_test()), \
                           [](const auto& link) { return std::string(link.param); })
