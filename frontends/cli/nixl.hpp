// The installations of NIXL that `sennit nixl` changes and `sennit doctor` looks at.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace sennit::cli {

/// A folder in which a NIXL looks for back ends.
struct NixlFolder {
  std::filesystem::path path;
  std::optional<std::string> release;  ///< None if it is not beside a NIXL; empty if that does not tell.

  [[nodiscard]] std::string text() const;
  /// Why Sennit cannot serve this NIXL, and the fix; empty if it can, or if only loading it will tell.
  [[nodiscard]] std::string objection() const;
  /// Whether it has the back end of this installation of Sennit.
  [[nodiscard]] bool has_sennit() const;
};

/// Those of the packages that $SENNIT_PYTHON or python3 can import. If NIXL_PLUGIN_DIR is set, it is the only
/// one, as it is for NIXL.
std::vector<NixlFolder> find_nixl();

}  // namespace sennit::cli
