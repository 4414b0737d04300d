// What an operator can ask of an endpoint, and the words of the reprs.
#pragma once

#include "requests.hpp"

namespace sennit::python {

nb::list pending(const Owner& owner);
nb::list unreceived(const Owner& owner);
nb::object totals(const PyEndpoint& endpoint);

/// "1.5 MiB"
std::string size_text(std::size_t bytes);
/// "1 block", "2 blocks"
std::string count_text(std::size_t count, const char* noun);
/// "peer 'decode-3'", or with no name "peer 2".
std::string peer_text(const Peer& peer);

nb::object repr_of_endpoint(const PyEndpoint& endpoint);
nb::object repr_of_peer(const PyPeer& peer);
nb::object repr_of_request(const PyRequest& request);
nb::object repr_of_status(const PyStatus& status);

}  // namespace sennit::python
