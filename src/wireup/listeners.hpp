// Where an endpoint listens, and which of that it tells its peers.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/settings.hpp"
#include "os/descriptor.hpp"
#include "wire/address.hpp"

namespace sennit::wireup {

/// The Unix socket names at which an endpoint with that identity listens, if it is on this host.
std::vector<std::string> local_names(const Settings& settings, const wire::Identity& identity);

/// The IP addresses to advertise, best first. Throws if the settings select none.
std::vector<Ip> advertised_ips(const Settings& settings);

/// Where a program asks to listen.
struct Chosen {
  std::vector<Ip> ips{Ip{}};  ///< Each that this host has is bound. The default stands for all.
  std::uint16_t port = 0;     ///< 0 leaves it to FI_SENNIT_PORT_RANGE.
};

/// The addresses on which to listen so as to be reached under that host name or IP address. Throws if there
/// is none.
std::vector<Ip> listening_ips(const std::string& host, std::chrono::milliseconds patience = {});

class Listeners {
 public:
  Listeners(const Settings& settings, const wire::Identity& identity, const std::optional<Chosen>& chosen);
  Listeners(const Listeners&) = delete;
  Listeners& operator=(const Listeners&) = delete;
  ~Listeners();

  struct Socket {
    os::Descriptor descriptor;
    bool local;
  };

  [[nodiscard]] const std::vector<Socket>& sockets() const { return sockets_; }
  /// 0 if it listens on this host only.
  [[nodiscard]] std::uint16_t port() const { return port_; }
  [[nodiscard]] const std::vector<Ip>& ips() const { return ips_; }

 private:
  std::vector<Ip> listen_tcp(const Settings& settings, const Chosen& chosen);
  int bind_all(std::span<const Ip> ips, std::uint16_t port, std::vector<Ip>& bound);

  std::vector<Socket> sockets_;
  std::uint16_t port_ = 0;
  std::vector<Ip> ips_;
  std::string path_;  ///< The socket file, if there is one.
};

}  // namespace sennit::wireup
