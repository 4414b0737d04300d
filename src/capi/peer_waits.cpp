#include "capi/peer_waits.hpp"

#include "capi/completions.hpp"

namespace sennit::capi {
namespace {

/// A client that has said its piece and left must still be heard.
bool is_acceptable(const runtime::Record& record) {
  return !record.named &&
         (record.peer.state() == engine::Peer::State::connected || record.peer.held.deliverable > 0);
}

}  // namespace

void PeerWaits::accept(sennit_request& request, runtime::Worker& worker) {
  if (worker_ == nullptr) {
    for (const auto& [serial, record] : worker.records()) {
      if (is_acceptable(record)) unaccepted_.insert(serial);
    }
    worker_ = &worker;
  }
  acceptors_.push_back(task_of(request));
  serve();
}

void PeerWaits::await_loss(sennit_request& request, engine::Peer& peer) {
  Completions::hold(request, &peer);
  request.value = SENNIT_LOST;
  if (peer.state() == engine::Peer::State::ended) return completions_.finish(request, Errc::ok);
  watchers_[&peer].push_back(task_of(request));
}

void PeerWaits::give_back(sennit_request& request) {
  if (worker_ == nullptr || request.status != SENNIT_OK || Awaited(task_of(request).tag) != Awaited::caller)
    return;
  unaccepted_.insert(runtime::Record::of(*inner(request.peer)).serial);
  worker_->release(*inner(std::exchange(request.peer, nullptr)));
  request.status = SENNIT_CANCELED;
  serve();
}

void PeerWaits::on_peer(engine::Peer& peer) {
  if (peer.state() == engine::Peer::State::ended) {
    const auto waiting = watchers_.extract(&peer);
    while (Task* watcher = waiting ? waiting.mapped().pop_front() : nullptr)
      completions_.finish(request_of(*watcher), Errc::ok);
  }
  if (worker_ == nullptr || peer.state() != engine::Peer::State::connected) return;
  // A program may have stopped accepting.
  const auto& records = worker_->records();
  if (unaccepted_.size() > 2 * records.size())
    std::erase_if(unaccepted_, [&](std::uint64_t serial) { return !records.contains(serial); });
  unaccepted_.insert(runtime::Record::of(peer).serial);
  serve();
}

void PeerWaits::serve() {
  while (!unaccepted_.empty() && !acceptors_.empty()) {
    const auto found = worker_->records().find(unaccepted_.extract(unaccepted_.begin()).value());
    if (found == worker_->records().end() || !is_acceptable(found->second)) continue;
    sennit_request& request = request_of(*acceptors_.pop_front());
    Completions::hold(request, &found->second.peer);
    request.value = SENNIT_ARRIVED;
    completions_.finish(request, Errc::ok);
  }
}

void PeerWaits::close() {
  worker_ = nullptr;
  const auto cancel = [&](List<Task>& tasks) {
    while (Task* task = tasks.pop_front()) completions_.finish(request_of(*task), Errc::canceled);
  };
  cancel(acceptors_);
  for (auto& [peer, tasks] : watchers_) cancel(tasks);
}

}  // namespace sennit::capi
