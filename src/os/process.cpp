#include "os/process.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <charconv>
#include <cstdio>
#include <cstdlib>
#include <string_view>

#include "os/descriptor.hpp"

namespace sennit::os {
namespace {

using Text = std::array<char, 256>;

/// The start of one of a thread's files in /proc; empty if it cannot be read.
std::string_view read_about(pid_t process, pid_t thread, const char* name, Text& text) noexcept {
  text = {};
  // A /proc that was mounted for another PID namespace describes other processes under these numbers.
  if (readlink("/proc/self", text.data(), text.size() - 1) <= 0 ||
      std::strtol(text.data(), nullptr, 10) != getpid()) {
    return {};
  }
  std::snprintf(text.data(), text.size(), "/proc/%d/task/%d/%s", process, thread, name);
  const int file = open(text.data(), O_RDONLY | O_CLOEXEC);
  if (file < 0) return {};
  const ssize_t size = read(file, text.data(), text.size());
  close(file);
  return {text.data(), size > 0 ? static_cast<std::size_t>(size) : 0};
}

/// The letter that /proc shows, or '?'.
char state_of_thread(pid_t process, pid_t thread) noexcept {
  Text text;
  // The state follows the thread's name, which is in parentheses and may contain some.
  const std::string_view line = read_about(process, thread, "stat", text);
  const std::size_t end = line.rfind(") ");
  if (end == std::string_view::npos || end + 2 >= line.size()) return '?';
  return line[end + 2];
}

}  // namespace

std::uint64_t pid_namespace() noexcept {
  struct stat status {};
  return stat("/proc/self/ns/pid", &status) == 0 ? status.st_ino : 0;
}

pid_t this_thread() noexcept {
  static thread_local std::pair<std::uint32_t, pid_t> known;
  if (known.second == 0 || known.first != fork_generation())
    known = {fork_generation(), static_cast<pid_t>(syscall(SYS_gettid))};
  return known.second;
}

Whereabouts whereabouts_of(pid_t process, pid_t thread) noexcept {
  const char state = state_of_thread(process, thread);
  if (state == 'R' || state == '?') return Whereabouts::running;
  if (state != 'S' && state != 'D') return Whereabouts::outside;
  Text text;
  // A container's freezer holds it on its way out of the call.
  const std::string_view place = read_about(process, thread, "wchan", text);
  if (place == "do_freezer_trap" || place == "get_signal" || place == "__refrigerator")
    return Whereabouts::outside;
  if (state == 'D') return place.size() > 1 ? Whereabouts::blocked : Whereabouts::running;
  const std::string_view call = read_about(process, thread, "syscall", text);
  if (call.empty() || call.starts_with("running")) return Whereabouts::running;
  long number = -1;
  std::from_chars(call.data(), call.data() + call.size(), number);
  return number == SYS_process_vm_readv || number == SYS_process_vm_writev ? Whereabouts::blocked
                                                                           : Whereabouts::outside;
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
