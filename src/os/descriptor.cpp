#include "os/descriptor.hpp"

#include <fcntl.h>
#include <pthread.h>
#include <sys/resource.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <mutex>
#include <system_error>
#include <vector>

namespace sennit::os {
namespace {

std::mutex registry_mutex;
std::atomic<std::uint32_t> generation{0};

void disown_in_child();

// Which descriptor numbers are ours. It is never destroyed, since descriptors may outlive static objects.
std::vector<bool>& registry() {
  alignas(std::vector<bool>) static std::byte storage[sizeof(std::vector<bool>)];
  static auto* owned = [] {
    pthread_atfork([] { registry_mutex.lock(); }, [] { registry_mutex.unlock(); }, disown_in_child);
    return new (storage) std::vector<bool>;
  }();
  return *owned;
}

// Each number stays taken, by a harmless file, so that an inherited Descriptor never closes someone else's.
void disown_in_child() {
  generation.fetch_add(1, std::memory_order_relaxed);
  const std::vector<bool>& owned = registry();
  int placeholder = -1;
  for (int number = 0; static_cast<std::size_t>(number) < owned.size(); ++number) {
    if (!owned[static_cast<std::size_t>(number)]) continue;
    close(number);
    if (placeholder < 0) placeholder = ::open("/", O_PATH | O_CLOEXEC);
    if (placeholder != number) dup3(placeholder, number, O_CLOEXEC);
  }
  const auto index = static_cast<std::size_t>(placeholder);
  if (placeholder >= 0 && (index >= owned.size() || !owned[index])) close(placeholder);
  registry_mutex.unlock();
}

}  // namespace

Error system_error(std::string_view action, int number) {
  const std::string cause = fmt::format("cannot {}: {}", action, std::generic_category().message(number));
  switch (number) {
    case EMFILE:
    case ETOOMANYREFS:
      return make_error(Errc::exhausted, "{}. The limit RLIMIT_NOFILE is {}; raise it with ulimit -n.", cause,
                        descriptor_limit());
    case ENFILE:
      return make_error(Errc::exhausted, "{}. Raise the system's limit fs.file-max.", cause);
    case ENOMEM:
    case ENOBUFS:
      return make_error(Errc::exhausted,
                        "{}. Raise RLIMIT_AS (ulimit -v), vm.max_map_count or the container's memory limit.",
                        cause);
    case EADDRINUSE:
      return make_error(Errc::address_in_use, "{}. Choose another port, or widen FI_SENNIT_PORT_RANGE.",
                        cause);
    default:
      return {Errc::system, cause};
  }
}

void throw_errno(std::string_view action) { throw system_error(action, errno); }

std::uint64_t descriptor_limit() noexcept {
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  return limit.rlim_cur;
}

std::uint32_t fork_generation() noexcept { return generation.load(std::memory_order_relaxed); }

Descriptor::ForkBarrier::ForkBarrier() {
  registry();
  registry_mutex.lock();
}

Descriptor::ForkBarrier::~ForkBarrier() { registry_mutex.unlock(); }

Descriptor::Descriptor(int number) : number_(number) {
  if (number < 0) return;
  const auto index = static_cast<std::size_t>(number);
  try {
    if (index >= registry().size()) registry().resize(2 * index + 1);
  } catch (...) {
    close(number);
    throw;
  }
  registry()[index] = true;
}

void Descriptor::reset() noexcept {
  if (number_ < 0) return;
  const int saved = errno;
  const ForkBarrier barrier;
  registry()[static_cast<std::size_t>(number_)] = false;
  close(std::exchange(number_, -1));
  errno = saved;
}

}  // namespace sennit::os
