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

Lanes::Lanes(Host& host, os::Watcher& watcher, const wire::StreamToken& token, std::size_t count,
             std::chrono::milliseconds peer_timeout)
    : host_(host), peer_timeout_(peer_timeout), watcher_(watcher) {
  for (std::size_t lane = 0; lane < count; ++lane) {
    lanes_.push_back(std::make_unique<Lane>(*this, wire::token_of_stream(token, lane)));
  }
}

void Lanes::tune(int socket) const {
  os::tune_tcp(socket, peer_timeout_);
  choose_pacing(socket, host_.settings());
}

void Lanes::dial(const SocketAddress& address) {
  for (const auto& lane : lanes_) {
    lane->socket = os::connect_tcp(address);
    if (!lane->socket) return close();
    lane->watch(EPOLLOUT);
  }
}

bool Lanes::accept(const wire::StreamToken& token, os::Descriptor& socket) {
  for (const auto& lane : lanes_) {
    if (lane->connected || !wire::same_token(lane->token, token)) continue;
    lane->socket = std::move(socket);
    lane->connected = true;
    tune(lane->socket.get());
    return true;
  }
  return false;
}

void Lanes::close() {
  for (const auto& lane : lanes_) {
    lane->watch(0);
    lane->socket.reset();
    lane->connected = false;
  }
}

bool Lanes::complete() const {
  return std::ranges::all_of(lanes_, [](const auto& lane) { return lane->connected; });
}

void Lanes::Lane::watch(std::uint32_t wanted) {
  lanes.host_.poller().update(socket.get(), events, wanted, this);
  events = wanted;
}

void Lanes::Lane::on_ready(std::uint32_t ready) {
  if (connected) {
    // An error or a hang-up ends whichever wait there is.
    return lanes.watcher_.on_ready((ready & (EPOLLERR | EPOLLHUP)) != 0 ? events : ready);
  }
  // If a lane cannot be made, the peer never reports them all, and the main connection carries on alone.
  watch(0);
  const std::vector<std::byte> opening = wire::stream_opening(token);
  connected = os::send_bytes(socket.get(), opening) == std::ssize(opening);
  if (!connected) return lanes.close();
  lanes.tune(socket.get());
}

Lanes::Sent Lanes::send(memory::Cursor& cursor) {
  Lane& lane = *lanes_[turn_];
  std::array<iovec, 64> room{};
  const memory::Segments segments = cursor.peek(room, turn_size - sent_in_turn_);
  Sent sent{static_cast<std::uint8_t>(turn_), os::send_segments(lane.socket.get(), segments)};
  if (sent.count == -EAGAIN || sent.count == -EINTR) sent.count = 0;
  if (sent.count < 0) return sent;
  const auto count = static_cast<std::size_t>(sent.count);
  cursor.skip(count);
  sent_in_turn_ += count;
  if (count < memory::total_size(segments)) {
    full_ = true;
    lane.watch(lane.events | EPOLLOUT);
  } else if (sent_in_turn_ == turn_size) {
    sent_in_turn_ = 0;
    turn_ = (turn_ + 1) % lanes_.size();
  }
  return sent;
}

void Lanes::on_room() {
  full_ = false;
  lanes_[turn_]->watch(lanes_[turn_]->events & ~EPOLLOUT);
}

void Lanes::await_input(std::size_t lane, bool wanted) {
  lanes_[lane]->watch((lanes_[lane]->events & ~EPOLLIN) | (wanted ? EPOLLIN : 0U));
}

std::size_t Lanes::unacknowledged() const {
  std::size_t total = 0;
  for (const auto& lane : lanes_) total += lane->connected ? os::unacknowledged(lane->socket.get()) : 0;
  return total;
}

}  // namespace sennit::transport::tcp
