// Tells from a command line whether a job, or a part of it, will go around Sennit.
#pragma once

#include <string>
#include <vector>

namespace sennit::cli {

/// A sentence for each cause that can be seen before the job starts, with its fix. Throws if the launcher is
/// that of an MPICH which was built without libfabric.
std::vector<std::string> find_bypasses(const std::vector<std::string>& command);

}  // namespace sennit::cli
