#include "transport/tcp/lanes.hpp"

#include <algorithm>
#include <cerrno>

#include "os/socket.hpp"

namespace sennit::transport::tcp {
namespace {

/// The receiver reads one lane at a time, so the others' turns must fit in their receive buffers.
constexpr std::size_t turn_size = 128 * KiB;

}  // namespace

void choose_pacing(int socket, const Settings& settings) {
  if (settings.tcp_pacing || !os::is_nearby(socket)) os::restore_pacing(socket);
}

Lanes::Lanes(Common& common, Owner& owner, Bytes invitation, bool encrypted,
             std::chrono::milliseconds peer_timeout)
    : common_(common), owner_(owner), encrypted_(encrypted), peer_timeout_(peer_timeout) {
  for (std::size_t at = 0; at < invitation.size(); at += sizeof(Pass))
    lanes_.push_back(std::make_unique<Lane>(*this, load<Pass>(&invitation[at])));
}

// If a lane cannot be made, the listener never reports them all, and the main connection carries on alone.

void Lanes::dial(const SocketAddress& address) try {
  for (const auto& lane : lanes_) {
    os::Descriptor socket = os::connect_tcp(address);
    if (!socket) return close();
    lane->open(std::move(socket), tls::Session::Role::dialer);
    lane->state = Lane::State::dialling;
    lane->watch(EPOLLOUT);
  }
} catch (const Error&) {
  close();
}

bool Lanes::accept(const wire::StreamToken& token, os::Descriptor& socket) {
  for (const auto& lane : lanes_) {
    if (lane->state != Lane::State::missing || !wire::same_token(lane->pass.token, token)) continue;
    try {
      lane->open(std::move(socket), tls::Session::Role::listener);
      lane->set_up();
    } catch (const Error&) {
      close();
    }
    return true;
  }
  return false;
}

void Lanes::close() {
  for (const auto& lane : lanes_) {
    lane->set_full(false);
    lane->watch(0);
    lane->stream.close();
    lane->state = Lane::State::missing;
  }
}

bool Lanes::complete() const {
  return std::ranges::all_of(lanes_, [](const auto& lane) { return lane->state == Lane::State::connected; });
}

void Lanes::Lane::watch(std::uint32_t wanted) {
  lanes.common_.host.poller().update(stream.socket(), events, wanted, this);
  events = wanted;
}

void Lanes::Lane::set_full(bool full) {
  if (std::exchange(is_full, full) == full) return;
  lanes.full_ += full ? 1 : -1;
  lanes.common_.full += full ? 1 : -1;
  watch((events & ~EPOLLOUT) | (full ? EPOLLOUT : 0U));
}

void Lanes::Lane::open(os::Descriptor socket, tls::Session::Role role) {
  stream.open(std::move(socket),
              lanes.encrypted_ ? std::make_unique<tls::Session>(role, pass.key, pass.token) : nullptr);
}

/// Takes the next step from a connected socket to a lane.
void Lanes::Lane::set_up() {
  try {
    if (state != State::shaking) {
      os::tune_tcp(stream.socket(), lanes.peer_timeout_);
      choose_pacing(stream.socket(), lanes.common_.host.settings());
    }
    if (std::exchange(state, State::shaking) == State::dialling) {
      const std::vector<std::byte> opening = wire::stream_opening(pass.token);
      if (os::send_bytes(stream.socket(), opening) != std::ssize(opening)) return lanes.close();
    }
    if (stream.encrypted() && !stream.shake(pass.token)) return watch(EPOLLIN);
  } catch (const Error&) {
    return lanes.close();
  }
  watch(0);
  state = State::connected;
  if (lanes.complete()) lanes.owner_.on_lanes_complete();
}

void Lanes::Lane::on_ready(std::uint32_t ready) {
  if (state != State::connected) return set_up();
  // An error or a hang-up ends whichever wait there is.
  if ((ready & (EPOLLERR | EPOLLHUP)) != 0) ready = events;
  if ((ready & EPOLLOUT) != 0) {
    const ssize_t failure = stream.backlog() > 0 ? stream.send({}, 0) : 0;
    const bool waits = failure == -EAGAIN || failure == -EINTR;
    set_full(waits);
    if (failure < 0 && !waits) lanes.owner_.on_lane_failure(static_cast<int>(-failure));
  }
  if ((ready & EPOLLIN) != 0) lanes.owner_.on_lane_input();
}

Lanes::Sent Lanes::send(memory::Cursor& cursor) {
  Lane& lane = *lanes_[turn_];
  std::array<iovec, 64> room{};
  const memory::Segments segments = cursor.peek(room, turn_size - sent_in_turn_);
  const std::size_t total = memory::total_size(segments);
  Sent sent{static_cast<std::uint8_t>(turn_), lane.stream.send(segments, total)};
  if (sent.count == -EAGAIN || sent.count == -EINTR) sent.count = 0;
  if (sent.count < 0) return sent;
  const auto count = static_cast<std::size_t>(sent.count);
  cursor.skip(count);
  sent_in_turn_ += count;
  lane.set_full(count < total || lane.stream.backlog() > 0);
  if (sent_in_turn_ == turn_size) {
    sent_in_turn_ = 0;
    turn_ = (turn_ + 1) % lanes_.size();
  }
  return sent;
}

bool Lanes::send_heartbeat(std::size_t lane) {
  Stream& stream = lanes_[lane]->stream;
  std::byte nothing{};
  const iovec beat{&nothing, 1};
  // The peer reads nothing else until it has this byte, so the next heartbeat must be able to end that wait.
  stream.next_is_heartbeat(true);
  const bool sent = stream.send({&beat, 1}, 1) == 1;
  if (sent && stream.backlog() > 0) lanes_[lane]->set_full(true);
  return sent;
}

void Lanes::await_input(std::size_t lane, bool wanted) {
  lanes_[lane]->watch((lanes_[lane]->events & ~EPOLLIN) | (wanted ? EPOLLIN : 0U));
}

std::size_t Lanes::unacknowledged() const {
  std::size_t total = 0;
  for (const auto& lane : lanes_) total += lane->stream.is_open() ? lane->stream.unacknowledged() : 0;
  return total;
}

}  // namespace sennit::transport::tcp
