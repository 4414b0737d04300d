// What stands behind a sennit_endpoint.
//
// Every handle and every request that is not idle counts as a reference, under the lock, and the last one
// deletes the core. Closing is separate, so a handle that outlives its endpoint gives errors.
#pragma once

#include <mutex>

#include "capi/boundary.hpp"
#include "capi/receives.hpp"
#include "capi/regions.hpp"
#include "runtime/waiting.hpp"

namespace sennit::capi {

class Core {
 public:
  explicit Core(const sennit_options& options);

  [[nodiscard]] runtime::Worker& worker() const { return *worker_; }
  [[nodiscard]] engine::Engine& engine() const { return worker_->engine(); }
  [[nodiscard]] bool inherited() const { return worker_->inherited(); }
  void check_not_inherited() const {
    if (inherited()) worker_->lock().enter();  // It throws.
  }
  [[nodiscard]] const char* address() const { return address_.c_str(); }

  void close() noexcept;
  /// Runs no callback. True if anything happened.
  bool progress() {
    const runtime::Worker::Entry entry(*worker_);
    return !closed_ && worker_->progress();
  }
  /// Makes progress until `ready()`. False if the time ran out or the program interrupted it. It runs
  /// callbacks, so the core may be gone afterwards unless the caller knows of a reference.
  bool wait(sennit_timeout timeout, const std::function<bool()>& ready);
  /// Drops one reference after running `last_words` under the lock. The core may be gone afterwards.
  template <typename Action>
  void release(Action&& last_words) noexcept {
    if (inherited()) return;
    bool last = false;
    {
      const runtime::Worker::Entry entry(*worker_);
      last_words();
      last = --references == 0;
    }
    if (last) [[unlikely]]
      destroy();
  }

  // These need the lock.

  [[nodiscard]] bool closed() const { return closed_; }
  /// It is open, and every buffer is host memory.
  [[nodiscard]] bool usual() const { return usual_; }
  void check_open() const {
    if (closed_) [[unlikely]]
      fail_as_closed();
  }
  /// Learns of peers that have just died, which polling the links does not tell.
  void look_around() {
    // No process ends, and is known to have ended, in less than 50 microseconds.
    if (ticks() - looked_around_ >= 50'000) [[unlikely]]
      check_peers();
  }

  static constexpr const char* closed_text = "the endpoint is closed";

  std::size_t references = 1;
  PeerEvents events{completions};
  Completions completions{events};
  Regions regions;
  runtime::WaitSet waits;

 private:
  [[noreturn]] static void fail_as_closed();
  void destroy();
  void check_peers();

  bool closed_ = false;
  bool usual_ = false;
  runtime::Worker::Pointer worker_;
  std::mutex closing_;
  std::uint64_t looked_around_ = 0;
  const std::string address_;
  int (*const interrupted_)(void*);
  void (*const free_context_)(void*);
  void* const context_;

 public:
  Receives receives;
};

/// Throws unless the engine has accepted a post.
void accept(Errc answer);

}  // namespace sennit::capi

struct sennit_endpoint final : sennit::capi::Core {
  using Core::Core;
};
