#include "memory/gpu/host_check.hpp"

#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <cstdint>
#include <fstream>
#include <sstream>
#include <string>

namespace sennit::memory {
namespace {

/// UINTPTR_MAX if /proc does not say.
std::uintptr_t heap_start() noexcept try {
  constexpr int start_brk = 47;  // The field's number in proc(5). The second is a name in parentheses.
  std::string text;
  std::getline(std::ifstream("/proc/self/stat"), text, '\0');
  std::istringstream fields(text.substr(text.rfind(')') + 1));
  for (int field = 3; field < start_brk; ++field) fields >> text;
  std::uintptr_t start = 0;
  return fields >> start && start != 0 ? start : UINTPTR_MAX;
} catch (const std::exception&) {
  return UINTPTR_MAX;
}

}  // namespace

bool in_heap(const void* address) noexcept {
  static const std::uintptr_t start = heap_start();
  const auto number = reinterpret_cast<std::uintptr_t>(address);
  const auto end = reinterpret_cast<std::uintptr_t>(sbrk(0));
  return number >= start && number < end && end != UINTPTR_MAX;
}

// The kernel reads the new signal mask before it refuses the unknown action, so nothing changes. Unlike
// process_vm_readv, no sandbox forbids this call.
bool readable(const void* address) noexcept {
  constexpr std::uintptr_t mask_size = 8;
  const std::uintptr_t word = reinterpret_cast<std::uintptr_t>(address) & ~(mask_size - 1);
  return word != 0 && (syscall(SYS_rt_sigprocmask, -1, word, nullptr, mask_size) == 0 || errno != EFAULT);
}

bool lately_readable(const void* address) noexcept {
  static std::array<std::atomic<std::uintptr_t>, 1024> pages{};
  const std::uintptr_t page = reinterpret_cast<std::uintptr_t>(address) / 4096 + 1;
  std::atomic<std::uintptr_t>& known = pages[page % pages.size()];
  if (known.load(std::memory_order_relaxed) == page) return true;
  if (!readable(address)) return false;
  known.store(page, std::memory_order_relaxed);
  return true;
}

}  // namespace sennit::memory
