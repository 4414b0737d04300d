// The one file that any Open MPI may load, before it reads which components to use. It refers to nothing of
// Open MPI's, finds a build of the component that fits, and only then asks for it.
#include <dlfcn.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <set>
#include <string>

#include "openmpi/config.hpp"
#include "openmpi/variables.hpp"

// These need the configuration.
#include <opal/constants.h>
#include <opal/mca/mca.h>

namespace sennit::openmpi {
namespace {

namespace fs = std::filesystem;

std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

template <typename Symbol>
Symbol* find(const char* name, void* library = RTLD_DEFAULT) {
  return reinterpret_cast<Symbol*>(dlsym(library, name));
}

/// "5.0" for "5.0.7".
std::string series_of(const std::string& release) {
  return release.substr(0, release.find('.', release.find('.') + 1));
}

/// Shows Open MPI the build in this folder. Returns why it cannot, or nothing.
std::string offer(const fs::path& folder) {
  void* library = dlopen((folder / "mca_pml_sennit.so").c_str(), RTLD_NOW);
  // NOLINTNEXTLINE(concurrency-mt-unsafe): each thread has its own.
  if (library == nullptr) return dlerror();
  auto* mismatch = find<const char*()>("sennit_openmpi_mismatch", library);
  auto* add = find<int(const char*)>("mca_base_component_repository_add");
  if (mismatch == nullptr || add == nullptr) return "it cannot be shown further components";
  if (const char* reason = mismatch()) return reason;
  add(folder.c_str());
  return {};
}

std::string offer_a_build() {
  // Python loads Open MPI for its own module alone.
  dlopen("libmpi.so.40", RTLD_NOW | RTLD_NOLOAD | RTLD_GLOBAL);
  const char* release = find<const char>("ompi_version_string");
  Dl_info self{};
  if (release == nullptr || dladdr(reinterpret_cast<void*>(&offer_a_build), &self) == 0)
    return "this Open MPI does not tell its release";
  std::set<fs::path> builds;
  for (const fs::directory_entry& entry : fs::directory_iterator(fs::path(self.dli_fname).parent_path())) {
    if (series_of(entry.path().filename()) == series_of(release)) builds.insert(entry.path());
  }
  std::string reason = std::string("Sennit has no component for Open MPI ") + release;
  for (const fs::path& build : builds) {
    const std::string obstacle = offer(build);
    if (obstacle.empty()) return {};
    reason = std::string("Open MPI ") + release + " does not fit Sennit's component for " +
             build.filename().string() + " (" + obstacle + ")";
  }
  return reason;
}

/// Fault tolerance sends its own messages through a BTL.
bool may_be_tolerant() {
  const bool* enabled = find<const bool>("ompi_ftmpi_enabled");
  return enabled != nullptr && (*enabled || !variable("OMPI_MCA_mpi_ft_enable").empty());
}

void choose() {
  if (!variable(inquiry).empty()) {
    const std::string reason = offer_a_build();
    std::printf("%s%s\n", verdict, reason.empty() ? fits : reason.c_str());
    return;
  }
  const std::string pml = variable("OMPI_MCA_pml");
  if (pml != undecided_pml && pml != "sennit") return;
  const std::string reason = offer_a_build();
  setenv("OMPI_MCA_pml", reason.empty() ? "sennit" : "ob1", 1);
  if (!reason.empty()) {
    if (const std::string rank = variable("PMIX_RANK"); !rank.empty() && rank != "0") return;
    dprintf(STDERR_FILENO, "sennit: %s, %s. %s\n", reason.c_str(), consequence, mismatch_fix);
  } else if (const std::string osc = variable("OMPI_MCA_osc"); osc.empty() || osc == undecided_osc) {
    setenv("OMPI_MCA_osc", "sennit,sm", 1);
    if (variable("OMPI_MCA_btl") == undecided_btl && !may_be_tolerant()) setenv("OMPI_MCA_btl", "self", 1);
  }
}

/// Its work is done once it has been asked for its parameters.
int on_register() noexcept {
  try {
    choose();
  } catch (const std::exception&) {
    // The variables still choose the provider, which says so.
  }
  return OPAL_ERR_NOT_AVAILABLE;
}

}  // namespace
}  // namespace sennit::openmpi

extern "C" [[gnu::visibility("default")]] const mca_base_component_t mca_hook_sennit_component{
    .mca_major_version = 2,
    .mca_minor_version = 1,
    .mca_project_name = "ompi",
    .mca_type_name = "hook",
    .mca_type_major_version = 1,
    .mca_component_name = "sennit",
    .mca_register_component_params = sennit::openmpi::on_register};
