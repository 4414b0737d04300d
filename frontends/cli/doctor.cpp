// `sennit doctor`: what it checks, what it makes of each trial, and the report.
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <nlohmann/json.hpp>

#include "base/text.hpp"
#include "cli/command.hpp"
#include "cli/doctor_trials.hpp"
#include "cli/launch.hpp"
#include "cli/nixl.hpp"
#include "cli/setup.hpp"
#include "memory/placement.hpp"
#include "openmpi/variables.hpp"
#include "wireup/key_file.hpp"
#include "wireup/listeners.hpp"
#if __has_include("libfabric/limits.hpp")
#include "transport/ofi/library.hpp"
#endif

namespace sennit::cli {
namespace {

using namespace std::chrono_literals;
using Finding = nlohmann::ordered_json;

/// Changes only when a field is removed or changes its meaning.
constexpr int doctor_format = 1;

struct DoctorArguments {
  std::string address;
  bool listen = false;
  std::string port;
  bool json = false;
  std::string mpirun = "mpirun";
};

/// The status is "ok", "warning" (it works, but not at its best), "absent" or "failed".
Finding finding(const char* status, const std::string& detail, const std::string& fix = "") {
  return {{"status", status}, {"detail", detail}, {"fix", fix}};
}

/// An error gives its cause, and then in a sentence of its own the fix.
Finding failure(const Error& error, const char* usual_fix) {
  const std::string text = error.what();
  const std::size_t end = text.find(". ");
  return end == std::string::npos ? finding("failed", text, usual_fix)
                                  : finding("failed", text.substr(0, end), text.substr(end + 2));
}

std::string json_text(const Finding& value, int indent = -1) {
  return value.dump(indent, ' ', false, Finding::error_handler_t::replace);
}

Finding measured(Finding found, const Trial& trial) {
  found["link"] = trial.path.link;
  found["encrypted"] = trial.path.encrypted;
  found["latency_us"] = trial.latency_us;
  found["gigabytes_per_s"] = trial.gigabytes_per_s;
  return found;
}

Finding judge_link(const Trial& trial) { return measured(finding("ok", trial.path.reason), trial); }

/// The reason goes on to say that the trial's own settings left the other links out.
Finding judge_forced_link(const Trial& trial) {
  Finding found = judge_link(trial);
  std::string reason;
  for (std::string_view rest = trial.path.reason; !rest.empty();) {
    const std::string_view part = rest.substr(0, rest.find("; "));
    rest.remove_prefix(std::min(rest.size(), part.size() + 2));
    if (!part.starts_with("FI_SENNIT_LINKS")) reason += (reason.empty() ? "" : "; ") + std::string(part);
  }
  found["detail"] = reason;
  return found;
}

Finding judge_attach(const Trial& trial) {
  if (trial.statistics.direct_bytes > 0) return finding("ok", "large transfers on this host take one copy");
  int scope = 0;
  std::ifstream("/proc/sys/kernel/yama/ptrace_scope") >> scope;
  return finding("warning", trial.path.reason.substr(trial.path.reason.find("; ") + 2),
                 scope > 0 ? "Set the sysctl kernel.yama.ptrace_scope to 0, or give the job CAP_SYS_PTRACE."
                           : "Allow process_vm_readv and process_vm_writev, as with docker run --cap-add "
                             "SYS_PTRACE. FI_SENNIT_ATTACH=off stops Sennit from trying.");
}

Finding judge_open_mpi(const std::string& launcher) {
  const std::optional<std::string> answer = ask_open_mpi(launcher);
  if (!answer)
    return finding("absent", launcher + " is not Open MPI's, or has no working ompi_info beside it");
  if (answer == openmpi::fits) return finding("ok", launcher + " gets Sennit's own component");
  return finding("warning", fmt::format("{}: {}, {}", launcher, *answer, openmpi::consequence),
                 answer == openmpi::no_hook ? openmpi::no_hook_fix : openmpi::mismatch_fix);
}

Finding judge_host_memory(const Trial& trial) {
  return trial.mapped ? finding("ok", "peers on this host map the memory that an endpoint allocates")
                      : finding("warning", "peers reach it by messages, over " + trial.path.link,
                                "They can map it once the shm link works.");
}

Finding judge_device_memory(const Trial& trial) {
  if (trial.path.staging.empty())
    return measured(finding("ok", "data moves between processes with no stop in host memory"), trial);
  Finding found = failure({Errc::device, "data is staged through host memory: " + trial.path.staging}, "");
  found["status"] = "warning";
  return measured(found, trial);
}

Finding judge_nixl() {
  std::vector<std::string> served;
  for (const NixlFolder& folder : find_nixl()) {
    if (const std::string objection = folder.objection(); !objection.empty()) {
      Finding found = failure({Errc::unsupported, objection}, "");
      found["status"] = "warning";
      return found;
    }
    if (!folder.has_sennit())
      return finding("absent", folder.text() + " does not see this Sennit", "Run sennit nixl install.");
    served.push_back(folder.text());
  }
  if (served.empty()) return finding("absent", "this Python has no NIXL");
  return finding("ok", "the back end SENNIT is in " + join(served, " and "));
}

class Doctor {
 public:
  explicit Doctor(bool json) : json_(json) {}

