// Which connections are to be encrypted.
#pragma once

#include <optional>

#include "base/ip.hpp"
#include "base/settings.hpp"

namespace sennit::wireup {

/// This end's wish for a connection to that address. One with no address is a Unix socket.
bool wants_encryption(const Settings& settings, const std::optional<SocketAddress>& remote);

/// For people: whether a TCP connection is encrypted, and why.
std::string describe_privacy(const Settings& settings, bool wanted_here, bool wanted_there);

}  // namespace sennit::wireup
