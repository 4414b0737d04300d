// Addresses as people type them. These throw an Error that shows the accepted forms.
#pragma once

#include "wire/address.hpp"

namespace sennit::native {

/// "PORT", ":PORT" or "HOST:PORT".
SocketAddress parse_listening_address(std::string_view text);
/// An endpoint's own address, or "HOST:PORT".
wire::Address parse_peer_address(std::string_view text);

}  // namespace sennit::native
