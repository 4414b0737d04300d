// The subcommands of `sennit`. To add one: write its file, declare it here, and list it in main.cpp.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

namespace sennit::cli {

/// What a subcommand declares about itself. It keeps the parser, which is slow to compile, in main.cpp.
/// The variables must outlive the parse, so let the action own them through a shared_ptr.
class Command {
 public:
  virtual void flag(const std::string& name, bool& value, const std::string& help) = 0;

  // A name without dashes is a positional argument. The value that the variable holds is the default.
  virtual void option(const std::string& name, std::string& value, const std::string& help) = 0;
  virtual void option(const std::string& name, std::uint64_t& value, const std::string& help) = 0;

  /// Takes every word from the first that is not one of this subcommand's options.
  virtual void remaining(const std::string& name, std::vector<std::string>& words) = 0;

  /// Text for the end of --help, such as examples.
  virtual void footer(const std::string& text) = 0;

  /// What to do after the parse. It returns the exit status; an exception is printed and gives failure.
  virtual void action(std::function<int()> run) = 0;

 protected:
  ~Command() = default;
};

constexpr int exit_failure = 1;
constexpr int exit_usage = 2;  ///< A bad command line or setting: Errc::invalid_argument.

void define_run(Command& command);
void define_doctor(Command& command);
void define_info(Command& command);
void define_bench(Command& command);
void define_nixl(Command& command);

}  // namespace sennit::cli
