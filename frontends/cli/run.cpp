#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <memory>

#include "base/error.hpp"
#include "base/log.hpp"
#include "cli/bypass.hpp"
#include "cli/command.hpp"
#include "cli/launch.hpp"
#include "cli/setup.hpp"

namespace sennit::cli {
namespace {

struct RunOptions {
  bool print_environment = false;
  bool task_prolog = false;
  std::vector<std::string> command;
};

std::string provider_folder() {
  const std::string provider = provider_path();
  if (access(provider.c_str(), R_OK) != 0) {
    fail(Errc::unsupported,
         "cannot read the provider {}: {}. Keep bin/ and lib/ of an installation together; if it was built "
         "without libfabric, install libfabric-dev and build again.",
         provider, std::strerror(errno));
  }
  return provider.substr(0, provider.rfind('/'));
}

/// Becomes the command, so that signals and the exit status are its own. Fails with a shell's statuses.
int execute(std::vector<std::string>& command) {
  std::vector<char*> arguments;
  for (std::string& word : command) arguments.push_back(word.data());
  arguments.push_back(nullptr);
  execvp(arguments[0], arguments.data());
  const int number = errno;
  print_line(fmt::format("cannot run {}: {}. Check the name, PATH and the file's mode.", command[0],
                         std::strerror(number)));
  return number == ENOENT ? 127 : 126;
}

/// Under Slurm the command may run once for each task, and the first speaks for all.
bool speaks() {
  const std::string task = variable("SLURM_PROCID");
  return task.empty() || task == "0";
}

/// Slurm drops a prolog's standard error, and gives the task's output the lines that start with "print".
void tell_through_slurm(const std::string& text) {
  for (const std::string& line : split("sennit: " + text, '\n')) fmt::print("print {}\n", line);
}

/// Slurm takes each line as it stands, so quotes would become part of a value and a newline would end it.
/// Settings are left for the provider to check, since a task may never use it.
void print_task_prolog() try {
  const Launch launch = plan_launch(provider_folder());
  for (const std::string& warning : launch.warnings) {
    if (speaks()) tell_through_slurm("warning: " + warning);
  }
  for (const auto& [name, value] : launch.variables) {
    if (value.find('\n') != std::string::npos)
      fail(Errc::invalid_argument, "{} holds a newline, which a task prolog cannot pass on. Remove it.",
           name);
    fmt::print("export {}={}\n", name, value);
  }
} catch (const Error& error) {
  tell_through_slurm(error.what());
  throw;
}

int run(RunOptions& options) {
  if (options.task_prolog && !options.print_environment)
    fail(Errc::invalid_argument,
         "--task-prolog is a form of --print-env: sennit run --print-env --task-prolog");
  if (options.print_environment != options.command.empty()) {
    fail(Errc::invalid_argument,
         "give either a command or --print-env, as in: sennit run mpirun -n 4 ./program");
  }
  if (!options.command.empty() && options.command[0].starts_with('-')) {
    fail(Errc::invalid_argument,
         "run has no option {}. A launcher's options go after its name, as in: "
         "sennit run mpirun -n 4 ./program",
         options.command[0]);
  }
  if (options.task_prolog) {
    print_task_prolog();
    return 0;
  }
  checked_settings();
  const Launch launch = plan_launch(provider_folder());
  for (const auto& warnings : {launch.warnings, find_bypasses(options.command)}) {
    for (const std::string& warning : warnings) {
      if (speaks()) print_line("warning: " + warning);
    }
  }

  if (options.print_environment) {
    for (const auto& [name, value] : launch.variables)
      fmt::print("export {}={}\n", name, shell_quoted(value));
    return 0;
  }
  for (const auto& [name, value] : launch.variables) {
    if (setenv(name.c_str(), value.c_str(), 1) != 0) throw std::bad_alloc();
  }
  return execute(options.command);
}

}  // namespace

void define_run(Command& command) {
  auto options = std::make_shared<RunOptions>();
  command.flag("--print-env", options->print_environment,
               "Print the variables as shell commands and run nothing");
  command.flag("--task-prolog", options->task_prolog,
               "With --print-env, print them as Slurm's TaskProlog must");
  command.remaining("COMMAND [ARG...]", options->command);
  command.footer(
      "Examples:\n"
      "  sennit run mpirun -n 4 ./program\n"
      "  FI_SENNIT_STATS=1 sennit run ./job.sh\n"
      "  eval \"$(sennit run --print-env)\"");
  command.action([options] { return run(*options); });
}

}  // namespace sennit::cli
