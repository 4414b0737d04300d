// Which releases of NIXL have the interface in abi.hpp. Its own version number does not say: that stayed 1
// while the interface changed.
#pragma once

#include <string>

namespace sennit::nixl {

/// The library that holds the release's number.
constexpr const char* common_library = "libnixl_common.so";

/// The release, such as "1.5.2", of that library; empty if the file does not tell.
std::string release_of(const std::string& library_path);

/// Why the back end cannot serve that release, and the fix; empty if it can.
std::string objection_to(const std::string& release);

}  // namespace sennit::nixl
