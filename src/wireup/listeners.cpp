#include "wireup/listeners.hpp"

#include <dirent.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <ctime>
#include <memory>

#include "base/text.hpp"
#include "os/interfaces.hpp"
#include "os/socket.hpp"

namespace sennit::wireup {
namespace {

constexpr std::string_view name_prefix = "sennit-";

std::string runtime_directory(const Settings& settings) {
  if (settings.runtime_dir.starts_with('/')) return settings.runtime_dir;
  return "/proc/self/cwd/" + settings.runtime_dir;
}

bool selects(const std::string& pattern, const os::Interface& interface) {
  const std::size_t slash = pattern.find('/');
  const auto network = Ip::parse(std::string_view(pattern).substr(0, slash));
  if (!network) return fnmatch(pattern.c_str(), interface.name.c_str(), 0) == 0;
  if (slash == std::string::npos) return interface.ip == *network;
  const auto bits = parse_count(std::string_view(pattern).substr(slash + 1));
  if (!bits || *bits > 8 * network->bytes().size()) {
    fail(Errc::invalid_argument, "FI_SENNIT_INTERFACES names '{}', which is no network. Write it like {}/{}.",
         pattern, network->text(), network->is_v4() ? 24 : 64);
  }
  return interface.ip.in_network(*network, *bits);
}

/// What FI_SENNIT_INTERFACES selects, in its order. A leading ^ makes it the list of those to leave out.
std::vector<os::Interface> select_interfaces(std::vector<std::string> patterns) {
  const std::vector<os::Interface> all = os::list_interfaces();
  const std::string written = join(patterns, ",");
  const bool excludes = patterns.empty() || patterns.front().starts_with('^');
  for (std::string& pattern : patterns) {
    if (excludes && pattern.starts_with('^')) pattern.erase(0, 1);
  }
  std::vector<os::Interface> selected;
  if (excludes) {
    std::ranges::copy_if(all, std::back_inserter(selected), [&](const os::Interface& interface) {
      return (selected.empty() || !interface.ip.is_loopback()) &&
             std::ranges::none_of(patterns, [&](const auto& pattern) { return selects(pattern, interface); });
    });
  } else {
    for (const std::string& pattern : patterns) {
      std::ranges::copy_if(all, std::back_inserter(selected),
                           [&](const os::Interface& interface) { return selects(pattern, interface); });
    }
  }
  if (!selected.empty() || patterns.empty()) return selected;

  std::vector<std::string> names;
  std::vector<std::string> present;
  for (const os::Interface& interface : all) {
    names.push_back(interface.name);
    present.push_back(fmt::format("{} ({})", interface.name, interface.ip.text()));
  }
  const bool misspelt = !excludes && !all.empty() && patterns.front().find('/') == std::string::npos;
  fail(Errc::invalid_argument,
       "FI_SENNIT_INTERFACES={} selects no interface that is up.{} This host has: {}.", written,
       misspelt ? fmt::format(" Did you mean {}?", nearest(lowercase(patterns.front()), names)) : "",
       all.empty() ? "none" : join(present, ", "));
}

/// A process that is killed cannot remove its socket file, so the next endpoint to start does.
void remove_dead_sockets(const std::string& directory) {
  const std::unique_ptr<DIR, int (*)(DIR*)> entries(opendir(directory.c_str()), closedir);
  while (const dirent* entry = entries ? readdir(entries.get()) : nullptr) {
    const std::string path = directory + "/" + entry->d_name;
    struct stat status {};
    // A new one may be bound and not yet listening.
    if (std::string_view(entry->d_name).starts_with(name_prefix) && lstat(path.c_str(), &status) == 0 &&
        S_ISSOCK(status.st_mode) && status.st_mtime + 2 < std::time(nullptr) && !os::connect_unix(path) &&
        errno == ECONNREFUSED) {
      unlink(path.c_str());
    }
  }
}

}  // namespace

std::vector<std::string> local_names(const Settings& settings, const wire::Identity& identity) {
  if (!settings.allows("shm")) return {};
  std::vector<std::string> names{std::string(name_prefix) + identity.text()};
  if (!settings.runtime_dir.empty()) names.push_back(runtime_directory(settings) + "/" + names.front());
  return names;
}

std::vector<Ip> advertised_ips(const Settings& settings) {
  std::vector<Ip> ips;
  const auto add = [&](const Ip& ip) {
    if (std::ranges::count(ips, ip) == 0) ips.push_back(ip);
  };
  try {
    for (const std::string& name : settings.advertise) std::ranges::for_each(os::resolve(name), add);
  } catch (const Error& error) {
    fail(error.code(), "FI_SENNIT_ADVERTISE: {}", error.what());
  }
  if (!ips.empty()) return ips;
  for (const os::Interface& interface : select_interfaces(settings.interfaces)) add(interface.ip);
  return ips;
}

Listeners::Listeners(const Settings& settings, const wire::Identity& identity,
                     const std::optional<SocketAddress>& chosen) {
  if (chosen || settings.allows("tcp") || settings.allows("ofi")) {
    const SocketAddress address = chosen.value_or(SocketAddress{});
    ips_ = address.ip.is_any() || !settings.advertise.empty() ? advertised_ips(settings)
                                                              : std::vector{address.ip};
    if (address.ip.is_any() && address.ip.is_v4())
      std::erase_if(ips_, [](const Ip& ip) { return !ip.is_v4(); });
    listen_tcp(settings, address);
  }
  for (const std::string& name : local_names(settings, identity)) {
    const bool is_file = name.starts_with('/');
    if (is_file) remove_dead_sockets(runtime_directory(settings));
    os::Descriptor socket = os::listen_unix(name);
    if (!socket && is_file) {
      os::throw_errno(
          fmt::format("listen in {}, which FI_SENNIT_RUNTIME_DIR must name as a writable directory "
                      "with a path of at most 66 characters",
                      settings.runtime_dir));
    }
    if (!socket) os::throw_errno("listen for peers on this host");
    sockets_.push_back({std::move(socket), true});
    if (!is_file) continue;
    path_ = name;
    // Containers may run as other users; the greeting, not the file's mode, decides who gets in.
    fchmodat(AT_FDCWD, name.c_str(), ACCESSPERMS, AT_SYMLINK_NOFOLLOW);
  }
}

Listeners::~Listeners() {
  if (!path_.empty()) unlink(path_.c_str());
}

void Listeners::listen_tcp(const Settings& settings, const SocketAddress& address) {
  const PortRange range = address.port != 0 ? PortRange{address.port, address.port} : settings.port_range;
  for (unsigned port = range.first; port <= range.last; ++port) {
    if (os::Descriptor socket = os::listen_tcp({address.ip, static_cast<std::uint16_t>(port)})) {
      port_ = os::local_address(socket.get()).port;
      return sockets_.push_back({std::move(socket), false});
    }
    if (errno != EADDRINUSE) break;
  }
  const int number = errno;
  throw os::system_error(fmt::format("listen on {}{}", SocketAddress{address.ip, range.first}.text(),
                                     range.last > range.first ? fmt::format("-{}", range.last) : ""),
                         number);
}

}  // namespace sennit::wireup
