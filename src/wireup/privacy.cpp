#include "wireup/privacy.hpp"

#include "os/interfaces.hpp"

namespace sennit::wireup {

bool wants_encryption(const Settings& settings, const std::optional<SocketAddress>& remote) {
  if (!remote || settings.encrypt == Encrypt::off) return false;
  return settings.encrypt == Encrypt::on || (remote->ip.is_public() && !os::is_attached(remote->ip));
}

std::string describe_privacy(const Settings& settings, bool wanted_here, bool wanted_there) {
  if (!wanted_here && wanted_there) return "encrypted, since the peer asks for that";
  if (settings.encrypt == Encrypt::on) return "encrypted, since FI_SENNIT_ENCRYPT is on";
  if (settings.encrypt == Encrypt::off) return "in the clear, since FI_SENNIT_ENCRYPT is off";
  return wanted_here ? "encrypted, since its address is public" : "in the clear, since its network is local";
}

}  // namespace sennit::wireup
