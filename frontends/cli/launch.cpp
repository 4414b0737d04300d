#include "cli/launch.hpp"

#include <unistd.h>

#include <algorithm>
#include <array>

#include "base/error.hpp"
#include "base/text.hpp"
#include "cli/setup.hpp"
#include "openmpi/variables.hpp"

namespace sennit::cli {
namespace {

/// A choice that the user may have made already. Theirs stands.
struct Choice {
  const char* name;
  const char* value;
  const char* risk;  ///< What may follow from another value.
};

/// Open MPI 5 would pass the short name on to PMIx, which complains of the folders.
constexpr const char* component_path = "OMPI_MCA_opal_mca_base_component_path";
constexpr const char* messages_bypass = "Open MPI's messages may go around Sennit";

constexpr std::array choices{
    Choice{"OMPI_MCA_pml", openmpi::undecided_pml, messages_bypass},
    // These serve an Open MPI that the component does not fit. Its other way to a provider, pml cm with mtl
    // ofi, is faster but changes what programs compute. Naming the components overrides a parameter file that
    // turns them off, as Debian's does, and makes Open MPI stop rather than fall back if it cannot use them.
    Choice{"OMPI_MCA_mtl", "^ofi",
           "Open MPI may use its mtl ofi, which loses the data of MPI_Mrecv into a strided type"},
    Choice{"OMPI_MCA_btl", openmpi::undecided_btl, messages_bypass},
    Choice{"OMPI_MCA_btl_ofi_mode", "2", "Open MPI may find no way for its messages or its windows"},
    Choice{"OMPI_MCA_opal_common_ofi_provider_include", "sennit", messages_bypass},
    // Open MPI watches the allocator to keep registrations, and ends a program that frees a window's memory
    // before the window. Sennit's registrations pin nothing, so they need not be kept.
    Choice{"OMPI_MCA_memory", "^patcher", "Open MPI may end a program that frees a window's memory early"},
    Choice{"OMPI_MCA_osc", openmpi::undecided_osc, "Open MPI's one-sided traffic may go around Sennit"},
    Choice{"MPIR_CVAR_CH4_NETMOD", "ofi", "MPICH's traffic may go around Sennit"},
    Choice{"I_MPI_FABRICS", "ofi", "Intel MPI's traffic within a host may go around Sennit"},
    Choice{"I_MPI_OFI_PROVIDER", "sennit", "Intel MPI's traffic may go around Sennit"},
};

/// The list `first`, followed by those of `more` that it lacks.
std::string merged(std::vector<std::string> first, const std::vector<std::string>& more, char separator) {
  for (const std::string& entry : more) {
    if (std::ranges::count(first, entry) == 0) first.push_back(entry);
  }
  return join(first, {&separator, 1});
}

bool lists_provider(const std::string& providers) {
  return !providers.starts_with('^') && std::ranges::count(split(lowercase(providers), ','), "sennit") > 0;
}

void choose_provider(Launch& launch, const std::string& folder) {
  if (folder.find(':') != std::string::npos) {
    fail(Errc::unsupported, "libfabric cannot load from {}, as ':' separates its folders. Move Sennit.",
         folder);
  }
  // libfabric reads a leading '@' as "the first of two providers with one name wins".
  const std::string path = variable("FI_PROVIDER_PATH");
  const std::string mark = path.starts_with('@') ? "@" : "";
  launch.variables["FI_PROVIDER_PATH"] = mark + merged({folder}, split(path.substr(mark.size()), ':'), ':');

  // A list that names Sennit was written for it. Any other is a left-over, such as conda's.
  const std::string providers = variable("FI_PROVIDER");
  const bool ours = lists_provider(providers);
  launch.variables["FI_PROVIDER"] = ours ? providers : "sennit";
  if (!ours && !providers.empty()) {
    launch.warnings.push_back(
        fmt::format("FI_PROVIDER={} would hide Sennit, so the command gets FI_PROVIDER=sennit.", providers));
  }
}

void choose_components(Launch& launch) {
  for (const Choice& choice : choices) {
    const std::string theirs = variable(choice.name);
    launch.variables[choice.name] = theirs.empty() ? choice.value : theirs;
    if (const std::string risk = risk_of(choice.name, theirs); !risk.empty()) {
      launch.warnings.push_back(
          fmt::format("{}={} is kept, so {}. Unset it to get {}.", choice.name, theirs, risk, choice.value));
    }
  }
}

void offer_component(Launch& launch) {
  constexpr const char* name = component_path;
  const std::string folder = installed_path("lib/sennit-openmpi");
  // Asked for by its name, it would stop an Open MPI that cannot load it.
  if (std::string& pml = launch.variables["OMPI_MCA_pml"]; pml == "sennit") pml = openmpi::undecided_pml;
  if (access(folder.c_str(), R_OK) != 0) return;
  const std::string theirs = variable(variable(name).empty() ? "OMPI_MCA_mca_base_component_path" : name);
  launch.variables[name] =
      merged({folder}, split(theirs.empty() ? "SYSTEM_DEFAULT:USER_DEFAULT" : theirs, ':'), ':');
}

// MPICH's launcher and Slurm pass the whole environment to other hosts; Open MPI passes only OMPI_* unasked.
// Its documented list, mca_base_env_list, makes 4.1 refuse the user's own -x, so each release gets another.
void forward_variables(Launch& launch) {
  std::vector<std::string> names{"FI_PROVIDER", "FI_PROVIDER_PATH"};
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view assignment(*entry);
    if (assignment.starts_with("FI_")) names.emplace_back(assignment.substr(0, assignment.find('=')));
  }
  constexpr const char* release_4 = "OMPI_MCA_mca_base_env_list_internal";
  launch.variables[release_4] = merged(split(variable(release_4), ';'), names, ';');
  constexpr const char* release_5 = "PMIX_MCA_pmdl_ompi_include_envars";
  launch.variables[release_5] = merged(split(variable(release_5), ','), {"OMPI_*", "OPAL_*", "FI_*"}, ',');
}

}  // namespace

