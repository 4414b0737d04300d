// The trials behind `sennit doctor`. Each runs in processes of its own, so that a driver that crashes or
// hangs fails one check and not the command.
#pragma once

#include <sys/types.h>

#include <chrono>
#include <functional>
#include <string>

#include "os/descriptor.hpp"
#include "sennit/sennit.hpp"

namespace sennit::cli {

/// A forked process that answers with texts. The caller must have one thread.
class Probe {
 public:
  using Answer = std::function<void(const std::string&)>;
  explicit Probe(const std::function<void(const Answer&)>& body);
  Probe(const Probe&) = delete;
  Probe& operator=(const Probe&) = delete;
  ~Probe();

  /// The next answer. Throws what the body threw, or if the process ends or takes longer than this.
  std::string next(std::chrono::milliseconds patience);

 private:
  pid_t process_ = 0;
  os::Descriptor socket_;
};

/// What Endpoint::allocate() gives of that kind or, with none, a program's ordinary memory.
using Memory = std::optional<MemoryKind>;

/// What a path did.
struct Trial {
  Path path;
  Statistics statistics;
  bool mapped = false;  ///< The peer's own host memory could be mapped.
  double latency_us = 0;
  double gigabytes_per_s = 0;
};

/// Sends every message of the first peer that connects back to it, through memory of that kind, until it has
/// finished. Returns the path.
Path echo(const Endpoint& endpoint, Memory kind);

/// Has small and large messages echoed by that address, or with none by the endpoint itself, and checks their
/// bytes. It sends nothing to an endpoint that is not in echo().
Trial run_trial(const Endpoint& endpoint, const std::string& address, Memory kind);

}  // namespace sennit::cli
