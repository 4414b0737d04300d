// The C interface: which message each receive gets when others give theirs back.
#include <sys/uio.h>

#include <algorithm>
#include <deque>
#include <list>
#include <map>
#include <thread>

#include "capi/c_support.hpp"

namespace sennit::test {
namespace {

/// Above the eager limit of every link.
constexpr std::size_t offered = (1 << 20) + 8;

struct Receive : Request {
  ~Receive() { sennit_release(this); }

  [[nodiscard]] std::string bytes() const { return data != nullptr ? text() : room.substr(0, size); }

  std::uint64_t wanted = 0;
  std::uint64_t ignore = 0;
  std::string room;
};

class COrder : public CPair {
 protected:
  struct Message {
    std::uint64_t tag;
    std::string bytes;
  };

  COrder() : sender(connect(far, near)) {}
  ~COrder() override { sennit_peer_release(far, sender); }

  /// Its value is its number.
  void send(std::uint64_t tag, std::size_t size = 8) {
    std::string bytes = std::to_string(++sent);
    bytes.resize(size, static_cast<char>(sent));
    const iovec segment{bytes.data(), size};
    const sennit_outgoing message{sizeof message, &segment, 1, tag, sent, SENNIT_UNTIL_SENT, 1};
    ASSERT_OK(sennit_send_segments(near, peer, &message, &sends.emplace_back()));
    messages[sent] = {tag, std::move(bytes)};
  }

  Receive& post(std::uint64_t tag, std::uint64_t ignore = 0, std::uint32_t flags = 0,
                std::size_t capacity = 8) {
    Receive& one = receives.emplace_back();
    one.wanted = tag;
    one.ignore = ignore;
    one.flags = flags;
    one.room.resize(capacity);
    sennit_peer* from = random() % 2 == 0 ? sender : nullptr;
    const std::array<iovec, 2> places{{{one.room.data(), 3}, {one.room.data() + 3, capacity - 3}}};
    const unsigned kind = random() % 3;
    EXPECT_OK(kind == 0   ? sennit_recv(far, from, one.room.data(), capacity, tag, ignore, &one)
              : kind == 1 ? sennit_recv_segments(far, from, places.data(), places.size(), tag, ignore, &one)
                          : sennit_recv_any_size(far, from, tag, ignore, &one));
    return one;
  }

  /// The reference: in the order of posting, each takes the oldest message that is left. 0 if there is none.
  std::uint64_t expected_by(const Receive& asked) {
    std::list<std::uint64_t> left;
    for (const auto& [number, message] : messages) left.push_back(number);
    for (const Receive& one : receives) {
      const auto found = std::ranges::find_if(left, [&](std::uint64_t number) {
        return ((messages[number].tag ^ one.wanted) & ~one.ignore) == 0;
      });
      if (&one == &asked) return found == left.end() ? 0 : *found;
      if (found != left.end()) left.erase(found);
    }
    return 0;
  }

  void look_at(std::list<Receive>::iterator one) {
    const std::uint64_t number = expected_by(*one);
    if (number == 0) {
      ASSERT_EQ(sennit_test(&*one), SENNIT_PENDING);
      return;
    }
    ASSERT_TRUE(soon([&] { return sennit_test(&*one) != SENNIT_PENDING; }));
    ASSERT_EQ(one->value, number);
    const Message message = messages.extract(number).mapped();
    const bool cut = one->data == nullptr && one->room.size() < message.bytes.size();
    EXPECT_EQ(one->status, cut ? SENNIT_TRUNCATED : SENNIT_OK);
    EXPECT_EQ(one->tag, message.tag);
    EXPECT_TRUE(one->bytes() == message.bytes.substr(0, cut ? one->room.size() : SIZE_MAX));
    receives.erase(one);
  }

