// Every setting, declared once: the FI_SENNIT_* variables, the API's options, `sennit info` and the docs
// all come from the table behind this header.
#pragma once

#include <chrono>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace sennit {

struct PortRange {
  std::uint16_t first = 0;  ///< 0 lets the kernel choose.
  std::uint16_t last = 0;
};

/// A choice that is otherwise made at run time. `make bench BENCH=rules` shows what each is worth.
enum class Force : std::uint8_t {
  ring,
  attach,
  streamed,
  no_ring_growth,
  no_prefetch,
  no_credit_growth,
  no_sweep,
  no_pausing,
  no_gathering,
  no_burst_memory,
  no_landing,
  no_direct_read,
  no_resting,
  no_lingering,
  no_longer_spin,
  no_yielding,
  no_holdout,
  no_patience,
  no_paging,
  no_copy_thread,
};

enum class Encrypt : std::uint8_t { off, on, automatic };

struct Settings {
  std::vector<std::string> links{"shm", "ofi", "tcp"};
  bool stats = false;
  bool verbose = false;
  std::vector<std::string> interfaces;
  PortRange port_range;
  std::vector<std::string> advertise;
  std::string runtime_dir;
  std::string key_file;
  Encrypt encrypt = Encrypt::automatic;
  std::chrono::milliseconds connect_timeout{20'000};
  std::chrono::milliseconds peer_timeout{30'000};
  std::chrono::milliseconds close_timeout{5'000};
  bool attach = true;
  std::uint64_t host_peers = 0;
  std::uint64_t tcp_streams = 4;
  bool tcp_pacing = false;
  std::string rail;
  bool strict = false;
  std::uint64_t staging_size = std::uint64_t{64} << 20;
  std::uint64_t ipc_mappings = 4096;
  std::uint32_t forced = 0;  ///< A bit for each Force.

  /// The defaults, changed by the FI_SENNIT_* variables. Throws on a bad value.
  static Settings from_environment();

  /// Sets one by name ("links" or "FI_SENNIT_LINKS"). Throws, naming the nearest valid name or value.
  void set(std::string_view name, std::string_view value);

  [[nodiscard]] bool allows(std::string_view link) const;
  [[nodiscard]] bool forces(Force choice) const { return (forced >> static_cast<unsigned>(choice) & 1) != 0; }
};

struct SettingInfo {
  std::string_view name;
  std::string_view accepts;
  std::string_view help;
  bool (*read)(Settings&, std::string_view);
  std::string (*show)(const Settings&);
  /// The valid value nearest to one that read() refused; empty if none is near.
  std::string (*suggest)(std::string_view) = nullptr;

  [[nodiscard]] std::string variable() const;
};

std::span<const SettingInfo> setting_table();

/// One sentence for each FI_SENNIT_* variable in the environment that is no setting.
std::vector<std::string> misspelt_variables();

}  // namespace sennit
