// A copy within this process, as a message to itself, since Sennit reaches any memory.
#include <algorithm>

#include "openmpi/calls.hpp"

namespace sennit::openmpi {

void copy(Lock& lock, const Data& from, const Data& to) {
  static std::uint32_t copies = 0;
  const std::size_t size = std::min(from.size(), to.size());
  if (size == 0) return;
  const Bytes packed = from.contiguous() ? nullptr : pack(from);
  const Bytes landed = to.contiguous() ? nullptr : allocate(size);
  sennit_endpoint* endpoint = network->endpoint();
  sennit_peer* self = network->peer_of(name_of(*OMPI_PROC_MY_NAME));
  const iovec source{packed ? packed.get() : from.start(), size};
  const sennit_outgoing message{sizeof message, &source, 1, own_bit | session_bit | copies++};
  Awaited arrival(lock, [&](sennit_request* request) {
    return sennit_recv(endpoint, self, landed ? landed.get() : to.start(), size, message.tag, 0, request);
  });
  Awaited(lock, [&](sennit_request* request) {
    return sennit_send_segments(endpoint, self, &message, request);
  }).wait(lock);
  arrival.wait(lock);
  if (landed) Convertor(to, Convertor::unpacking).unpack(landed.get(), size);
}

}  // namespace sennit::openmpi
