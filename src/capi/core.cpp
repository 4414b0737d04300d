// The life of a core and of its tasks.
#include "capi/core.hpp"

#include "capi/names.hpp"

namespace sennit::native {
namespace {

using namespace std::chrono_literals;
using Kind = Task::Kind;
using Stage = Task::Stage;

constexpr auto interruption_period = 50ms;
constexpr const char* closed_text = "the endpoint is closed";

/// Stands for a refused request when there is no memory left even for that.
Task& exhausted() {
  static Task task(Errc::exhausted);
  return task;
}

runtime::WorkerOptions worker_options(const Options& options, runtime::Assistant& assistant) {
  runtime::WorkerOptions chosen{.settings = Settings::from_environment(),
                                .shared = options.thread_safe,
                                .automatic = options.automatic_progress,
                                .assistant = &assistant};
  for (const auto& [name, value] : options.settings) chosen.settings.set(name, value);
  if (!options.listen.empty()) chosen.chosen = parse_listening_address(options.listen);
  return chosen;
}

[[gnu::noinline]] Error error_of(const Task& task) {
  return {task.error,
          task.extras && !task.extras->reason.empty() ? task.extras->reason : describe(task.error)};
}

}  // namespace

Core::Core(const Options& options)
    : interrupted_(options.interrupted),
      waits_(options.thread_safe),
      worker_(runtime::Worker::open(worker_options(options, *this), *this, regions_)) {
  waits_.add(*worker_);
  const Call call(*this);
  await_query();
}

[[gnu::noinline, gnu::cold]] void Core::fail_as_unusable(const Core* core) {
  if (core == nullptr) fail(Errc::invalid_argument, "this object is empty, or has been moved from");
  fail(Errc::invalid_argument, "this endpoint belongs to the parent process. Open a new one after fork().");
}

[[gnu::noinline, gnu::cold]] void Core::fail_as_closed() { throw Error(Errc::canceled, closed_text); }

[[gnu::noinline, gnu::cold]] void Core::fail_as_refused(Errc answer) {
  if (answer != Errc::again) throw Error(answer, describe(answer));
  fail(answer, "{} requests of this kind are open, which is the limit. Wait for some of them.",
       engine::limit::operations);
}

void Core::close() noexcept {
  if (inherited()) return;
  // A second caller may free buffers as soon as it returns, so it waits for the first.
  const std::lock_guard lock(closing_);
  {
    const runtime::Worker::Post post(*worker_);
    if (std::exchange(closed_, true)) return;
    for (std::uint32_t slot = 0; slot < tasks_.capacity(); ++slot) {
      Task& task = *tasks_.at(slot);
      if (task.core != nullptr && !task.done.load(std::memory_order_relaxed)) abort(task, closed_text);
    }
    while (!open_regions_.empty())
      close_region(*open_regions_.begin()->second, SharedRegion::State::endpoint_closed);
  }
  // No other thread reaches the engine after this.
  waits_.remove(*worker_);
  waits_.interrupt();
  copier_.stop();
  worker_->close();
}

[[gnu::noinline]] bool Core::wait(Timeout timeout, const std::function<bool()>& ready) {
  os::Time now = os::now();
  const os::Time deadline = timeout >= os::never - now ? os::never : now + timeout;
  while (!waits_.wait(interrupted_ ? std::min(deadline, now + interruption_period) : deadline, ready)) {
    now = os::now();
    if (now >= deadline || (interrupted_ && interrupted_())) return false;
  }
  return true;
}

/// Learns of peers that have just died, which polling the links does not tell.
void Core::look_around() {
  const os::Time now = os::now();
  // No process ends, and is known to have ended, in less than this.
  if (now < looked_around_ + 50us) return;
  worker_->check_descriptors();
  worker_->progress();
  looked_around_ = os::now();
}

[[gnu::noinline, gnu::cold]] Request Core::refuse(const Error& error) noexcept {
  Request request;
  request.task_ = new (std::nothrow) Task;
  if (request.task_ == nullptr) {
    request.task_ = &exhausted();
  } else {
    finish(*request.task_, error.code(), error.what());
  }
  return request;
}

void Core::finish(Task& task, Errc error, const char* reason) noexcept {
  task.unlink();
  task.error = error;
  if (reason != nullptr) {
    try {
      task.more().reason = reason;
    } catch (const std::bad_alloc&) {
      // The code's general text will do.
    }
  }
  task.done.store(true, std::memory_order_release);
}

void Core::on_complete(const engine::Completion& completion) {
  if (completion.cookie != for_task || completion.error != Errc::ok) [[unlikely]]
    return on_other_completion(completion);
  Task& task = *static_cast<Task*>(completion.context);
  if (task.receives()) {
    task.size = completion.size;
    task.tag = completion.tag;
    hold(task, completion.peer);
  } else if (task.kind == Kind::transfer && task.stage == Stage::posted) {
    return on_moved(task);
  }
  task.error = Errc::ok;
  task.done.store(true, std::memory_order_release);
}

[[gnu::noinline]] void Core::on_other_completion(const engine::Completion& completion) {
  switch (completion.cookie) {
    case for_task: {
      Task& task = *static_cast<Task*>(completion.context);
      if (completion.error != Errc::truncated) {
        const bool closing = closed_ && completion.error == Errc::canceled;
        return finish(task, completion.error, closing ? closed_text : completion.reason);
      }
      const std::string reason =
          fmt::format("a message of {} bytes with the tag {} was cut to fit a buffer of {}",
                      completion.size + completion.overflow, completion.tag, completion.size);
      return finish(task, completion.error, reason.c_str());
    }
    case for_peek:
      peeked_ = completion;
      if (completion.error != Errc::ok && completion.error != Errc::no_message)
        finish(*static_cast<Task*>(completion.context), completion.error, completion.reason);
      return;
    case for_query:
      // A later version may send a longer query, and is then told so.
      if (completion.size == sizeof query_) runtime::Worker::hold(*(asker_ = completion.peer));
      query_ended_ = wanted = true;
      return;
    default:
      return;
  }
}

/// Does what a completion called for, now that the engine may be called.
bool Core::assist() {
  if (closed_) return wanted = false;
  bool worked = query_ended_ || !copying_.empty() || !moved_.empty();
  if (query_ended_) answer_query();
  if (!copying_.empty()) advance_copies();
  while (Task* task = moved_.pop_front()) send_notice(*task);
  const std::uint64_t arrivals = worker_->engine().arrivals();
  if (std::exchange(arrivals_seen_, arrivals) != arrivals)
    seeking_.for_each([&](Task& task) { worked |= seek(task); });
  wanted = query_ended_ || !copying_.empty() || !moved_.empty() || !seeking_.empty();
  return worked;
}

[[gnu::noinline]] void Core::abort(Task& task, const char* reason) {
  if (task.stage == Stage::copying) task.extras->job->stop();
  try {
    worker_->engine().abort(task.id);
  } catch (...) {
    // The engine could not keep the bytes that it has promised, so the connection cannot go on.
    if (task.peer != nullptr) worker_->engine().end(task.peer->actual(), current_error());
  }
  if (!task.done.load(std::memory_order_relaxed)) finish(task, Errc::canceled, reason);
}

void Core::cancel(Task& task) {
  const runtime::Worker::Post post(*worker_);
  if (task.done.load(std::memory_order_relaxed)) return;
  if (task.stage == Stage::notifying || (task.stage == Stage::posted && task.kind != Kind::transfer)) {
    worker_->engine().cancel(task.id);
  } else {
    abort(task, nullptr);
  }
}

void Core::release(Task& task) noexcept {
  if (task.kind == Kind::notification && task.core != nullptr && !inherited() && pass_on(task)) [[unlikely]]
    return release([] {});
  if (!task.done.load(std::memory_order_acquire) && !inherited()) [[unlikely]] {
    const runtime::Worker::Post post(*worker_);
    if (!task.done.load(std::memory_order_relaxed)) abort(task, nullptr);
  }
  release([&] { recycle(task); });
}

[[gnu::noinline, gnu::flatten]] bool Core::wait(Task& task, Timeout timeout) {
  // An answer from this host comes within a few polls, so those go without a clock.
  if (timeout >= 1ms && task.kind != Kind::notification) {
    const runtime::Worker::Entry entry(*worker_);
    for (unsigned polls = 0; polls < 128 && !closed_ && !worker_->lock().wanted(); ++polls) {
      worker_->progress();
      if (task.done.load(std::memory_order_relaxed)) return true;
    }
  }
  return wait(timeout, [&] { return is_done(task); });
}

/// Filled in place, since a copy would load in wide words what was just stored in narrow ones.
Result<Status> Core::status_of(Task& task) {
  Result<Status> result(std::in_place);
  Status& status = result.value();
  status.size = task.size;
  status.tag = task.tag;
  status.value = task.value;
  if (task.receives()) {
    if (task.extras) status.data = task.extras->data;
    const runtime::Worker::Entry entry(*worker_);
    share(*task.peer, status.source);
    task.shown = true;
  }
  return result;
}

}  // namespace sennit::native

