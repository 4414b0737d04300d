// Other processes on this host: who they are, and their memory.
#pragma once

#include <sys/types.h>
#include <sys/uio.h>

#include <cstdint>
#include <span>

namespace sennit::os {

/// Names this process's PID namespace; 0 if that cannot be found out.
std::uint64_t pid_namespace() noexcept;
pid_t this_thread() noexcept;

enum class Whereabouts : std::uint8_t {
  outside,  ///< Stopped, frozen, a zombie, or asleep for another reason.
  running,  ///< Or nothing can be found out.
  blocked,  ///< The kernel is in the middle of its copy, and waits for a page.
};
/// Where a thread is that has announced a cross-memory copy.
Whereabouts whereabouts_of(pid_t process, pid_t thread) noexcept;

/// False only if the process is known not to be stopped by a signal or a debugger.
bool may_be_stopped(pid_t process) noexcept;

// Cross-memory attach. The kernel reads `remote` when the call starts. They return the count or -errno.
enum class Copying : std::uint8_t { read, write };
ssize_t copy_across(Copying direction, pid_t process, std::span<const iovec> local,
                    std::span<const iovec> remote) noexcept;
inline ssize_t read_process(pid_t process, const iovec& local, const iovec* remote) noexcept {
  return copy_across(Copying::read, process, {&local, 1}, {remote, 1});
}
inline ssize_t write_process(pid_t process, const iovec& local, const iovec* remote) noexcept {
  return copy_across(Copying::write, process, {&local, 1}, {remote, 1});
}

}  // namespace sennit::os
