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
#include <thread>

#include "base/text.hpp"
#include "os/clock.hpp"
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
  if (slash == std::string::npos) return interface.ip.octets == network->octets;
  const auto bits = parse_count(std::string_view(pattern).substr(slash + 1));
  if (!bits || *bits > 8 * network->bytes().size()) {
    fail(Errc::invalid_argument, "FI_SENNIT_INTERFACES names '{}', which is no network. Write it like {}/{}.",
         pattern, network->text(), network->is_v4() ? 24 : 64);
  }
  return interface.ip.in_network(*network, *bits);
}

bool is_routable(const os::Interface& interface) {
  return !interface.ip.is_loopback() && !interface.ip.is_link_local();
}

/// What FI_SENNIT_INTERFACES selects, in its order. A leading ^ makes it the list of those to leave out.
/// Link-local addresses count only where there is no other.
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
      return (selected.empty() || selected.back().ip.is_link_local() || !interface.ip.is_loopback()) &&
             (!interface.ip.is_link_local() || std::ranges::none_of(selected, is_routable)) &&
             std::ranges::none_of(patterns, [&](const auto& pattern) { return selects(pattern, interface); });
    });
  } else {
    for (const std::string& pattern : patterns) {
      const auto first = std::ssize(selected);
      std::ranges::copy_if(all, std::back_inserter(selected), [&](const os::Interface& interface) {
        return selects(pattern, interface) &&
               (!interface.ip.is_link_local() ||
                std::none_of(selected.begin() + first, selected.end(), is_routable));
      });
    }
  }
  if (!selected.empty() || patterns.empty()) return selected;

  std::vector<std::string> names;
  std::vector<std::string> present;
  for (const os::Interface& interface : all) {
    if (interface.ip.is_link_local() && std::ranges::count(names, interface.name) > 0) continue;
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

/// A pod's own name can reach the name servers after its process has started.
std::vector<Ip> listening_ips(const std::string& host, std::chrono::milliseconds patience) {
  const os::Time deadline = os::now() + patience;
  for (;; std::this_thread::sleep_for(std::chrono::milliseconds(200))) {
    try {
      std::vector<Ip> ips = os::resolve(host);
      return os::names_this_host(host, ips) ? std::vector{Ip{}} : ips;
    } catch (const Error&) {
      if (os::now() >= deadline) throw;
    }
  }
}

std::vector<Ip> advertised_ips(const Settings& settings) {
  std::vector<Ip> ips;
  const auto add = [&](const Ip& ip) {
    if (std::ranges::count(ips, ip) == 0) ips.push_back(ip);
  };
  const auto add_interfaces = [&] {
    for (const os::Interface& interface : select_interfaces(settings.interfaces)) add(interface.ip);
  };
  if (settings.advertise.empty()) add_interfaces();
  for (const std::string& name : settings.advertise) {
    std::vector<Ip> named;
    try {
      named = os::resolve(name);
    } catch (const Error& error) {
      fail(error.code(), "FI_SENNIT_ADVERTISE: {}", error.what());
    }
    if (os::names_this_host(name, named)) {
      add_interfaces();
    } else {
      std::ranges::for_each(named, add);
    }
  }
  return ips;
}

Listeners::Listeners(const Settings& settings, const wire::Identity& identity,
                     const std::optional<Chosen>& chosen) {
  if (chosen || settings.allows("tcp") || settings.allows("ofi")) {
    ips_ = listen_tcp(settings, chosen.value_or(Chosen{}));
    const Ip first = ips_.front();
    if (first.is_any() || !settings.advertise.empty()) ips_ = advertised_ips(settings);
    if (first.is_any() && first.is_v4()) std::erase_if(ips_, [](const Ip& ip) { return !ip.is_v4(); });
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

/// Binds one port at each of the addresses that this host has. Returns 0 or an errno.
int Listeners::bind_all(std::span<const Ip> ips, std::uint16_t port, std::vector<Ip>& bound) {
  sockets_.clear();
  bound.clear();
  port_ = port;
  int number = EADDRNOTAVAIL;
  for (const Ip& ip : ips) {
    os::Descriptor socket = os::listen_tcp({ip, port_});
    if (!socket) {
      number = errno;
      if (number == EADDRNOTAVAIL || number == EAFNOSUPPORT) continue;
      return number;
    }
    port_ = os::local_address(socket.get()).port;
    sockets_.push_back({std::move(socket), false});
    bound.push_back(ip);
  }
  return bound.empty() ? number : 0;
}

/// Returns the addresses that were bound.
std::vector<Ip> Listeners::listen_tcp(const Settings& settings, const Chosen& chosen) {
  // The port that the kernel picks for one address may be taken at the next.
  constexpr unsigned kernel_picks = 16;
  const PortRange range = chosen.port != 0 ? PortRange{chosen.port, chosen.port} : settings.port_range;
  const unsigned tries = range.first == 0 ? kernel_picks : range.last - range.first + 1U;
  const std::vector<Ip> ips = os::with_scopes(chosen.ips);
  std::vector<Ip> bound;
  int number = EADDRINUSE;
  for (unsigned i = 0; i < tries && number == EADDRINUSE; ++i)
    number = bind_all(ips, static_cast<std::uint16_t>(range.first == 0 ? 0 : range.first + i), bound);
  if (number == 0) return bound;
  throw os::system_error(fmt::format("listen on {}{}", SocketAddress{ips.front(), range.first}.text(),
                                     range.last > range.first ? fmt::format("-{}", range.last) : ""),
                         number);
}

}  // namespace sennit::wireup
