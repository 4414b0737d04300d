// The C interface: connections, events, bad arguments, and handles that outlive each other.
#include <algorithm>
#include <functional>

#include "capi/c_support.hpp"

namespace sennit::test {
namespace {

using CPeers = CPair;
using CHandles = CPair;
ON_EACH_LINK(CPeers);
ON_EACH_LINK(CHandles);

sennit_peer_info query(sennit_endpoint* endpoint, sennit_peer* peer) {
  sennit_peer_info info{.struct_size = sizeof info, .name = "", .link = ""};
  EXPECT_OK(sennit_peer_query(endpoint, peer, &info));
  return info;
}

TEST_P(CPeers, BothEndsLearnNamesAndFeatures) {
  EXPECT_STREQ(query(near, peer).name, "far");
  EXPECT_STREQ(query(near, peer).link, GetParam());
  EXPECT_EQ(query(near, peer).features, 6);
  arrive();
  sennit_peer* back = nullptr;
  EXPECT_EQ(sennit_peers(far, nullptr, 0), 1);
  ASSERT_EQ(sennit_peers(far, &back, 1), 1);
  EXPECT_STREQ(query(far, back).name, "near");
  EXPECT_EQ(query(far, back).features, 5);
  EXPECT_EQ(query(far, back).messages_received, 1);
  sennit_peer_release(far, back);
  EXPECT_EQ(connect(near, far), peer);
  sennit_peer_release(near, peer);

  const std::string name(64, 'n');
  const sennit_options options{.struct_size = sizeof options, .name = name.c_str()};
  sennit_endpoint* endpoint = nullptr;
  EXPECT_EQ(sennit_open(&options, &endpoint), SENNIT_INVALID_ARGUMENT);
}

TEST_P(CPeers, AConnectDoesNotBlockAndEndsByCancelTimeoutOrClose) {
  // Nobody listens at this port of the test's private host, so it is tried until the deadline.
  const sennit_options options{.struct_size = sizeof options, .listen = "127.0.0.1:0"};
  sennit_endpoint* gone = nullptr;
  ASSERT_OK(sennit_open(&options, &gone));
  const std::string address = "127.0.0.1:" + std::to_string(sennit_port(gone));
  sennit_endpoint_free(gone);

  std::array<Request, 4> requests;
  for (Request& request : requests)
    ASSERT_OK(
        sennit_connect(near, address.c_str(), &request == requests.data() ? moment : patience, &request));
  EXPECT_EQ(requests[0].wait(), SENNIT_TIMED_OUT);
  EXPECT_EQ(sennit_test(&requests[1]), SENNIT_PENDING);
  sennit_cancel(&requests[1]);
  EXPECT_EQ(sennit_test(&requests[1]), SENNIT_CANCELED);
  EXPECT_EQ(requests[1].peer, nullptr);
  sennit_release(&requests[2]);
  arrive();
  sennit_close(near);
  EXPECT_EQ(sennit_test(&requests[3]), SENNIT_CANCELED);
}

TEST_P(CPeers, ACancelledConnectLeavesOthersToTheSamePeerAlone) {
  sennit_endpoint* third = open("third");
  for (const sennit_timeout head_start : {sennit_timeout{0}, moment / 20, patience}) {
    Request kept;
    Request cancelled;
    ASSERT_OK(sennit_connect(near, sennit_address(third), patience, &cancelled));
    sennit_wait(&cancelled, head_start);
    ASSERT_OK(sennit_connect(near, sennit_address(third), patience, &kept));
    sennit_cancel(&cancelled);
    EXPECT_NE(sennit_test(&cancelled), SENNIT_PENDING);
    ASSERT_OK(kept.wait());
    EXPECT_STREQ(query(near, kept.peer).name, "third");
    sennit_endpoint_free(std::exchange(third, open("third")));
  }
  sennit_endpoint_free(third);
}

TEST_P(CPeers, EventsTellOfArrivalAndLossOnceEach) {
  arrive();
  Request event;
  const auto next = [&] {
    EXPECT_OK(sennit_next_event(far, &event));
    EXPECT_OK(event.wait());
    return query(far, event.peer).name + std::string(event.value == SENNIT_ARRIVED ? " came" : " went");
  };
  // One that the program never saw is not used up.
  ASSERT_OK(sennit_next_event(far, &event));
  sennit_release(&event);
  EXPECT_EQ(next(), "near came");
  for (const bool seen : {false, true}) {
    sennit_endpoint* third = open(seen ? "seen" : "unseen");
    sennit_peer_release(third, connect(third, far));
    ASSERT_TRUE(soon([&] { return sennit_peers(far, nullptr, 0) == 2; }));
    if (seen) {
      EXPECT_EQ(next(), "seen came");
    }
    sennit_endpoint_free(third);
    ASSERT_TRUE(soon([&] { return sennit_peers(far, nullptr, 0) == 1; }));
  }
  EXPECT_EQ(next(), "seen went");
  sennit_peer_close(near, peer);
  EXPECT_EQ(next(), "near went");
  ASSERT_OK(sennit_next_event(far, &event));
  EXPECT_EQ(sennit_wait(&event, moment), SENNIT_TIMED_OUT);
  sennit_close(far);
  EXPECT_EQ(sennit_test(&event), SENNIT_CANCELED);
}

TEST_P(CPeers, ClosingAPeerEndsAllThatNamesItAndNothingElse) {
  const std::string large = noise(message_sizes[2], 1);
  Request send;
  ASSERT_OK(sennit_send(near, peer, large.data(), large.size(), 1, &send));
  for (const char* words : {"probed", "unseen", "waiting"}) inject(words);
  arrive();
  sennit_envelope envelope{.struct_size = sizeof envelope};
  sennit_message* message = nullptr;
  ASSERT_OK(sennit_probe(far, nullptr, 0, 0, &envelope, &message));
  sennit_peer* back = envelope.peer;
  Request unseen;
  Request directed;
  Request lazy(SENNIT_LAZY);
  Request from_any;
  ASSERT_OK(sennit_recv_any_size(far, nullptr, 0, 0, &unseen));
  ASSERT_OK(sennit_recv_any_size(far, back, 5, 0, &directed));
  ASSERT_OK(sennit_recv_any_size(far, back, 0, 0, &lazy));
  ASSERT_OK(sennit_recv_any_size(far, nullptr, 5, 0, &from_any));

  sennit_peer_close(far, back);
  sennit_message_give_back(message);
  sennit_release(&unseen);
  EXPECT_EQ(sennit_test(&directed), SENNIT_CANCELED);
  EXPECT_EQ(sennit_test(&lazy), SENNIT_CANCELED);
  EXPECT_EQ(sennit_peer_status(far, back), SENNIT_CANCELED);
  EXPECT_EQ(sennit_inject(far, back, "", 0, 0), SENNIT_CANCELED);
  EXPECT_FALSE(holds_messages());
  EXPECT_EQ(send.wait(), SENNIT_PEER_LOST);

  sennit_peer_release(near, std::exchange(peer, connect(near, far)));
  inject("again", 5);
  ASSERT_OK(from_any.wait());
  EXPECT_EQ(from_any.text(), "again");
  EXPECT_NE(from_any.peer, back);
}

TEST_P(CPeers, APeerThatWasClosedHereCanBeReachedAgainAtOnce) {
  for (int round = 0; round < 20; ++round) {
    sennit_peer_close(near, peer);
    sennit_peer_release(near, std::exchange(peer, connect(near, far)));
    inject(std::to_string(round));
    ASSERT_EQ(receive(), std::to_string(round));
  }
}

TEST_P(CHandles, StructsAreReadByTheirStatedSize) {
  struct {
    sennit_options known;
    std::uint64_t later;
  } options{};
  sennit_endpoint* endpoint = nullptr;
  EXPECT_EQ(sennit_open(&options.known, &endpoint), SENNIT_INVALID_ARGUMENT);
  EXPECT_TRUE(error_says("struct_size"));
  options.known.struct_size = sizeof options;
  ASSERT_OK(sennit_open(&options.known, &endpoint));
  sennit_endpoint_free(endpoint);
  options.later = 1;
  EXPECT_EQ(sennit_open(&options.known, &endpoint), SENNIT_UNSUPPORTED);
  EXPECT_EQ(endpoint, nullptr);

  struct {
    sennit_peer_info known;
    std::uint64_t later;
  } info{.later = 7};
  EXPECT_EQ(sennit_peer_query(near, peer, &info.known), SENNIT_INVALID_ARGUMENT);
  info.known.struct_size = sizeof info;
  EXPECT_OK(sennit_peer_query(near, peer, &info.known));
  EXPECT_EQ(info.later, 7);
  sennit_request request{};
  EXPECT_EQ(sennit_send(near, peer, "", 0, 0, &request), SENNIT_INVALID_ARGUMENT);
}

TEST_P(CHandles, NullArgumentsAreRefusedOrPassedOver) {
  Request request;
  sennit_region* region = nullptr;
  sennit_remote* remote = nullptr;
  sennit_transfer* transfer = nullptr;
  sennit_message* message = nullptr;
  sennit_envelope envelope{.struct_size = sizeof envelope};
  const sennit_blocks no_remote{.struct_size = sizeof no_remote};
  const sennit_notice no_bytes{nullptr, 1, 0};
  const std::vector<sennit_status> answers{sennit_open(nullptr, nullptr),
                                           sennit_descriptor(near, nullptr),
                                           sennit_test(nullptr),
                                           sennit_wait(nullptr, 0),
                                           sennit_wait_any(nullptr, 1, 0, nullptr),
                                           sennit_enqueue(nullptr),
                                           sennit_connect(near, nullptr, 0, &request),
                                           sennit_next_event(nullptr, &request),
                                           sennit_peer_status(near, nullptr),
                                           sennit_peer_query(near, peer, nullptr),
                                           sennit_send(nullptr, peer, "", 0, 0, &request),
                                           sennit_send(near, nullptr, "", 0, 0, &request),
                                           sennit_send(near, peer, nullptr, 1, 0, &request),
                                           sennit_send(near, peer, "", 0, 0, nullptr),
                                           sennit_try_send(near, nullptr, "", 0, 0),
                                           sennit_inject(near, peer, nullptr, 1, 0),
                                           sennit_recv(near, nullptr, nullptr, 1, 0, 0, &request),
                                           sennit_probe(near, nullptr, 0, 0, nullptr, &message),
                                           sennit_probe(near, nullptr, 0, 0, &envelope, nullptr),
                                           sennit_message_recv(nullptr, nullptr, 0, &request),
                                           sennit_notify(near, peer, nullptr, &request),
                                           sennit_notify(near, peer, &no_bytes, nullptr),
                                           sennit_drain_notifications(near, nullptr, 0, 0, nullptr, nullptr),
                                           sennit_register(near, nullptr, 1, 0, &region),
                                           sennit_allocate(nullptr, 1, SENNIT_HOST, 0, &region),
                                           sennit_region_query(nullptr, nullptr),
                                           sennit_attach(near, peer, nullptr, 32, 0, &remote),
                                           sennit_move(SENNIT_READ, nullptr, 1, nullptr, &request),
                                           sennit_move(SENNIT_READ, &no_remote, 1, nullptr, &request),
                                           sennit_prepare(SENNIT_READ, nullptr, 0, &transfer),
                                           sennit_transfer_post(nullptr, nullptr, &request),
                                           sennit_atomic(nullptr, SENNIT_FETCH_ADD, 0, 0, 0, &request)};
  for (std::size_t i = 0; i < answers.size(); ++i) EXPECT_EQ(answers[i], SENNIT_INVALID_ARGUMENT) << i;
  EXPECT_EQ(sennit_peers(near, nullptr, 1), 1);
  EXPECT_EQ(sennit_poll(near, nullptr, 1, 0) + sennit_progress(nullptr) + sennit_arm(nullptr), 0);
  EXPECT_EQ(sennit_take_data(nullptr), nullptr);
  for (const auto call : {sennit_cancel, sennit_abort, sennit_detach, sennit_release}) {
    call(nullptr);
    call(&request);
  }
  sennit_peer_close(near, nullptr);
  sennit_peer_release(near, nullptr);
  sennit_message_give_back(nullptr);
  sennit_region_free(nullptr);
  sennit_remote_free(nullptr);
  sennit_transfer_free(nullptr);
  sennit_endpoint_free(nullptr);
  arrive();
  EXPECT_FALSE(holds_messages());
}

TEST_P(CHandles, TheLastOneFreesTheEndpointInWhateverOrderTheyGo) {
  sennit_region* theirs = nullptr;
  ASSERT_OK(sennit_allocate(far, 8 << 20, SENNIT_HOST, 0, &theirs));
  sennit_region_info info{.struct_size = sizeof info};
  ASSERT_OK(sennit_region_query(theirs, &info));
  std::string room(info.size, 0);
  for (unsigned seed = 0; seed < 40; ++seed) {
    int freed = 0;
    const std::array<const char*, 3> settings{"links", GetParam(), nullptr};
    const sennit_options options{.struct_size = sizeof options,
                                 .settings = settings.data(),
                                 .free_context = [](void* context) { ++*static_cast<int*>(context); },
                                 .context = &freed};
    sennit_endpoint* own = nullptr;
    ASSERT_OK(sennit_open(&options, &own));
    sennit_peer* to = connect(own, far);
    std::array<Request, 7> requests;
    ASSERT_OK(sennit_inject(own, to, "", 0, seed));
    ASSERT_OK(sennit_recv_any_size(far, nullptr, seed, 0, requests.data()));
    ASSERT_OK(requests[0].wait());
    for (const std::size_t size : message_sizes)
      ASSERT_OK(sennit_inject(far, requests[0].peer, info.memory, size, 0));

    sennit_envelope envelope{.struct_size = sizeof envelope};
    sennit_message* message = nullptr;
    ASSERT_TRUE(soon([&] { return sennit_probe(own, to, 0, 0, &envelope, &message) == SENNIT_OK; }));
    sennit_region* region = nullptr;
    ASSERT_OK(sennit_allocate(own, 4096, SENNIT_HOST, 0, &region));
    sennit_remote* remote = nullptr;
    ASSERT_OK(sennit_attach(own, to, info.handle, info.handle_size, seed % 2 * patience, &remote));
    const sennit_blocks blocks{sizeof blocks,         room.data(), room.size(), remote, 1, {}, {},
                               {.first = room.size()}};
    sennit_transfer* transfer = nullptr;
    ASSERT_OK(sennit_prepare(SENNIT_READ, &blocks, 1, &transfer));
    ASSERT_OK(sennit_transfer_post(transfer, nullptr, requests.data()));
    ASSERT_OK(sennit_recv_any_size(own, to, 0, 0, &requests[1]));
    ASSERT_OK(sennit_recv_any_size(own, nullptr, 0, 0, &requests[2]));
    ASSERT_OK(sennit_send(own, to, info.memory, info.size, 1000, &requests[3]));
    ASSERT_OK(sennit_next_event(own, &requests[4]));
    ASSERT_OK(sennit_connect(own, sennit_address(near), patience, &requests[5]));
    requests[6].flags = SENNIT_LAZY;
    ASSERT_OK(sennit_recv_notification(own, to, 0, 0, &requests[6]));

    std::vector<std::function<void()>> ends{
        [&] { sennit_endpoint_free(own); },      [&] { sennit_peer_release(own, to); },
        [&] { sennit_region_free(region); },     [&] { sennit_remote_free(remote); },
        [&] { sennit_transfer_free(transfer); }, [&] { sennit_message_give_back(message); }};
    for (Request& request : requests) ends.emplace_back([&] { sennit_release(&request); });
    std::ranges::shuffle(ends, std::mt19937(seed));
    if (seed % 4 == 0) {
      sennit_close(own);
      for (Request& request : requests) EXPECT_NE(sennit_test(&request), SENNIT_PENDING);
    }
    for (const auto& end : ends) {
      ASSERT_EQ(freed, 0) << seed;
      end();
    }
    ASSERT_EQ(freed, 1) << seed;
  }
  sennit_region_free(theirs);
}

}  // namespace
}  // namespace sennit::test