namespace sennit {

[[gnu::flatten]] Result<Status> Request::wait_for_task(Timeout timeout) noexcept {
  try {
    if (task_->core == nullptr) return native::error_of(*task_);
    native::Core& core = native::Core::usable(task_->core);
    if (!core.is_done(*task_) && !core.wait(*task_, timeout))
      return Error(Errc::timed_out, "the request is not done yet. It stays open: wait again, or cancel it.");
    if (task_->error != Errc::ok) [[unlikely]]
      return native::error_of(*task_);
    return core.status_of(*task_);
  } catch (...) {
    return current_error();
  }
}

bool Request::task_done() const noexcept {
  return task_->core == nullptr || task_->core->inherited() || task_->core->is_done(*task_);
}

bool Request::refused() const noexcept { return task_ != nullptr && task_->core == nullptr; }

void Request::cancel() noexcept {
  if (task_ == nullptr || task_->core == nullptr || task_->core->inherited()) return;
  try {
    task_->core->cancel(*task_);
  } catch (const std::exception&) {
    // Without memory to tell the peer with, the request goes on, as one that is too late to cancel does.
  }
}

[[gnu::flatten]] void Request::release() noexcept {
  if (task_->core != nullptr) [[likely]] {
    task_->core->release(*task_);
  } else if (task_ != &native::exhausted()) {
    delete task_;
  }
}

}  // namespace sennit
