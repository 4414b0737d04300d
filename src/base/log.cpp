#include "base/log.hpp"

#include <cstdio>
#include <mutex>
#include <set>
#include <string>

namespace sennit {

void print_line(std::string_view text) noexcept {
  // One call a line, so that lines from several processes do not mix.
  (void)std::fprintf(stderr, "sennit: %.*s\n", static_cast<int>(text.size()), text.data());
}

void warn_once(std::string_view topic, std::string_view text) noexcept try {
  static std::mutex mutex;
  static std::set<std::string> warned;
  const std::lock_guard lock(mutex);
  if (warned.emplace(topic).second) print_line("warning: " + std::string(text));
} catch (const std::exception&) {
  // With no memory left the warning is dropped; the transfer that it is about goes on.
}

}  // namespace sennit
