// The measurements of `sennit bench`, made through the public C++ API.
#pragma once

#include <string>

#include "sennit/sennit.hpp"

namespace sennit::cli::bench {

/// The values travel to the other end, so they never change.
enum class Test : std::uint8_t { latency = 0, rate = 1, bandwidth = 2, read = 3, write = 4, scatter = 5 };

struct Case {
  Test test;
  std::uint64_t size;        ///< Of a message, or of one block.
  std::uint64_t blocks = 1;  ///< More than one only for scatter.
  bool allocated = false;    ///< The remote region comes from allocate().
};

struct Measurement {
  double seconds;  ///< For one operation, in the median batch. For latency, half a round trip.
  double mean_seconds;
  std::uint64_t operations;
};

/// Runs batches for about `duration`, and throws if the bytes that arrive are not those sent.
Measurement measure(const Peer& server, const Case& chosen, Timeout duration, bool same_host);
/// Tells the server that nothing more will come.
void dismiss(const Peer& server);

/// Waits for a client and serves it until it is done. Throws if it is lost.
void serve(const Endpoint& endpoint);

}  // namespace sennit::cli::bench
