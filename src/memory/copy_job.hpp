// Large copies to and from mapped regions. Whoever makes progress takes chunks from the front of a job, and
// one more thread takes them from the back, since one core cannot use all of the memory's bandwidth.
#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>
#include <vector>

#include "base/recycled_vector.hpp"
#include "memory/shared_region.hpp"

namespace sennit::memory {

struct Copy {
  std::byte* to;
  const std::byte* from;
  std::size_t size;
};

/// The copies of one transfer, in chunks that each stay within one region.
class CopyList {
 public:
  /// What one thread copies in one go.
  static constexpr std::size_t chunk_size = 256 * KiB;

  struct Chunk {
    const SharedRegion* region;
    std::size_t first;
    std::size_t count;
  };

  explicit CopyList(bool writes) : writes(writes) {}
  void add(const std::shared_ptr<const SharedRegion>& region, Copy copy);

  const bool writes;  ///< To the regions, as opposed to from them.
  std::size_t size = 0;
  RecycledVector<Copy> copies;
  std::vector<Chunk> chunks;
  std::vector<std::shared_ptr<const SharedRegion>> regions;

 private:
  std::size_t room_ = 0;  ///< What the last chunk can still take.
};

/// One run through a list.
class CopyJob {
 public:
  enum class End : std::uint8_t { front, back };

  explicit CopyJob(std::shared_ptr<const CopyList> list);

  /// Tries to copy one chunk. False if there is none that it can take.
  bool step(End end);
  /// Takes a step at the front. True once the job has ended.
  bool advance();
  /// When it returns, no thread touches the memory any more.
  void stop();

  /// State::open, unless a region was closed before its last chunk.
  [[nodiscard]] SharedRegion::State found() const { return found_.load(std::memory_order_relaxed); }
  [[nodiscard]] std::size_t size() const { return list_->size; }
  /// To within a chunk.
  [[nodiscard]] std::size_t copied() const;

 private:
  struct alignas(8) Claims {
    std::uint32_t front;
    std::uint32_t back;
  };

  [[nodiscard]] bool finished() const { return unfinished_.load(std::memory_order_acquire) == 0; }
  void drop_unclaimed();

  std::shared_ptr<const CopyList> list_;
  std::atomic<Claims> claims_;
  std::atomic<std::size_t> unfinished_;
  std::atomic<SharedRegion::State> found_{SharedRegion::State::open};
};

/// The second thread. It starts on first need.
class CopyThread {
 public:
  CopyThread() = default;
  CopyThread(const CopyThread&) = delete;
  CopyThread& operator=(const CopyThread&) = delete;
  ~CopyThread() { stop(); }

  /// Joins in, if the job is worth it and the caller may use a second core.
  void join(const std::shared_ptr<CopyJob>& job) noexcept;
  void stop() noexcept;

 private:
  void start();
  void run();

  std::mutex mutex_;
  std::condition_variable wake_;
  std::deque<std::shared_ptr<CopyJob>> jobs_;
  std::atomic<bool> wanted_{false};  ///< There are jobs, or it must stop.
  bool stopping_ = false;
  bool tried_ = false;
  std::thread thread_;
};

}  // namespace sennit::memory
