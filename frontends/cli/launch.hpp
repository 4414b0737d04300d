// The environment that makes libfabric and each MPI choose Sennit.
//
// It is all variables and no flags, and serves every MPI at once, because the command may be a script that
// starts a launcher which we never see.
#pragma once

#include <map>
#include <string>
#include <vector>

namespace sennit::cli {

struct Launch {
  std::map<std::string, std::string> variables;  ///< To be set on top of this process's environment.
  std::vector<std::string> warnings;
};

Launch plan_launch(const std::string& provider_folder);

/// Throws if a word of the command is the launcher of an MPICH that was built without libfabric.
void check_launcher(const std::vector<std::string>& command);

/// The word as a POSIX shell must be given it.
std::string shell_quoted(const std::string& word);

}  // namespace sennit::cli