  void examine_host(const std::string& mpirun) {
    check("settings", "", [&] { return read_settings(); });
    check("provider", "Build Sennit with libfabric's headers, and install it whole.",
          [&] { return provider(); });
    check("openmpi", "", [&] { return judge_open_mpi(mpirun); });
    check("nixl", "", judge_nixl);
    check("descriptors", "", descriptors);
    check("addresses", "", [&] { return addresses(); });
    check("key", "Remove the file to have a new one made.", [&] { return key(); });
    check("self", "Mend the checks above.", [&] {
      return apart([] { return judge_link(run_trial(Endpoint::open().value(), "", std::nullopt)); });
    });
    link("shm", "Allow memfd_create and Unix sockets in this container.");
    check("attach", "", [&] {
      if (!settings_.attach) return finding("absent", "FI_SENNIT_ATTACH is off", "Unset it.");
      if (findings_.back()["status"] != "ok") return finding("absent", "it needs the shm link");
      return between_processes("shm", std::nullopt, judge_attach);
    });
    link("ofi", "Check the NIC with fi_info, or leave it out with FI_SENNIT_LINKS=shm,tcp.");
    link("tcp", "Check that this host's firewall lets it reach its own addresses.");
    check("host", "Allow memfd_create, or register memory in place of allocating it.",
          [&] { return between_processes("", MemoryKind::host, judge_host_memory); });
    device("cuda", MemoryKind::cuda);
    device("rocm", MemoryKind::rocm);
  }

  void examine_path(const std::string& address) {
    check("peer", "Run `sennit doctor` on that host too.", [&] {
      return apart([&] { return judge_link(run_trial(Endpoint::open().value(), address, std::nullopt)); });
    });
  }

  /// Prints what is left to print, and gives the exit status.
  [[nodiscard]] int conclude() const {
    const auto failed =
        std::ranges::count_if(findings_, [](const Finding& found) { return found["status"] == "failed"; });
    if (json_) {
      const Finding report{{"format_version", doctor_format},
                           {"version", SENNIT_VERSION},
                           {"ok", failed == 0},
                           {"checks", findings_}};
      fmt::print("{}\n", json_text(report, 2));
    } else {
      fmt::print("\n{}\n", failed == 0 ? "Nothing failed." : fmt::format("{} of the checks failed.", failed));
    }
    return failed == 0 ? 0 : exit_failure;
  }

 private:
  void check(const char* name, const char* usual_fix, const std::function<Finding()>& examine) {
    Finding found{{"name", name}};
    try {
      found.update(examine());
    } catch (...) {
      found.update(failure(current_error(), usual_fix));
    }
    findings_.push_back(found);
    if (json_) return;
    const auto field = [&](const char* key) { return found[key].get<std::string>(); };
    fmt::print("{:13}{:9}{}", name, field("status"), field("detail"));
    if (found.contains("link")) {
      fmt::print(" ({}{:.1f} us, {:.2f} GB/s)", field("name") == "peer" ? field("link") + ", " : "",
                 found["latency_us"].get<double>(), found["gigabytes_per_s"].get<double>());
    }
    fmt::print("\n");
    if (!field("fix").empty()) fmt::print("{:22}{}\n", "", field("fix"));
  }

  [[nodiscard]] std::chrono::milliseconds patience() const { return 2 * settings_.connect_timeout + 60s; }

