// Set-up and other rare paths throw Error, and each front end catches it at its boundary.
// The path of a message throws nothing: it returns or completes with an Errc.
#pragma once

#include <fmt/core.h>

#include <utility>

#include "sennit/error.hpp"

namespace sennit {

constexpr Errc last_errc = Errc::address_in_use;

/// The general text for a code, used where nothing more specific is known.
const char* describe(Errc code) noexcept;

template <typename... Arguments>
Error make_error(Errc code, fmt::format_string<Arguments...> format, Arguments&&... arguments) {
  return {code, fmt::format(format, std::forward<Arguments>(arguments)...)};
}

template <typename... Arguments>
[[noreturn, gnu::cold, gnu::noinline]] void fail(Errc code, fmt::format_string<Arguments...> format,
                                                 Arguments&&... arguments) {
  throw make_error(code, format, std::forward<Arguments>(arguments)...);
}

/// Sets aside memory that current_error() frees when there is no other, so that the failure can be reported.
void reserve_memory_for_errors() noexcept;

/// Inside a catch block: the exception in flight, as an Error.
[[gnu::cold, gnu::noinline]] Error current_error() noexcept;

}  // namespace sennit
