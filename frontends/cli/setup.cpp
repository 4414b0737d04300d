#include "cli/setup.hpp"

#include <algorithm>
#include <cstdlib>
#include <filesystem>

#include "base/error.hpp"
#include "base/text.hpp"

namespace sennit::cli {

std::string installed_path(const std::string& part) {
  return std::filesystem::read_symlink("/proc/self/exe").parent_path().parent_path() / part;
}

std::string provider_path() { return installed_path("lib/libfabric/libsennit-fi.so"); }

Settings checked_settings() {
  const std::vector<std::string> misspelt = misspelt_variables();
  if (!misspelt.empty()) throw Error(Errc::invalid_argument, join(misspelt, "\nsennit: "));
  return Settings::from_environment();
}

std::string variable(const std::string& name) {
  const char* value = std::getenv(name.c_str());
  return value == nullptr ? "" : value;
}

std::vector<std::string> split(const std::string& text, char separator) {
  std::vector<std::string> parts;
  for (std::size_t start = 0; start < text.size();) {
    const std::size_t end = std::min(text.find(separator, start), text.size());
    if (end > start) parts.push_back(text.substr(start, end - start));
    start = end + 1;
  }
  return parts;
}

}  // namespace sennit::cli