  std::mt19937 random{1};
  sennit_peer* sender;
  std::uint64_t sent = 0;
  std::deque<Request> sends;
  std::map<std::uint64_t, Message> messages;  ///< Those that no receive has handed over.
  std::list<Receive> receives;
};
ON_EACH_LINK(COrder);

TEST_P(COrder, ReceivesMatchAsIfDroppedOnesHadNeverBeenPosted) {
  for (int step = 0; step < 30'000 && !HasFailure(); ++step) {
    const bool large = step % 3000 < 200;
    const unsigned action = random() % 16;
    if (action < 2 && messages.size() < 12) {
      for (unsigned count = random() % 6; count > 0; --count)
        send(random() % 4, large && random() % 2 == 0 ? offered : 8);
      arrive();
    } else if (receives.empty() || (action < 9 && receives.size() < 12)) {
      post(random() % 4, random() % 4, 0, large && random() % 2 == 0 ? offered : 8);
    } else {
      const auto one = std::next(receives.begin(), static_cast<long>(random() % receives.size()));
      action < 12 ? void(receives.erase(one)) : look_at(one);
    }
  }
  EXPECT_GT(sent, 3000);
}

TEST_P(COrder, ThoseThatReportTheirEndKeepTheirOrderAndNeedNoLook) {
  constexpr std::uint64_t count = 100;
  for (std::uint64_t i = 0; i <= count; ++i) post(0, 0, SENNIT_QUEUED);
  for (std::uint64_t i = 0; i < count; ++i) send(0);
  arrive();
  receives.pop_front();
  for (std::uint64_t number = 1; const Receive& one : receives) {
    sennit_request* ended = nullptr;
    ASSERT_EQ(sennit_poll(far, &ended, 1, patience), 1);
    ASSERT_EQ(ended, &one);
    ASSERT_EQ(ended->value, number++);
  }
}

TEST_P(COrder, AMessageThatAProbeGivesBackGoesBeforeLaterOnes) {
  for (int i = 0; i < 2; ++i) send(0);
  arrive();
  sennit_envelope envelope{.struct_size = sizeof envelope};
  sennit_message* message = nullptr;
  ASSERT_OK(sennit_probe(far, nullptr, 0, 0, &envelope, &message));
  for (int i = 0; i < 2; ++i) post(0);
  sennit_message_give_back(message);
  while (!receives.empty() && !HasFailure()) look_at(std::prev(receives.end()));
}

TEST_P(COrder, ACancelledReceiveEndsWhateverIsGivenBack) {
  post(1);
  Receive& any = post(0, 3);
  Receive& cancelled = post(1);
  send(1);
  send(2);
  arrive();
  receives.pop_front();
  sennit_cancel(&cancelled);
  ASSERT_OK(any.wait());
  EXPECT_EQ(any.value, 1);
  EXPECT_EQ(cancelled.wait(), SENNIT_CANCELED);
}

TEST_P(COrder, OneThatLostItsSenderGetsTheMessageThatIsGivenBack) {
  std::array<Request, 3> three;
  for (Request& one : three) ASSERT_OK(sennit_recv_any_size(far, sender, 0, 0, &one));
  inject("only");
  sennit_close(near);
  ASSERT_TRUE(soon([&] { return sennit_test(&three[2]) == SENNIT_PEER_LOST; }));
  sennit_release(&three[0]);
  ASSERT_OK(three[1].wait());
  EXPECT_EQ(three[1].text(), "only");
}

// Each of the three would take minutes if a drop moved the messages of all later receives.
TEST_P(COrder, LongRunsOfDropsAndPostsEnd) {
  constexpr std::uint64_t count = 10'000;
  for (std::uint64_t i = 0; i < count; ++i) post(0);
  for (std::uint64_t i = 0; i < count; ++i) send(0);
  arrive();
  for (std::uint64_t i = 0; i < count; ++i) {
    receives.pop_front();
    post(0);
  }
  for (std::uint64_t i = 0; i < count; ++i) receives.pop_front();
  for (std::uint64_t i = 0; i < count; ++i) post(0);
  receives.pop_front();
  post(0);
  for (std::uint64_t number = count; number > 0; --number, receives.pop_back()) {
    ASSERT_OK(receives.back().wait());
    ASSERT_EQ(receives.back().value, number);
  }
}

TEST_P(COrder, AHandOverInOneThreadAndADropInAnotherLoseAndRepeatNothing) {
  sennit_endpoint* shared = open("shared", SENNIT_THREAD_SAFE);
  sennit_peer* to = connect(near, shared);
  constexpr int count = 2000;
  for (int i = 0; i < count; ++i) ASSERT_OK(sennit_inject(near, to, &i, sizeof i, 0));
  std::vector<int> got;
  {
    const std::jthread dropper([&](const std::stop_token& stop) {
      for (Request dropped; !stop.stop_requested(); std::this_thread::yield()) {
        EXPECT_OK(sennit_recv_any_size(shared, nullptr, 0, 0, &dropped));
        std::this_thread::yield();
        sennit_release(&dropped);
      }
    });
    for (Request one; got.size() < count && !HasFailure();) {
      int number = 0;
      EXPECT_OK(sennit_recv(shared, nullptr, &number, sizeof number, 0, 0, &one));
      EXPECT_OK(one.wait());
      got.push_back(number);
    }
  }
  std::ranges::sort(got);
  for (int i = 0; i < count && !HasFailure(); ++i) EXPECT_EQ(got[i], i);
  sennit_peer_release(near, to);
  sennit_endpoint_free(shared);
}

}  // namespace
}  // namespace sennit::test
