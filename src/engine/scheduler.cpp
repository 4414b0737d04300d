#include "engine/scheduler.hpp"

#include "engine/movers/stream_mover.hpp"

namespace sennit::engine {
namespace {

/// One peer gets this many steps in a row, so that a long transfer does not keep us from reading.
constexpr unsigned steps_per_pump = 64;

}  // namespace

void Scheduler::submit(Operation& request, Start start) {
  Peer& peer = *request.peer;
  if (peer.state() == Peer::State::ended)
    return operations_.finish(request, peer.failure()->code(), peer.failure()->what());
  if (start == Start::now) receipts_.before_request(peer);
  const bool due = peer.queue.push_request(request);
  try {
    peer.reach();
  } catch (...) {
    return peer.end(current_error());
  }
  if (due && start == Start::now) pump(peer.queue);
  if ((operations_.unattended() > 0 || start == Start::later) && !waiting_.empty()) environment_.poll_soon();
}

[[gnu::noinline]] bool Scheduler::pump_waiting() {
  bool worked = false;
  waiting_.for_each([&](SendQueue& queue) { worked |= pump(queue); });
  if (operations_.unattended() > 0 && !waiting_.empty()) environment_.poll_soon();
  return worked;
}

bool Scheduler::pump(SendQueue& queue) {
  try {
    unsigned steps = 0;
    while (steps < steps_per_pump && queue.step(*this)) ++steps;
    return steps > 0;
  } catch (...) {
    queue.peer.end(current_error());
    return true;
  }
}

Step Scheduler::send_frame(Operation& operation) {
  if (operation.stage == Stage::streaming) return StreamMover::of(operation).send(operation);
  if (operation.peer->queue.fenced(operation.options)) return Step::held;
  if (operation.buffer.placement != nullptr && awaits_stream(operation)) return Step::pending;
  return operations_.protocol_of(operation).start(operation);
}

void Scheduler::on_sent(Operation& source) {
  source.unlink();
  source.stage = Stage::waiting;
  source.details->remote = wire::Id::none;
  operations_.protocol_of(source).on_sent(source);
}

}  // namespace sennit::engine
