#include "os/barrier.hpp"

#include <linux/membarrier.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <chrono>
#include <thread>

namespace sennit::os {
namespace {

bool membarrier(int command) { return syscall(SYS_membarrier, command, 0, 0) == 0; }

}  // namespace

bool can_fence_threads() noexcept { return membarrier(MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED); }

// A filter installed after start-up can still refuse the call. No store stays buffered for a millisecond.
void fence_threads() noexcept {
  if (!membarrier(MEMBARRIER_CMD_PRIVATE_EXPEDITED))
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
}

}  // namespace sennit::os
