#include "base/text.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <numeric>

namespace sennit {
namespace {

struct Unit {
  std::string_view names;
  double factor;
};

std::optional<std::uint64_t> parse_quantity(std::string_view text, std::span<const Unit> units,
                                            double bare_factor) {
  text = trim(text);
  double number = 0;
  const auto [rest, error] =
      std::from_chars(text.data(), text.data() + text.size(), number, std::chars_format::fixed);
  if (error != std::errc{} || !std::isfinite(number) || number < 0) return std::nullopt;

  const std::string name = lowercase(trim(text.substr(static_cast<std::size_t>(rest - text.data()))));
  double factor = name.empty() ? bare_factor : 0;
  for (const Unit& unit : units) {
    if (std::ranges::count(split_list(unit.names), name) > 0) factor = unit.factor;
  }
  constexpr double largest = 0x1p53;
  if (factor == 0 || number * factor > largest) return std::nullopt;
  return static_cast<std::uint64_t>(std::llround(number * factor));
}

std::size_t edit_distance(std::string_view from, std::string_view to) {
  std::vector<std::size_t> row(to.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : from) {
    std::size_t diagonal = row[0]++;
    for (std::size_t i = 1; i < row.size(); ++i) {
      const std::size_t replaced = diagonal + (letter == to[i - 1] ? 0 : 1);
      diagonal = row[i];
      row[i] = std::min({replaced, row[i] + 1, row[i - 1] + 1});
    }
  }
  return row.back();
}

// Not the C library's tolower, whose answer depends on the program's locale.
std::string shift_letters(std::string_view text, char from, char to) {
  std::string shifted(text);
  for (char& letter : shifted) {
    if (letter >= from && letter < from + 26) letter = static_cast<char>(letter - from + to);
  }
  return shifted;
}

}  // namespace

std::string lowercase(std::string_view text) { return shift_letters(text, 'A', 'a'); }
std::string uppercase(std::string_view text) { return shift_letters(text, 'a', 'A'); }

std::string_view trim(std::string_view text) {
  constexpr std::string_view space = " \t\r\n";
  text.remove_prefix(std::min(text.find_first_not_of(space), text.size()));
  text.remove_suffix(text.size() - (text.find_last_not_of(space) + 1));
  const bool quoted = text.size() >= 2 && text.front() == text.back() && (text[0] == '"' || text[0] == '\'');
  return quoted ? text.substr(1, text.size() - 2) : text;
}

std::vector<std::string> split_list(std::string_view text) {
  constexpr std::string_view separators = ",; \t\r\n";
  std::vector<std::string> words;
  std::size_t start = text.find_first_not_of(separators);
  while (start != std::string_view::npos) {
    const std::size_t end = text.find_first_of(separators, start);
    words.emplace_back(text.substr(start, end - start));
    start = text.find_first_not_of(separators, end);
  }
  return words;
}

std::string join(std::span<const std::string> words, std::string_view separator) {
  std::string text;
  for (const std::string& word : words) {
    if (&word != words.data()) text += separator;
    text += word;
  }
  return text;
}

std::optional<std::uint64_t> parse_count(std::string_view text) {
  text = trim(text);
  std::uint64_t count = 0;
  const auto [rest, error] = std::from_chars(text.data(), text.data() + text.size(), count);
  if (error != std::errc{} || rest != text.data() + text.size()) return std::nullopt;
  return count;
}

std::optional<std::uint64_t> parse_size(std::string_view text) {
  static constexpr std::array<Unit, 4> units{
      {{"b byte bytes", 1}, {"k kb ki kib", 0x1p10}, {"m mb mi mib", 0x1p20}, {"g gb gi gib", 0x1p30}}};
  return parse_quantity(text, units, 1);
}

std::optional<std::chrono::milliseconds> parse_duration(std::string_view text) {
  static constexpr std::array<Unit, 4> units{{{"ms msec", 1},
                                              {"s sec secs second seconds", 1e3},
                                              {"m min mins minute minutes", 60e3},
                                              {"h hour hours", 3600e3}}};
  const auto count = parse_quantity(text, units, 1e3);
  if (!count) return std::nullopt;
  return std::chrono::milliseconds(*count);
}

std::optional<bool> parse_switch(std::string_view text) {
  const std::string word = lowercase(trim(text));
  if (word == "1" || word == "y" || word == "yes" || word == "true" || word == "on") return true;
  if (word == "0" || word == "n" || word == "no" || word == "false" || word == "off") return false;
  return std::nullopt;
}

std::string format_size(std::uint64_t bytes) {
  static constexpr std::array units{"B", "KiB", "MiB", "GiB", "TiB"};
  std::size_t unit = 0;
  for (; bytes != 0 && bytes % 1024 == 0 && unit + 1 < units.size(); ++unit) bytes /= 1024;
  return fmt::format("{} {}", bytes, units[unit]);
}

std::string format_duration(std::chrono::milliseconds duration) {
  const auto count = duration.count();
  return count % 1000 == 0 ? fmt::format("{} s", count / 1000) : fmt::format("{} ms", count);
}

std::string nearest(std::string_view word, std::span<const std::string> choices) {
  const auto best = std::ranges::min_element(
      choices, {}, [&](const std::string& choice) { return edit_distance(word, choice); });
  return best == choices.end() ? std::string() : *best;
}

}  // namespace sennit
