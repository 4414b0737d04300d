// What every subcommand needs to know of this installation and its environment.
#pragma once

#include <filesystem>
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

/// The file that a shell would run for this word, with links followed; empty if there is none.
std::filesystem::path find_program(const std::string& word);

/// What a shell command prints on its standard output.
std::string output_of(const std::string& command);

/// The parts that are not empty.
std::vector<std::string> split(const std::string& text, char separator);

}  // namespace sennit::cli
