#pragma once

#include <pthread.h>

#include <functional>
#include <optional>

namespace sennit::os {

/// A thread of the library's own. It takes none of the program's signals, and its stack has a usual size
/// whatever `ulimit -s` says. If it is not joined, it runs on by itself.
class Thread {
 public:
  Thread() = default;
  Thread(const Thread&) = delete;
  Thread& operator=(const Thread&) = delete;
  ~Thread();

  /// The name has at most 15 characters. The body must not throw.
  void start(const char* name, std::function<void()> body);
  /// Does nothing unless it was started.
  void join() noexcept;

 private:
  std::optional<pthread_t> handle_;
};

/// Whether another thread has taken this one's core since its last call.
bool was_displaced() noexcept;

}  // namespace sennit::os
