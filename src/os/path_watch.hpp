// Decides when the network under a TCP connection is dead.
#pragma once

#include <cstdint>
#include <optional>

#include "base/error.hpp"
#include "os/clock.hpp"

namespace sennit::os {

/// What the kernel knows of a connection.
struct TcpState {
  bool queued = false;         ///< Some written bytes are not acknowledged.
  bool window_closed = false;  ///< The other end has no room for them, as when its process is stopped.
  std::uint64_t acknowledged = 0;
  std::uint32_t segments_received = 0;  ///< Acknowledgements and probes included.
  std::uint32_t tries = 0;              ///< Grows with each retransmission or probe while none is answered.
  std::uint32_t unanswered_probes = 0;
  std::chrono::milliseconds since_acknowledgement{};
  std::chrono::milliseconds since_sending{};  ///< Of data, for the first time or again.
  std::chrono::milliseconds since_receiving{};
  std::chrono::milliseconds pause{};  ///< From the last try to the next.
  bool caps_pauses = false;           ///< The kernel has TCP_RTO_MAX_MS, as from Linux 6.15.
  std::chrono::microseconds round_trip{};
  bool held =
      false;  ///< The queued bytes have not left this host, as when its link is down or it filters them.
};

TcpState tcp_state(int socket);

/// How the kernel probes an idle connection. The last probe leaves a whole timeout after the first, so a
/// shorter cut is survived wherever it falls.
struct Keepalive {
  explicit Keepalive(std::chrono::milliseconds timeout);

  std::chrono::seconds idle;
  std::chrono::seconds interval;
  int count;
};

/// Sends small writes at once, and starts the kernel's probes.
void tune_tcp(int socket, std::chrono::milliseconds timeout);

/// The kernel's probes stop while it has bytes to send, and it retransmits those for a quarter of an hour.
/// This covers that time. A path is dead once a try that was made after the timeout has had no answer.
class PathWatch {
 public:
  explicit PathWatch(std::chrono::milliseconds timeout) : timeout_(timeout), keepalive_(timeout) {}

  /// Looks at the socket. Call it about every 200 ms from a write until state() has nothing queued, and
  /// every 100 ms while stalled().
  bool is_dead(int socket, Time now);
  /// The decision alone, with no system call.
  bool is_dead(const TcpState& state, Time now);
  /// The TCP_USER_TIMEOUT that the socket should have now; 0 for none.
  [[nodiscard]] std::chrono::milliseconds user_timeout() const { return user_timeout_; }
  /// The same for TCP_RTO_MAX_MS.
  [[nodiscard]] std::chrono::milliseconds longest_pause() const { return longest_pause_; }
  /// The kernel has had to repeat bytes, and has had no answer yet.
  [[nodiscard]] bool stalled() const { return stall_ && stall_->tried; }
  [[nodiscard]] std::chrono::milliseconds heartbeat_period() const;
  /// When to write a heartbeat if nothing else is written; never while bytes are queued. Proxies drop a
  /// connection that carries no bytes, whatever the kernels' probes say. With `each_way`, the other end's
  /// bytes do not count.
  [[nodiscard]] Time heartbeat_at(bool each_way = false) const;

  /// As of the last look.
  [[nodiscard]] const TcpState& state() const { return last_; }
  [[nodiscard]] std::chrono::milliseconds timeout() const { return timeout_; }
  /// Why a dead path is dead.
  [[nodiscard]] Error failure() const;

 private:
  /// A time in which the kernel waits for an answer and gets none.
  struct Stall {
    Time start;
    Time deadline;
    Time verdict_at = never;  ///< Set by the first try after the deadline.
    bool tried = false;
    bool last_try_is_timed = false;
  };

  void listen(const TcpState& state, Time now);
  [[nodiscard]] std::chrono::milliseconds age_of_cut(const TcpState& state) const;
  void pace_tries(const Stall& stall, const TcpState& state, Time tried_at);
  void time_last_try(Stall& stall, bool tried, Time now);

  std::chrono::milliseconds timeout_;
  Keepalive keepalive_;
  TcpState last_;
  Time looked_at_;
  Time heard_at_;
  Time probed_at_;            ///< When the other host's last probe came.
  bool peer_probes_ = false;  ///< It probes as often as we do. A proxy would not.
  std::optional<Stall> stall_;
  std::chrono::milliseconds user_timeout_{};
  std::chrono::milliseconds longest_pause_{};
};

}  // namespace sennit::os
