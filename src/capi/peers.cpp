// The calls that find, describe and close peers.
#include "capi/descriptions.hpp"
#include "capi/names.hpp"
#include "capi/requests.hpp"

using namespace sennit;
using namespace sennit::capi;

namespace {

template <typename Start>
sennit_status post_event(sennit_endpoint* endpoint, sennit_request* request, Awaited awaited, Start&& start) {
  return post(endpoint, request, Task::Kind::event, [&](Task& task) {
    task.tag = static_cast<std::uint64_t>(awaited);
    start();
  });
}

}  // namespace

sennit_status sennit_connect(sennit_endpoint* endpoint, const char* address, sennit_timeout timeout,
                             sennit_request* request) {
  return post(endpoint, request, Task::Kind::connect, [&](Task& task) {
    task.plain = false;
    task.dial = std::make_unique<runtime::Dial>();
    task.dial->on_done = [endpoint, request](const runtime::Dial& dial) {
      request->peer = outer(dial.peer);
      dial.failure ? endpoint->completions.finish(*request, dial.failure->code(), dial.failure->what())
                   : endpoint->completions.finish(*request, Errc::ok);
    };
    const os::Time now = os::now();
    const auto time = std::min<std::chrono::nanoseconds>(std::chrono::nanoseconds(timeout), os::never - now);
    endpoint->worker().connect(*task.dial, parse_peer_address(&given(address, "address")),
                               timeout == SENNIT_FOREVER ? std::nullopt : std::optional(now + time));
  });
}

sennit_status sennit_peer_at(sennit_endpoint* endpoint, const char* address, sennit_peer** peer) {
  return guarded([&] {
    given(peer, "place for the peer") = nullptr;
    const wire::Address parsed = wire::Address::parse(&given(address, "address"));
    const runtime::Worker::Entry entry(given(endpoint, "endpoint").worker());
    endpoint->check_open();
    engine::Peer& found = endpoint->worker().hold(parsed);
    found.actual().forget_failure();
    *peer = outer(&found);
    ++endpoint->references;
  });
}

sennit_status sennit_next_event(sennit_endpoint* endpoint, sennit_request* request) {
  return post_event(endpoint, request, Awaited::any_event,
                    [&] { endpoint->events.take(*request, endpoint->worker()); });
}

sennit_status sennit_accept(sennit_endpoint* endpoint, sennit_request* request) {
  return post_event(endpoint, request, Awaited::caller,
                    [&] { endpoint->events.waits.accept(*request, endpoint->worker()); });
}

sennit_status sennit_peer_watch(sennit_endpoint* endpoint, sennit_peer* peer, sennit_request* request) {
  return post_event(endpoint, request, Awaited::loss, [&] {
    endpoint->events.waits.await_loss(*request, given(inner(peer), "peer").actual());
  });
}

size_t sennit_peers(sennit_endpoint* endpoint, sennit_peer** peers, size_t capacity) {
  size_t count = 0;
  guarded([&] {
    const runtime::Worker::Entry entry(given(endpoint, "endpoint").worker());
    if (endpoint->closed()) return;
    endpoint->look_around();
    for (auto& [serial, record] : endpoint->worker().records()) {
      if (record.peer.state() != engine::Peer::State::connected || count++ >= capacity || peers == nullptr)
        continue;
      runtime::Worker::hold(record.peer);
      ++endpoint->references;
      peers[count - 1] = outer(&record.peer);
    }
  });
  return count;
}

void sennit_peer_hold(sennit_endpoint* endpoint, sennit_peer* peer) {
  if (endpoint == nullptr || peer == nullptr || endpoint->inherited()) return;
  const runtime::Worker::Entry entry(endpoint->worker());
  runtime::Worker::hold(*inner(peer));
  ++endpoint->references;
}

void sennit_peer_release(sennit_endpoint* endpoint, sennit_peer* peer) {
  if (endpoint != nullptr && peer != nullptr)
    endpoint->release([&] { endpoint->worker().release(*inner(peer)); });
}

void sennit_peer_close(sennit_endpoint* endpoint, sennit_peer* peer) {
  guarded([&] {
    const runtime::Worker::Post post(given(endpoint, "endpoint").worker());
    engine::Peer& closing = given(inner(peer), "peer").actual();
    if (endpoint->closed()) return;
    endpoint->engine().end(closing, {Errc::canceled, "this program closed it"});
    endpoint->engine().end_receives(closing);
    endpoint->engine().receiver().discard_all(&closing);
  });
}

sennit_status sennit_peer_status(sennit_endpoint* endpoint, sennit_peer* peer) {
  return guarded([&] {
    const runtime::Worker::Entry entry(given(endpoint, "endpoint").worker());
    endpoint->check_open();
    endpoint->look_around();
    if (const std::optional<Error>& failure = given(inner(peer), "peer").actual().failure())
      throw Error(*failure);
  });
}

int sennit_peer_left(sennit_endpoint* endpoint, sennit_peer* peer) {
  if (endpoint == nullptr || peer == nullptr || endpoint->inherited()) return 0;
  const runtime::Worker::Entry entry(endpoint->worker());
  return inner(peer)->actual().said_goodbye() ? 1 : 0;
}

sennit_status sennit_peer_query(sennit_endpoint* endpoint, sennit_peer* peer, sennit_peer_info* info) {
  return guarded([&] {
    // A fixed size, since a program may ask during its exit.
    thread_local std::array<std::array<char, 1024>, 4> texts;
    auto* next = texts.begin();
    const auto keep = [&](std::string_view text) {
      (*next)[text.copy(next->data(), next->size() - 1)] = 0;
      return next++->data();
    };
    const runtime::Worker::Entry entry(given(endpoint, "endpoint").worker());
    const runtime::Record& record = runtime::Record::of(given(inner(peer), "peer").actual());
    const engine::Statistics& counts = record.peer.statistics();
    const transport::Channel* channel = record.peer.channel();
    *info = {sized(info, "sennit_peer_info").struct_size,
             record.serial,
             keep(record.name),
             record.features,
             keep(record.link),
             keep(channel != nullptr ? record.reason_for(*channel) : record.reason),
             keep(counts.detour == memory::Detour::none ? "" : memory::describe(counts.detour)),
             counts.messages_sent,
             counts.messages_received,
             counts.bytes_sent,
             counts.bytes_received,
             counts.direct_bytes,
             device_direct_bytes(counts),
             device_staged_bytes(counts),
             record.encrypted ? 1U : 0U};
  });
}
