// The C interface: what an MPI library needs beyond plain sends and receives.
#include <sys/uio.h>

#include "capi/c_support.hpp"

namespace sennit::test {
namespace {

class CSegments : public CPair {
 protected:
  sennit_status send(std::string& bytes, sennit_until until, Request& request, std::uint64_t value = 0) {
    const std::array<iovec, 2> halves{{{bytes.data(), 3}, {bytes.data() + 3, bytes.size() - 3}}};
    const sennit_outgoing message{sizeof message, halves.data(), halves.size(), 7, value, until};
    return sennit_send_segments(near, peer, &message, &request);
  }
};
ON_EACH_LINK(CSegments);

TEST_P(CSegments, PiecesAndTheValueArriveAndAPeekLeavesThem) {
  for (const std::size_t size : message_sizes) {
    std::string sent = noise(size, size), first(5, 0), rest(size - 5, 0);
    Request sending, receiving;
    EXPECT_EQ(sennit_peek(far, nullptr, 7, 0, &receiving), SENNIT_NO_MESSAGE);
    ASSERT_OK(send(sent, SENNIT_UNTIL_SENT, sending, size + 1));
    ASSERT_TRUE(soon([&] { return sennit_peek(far, nullptr, 7, 0, &receiving) == SENNIT_OK; }));
    EXPECT_EQ(receiving.size, size);
    EXPECT_EQ(std::exchange(receiving.value, 0), size + 1);
    const std::array<iovec, 2> places{{{first.data(), first.size()}, {rest.data(), rest.size()}}};
    ASSERT_OK(sennit_recv_segments(far, nullptr, places.data(), places.size(), 7, 0, &receiving));
    ASSERT_OK(receiving.wait());
    EXPECT_OK(sending.wait());
    EXPECT_TRUE(first + rest == sent);
    EXPECT_EQ(receiving.value, size + 1);
  }
}

TEST_P(CSegments, BurstsOfEverySizeArriveWholeByEachWay) {
  for (const char* way : {"ring", "streamed"}) {
    sennit_endpoint_free(std::exchange(far, open("far", 0, 6, way)));
    sennit_peer_release(near, std::exchange(peer, connect(near, far)));
    // Several laps of a ring, with sizes on both sides of a line, a slot and a long frame.
    for (std::size_t first = 0; first < 8000; first += 250) {
      const std::string bytes = noise(10'000, first);
      for (std::size_t i = 0; i < 130; ++i) inject(std::string_view(bytes).substr(i, first + i));
      for (std::size_t i = 0; i < 130; ++i) ASSERT_TRUE(receive() == bytes.substr(i, first + i)) << first + i;
    }
  }
}

void append(sennit_request* request, const void* bytes, std::size_t size) {
  static_cast<std::string*>(request->context)->append(static_cast<const char*>(bytes), size);
}

TEST_P(CSegments, AFunctionGetsWhatFitsWhicheverComesFirst) {
  enum Order { posted, held, probed };
  for (const std::size_t size : {8, 12'000, 100'000, 3 << 20}) {
    for (const Order order : {posted, held, probed}) {
      for (const std::size_t room : {size + 1, size - 1}) {
        std::string sent = noise(size, size), got;
        Request sending, receiving;
        receiving.context = &got;
        ASSERT_OK(send(sent, SENNIT_UNTIL_SENT, sending, 5));
        if (order != posted) arrive();
        sennit_envelope envelope{.struct_size = sizeof envelope};
        sennit_message* message = nullptr;
        if (order == probed) {
          ASSERT_OK(sennit_probe(far, nullptr, 7, 0, &envelope, &message));
          EXPECT_EQ(envelope.value, 5U);
        }
        ASSERT_OK(order == probed ? sennit_message_recv_through(message, append, room, &receiving)
                                  : sennit_recv_through(far, nullptr, append, room, 7, 0, &receiving));
        EXPECT_EQ(receiving.wait(), room < size ? SENNIT_TRUNCATED : SENNIT_OK);
        EXPECT_OK(sending.wait());
        EXPECT_TRUE(got == sent.substr(0, room));
        EXPECT_EQ(receiving.size, got.size());
      }
    }
  }
}

TEST_P(CSegments, AFunctionGetsNothingOnceItsReceiveIsGivenUp) {
  std::string got;
  for (const auto give_up : {sennit_cancel, sennit_abort, sennit_release}) {
    Request receiving;
    receiving.context = &got;
    EXPECT_EQ(sennit_recv_through(far, nullptr, nullptr, 8, 0, 0, &receiving), SENNIT_INVALID_ARGUMENT);
    ASSERT_OK(sennit_recv_through(far, nullptr, append, 8, 0, 0, &receiving));
    give_up(&receiving);
    inject("later");
    EXPECT_EQ(receive(), "later");
  }
  EXPECT_EQ(got, "");
}

TEST_P(CSegments, AFunctionGetsWhatAnEarlierReceiveGivesBack) {
  std::string got;
  Request first, second, third;
  second.context = &got;
  ASSERT_OK(sennit_recv_any_size(far, nullptr, 0, 0, &first));
  ASSERT_OK(sennit_recv_through(far, nullptr, append, 8, 0, 0, &second));
  ASSERT_OK(sennit_recv_any_size(far, nullptr, 0, 0, &third));
  inject("older");
  arrive();
  sennit_release(&first);
  inject("newer");
  ASSERT_OK(third.wait());
  ASSERT_OK(second.wait());
  EXPECT_EQ(got + third.text(), "oldernewer");
}

TEST_P(CSegments, AProbedMessageHoldsItsSenderBeyondTheClose) {
  inject("probed");
  arrive();
  sennit_envelope envelope{.struct_size = sizeof envelope};
  sennit_message* message = nullptr;
  ASSERT_OK(sennit_probe(far, nullptr, 0, 0, &envelope, &message));
  sennit_close(near);
  ASSERT_TRUE(soon([&] { return sennit_peer_left(far, envelope.peer) != 0; }));
  sennit_close(far);
  EXPECT_NE(sennit_peer_left(far, envelope.peer), 0);
  sennit_message_give_back(message);
}

TEST_P(CSegments, AFunctionWritesAMessageOnlyIfThatLeaves) {
  std::string sent = noise(1000, 1);
  const auto produce = [](void* from, void* room, std::size_t size) {
    std::exchange(*static_cast<std::string*>(from), {}).copy(static_cast<char*>(room), size);
  };
  EXPECT_EQ(sennit_try_inject_through(near, peer, produce, &sent, 3 << 20, 0), SENNIT_AGAIN);
  ASSERT_TRUE(
      soon([&] { return sennit_try_inject_through(near, peer, produce, &sent, 1000, 0) == SENNIT_OK; }));
  EXPECT_EQ(receive(), noise(1000, 1));
}

TEST_P(CSegments, ASendUntilMatchedWaitsForItsReceive) {
  std::string sent = "eight by";
  Request sending;
  ASSERT_OK(send(sent, SENNIT_UNTIL_MATCHED, sending));
  arrive();
  EXPECT_EQ(sennit_wait(&sending, moment), SENNIT_TIMED_OUT);
  EXPECT_EQ(receive(7), sent);
  EXPECT_OK(sending.wait());
}

TEST_P(CSegments, APeerIsNamedBeforeItIsConnectedAndSaysThatItLeft) {
  sennit_endpoint* third = open("third");
  sennit_peer* named = nullptr;
  ASSERT_OK(sennit_peer_at(near, sennit_address(third), &named));
  EXPECT_EQ(sennit_try_inject(near, named, "a", 1, 0), SENNIT_AGAIN);
  Request request(SENNIT_QUEUED);
  ASSERT_OK(sennit_send(near, named, "a", 1, 0, &request));
  sennit_request* ended = nullptr;
  ASSERT_TRUE(soon([&] { return sennit_spin(near, &ended, 1, 4) == 1; }));
  EXPECT_EQ(ended, &request);
  EXPECT_OK(request.status);
  EXPECT_OK(sennit_try_inject(near, named, "b", 1, 0));
  EXPECT_EQ(sennit_peer_left(near, named), 0);
  sennit_endpoint_free(third);
  EXPECT_TRUE(soon([&] { return sennit_peer_left(near, named) != 0; }));
  sennit_peer_release(near, named);
}

TEST_P(CSegments, UpdatesTakeEffectInOrder) {
  std::array<double, 4> numbers{1, 2, 3, 4};
  sennit_region* region = nullptr;
  sennit_region_info info{.struct_size = sizeof info};
  sennit_remote* remote = nullptr;
  ASSERT_OK(sennit_register(far, numbers.data(), sizeof numbers, 0, &region));
  ASSERT_OK(sennit_region_query(region, &info));
  ASSERT_OK(sennit_attach(near, peer, info.handle, info.handle_size, 0, &remote));
  const std::array<std::uint64_t, 2> offsets{0, 16}, sizes{8, 16};
  const std::array<double, 3> operands{10, 20, 30};
  std::array<double, 3> before{};
  sennit_update update{sizeof update,  SENNIT_FETCH_ADD, SENNIT_DOUBLE,  2,
                       offsets.data(), sizes.data(),     operands.data()};
  Request adding, multiplying;
  ASSERT_OK(sennit_accumulate(remote, &update, &adding));
  update.operation = SENNIT_FETCH_MULTIPLY;
  update.results = before.data();
  ASSERT_OK(sennit_accumulate(remote, &update, &multiplying));
  EXPECT_OK(multiplying.wait());
  EXPECT_OK(adding.wait());
  sennit_progress(far);
  EXPECT_EQ(before, (std::array<double, 3>{11, 23, 34}));
  EXPECT_EQ(numbers, (std::array<double, 4>{110, 2, 460, 1020}));
  const std::array<std::uint64_t, 2> too_much{8, SENNIT_UPDATE_BYTES};
  update.sizes = too_much.data();
  EXPECT_EQ(sennit_accumulate(remote, &update, &adding), SENNIT_TOO_LARGE);
  sennit_remote_free(remote);
  sennit_region_free(region);
}

TEST_P(CSegments, ASoleUpdaterComputesWhatAnyOtherDoes) {
  struct Side {
    std::string memory, results;
    sennit_region* region = nullptr;
    sennit_remote* remote = nullptr;
  };
  constexpr std::uint64_t offset = 16;
  constexpr std::uint64_t size = 272;
  // With so few values some numbers are equal, and none is a NaN.
  const auto few_values = [](unsigned seed) {
    std::string bytes = noise(offset + size + 16, seed);
    for (char& byte : bytes) byte = (byte & 7) == 0 ? '\x3f' : '\0';
    return bytes;
  };
  std::array<Side, 2> sides{{{few_values(0), few_values(0)}, {few_values(0), few_values(0)}}};
  for (Side& side : sides) {
    const std::uint64_t flags = &side == sides.data() ? 0 : SENNIT_SOLE_UPDATER;
    sennit_region_info info{.struct_size = sizeof info};
    ASSERT_OK(sennit_register(far, side.memory.data(), side.memory.size(), flags, &side.region));
    ASSERT_OK(sennit_region_query(side.region, &info));
    ASSERT_OK(sennit_attach(near, peer, info.handle, info.handle_size, 0, &side.remote));
  }
  unsigned changes = 0;
  for (int number = 0; number <= SENNIT_DOUBLE_COMPLEX; ++number) {
    for (int operation = 0; operation <= SENNIT_FETCH_LOGICAL_XOR; ++operation) {
      const std::string start = few_values(operation), operands = few_values(20), expected = few_values(21);
      for (Side& side : sides) {
        start.copy(side.memory.data(), start.size());
        sennit_progress(far);
        const sennit_update update{sizeof update,
                                   static_cast<sennit_operator>(operation),
                                   static_cast<sennit_number>(number),
                                   1,
                                   &offset,
                                   &size,
                                   operands.data(),
                                   expected.data(),
                                   side.results.data()};
        Request request;
        if (sennit_accumulate(side.remote, &update, &request) != SENNIT_OK) continue;
        EXPECT_OK(request.wait());
        sennit_progress(far);
      }
      EXPECT_EQ(sides[0].memory, sides[1].memory) << number << ' ' << operation;
      EXPECT_EQ(sides[0].results, sides[1].results) << number << ' ' << operation;
      changes += sides[1].memory != start;
    }
  }
  EXPECT_GT(changes, 100U);
  for (const Side& side : sides) {
    sennit_remote_free(side.remote);
    sennit_region_free(side.region);
  }
}

}  // namespace
}  // namespace sennit::test
