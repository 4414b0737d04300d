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

class Listeners {
 public:
  /// `chosen` is where the program asked to listen; its IP address or its port may be left open.
  Listeners(const Settings& settings, const wire::Identity& identity,
            const std::optional<SocketAddress>& chosen);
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
  void listen_tcp(const Settings& settings, const SocketAddress& address);

  std::vector<Socket> sockets_;
  std::uint16_t port_ = 0;
  std::vector<Ip> ips_;
  std::string path_;  ///< The socket file, if there is one.
};

}  // namespace sennit::wireup
