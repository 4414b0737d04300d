// Reads values as people type them. A parser gives nothing if the text is not such a value.
#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace sennit {

std::string lowercase(std::string_view text);
std::string uppercase(std::string_view text);

/// Without surrounding white space, and without a pair of quotes that a shell left in.
std::string_view trim(std::string_view text);

/// The words between commas, semicolons and white space.
std::vector<std::string> split_list(std::string_view text);
std::string join(std::span<const std::string> words, std::string_view separator);

std::optional<std::uint64_t> parse_count(std::string_view text);
/// "65536", "64k", "64 KiB", "1.5M". Every unit is a power of 1024.
std::optional<std::uint64_t> parse_size(std::string_view text);
/// "30", "30s", "500 ms", "2 min". A bare number is seconds.
std::optional<std::chrono::milliseconds> parse_duration(std::string_view text);
/// 1, yes, true, on and their opposites.
std::optional<bool> parse_switch(std::string_view text);

/// "64 KiB" where the size is a whole number of some unit, else "65537 B".
std::string format_size(std::uint64_t bytes);
std::string format_duration(std::chrono::milliseconds duration);

/// The choice that takes the fewest edits to reach from `word`.
std::string nearest(std::string_view word, std::span<const std::string> choices);

}  // namespace sennit
