// The calls that send and receive messages and notifications.
#include "capi/requests.hpp"

using namespace sennit;
using namespace sennit::capi;

namespace {

using engine::Space;
namespace option = engine::option;

Bytes bytes_at(const void* buffer, std::size_t size) { return {static_cast<const std::byte*>(buffer), size}; }

/// Under the lock. With no request, nothing reports its end.
void send(Core& core, sennit_peer* peer, Space space, Bytes bytes, std::uint64_t tag, std::uint32_t options,
          sennit_request* request) {
  engine::check_pointer(bytes.data(), bytes.size());
  const iovec segment{const_cast<std::byte*>(bytes.data()), bytes.size()};
  if (request != nullptr) request->tag = tag;
  accept(core.engine().sender().send(
      {.peer = &given(inner(peer), "peer").actual(),
       .segments = {&segment, 1},
       .size = bytes.size(),
       .context = request,
       .tag = tag,
       .options = options | (request == nullptr ? option::silent : option::on_arrival),
       .space = space,
       .id = request == nullptr ? nullptr : &task_of(*request).id}));
}

[[gnu::noinline]] sennit_status inject(sennit_endpoint* endpoint, sennit_peer* peer, Space space, Bytes bytes,
                                       std::uint64_t tag) {
  return guarded([&] {
    const runtime::Worker::Post post(given(endpoint, "endpoint").worker());
    endpoint->check_open();
    if (const std::optional<Error>& failure = given(inner(peer), "peer").actual().failure())
      throw Error(*failure);
    send(*endpoint, peer, space, bytes, tag, option::inject, nullptr);
  });
}

void describe_receive(Task& task, const sennit_peer* peer, iovec buffer, std::uint64_t tag,
                      std::uint64_t ignore) {
  task.directed = peer != nullptr;
  task.buffer.iov_base = buffer.iov_base;
  task.buffer.iov_len = buffer.iov_len;
  task.tag = tag;
  task.ignore = ignore;
}

[[gnu::noinline]] bool can_send_from(Core& core, const void* buffer, std::size_t size) {
  return !core.closed() && (size == 0 || (buffer != nullptr && engine::in_host_memory(buffer)));
}

sennit_status receive_whole(sennit_endpoint* endpoint, sennit_peer* peer, Task::Kind kind, std::uint64_t tag,
                            std::uint64_t ignore, sennit_request* request) {
  return post(endpoint, request, kind, [&](Task& task) {
    describe_receive(task, peer, {}, tag, ignore);
    endpoint->receives.start(*request, inner(peer));
  });
}

memory::Segments checked_segments(const iovec* list, std::size_t count) {
  engine::check_pointer(list, count);
  for (const iovec& segment : std::span(list, count))
    engine::check_pointer(segment.iov_base, segment.iov_len);
  return {list, count};
}

/// The usual receive. False, with nothing done, for any other.
template <bool may_index>
bool receive_plainly(sennit_endpoint& endpoint, sennit_peer* peer, iovec buffer, std::uint64_t tag,
                     std::uint64_t ignore, sennit_request* request) {
  engine::MessageReceiver& receiver = endpoint.engine().receiver();
  Receives& receives = endpoint.receives;
  bool known = true;
  const auto can_enrol = [&](const Task* last) {
    known = last != nullptr;
    return known ? last->heir != nullptr : receives.can_enrol();
  };
  if (request == nullptr || buffer.iov_base == nullptr || !receives.usual() ||
      (request->flags & SENNIT_LAZY) != 0 ||
      !receiver.can_post_plain<may_index>(inner(peer), Space::tagged) ||
      !renew_quickly(endpoint, *request, peer, can_enrol)) {
    return false;
  }
  Task& task = task_of(*request);
  if (!known) receives.enrol(task);
  task.kind = Task::Kind::receive;
  describe_receive(task, peer, buffer, tag, ignore);
  receives.number(task);
  task.id = receiver.post_plain<may_index>(inner(peer), Space::tagged, tag, ignore, buffer, request).id();
  return true;
}

[[gnu::noinline]] sennit_status receive_into(sennit_endpoint* endpoint, sennit_peer* peer, void* buffer,
                                             std::size_t capacity, std::uint64_t tag, std::uint64_t ignore,
                                             sennit_request* request) {
  if (endpoint != nullptr && endpoint->worker().post_quickly([&] {
        return receive_plainly<true>(*endpoint, peer, {buffer, capacity}, tag, ignore, request);
      })) {
    return SENNIT_OK;
  }
  return post(endpoint, request, Task::Kind::receive, [&](Task& task) {
    describe_receive(task, peer, {buffer, capacity}, tag, ignore);
    endpoint->receives.start(*request, inner(peer));
  });
}

void describe_consumer(Task& task, sennit_consumer consume) {
  if (consume == nullptr) fail_as_null("function that consumes the message");
  task.consume = consume;
}

/// `describe(task)` checks the buffer, or adds the function that stands for it.
template <typename Describe>
sennit_status receive_claimed(sennit_message* message, Task::Kind kind, iovec buffer, sennit_request* request,
                              Describe&& describe) {
  if (message == nullptr) return failed(Errc::invalid_argument, "the message is null");
  sennit_endpoint* endpoint = message->endpoint;
  const sennit_status status = post(endpoint, request, kind, [&](Task& task) {
    describe_receive(task, nullptr, buffer, message->claimed->envelope.tag, 0);
    describe(task);
    task.order = message->order;
    endpoint->engine().receiver().receive_claimed(request_for(*request, nullptr), *message->claimed);
    message->claimed = nullptr;
    endpoint->receives.unclaim(*message);
    --endpoint->references;  // The request has another.
  });
  if (status != SENNIT_OK) sennit_message_give_back(message);
  return status;
}

/// False unless it has left in one frame, with nothing more to wait for. Under the lock.
template <bool must_arrive>
bool send_at_once(Core& core, engine::Peer& to, const void* buffer, std::size_t size, std::uint64_t tag) {
  const transport::Channel* channel = to.queue.clear();
  if (channel == nullptr || (must_arrive && !channel->traits().commit_is_arrival) ||
      ((!core.usual() || buffer == nullptr) && !can_send_from(core, buffer, size))) [[unlikely]] {
    return false;
  }
  return engine::MessageSender::try_send(to, {static_cast<std::uint8_t>(Space::tagged), tag},
                                         bytes_at(buffer, size));
}

[[gnu::noinline]] sennit_status send_slowly(sennit_endpoint* endpoint, sennit_peer* peer, const void* buffer,
                                            size_t size, uint64_t tag, sennit_request* request) {
  return post(endpoint, request, Task::Kind::send, [&](Task& /*task*/) {
    send(*endpoint, peer, Space::tagged, bytes_at(buffer, size), tag, 0, request);
  });
}

template <bool must_arrive>
sennit_status try_send(sennit_endpoint* endpoint, sennit_peer* peer, const void* buffer, size_t size,
                       uint64_t tag) try {
  const runtime::Worker::Post post(given(endpoint, "endpoint").worker());
  return send_at_once<must_arrive>(*endpoint, given(inner(peer), "peer"), buffer, size, tag) ? SENNIT_OK
                                                                                             : SENNIT_AGAIN;
} catch (...) {
  return failed();
}

}  // namespace

