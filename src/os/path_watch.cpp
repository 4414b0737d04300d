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
/// The longest that a host delays an acknowledgement.
constexpr auto answer_delay = 200ms;
/// The range of TCP_RTO_MAX_MS, which the headers of older systems lack.
constexpr int longest_pause_option = 44;
constexpr auto shortest_backoff = 1000ms;
constexpr auto longest_backoff = 120'000ms;
constexpr int most_probes = 127;

/// The system's own cap on the pause between tries; 0 if a socket cannot set one.
int usual_longest_pause(int socket) {
  static const int usual = [socket] {
    int pause = 0;
    socklen_t size = sizeof pause;
    return getsockopt(socket, IPPROTO_TCP, longest_pause_option, &pause, &size) == 0 ? pause : 0;
  }();
  return usual;
}

}  // namespace

TcpState tcp_state(int socket) {
  tcp_info info{};
  socklen_t size = sizeof info;
  getsockopt(socket, IPPROTO_TCP, TCP_INFO, &info, &size);
  // Bytes in flight when a window shrinks to nothing are repeated as probes, and not counted as lost.
  const bool window_closed = info.tcpi_unacked == 0 ? info.tcpi_snd_wnd < info.tcpi_snd_mss
                                                    : info.tcpi_snd_wnd == 0 && info.tcpi_retransmits == 0;
  return {.queued = info.tcpi_unacked > 0 || info.tcpi_notsent_bytes > 0,
          .window_closed = window_closed,
          .acknowledged = info.tcpi_bytes_acked,
          .segments_received = info.tcpi_segs_in,
          .tries = info.tcpi_total_retrans + info.tcpi_backoff + info.tcpi_probes,
          .unanswered_probes = info.tcpi_probes,
          .since_acknowledgement = milliseconds(info.tcpi_last_ack_recv),
          .since_sending = milliseconds(info.tcpi_last_data_sent),
          .since_receiving = milliseconds(info.tcpi_last_data_recv),
          .pause = milliseconds(info.tcpi_rto / 1000),
          .caps_pauses = info.tcpi_rto > 0 && usual_longest_pause(socket) > 0,
          .round_trip = std::chrono::microseconds(info.tcpi_rtt),
          .held = info.tcpi_unacked == 0 && info.tcpi_notsent_bytes > 0 && !window_closed};
}

Keepalive::Keepalive(milliseconds timeout)
    : idle(std::max(1s, std::chrono::floor<seconds>(timeout / 30))),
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

// Lost probes of an idle path count towards the fifteen that held bytes get, so a heartbeat must come early.
milliseconds PathWatch::heartbeat_period() const { return std::clamp<milliseconds>(timeout_ / 3, 1s, 5s); }

Time PathWatch::heartbeat_at(bool each_way) const {
  const auto idle = each_way ? last_.since_sending : std::min(last_.since_sending, last_.since_receiving);
  return last_.queued ? never : looked_at_ + heartbeat_period() - idle;
}

/// How long ago the first segment left that has had no answer, at the least.
milliseconds PathWatch::age_of_cut(const TcpState& state) const {
  if (state.window_closed) return 0ms;
  if (last_.queued || state.unanswered_probes == 0)
    return std::min<milliseconds>(state.since_sending, margin);
  // The connection was idle, and its first probe left when a timer with an error of an eighth fired.
  const milliseconds silence = std::min(state.since_acknowledgement, state.since_receiving);
  return std::clamp(silence - milliseconds(keepalive_.idle) * 9 / 8, 0ms, timeout_);
}

// The kernel doubles the pause between tries, so its first try after the deadline could come a whole timeout
// late. This has it try about every second, and once at the deadline. The pause that is running was set at
// the last try, so the cap counts from the next one.
void PathWatch::pace_tries(const Stall& stall, const TcpState& state, Time tried_at) {
  const milliseconds step = std::max(shortest_backoff, ceil<milliseconds>(4 * state.round_trip));
  const milliseconds left = ceil<milliseconds>(stall.deadline - (tried_at + state.pause)) + 10ms;
  longest_pause_ = std::min(left < 2 * step ? std::max(left, step) : step, longest_backoff);
  // Otherwise the kernel would give up after fifteen of these.
  user_timeout_ = timeout_ + longest_backoff;
}

// For a kernel that cannot cap its pauses. A user timeout shortens the pause to end just after the deadline.
// It must be raised again before then, or the kernel would give up in place of trying.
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
  // Held bytes were pushed at the last look.
  const bool tried = state.tries > last_.tries || (state.held && last_.held);
  const bool waits = state.queued && (!state.window_closed || state.unanswered_probes > 0);
  if (!waits || state.acknowledged != last_.acknowledged || state.window_closed != last_.window_closed) {
    stall_.reset();
    user_timeout_ = longest_pause_ = 0ms;
  }
  const Time tried_at = std::max(looked_at_, now - state.since_sending);
  if (waits && !stall_) {
    stall_ = Stall{now, now + timeout_ - age_of_cut(state)};
  } else if (stall_ && tried) {
    stall_->tried = true;
    if (tried_at >= stall_->deadline)
      stall_->verdict_at = std::min(stall_->verdict_at, now + answer_delay + 4 * state.round_trip);
  }
  // With a user timeout, the kernel would end a connection whose window merely stays closed.
  if (state.held) {
    // It gives these fifteen tries whatever is set, so those must keep their growing pauses.
    user_timeout_ = longest_pause_ = 0ms;
  } else if (stall_ && !state.window_closed) {
    if (!state.caps_pauses) time_last_try(*stall_, tried, now);
    if (state.caps_pauses && tried && stall_->tried) pace_tries(*stall_, state, tried_at);
  }
  last_ = state;
  looked_at_ = now;

  if (stall_ && now >= stall_->verdict_at) return true;
  // Our probes of a closed window come up to two minutes apart, but a stopped peer's host goes on probing us.
  return state.queued && state.window_closed && peer_probes_ &&
         now - heard_at_ > keepalive_.idle + keepalive_.count * keepalive_.interval;
}

bool PathWatch::is_dead(int socket, Time now) {
  const auto [timeout, pause] = std::pair(user_timeout_, longest_pause_);
  const bool dead = is_dead(tcp_state(socket), now);
  // This has the kernel try at once, and does not count as one of its own tries.
  if (last_.held) uncork(socket);
  if (user_timeout_ != timeout)
    set_option(socket, IPPROTO_TCP, TCP_USER_TIMEOUT, static_cast<int>(user_timeout_.count()));
  if (longest_pause_ != pause) {
    set_option(socket, IPPROTO_TCP, longest_pause_option,
               longest_pause_ > 0ms ? static_cast<int>(longest_pause_.count()) : usual_longest_pause(socket));
  }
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
