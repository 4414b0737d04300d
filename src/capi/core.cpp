#include "capi/core.hpp"

#include "capi/names.hpp"
#include "capi/requests.hpp"

namespace sennit::capi {
namespace {

using namespace std::chrono_literals;

constexpr auto interruption_period = 50ms;

runtime::WorkerOptions worker_options(const sennit_options& options) {
  if (options.flags > (SENNIT_THREAD_SAFE | SENNIT_MANUAL_PROGRESS))
    fail(Errc::unsupported, "the options' flags {:#x} are not all known to this release", options.flags);
  runtime::WorkerOptions chosen{.settings = Settings::from_environment(),
                                .shared = (options.flags & SENNIT_THREAD_SAFE) != 0,
                                .automatic = (options.flags & SENNIT_MANUAL_PROGRESS) == 0,
                                .name = options.name == nullptr ? "" : options.name,
                                .features = options.features};
  for (const char* const* pair = options.settings; pair != nullptr && pair[0] != nullptr; pair += 2) {
    if (pair[1] == nullptr) fail(Errc::invalid_argument, "the setting {} has no value", pair[0]);
    chosen.settings.set(pair[0], pair[1]);
  }
  if (options.listen != nullptr && *options.listen != 0)
    chosen.chosen = parse_listening_address(options.listen, chosen.settings);
  return chosen;
}

}  // namespace

Core::Core(const sennit_options& options)
    : waits((options.flags & SENNIT_THREAD_SAFE) != 0),
      worker_(runtime::Worker::open(worker_options(options), completions, regions.table())),
      address_(worker_->address().text()),
      interrupted_(options.interrupted),
      free_context_(options.free_context),
      context_(options.context),
      receives(*worker_, completions, (options.flags & SENNIT_THREAD_SAFE) != 0) {
  waits.add(*worker_);
  const runtime::Worker::Entry entry(*worker_);
  engine().operations().raise_limits();
  engine().receiver().keeps_cut_messages = true;
  usual_ = !engine().locates();
}

[[gnu::noinline]] void Core::destroy() {
  if (free_context_ != nullptr) free_context_(context_);
  delete static_cast<sennit_endpoint*>(this);
}

[[gnu::noinline, gnu::cold]] void Core::fail_as_closed() { throw Error(Errc::canceled, closed_text); }

void accept(Errc answer) {
  if (answer != Errc::ok) throw Error(answer, describe(answer));
}

void Core::close() noexcept {
  if (inherited()) return;
  // A second caller may free buffers as soon as it returns, so it waits for the first.
  const std::lock_guard lock(closing_);
  {
    const runtime::Worker::Post post(*worker_);
    if (std::exchange(closed_, true)) return;
    usual_ = false;
    receives.close();
    completions.cancellation = closed_text;
    events.close();
    regions.close_all(*worker_);
    engine().stop(engine::Engine::Reports::go_on);
  }
  waits.remove(*worker_);
  waits.interrupt();
  worker_->close();
  waits.interrupt();
}

[[gnu::noinline]] bool Core::wait(sennit_timeout timeout, const std::function<bool()>& ready) {
  check_not_inherited();
  Callbacks callbacks(*this);
  os::Time now = os::now();
  const std::chrono::nanoseconds time(std::max<sennit_timeout>(timeout, 0));
  const os::Time deadline = time >= os::never - now ? os::never : now + time;
  const auto look = [&] {
    do {
      callbacks.run();
      if (ready()) return true;
    } while (receives.unsettled());
    return false;
  };
  while (
      !waits.wait(interrupted_ != nullptr ? std::min(deadline, now + interruption_period) : deadline, look)) {
    now = os::now();
    if (now >= deadline || (interrupted_ != nullptr && interrupted_(context_) != 0)) return false;
  }
  return true;
}

[[gnu::noinline]] void Core::check_peers() {
  if (closed_) return;
  worker_->check_descriptors();
  worker_->progress();
  looked_around_ = ticks();
}

}  // namespace sennit::capi

using namespace sennit;
using namespace sennit::capi;

sennit_status sennit_open(const sennit_options* options, sennit_endpoint** endpoint) {
  return guarded([&] {
    given(endpoint, "place for the endpoint") = nullptr;
    *endpoint =
        new sennit_endpoint(options == nullptr ? sennit_options{} : understood(options, "sennit_options"));
  });
}

void sennit_close(sennit_endpoint* endpoint) {
  if (endpoint != nullptr) endpoint->close();
}

void sennit_endpoint_free(sennit_endpoint* endpoint) {
  sennit_close(endpoint);
  if (endpoint != nullptr) endpoint->release([] {});
}

const char* sennit_address(const sennit_endpoint* endpoint) {
  return endpoint == nullptr ? "" : endpoint->address();
}

uint16_t sennit_port(const sennit_endpoint* endpoint) {
  return endpoint == nullptr ? 0 : endpoint->worker().address().port;
}

int sennit_progress(sennit_endpoint* endpoint) {
  bool worked = false;
  guarded([&] {
    worked = given(endpoint, "endpoint").progress();
    worked |= Callbacks(*endpoint).run();
  });
  return worked ? 1 : 0;
}

void sennit_set_manual_progress(sennit_endpoint* endpoint, int manual) {
  if (endpoint != nullptr && !endpoint->inherited()) endpoint->worker().set_automatic(manual == 0);
}

sennit_status sennit_descriptor(sennit_endpoint* endpoint, int* descriptor) {
  return guarded([&] {
    given(endpoint, "endpoint").check_not_inherited();
    given(descriptor, "place for the descriptor") = endpoint->waits.descriptor();
  });
}

int sennit_arm(sennit_endpoint* endpoint) {
  bool armed = false;
  guarded([&] {
    armed = !given(endpoint, "endpoint").inherited() && endpoint->waits.try_arm() &&
            !endpoint->receives.unsettled() && !endpoint->completions.any(Completions::callbacks) &&
            !endpoint->completions.any(Completions::queue);
  });
  return armed ? 1 : 0;
}
