#pragma once

#include <memory>
#include <vector>

#include "base/list.hpp"
#include "transport/contract/link.hpp"
#include "transport/tcp/placement.hpp"

namespace sennit::transport::tcp {

class TcpChannel;

using Storage = std::unique_ptr<StreamBuffer>;

/// What the channels of one link have in common. Buffers are shared, so an idle peer holds none but the two
/// records of each TLS session. To free those would add a tenth to what encryption costs a small message.
struct Common {
  explicit Common(Host& served) : host(served) {}

  Host& host;
  const bool gathers = !host.settings().forces(Force::no_gathering);
  const bool remembers_bursts = !host.settings().forces(Force::no_burst_memory);
  const bool lands = !host.settings().forces(Force::no_landing);
  std::uint64_t polls = 1;
  bool polling = false;
  bool retirements = false;
  bool stalls = false;       ///< The last check found a path that has no answer.
  std::size_t lanes = 0;     ///< Further sockets that channels have, or have invited.
  unsigned full = 0;         ///< Sockets that a channel waits to write to.
  unsigned backlogs = 0;     ///< Streams that hold records for such a socket.
  List<TcpChannel> holding;  ///< Channels with bytes to send at the next poll.
  TcpChannel* last_heard = nullptr;
  Storage input;
  std::vector<Storage> spare_outputs;
  Storage scratch;  ///< For one call of an encrypted stream: records that have come, or plaintext for one.
  tls::Output records;  ///< The same for the records that are to leave.
};

}  // namespace sennit::transport::tcp
