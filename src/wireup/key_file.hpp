#pragma once

#include <string>

#include "base/settings.hpp"
#include "wire/greeting.hpp"

namespace sennit::wireup {

std::string key_file_path(const Settings& settings);

/// Reads the user's key. Throws if the file is missing or damaged, or if the wrong users can open it.
wire::Key load_key(const Settings& settings);
/// For a listener, which makes the key if there is none. A new key could never get a dialer in.
wire::Key load_or_create_key(const Settings& settings);

/// Reads the text of a key file. `path` is for the error.
wire::Key parse_key(std::string_view text, const std::string& path);

}  // namespace sennit::wireup
