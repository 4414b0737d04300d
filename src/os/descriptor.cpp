#include "os/descriptor.hpp"

#include <fcntl.h>
#include <pthread.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <mutex>
#include <system_error>
#include <vector>

namespace sennit::os {
namespace {

/// The file that one of our numbers stood for when we took it.
struct Owned {
  std::uint32_t serial = 0;  ///< 0 if the number is not ours.
  dev_t device = 0;
  ino_t inode = 0;

  [[nodiscard]] bool is_open_as(int number) const {
    struct stat status {};
    return serial != 0 && fstat(number, &status) == 0 && status.st_dev == device && status.st_ino == inode;
  }
};

std::mutex registry_mutex;
std::uint32_t serials = 0;
std::atomic<std::uint32_t> generation{0};

void disown_in_child();

// By number. It is never destroyed, since descriptors may outlive static objects.
std::vector<Owned>& registry() {
  alignas(std::vector<Owned>) static std::byte storage[sizeof(std::vector<Owned>)];
  static auto* owned = [] {
    pthread_atfork([] { registry_mutex.lock(); }, [] { registry_mutex.unlock(); }, disown_in_child);
    return new (storage) std::vector<Owned>;
  }();
  return *owned;
}

// Each number is left on a harmless file, in case an inherited object still writes to it, and is ours no
// more.
void disown_in_child() {
  generation.fetch_add(1, std::memory_order_relaxed);
  int placeholder = -1;
  int number = -1;
  for (Owned& owned : registry()) {
    if (!std::exchange(owned, {}).is_open_as(++number)) continue;
    close(number);
    const int source = placeholder >= 0 ? placeholder : ::open("/", O_PATH | O_CLOEXEC);
    if (source != number) dup3(source, number, O_CLOEXEC);
    if (source != number && source != placeholder) close(source);
    placeholder = number;
  }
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

Error descriptors_were_closed() {
  return {
      Errc::system,
      "the program has closed this endpoint's file descriptors. Open endpoints after closing descriptors, as "
      "when becoming a daemon."};
}

std::uint64_t descriptor_limit() noexcept {
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  return limit.rlim_cur;
}

void require_file_size(std::string_view action, std::uint64_t size) {
  rlimit limit{};
  if (getrlimit(RLIMIT_FSIZE, &limit) != 0 || size <= limit.rlim_cur) return;
  fail(Errc::exhausted,
       "cannot {}: it takes {} bytes, and the limit RLIMIT_FSIZE is {}; raise it with ulimit -f.", action,
       size, limit.rlim_cur);
}

std::uint32_t fork_generation() noexcept { return generation.load(std::memory_order_relaxed); }

Descriptor::ForkBarrier::ForkBarrier() {
  registry();
  registry_mutex.lock();
}

Descriptor::ForkBarrier::~ForkBarrier() { registry_mutex.unlock(); }

Descriptor::Descriptor(int number) : number_(number) {
  if (number >= 0 && number <= STDERR_FILENO) {
    number_ = fcntl(number, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
    close(number);
    if (number_ < 0) errno = EMFILE;
  }
  if (number_ < 0) return;
  const auto index = static_cast<std::size_t>(number_);
  try {
    if (index >= registry().size()) registry().resize(2 * index + 1);
  } catch (...) {
    close(number_);
    throw;
  }
  struct stat status {};
  fstat(number_, &status);
  serial_ = serials = serials % UINT32_MAX + 1;
  registry()[index] = {serial_, status.st_dev, status.st_ino};
}

bool Descriptor::intact() const noexcept {
  if (number_ < 0) return false;
  Owned owned;
  {
    const ForkBarrier barrier;
    owned = registry()[static_cast<std::size_t>(number_)];
  }
  return owned.serial == serial_ && owned.is_open_as(number_);
}

void Descriptor::reset() noexcept {
  if (number_ < 0) return;
  const int saved = errno;
  const ForkBarrier barrier;
  Owned& owned = registry()[static_cast<std::size_t>(number_)];
  if (owned.serial == serial_ && std::exchange(owned, {}).is_open_as(number_)) close(number_);
  number_ = -1;
  errno = saved;
}

}  // namespace sennit::os
