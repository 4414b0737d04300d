// The C interface: accepting and watching peers, and what an operator can ask.
#include <mutex>
#include <vector>

#include "capi/c_support.hpp"

namespace sennit::test {
namespace {

using CReports = CPair;
ON_EACH_LINK(CReports);

std::string name_of(sennit_endpoint* endpoint, sennit_peer* peer) {
  sennit_peer_info info{.struct_size = sizeof info, .name = ""};
  EXPECT_OK(sennit_peer_query(endpoint, peer, &info));
  return info.name;
}

std::int64_t clock_time() { return std::chrono::steady_clock::now().time_since_epoch().count(); }

TEST_P(CReports, EachPeerThatConnectsIsAcceptedOnceAndOnlyAtTheOtherEnd) {
  arrive();
  std::array<Request, 3> accepts;
  ASSERT_OK(sennit_accept(near, accepts.data()));
  ASSERT_OK(sennit_accept(far, &accepts[1]));
  ASSERT_OK(sennit_accept(far, &accepts[2]));
  sennit_release(&accepts[1]);
  ASSERT_OK(accepts[2].wait());
  EXPECT_EQ(name_of(far, accepts[2].peer), "near");

  ASSERT_OK(sennit_accept(far, &accepts[2]));
  EXPECT_EQ(sennit_wait(&accepts[2], moment), SENNIT_TIMED_OUT);
  EXPECT_TRUE(error_says("accept, waiting for a peer to connect"));
  EXPECT_EQ(sennit_test(accepts.data()), SENNIT_PENDING);
  sennit_close(far);
  EXPECT_EQ(accepts[2].wait(), SENNIT_CANCELED);
}

TEST_P(CReports, AWatchEndsWithItsPeerAndTotalsOutlastIt) {
  std::array<Request, 4> requests;
  arrive();
  for (int i = 0; i < 2; ++i) ASSERT_OK(sennit_peer_watch(near, peer, &requests[i]));
  ASSERT_OK(sennit_recv_any_size(near, peer, 0, 0, &requests[2]));
  sennit_cancel(&requests[1]);
  EXPECT_EQ(sennit_test(requests.data()), SENNIT_PENDING);
  sennit_close(far);
  EXPECT_OK(requests[0].wait());
  EXPECT_EQ(requests[1].wait(), SENNIT_CANCELED);
  EXPECT_EQ(requests[2].wait(), SENNIT_PEER_LOST);
  ASSERT_OK(sennit_peer_watch(near, peer, &requests[3]));
  EXPECT_OK(sennit_test(&requests[3]));

  sennit_endpoint_info info{.struct_size = sizeof info};
  ASSERT_OK(sennit_endpoint_query(near, &info));
  EXPECT_EQ(info.messages_sent, 1);
  EXPECT_EQ(info.peers_met, 1);
  EXPECT_EQ(info.peers_lost, 0);
  EXPECT_EQ(info.failures[SENNIT_PEER_LOST], 1);
  EXPECT_EQ(info.failures[SENNIT_CANCELED], 0);
}

TEST_P(CReports, AQueryTellsOfARequestAndLeavesItsMessageUnseen) {
  std::array<char, 8> room{};
  Request request(SENNIT_TIMED);
  const std::int64_t before = clock_time();
  ASSERT_OK(sennit_recv(far, nullptr, room.data(), room.size(), 0, 3, &request));
  sennit_request_info info{.struct_size = sizeof info};
  ASSERT_OK(sennit_request_query(&request, &info));
  EXPECT_EQ(std::tuple(info.status, std::string(info.kind), info.ignore, info.size),
            std::tuple(SENNIT_PENDING, "receive", 3, 8));
  EXPECT_EQ(sennit_end_time(&request), 0);
  inject("first");
  arrive();
  const std::int64_t after = clock_time();
  ASSERT_OK(sennit_request_query(&request, &info));
  EXPECT_OK(info.status);
  EXPECT_GE(sennit_end_time(&request), before);
  EXPECT_LE(sennit_end_time(&request), after);
  sennit_release(&request);

  const sennit_notice notice{"x", 1, 4};
  ASSERT_OK(sennit_notify(near, peer, &notice, nullptr));
  arrive();
  using Seen = std::vector<std::tuple<std::uint64_t, std::size_t, int>>;
  Seen seen;
  const auto note = [](void* context, const sennit_envelope* envelope, int is_notification) {
    static_cast<Seen*>(context)->emplace_back(envelope->tag, envelope->size, is_notification);
  };
  ASSERT_OK(sennit_list_unreceived(far, note, &seen));
  EXPECT_EQ(seen, (Seen{{0, 5, 0}, {4, 1, 1}}));
}

TEST_P(CReports, AWaitForAllThatTimesOutHandsNoMessageOver) {
  std::array<char, 8> room{};
  std::array<Request, 2> requests;
  ASSERT_OK(sennit_recv(far, nullptr, room.data(), room.size(), 0, 0, requests.data()));
  ASSERT_OK(sennit_recv_any_size(far, nullptr, 1, 0, &requests[1]));
  inject("kept");
  arrive();
  const std::array<sennit_request*, 2> both{requests.data(), &requests[1]};
  EXPECT_EQ(sennit_wait_all(both.data(), both.size(), moment), SENNIT_TIMED_OUT);
  sennit_release(requests.data());
  EXPECT_EQ(receive(), "kept");
}

TEST_P(CReports, ARequestLeavesTheQueueWhenItIsTold) {
  Request request(SENNIT_QUEUED);
  ASSERT_OK(sennit_recv_any_size(far, nullptr, 0, 0, &request));
  inject("quiet");
  arrive();
  ASSERT_OK(sennit_dequeue(&request));
  sennit_request* polled = nullptr;
  EXPECT_EQ(sennit_poll(far, &polled, 1, 0), 0);
  EXPECT_OK(request.wait());
}

TEST_P(CReports, AProgramsLogHearsOfPeers) {
  static std::mutex mutex;
  static std::string lines;
  arrive();
  sennit_set_log([](sennit_level level, const char* text) {
    const std::lock_guard lock(mutex);
    if (level == SENNIT_INFO) lines += text;
  });
  sennit_peer_close(near, peer);
  sennit_set_log(nullptr);
  const std::lock_guard lock(mutex);
  EXPECT_NE(std::exchange(lines, {}).find("lost peer far"), std::string::npos);
}

}  // namespace
}  // namespace sennit::test
