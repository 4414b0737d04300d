#include "os/pager.hpp"

#include <gtest/gtest.h>
#include <poll.h>

#include "os/interfaces.hpp"

namespace sennit::os {
namespace {

bool is_paged(const Pager& pager) {
  pollfd descriptor{pager.descriptor(), POLLIN};
  return poll(&descriptor, 1, 0) == 1;
}

TEST(Pager, WakesTheOneThatIsNamedUntilItIsCleared) {
  const Pager caller;
  const Pager called;
  for (int count = 0; count < 3; ++count) caller.page(called.number());
  EXPECT_TRUE(is_paged(called));
  EXPECT_FALSE(is_paged(caller));
  called.clear();
  EXPECT_FALSE(is_paged(called));
}

TEST(Interfaces, NameTheNetworkOfAnAddressOfOurOwn) {
  EXPECT_EQ(network_of(Ip::loopback4()), "127.0.0.0/8");
  EXPECT_EQ(network_of(Ip::parse("192.0.2.77").value()), "");
}

}  // namespace
}  // namespace sennit::os
