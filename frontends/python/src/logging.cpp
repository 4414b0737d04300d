// The library logs under an endpoint's lock, which a thread that has the GIL may be waiting for. So a line is
// queued, and a thread that lasts only until the queue is empty takes the GIL.
#include "logging.hpp"

#include <pthread.h>

#include <condition_variable>
#include <deque>
#include <thread>

#include "requests.hpp"

namespace sennit::python {
namespace {

constexpr std::size_t most_routine_lines = 4096;

struct Backlog {
  std::mutex mutex;
  std::condition_variable idle;
  std::deque<std::pair<sennit_level, std::string>> lines;
  bool delivering = false;
  bool stopped = false;
};

/// Never destroyed, and replaced in the child of a fork.
Backlog*& backlog() {
  static auto* only = new Backlog;
  return only;
}

void deliver(Backlog& log) {
  for (;;) {
    {
      const nb::gil_scoped_acquire gil;
      flush_log();
    }
    const std::lock_guard lock(log.mutex);
    if (!log.lines.empty()) continue;
    log.delivering = false;
    return log.idle.notify_all();
  }
}

void take_line(sennit_level level, const char* text) try {
  Backlog& log = *backlog();
  const std::lock_guard lock(log.mutex);
  if (log.stopped || (level == SENNIT_INFO && log.lines.size() >= most_routine_lines)) return;
  log.lines.emplace_back(level, text);
  if (log.delivering) return;
  std::thread(deliver, std::ref(log)).detach();
  log.delivering = true;
} catch (const std::exception&) {
  // With no thread to be had, the line waits for the next one, or for a close.
}

/// No thread may ask for the GIL once the interpreter has begun to go. Warnings then go to standard error.
void stop_logging() {
  sennit_set_log(nullptr);
  without_gil([&log = *backlog()] {
    std::unique_lock lock(log.mutex);
    log.stopped = true;
    log.idle.wait(lock, [&] { return !log.delivering; });
    return true;
  });
  flush_log();
}

}  // namespace

void start_logging() {
  // First, so that the hook of the logging module runs after ours.
  nb::module_::import_("sennit._log");
  call("atexit", "register", nb::cpp_function(stop_logging));
  pthread_atfork(nullptr, nullptr, [] { backlog() = new (std::nothrow) Backlog; });
  sennit_set_log(take_line);
}

void flush_log() {
  for (Backlog& log = *backlog();;) {
    std::unique_lock lock(log.mutex);
    if (log.lines.empty()) return;
    const auto [level, text] = std::move(log.lines.front());
    log.lines.pop_front();
    lock.unlock();
    try {
      call("sennit._log", "emit", level == SENNIT_WARNING, text_of(text));
    } catch (nb::python_error& error) {
      error.discard_as_unraisable("the sennit logger");
    }
  }
}

}  // namespace sennit::python