  [[nodiscard]] Finding apart(const std::function<Finding()>& examine) const {
    Probe probe([&](const Probe::Answer& answer) { answer(json_text(examine())); });
    return Finding::parse(probe.next(patience()));
  }

  /// The two are siblings, as the ranks of a job are. Their traffic stays on this host whatever is
  /// advertised.
  [[nodiscard]] Finding between_processes(const std::string& link, Memory kind,
                                          Finding (*judge)(const Trial&)) const {
    Options options{.settings = {{"advertise", ""}}};
    if (!link.empty()) options.settings.emplace_back("links", link);
    Probe other([&](const Probe::Answer& answer) {
      const Endpoint endpoint = Endpoint::open(options).value();
      answer(endpoint.address());
      echo(endpoint, kind);
    });
    const std::string address = other.next(patience());
    return apart([&] { return judge(run_trial(Endpoint::open(options).value(), address, kind)); });
  }

  /// A bad value is dropped, so that the other checks can still say something.
  Finding read_settings() {
    std::vector<std::string> faults = misspelt_variables();
    std::vector<std::string> changed;
    for (const SettingInfo& setting : setting_table()) {
      const std::string value = variable(setting.variable());
      if (trim(value).empty()) continue;
      try {
        settings_.set(setting.name, value);
        changed.push_back(setting.variable() + "=" + setting.show(settings_));
      } catch (const Error& error) {
        faults.emplace_back(error.what());
        unsetenv(setting.variable().c_str());
      }
    }
    if (!faults.empty()) return finding("failed", join(faults, " "), "Correct or unset each of these.");
    return finding("ok", changed.empty() ? "all have their defaults" : join(changed, ", "));
  }

  [[nodiscard]] Finding provider() const {
#if __has_include("libfabric/limits.hpp")
    const std::string path = provider_path();
    if (access(path.c_str(), R_OK) != 0) fail(Errc::system, "{} is missing, so MPI cannot use Sennit", path);
    return apart([&] {
      setenv("FI_PROVIDER_PATH", path.substr(0, path.rfind('/')).c_str(), 1);
      setenv("FI_PROVIDER", "sennit", 1);
      const transport::ofi::Library* libfabric = nullptr;
      try {
        libfabric = &transport::ofi::library();
      } catch (const Error& error) {
        Finding found = failure(error, "");
        found["status"] = "absent";
        return found;
      }
      fi_info* info = nullptr;
      if (libfabric->getinfo(libfabric->version, nullptr, nullptr, 0, nullptr, &info) != 0)
        fail(Errc::system, "libfabric does not load {}. FI_LOG_LEVEL=debug sennit run fi_info shows why.",
             path);
      libfabric->freeinfo(info);
      return finding("ok", "libfabric loads " + path);
    });
#else
    return finding("absent", "this build has no libfabric provider",
                   "For MPI, build with libfabric's headers.");
#endif
  }

  static Finding descriptors() {
    const std::uint64_t limit = os::descriptor_limit();
    const std::string detail = fmt::format("RLIMIT_NOFILE is {}, and each peer takes at least one", limit);
    return limit >= 1024 ? finding("ok", detail) : finding("warning", detail, "Raise it with ulimit -n.");
  }

  [[nodiscard]] Finding addresses() const {
    const wire::Address all{.ips = wireup::advertised_ips(settings_)};
    const std::vector<Ip> told = wire::Address::decode(all.encode()).ips;
    std::vector<std::string> kept;
    std::vector<std::string> dropped;
    for (const Ip& ip : all.ips) (std::ranges::count(told, ip) > 0 ? kept : dropped).push_back(ip.text());
    if (std::ranges::all_of(told, &Ip::is_loopback)) {
      return finding("warning", "there is no address but loopback, so no other host can reach this one",
                     "Bring an interface up, or check FI_SENNIT_INTERFACES and FI_SENNIT_ADVERTISE.");
    }
    const std::string detail = "peers are told " + join(kept, ", ");
    if (dropped.empty()) return finding("ok", detail);
    return finding("warning", detail + "; there is no room for " + join(dropped, ", "),
                   "If peers need one of those, name it in FI_SENNIT_INTERFACES.");
  }

