#pragma once

#include "capi/peer_events.hpp"

namespace sennit::capi {

/// Ends requests, and lines up those that have a callback or belong in the completion queue.
class Completions final : public engine::Listener {
 public:
  enum Line : std::uint8_t { callbacks, queue };

  struct Tally {
    std::uint64_t peers_met = 0;
    std::uint64_t peers_lost = 0;
    std::array<std::uint64_t, static_cast<std::size_t>(last_errc) + 1> failures{};
  };

  explicit Completions(PeerEvents& events) : events_(events) {}

  void finish(sennit_request& request, Errc error, const char* reason = nullptr) noexcept;
  void succeed(sennit_request& request, std::size_t size) {
    request.status = SENNIT_OK;
    request.size = size;
    publish(request);
  }
  /// For a request that has ended.
  void line_up(sennit_request& request) noexcept;
  sennit_request* pop(Line line) {
    Task* task = lines_[line].pop_front();
    if (lines_[line].empty()) any_[line].store(false, std::memory_order_relaxed);
    return task == nullptr ? nullptr : &request_of(*task);
  }
  /// Needs no lock. It may be true once more after the line has emptied.
  [[nodiscard]] bool any(Line line) const { return any_[line].load(std::memory_order_relaxed); }

  [[nodiscard]] const Tally& tally() const { return tally_; }

  static void hold(sennit_request& request, engine::Peer* peer) {
    if (request.peer != nullptr || peer == nullptr) return;
    runtime::Worker::hold(*peer);
    request.peer = outer(peer);
  }

  /// The text for requests that are cancelled from here on.
  const char* cancellation = nullptr;

 private:
  void on_complete(const engine::Completion& completion) override;
  void on_other_completion(const engine::Completion& completion);
  void on_received(const engine::Operation& receive, engine::Peer& peer, std::size_t size,
                   std::uint64_t sequence, bool has_data) noexcept override;
  void on_bytes(void* context, Bytes bytes) override {
    auto& request = *static_cast<sennit_request*>(context);
    task_of(request).consume(&request, bytes.data(), bytes.size());
  }
  void on_access(const engine::Access& /*access*/) override {}
  void on_peer(engine::Peer& peer) override;
  void publish(sennit_request& request) {
    const bool more = request.callback != nullptr || (request.flags & (SENNIT_QUEUED | SENNIT_TIMED)) != 0;
    if (more && (request.flags & SENNIT_TIMED) != 0) return publish_timed(request);
    task_of(request).state.store(Task::State::done, std::memory_order_release);
    if (more) line_up(request);
  }
  void publish_timed(sennit_request& request) noexcept;

  PeerEvents& events_;
  std::array<List<Task>, 2> lines_;
  std::array<std::atomic<bool>, 2> any_{};
  Tally tally_;
};

}  // namespace sennit::capi
