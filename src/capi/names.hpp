// Addresses as people type them. These throw an Error that shows the accepted forms.
#pragma once

#include "wireup/dialer.hpp"
#include "wireup/listeners.hpp"

namespace sennit::capi {

/// "PORT", ":PORT" or "HOST:PORT".
wireup::Chosen parse_listening_address(std::string_view text, const Settings& settings);
/// An endpoint's own address, or "HOST:PORT". It looks no name up.
wireup::Target parse_peer_address(std::string_view text);

}  // namespace sennit::capi