  [[nodiscard]] Finding key() const {
    const std::string path = wireup::key_file_path(settings_);
    if (access(path.c_str(), F_OK) != 0)
      return finding("absent", path + " is made when an endpoint first uses a chosen port");
    const wire::Key key = wireup::load_key(settings_);
    // Two hosts have the same key if they show the same fingerprint, which gives nothing of it away.
    wire::Secret folded{};
    for (std::size_t i = 0; i < key.size(); ++i) folded[i % folded.size()] ^= key[i];
    return finding("ok",
                   fmt::format("{} has the fingerprint {:.8}", path, wire::Identity::of(folded).text()));
  }

  void link(const char* name, const char* usual_fix) {
    check(name, usual_fix, [&] {
      if (!settings_.allows(name)) return finding("absent", "FI_SENNIT_LINKS leaves it out", "Add it there.");
      try {
        return between_processes(name, std::nullopt, judge_forced_link);
      } catch (const Error& error) {
        // The trial allows one link, so the library's advice to allow others is not for the user.
        const std::string text = error.what();
        if (text.find("the NIC link cannot encrypt") != std::string::npos)
          return finding("absent", "FI_SENNIT_ENCRYPT is on, and the NIC link cannot encrypt");
        const std::string_view without_nic = "allows only ofi, but ";
        const std::size_t advice = text.find(". Add tcp");
        const std::size_t cause = text.find(without_nic);
        if (cause == std::string::npos) throw Error(error.code(), text.substr(0, advice));
        return finding("absent", text.substr(0, advice).substr(cause + without_nic.size()),
                       "If it should have one, load its driver and give the container /dev/infiniband.");
      }
    });
  }

  void device(const char* name, MemoryKind kind) {
    check(name, "Check the GPU with the vendor's own tools.", [&] {
      Finding presence = apart([&] {
        const auto vendor = static_cast<memory::Kind>(kind);
        memory::discover_devices();
        const std::string detail = memory::describe_devices(vendor);
        Finding found = failure({Errc::device, detail}, "");
        found["status"] = memory::available(vendor) ? "ok" : "absent";
        return found;
      });
      if (presence["status"] != "ok") return presence;
      Finding found = between_processes("", kind, judge_device_memory);
      found["detail"] = presence["detail"].get<std::string>() + "; " + found["detail"].get<std::string>();
      return found;
    });
  }

  bool json_;
  Settings settings_;
  std::vector<Finding> findings_;
};

int wait_for_doctor(const DoctorArguments& arguments) {
  checked_settings();
  const Endpoint endpoint = Endpoint::open({.listen = arguments.port}).value();
  const std::string address =
      arguments.port.empty() ? endpoint.address() : fmt::format("THIS-HOST:{}", endpoint.port());
  if (arguments.json) {
    const Finding report{
        {"format_version", doctor_format}, {"address", endpoint.address()}, {"port", endpoint.port()}};
    fmt::print("{}\n", json_text(report));
  } else {
    fmt::print("Waiting. On the other host, run:\n  sennit doctor {}\n", address);
  }
  (void)std::fflush(stdout);
  const Path path = echo(endpoint, std::nullopt);
  if (!arguments.json) fmt::print("The other host used {}: {}\n", path.link, path.reason);
  return 0;
}

}  // namespace

void define_doctor(Command& command) {
  auto arguments = std::make_shared<DoctorArguments>();
  command.option("address", arguments->address,
                 "Also try the path to a `sennit doctor --listen` at this address");
  command.flag("--listen", arguments->listen, "Print an address, and wait for a doctor on another host");
  command.option("--port", arguments->port,
                 "With --listen: be reached as HOST:PORT, by a host with the same key file");
  command.option("--mpirun", arguments->mpirun, "The launcher whose Open MPI is checked");
  command.flag("--json", arguments->json, "Print JSON for programs");
  command.footer(
      "To try the path between two hosts:\n"
      "  hostb$ sennit doctor --listen\n"
      "  hosta$ sennit doctor ADDRESS\n"
      "The exit status is 1 if a check failed.");
  command.action([arguments] {
    if (arguments->listen ? !arguments->address.empty() : !arguments->port.empty())
      fail(Errc::invalid_argument,
           "give --listen, with or without --port, on one host and its address on the other");
    if (arguments->listen) return wait_for_doctor(*arguments);
    Doctor doctor(arguments->json);
    doctor.examine_host(arguments->mpirun);
    if (!arguments->address.empty()) doctor.examine_path(arguments->address);
    return doctor.conclude();
  });
}

}  // namespace sennit::cli