[[gnu::flatten]] sennit_status sennit_send(sennit_endpoint* endpoint, sennit_peer* peer, const void* buffer,
                                           size_t size, uint64_t tag, sennit_request* request) try {
  if (endpoint != nullptr && peer != nullptr && request != nullptr) [[likely]] {
    const runtime::Worker::Post post(endpoint->worker());
    const auto leaves = [&] { return send_at_once<true>(*endpoint, *inner(peer), buffer, size, tag); };
    if (end_within_post(*endpoint, *request, Task::Kind::send, size, tag, leaves)) return SENNIT_OK;
  }
  return send_slowly(endpoint, peer, buffer, size, tag, request);
} catch (...) {
  return failed();
}

[[gnu::flatten]] sennit_status sennit_try_send(sennit_endpoint* endpoint, sennit_peer* peer,
                                               const void* buffer, size_t size, uint64_t tag) {
  return try_send<true>(endpoint, peer, buffer, size, tag);
}

[[gnu::flatten]] sennit_status sennit_try_inject(sennit_endpoint* endpoint, sennit_peer* peer,
                                                 const void* buffer, size_t size, uint64_t tag) {
  return try_send<false>(endpoint, peer, buffer, size, tag);
}

sennit_status sennit_try_inject_through(sennit_endpoint* endpoint, sennit_peer* peer,
                                        void (*produce)(void*, void*, size_t), void* context, size_t size,
                                        uint64_t tag) try {
  if (produce == nullptr) fail_as_null("function that produces the message");
  const runtime::Worker::Post post(given(endpoint, "endpoint").worker());
  const bool sent =
      !endpoint->closed() && engine::MessageSender::try_produce(
                                 given(inner(peer), "peer"), {static_cast<std::uint8_t>(Space::tagged), tag},
                                 size, [&](std::byte* room) { produce(context, room, size); });
  return sent ? SENNIT_OK : SENNIT_AGAIN;
} catch (...) {
  return failed();
}

