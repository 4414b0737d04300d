#include <unistd.h>

#include <algorithm>
#include <memory>
#include <nlohmann/json.hpp>

#include "base/error.hpp"
#include "base/text.hpp"
#include "cli/command.hpp"
#include "cli/setup.hpp"
#include "memory/placement.hpp"
#include "runtime/worker.hpp"
#if __has_include("libfabric/limits.hpp")
#include "libfabric/limits.hpp"
#endif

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

/// What an endpoint finds when it opens here.
Json describe_links(const Settings& settings) {
  struct Deaf final : engine::Listener {
    void on_complete(const engine::Completion& /*completion*/) override {}
    void on_access(const engine::Access& /*access*/) override {}
  } listener;
  const memory::RegionTable regions;
  const runtime::Worker::Pointer worker = runtime::Worker::open({.settings = settings}, listener, regions);
  std::vector<std::string> ips;
  for (const Ip& ip : worker->address().ips) ips.push_back(ip.text());

  const auto link = [](const char* name, std::string_view obstacle, const std::string& use) {
    return Json{{"name", name}, {"usable", obstacle.empty()}, {"detail", obstacle.empty() ? use : obstacle}};
  };
  const auto left_out = [&](const char* name) {
    return settings.allows(name) ? "" : fmt::format("FI_SENNIT_LINKS leaves out {}", name);
  };
  return Json::array(
      {link("self", "", "an endpoint's messages to itself"),
       link("shm", left_out("shm"), "shared memory, for peers on this host"),
       link("ofi", worker->without_nic(), "RDMA NICs, for peers that have one too"),
       link("tcp", left_out("tcp"), "for all other peers, which are told " + join(ips, ", "))});
}

Json describe_devices() {
  Json list = Json::array();
  for (const auto& [name, kind] : {std::pair{"cuda", memory::Kind::cuda}, {"rocm", memory::Kind::rocm}}) {
    const std::string detail = memory::describe_devices(kind);
    list.push_back({{"name", name}, {"usable", memory::available(kind)}, {"detail", detail}});
  }
  return list;
}

Json describe_limits() {
  Json limits{{"address_bytes", wire::Address::size},
              {"atomic_bytes", wire::max_atomic_size},
              {"open_operations", engine::limit::operations}};
#if __has_include("libfabric/limits.hpp")
  limits["message_bytes"] = provider::limit::message_size;
  limits["inject_bytes"] = provider::limit::inject_size;
  limits["segments"] = provider::limit::segments;
#endif
  return limits;
}

Json describe_host() {
  const Settings settings = checked_settings();
  const std::string provider = provider_path();
  return {{"format_version", format_version},
          {"version", SENNIT_VERSION},
          {"provider", access(provider.c_str(), R_OK) == 0 ? Json(provider) : Json()},
          {"links", describe_links(settings)},
          {"devices", describe_devices()},
          {"limits", describe_limits()},
          {"settings", describe_settings(settings)}};
}

std::string text(const Json& value, const char* otherwise = "") {
  return value.is_string() && !value.get_ref<const std::string&>().empty() ? value.get<std::string>()
                                                                           : otherwise;
}

void print_for_people(const Json& host) {
  fmt::print("Sennit {}\nProvider: {}\n", text(host["version"]), text(host["provider"], "not installed"));
  for (const auto& [title, field] : {std::pair{"Links", "links"}, {"Device memory", "devices"}}) {
    fmt::print("\n{}\n", title);
    for (const Json& item : host[field]) {
      fmt::print("  {:6}{:5}{}\n", text(item["name"]), item["usable"] ? "yes" : "no", text(item["detail"]));
    }
  }
  fmt::print("\nLimits\n");
  for (const auto& [name, value] : host["limits"].items()) {
    const std::size_t unit = name.find("_bytes");
    std::string words = name.substr(0, unit);
    std::ranges::replace(words, '_', ' ');
    fmt::print("  {:17}{}\n", words, unit == std::string::npos ? value.dump() : format_size(value));
  }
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
