#include "base/log.hpp"

#include <unistd.h>
#include <atomic>
#include <cstdio>
#include <mutex>
#include <set>
#include <string>

namespace sennit {
namespace {

std::atomic<Log> program_log{nullptr};

}  // namespace

void set_log(Log log) noexcept { program_log = log; }

bool has_log() noexcept { return program_log.load() != nullptr; }

void print_line(std::string_view text) noexcept {
  // One write a line, so that lines from several processes do not mix. fprintf may write every 128 bytes.
  dprintf(STDERR_FILENO, "sennit: %.*s\n", static_cast<int>(text.size()), text.data());
}

void inform(const char* text, bool print) noexcept {
  if (print) print_line(text);
  if (const Log log = program_log) log(false, text);
}

void warn(const std::string& text) noexcept {
  if (const Log log = program_log) return log(true, text.c_str());
  dprintf(STDERR_FILENO, "sennit: warning: %s\n", text.c_str());
}

void warn_once(std::string_view topic, std::string_view text) noexcept try {
  static std::mutex mutex;
  static std::set<std::string> warned;
  const std::lock_guard lock(mutex);
  if (warned.emplace(topic).second) warn(std::string(text));
} catch (const std::exception&) {
  // With no memory left the warning is dropped; the transfer that it is about goes on.
}

}  // namespace sennit
