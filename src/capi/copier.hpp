// Large copies to and from mapped regions. Whoever makes progress takes chunks from the front of a job, and
// one more thread takes them from the back, since one core cannot use all of the memory's bandwidth.
#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>

#include "capi/plan.hpp"

namespace sennit::native {

class Job {
 public:
  enum class End : std::uint8_t { front, back };

  explicit Job(std::shared_ptr<const Plan> plan);

  /// Copies one chunk. False if none was left to take.
  bool step(End end);
  [[nodiscard]] bool finished() const { return unfinished_.load(std::memory_order_acquire) == 0; }
  /// The region was closed before the last chunk.
  [[nodiscard]] bool failed() const { return failed_.load(std::memory_order_relaxed); }
  /// When it returns, no thread touches the memory any more.
  void stop();

  [[nodiscard]] const Plan& plan() const { return *plan_; }

 private:
  struct alignas(8) Claims {
    std::uint32_t front;
    std::uint32_t back;
  };

  void drop_unclaimed();

  std::shared_ptr<const Plan> plan_;
  std::atomic<Claims> claims_;
  std::atomic<std::size_t> unfinished_;
  std::atomic<bool> failed_{false};
};

class Copier {
 public:
  Copier() = default;
  Copier(const Copier&) = delete;
  Copier& operator=(const Copier&) = delete;
  ~Copier() { stop(); }

  /// Has the second thread join in, if the job is worth it and the caller may use a second core.
  void offer(const std::shared_ptr<Job>& job);
  void stop() noexcept;

 private:
  void start();
  void run();

  std::mutex mutex_;
  std::condition_variable wake_;
  std::deque<std::shared_ptr<Job>> jobs_;
  std::atomic<bool> wanted_{false};  ///< There are jobs, or it must stop.
  bool stopping_ = false;
  bool tried_ = false;
  std::thread thread_;
};

}  // namespace sennit::native
