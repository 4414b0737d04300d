#include "cli/bypass.hpp"

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <span>

#include "base/error.hpp"
#include "base/text.hpp"
#include "cli/launch.hpp"
#include "cli/setup.hpp"

namespace sennit::cli {
namespace {

namespace fs = std::filesystem;

/// The command from one of its words to its end.
using Words = std::span<const std::string>;

bool is_one_of(std::string_view word, std::initializer_list<std::string_view> choices) {
  return std::ranges::count(choices, word) > 0;
}

/// Launchers take their flags with one dash or two.
std::string with_one_dash(const std::string& word) { return word.substr(word.starts_with("--") ? 1 : 0); }

/// Such as "ch4:ucx ofi"; empty if the program does not say.
std::string mpich_device(const fs::path& mpichversion) {
  const std::string output = output_of(shell_quoted(mpichversion) + " --device");
  const std::string_view answer = std::string_view(output).substr(0, output.find('\n'));
  return answer.starts_with("MPICH Device:") ? std::string(trim(answer.substr(answer.find(':') + 1))) : "";
}

std::string by_mpich(Words words) {
  if (!fs::path(words[0]).filename().string().starts_with("mpi")) return {};
  const fs::path program = find_program(words[0]);
  if (program.filename() != "mpiexec.hydra") return {};
  const std::string device = mpich_device(program.parent_path() / "mpichversion");
  if (device.empty()) return {};
  if (device.find("ofi") == std::string::npos) {
    fail(Errc::unsupported,
         "{} belongs to an MPICH whose device is {}, which cannot load a libfabric provider, so the job "
         "would run without Sennit. Use Open MPI, or an MPICH built with --with-device=ch4:ofi.",
         words[0], device);
  }
  constexpr const char* choice = "MPIR_CVAR_NOLOCAL";
  const auto chooses = [&](const std::string& word) { return word.starts_with(choice); };
  if (!variable(choice).empty() || std::ranges::any_of(words, chooses)) return {};
  return "MPICH carries the traffic within each host itself, and Sennit that between hosts. "
         "MPIR_CVAR_NOLOCAL=1 gives Sennit both, but makes every local rank 0; =0 ends this warning.";
}

/// A program names its libraries near its start.
std::string by_openshmem(Words words) {
  std::ifstream file(find_program(words[0]), std::ios::binary);
  if (!file) return {};
  std::string start(std::size_t{1} << 20, 0);
  file.read(start.data(), static_cast<std::streamsize>(start.size()));
  constexpr std::string_view library = "liboshmem.so.";
  const std::size_t at = start.find(library);
  const bool linked = at != std::string::npos && start[at + library.size()] != 0;  // A version follows.
  const bool launcher = is_one_of(fs::path(words[0]).filename().string(), {"oshrun", "shmemrun"});
  if (!start.starts_with("\177ELF") || (!launcher && !linked)) return {};
  return "Open MPI's OpenSHMEM uses UCX and no libfabric provider, so its calls will go around Sennit.";
}

/// Whether a later `sennit run` sets the variables again, whatever the launcher passes on.
bool wraps_each_task(Words words) {
  return std::ranges::adjacent_find(words, [](const std::string& program, const std::string& next) {
           return fs::path(program).filename() == "sennit" && next == "run";
         }) != words.end();
}

std::string by_slurm(Words words) {
  const std::string program = fs::path(words[0]).filename();
  if (!is_one_of(program, {"srun", "sbatch"}) || wraps_each_task(words)) return {};
  std::string source = program == "srun" ? "SLURM_EXPORT_ENV" : "SBATCH_EXPORT";
  if (program == "srun" && !variable("SRUN_EXPORT_ENV").empty()) source = "SRUN_EXPORT_ENV";
  std::string exported = variable(source);
  for (std::size_t i = 1; i < words.size(); ++i) {
    const bool joined = words[i].starts_with("--export=");
    if (!joined && (words[i] != "--export" || i + 1 == words.size())) continue;
    exported = joined ? words[i].substr(words[i].find('=') + 1) : words[i + 1];
    source = "--export";
  }
  if (exported.empty() || std::ranges::count(split(uppercase(exported), ','), "ALL") > 0) return {};
  return fmt::format(
      "{}={} keeps Sennit's variables from the job, so it will go around Sennit. Use --export=ALL, or start "
      "each task as in: srun sennit run ./program",
      source, exported);
}

std::string by_hydra(Words words) {
  if (!is_one_of(with_one_dash(words[0]), {"-genvnone", "-envnone", "-genvlist", "-envlist"})) return {};
  if (wraps_each_task(words)) return {};
  return fmt::format(
      "{} keeps Sennit's variables from the ranks, so they may go around Sennit. Leave it out, or start each "
      "rank as in: mpiexec sennit run ./program",
      words[0]);
}

/// A launcher's flags win over the environment.
std::string by_override(Words words) {
  const std::string flag = with_one_dash(words[0]);
  std::string name = words[0].substr(0, words[0].find('='));
  std::string value = words[0].substr(std::min(name.size() + 1, words[0].size()));
  std::size_t length = 1;
  if (words.size() >= 3 && is_one_of(flag, {"-mca", "-gmca", "-omca", "-gomca", "-env", "-genv"})) {
    name = (flag.ends_with("mca") ? "OMPI_MCA_" : "") + words[1];
    value = words[2];
    length = 3;
  }
  const std::string risk = risk_of(name, value);
  if (risk.empty()) return {};
  return fmt::format("the command has {}, so {}. Leave that out to get Sennit's choice.",
                     join(words.first(length), " "), risk);
}

}  // namespace

std::vector<std::string> find_bypasses(const std::vector<std::string>& command) {
  std::vector<std::string> sentences;
  for (Words words = command; !words.empty(); words = words.subspan(1)) {
    for (const auto find : {by_mpich, by_openshmem, by_slurm, by_hydra, by_override}) {
      std::string sentence = find(words);
      if (!sentence.empty() && std::ranges::count(sentences, sentence) == 0)
        sentences.push_back(std::move(sentence));
    }
  }
  return sentences;
}

}  // namespace sennit::cli
