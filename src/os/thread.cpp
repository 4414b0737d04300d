#include "os/thread.hpp"

#include <sys/resource.h>

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <memory>
#include <utility>

#include "base/bytes.hpp"
#include "base/error.hpp"

namespace sennit::os {
namespace {

struct Work {
  const char* name;
  std::function<void()> body;
};

void* run_work(void* argument) {
  const std::unique_ptr<Work> work(static_cast<Work*>(argument));
  pthread_setname_np(pthread_self(), work->name);
  work->body();
  return nullptr;
}

int create_thread(pthread_t& handle, Work& work) {
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  std::size_t stack = 0;
  pthread_attr_getstacksize(&attributes, &stack);
  pthread_attr_setstacksize(&attributes, std::clamp<std::size_t>(stack, MiB, 8 * MiB));
  const int number = pthread_create(&handle, &attributes, run_work, &work);
  pthread_attr_destroy(&attributes);
  // The program's thread-local variables are put on the stack, and may need a larger one.
  return number == EINVAL ? pthread_create(&handle, nullptr, run_work, &work) : number;
}

}  // namespace

Thread::~Thread() {
  if (handle_) pthread_detach(*handle_);
}

void Thread::start(const char* name, std::function<void()> body) {
  auto work = std::make_unique<Work>(Work{name, std::move(body)});
  sigset_t all;
  sigset_t before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  pthread_t handle{};
  const int number = create_thread(handle, *work);
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  if (number != 0)
    fail(Errc::exhausted, "cannot start a thread. Raise RLIMIT_NPROC (ulimit -u) or RLIMIT_AS (ulimit -v).");
  handle_ = handle;
  [[maybe_unused]] const Work* owned_by_thread = work.release();
}

void Thread::join() noexcept {
  if (handle_) pthread_join(*handle_, nullptr);
  handle_.reset();
}

bool was_displaced() noexcept {
  static thread_local long before = 0;
  rusage usage{};
  return getrusage(RUSAGE_THREAD, &usage) != 0 || std::exchange(before, usage.ru_nivcsw) != usage.ru_nivcsw;
}

}  // namespace sennit::os
