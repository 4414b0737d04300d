// `sennit nixl`: puts a link to the back end beside NIXL's own, so that those stay in use.
#include "cli/nixl.hpp"

#include <algorithm>
#include <memory>

#include "base/error.hpp"
#include "base/log.hpp"
#include "cli/command.hpp"
#include "cli/launch.hpp"
#include "cli/setup.hpp"
#include "nixl/release.hpp"

namespace sennit::cli {
namespace {

namespace fs = std::filesystem;

constexpr const char* plugin_name = "libplugin_SENNIT.so";

fs::path own_plugin() { return fs::path(installed_path("lib/nixl")) / plugin_name; }

std::string python() {
  const std::string chosen = variable("SENNIT_PYTHON");
  return chosen.empty() ? "python3" : chosen;
}

/// Empty if there is no such Python.
std::vector<std::string> import_path() {
  return split(output_of(shell_quoted(python()) + R"( -c 'import sys; print(*sys.path, sep="\n")')"), '\n');
}

NixlFolder folder_at(const fs::path& path) {
  const fs::path library = path / ".." / nixl::common_library;
  if (std::error_code unseen; !fs::exists(library, unseen)) return {path, std::nullopt};
  return {path, nixl::release_of(library)};
}

[[noreturn]] void fail_to_change(const fs::path& link, const std::error_code& error) {
  fail(Errc::system, "cannot change {}: {}. Run this as the user who installed NIXL.", link.string(),
       error.message());
}

/// False if there was none. A real file is an installation's own, since NIXL_PLUGIN_DIR may name its folder.
bool remove_link(const fs::path& link) {
  std::error_code error;
  if (!fs::is_symlink(link, error)) return false;
  const bool removed = fs::remove(link, error);
  if (error) fail_to_change(link, error);
  return removed;
}

int install_back_end() {
  if (!fs::exists(own_plugin()))
    fail(Errc::unsupported, "{} is missing. Keep bin/ and lib/ of an installation together.",
         own_plugin().string());
  const std::vector<NixlFolder> folders = find_nixl();
  if (folders.empty()) {
    fail(Errc::unsupported,
         "{} has no NIXL. Run pip install nixl, or name another Python in SENNIT_PYTHON, or the plugins "
         "folder "
         "of your own build in NIXL_PLUGIN_DIR.",
         python());
  }
  int status = 0;
  for (const NixlFolder& folder : folders) {
    if (const std::string objection = folder.objection(); !objection.empty()) {
      print_line(fmt::format("{}: {}", folder.path.string(), objection));
      status = exit_failure;
      continue;
    }
    if (const fs::path link = folder.path / plugin_name; !folder.has_sennit()) {
      remove_link(link);
      std::error_code error;
      fs::create_symlink(own_plugin(), link, error);
      if (error == std::errc::file_exists) {
        fail(Errc::system,
             "{} is no link, and may be another Sennit's. Delete it, or change NIXL_PLUGIN_DIR.",
             link.string());
      }
      if (error) fail_to_change(link, error);
    }
    fmt::print("{} has the back end SENNIT.\n", folder.text());
  }
  return status;
}

int remove_back_end() {
  bool any = false;
  for (const NixlFolder& folder : find_nixl()) {
    if (!remove_link(folder.path / plugin_name)) continue;
    fmt::print("{} no longer has the back end SENNIT.\n", folder.text());
    any = true;
  }
  if (!any) fmt::print("There was nothing to remove.\n");
  return 0;
}

}  // namespace

std::string NixlFolder::text() const {
  return fmt::format("NIXL{} ({})", release && !release->empty() ? " " + *release : "", path.string());
}

std::string NixlFolder::objection() const { return release ? nixl::objection_to(*release) : ""; }

bool NixlFolder::has_sennit() const {
  std::error_code unseen;
  return fs::equivalent(path / plugin_name, own_plugin(), unseen);
}

std::vector<NixlFolder> find_nixl() {
  if (const std::string chosen = variable("NIXL_PLUGIN_DIR"); !chosen.empty()) return {folder_at(chosen)};
  std::vector<NixlFolder> found;
  for (const std::string& packages : import_path()) {
    std::error_code unreadable;
    // There is a package for each release of CUDA, and PyTorch's release picks one.
    for (const fs::path& entry : fs::directory_iterator(packages, unreadable)) {
      const std::string name = entry.filename();
      if (name.starts_with(".nixl") && fs::exists(entry / nixl::common_library, unreadable))
        found.push_back(folder_at(entry / "plugins"));
    }
  }
  std::ranges::sort(found, {}, &NixlFolder::path);
  return found;
}

void define_nixl(Command& command) {
  auto action = std::make_shared<std::string>();
  command.option("action", *action, "install or remove");
  command.footer(
      "It changes the NIXL packages of $SENNIT_PYTHON, or else of the Python that has Sennit, or of "
      "python3.\n"
      "If NIXL_PLUGIN_DIR is set, it changes that folder instead.");
  command.action([action] {
    if (*action == "install") return install_back_end();
    if (*action == "remove") return remove_back_end();
    fail(Errc::invalid_argument, "say what to do: sennit nixl install, or sennit nixl remove");
  });
}

}  // namespace sennit::cli
