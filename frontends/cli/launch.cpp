#include "cli/launch.hpp"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <filesystem>
#include <memory>

#include "base/error.hpp"
#include "base/text.hpp"
#include "cli/setup.hpp"

namespace sennit::cli {
namespace {

namespace fs = std::filesystem;

/// A choice that the user may have made already. Theirs stands.
struct Choice {
  const char* name;
  const char* value;
  const char* bypass = nullptr;  ///< What goes around Sennit if theirs differs; null if that is harmless.
};

constexpr std::array choices{
    // Two-sided traffic. Naming the components overrides a parameter file that turns them off, as Debian's
    // does, and makes Open MPI stop rather than fall back if it cannot use them.
    Choice{"OMPI_MCA_pml", "cm", "Open MPI's messages"},
    Choice{"OMPI_MCA_mtl", "ofi", "Open MPI's messages"},
    Choice{"OMPI_MCA_mtl_ofi_provider_include", "sennit", "Open MPI's traffic"},
    // One-sided traffic. Naming a component that a release lacks is an error, so these name the unwanted
    // ones.
    Choice{"OMPI_MCA_osc", "^ucx,portals4", "Open MPI's one-sided traffic"},
    Choice{"OMPI_MCA_btl", "^tcp,sm,vader,smcuda,uct,openib,usnic,ugni,portals4",
           "Open MPI's one-sided traffic"},
    Choice{"MPIR_CVAR_CH4_NETMOD", "ofi", "MPICH's traffic"},
    // Without this, MPICH serves the ranks of one host itself.
    Choice{"MPIR_CVAR_NOLOCAL", "1"},
};

std::vector<std::string> split(const std::string& text, char separator) {
  std::vector<std::string> parts;
  for (std::size_t start = 0; start < text.size();) {
    const std::size_t end = std::min(text.find(separator, start), text.size());
    if (end > start) parts.push_back(text.substr(start, end - start));
    start = end + 1;
  }
  return parts;
}

/// The list `first`, followed by those of `more` that it lacks.
std::string merged(std::vector<std::string> first, const std::vector<std::string>& more, char separator) {
  for (const std::string& entry : more) {
    if (std::ranges::count(first, entry) == 0) first.push_back(entry);
  }
  return join(first, {&separator, 1});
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
  const bool ours =
      !providers.starts_with('^') && std::ranges::count(split(lowercase(providers), ','), "sennit") > 0;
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
    if (!theirs.empty() && theirs != choice.value && choice.bypass != nullptr) {
      launch.warnings.push_back(fmt::format("{}={} is kept, so {} may go around Sennit. Unset it to get {}.",
                                            choice.name, theirs, choice.bypass, choice.value));
    }
  }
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

/// The file that a shell would run for this word, with links followed; empty if there is none.
fs::path find_program(const std::string& word) {
  const bool is_path = word.find('/') != std::string::npos;
  for (const std::string& folder : split(is_path ? "." : variable("PATH"), ':')) {
    std::error_code error;
    fs::path program = fs::canonical(fs::path(folder) / word, error);
    if (!error && access(program.c_str(), X_OK) == 0) return program;
  }
  return {};
}

/// Such as "ch4:ucx ofi"; empty if the program does not say.
std::string mpich_device(const fs::path& mpichversion) {
  const std::string line = shell_quoted(mpichversion) + " --device 2>/dev/null";
  const std::unique_ptr<FILE, int (*)(FILE*)> output(popen(line.c_str(), "r"), pclose);
  std::array<char, 256> text{};
  if (!output || std::fgets(text.data(), text.size(), output.get()) == nullptr) return {};
  const std::string_view answer(text.data());
  return answer.starts_with("MPICH Device:") ? std::string(trim(answer.substr(answer.find(':') + 1))) : "";
}

}  // namespace

Launch plan_launch(const std::string& provider_folder) {
  Launch launch;
  choose_provider(launch, provider_folder);
  choose_components(launch);
  forward_variables(launch);
  return launch;
}

void check_launcher(const std::vector<std::string>& command) {
  for (const std::string& word : command) {
    if (!fs::path(word).filename().string().starts_with("mpi")) continue;
    const fs::path program = find_program(word);
    if (program.filename() != "mpiexec.hydra") continue;
    const std::string device = mpich_device(program.parent_path() / "mpichversion");
    if (!device.empty() && device.find("ofi") == std::string::npos) {
      fail(Errc::unsupported,
           "{} belongs to an MPICH whose device is {}, which cannot load a libfabric provider, so the job "
           "would run without Sennit. Use Open MPI, or an MPICH built with --with-device=ch4:ofi.",
           word, device);
    }
  }
}

std::string shell_quoted(const std::string& word) {
  std::string quoted = "'";
  for (const char letter : word) quoted += letter == '\'' ? "'\\''" : std::string(1, letter);
  return quoted + "'";
}

}  // namespace sennit::cli
