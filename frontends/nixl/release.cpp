#include "nixl/release.hpp"

#include <algorithm>
#include <fstream>

namespace sennit::nixl {
namespace {

bool is_release(const std::string& text) {
  return text.size() >= 5 && text.find_first_not_of("0123456789.") == std::string::npos &&
         std::ranges::count(text, '.') == 2 && text.front() != '.' && text.back() != '.';
}

}  // namespace

// NIXL has no call that gives it. It logs it at its start, so it is among the library's strings.
std::string release_of(const std::string& library_path) {
  std::ifstream file(library_path, std::ios::binary);
  std::string release;
  for (std::string text; std::getline(file, text, '\0');) {
    if (!is_release(text) || text == release) continue;
    if (!release.empty()) return {};
    release = text;
  }
  return release;
}

std::string objection_to(const std::string& release) {
  if (release.starts_with("1.4.") || release.starts_with("1.5.")) return {};
  return "the back end SENNIT is for NIXL 1.4 and 1.5, and this is " +
         (release.empty() ? "a NIXL of unknown release" : "NIXL " + release) +
         ". Run pip install 'nixl>=1.4,<1.6', or install a Sennit that supports it.";
}

}  // namespace sennit::nixl
