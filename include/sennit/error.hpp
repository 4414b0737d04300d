#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>

#define SENNIT_EXPORT __attribute__((visibility("default")))

namespace sennit {

/// Why something failed. The values travel on the wire, so they never change.
enum class Errc : std::uint8_t {
  ok = 0,
  again = 1,             ///< A queue is full; make progress and retry.
  invalid_argument = 2,  ///< Bad input from the caller.
  truncated = 3,         ///< The message was longer than the buffer.
  canceled = 4,
  no_message = 5,     ///< A peek found nothing.
  unreachable = 6,    ///< No connection to the peer could be made.
  peer_lost = 7,      ///< The peer closed, died or was cut off.
  protocol = 8,       ///< The peer sent bytes that break the wire format.
  version = 9,        ///< An address, handle, key file or peer has another format version.
  bad_key = 10,       ///< No open region has that key.
  out_of_range = 11,  ///< The range is not inside the region.
  denied = 12,        ///< The region does not grant that right.
  key_in_use = 13,
  too_large = 14,  ///< Over an advertised limit.
  exhausted = 15,  ///< Out of memory, descriptors or another resource.
  device = 16,     ///< A GPU driver or a NIC reported an error.
  unsupported = 17,
  timed_out = 18,
  system = 19,  ///< Any other failed system call.
  address_in_use = 20,
};

/// A failure: a code for programs, and a text that gives people the cause and the fix.
class SENNIT_EXPORT Error : public std::runtime_error {
 public:
  Error(Errc code, const std::string& message) : std::runtime_error(message), code_(code) {}
  [[nodiscard]] Errc code() const noexcept { return code_; }

 private:
  Errc code_;
};

}  // namespace sennit
