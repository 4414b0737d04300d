// The only place where the library prints.
#pragma once

#include <string_view>

namespace sennit {

/// Writes "sennit: TEXT" to standard error. Only for output that the user asked for.
void print_line(std::string_view text) noexcept;

/// Warns of a slow fallback, once a process for each topic.
void warn_once(std::string_view topic, std::string_view text) noexcept;

}  // namespace sennit
