// The call that takes notifications in bulk.
#include "capi/requests.hpp"

using namespace sennit;
using namespace sennit::capi;

namespace {

class Drain {
 public:
  using Take = void (*)(void*, sennit_peer*, const sennit_notice*);

  Drain(sennit_endpoint& endpoint, std::uint64_t tag, std::uint64_t ignore, Take take, void* context)
      : endpoint_(endpoint), tag_(tag), ignore_(ignore), take_(take), context_(context) {
    request_.flags = SENNIT_LAZY;
  }
  Drain(const Drain&) = delete;
  Drain& operator=(const Drain&) = delete;
  /// One that is still arriving goes on, for the next call.
  ~Drain() { sennit_release(&request_); }

  sennit_status run(sennit_peer* from) {
    sennit_status status = SENNIT_OK;
    while (status == SENNIT_OK) status = next(from);
    if (status != SENNIT_PENDING) return status;
    if (from != nullptr || task_of(request_).state.load(std::memory_order_relaxed) == Task::State::parked)
      return SENNIT_OK;
    // The oldest is still arriving. Its sender may be stopped, which must not hold up the others.
    sennit_release(&request_);
    for (std::uint64_t serial = 0; const auto sender = sender_from(serial);) {
      status = next(sender.get());
      sennit_release(&request_);
      if (status == SENNIT_PENDING) ++serial;
      if (status != SENNIT_PENDING && status != SENNIT_OK) return status;
    }
    return SENNIT_OK;
  }

 private:
  struct Release {
    sennit_endpoint* endpoint;
    void operator()(sennit_peer* peer) const { sennit_peer_release(endpoint, peer); }
  };

  sennit_status next(sennit_peer* from) {
    sennit_status status = sennit_recv_notification(&endpoint_, from, tag_, ignore_, &request_);
    if (status != SENNIT_OK || (status = sennit_test(&request_)) != SENNIT_OK) return status;
    const sennit_notice notice{request_.data, request_.size, request_.tag};
    take_(context_, request_.peer, &notice);
    return SENNIT_OK;
  }

  /// Moves `serial` on to the first peer that has a matching notification, and gives that peer.
  std::unique_ptr<sennit_peer, Release> sender_from(std::uint64_t& serial) {
    const runtime::Worker::Entry entry(endpoint_.worker());
    endpoint_.check_open();
    auto& records = endpoint_.worker().records();
    for (auto record = records.lower_bound(serial); record != records.end(); ++record) {
      engine::Peer& peer = record->second.peer;
      const engine::Pattern pattern{&peer, tag_ & ~ignore_, ignore_};
      if (endpoint_.engine().receiver().oldest_held(engine::Space::notification, pattern) == UINT64_MAX)
        continue;
      serial = record->first;
      runtime::Worker::hold(peer);
      ++endpoint_.references;
      return {outer(&peer), {&endpoint_}};
    }
    return {nullptr, {&endpoint_}};
  }

  sennit_endpoint& endpoint_;
  std::uint64_t tag_;
  std::uint64_t ignore_;
  Take take_;
  void* context_;
  sennit_request request_ = SENNIT_REQUEST_INIT;
};

}  // namespace

sennit_status sennit_drain_notifications(sennit_endpoint* endpoint, sennit_peer* peer, uint64_t tag,
                                         uint64_t ignore,
                                         void (*take)(void*, sennit_peer*, const sennit_notice*),
                                         void* context) try {
  if (take == nullptr) return failed(Errc::invalid_argument, "the function that takes notifications is null");
  Callbacks callbacks(given(endpoint, "endpoint"));
  endpoint->progress();
  callbacks.run();
  return Drain(*endpoint, tag, ignore, take, context).run(peer);
} catch (...) {
  return failed();
}
