// An endpoint with no front end, so that the GPU cases and the benchmark need no libfabric.
#pragma once

#include <chrono>
#include <list>
#include <map>
#include <mutex>
#include <thread>

#include "engine/movers/device_mover.hpp"
#include "memory/gpu/processes.hpp"
#include "runtime/worker.hpp"

namespace sennit::test::gpu {

using Ticket = std::uint64_t;

struct Outcome {
  Errc error = Errc::ok;
  std::size_t size = 0;
  std::string reason;
};

/// An operation's buffer, with the region around it if there is to be a descriptor.
struct Local {
  Local(void* data, std::size_t size, const memory::Region* region = nullptr)
      : segments{{data, size}}, region(region) {}
  Local(std::vector<iovec> segments)
      : segments(std::move(segments)) {}  // NOLINT(google-explicit-constructor)

  std::vector<iovec> segments;
  const memory::Region* region = nullptr;
};

/// Used by one thread at a time, which may be any. Every operation goes to the one peer that it has met.
class Endpoint final : engine::Listener {
 public:
  explicit Endpoint(const Settings& settings)
      : worker_(runtime::Worker::open({.settings = settings, .shared = true}, *this, table_)) {}

  [[nodiscard]] std::string address() const { return worker_->address().text(); }
  void meet(const std::string& address) {
    const runtime::Worker::Post post(*worker_);
    peer_ = &worker_->hold(wire::Address::parse(address));
  }

  /// Keys count from 1, and peers name bytes by their offset.
  const memory::Region& expose(std::byte* data, std::size_t size, memory::Kind claimed = memory::Kind::host) {
    const memory::Region& region = regions_.emplace_back(
        memory::Region{regions_.size() + 1, data, size, 0, memory::right::read | memory::right::write,
                       memory::place_region(data, size, claimed)});
    table_.add(region);
    return region;
  }
  /// The same as sennit_register does it, with the promise that the memory outlives the region.
  const memory::Region& enrol(std::byte* data, std::size_t size) {
    const memory::Region& region = expose(data, size);
    with_engine([&](engine::Engine& engine) { engine.devices().open(region); });
    return region;
  }
  void withdraw(const memory::Region& region) {
    table_.remove(region);
    with_engine([&](engine::Engine& engine) { engine.server().forget(region); });
  }

  template <typename Action>
  void with_engine(Action&& action) {
    const runtime::Worker::Post post(*worker_);
    action(worker_->engine());
  }

  /// `call` gets the engine and a request for the buffer, and returns what the engine answered.
  template <typename Call>
  Ticket post(const Local& local, std::uint32_t options, Call&& call) {
    const engine::Request request{.peer = peer_,
                                  .segments = local.segments,
                                  .size = memory::total_size(local.segments),
                                  .cookie = ++last_,
                                  .options = options,
                                  .placement = local.region == nullptr ? nullptr : &local.region->placement,
                                  .id = &last_id};
    with_engine([&](engine::Engine& engine) {
      if (const Errc answer = call(engine, request); answer != Errc::ok)
        throw Error(answer, describe(answer));
    });
    return last_;
  }

  Ticket send(const Local& from, std::uint32_t options = 0) {
    return post(from, options,
                [](auto& engine, const auto& request) { return engine.sender().send(request); });
  }
  Ticket receive(const Local& into, std::uint32_t options = 0) {
    return post(into, options,
                [](auto& engine, const auto& request) { return engine.receiver().receive(request); });
  }
  Ticket write(const Local& from, const std::vector<wire::Block>& to, std::uint32_t options = 0) {
    return post(from, options, [&](auto& engine, const auto& request) {
      return engine.access().transfer(engine::Direction::write, request, to);
    });
  }
  Ticket read(const Local& into, const std::vector<wire::Block>& from) {
    return post(into, 0, [&](auto& engine, const auto& request) {
      return engine.access().transfer(engine::Direction::read, request, from);
    });
  }
  Ticket atomic(const Local& operands, const wire::Block& target, const engine::Atomic& atomic) {
    return post(operands, 0, [&](auto& engine, const auto& request) {
      return engine.access().atomic(request, {&target, 1}, atomic);
    });
  }

  /// The endpoint's own thread may serve a peer's access. This puts that in order with the caller's use of
  /// the same bytes in a way that ThreadSanitizer sees, which the way round through the peer is not.
  void settle() { const runtime::Worker::Entry entry(*worker_); }

  void progress() {
    bool worked = false;
    {
      const runtime::Worker::Entry entry(*worker_);
      worked = worker_->progress();
    }
    if (!worked) std::this_thread::yield();
  }

  /// After some progress.
  bool still_open(Ticket ticket) {
    for (int polls = 0; polls < 200; ++polls) progress();
    const std::lock_guard lock(mutex_);
    return !outcomes_.contains(ticket);
  }

  Outcome wait(Ticket ticket) {
    for (;; progress()) {
      const std::lock_guard lock(mutex_);
      if (const auto found = outcomes_.find(ticket); found != outcomes_.end()) {
        return outcomes_.extract(found).mapped();
      }
    }
  }
  /// Throws unless it ends well.
  void complete(Ticket ticket) {
    const Outcome outcome = wait(ticket);
    if (outcome.error != Errc::ok) throw Error(outcome.error, outcome.reason);
  }

  engine::Statistics statistics() {
    const runtime::Worker::Entry entry(*worker_);
    return peer_->actual().statistics();
  }
  std::uint64_t bytes_by(memory::Path path) {
    return statistics().device_bytes[static_cast<std::size_t>(path)];
  }

  engine::OperationId last_id{};

 private:
  void on_complete(const engine::Completion& completion) override {
    const std::lock_guard lock(mutex_);
    outcomes_.emplace(completion.cookie,
                      Outcome{completion.error, completion.size,
                              completion.reason != nullptr ? completion.reason : describe(completion.error)});
  }
  void on_access(const engine::Access& /*access*/) override {}

  std::list<memory::Region> regions_;
  memory::RegionTable table_;
  std::mutex mutex_;  ///< The worker's own thread completes operations too.
  std::multimap<Ticket, Outcome> outcomes_;
  Ticket last_ = 0;
  engine::Peer* peer_ = nullptr;
  runtime::Worker::Pointer worker_;
};

/// One of two endpoints that have met, with a way to talk besides.
class Rank {
 public:
  Rank(const Partner& partner, const Settings& settings)
      : first(partner.rank() == 0), partner(partner), endpoint_(settings) {
    partner.say(endpoint_->address());
    endpoint_->meet(partner.hear());
  }

  Endpoint* operator->() { return &*endpoint_; }
  void close() { endpoint_.reset(); }

  /// Makes progress until the other rank has called this as often. Returns what that said.
  std::string meet(const std::string& text = "go") {
    if (endpoint_) endpoint_->settle();
    partner.say(text);
    std::string heard = partner.hear([&] { endpoint_ ? endpoint_->progress() : std::this_thread::yield(); });
    if (endpoint_) endpoint_->settle();
    return heard;
  }

  const bool first;
  const Partner& partner;

 private:
  std::optional<Endpoint> endpoint_;
};

}  // namespace sennit::test::gpu
