#include "base/settings.hpp"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>

#include "base/error.hpp"
#include "base/text.hpp"

namespace sennit {
namespace {

using namespace std::chrono_literals;
constexpr std::string_view prefix = "FI_SENNIT_";

template <typename Value>
bool store(Value& field, const std::optional<Value>& value) {
  if (value) field = *value;
  return value.has_value();
}

template <typename Value>
std::optional<Value> within(std::optional<Value> value, Value least, Value most) {
  return value && *value >= least && *value <= most ? value : std::nullopt;
}

/// The number that the text starts with, and the unit that is nearest to the rest.
std::string respell(std::string_view text, std::span<const std::string> units) {
  const std::size_t end = std::min(text.find_first_not_of("0123456789.,"), text.size());
  std::string number(text.substr(0, end));
  std::ranges::replace(number, ',', '.');
  const std::string unit = lowercase(trim(text.substr(end)));
  if (unit.find_first_of("0123456789") != std::string::npos) return {};
  return unit.empty() ? number : number + nearest(unit, units);
}

std::string suggest_switch(std::string_view text) {
  const std::string word = nearest(lowercase(text), split_list("on off yes no true false enable disable"));
  if (!lowercase(text).starts_with(word.front())) return {};
  return parse_switch(word).value_or(word == "enable") ? "on" : "off";
}

constexpr std::chrono::milliseconds shortest_time = 100ms;
constexpr std::chrono::milliseconds longest_time = 8h;

std::string suggest_duration(std::string_view text) {
  const auto time = parse_duration(respell(text, split_list("s ms msec sec seconds min minutes h hours")));
  return time ? format_duration(std::clamp(*time, shortest_time, longest_time)) : "";
}

template <bool Settings::*field>
constexpr SettingInfo on_off(std::string_view name, std::string_view help) {
  return {
      name,
      "on or off",
      help,
      [](Settings& settings, std::string_view text) { return store(settings.*field, parse_switch(text)); },
      [](const Settings& settings) { return std::string(settings.*field ? "on" : "off"); },
      suggest_switch};
}

template <std::chrono::milliseconds Settings::*field>
constexpr SettingInfo duration(std::string_view name, std::string_view help) {
  return {name,
          "a time from 100 ms to 8 h, such as 30s or 500ms",
          help,
          [](Settings& settings, std::string_view text) {
            return store(settings.*field, within(parse_duration(text), shortest_time, longest_time));
          },
          [](const Settings& settings) { return format_duration(settings.*field); },
          suggest_duration};
}

template <std::uint64_t Settings::*field, std::uint64_t least, std::uint64_t most>
constexpr SettingInfo count(std::string_view name, std::string_view accepts, std::string_view help) {
  return {name,
          accepts,
          help,
          [](Settings& settings, std::string_view text) {
            return store(settings.*field, within(parse_count(text), least, most));
          },
          [](const Settings& settings) { return std::to_string(settings.*field); },
          [](std::string_view text) {
            const auto number = parse_size(text);
            return number ? std::to_string(std::clamp(*number, least, most)) : "";
          }};
}

template <std::uint64_t Settings::*field, std::uint64_t least, std::uint64_t most>
constexpr SettingInfo size(std::string_view name, std::string_view accepts, std::string_view help) {
  return {name,
          accepts,
          help,
          [](Settings& settings, std::string_view text) {
            return store(settings.*field, within(parse_size(text), least, most));
          },
          [](const Settings& settings) { return format_size(settings.*field); },
          [](std::string_view text) {
            const auto bytes = parse_size(respell(text, split_list("k m g kib mib gib")));
            return bytes ? format_size(std::clamp(*bytes, least, most)) : "";
          }};
}

template <std::string Settings::*field>
constexpr SettingInfo word(std::string_view name, std::string_view accepts, std::string_view help) {
  return {name, accepts, help,
          [](Settings& settings, std::string_view text) {
            settings.*field = text;
            return true;
          },
          [](const Settings& settings) { return settings.*field; }};
}

template <std::vector<std::string> Settings::*field>
constexpr SettingInfo words(std::string_view name, std::string_view accepts, std::string_view help) {
  return {name, accepts, help,
          [](Settings& settings, std::string_view text) {
            settings.*field = split_list(text);
            return true;
          },
          [](const Settings& settings) { return join(settings.*field, ","); }};
}

bool read_links(Settings& settings, std::string_view text) {
  static const std::array<std::string, 4> known{"self", "shm", "ofi", "tcp"};
  std::vector<std::string> links = split_list(lowercase(text));
  for (const std::string& link : links) {
    if (std::ranges::count(known, link) == 0) {
      fail(Errc::invalid_argument, "{}LINKS names the unknown link '{}'. Did you mean {}? The links are {}.",
           prefix, link, nearest(link, known), join(known, ", "));
    }
  }
  if (links.empty()) return false;
  settings.links = std::move(links);
  return true;
}

bool read_ports(Settings& settings, std::string_view text) {
  if (lowercase(text) == "any") {
    settings.port_range = {};
    return true;
  }
  const std::size_t dash = text.find_first_of("-:");
  const auto first = within<std::uint64_t>(parse_count(text.substr(0, dash)), 1, UINT16_MAX);
  const auto last = dash == std::string_view::npos ? first : parse_count(text.substr(dash + 1));
  if (!first || !within<std::uint64_t>(last, *first, UINT16_MAX)) return false;
  settings.port_range = {static_cast<std::uint16_t>(*first), static_cast<std::uint16_t>(*last)};
  return true;
}

std::string show_ports(const Settings& settings) {
  const auto [first, last] = settings.port_range;
  return first == 0 ? "any" : fmt::format("{}-{}", first, last);
}

bool read_encrypt(Settings& settings, std::string_view text) {
  const std::optional<bool> on = parse_switch(text);
  if (!on && lowercase(text) != "auto") return false;
  settings.encrypt = !on ? Encrypt::automatic : *on ? Encrypt::on : Encrypt::off;
  return true;
}

std::string show_encrypt(const Settings& settings) {
  return std::array{"off", "on", "auto"}[static_cast<std::size_t>(settings.encrypt)];
}

/// In the order of Force.
std::vector<std::string> force_names() {
  return split_list(
      "ring attach streamed no-ring-growth no-prefetch no-credit-growth no-sweep no-pausing no-gathering "
      "no-burst-memory no-landing no-direct-read no-resting no-lingering no-longer-spin no-yielding "
      "no-holdout no-patience no-paging no-copy-thread");
}

bool read_forced(Settings& settings, std::string_view text) {
  const std::vector<std::string> known = force_names();
  std::uint32_t forced = 0;
  for (const std::string& word : split_list(lowercase(text))) {
    const auto found = std::ranges::find(known, word);
    if (found == known.end()) {
      fail(Errc::invalid_argument,
           "{}FORCE names the unknown choice '{}'. Did you mean {}? The choices are {}.", prefix, word,
           nearest(word, known), join(known, ", "));
    }
    forced |= 1U << (found - known.begin());
  }
  settings.forced = forced;
  return true;
}

std::string show_forced(const Settings& settings) {
  std::vector<std::string> words;
  unsigned choice = 0;
  for (const std::string& word : force_names()) {
    if (settings.forces(static_cast<Force>(choice++))) words.push_back(word);
  }
  return join(words, ",");
}

constexpr std::array table{
    SettingInfo{"links", "a list of shm, ofi and tcp",
                "The links that may be used. An endpoint always reaches itself.", read_links,
                [](const Settings& settings) { return join(settings.links, ","); }},
    on_off<&Settings::stats>("stats", "Print a line for each peer at close: link, messages and bytes."),
    on_off<&Settings::verbose>("verbose", "Print each path chosen and each peer lost, with the reason."),
    words<&Settings::interfaces>(
        "interfaces",
        "a list of interface names (eth0, ib*) or networks (10.0.0.0/8); a leading ^ leaves them out",
        "The interfaces to advertise, best first. Unset: all that are up."),
    SettingInfo{"port_range", "a port, a range such as 40000-40100, or any", "The TCP ports to listen on.",
                read_ports, show_ports},
    words<&Settings::advertise>("advertise", "a list of IP addresses or host names",
                                "The addresses that peers are told, in place of the interfaces' own."),
    word<&Settings::runtime_dir>("runtime_dir", "a directory",
                                 "A directory through which containers on one host find shared memory."),
    word<&Settings::key_file>("key_file", "a file",
                              "The key for endpoints on a chosen port. Unset: ~/.config/sennit/key."),
    SettingInfo{"encrypt", "on, off or auto",
                "Encrypt TCP connections. With auto, all but those within a private or attached network.",
                read_encrypt, show_encrypt,
                [](std::string_view text) {
                  return lowercase(text).starts_with('a') ? "auto" : suggest_switch(text);
                }},
    duration<&Settings::connect_timeout>("connect_timeout", "How long to try to reach a peer."),
    duration<&Settings::peer_timeout>("peer_timeout",
                                      "How long a network may be cut before the peer is lost."),
    duration<&Settings::close_timeout>("close_timeout",
                                       "How long close waits for a peer that takes none of the sent bytes."),
    on_off<&Settings::attach>("attach",
                              "Use cross-memory attach on one host, for large messages and for regions."),
    count<&Settings::host_peers, 0, 16384>("host_peers", "a number from 0 to 16384",
                                           "How many peers to expect on this host, which then get rings of "
                                           "one size. If they fill its cores, no thread shares a copy."),
    count<&Settings::tcp_streams, 1, 8>("tcp_streams", "a number from 1 to 8",
                                        "The most TCP connections that carry bulk data to one peer."),
    on_off<&Settings::tcp_pacing>("tcp_pacing",
                                  "Where the system uses BBR, keep it for round trips under 1 ms too."),
    word<&Settings::rail>("rail", "verbs, efa, efa-direct, cxi or another libfabric provider",
                          "The provider under the ofi link. Unset: the first that has an RDMA NIC."),
    on_off<&Settings::strict>("strict", "Fail a GPU transfer that would fall back to staging."),
    size<&Settings::staging_size, (1U << 20), (std::uint64_t{16} << 30)>(
        "staging_size", "a size from 1 MiB to 16 GiB, such as 64M",
        "The most pinned host memory that an endpoint uses to stage GPU data."),
    count<&Settings::ipc_mappings, 1, 65536>(
        "ipc_mappings", "a number from 1 to 65536",
        "How many unregistered GPU allocations an endpoint lets its peers keep mapped."),
    SettingInfo{"force", "a list of choices, such as ring or no-gathering",
                "For measuring: fixes choices that are otherwise made at run time.", read_forced,
                show_forced},
};

const SettingInfo* find_variable(std::string_view variable) {
  const auto* found = std::ranges::find(table, variable, &SettingInfo::variable);
  return found == table.end() ? nullptr : found;
}

std::string no_such_setting(std::string_view variable) {
  std::vector<std::string> variables;
  for (const SettingInfo& setting : table) variables.push_back(setting.variable());
  return fmt::format("{} is not a Sennit setting. Did you mean {}?", variable,
                     nearest(uppercase(variable), variables));
}

}  // namespace

std::string SettingInfo::variable() const { return std::string(prefix) + uppercase(name); }

std::span<const SettingInfo> setting_table() { return table; }

Settings Settings::from_environment() {
  Settings settings;
  for (const SettingInfo& setting : table) {
    const char* value = std::getenv(setting.variable().c_str());
    if (value != nullptr && !trim(value).empty()) settings.set(setting.name, value);
  }
  return settings;
}

void Settings::set(std::string_view name, std::string_view value) {
  std::string variable = uppercase(trim(name));
  if (!variable.starts_with(prefix)) variable.insert(0, prefix);
  const SettingInfo* setting = find_variable(variable);
  if (setting == nullptr) throw Error(Errc::invalid_argument, no_such_setting(variable));
  if (!setting->read(*this, trim(value))) {
    const std::string near = setting->suggest == nullptr ? "" : setting->suggest(trim(value));
    fail(Errc::invalid_argument, "{} cannot be '{}'.{} It accepts {}.", variable, value,
         near.empty() ? "" : fmt::format(" Did you mean {}?", near), setting->accepts);
  }
}

bool Settings::allows(std::string_view link) const { return std::ranges::count(links, link) > 0; }

std::vector<std::string> misspelt_variables() {
  std::vector<std::string> sentences;
  for (char** entry = environ; entry != nullptr && *entry != nullptr; ++entry) {
    const std::string_view assignment(*entry);
    const std::string_view variable = assignment.substr(0, assignment.find('='));
    if (uppercase(variable).starts_with(prefix) && find_variable(variable) == nullptr) {
      sentences.push_back(no_such_setting(variable));
    }
  }
  return sentences;
}

}  // namespace sennit
