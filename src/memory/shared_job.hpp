// Large copies in chunks. Whoever makes progress takes chunks from the front of a job, and one more thread
// takes them from the back, since one core cannot use all of the memory's bandwidth.
#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>
#include <thread>

namespace sennit::memory {

class SharedJob {
 public:
  enum class End : std::uint8_t { front, back };

  virtual ~SharedJob() = default;

  /// Tries to copy one chunk. False if there is none that it can take.
  virtual bool step(End end) = 0;
  /// Takes a step at the front. True once the job has ended.
  bool advance();
  /// When it returns, no thread touches the memory any more.
  void stop();
  [[nodiscard]] std::size_t unfinished() const { return unfinished_.load(std::memory_order_acquire); }

 protected:
  /// The chunks that nobody has taken.
  struct alignas(8) Claims {
    std::uint32_t front;
    std::uint32_t back;

    [[nodiscard]] bool empty() const { return front == back; }
    [[nodiscard]] std::uint32_t next(End end) const { return end == End::front ? front : back - 1; }
  };

  /// Before the first step.
  void set_chunks(std::size_t count);
  [[nodiscard]] Claims unclaimed() const { return claims_.load(); }
  /// Takes `seen.next(end)`. False if another thread has taken a chunk since.
  bool claim(Claims seen, End end);
  /// Ends a chunk that was claimed. If it failed, so do those that were not.
  void finish(bool succeeded);

 private:
  void drop_unclaimed();

  std::atomic<Claims> claims_{};
  std::atomic<std::size_t> unfinished_{0};
};

/// The second thread. It starts on first need.
class CopyThread {
 public:
  CopyThread() = default;
  CopyThread(const CopyThread&) = delete;
  CopyThread& operator=(const CopyThread&) = delete;
  ~CopyThread() { stop(); }

  /// Joins in, if the caller may use a second core and a transfer of `size` bytes is worth it.
  void join(const std::shared_ptr<SharedJob>& job, std::size_t size) noexcept;
  void stop() noexcept;
  [[nodiscard]] bool may_help() const { return !tried_ || thread_.joinable(); }

 private:
  void start();
  void keep_off_this_core();
  void run();

  std::mutex mutex_;
  std::condition_variable wake_;
  std::deque<std::shared_ptr<SharedJob>> jobs_;
  std::atomic<bool> wanted_{false};  ///< There are jobs, or it must stop.
  bool stopping_ = false;
  bool tried_ = false;
  int avoided_core_ = -1;
  std::thread thread_;
};

}  // namespace sennit::memory
