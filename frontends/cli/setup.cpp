#include "cli/setup.hpp"

#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <memory>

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

std::filesystem::path find_program(const std::string& word) {
  const bool is_path = word.find('/') != std::string::npos;
  for (const std::string& folder : split(is_path ? "." : variable("PATH"), ':')) {
    std::error_code error;
    std::filesystem::path program = std::filesystem::canonical(std::filesystem::path(folder) / word, error);
    if (!error && std::filesystem::is_regular_file(program, error) && access(program.c_str(), X_OK) == 0)
      return program;
  }
  return {};
}

std::string output_of(const std::string& command) {
  const std::unique_ptr<FILE, int (*)(FILE*)> output(popen((command + " 2>/dev/null").c_str(), "r"), pclose);
  std::string text;
  for (int letter = 0; output && (letter = std::fgetc(output.get())) != EOF;)
    text += static_cast<char>(letter);
  return text;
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