sennit_status sennit_send_segments(sennit_endpoint* endpoint, sennit_peer* peer,
                                   const sennit_outgoing* message, sennit_request* request) {
  return post(endpoint, request, Task::Kind::send, [&](Task& task) {
    constexpr std::array<std::uint32_t, 3> options{option::on_arrival, 0, option::on_match};
    const auto until = static_cast<unsigned>(understood(message, "sennit_outgoing").until);
    if (until >= options.size()) fail(Errc::invalid_argument, "{} is no sennit_until", until);
    const memory::Segments segments = checked_segments(message->segments, message->count);
    request->tag = message->tag;
    accept(endpoint->engine().sender().send({.peer = &given(inner(peer), "peer").actual(),
                                             .segments = segments,
                                             .size = memory::total_size(segments),
                                             .context = request,
                                             .tag = message->tag,
                                             .data = message->value,
                                             .options = options[until] |
                                                        (message->value != 0 ? option::has_data : 0) |
                                                        (message->copy != 0 ? option::inject : 0),
                                             .space = Space::tagged,
                                             .id = &task.id}));
  });
}

sennit_status sennit_inject(sennit_endpoint* endpoint, sennit_peer* peer, const void* buffer, size_t size,
                            uint64_t tag) {
  const sennit_status status = sennit_try_send(endpoint, peer, buffer, size, tag);
  return status != SENNIT_AGAIN ? status : inject(endpoint, peer, Space::tagged, bytes_at(buffer, size), tag);
}

// The usual case calls nothing, so it saves no registers. Any other starts over in receive_into().
[[gnu::flatten]] sennit_status sennit_recv(sennit_endpoint* endpoint, sennit_peer* peer, void* buffer,
                                           size_t capacity, uint64_t tag, uint64_t ignore,
                                           sennit_request* request) {
  const auto post_from = [&](sennit_peer* from) {
    return receive_plainly<false>(*endpoint, from, {buffer, capacity}, tag, ignore, request);
  };
  // Each of the two is compiled knowing whether it has a peer.
  const auto post_plain = [&] { return peer != nullptr ? post_from(peer) : post_from(nullptr); };
  if (endpoint != nullptr && endpoint->worker().post_quickly(post_plain)) [[likely]] {
    return SENNIT_OK;
  }
  return receive_into(endpoint, peer, buffer, capacity, tag, ignore, request);
}

sennit_status sennit_recv_segments(sennit_endpoint* endpoint, sennit_peer* peer, const iovec* segments,
                                   size_t count, uint64_t tag, uint64_t ignore, sennit_request* request) {
  return post(endpoint, request, Task::Kind::scattered, [&](Task& task) {
    describe_receive(task, peer, {}, tag, ignore);
    const memory::Segments all = checked_segments(segments, count);
    task.plain = false;
    task.pieces = std::make_unique<std::vector<iovec>>(all.begin(), all.end());
    endpoint->receives.start(*request, inner(peer));
  });
}

sennit_status sennit_recv_through(sennit_endpoint* endpoint, sennit_peer* peer, sennit_consumer consume,
                                  size_t capacity, uint64_t tag, uint64_t ignore, sennit_request* request) {
  return post(endpoint, request, Task::Kind::consumed, [&](Task& task) {
    describe_receive(task, peer, {nullptr, capacity}, tag, ignore);
    describe_consumer(task, consume);
    endpoint->receives.start(*request, inner(peer));
  });
}

