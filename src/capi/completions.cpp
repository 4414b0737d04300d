#include "capi/completions.hpp"

namespace sennit::capi {

void Completions::finish(sennit_request& request, Errc error, const char* reason) noexcept {
  Task& task = task_of(request);
  request.status = static_cast<sennit_status>(error);
  if (error != Errc::ok && error != Errc::canceled && error != Errc::no_message && error <= last_errc)
    ++tally_.failures[static_cast<std::size_t>(error)];
  if (error == Errc::canceled && cancellation != nullptr) reason = cancellation;
  if (reason != nullptr) {
    // Without memory, the code's general text will do.
    const std::size_t size = std::strlen(reason) + 1;
    task.reason.reset(new (std::nothrow) char[size]);
    if (task.reason) std::memcpy(task.reason.get(), reason, size);
    task.plain = false;
  }
  publish(request);
}

[[gnu::noinline]] void Completions::publish_timed(sennit_request& request) noexcept {
  Task& task = task_of(request);
  task.end_time = std::chrono::nanoseconds(os::now().time_since_epoch()).count();
  const bool lines_up = reports(request);
  task.state.store(Task::State::done, std::memory_order_release);
  if (lines_up) line_up(request);
}

void Completions::on_peer(engine::Peer& peer) {
  if (peer.state() == engine::Peer::State::connected) {
    ++tally_.peers_met;
  } else if (!runtime::Record::of(peer).link.empty()) {
    const bool in_order =
        cancellation != nullptr || peer.said_goodbye() || peer.failure()->code() == Errc::canceled;
    tally_.peers_lost += in_order ? 0 : 1;
  }
  events_.on_peer(peer);
}

[[gnu::noinline]] void Completions::line_up(sennit_request& request) noexcept {
  Task& task = task_of(request);
  const Line line = request.callback != nullptr ? callbacks : queue;
  if (!task.linked()) lines_[line].push_back(task);
  any_[line].store(true, std::memory_order_relaxed);
}

void Completions::on_received(const engine::Operation& receive, engine::Peer& peer, std::size_t size,
                              std::uint64_t sequence, bool has_data) noexcept {
  sennit_request& request = *static_cast<sennit_request*>(receive.context);
  request.status = SENNIT_OK;
  request.size = size;
  request.tag = receive.pattern.tag;
  request.value = 0;
  if (has_data) [[unlikely]]
    request.value = receive.data;
  task_of(request).sequence = sequence;
  hold(request, &peer);
  publish(request);
}

void Completions::on_complete(const engine::Completion& completion) {
  sennit_request& request = *static_cast<sennit_request*>(completion.context);
  if (completion.error != Errc::ok || task_of(request).gets_message()) return on_other_completion(completion);
  succeed(request, completion.size);
}

[[gnu::noinline]] void Completions::on_other_completion(const engine::Completion& completion) {
  sennit_request& request = *static_cast<sennit_request*>(completion.context);
  Task& task = task_of(request);
  if (task.directed || completion.sequence != 0) hold(request, completion.peer);
  if (task.state.load(std::memory_order_relaxed) == Task::State::parked) return;
  request.size = completion.size;
  task.sequence = completion.sequence;
  if (completion.sequence != 0) {
    request.tag = completion.tag;
    request.value = completion.has_data ? completion.data : 0;
  }
  if (completion.bytes != nullptr) {
    if (completion.overflow == 0) {
      request.data = completion.bytes->release();
    } else {
      task.uncut.reset(new (std::nothrow)
                           Task::Uncut{std::move(*completion.bytes), completion.size + completion.overflow});
    }
    task.plain = false;
  }
  if (completion.overflow == 0) return finish(request, completion.error, completion.reason);
  std::array<char, 128> reason{};
  fmt::format_to_n(reason.data(), reason.size() - 1,
                   "a message of {} bytes with the tag {} was cut to fit a buffer of {}",
                   completion.size + completion.overflow, completion.tag, completion.size);
  finish(request, completion.error, reason.data());
}

}  // namespace sennit::capi
