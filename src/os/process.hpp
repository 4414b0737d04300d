// Other processes on this host: who they are, and their memory.
#pragma once

#include <sys/types.h>
#include <sys/uio.h>

#include <cstdint>

namespace sennit::os {

/// Names this process's PID namespace; 0 if that cannot be found out.
std::uint64_t pid_namespace() noexcept;
pid_t this_thread() noexcept;

/// False only if the thread is known to be stopped, asleep or a zombie, and so inside no copy.
bool may_be_running(pid_t process, pid_t thread) noexcept;

/// False only if the process is known not to be stopped by a signal or a debugger.
bool may_be_stopped(pid_t process) noexcept;

// Cross-memory attach. The kernel reads `remote` when the call starts. They return the count or -errno.
ssize_t read_process(pid_t process, const iovec& local, const iovec* remote) noexcept;
ssize_t write_process(pid_t process, const iovec& local, const iovec* remote) noexcept;

}  // namespace sennit::os
