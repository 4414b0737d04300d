// The environment that makes libfabric and each MPI choose Sennit.
//
// It is all variables and no flags, and serves every MPI at once, because the command may be a script that
// starts a launcher which we never see.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

namespace sennit::cli {

struct Launch {
  std::map<std::string, std::string> variables;  ///< To be set on top of this process's environment.
  std::vector<std::string> warnings;
};

Launch plan_launch(const std::string& provider_folder);

/// Whether Sennit's component `fits` this launcher's Open MPI, or why not. Nothing if it has no Open MPI.
std::optional<std::string> ask_open_mpi(const std::string& launcher);

/// What may follow if a job gets this value for the variable; empty if it is ours, or harmless.
std::string risk_of(const std::string& name, const std::string& value);

/// The word as a POSIX shell must be given it.
std::string shell_quoted(const std::string& word);

}  // namespace sennit::cli
