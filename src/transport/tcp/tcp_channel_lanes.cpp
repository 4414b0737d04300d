// How a channel comes to have lanes, and how payload goes over them.
//
//   dialer                           listener
//   lanes_wanted, if it wants -->
//                             <--    lanes_invited, if either wants
//   lanes_wanted, if too many -->    and a smaller invitation follows
//   a connection for each     -->    with a TLS handshake of its own, if the pair encrypts
//                             <--    lanes_ready; from here on, either end may use them
#include <algorithm>
#include <cerrno>

#include "os/socket.hpp"
#include "transport/tcp/tcp_channel.hpp"

namespace sennit::transport::tcp {
namespace {

using namespace std::chrono_literals;

enum class Private : std::uint8_t { lanes_wanted = 128, lanes_invited, lanes_ready, on_lane, lane_heartbeat };

/// The network was the limit this many times in a row, and for this long in all.
constexpr unsigned waits_for_lanes = 4;
constexpr auto time_for_lanes = 20ms;
/// If a socket took longer than this to fill, the program had nothing to send meanwhile.
constexpr auto longest_filling = 2ms;

wire::Header header_of(Private type, std::size_t size, std::size_t number) {
  return {static_cast<std::uint32_t>(size), static_cast<wire::Type>(type), static_cast<std::uint8_t>(number)};
}

}  // namespace

/// Lanes help only if the network is what keeps the socket full, and neither end's processor: the peer's
/// window stays open, and waiting for room takes far longer than filling it did. Where a processor is the
/// limit, lanes cost an eighth of the speed.
void TcpChannel::judge_network(bool full) {
  if (local_ || lanes_ || wanted_lanes_ || common_.host.settings().tcp_streams == 1) return;
  const os::Time now = os::now();
  if (full) {
    full_since_ = os::network_limits(stream_.socket()) ? now : os::never;
    return;
  }
  const bool limited = full_since_ < now &&
                       (now - full_since_) / 2 >
                           std::min<std::chrono::nanoseconds>(full_since_ - room_since_, longest_filling) &&
                       os::network_limits(stream_.socket());
  room_since_ = now;
  waits_ = limited ? waits_ + 1 : 0;
  waited_ = limited ? waited_ + (now - full_since_) : 0ns;
  wanted_lanes_ = waits_ >= waits_for_lanes && waited_ >= time_for_lanes;
  if (!wanted_lanes_) return;
  if (dialled_) {
    tell(header_of(Private::lanes_wanted, 0, lanes_allowed()), {});
  } else {
    invite_lanes(Lanes::most);
  }
}

/// Lanes only add speed, so they leave most descriptors to connections and to the program.
std::size_t TcpChannel::lanes_allowed() const {
  const std::size_t budget = os::descriptor_limit() / 4;
  return std::min<std::size_t>(common_.host.settings().tcp_streams, budget - std::min(budget, common_.lanes));
}

void TcpChannel::make_lanes(Bytes invitation) {
  Lanes::Owner& owner = *this;
  lanes_ = std::make_unique<Lanes>(common_, owner, invitation, stream_.encrypted(), path_.timeout());
  common_.lanes += lanes_->count();
}

void TcpChannel::drop_lanes() {
  if (lanes_) common_.lanes -= std::exchange(lanes_, nullptr)->count();
}

void TcpChannel::invite_lanes(std::size_t most) {
  if (striping_ || most >= invited_) return;
  drop_lanes();
  const std::size_t count = std::min(most, lanes_allowed());
  invited_ = count;
  if (count < 2) return;
  std::vector<std::byte> invitation(count * sizeof(Lanes::Pass));
  wire::fill_random(invitation);
  make_lanes(invitation);
  tell(header_of(Private::lanes_invited, invitation.size(), count), invitation);
}

bool TcpChannel::accept_lane(const wire::StreamToken& token, os::Descriptor& socket) {
  return !retired() && !dialled_ && lanes_ && lanes_->accept(token, socket);
}

void TcpChannel::on_lanes_complete() {
  if (dialled_) return;
  tell(header_of(Private::lanes_ready, 0, 0), {});
  start_striping();
}

void TcpChannel::start_striping() {
  striping_ = true;
  traits_.reason +=
      fmt::format("; the network limits each flow, so bulk data takes {} streams", lanes_->count());
}

/// Our own frames cannot interrupt a payload, so they wait for its end.
void TcpChannel::tell(wire::Header header, Bytes body) {
  for (const Bytes part : {bytes_of(header), body})
    pending_control_.insert(pending_control_.end(), part.begin(), part.end());
  hold();
}

void TcpChannel::append_control_frames() {
  std::byte* frames = owed_ == 0 ? room(pending_control_.size()) : nullptr;
  if (frames == nullptr) return;
  std::ranges::copy(pending_control_, frames);
  end_ += pending_control_.size();
  pending_control_.clear();
}

/// False if the frame breaks the wire format.
bool TcpChannel::on_private(wire::Header header, const std::byte* body) {
  const std::size_t number = header.flags;
  switch (static_cast<Private>(header.type)) {
    case Private::lanes_wanted:
      if (!dialled_ && !local_) invite_lanes(number);
      return !dialled_;
    case Private::lanes_invited: {
      // Each further invitation is smaller, and replaces the last.
      if (!dialled_ || striping_ || header.size != number * sizeof(Lanes::Pass) || number < 2 ||
          number >= std::exchange(invited_, number))
        return false;
      drop_lanes();
      if (const std::size_t allowed = lanes_allowed(); number > allowed) {
        tell(header_of(Private::lanes_wanted, 0, allowed), {});
        return true;
      }
      make_lanes({body, header.size});
      if (const auto address = os::remote_address(stream_.socket())) lanes_->dial(*address);
      return true;
    }
    case Private::lanes_ready:
      if (!dialled_ || striping_ || !lanes_ || !lanes_->complete()) return false;
      start_striping();
      return true;
    case Private::on_lane:
      if (!striping_ || header.size != sizeof(std::uint32_t) || number >= lanes_->count()) return false;
      lane_ = number;
      lane_left_ = load<std::uint32_t>(body);
      return true;
    case Private::lane_heartbeat:
      if (!striping_ || header.size != 0 || number >= lanes_->count()) return false;
      lane_ = number;
      lane_left_ = 1;
      lane_heartbeat_ = true;
      return true;
  }
  return false;
}

std::size_t TcpChannel::stripe(memory::Segments segments, std::size_t total) {
  constexpr std::size_t marker_size = sizeof(wire::Header) + sizeof(std::uint32_t);
  memory::Cursor cursor(segments, total);
  written_ = true;
  while (cursor.left() > 0 && !lanes_->full() && !broken_) {
    std::byte* marker = room(marker_size);
    if (marker == nullptr) break;
    const auto [lane, count] = lanes_->send(cursor);
    if (count < 0) break_off(static_cast<int>(-count));
    if (count <= 0) continue;
    store(store(marker, header_of(Private::on_lane, sizeof(std::uint32_t), lane)),
          static_cast<std::uint32_t>(count));
    end_ += marker_size;
  }
  flush();
  return broken_ ? total : total - cursor.left();
}

void TcpChannel::send_lane_heartbeat(std::size_t lane) {
  if (lanes_->send_heartbeat(lane)) tell(header_of(Private::lane_heartbeat, 0, lane), {});
}

/// Like read_once(), while the next bytes are on a lane. The frames after their marker wait in `partial_`.
ssize_t TcpChannel::read_lane() {
  const MutableBytes input = common_.input->bytes;
  std::array<iovec, 64> room{};
  const memory::Segments landing =
      lane_heartbeat_ ? memory::Segments() : receiver_->landing(room, lane_left_);
  const bool lands = memory::total_size(landing) > 0;
  const iovec aside{input.data(), std::min(input.size(), lane_left_)};
  const ssize_t count = lanes_->stream(lane_).receive(lands ? landing : memory::Segments(&aside, 1));
  if (count == -EAGAIN) await_lane(true);
  if (count <= 0) return count;
  const auto size = static_cast<std::size_t>(count);
  bulk_ = true;
  common_.last_heard = this;
  lane_left_ -= size;
  if (lane_left_ == 0) await_lane(false);
  if (lands) {
    receiver_->on_landed(size);
  } else if (!std::exchange(lane_heartbeat_, false)) {
    receiver_->on_payload(input.first(size));
  }
  if (lane_left_ == 0 && !retired()) {
    copy_bytes(input.data(), partial_.data(), partial_.size());
    parse(input.first(partial_.size()));
  }
  return count;
}

/// While we wait for a lane, what the main connection holds is no reason to wake.
void TcpChannel::await_lane(bool waiting) {
  if (std::exchange(awaiting_lane_, waiting) == waiting) return;
  lanes_->await_input(lane_, waiting);
  update_events();
}

}  // namespace sennit::transport::tcp
