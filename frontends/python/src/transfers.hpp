// A peer's regions, and the reads, writes and atomics on them.
#pragma once

#include "requests.hpp"

namespace sennit::python {

struct PyRemote {
  PyPeer peer;
  std::vector<Remote> remotes;
  nb::object tensors;  ///< Its sennit._models.RemoteTensors. Null if it is one buffer.
};

PyRemote attach(const PyPeer& peer, nb::handle handle, std::optional<double> seconds);

void define_remote(nb::module_& module);

}  // namespace sennit::python
