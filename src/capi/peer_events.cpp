#include "capi/peer_events.hpp"

#include "base/log.hpp"
#include "capi/completions.hpp"

namespace sennit::capi {

void PeerEvents::take(sennit_request& request, runtime::Worker& worker) {
  if (std::exchange(worker_, &worker) == nullptr) {
    for (auto& [serial, record] : worker.records()) on_peer(record.peer);
  }
  takers_.push_back(task_of(request));
  serve();
}

void PeerEvents::give_back(sennit_request& request) {
  if (Awaited(task_of(request).tag) != Awaited::any_event) return waits.give_back(request);
  if (worker_ == nullptr || request.status != SENNIT_OK) return;
  events_.push_front({inner(request.peer), static_cast<sennit_event>(request.value)});
  request.peer = nullptr;
  request.status = SENNIT_CANCELED;
  serve();
}

void PeerEvents::on_peer(engine::Peer& peer) noexcept try {
  waits.on_peer(peer);
  if (worker_ == nullptr) return;
  if (peer.state() == engine::Peer::State::connected) {
    arrived_[&peer] = events_.insert(events_.end(), {&peer, SENNIT_ARRIVED});
  } else if (const auto known = arrived_.extract(&peer); !known) {
    return;
  } else if (const auto untaken = known.mapped()) {
    events_.erase(*untaken);
    return worker_->release(peer);
  } else {
    events_.push_back({&peer, SENNIT_LOST});
  }
  runtime::Worker::hold(peer);
  serve();
} catch (const std::bad_alloc&) {
  warn_once("event", "dropped the event of a peer's arrival or loss, for want of memory");
}

void PeerEvents::serve() {
  while (!events_.empty() && !takers_.empty()) {
    const Event event = events_.front();
    if (const auto known = arrived_.find(event.peer); known != arrived_.end()) known->second.reset();
    events_.pop_front();
    sennit_request& request = request_of(*takers_.pop_front());
    request.peer = outer(event.peer);
    request.value = event.kind;
    completions_.finish(request, Errc::ok);
  }
}

void PeerEvents::close() {
  waits.close();
  worker_ = nullptr;
  while (Task* taker = takers_.pop_front()) completions_.finish(request_of(*taker), Errc::canceled);
}

}  // namespace sennit::capi