sennit_status sennit_recv_any_size(sennit_endpoint* endpoint, sennit_peer* peer, uint64_t tag,
                                   uint64_t ignore, sennit_request* request) {
  return receive_whole(endpoint, peer, Task::Kind::any_size, tag, ignore, request);
}

sennit_status sennit_probe(sennit_endpoint* endpoint, sennit_peer* peer, uint64_t tag, uint64_t ignore,
                           sennit_envelope* envelope, sennit_message** message) try {
  given(message, "place for the message") = nullptr;
  sized(envelope, "sennit_envelope");
  {
    const runtime::Worker::Entry entry(given(endpoint, "endpoint").worker());
    endpoint->check_open();
    const engine::Peer* from = peer == nullptr ? nullptr : &inner(peer)->actual();
    if ((*message = endpoint->receives.claim({from, tag & ~ignore, ignore})) != nullptr) {
      const engine::UnexpectedMessage& claimed = *(*message)->claimed;
      *envelope = {envelope->struct_size, outer(claimed.peer), claimed.envelope.tag, claimed.size,
                   claimed.envelope.data};
      (*message)->endpoint = endpoint;
      ++endpoint->references;
      return SENNIT_OK;
    }
    if (from == nullptr || from->state() == engine::Peer::State::connected) return SENNIT_NO_MESSAGE;
  }
  // A peek dials the peer, or tells why nothing can come from it.
  sennit_request look = SENNIT_REQUEST_INIT;
  const sennit_status status = sennit_peek(endpoint, peer, tag, ignore, &look);
  sennit_release(&look);
  return status == SENNIT_OK ? SENNIT_NO_MESSAGE : status;
} catch (...) {
  return failed();
}

sennit_status sennit_message_recv(sennit_message* message, void* buffer, size_t capacity,
                                  sennit_request* request) {
  return receive_claimed(message, Task::Kind::claimed, {buffer, capacity}, request,
                         [&](Task& /*task*/) { engine::check_pointer(buffer, capacity); });
}

sennit_status sennit_message_recv_through(sennit_message* message, sennit_consumer consume, size_t capacity,
                                          sennit_request* request) {
  return receive_claimed(message, Task::Kind::consumed, {nullptr, capacity}, request,
                         [&](Task& task) { describe_consumer(task, consume); });
}

void sennit_message_give_back(sennit_message* message) {
  if (message == nullptr) return;
  Core& core = *message->endpoint;
  core.release([&] { core.receives.unclaim(*message); });
}

sennit_status sennit_peek(sennit_endpoint* endpoint, sennit_peer* peer, uint64_t tag, uint64_t ignore,
                          sennit_request* request) {
  const sennit_status status = post(endpoint, request, Task::Kind::probe, [&](Task& /*task*/) {
    endpoint->receives.settle();
    request->value = 0;
    accept(endpoint->engine().receiver().peek(
        {.peer = inner(peer), .context = request, .tag = tag, .ignore = ignore, .space = Space::tagged}));
  });
  if (status != SENNIT_OK) return status;
  if (request->status != SENNIT_OK && request->status != SENNIT_NO_MESSAGE) return sennit_test(request);
  task_of(*request).state.store(Task::State::handed_over, std::memory_order_release);
  return request->status;
}

sennit_status sennit_notify(sennit_endpoint* endpoint, sennit_peer* peer, const sennit_notice* notice,
                            sennit_request* request) {
  if (notice == nullptr) return failed(Errc::invalid_argument, "the notice is null");
  const Bytes bytes = bytes_at(notice->bytes, notice->size);
  if (request == nullptr) return inject(endpoint, peer, Space::notification, bytes, notice->tag);
  return post(endpoint, request, Task::Kind::notify, [&](Task& /*task*/) {
    send(*endpoint, peer, Space::notification, bytes, notice->tag, option::inject, request);
  });
}

sennit_status sennit_recv_notification(sennit_endpoint* endpoint, sennit_peer* peer, uint64_t tag,
                                       uint64_t ignore, sennit_request* request) {
  return receive_whole(endpoint, peer, Task::Kind::notification, tag, ignore, request);
}
