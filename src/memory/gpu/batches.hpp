// Gathers the copies of an endpoint's pulls, so that a list of any length takes a few calls of the driver.
#pragma once

#include <chrono>
#include <list>
#include <mutex>

#include "base/list.hpp"
#include "memory/gpu/copies.hpp"

namespace sennit::memory {

/// Guards the batches and mappings of the whole process, so that one endpoint can wait for those of another.
/// Nothing that can wait for another process is done under it.
[[nodiscard]] std::unique_lock<std::recursive_mutex> lock_pulls();
/// Returns once the copies that any pull of this process has added so far have ended.
void settle_pulls() noexcept;
/// The same for those that read a source in this process. No mapping keeps such memory alive.
void settle_local_pulls() noexcept;

/// Copies that start and end together. Its fields need lock_pulls().
struct Batch {
  // Either makes it worth starting, though more copies are to come.
  static constexpr std::size_t most_moves = 8192;
  static constexpr std::size_t most_bytes = 256 * MiB;

  Copies copies;
  std::size_t moves = 0;
  std::size_t bytes = 0;
  bool ended = false;
  Failure failure;
};

class Batches : public ListHook<> {
 public:
  Batches() = default;
  ~Batches();

  /// The batch to add copies to, under lock_pulls(). `local` says that their source is in this process.
  const std::shared_ptr<Batch>& open(bool local);

  void start() noexcept;
  /// Starts what has been gathered, unless more is `expected` and has not been long in coming. Notes the
  /// batches that have ended, and returns whether any has not.
  bool progress(bool expected) noexcept;
  void wait() noexcept;

 private:
  friend void settle_local_pulls() noexcept;

  Queues queues_;  ///< Its own, since another endpoint's thread may start a batch.
  std::shared_ptr<Batch> open_;
  std::chrono::steady_clock::time_point added_at_;
  std::list<std::shared_ptr<Batch>> running_;  ///< The open one too.
  bool local_ = false;
  bool listed_ = false;  ///< An endpoint that never pulls never takes the lock.
};

}  // namespace sennit::memory
