// Sending, matching and completing messages.
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>

#include "frontends/libfabric/fixture.hpp"

namespace sennit::test {
namespace {

class Messages : public Pair {
 protected:
  /// Sends `sent` into `room`, with the receive posted before or after the message arrives.
  Completion deliver(const std::string& sent, std::span<char> room, With with, bool message_first) {
    if (!message_first) b->receive(anyone, room, with);
    a->send(to_b, sent, with);
    if (message_first) {
      catch_up();
      b->receive(anyone, room, with);
    }
    return b->next();
  }

  Completion peek(std::uint64_t tag, std::uint64_t flags = 0, fi_context* context = nullptr) {
    const auto id = reinterpret_cast<std::uintptr_t>(context);
    b->receive(anyone, {}, {.id = id, .tag = tag, .flags = FI_COMPLETION | FI_PEEK | flags});
    return b->next();
  }
};
ON_EACH_LINK(Messages);

TEST_P(Messages, EverySizeArrivesWhicheverCameFirst) {
  open();
  for (const std::size_t size : edge_sizes()) {
    const std::string sent = pattern(size, size);
    for (const int variant : {0, 1, 2, 3}) {
      SCOPED_TRACE(testing::Message() << size << " bytes, variant " << variant);
      const bool tagged = (variant & 1) != 0;
      const std::uint64_t kind = tagged ? FI_TAGGED : FI_MSG;
      std::string room(size + 9, '.');
      const Completion received = deliver(sent, room, {.id = 7, .tagged = tagged, .tag = 5}, variant > 1);
      ASSERT_EQ(received.err, 0);
      EXPECT_EQ(received.id(), 7U);
      EXPECT_EQ(received.flags & ~FI_COMPLETION, FI_RECV | kind);
      EXPECT_EQ(received.len, size);
      EXPECT_EQ(received.tag, tagged ? 5U : 0U);
      EXPECT_EQ(received.source, to_a);
      ASSERT_TRUE(room == sent + ".........");
      const Completion gone = a->take(7);
      EXPECT_EQ(gone.err, 0);
      EXPECT_EQ(gone.flags & ~FI_COMPLETION, FI_SEND | kind);
    }
  }
}

TEST_P(Messages, SegmentsNeedNotLineUp) {
  open();
  ASSERT_GE(a->info->tx_attr->iov_limit, 4U);
  for (const std::size_t size : {12UL, 5000UL, 300'000UL}) {
    std::string sent = pattern(size);
    std::string room(size, '.');
    const std::size_t third = size / 3;
    const std::array<iovec, 4> out{
        {{&sent[0], 1}, {nullptr, 0}, {&sent[1], third}, {&sent[third + 1], size - third - 1}}};
    const std::array<iovec, 2> in{{{&room[third], size - third}, {&room[0], third}}};
    for (const bool tagged : {false, true}) {
      room.assign(size, '.');
      fid_ep* from = a->endpoint.get();
      fid_ep* to = b->endpoint.get();
      b->post([&] {
        return tagged ? fi_trecvv(to, in.data(), nullptr, 2, anyone, 1, 0, nullptr)
                      : fi_recvv(to, in.data(), nullptr, 2, anyone, nullptr);
      });
      a->post([&] {
        return tagged ? fi_tsendv(from, out.data(), nullptr, 4, to_b, 1, nullptr)
                      : fi_sendv(from, out.data(), nullptr, 4, to_b, nullptr);
      });
      a->complete();
      b->complete();
      EXPECT_TRUE(room.substr(third) + room.substr(0, third) == sent) << size;
    }
  }
}

TEST_P(Messages, MatchInSendOrderAcrossSizes) {
  open();
  constexpr std::size_t count = 60;
  std::vector<std::string> sent(count);
  std::vector<std::string> rooms(count);
  for (std::size_t i = 0; i < count; ++i) {
    sent[i] = pattern(kinds_of_size[i * 7 % kinds_of_size.size()], i);
    rooms[i].resize(sent[i].size());
    if (i < count / 2) b->receive(anyone, rooms[i], {.ignore = ~0UL});
  }
  for (std::size_t i = 0; i < count; ++i) a->send(to_b, sent[i], {.tag = i});
  b->complete(count / 2);
  for (std::size_t i = count / 2; i < count; ++i) b->receive(anyone, rooms[i], {.ignore = ~0UL});
  b->complete(count / 2);
  a->complete(count);
  EXPECT_TRUE(rooms == sent);
}

TEST_P(Messages, TheOldestReceiveThatFitsTagMaskAndSourceWins) {
  open();
  Node c(options);
  const fi_addr_t to_c = b->insert(c);
  constexpr std::uint64_t high = 1UL << 63;
  b->receive(to_c, {}, {.id = 1, .tag = high | 0x12});
  b->receive(anyone, {}, {.id = 2, .tagged = false});
  b->receive(anyone, {}, {.id = 3, .tag = 0x12});
  b->receive(anyone, {}, {.id = 4, .tag = high | 0x1f, .ignore = 0xf});
  b->receive(to_a, {}, {.id = 5, .tag = high | 0x12});
  for (const std::uintptr_t winner : {4, 5}) {
    a->send(to_b, {}, {.tag = high | 0x12});
    const Completion received = b->next();
    EXPECT_EQ(received.id(), winner);
    EXPECT_EQ(received.tag, high | 0x12);
  }
  c.send(c.insert(*b), {}, {.tag = high | 0x12});
  const Completion received = b->next();
  EXPECT_EQ(received.id(), 1U);
  EXPECT_EQ(received.source, to_c);
}

TEST_P(Messages, TheSourceIsIgnoredWithoutDirectedReceive) {
  options.caps = FI_TAGGED;
  open();
  b->receive(b->insert(*b), {});
  a->send(to_b, {});
  b->complete();
}

TEST_P(Messages, EachShortCallCarriesItsData) {
  open();
  ASSERT_EQ(a->info->domain_attr->cq_data_size, 8U);
  constexpr std::uint64_t data = 0xfedcba9876543210;
  const std::size_t size = a->info->tx_attr->inject_size;
  const std::string expected = pattern(size);
  std::string sent;
  fid_ep* from = a->endpoint.get();
  // Bit 0 of the index: with data. Bit 1: tagged. Bit 2: injected.
  const std::array<std::function<ssize_t()>, 8> calls{
      [&] { return fi_send(from, sent.data(), size, nullptr, to_b, nullptr); },
      [&] { return fi_senddata(from, sent.data(), size, nullptr, data, to_b, nullptr); },
      [&] { return fi_tsend(from, sent.data(), size, nullptr, to_b, 3, nullptr); },
      [&] { return fi_tsenddata(from, sent.data(), size, nullptr, data, to_b, 3, nullptr); },
      [&] { return fi_inject(from, sent.data(), size, to_b); },
      [&] { return fi_injectdata(from, sent.data(), size, data, to_b); },
      [&] { return fi_tinject(from, sent.data(), size, to_b, 3); },
      [&] { return fi_tinjectdata(from, sent.data(), size, data, to_b, 3); }};
  for (std::size_t index = 0; index < calls.size(); ++index) {
    SCOPED_TRACE(index);
    sent = expected;
    a->post(calls[index]);
    if ((index & 4) != 0) sent.assign(size, '!');
    std::string room(size, '.');
    b->post([&] {
      return (index & 2) != 0 ? fi_trecv(b->endpoint.get(), room.data(), size, nullptr, anyone, 3, 0, nullptr)
                              : fi_recv(b->endpoint.get(), room.data(), size, nullptr, anyone, nullptr);
    });
    const Completion received = b->next();
    EXPECT_TRUE(room == expected);
    EXPECT_EQ((received.flags & FI_REMOTE_CQ_DATA) != 0 ? received.data : 0, (index & 1) != 0 ? data : 0);
    if ((index & 4) == 0) a->complete();
  }
  catch_up();
  EXPECT_TRUE(a->completions.empty());
}

TEST_P(Messages, InjectedBytesAreCopiedEvenWhenTheLinkIsFull) {
  open();
  const std::size_t size = a->info->tx_attr->inject_size;
  std::size_t accepted = 0;
  for (b->detach(); accepted < 5000; ++accepted) {
    const ssize_t result = fi_tinject(a->endpoint.get(), pattern(size, accepted).data(), size, to_b, 0);
    if (result == -FI_EAGAIN && accepted > 0) break;
    if (result == -FI_EAGAIN) a->send(to_b, pattern(size, 0), {.flags = FI_INJECT});
    if (result != -FI_EAGAIN) check(result, "fi_tinject");
  }
  std::string room(size, '.');
  for (std::size_t i = 0; i < accepted; ++i) {
    b->receive(anyone, room);
    b->complete();
    ASSERT_TRUE(room == pattern(size, i)) << i;
  }
}

TEST_P(Messages, TruncationWritesNothingPastTheBuffer) {
  options.counted = FI_RECV;
  open();
  std::uint64_t errors = 0;
  for (const std::size_t size : {1UL, 24UL, 3000UL, 40'000UL, 1UL << 20}) {
    for (const int variant : {0, 1, 2, 3}) {
      SCOPED_TRACE(testing::Message() << size << " bytes, variant " << variant);
      const std::size_t fits = (variant & 1) != 0 ? size / 2 : 0;
      const std::string sent = pattern(size);
      std::string room(size, '.');
      const std::uint64_t before = fi_cntr_read(b->counter.get());
      const With with{.id = 3, .tag = 9, .data = 77, .flags = FI_COMPLETION | FI_REMOTE_CQ_DATA};
      const Completion received = deliver(sent, {room.data(), fits}, with, variant > 1);
      EXPECT_EQ(received.err, FI_ETRUNC);
      EXPECT_EQ(received.id(), 3U);
      EXPECT_EQ(received.len, fits);
      EXPECT_EQ(received.olen, size - fits);
      EXPECT_EQ(received.tag, 9U);
      EXPECT_EQ(received.data, 77U);
      EXPECT_TRUE(room == sent.substr(0, fits) + std::string(size - fits, '.'));
      EXPECT_EQ(fi_cntr_read(b->counter.get()), before + (variant > 1 ? 1 : 0));
      EXPECT_EQ(fi_cntr_readerr(b->counter.get()), ++errors);
      a->complete();
    }
  }
}

TEST_P(Messages, ASizeOverALimitIsRefusedAtOnce) {
  open();
  fid_ep* from = a->endpoint.get();
  const auto refused = [](ssize_t result) { return result == -FI_EMSGSIZE || result == -FI_EINVAL; };
  std::string bytes(a->info->tx_attr->inject_size + 1, '.');
  EXPECT_PRED1(refused, fi_inject(from, bytes.data(), bytes.size(), to_b));
  EXPECT_PRED1(refused, fi_tinject(from, bytes.data(), bytes.size(), to_b, 0));
  EXPECT_PRED1(refused, fi_inject_write(from, bytes.data(), bytes.size(), to_b, 0, 0));
  EXPECT_THROW(a->send(to_b, bytes, {.flags = FI_INJECT}), std::runtime_error);
  const std::size_t segments = std::max(a->info->tx_attr->iov_limit, a->info->rx_attr->iov_limit) + 1;
  const std::vector<iovec> many(segments, {bytes.data(), 1});
  EXPECT_PRED1(refused, fi_sendv(from, many.data(), nullptr, segments, to_b, nullptr));
  EXPECT_PRED1(refused, fi_recvv(from, many.data(), nullptr, segments, anyone, nullptr));
  EXPECT_PRED1(refused, fi_writev(from, many.data(), nullptr, segments, to_b, 0, 0, nullptr));
  if (const std::size_t largest = a->info->ep_attr->max_msg_size; largest < SIZE_MAX) {
    EXPECT_PRED1(refused, fi_tsend(from, bytes.data(), largest + 1, nullptr, to_b, 0, nullptr));
    EXPECT_PRED1(refused, fi_read(from, bytes.data(), largest + 1, nullptr, to_b, 0, 0, nullptr));
  }
  EXPECT_EQ(fi_send(from, bytes.data(), 1, nullptr, to_b + 99, nullptr), -FI_EINVAL);
  catch_up();
  EXPECT_TRUE(a->completions.empty());
}

TEST_P(Messages, PeekClaimAndDiscard) {
  open();
  for (const std::size_t size : kinds_of_size) {
    SCOPED_TRACE(size);
    EXPECT_EQ(peek(4).err, FI_ENOMSG);
    const std::array sent{pattern(size, 1), pattern(size, 2), pattern(size, 3), pattern(size, 4)};
    for (const std::string& bytes : sent) {
      a->send(to_b, bytes, {.tag = 4, .data = 8, .flags = FI_COMPLETION | FI_REMOTE_CQ_DATA});
    }
    catch_up();
    const Completion seen = peek(4);
    EXPECT_EQ(seen.err, 0);
    EXPECT_EQ(seen.len, size);
    EXPECT_EQ(seen.tag, 4U);
    EXPECT_EQ(seen.data, 8U);
    EXPECT_EQ(seen.source, to_a);

    fi_context first;
    fi_context second;
    EXPECT_EQ(peek(4, FI_CLAIM, &first).len, size);
    EXPECT_EQ(peek(4, FI_CLAIM, &second).len, size);
    EXPECT_EQ(peek(4, FI_DISCARD).err, 0);
    std::string room(size, '.');
    b->receive(anyone, room, {.tag = 4});
    b->complete();
    EXPECT_TRUE(room == sent[3]);
    // A claim is found by its context alone: Open MPI gives no true address.
    b->receive(12345, room,
               {.id = reinterpret_cast<std::uintptr_t>(&second), .flags = FI_COMPLETION | FI_CLAIM});
    EXPECT_EQ(b->next().op_context, &second);
    EXPECT_TRUE(room == sent[1]);
    b->receive(
        anyone, {},
        {.id = reinterpret_cast<std::uintptr_t>(&first), .flags = FI_COMPLETION | FI_CLAIM | FI_DISCARD});
    b->complete();
    a->complete(sent.size());
  }
}

TEST_P(Messages, AMissedPeekMayBeReadIntoAnUninitialisedEntry) {
  open();
  b->receive(anyone, {}, {.flags = FI_PEEK});
  Completion completion;
  fi_cq_err_entry& entry = completion;
  std::memset(&entry, 0x5a, sizeof entry);
  ASSERT_EQ(fi_cq_readerr(b->queue.get(), &entry, 0), 1);
  EXPECT_EQ(entry.err, FI_ENOMSG);
  EXPECT_STRNE(fi_cq_strerror(b->queue.get(), entry.prov_errno, entry.err_data, nullptr, 0), "");
}

TEST_P(Messages, AnErrorWithNoTextLeavesTheProgramItsBuffer) {
  open();
  b->receive(anyone, {}, {.id = 1});
  ASSERT_EQ(fi_cancel(&b->endpoint->fid, context_of(1)), 0);
  std::string room = "left over";
  Completion entry{{.err_data = room.data(), .err_data_size = room.size()}};
  ASSERT_EQ(fi_cq_readerr(b->queue.get(), &entry, 0), 1);
  EXPECT_EQ(entry.err_data, room.data());
  EXPECT_EQ(entry.err_data_size, 0U);
  const std::string text = fi_cq_strerror(b->queue.get(), entry.prov_errno, entry.err_data, nullptr, 0);
  EXPECT_NE(text.find("cancel"), std::string::npos) << text;
}

// MPICH and Intel MPI pass every receive on, and retry a refused one for ever.
TEST_P(Messages, NoNumberOfReceivesIsRefused) {
  open();
  std::vector<char> room(sanitized ? 140'000 : 1'000'000, '.');
  for (char& byte : room) ASSERT_EQ(fi_trecv(b->endpoint.get(), &byte, 1, nullptr, anyone, 0, 0, &byte), 0);
  a->send(to_b, "x");
  b->complete();
  EXPECT_EQ(room.front(), 'x');
}

TEST_P(Messages, CancelTakesOnlyTheNamedReceive) {
  open();
  for (const bool tagged : {false, true}) {
    std::string kept(4, '.');
    std::string canceled(4, '.');
    b->receive(anyone, canceled, {.id = 1, .tagged = tagged});
    b->receive(anyone, kept, {.id = 2, .tagged = tagged});
    EXPECT_EQ(fi_cancel(&b->endpoint->fid, context_of(1)), 0);
    const Completion completion = b->next();
    EXPECT_EQ(completion.err, FI_ECANCELED);
    EXPECT_EQ(completion.id(), 1U);
    a->send(to_b, "text", {.tagged = tagged});
    EXPECT_EQ(b->next().id(), 2U);
    EXPECT_EQ(kept + canceled, "text....");
    fi_cancel(&b->endpoint->fid, context_of(2));
    catch_up();
    EXPECT_TRUE(b->completions.empty());
  }
}

TEST_P(Messages, AMultiReceiveBufferIsReleasedAfterItsLastMessage) {
  open();
  for (const std::size_t size : {104UL, 200'000UL}) {
    for (const bool message_first : {false, true}) {
      SCOPED_TRACE(testing::Message() << size << (message_first ? " message first" : " receive first"));
      check(fi_setopt(&b->endpoint->fid, FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV, &size, sizeof size),
            "fi_setopt");
      std::array<std::string, 2> rooms;
      const auto post_rooms = [&] {
        for (std::size_t i = 0; i < rooms.size(); ++i) {
          rooms[i].resize(3 * size + size / 2);
          b->receive(anyone, rooms[i], {.id = i, .tagged = false, .flags = FI_COMPLETION | FI_MULTI_RECV});
        }
      };
      if (!message_first) post_rooms();
      std::array<std::string, 6> sent;
      for (std::size_t i = 0; i < sent.size(); ++i) {
        sent[i] = pattern(size, i);
        a->send(to_b, sent[i], {.tagged = false, .data = i, .flags = FI_COMPLETION | FI_REMOTE_CQ_DATA});
      }
      if (message_first) {
        catch_up();
        post_rooms();
      }
      std::array<int, 2> arrived{};
      for (int released = 0; released < 2;) {
        const Completion received = b->next();
        ASSERT_EQ(received.err, 0);
        if ((received.flags & FI_RECV) != 0) {
          EXPECT_EQ(received.id(), received.data / 3);
          EXPECT_EQ(received.buf, &rooms.at(received.id())[received.data % 3 * size]);
          EXPECT_TRUE(std::string_view(static_cast<char*>(received.buf), received.len) ==
                      sent.at(received.data));
          ++arrived.at(received.id());
        }
        if ((received.flags & FI_MULTI_RECV) == 0) continue;
        EXPECT_EQ(arrived.at(received.id()), 3);
        ++released;
      }
      a->complete(sent.size());
    }
  }
}

TEST_P(Messages, AReceiveCountsOnceItIsPostedWithOrWithoutAnEntry) {
  options.counted = FI_SEND | FI_RECV;
  options.selective = true;
  for (const std::size_t size : kinds_of_size) {
    for (const int variant : {0, 1, 2, 3}) {
      SCOPED_TRACE(testing::Message() << size << " bytes, variant " << variant);
      if (!a) open();
      const With with{.tagged = (variant & 1) != 0, .flags = variant > 1 ? FI_COMPLETION : 0};
      const std::string sent = pattern(size);
      std::string room(size, '.');
      check(fi_cntr_set(a->counter.get(), 0), "fi_cntr_set");
      check(fi_cntr_set(b->counter.get(), 0), "fi_cntr_set");
      for (int i = 0; i < 3; ++i) a->send(to_b, sent, with);
      catch_up();
      for (std::uint64_t count = 1; count < 4; ++count) {
        EXPECT_EQ(fi_cntr_read(b->counter.get()), count);
        b->receive(anyone, room, with);
        b->until([&] { return fi_cntr_read(b->counter.get()) > count; }, "counting a receive");
        EXPECT_TRUE(room == sent);
      }
      a->until([&] { return fi_cntr_read(a->counter.get()) == 4; }, "counting the sends");
      for (Node* node : {&*a, &*b}) {
        node->poll();
        EXPECT_EQ(node->completions.size(), variant > 1 ? 3U : 0U);
        node->completions.clear();
      }
    }
  }
}

TEST_P(Messages, AClaimedMessageCountsOnceAndAPeekNotAtAll) {
  options.counted = FI_RECV;
  open();
  a->send(to_b, "text", {.tag = 4});
  catch_up();
  fi_context claim;
  EXPECT_EQ(peek(5).err, FI_ENOMSG);
  EXPECT_EQ(peek(4, FI_CLAIM, &claim).err, 0);
  EXPECT_EQ(fi_cntr_read(b->counter.get()), 1U);
  std::string room(4, '.');
  b->receive(anyone, room,
             {.id = reinterpret_cast<std::uintptr_t>(&claim), .flags = FI_COMPLETION | FI_CLAIM});
  b->complete();
  EXPECT_EQ(fi_cntr_read(b->counter.get()), 2U);
  EXPECT_EQ(fi_cntr_readerr(b->counter.get()), 0U);
}

TEST_P(Messages, AReceivePostedWhileItsMessageArrivesGetsAllOfIt) {
  options.counted = FI_RECV;
  open();
  catch_up();
  std::uint64_t count = 1;
  for (const std::size_t size : {20'000UL, 60'000UL, 250'000UL}) {
    const std::string sent = pattern(size);
    for (int polls = 0; polls < 4; ++polls) {
      std::vector<std::string> rooms(16, std::string(size, '.'));
      for (std::size_t i = 0; i < rooms.size(); ++i) a->send(to_b, sent);
      for (int i = 0; i < polls; ++i) fi_cq_read(b->queue.get(), nullptr, 0);
      for (std::string& room : rooms) b->receive(anyone, room);
      b->complete(rooms.size());
      a->complete(rooms.size());
      for (const std::string& room : rooms) ASSERT_TRUE(room == sent);
      EXPECT_EQ(fi_cntr_read(b->counter.get()), count += rooms.size());
    }
  }
}

TEST_P(Messages, SelectiveCompletionFollowsDefaultsButReportsEveryError) {
  options.selective = true;
  for (const std::uint64_t defaults : {0ULL, FI_COMPLETION}) {
    options.op_flags = defaults;
    open();
    b->post([&] { return fi_trecv(b->endpoint.get(), nullptr, 0, nullptr, anyone, 0, 0, nullptr); });
    a->post([&] { return fi_tsend(a->endpoint.get(), nullptr, 0, nullptr, to_b, 0, nullptr); });
    b->receive(anyone, {}, {.id = 2, .flags = 0});
    a->send(to_b, "long", {.flags = 0});
    catch_up();
    EXPECT_EQ(b->take(2).err, FI_ETRUNC);
    EXPECT_EQ(a->completions.size(), defaults == 0 ? 0U : 1U);
    EXPECT_EQ(b->completions.size(), defaults == 0 ? 0U : 1U);
  }
}

TEST_P(Messages, EachCompletionLevelCompletes) {
  open();
  for (const std::uint64_t level : {FI_INJECT_COMPLETE, FI_TRANSMIT_COMPLETE, FI_DELIVERY_COMPLETE}) {
    for (const std::size_t size : kinds_of_size) {
      std::string sent = pattern(size);
      std::string room(size, '.');
      b->receive(anyone, room);
      a->send(to_b, sent, {.flags = FI_COMPLETION | level});
      a->complete();
      if (level == FI_DELIVERY_COMPLETE) {
        EXPECT_TRUE(room == sent) << size;
      }
      sent.assign(size, '!');
      b->complete();
      EXPECT_TRUE(room == pattern(size)) << size;
    }
  }
}

TEST_P(Messages, EachQueueFormatPacksItsEntriesAndASmallQueueDropsNone) {
  const std::array<std::pair<fi_cq_format, std::size_t>, 4> formats{
      {{FI_CQ_FORMAT_CONTEXT, sizeof(fi_cq_entry)},
       {FI_CQ_FORMAT_MSG, sizeof(fi_cq_msg_entry)},
       {FI_CQ_FORMAT_DATA, sizeof(fi_cq_data_entry)},
       {FI_CQ_FORMAT_TAGGED, sizeof(fi_cq_tagged_entry)}}};
  constexpr std::size_t count = 300;
  options.queue_size = 4;
  for (const auto& [format, stride] : formats) {
    options.format = format;
    open();
    for (std::size_t i = 0; i < count; ++i) a->send(to_b, "x");
    catch_up();
    char room = 0;
    for (std::size_t i = 0; i < count; ++i) b->receive(anyone, {&room, 1}, {.id = i});
    std::string entries((count + 1) * stride, '.');
    for (std::size_t taken = 0; taken < count;) {
      const ssize_t got = fi_cq_read(b->queue.get(), &entries[taken * stride], std::min(7UL, count - taken));
      ASSERT_GT(got, 0);
      taken += got;
    }
    for (std::size_t i = 0; i < count; ++i) {
      fi_cq_tagged_entry entry{.len = 1};
      std::memcpy(&entry, &entries[i * stride], stride);
      ASSERT_EQ(entry.op_context, context_of(i));
      ASSERT_EQ(entry.len, 1U);
    }
    EXPECT_EQ(entries.substr(count * stride), std::string(stride, '.'));
  }
}

TEST_P(Messages, TheLastOfManyUnmatchedMessagesStillArrives) {
  open();
  const std::size_t count = sanitized ? 4000 : 20'000;
  const std::string sent = pattern(16 << 10);
  for (std::size_t i = 0; i < count; ++i) a->send(to_b, sent, {.tag = 1});
  catch_up();
  std::string room(sent.size(), '.');
  for (std::size_t i = 0; i < count; ++i) {
    room[i % room.size()] ^= 1;
    b->receive(anyone, room, {.tag = 1});
    b->complete();
    ASSERT_TRUE(room == sent) << i;
  }
  a->complete(count);
}

/// Over 4 GiB of addresses but little memory: the first and last pieces are their own, the rest are all one.
class HugeBuffer {
 public:
  static constexpr std::size_t piece = 2 << 20;
  static constexpr std::size_t size = (4UL << 30) + piece;

  HugeBuffer() {
    void* all =
        mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    const int file = memfd_create("piece", 0);
    if (all == MAP_FAILED || ftruncate(file, piece) != 0) check(-errno, "mapping 4 GiB");
    start = static_cast<char*>(all);
    for (std::size_t at = piece; at < size - piece; at += piece) {
      const int flags = MAP_SHARED | MAP_FIXED | MAP_POPULATE;
      if (mmap(start + at, piece, PROT_READ | PROT_WRITE, flags, file, 0) == MAP_FAILED)
        check(-errno, "mmap");
    }
    close(file);
  }
  ~HugeBuffer() { munmap(start, size); }

  char* start = nullptr;
};

TEST_P(Messages, OneMayExceedFourGibibytes) {
  if (sanitized) GTEST_SKIP() << "a sanitizer would shadow every address with real memory";
  open();
  const HugeBuffer sent;
  const HugeBuffer room;
  constexpr std::size_t piece = HugeBuffer::piece;
  constexpr std::array<std::size_t, 3> places{0, piece, HugeBuffer::size - piece};
  for (const std::size_t at : places) pattern(piece, at).copy(sent.start + at, piece);
  b->receive(anyone, {room.start, HugeBuffer::size});
  a->send(to_b, {sent.start, HugeBuffer::size});
  EXPECT_EQ(b->next().len, HugeBuffer::size);
  a->complete();
  for (const std::size_t at : places)
    EXPECT_EQ(std::memcmp(room.start + at, sent.start + at, piece), 0) << at;
}

}  // namespace
}  // namespace sennit::test
