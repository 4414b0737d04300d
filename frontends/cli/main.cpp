#include <CLI/CLI.hpp>
#include <algorithm>
#include <array>
#include <cstdio>

#include "base/error.hpp"
#include "base/log.hpp"
#include "cli/command.hpp"

namespace sennit::cli {
namespace {

struct Subcommand {
  const char* name;
  const char* summary;
  void (*define)(Command&);
};

constexpr std::array subcommands{
    Subcommand{"run", "Run an MPI job or another libfabric program over Sennit", define_run},
    Subcommand{"doctor", "Try each link and kind of memory, and say what to fix", define_doctor},
    Subcommand{"info", "Show the links, limits and settings on this host", define_info},
    Subcommand{"bench", "Measure latency, rate, bandwidth and scatter, on one host or between two",
               define_bench},
    Subcommand{"nixl", "Give NIXL the back end SENNIT, or take it away", define_nixl},
};

/// Names the words that the parser passes through in a subcommand's usage line.
class UsageWithWords final : public CLI::Formatter {
 public:
  explicit UsageWithWords(std::string words) : words_(std::move(words)) {}

  std::string make_usage(const CLI::App* app, std::string name) const override {
    std::string usage = Formatter::make_usage(app, std::move(name));
    return usage.insert(usage.find_last_not_of('\n') + 1, " " + words_);
  }

 private:
  std::string words_;
};

class ParsedCommand final : public Command {
 public:
  ParsedCommand(CLI::App& parser, int& status) : parser_(parser), status_(status) {}

  void flag(const std::string& name, bool& value, const std::string& help) override {
    parser_.add_flag(name, value, help);
  }

  void option(const std::string& name, std::string& value, const std::string& help) override {
    parser_.add_option(name, value, help)->capture_default_str();
  }

  void option(const std::string& name, std::uint64_t& value, const std::string& help) override {
    parser_.add_option(name, value, help)->capture_default_str();
  }

  void remaining(const std::string& name, std::vector<std::string>& words) override {
    parser_.prefix_command()->formatter(std::make_shared<UsageWithWords>(name));
    parser_.parse_complete_callback([&parser = parser_, &words] { words = parser.remaining(); });
  }

  void footer(const std::string& text) override { parser_.footer(text); }

  void action(std::function<int()> run) override {
    parser_.final_callback([&status = status_, run = std::move(run)] { status = run(); });
  }

 private:
  CLI::App& parser_;
  int& status_;
};

int parse_and_run(int count, char** arguments) {
  CLI::App parser("Sennit moves data between processes: any memory, any peer, one endpoint.", "sennit");
  parser.set_version_flag("--version", "sennit " SENNIT_VERSION);
  parser.require_subcommand(0, 1);
  int status = 0;
  for (const Subcommand& subcommand : subcommands) {
    ParsedCommand command(*parser.add_subcommand(subcommand.name, subcommand.summary), status);
    subcommand.define(command);
  }
  // The parser takes the words last first. It would end a subcommand at the "--" of `run -- COMMAND`.
  std::vector<std::string> words(arguments + std::min(count, 1), arguments + count);
  if (words.size() > 1 && words[0] == "run" && words[1] == "--") words.erase(words.begin() + 1);
  std::reverse(words.begin(), words.end());
  try {
    parser.parse(words);
  } catch (const CLI::ParseError& error) {
    return parser.exit(error) == 0 ? 0 : exit_usage;
  }
  if (parser.get_subcommands().empty()) {
    (void)std::fputs(parser.help().c_str(), stderr);
    return exit_usage;
  }
  if (std::fflush(stdout) != 0) fail(Errc::system, "cannot write to standard output");
  return status;
}

}  // namespace
}  // namespace sennit::cli

int main(int count, char** arguments) {
  using namespace sennit;
  try {
    return cli::parse_and_run(count, arguments);
  } catch (...) {
    const Error error = current_error();
    print_line(error.what());
    return error.code() == Errc::invalid_argument ? cli::exit_usage : cli::exit_failure;
  }
}
