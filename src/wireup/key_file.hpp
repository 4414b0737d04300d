#pragma once

#include <string>

#include "base/settings.hpp"
#include "wire/greeting.hpp"

namespace sennit::wireup {

std::string key_file_path(const Settings& settings);

/// Reads the user's key, and makes it on first use. Throws if the file is damaged or others can read it.
wire::Key load_key(const Settings& settings);

/// Reads the text of a key file. `path` is for the error.
wire::Key parse_key(std::string_view text, const std::string& path);

}  // namespace sennit::wireup