Launch plan_launch(const std::string& provider_folder) {
  Launch launch;
  choose_provider(launch, provider_folder);
  choose_components(launch);
  offer_component(launch);
  forward_variables(launch);
  return launch;
}

std::optional<std::string> ask_open_mpi(const std::string& launcher) {
  const std::filesystem::path program = find_program(launcher);
  const std::filesystem::path info = program.parent_path() / "ompi_info";
  if (program.empty() || access(info.c_str(), X_OK) != 0) return std::nullopt;
  // By the name that it was given, since one program may answer to several.
  if (output_of(shell_quoted(launcher) + " --version").find("open-mpi.org") == std::string::npos)
    return std::nullopt;
  Launch launch;
  offer_component(launch);
  const std::string output =
      output_of(fmt::format("{}=1 {}={} {} --parsable", openmpi::inquiry, component_path,
                            shell_quoted(launch.variables[component_path]), shell_quoted(info)));
  const std::string_view mark = openmpi::verdict;
  for (const std::string& line : split(output, '\n')) {
    if (line.starts_with(mark)) return line.substr(mark.size());
  }
  if (output.find("ompi:version") == std::string::npos) return std::nullopt;
  return openmpi::no_hook;
}

std::string risk_of(const std::string& name, const std::string& value) {
  if (value.empty()) return {};
  if (name == "FI_PROVIDER") return lists_provider(value) ? "" : "libfabric will not offer Sennit";
  if (name == "OMPI_MCA_pml" && (value == "sennit" || value == "ob1")) return {};
  if (name == "OMPI_MCA_pml" && value == "cm")
    return "Open MPI can reach Sennit only by its mtl ofi, which loses data and must be named too";
  const auto* choice = std::ranges::find(choices, name, &Choice::name);
  return choice == choices.end() || value == choice->value ? "" : choice->risk;
}

std::string shell_quoted(const std::string& word) {
  std::string quoted = "'";
  for (const char letter : word) quoted += letter == '\'' ? "'\\''" : std::string(1, letter);
  return quoted + "'";
}

}  // namespace sennit::cli
