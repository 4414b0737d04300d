// What every subcommand needs to know of this installation and its environment.
#pragma once

#include <string>
#include <vector>

#include "base/settings.hpp"

namespace sennit::cli {

/// Where a part of this installation is, or would be: beside this program's folder, wherever that was moved.
std::string installed_path(const std::string& part);
std::string provider_path();

/// The settings in the environment. Throws if a value is bad or a FI_SENNIT_* variable is no setting.
Settings checked_settings();

/// The variable's value; empty if it is not set.
std::string variable(const std::string& name);

/// The parts that are not empty.
std::vector<std::string> split(const std::string& text, char separator);

}  // namespace sennit::cli
