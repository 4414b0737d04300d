// The only place where the library prints.
#pragma once

#include <string>
#include <string_view>

namespace sennit {

/// Writes "sennit: TEXT" to standard error. Only for output that the user asked for.
void print_line(std::string_view text) noexcept;

/// The program's own log, which takes warnings in place of standard error. Null for none.
using Log = void (*)(bool warns, const char* text);
void set_log(Log log) noexcept;
bool has_log() noexcept;

/// Tells the program's log of a routine event, and standard error too if the user asked for that.
void inform(const char* text, bool print) noexcept;

void warn(const std::string& text) noexcept;
/// Warns of a slow fallback, once a process for each topic.
void warn_once(std::string_view topic, std::string_view text) noexcept;

}  // namespace sennit
