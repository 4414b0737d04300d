#include "os/process.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <string_view>

#include "os/descriptor.hpp"

namespace sennit::os {
namespace {

/// The letter that /proc shows, or '?'.
char state_of_thread(pid_t process, pid_t thread) noexcept {
  std::array<char, 256> text{};
  // A /proc that was mounted for another PID namespace describes other processes under these numbers.
  if (readlink("/proc/self", text.data(), text.size() - 1) <= 0 ||
      std::strtol(text.data(), nullptr, 10) != getpid()) {
    return '?';
  }
  std::snprintf(text.data(), text.size(), "/proc/%d/task/%d/stat", process, thread);
  const int file = open(text.data(), O_RDONLY | O_CLOEXEC);
  if (file < 0) return '?';
  const ssize_t size = read(file, text.data(), text.size());
  close(file);
  // The state follows the thread's name, which is in parentheses and may contain some.
  const std::string_view line(text.data(), size > 0 ? static_cast<std::size_t>(size) : 0);
  const std::size_t end = line.rfind(") ");
  if (end == std::string_view::npos || end + 2 >= line.size()) return '?';
  return line[end + 2];
}

}  // namespace

std::uint64_t pid_namespace() noexcept {
  struct stat status {};
  return stat("/proc/self/ns/pid", &status) == 0 ? status.st_ino : 0;
}

pid_t this_thread() noexcept { return static_cast<pid_t>(syscall(SYS_gettid)); }

bool may_be_running(pid_t process, pid_t thread) noexcept {
  return std::string_view("?RD").find(state_of_thread(process, thread)) != std::string_view::npos;
}

bool may_be_stopped(pid_t process) noexcept {
  return std::string_view("?Tt").find(state_of_thread(process, process)) != std::string_view::npos;
}

ssize_t copy_across(Copying direction, pid_t process, std::span<const iovec> local,
                    std::span<const iovec> remote) noexcept {
  const ssize_t count = (direction == Copying::read ? process_vm_readv : process_vm_writev)(
      process, local.data(), local.size(), remote.data(), remote.size(), 0);
  return count < 0 ? -errno : count;
}

}  // namespace sennit::os
