#include "os/path_watch.hpp"

#include <linux/tcp.h>
#include <netinet/in.h>

#include <algorithm>

#include "base/text.hpp"
#include "os/socket.hpp"

namespace sennit::os {
namespace {

using namespace std::chrono_literals;
using std::chrono::ceil;
using std::chrono::milliseconds;
using std::chrono::seconds;

/// Covers the time between two looks, and the coarseness of the kernel's timers.
constexpr auto margin = 500ms;
/// From the deadline to the last try. A look must fall in between.
constexpr auto last_try_delay = 800ms;
constexpr auto longest_backoff = 120s;
constexpr int most_probes = 127;

}  // namespace

TcpState tcp_state(int socket) {
  tcp_info info{};
  socklen_t size = sizeof info;
  getsockopt(socket, IPPROTO_TCP, TCP_INFO, &info, &size);
  return {.queued = info.tcpi_unacked > 0 || info.tcpi_notsent_bytes > 0,
          // Bytes in flight when a window shrinks to nothing are repeated as probes, and not counted as lost.
          .window_closed = info.tcpi_unacked == 0 ? info.tcpi_snd_wnd < info.tcpi_snd_mss
                                                  : info.tcpi_snd_wnd == 0 && info.tcpi_retransmits == 0,
          .acknowledged = info.tcpi_bytes_acked,
          .segments_received = info.tcpi_segs_in,
          .tries = info.tcpi_total_retrans + info.tcpi_backoff + info.tcpi_probes,
          .unanswered_probes = info.tcpi_probes,
          .since_acknowledgement = milliseconds(info.tcpi_last_ack_recv),
          .since_data = milliseconds(std::min(info.tcpi_last_data_recv, info.tcpi_last_data_sent)),
          .round_trip = std::chrono::microseconds(info.tcpi_rtt)};
}

Keepalive::Keepalive(milliseconds timeout)
    : idle(std::max(1s, std::chrono::floor<seconds>(timeout / 15))),
      interval(1s + std::chrono::floor<seconds>(timeout / (most_probes - 1))),
      count(static_cast<int>((timeout + interval - 1ms) / interval) + 1) {}

void tune_tcp(int socket, milliseconds timeout) {
  const Keepalive keepalive(timeout);
  set_option(socket, IPPROTO_TCP, TCP_NODELAY, 1);
  set_option(socket, SOL_SOCKET, SO_KEEPALIVE, 1);
  set_option(socket, IPPROTO_TCP, TCP_KEEPIDLE, static_cast<int>(keepalive.idle.count()));
  set_option(socket, IPPROTO_TCP, TCP_KEEPINTVL, static_cast<int>(keepalive.interval.count()));
  set_option(socket, IPPROTO_TCP, TCP_KEEPCNT, keepalive.count);
}

void PathWatch::listen(const TcpState& state, Time now) {
  if (last_.queued && state.segments_received == last_.segments_received) return;
  heard_at_ = now;
  // A probe is the only segment that does not count as an acknowledgement.
  if (!last_.queued || state.since_acknowledgement < now - looked_at_ + 20ms) return;
  peer_probes_ |= now - std::exchange(probed_at_, now) < 2 * keepalive_.idle + margin;
}

// The kernel doubles the pause between tries, so its first try after the deadline could come a whole timeout
// late. A user timeout shortens the pause to end just after the deadline. It must be raised again before
// then, or the kernel would give up in place of trying.
void PathWatch::time_last_try(Stall& stall, bool tried, Time now) {
  const auto length = ceil<milliseconds>(stall.deadline - stall.start) + last_try_delay;
  const auto elapsed = now - stall.start;
  const auto left = stall.deadline - now;
  if (stall.last_try_is_timed || elapsed < std::min<milliseconds>(length / 8, longest_backoff)) return;
  const auto next_pause = std::min<std::chrono::nanoseconds>(elapsed, longest_backoff);
  stall.last_try_is_timed = left <= 0ms || (tried && user_timeout_ > 0ms && left + 2 * margin < next_pause);
  user_timeout_ = stall.last_try_is_timed ? length + longest_backoff : length;
}

bool PathWatch::is_dead(const TcpState& state, Time now) {
  listen(state, now);
  const bool tried = state.tries > last_.tries;
  const bool waits = state.queued && (!state.window_closed || state.unanswered_probes > 0);
  if (!waits || state.acknowledged != last_.acknowledged || state.window_closed != last_.window_closed) {
    stall_.reset();
    user_timeout_ = 0ms;
  }
  if (waits && !stall_) {
    // Probes that had no answer before these bytes were written show that the cut is older.
    const unsigned probes = last_.queued ? 0 : std::max(state.unanswered_probes, 1U) - 1;
    stall_ = Stall{now, now + std::max(timeout_ - probes * keepalive_.interval, 0ms)};
  } else if (stall_ && tried && looked_at_ >= stall_->deadline) {
    stall_->verdict_at = std::min(stall_->verdict_at, now + margin + 4 * state.round_trip);
  }
  // With a user timeout, the kernel would end a connection whose window merely stays closed.
  if (stall_ && !state.window_closed) time_last_try(*stall_, tried, now);
  last_ = state;
  looked_at_ = now;

  if (stall_ && now >= stall_->verdict_at) return true;
  // Our probes of a closed window come up to two minutes apart, but a stopped peer's host goes on probing us.
  return state.queued && state.window_closed && peer_probes_ &&
         now - heard_at_ > keepalive_.idle + keepalive_.count * keepalive_.interval;
}

bool PathWatch::is_dead(int socket, Time now) {
  const milliseconds before = user_timeout_;
  const bool dead = is_dead(tcp_state(socket), now);
  if (user_timeout_ != before)
    set_option(socket, IPPROTO_TCP, TCP_USER_TIMEOUT, static_cast<int>(user_timeout_.count()));
  return dead;
}

Error PathWatch::failure() const {
  if (stall_ && heard_at_ > stall_->start + timeout_ / 2) {
    return make_error(
        Errc::peer_lost,
        "its host is heard, but has acknowledged no data for {} (FI_SENNIT_PEER_TIMEOUT). Check "
        "that every hop has the interfaces' MTU, and that no firewall drops one direction.",
        format_duration(timeout_));
  }
  return make_error(Errc::peer_lost,
                    "its host has been silent for {}. If the network is only slow, raise "
                    "FI_SENNIT_PEER_TIMEOUT.",
                    format_duration(timeout_));
}

}  // namespace sennit::os
