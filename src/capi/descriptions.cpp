#include "capi/descriptions.hpp"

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

}  // namespace

std::string describe(Core& core, sennit_request& request) {
  const Task& task = task_of(request);
  if (task.ended()) return "a request that has ended";
  if (task.kind == Task::Kind::connect) return "connect, waiting for the peer to answer";
  if (task.kind == Task::Kind::event) return "wait for a peer's arrival or loss";
  const engine::OperationTable& operations = core.engine().operations();
  if (task.state.load(std::memory_order_relaxed) == Task::State::open)
    return text_of(core, engine::describe(operations, *operations.find(task.id)));
  return text_of(core, {task.kind == Task::Kind::notification ? "receive of a notification" : "receive",
                        inner(request.peer), task.tag, task.buffer.iov_len, 0, "a matching message"});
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
