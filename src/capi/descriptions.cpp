// The calls that tell an operator what is open, what waits to be received, and what has happened so far.
#include "capi/descriptions.hpp"

#include "base/log.hpp"
#include "base/text.hpp"
#include "engine/pending.hpp"

namespace sennit::capi {
namespace {

std::string text_of(Core& core, const engine::Pending& pending) {
  const bool receives = pending.kind.starts_with("receive");
  const bool incoming = receives || pending.kind == "read";
  return fmt::format(
      "{}{} {} {}{}, {} bytes moved, waiting for {}", pending.kind,
      receives && pending.size == 0 ? "" : " of " + format_size(pending.size), incoming ? "from" : "to",
      pending.peer == nullptr ? "any peer" : core.worker().name_of(*pending.peer),
      pending.tag == 0 ? "" : fmt::format(" with the tag {}", pending.tag), pending.moved, pending.waits_for);
}

std::string describe_all(Core& core) {
  std::string lines;
  engine::OperationTable& operations = core.engine().operations();
  operations.for_each([&](const engine::Operation& operation) {
    const bool part = !operation.plain && operation.details->parent != nullptr;
    if (part || operation.is_service() || operation.context == nullptr) return;
    lines += text_of(core, engine::describe(operations, operation)) + '\n';
  });
  return lines;
}

/// For one that has not ended.
engine::Pending pending_of(Core& core, sennit_request& request) {
  const Task& task = task_of(request);
  if (task.kind == Task::Kind::connect) return {"connect", nullptr, 0, 0, 0, "the peer to answer"};
  if (task.kind == Task::Kind::event) {
    if (Awaited(task.tag) == Awaited::caller) return {"accept", nullptr, 0, 0, 0, "a peer to connect"};
    if (Awaited(task.tag) == Awaited::loss) return {"watch", inner(request.peer), 0, 0, 0, "its loss"};
    return {"watch", nullptr, 0, 0, 0, "a peer's arrival or loss"};
  }
  const engine::OperationTable& operations = core.engine().operations();
  if (task.state.load(std::memory_order_relaxed) == Task::State::open)
    return engine::describe(operations, *operations.find(task.id));
  return {task.kind == Task::Kind::notification ? "receive of a notification" : "receive",
          inner(request.peer),
          task.tag,
          task.buffer.iov_len,
          0,
          "a matching message"};
}

struct Unreceived {
  std::uint64_t sequence;
  sennit_envelope envelope;
  bool is_notification;
};

/// Under the lock. Each holds its sender.
std::vector<Unreceived> hold_unreceived(Core& core) {
  std::vector<Unreceived> all;
  for (auto& [serial, record] : core.worker().records()) {
    record.peer.held.all.for_each([&](const engine::UnexpectedMessage& message) {
      if (message.claimed || message.kind == engine::UnexpectedMessage::Kind::failed) return;
      all.push_back({message.sequence,
                     {sizeof(sennit_envelope), outer(message.peer), message.envelope.tag, message.size,
                      message.envelope.data},
                     message.envelope.space() == engine::Space::notification});
    });
  }
  for (const Unreceived& message : all) runtime::Worker::hold(*inner(message.envelope.peer));
  core.references += all.size();
  return all;
}

}  // namespace

std::string describe(Core& core, sennit_request& request) {
  const Task& task = task_of(request);
  if (task.ended()) return "a request that has ended";
  const engine::Pending pending = pending_of(core, request);
  if (task.kind != Task::Kind::connect && task.kind != Task::Kind::event) return text_of(core, pending);
  return fmt::format("{}{}, waiting for {}", pending.kind,
                     pending.peer == nullptr ? "" : " of " + core.worker().name_of(*pending.peer),
                     pending.waits_for);
}

}  // namespace sennit::capi

using namespace sennit;
using namespace sennit::capi;

size_t sennit_describe(sennit_endpoint* endpoint, sennit_request* request, char* text, size_t capacity) {
  std::string all;
  guarded([&] {
    const runtime::Worker::Entry entry(given(endpoint, "endpoint").worker());
    all = request == nullptr                  ? describe_all(*endpoint)
          : endpoint_of(*request) == endpoint ? describe(*endpoint, *request)
                                              : "an idle request";
  });
  if (text != nullptr && capacity > 0) text[all.copy(text, capacity - 1)] = 0;
  return all.size();
}

sennit_status sennit_request_query(sennit_request* request, sennit_request_info* info) {
  return guarded([&] {
    sennit_endpoint* endpoint = endpoint_of(given(request, "request"));
    if (endpoint == nullptr) fail(Errc::invalid_argument, "this request is idle. Post it first.");
    const runtime::Worker::Entry entry(endpoint->worker());
    const Task& task = task_of(*request);
    *info = {.struct_size = sized(info, "sennit_request_info").struct_size,
             .status = task.ended() || !endpoint->closed() ? request->status : SENNIT_CANCELED,
             .kind = "",
             .waits_for = ""};
    if (info->status != SENNIT_PENDING) return;
    const engine::Pending pending = pending_of(*endpoint, *request);
    info->kind = pending.kind.data();
    info->waits_for = pending.waits_for.data();
    info->tag = pending.tag;
    info->ignore = task.matches() ? task.ignore : 0;
    info->size = pending.size;
    info->moved = pending.moved;
    if (pending.peer == nullptr) return;
    runtime::Worker::hold(*pending.peer);
    ++endpoint->references;
    info->peer = outer(pending.peer);
  });
}

int64_t sennit_end_time(sennit_request* request) {
  const bool known = request != nullptr && endpoint_of(*request) != nullptr &&
                     (request->flags & SENNIT_TIMED) != 0 && task_of(*request).ended();
  return known ? task_of(*request).end_time : 0;
}

sennit_status sennit_list_unreceived(sennit_endpoint* endpoint,
                                     void (*visit)(void*, const sennit_envelope*, int), void* context) {
  return guarded([&] {
    if (visit == nullptr) fail_as_null("function that visits messages");
    std::vector<Unreceived> all = [&] {
      const runtime::Worker::Entry entry(given(endpoint, "endpoint").worker());
      return hold_unreceived(*endpoint);
    }();
    std::ranges::sort(all, {}, &Unreceived::sequence);
    for (const Unreceived& message : all) {
      visit(context, &message.envelope, message.is_notification ? 1 : 0);
      sennit_peer_release(endpoint, message.envelope.peer);
    }
  });
}

sennit_status sennit_endpoint_query(sennit_endpoint* endpoint, sennit_endpoint_info* info) {
  return guarded([&] {
    const runtime::Worker::Entry entry(given(endpoint, "endpoint").worker());
    const engine::Statistics counts = endpoint->worker().totals();
    const Completions::Tally& tally = endpoint->completions.tally();
    *info = {sized(info, "sennit_endpoint_info").struct_size,
             counts.messages_sent,
             counts.messages_received,
             counts.bytes_sent,
             counts.bytes_received,
             counts.direct_bytes,
             device_direct_bytes(counts),
             device_staged_bytes(counts),
             tally.peers_met,
             tally.peers_lost};
    std::ranges::copy(tally.failures, info->failures);
  });
}

void sennit_set_log(void (*log)(sennit_level, const char*)) {
  static std::atomic<void (*)(sennit_level, const char*)> chosen;
  if (log == nullptr) return set_log(nullptr);
  chosen = log;
  set_log([](bool warns, const char* text) { chosen.load()(warns ? SENNIT_WARNING : SENNIT_INFO, text); });
}
