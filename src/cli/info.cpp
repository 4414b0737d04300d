#include <unistd.h>

#include <memory>
#include <nlohmann/json.hpp>

#include "base/error.hpp"
#include "cli/command.hpp"
#include "cli/setup.hpp"

namespace sennit::cli {
namespace {

using Json = nlohmann::ordered_json;

/// Changes only when a field is removed or changes its meaning.
constexpr int format_version = 1;

Json describe_settings(const Settings& settings) {
  const Settings defaults;
  Json list = Json::array();
  for (const SettingInfo& setting : setting_table()) {
    list.push_back({{"name", setting.name},
                    {"variable", setting.variable()},
                    {"value", setting.show(settings)},
                    {"default", setting.show(defaults)},
                    {"accepts", setting.accepts},
                    {"help", setting.help}});
  }
  return list;
}

Json describe_host() {
  const Settings settings = checked_settings();
  const std::string provider = provider_path();
  return {{"format_version", format_version},
          {"version", SENNIT_VERSION},
          {"provider", access(provider.c_str(), R_OK) == 0 ? Json(provider) : Json()},
          {"settings", describe_settings(settings)}};
}

std::string text(const Json& value, const char* otherwise = "") {
  return value.is_string() && !value.get_ref<const std::string&>().empty() ? value.get<std::string>()
                                                                           : otherwise;
}

void print_for_people(const Json& host) {
  fmt::print("Sennit {}\nProvider: {}\n", text(host["version"]), text(host["provider"], "not installed"));
  fmt::print("\nSettings (* differs from the default)\n");
  for (const Json& setting : host["settings"]) {
    fmt::print("{} {:27}{:13} {}\n", setting["value"] == setting["default"] ? ' ' : '*',
               text(setting["variable"]), text(setting["value"], "unset"), text(setting["help"]));
  }
}

}  // namespace

void define_info(Command& command) {
  auto json = std::make_shared<bool>(false);
  command.flag("--json", *json, "Print JSON for programs");
  command.action([json] {
    const Json host = describe_host();
    if (*json) {
      fmt::print("{}\n", host.dump(2, ' ', false, Json::error_handler_t::replace));
    } else {
      print_for_people(host);
    }
    return 0;
  });
}

}  // namespace sennit::cli
