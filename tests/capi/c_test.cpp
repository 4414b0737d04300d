// The C interface: messages, notifications and the life of a request.
#include <poll.h>

#include <algorithm>
#include <atomic>
#include <deque>
#include <functional>
#include <thread>

#include "capi/c_support.hpp"

namespace sennit::test {
namespace {

using CMessages = CPair;
using CRequests = CPair;
ON_EACH_LINK(CMessages);
ON_EACH_LINK(CRequests);

struct Calling : Request {
  explicit Calling(std::function<void(Calling&)> what) : action(std::move(what)) {
    callback = [](sennit_request* request) {
      auto& self = static_cast<Calling&>(*request);
      ++self.calls;
      self.action(self);
    };
  }
  std::function<void(Calling&)> action;
  int calls = 0;
};

TEST_P(CMessages, TrySendSendsAllOrNothingAndKeepsTheOrder) {
  arrive();
  int at_once = 0;
  for (int i = 0; i < 3000; ++i) {
    const std::string bytes = std::to_string(i);
    const sennit_status status = sennit_try_send(near, peer, bytes.data(), bytes.size(), 0);
    ASSERT_TRUE(status == SENNIT_OK || status == SENNIT_AGAIN);
    status == SENNIT_OK ? void(++at_once) : inject(bytes);
  }
  EXPECT_EQ(at_once > 0, on_shm());
  const std::string large = noise(message_sizes[2], 1);
  EXPECT_EQ(sennit_try_send(near, peer, large.data(), large.size(), 0), SENNIT_AGAIN);
  for (int i = 0; i < 3000; ++i) ASSERT_EQ(receive(), std::to_string(i));
  arrive();
  EXPECT_FALSE(holds_messages());
}

TEST_P(CMessages, InjectCopiesAndLeavesByTheClose) {
  for (const std::size_t size : message_sizes) inject(noise(size, size));
  std::jthread closer([&] { sennit_close(near); });
  for (const std::size_t size : message_sizes) EXPECT_TRUE(receive() == noise(size, size));
  closer.join();
  EXPECT_EQ(sennit_inject(near, peer, "x", 1, 0), SENNIT_CANCELED);
}

TEST_P(CMessages, OneThatAReceiveCutIsGivenBackWhole) {
  for (const std::size_t size : message_sizes) {
    for (const int stage : {0, 1, 2}) {
      std::string room(4, 0);
      Request small;
      if (stage == 2) inject(noise(size, 1)), arrive();
      ASSERT_OK(sennit_recv(far, nullptr, room.data(), room.size(), 0, 0, &small));
      if (stage != 2) inject(noise(size, 1));
      if (stage == 0) arrive();
      if (stage == 1) {
        EXPECT_EQ(small.wait(), SENNIT_TRUNCATED);
        EXPECT_EQ(room, noise(4, 1));
        EXPECT_EQ(small.data, nullptr);
        sennit_abort(&small);
      }
      sennit_release(&small);
      EXPECT_TRUE(receive() == noise(size, 1)) << size << " bytes at stage " << stage;
    }
  }
}

TEST_P(CMessages, AProbeTakesAMessageOutOfReachUntilItIsGivenBack) {
  for (const std::size_t size : message_sizes) {
    sennit_envelope envelope{.struct_size = sizeof envelope};
    sennit_message* message = nullptr;
    ASSERT_EQ(sennit_probe(far, nullptr, 4, 3, &envelope, &message), SENNIT_NO_MESSAGE);
    for (const int seed : {1, 2, 3}) inject(noise(size, seed), 7);
    arrive();
    ASSERT_OK(sennit_probe(far, nullptr, 4, 3, &envelope, &message));
    EXPECT_EQ(envelope.size, size);
    EXPECT_EQ(envelope.tag, 7);
    EXPECT_TRUE(receive(7) == noise(size, 2));
    sennit_message_give_back(message);

    std::string room(size, 0);
    Request request;
    ASSERT_OK(sennit_probe(far, nullptr, 7, 0, &envelope, &message));
    EXPECT_EQ(sennit_message_recv(message, nullptr, size, &request), SENNIT_INVALID_ARGUMENT);
    ASSERT_OK(sennit_probe(far, nullptr, 7, 0, &envelope, &message));
    ASSERT_OK(sennit_message_recv(message, room.data(), size, &request));
    sennit_release(&request);
    ASSERT_OK(sennit_probe(far, nullptr, 7, 0, &envelope, &message));
    ASSERT_OK(sennit_message_recv(message, room.data(), size, &request));
    ASSERT_OK(request.wait());
    EXPECT_TRUE(room == noise(size, 1));
    EXPECT_TRUE(receive(7) == noise(size, 3));
  }
}

TEST_P(CMessages, ALazyReceiveTakesAMessageOnlyWhenLookedAt) {
  for (const std::size_t size : message_sizes) {
    std::string room(size, 0);
    Request lazy(SENNIT_LAZY);
    ASSERT_OK(sennit_recv(far, nullptr, room.data(), size, 0, 0, &lazy));
    EXPECT_EQ(sennit_wait(&lazy, moment), SENNIT_TIMED_OUT);
    for (const int seed : {1, 2}) inject(noise(size, seed));
    EXPECT_TRUE(receive() == noise(size, 1));
    EXPECT_TRUE(room == std::string(size, 0));
    ASSERT_OK(lazy.wait());
    EXPECT_TRUE(room == noise(size, 2));
  }
}

TEST_P(CMessages, ACancelledLazyReceiveDoesNotGiveBackTheMessageOfItsLastPost) {
  inject("once");
  std::string room(4, 0);
  Request lazy(SENNIT_LAZY);
  ASSERT_OK(sennit_recv(far, nullptr, room.data(), room.size(), 0, 0, &lazy));
  ASSERT_OK(lazy.wait());
  ASSERT_OK(sennit_recv(far, nullptr, room.data(), room.size(), 0, 0, &lazy));
  sennit_cancel(&lazy);
  sennit_release(&lazy);
  EXPECT_FALSE(holds_messages());
}

TEST_P(CMessages, AnAbortedReceiveGivesItsMessageBackAtEveryStage) {
  for (const std::size_t size : message_sizes) {
    for (const int seed : {1, 2}) inject(noise(size, seed));
    for (const sennit_timeout timeout : {sennit_timeout{0}, moment / 20, patience}) {
      std::string room(size, 0);
      Request request;
      ASSERT_OK(sennit_recv(far, nullptr, room.data(), size, 0, 0, &request));
      sennit_wait(&request, timeout);
      sennit_abort(&request);
      EXPECT_EQ(sennit_test(&request), SENNIT_CANCELED);
      room.assign(size, 'x');
      arrive();
      EXPECT_TRUE(room == std::string(size, 'x'));
    }
    for (const int seed : {1, 2}) EXPECT_TRUE(receive() == noise(size, seed));
  }
}

TEST_P(CMessages, AWindowOfReceivesKeepsTheOrderWhenItsOldestIsGivenUp) {
  constexpr std::uint64_t count = 40;
  for (unsigned seed = 0; seed < 30; ++seed) {
    std::mt19937 random(seed);
    const auto message = [&](std::uint64_t number) {
      return noise(std::array{8, 12'000, 300'000}[(number * seed + seed / 3) % 3], number);
    };
    struct Slot {
      std::string room = std::string(300'000, 0);
      Request request;
    };
    std::deque<Slot> window;
    std::uint64_t sent = 0;
    for (std::uint64_t next = 0; next < count;) {
      while (window.size() < 2 + seed % 4) {
        Slot& slot = window.emplace_back();
        ASSERT_OK(random() % 2 == 0 ? sennit_recv(far, nullptr, slot.room.data(), slot.room.size(), 0,
                                                  SENNIT_ANY_TAG, &slot.request)
                                    : sennit_recv_any_size(far, nullptr, 0, SENNIT_ANY_TAG, &slot.request));
      }
      for (const std::uint64_t ahead = std::min(count, next + 1 + random() % 6); sent < ahead; ++sent)
        inject(message(sent), sent);
      sennit_progress(far);
      if (Request& oldest = window.front().request; random() % 3 != 0) {
        ASSERT_OK(oldest.wait());
        ASSERT_EQ(oldest.tag, next) << seed;
        ASSERT_TRUE((oldest.data != nullptr ? oldest.text() : window.front().room.substr(0, oldest.size)) ==
                    message(next++));
      }
      window.pop_front();
    }
  }
}

TEST_P(CMessages, AnAbortedSendArrivesWholeOrFailsItsReceive) {
  for (const std::size_t size : message_sizes) {
    std::string bytes = noise(size, 1);
    Request send;
    ASSERT_OK(sennit_send(near, peer, bytes.data(), size, 0, &send));
    sennit_abort(&send);
    EXPECT_NE(sennit_test(&send), SENNIT_PENDING);
    bytes.assign(size, 'x');
    inject("next");
    Request first;
    ASSERT_OK(sennit_recv_any_size(far, nullptr, 0, 0, &first));
    EXPECT_TRUE(first.wait() == SENNIT_OK ? first.text() == noise(size, 1) : first.status == SENNIT_CANCELED);
    EXPECT_EQ(receive(), "next");
  }
}

TEST_P(CMessages, ACloseWaitsForDetachedSendsAndCancelsOthers) {
  const std::string bytes = noise(message_sizes[2], 1);
  std::array<Request, 3> sends;
  for (const int tag : {0, 1, 2})
    ASSERT_OK(sennit_send(near, peer, bytes.data(), bytes.size(), tag, &sends[tag]));
  sennit_detach(&sends[1]);
  sennit_detach(&sends[2]);
  std::jthread closer([&] { sennit_close(near); });
  EXPECT_TRUE(receive(1) == bytes);
  closer.join();
  EXPECT_EQ(sennit_test(&sends[0]), SENNIT_CANCELED);
  EXPECT_OK(sennit_test(&sends[1]));
  EXPECT_EQ(sennit_test(&sends[2]), SENNIT_CANCELED);
}

TEST_P(CMessages, NotificationsMatchByTagAndNeverAReceive) {
  for (const std::uint64_t tag : {1, 2, 3}) {
    const std::string bytes(tag - 1, 'n');
    const sennit_notice notice{bytes.data(), bytes.size(), tag};
    Request request;
    ASSERT_OK(sennit_notify(near, peer, &notice, tag == 2 ? nullptr : &request));
  }
  arrive();
  EXPECT_FALSE(holds_messages());
  Request request;
  for (const std::uint64_t tag : {3, 1, 2}) {
    ASSERT_OK(sennit_recv_notification(far, nullptr, tag, 0, &request));
    ASSERT_OK(request.wait());
    EXPECT_EQ(request.tag, tag);
    EXPECT_EQ(request.text(), std::string(tag - 1, 'n'));
  }
  void* data = sennit_take_data(&request);
  EXPECT_EQ(sennit_take_data(&request), nullptr);
  sennit_release(&request);
  EXPECT_EQ(*static_cast<char*>(data), 'n');
  sennit_free(data);
}

TEST_P(CMessages, ADrainTakesTheMatchingNotificationsInOrder) {
  std::array<std::vector<std::string>, 2> sent;
  for (std::uint64_t i = 0; i < 200; ++i) {
    const std::string& bytes = sent[i % 2].emplace_back(noise(i % 49 == 7 ? message_sizes[2] : i, i));
    const sennit_notice notice{bytes.data(), bytes.size(), i};
    ASSERT_OK(sennit_notify(near, peer, &notice, nullptr));
  }
  const auto take = [](void* context, sennit_peer* /*from*/, const sennit_notice* notice) {
    static_cast<std::vector<std::string>*>(context)->emplace_back(static_cast<const char*>(notice->bytes),
                                                                  notice->size);
  };
  for (const std::uint64_t odd : {1, 0}) {
    std::vector<std::string> got;
    EXPECT_TRUE(soon([&] {
      EXPECT_OK(sennit_drain_notifications(far, nullptr, odd, ~std::uint64_t{1}, take, &got));
      return got.size() >= 100;
    }));
    EXPECT_TRUE(got == sent[odd]);
  }
}

TEST_P(CMessages, ASenderThatStallsHoldsUpOnlyItsOwnNotifications) {
  const std::unique_ptr<sennit_endpoint, void (*)(sennit_endpoint*)> slow(
      open("slow", SENNIT_MANUAL_PROGRESS), sennit_endpoint_free);
  sennit_peer* target = connect(slow.get(), far);
  const auto notify = [](sennit_endpoint* from, sennit_peer* to, std::size_t size, std::uint64_t tag) {
    const std::string bytes(size, 'n');
    const sennit_notice notice{bytes.data(), bytes.size(), tag};
    ASSERT_OK(sennit_notify(from, to, &notice, nullptr));
  };
  notify(slow.get(), target, message_sizes[2], 1);
  notify(slow.get(), target, 1, 2);
  Request last;
  ASSERT_OK(sennit_send(slow.get(), target, "", 0, 99, &last));
  ASSERT_OK(last.wait());
  notify(near, peer, 1, 3);
  notify(near, peer, 1, 4);

  std::vector<std::uint64_t> tags;
  const auto drain = [&] {
    const auto take = [](void* context, sennit_peer* /*from*/, const sennit_notice* notice) {
      static_cast<std::vector<std::uint64_t>*>(context)->push_back(notice->tag);
    };
    EXPECT_OK(sennit_drain_notifications(far, nullptr, 0, SENNIT_ANY_TAG, take, &tags));
  };
  EXPECT_TRUE(soon([&] { return drain(), std::erase(tags, 4) == 1; }));
  EXPECT_EQ(std::erase(tags, 3), 1);
  EXPECT_TRUE(soon([&] { return sennit_progress(slow.get()), drain(), tags.size() == 2; }));
  EXPECT_EQ(tags, (std::vector<std::uint64_t>{1, 2}));
  sennit_peer_release(slow.get(), target);
}

TEST_P(CRequests, OneRequestServesEveryKindOfPostInTurn) {
  Request request;
  EXPECT_EQ(sennit_test(&request), SENNIT_INVALID_ARGUMENT);
  std::string room(2, 0);
  for (int round = 0; round < 3; ++round) {
    ASSERT_OK(sennit_send(near, peer, "long", 4, 1, &request));
    ASSERT_OK(request.wait());
    EXPECT_EQ(request.size, 4);
    ASSERT_OK(sennit_recv(far, nullptr, room.data(), room.size(), 1, 0, &request));
    EXPECT_EQ(request.wait(), SENNIT_TRUNCATED);
    EXPECT_EQ(room, "lo");
    ASSERT_OK(sennit_send(far, request.peer, "back", 4, 2, &request));
    ASSERT_OK(request.wait());
    ASSERT_OK(sennit_recv_any_size(near, peer, 2, 0, &request));
    ASSERT_OK(request.wait());
    EXPECT_EQ(request.text(), "back");
    EXPECT_EQ(request.peer, peer);
  }
}

TEST_P(CRequests, AnOpenRequestCannotBePostedAgain) {
  Request request;
  ASSERT_OK(sennit_recv_any_size(far, nullptr, 0, 0, &request));
  for (sennit_endpoint* endpoint : {far, near})
    EXPECT_EQ(sennit_recv_any_size(endpoint, nullptr, 1, 0, &request), SENNIT_INVALID_ARGUMENT);
  inject("still");
  ASSERT_OK(request.wait());
  EXPECT_EQ(request.text(), "still");
}

TEST_P(CRequests, ARequestMayBePostedToTheLostPeerThatItAloneHolds) {
  inject("last words");
  sennit_close(near);
  Request request;
  ASSERT_OK(sennit_recv_any_size(far, nullptr, 0, 0, &request));
  ASSERT_OK(request.wait());
  ASSERT_TRUE(soon([&] { return sennit_peer_status(far, request.peer) == SENNIT_PEER_LOST; }));
  for (int round = 0; round < 3; ++round) {
    ASSERT_OK(sennit_recv_any_size(far, request.peer, 0, 0, &request));
    EXPECT_EQ(request.wait(), SENNIT_PEER_LOST);
    EXPECT_TRUE(error_says("near")) << sennit_last_error();
  }
}

TEST_P(CRequests, ACallbackRunsOnceForEachPostAndMayPostAgain) {
  std::string got;
  Calling request([&](Calling& self) {
    if (self.status != SENNIT_OK) return;
    got += self.text();
    EXPECT_OK(sennit_recv_any_size(far, nullptr, 0, 0, &self));
  });
  ASSERT_OK(sennit_recv_any_size(far, nullptr, 0, 0, &request));
  for (const char* word : {"a", "b", "c"}) inject(word);
  EXPECT_TRUE(soon([&] { return got == "abc"; }));
  sennit_close(far);
  EXPECT_EQ(sennit_progress(far), 1);
  EXPECT_EQ(request.status, SENNIT_CANCELED);
  EXPECT_EQ(request.calls, 4);
}

TEST_P(CRequests, ACallbackMayWaitInsideAWait) {
  for (const std::uint64_t flags : {0, int{SENNIT_THREAD_SAFE}}) {
    sennit_endpoint* own = open("own", flags);
    sennit_peer* to = connect(own, far);
    const std::string bytes = noise(message_sizes[2], 1);
    Request outer;
    Calling first([&](Calling& /*self*/) {
      Request inner;
      ASSERT_OK(sennit_send(own, to, bytes.data(), bytes.size(), 0, &inner));
      EXPECT_OK(inner.wait());
    });
    ASSERT_OK(sennit_recv_any_size(own, to, 1, 0, &first));
    ASSERT_OK(sennit_recv_any_size(own, to, 2, 0, &outer));
    ASSERT_OK(sennit_inject(own, to, "", 0, 0));
    std::jthread other([&] {
      Request hello;
      ASSERT_OK(sennit_recv_any_size(far, nullptr, 0, 0, &hello));
      ASSERT_OK(hello.wait());
      std::this_thread::sleep_for(std::chrono::nanoseconds(4 * moment));
      ASSERT_OK(sennit_inject(far, hello.peer, "", 0, 1));
      std::this_thread::sleep_for(std::chrono::nanoseconds(4 * moment));
      EXPECT_TRUE(receive() == bytes);
      ASSERT_OK(sennit_inject(far, hello.peer, "", 0, 2));
    });
    EXPECT_OK(outer.wait());
    EXPECT_EQ(first.calls, 1);
    other.join();
    sennit_peer_release(own, to);
    sennit_endpoint_free(own);
  }
}

TEST_P(CRequests, ACallbackMayGiveUpTheLastHandles) {
  sennit_request* taken = nullptr;
  const std::vector<std::function<void(sennit_endpoint*, sennit_request*)>> callers{
      [](sennit_endpoint* own, sennit_request*) { sennit_progress(own); },
      [&](sennit_endpoint* own, sennit_request*) { sennit_poll(own, &taken, 1, 0); },
      [&](sennit_endpoint* own, sennit_request*) { sennit_poll(own, &taken, 1, patience); },
      [](sennit_endpoint* own, sennit_request*) {
        sennit_drain_notifications(
            own, nullptr, 0, 0, [](void*, sennit_peer*, const sennit_notice*) {}, nullptr);
      },
      [](sennit_endpoint*, sennit_request* open) { EXPECT_EQ(sennit_wait(open, patience), SENNIT_CANCELED); },
      [](sennit_endpoint*, sennit_request* open) {
        EXPECT_EQ(sennit_wait_all(&open, 1, patience), SENNIT_CANCELED);
      },
      [](sennit_endpoint*, sennit_request* open) {
        EXPECT_EQ(sennit_wait_any(&open, 1, patience, nullptr), SENNIT_CANCELED);
      }};
  for (const auto& call : callers) {
    bool freed = false;
    const sennit_options options{.struct_size = sizeof options,
                                 .free_context = [](void* context) { *static_cast<bool*>(context) = true; },
                                 .context = &freed};
    sennit_endpoint* own = nullptr;
    ASSERT_OK(sennit_open(&options, &own));
    Request waiting;
    Calling last([&](Calling& self) {
      sennit_release(&waiting);
      sennit_release(&self);
      sennit_endpoint_free(own);
      EXPECT_FALSE(freed) << "the call that runs this callback still uses the endpoint";
    });
    ASSERT_OK(sennit_recv_any_size(own, nullptr, 0, 0, &waiting));
    ASSERT_OK(sennit_recv_any_size(own, nullptr, 0, 0, &last));
    sennit_cancel(&last);
    call(own, &waiting);
    EXPECT_TRUE(freed);
  }
}

TEST_P(CRequests, TheQueueGivesEachRequestOnceInTheOrderOfEnding) {
  std::array<Request, 4> requests;
  for (const int tag : {0, 1, 2, 3}) {
    requests[tag].flags = tag == 3 ? 0 : SENNIT_QUEUED;
    ASSERT_OK(sennit_recv_any_size(far, nullptr, tag, 0, &requests[tag]));
  }
  std::array<sennit_request*, 4> got{};
  EXPECT_EQ(sennit_poll(far, got.data(), 4, moment), 0);
  for (const int tag : {3, 2, 0, 1}) inject(std::to_string(tag), tag);
  arrive();
  EXPECT_EQ(sennit_arm(far), 0);
  sennit_release(&requests[0]);
  ASSERT_OK(sennit_enqueue(&requests[3]));
  ASSERT_EQ(sennit_poll(far, got.data(), 1, 0), 1);
  ASSERT_EQ(sennit_poll(far, &got[1], 3, patience), 2);
  EXPECT_EQ(got, (std::array<sennit_request*, 4>{&requests[2], &requests[1], &requests[3]}));
  EXPECT_EQ(requests[3].text(), "3");
  EXPECT_EQ(sennit_poll(far, got.data(), 4, 0), 0);
  EXPECT_EQ(receive(0), "0");
}

TEST_P(CRequests, AnEventLoopIsWokenByTheDescriptor) {
  pollfd watched{.events = POLLIN};
  ASSERT_OK(sennit_descriptor(far, &watched.fd));
  Request request(SENNIT_QUEUED);
  std::jthread sender([&] {
    for (int i = 0; i < 50; ++i) {
      std::this_thread::sleep_for(std::chrono::microseconds(i * 40));
      inject("x");
    }
  });
  for (int i = 0; i < 50; ++i) {
    ASSERT_OK(sennit_recv_any_size(far, nullptr, 0, 0, &request));
    for (sennit_request* ended = nullptr; sennit_poll(far, &ended, 1, 0) == 0;)
      ASSERT_TRUE(sennit_arm(far) == 0 || poll(&watched, 1, patience / 1'000'000) == 1);
  }
}

TEST_P(CRequests, WaitsForSeveralPassOverNullAndIdleOnes) {
  std::array<Request, 3> requests;
  const std::array<sennit_request*, 4> all{nullptr, &requests[0], &requests[1], &requests[2]};
  std::size_t index = 0;
  EXPECT_EQ(sennit_wait_any(all.data(), 4, patience, &index), SENNIT_INVALID_ARGUMENT);
  EXPECT_OK(sennit_wait_all(all.data(), 4, patience));
  for (const int tag : {1, 2}) ASSERT_OK(sennit_recv_any_size(far, nullptr, tag, 0, &requests[tag]));
  EXPECT_EQ(sennit_wait_any(all.data(), 4, moment, &index), SENNIT_TIMED_OUT);
  inject("two", 2);
  ASSERT_OK(sennit_wait_any(all.data(), 4, patience, &index));
  EXPECT_EQ(index, 3);
  EXPECT_EQ(sennit_wait_all(all.data(), 4, moment), SENNIT_TIMED_OUT);
  EXPECT_TRUE(error_says("with the tag 1")) << sennit_last_error();
  sennit_cancel(&requests[1]);
  EXPECT_EQ(sennit_wait_all(all.data(), 4, SENNIT_FOREVER), SENNIT_CANCELED);
  ASSERT_OK(sennit_recv_any_size(near, nullptr, 0, 0, &requests[0]));
  EXPECT_EQ(sennit_wait_any(all.data(), 4, 0, &index), SENNIT_INVALID_ARGUMENT);
}

TEST_P(CRequests, DescribeSaysWhatIsOpen) {
  const std::string bytes(16 << 20, 0);
  Request send;
  Request receive;
  const auto describe = [&](sennit_request* request) {
    std::string text(sennit_describe(near, request, nullptr, 0), 0);
    sennit_describe(near, request, text.data(), text.size() + 1);
    return text;
  };
  EXPECT_EQ(describe(nullptr), "");
  EXPECT_EQ(describe(&send), "an idle request");
  ASSERT_OK(sennit_send(near, peer, bytes.data(), bytes.size(), 3, &send));
  ASSERT_OK(sennit_recv_notification(near, nullptr, 0, 0, &receive));
  arrive();
  const std::string text = describe(&send);
  EXPECT_TRUE(text.starts_with("send of 16 MiB to peer far")) << text;
  EXPECT_TRUE(text.ends_with("0 bytes moved, waiting for the peer to post a matching receive")) << text;
  EXPECT_EQ(describe(nullptr).size(), text.size() + describe(&receive).size() + 2);
  std::string room(8, '!');
  EXPECT_EQ(sennit_describe(near, &send, room.data(), 5), text.size());
  EXPECT_EQ(room, std::string("send\0!!!", 8));
}

TEST_P(CRequests, ThreadsShareAnEndpointAndItsQueue) {
  constexpr int threads = 4;
  constexpr int each = 200;
  sennit_endpoint* one = open("one", SENNIT_THREAD_SAFE);
  sennit_endpoint* two = open("two", SENNIT_THREAD_SAFE);
  sennit_peer* to = connect(one, two);
  const auto message = [](int i) { return noise(i % 50 == 1 ? 300'000 : i * 31, i); };
  std::array<Request, threads> receives;
  std::array<int, threads> next{};
  std::atomic<int> left = threads * each;
  std::vector<std::jthread> all;
  for (int tag = 0; tag < threads; ++tag) {
    receives[tag].flags = SENNIT_QUEUED;
    ASSERT_OK(sennit_recv_any_size(two, nullptr, tag, 0, &receives[tag]));
    all.emplace_back([&, tag] {
      Request send;
      for (int i = 0; i < each; ++i) {
        const std::string bytes = message(i);
        ASSERT_OK(sennit_send(one, to, bytes.data(), bytes.size(), tag, &send));
        ASSERT_OK(send.wait());
      }
    });
    all.emplace_back([&] {
      for (sennit_request* got = nullptr; sennit_poll(two, &got, 1, patience) == 1;) {
        ASSERT_OK(got->status);
        ASSERT_TRUE(static_cast<Request*>(got)->text() == message(next[got->tag]++));
        if (next[got->tag] < each) {
          ASSERT_OK(sennit_recv_any_size(two, nullptr, got->tag, 0, got));
        }
        if (--left == 0) sennit_close(two);
      }
    });
  }
  all.clear();
  EXPECT_EQ(left, 0);
  sennit_peer_release(one, to);
  sennit_endpoint_free(one);
  sennit_endpoint_free(two);
}

}  // namespace
}  // namespace sennit::test
