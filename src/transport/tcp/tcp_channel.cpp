#include "transport/tcp/tcp_channel.hpp"

#include <algorithm>
#include <cerrno>
#include <system_error>

#include "os/socket.hpp"

namespace sennit::transport::tcp {
namespace {

using namespace std::chrono_literals;

constexpr std::size_t header_size = sizeof(wire::Header);
/// Gathered bytes leave as soon as they fill the largest segment that the kernel builds.
constexpr std::size_t flush_size = 60 * KiB;
/// From this size, payload is cheaper to send by a call of its own than by one more copy.
constexpr std::size_t direct_size = 32 * KiB;
/// From this size, it is also cheaper to receive by a call of its own.
constexpr std::size_t landing_size = 128 * KiB;
/// A lone payload takes the lanes from this size.
constexpr std::size_t lone_stripe_size = 256 * KiB;
constexpr std::size_t max_payload = 4 * MiB;
constexpr std::size_t bulk_read_ahead = 256;
constexpr std::size_t max_segments = 256;
/// After a write of this many frames, the next two wait for a poll. Otherwise the first frame of each burst
/// would leave alone, and a window of sends that is refilled as receipts come would crumble into single ones.
constexpr unsigned least_burst = 8;
/// That is forgotten after this time, which covers a round trip within a site.
constexpr auto burst_memory = 2ms;
constexpr unsigned reads_per_poll = 8;

wire::Header payload_header(std::size_t size) {
  return {static_cast<std::uint32_t>(size), wire::Type::payload};
}

/// `number` is an errno, or 0 for the end of the stream.
Error connection_lost(int number) {
  if (number == 0 || number == ECONNRESET || number == EPIPE)
    return {Errc::peer_lost, "its process ended or closed the connection"};
  if (number == EBADMSG) {
    return {Errc::peer_lost,
            "its encrypted bytes were changed on the way. Look for a faulty or hostile device on the path."};
  }
  if (number == ETIMEDOUT || number == EHOSTUNREACH || number == ENETUNREACH || number == EHOSTDOWN) {
    return make_error(Errc::peer_lost,
                      "the network to it is cut ({}). If it is only slow, raise FI_SENNIT_PEER_TIMEOUT.",
                      std::generic_category().message(number));
  }
  return {Errc::peer_lost, os::system_error("use the connection", number).what()};
}

}  // namespace

TcpChannel::TcpChannel(Common& common, Connection connection)
    : common_(common),
      local_(connection.local),
      dialled_(connection.dialled),
      path_(connection.peer_timeout) {
  stream_.open(std::move(connection.socket), std::move(connection.session));
  const auto remote = os::remote_address(stream_.socket());
  std::string reason = remote ? "reached at " + remote->text() : "reached through a Unix socket";
  if (!connection.remarks.empty()) reason += "; " + connection.remarks;
  traits_ = {
      .link = "tcp",
      .reason = std::move(reason),
      .max_body = max_body,
      .eager_limit = MiB,
      // Anyone on the path can acknowledge bytes, and a host does so for records that are then refused.
      .host_acknowledges = !stream_.encrypted(),
      .keeps_receipts = stream_.encrypted(),
      .encrypted = stream_.encrypted()};
  if (!local_) choose_pacing(stream_.socket(), common_.host.settings());
  common_.host.poller().add(stream_.socket(), events_, this);
}

TcpChannel::~TcpChannel() { close(); }

void TcpChannel::close() {
  if (!stream_.is_open()) return;
  flush();
  receiver_ = nullptr;
  watched_ = false;
  set_full(false);
  update_events();
  unlink();
  // The lanes live as long as the channel, since this may run inside an event of theirs.
  if (lanes_) lanes_->close();
  common_.lanes -= lanes_ ? lanes_->count() : 0;
  stream_.close();
  common_.retirements = true;
  if (common_.last_heard == this) common_.last_heard = nullptr;
}

void TcpChannel::end(const Error& reason) {
  broken_ = true;
  receiver_->on_closed(reason);
  close();
}

void TcpChannel::set_watched(bool watched) {
  watched_ = watched;
  update_events();
}

void TcpChannel::set_full(bool full) {
  if (full == full_) return;
  full_ = full;
  common_.full += full ? 1 : -1;
  update_events();
}

void TcpChannel::update_events() {
  const std::uint32_t events = (watched_ && !awaiting_lane_ ? EPOLLIN : 0U) | (full_ ? EPOLLOUT : 0U);
  common_.host.poller().update(stream_.socket(), events_, events, this);
  events_ = events;
}

void TcpChannel::on_ready(std::uint32_t events) {
  if ((events & EPOLLOUT) != 0) {
    judge_network(false);
    set_full(false);
    flush();
  }
  if ((events & ~EPOLLOUT) != 0) read();
}

// Output

std::byte* TcpChannel::room(std::size_t size) {
  if (!output_) [[unlikely]] {
    if (common_.spare_outputs.empty()) {
      output_ = std::make_unique_for_overwrite<Storage::element_type>();
    } else {
      output_ = std::move(common_.spare_outputs.back());
      common_.spare_outputs.pop_back();
    }
  }
  // Unless the socket is full, flush_size keeps the end of the buffer far away.
  return end_ + size <= buffer_size ? output_->bytes.data() + end_ : nullptr;
}

std::byte* TcpChannel::reserve(std::size_t size) {
  std::byte* frame = owed_ == 0 && !full_ ? room(header_size + size) : nullptr;
  return frame == nullptr ? nullptr : frame + header_size;
}

bool TcpChannel::gathering(bool more) const {
  return more || (common_.gathers && (common_.polling || sent_in_poll_ == common_.polls ||
                                      (expects_burst_ > 0 && (linked() || os::now() < burst_ends_))));
}

void TcpChannel::hold() {
  if (linked()) return;
  common_.holding.push_back(*this);
  asked_ = !common_.polling;
  if (asked_) common_.host.poll_soon();
}

void TcpChannel::stop_holding() {
  unlink();
  if (std::exchange(asked_, false) && !common_.polling) common_.host.cancel_poll_soon();
}

void TcpChannel::commit(wire::Header header, bool more) {
  store(output_->bytes.data() + end_, header);
  end_ += header_size + header.size;
  ++gathered_;
  if (header.type == wire::Type::receipt && traits_.keeps_receipts) [[unlikely]]
    return write_receipt(more);
  // A frame that announces payload must not leave without it, however full the buffer is.
  if (gathering(more) && end_ < (more ? buffer_size / 2 : flush_size)) {
    hold();
  } else {
    flush();
  }
}

/// With `more` it waits in the kernel, to share a packet with the program's answer. It starts no burst.
[[gnu::noinline]] void TcpChannel::write_receipt(bool more) {
  const std::uint64_t sent_in_poll = sent_in_poll_;
  if (more) stream_.next_is_corked();
  flush();
  sent_in_poll_ = sent_in_poll;
  if (more) hold();
}

std::size_t TcpChannel::copy_payload(memory::Segments segments, std::size_t total, bool more) {
  std::byte* frame = room(header_size + total);
  if (frame == nullptr) return 0;
  memory::Cursor(segments, total).gather(frame + header_size, total);
  commit(payload_header(total), more);
  return total;
}

void TcpChannel::announce_payload(const iovec& first) {
  const auto source = reinterpret_cast<std::uintptr_t>(first.iov_base);
  const std::size_t fillers = first.iov_len > max_body && string_copies_can_crawl
                                  ? fillers_before_payload(end_ - begin_ + header_size, source)
                                  : 0;
  std::byte* frame = room((fillers + 1) * header_size);
  for (std::size_t i = 0; i < fillers; ++i) frame = store(frame, payload_header(0));
  store(frame, payload_header(owed_));
  end_ += (fillers + 1) * header_size;
}

// The kernel copies the bytes. Splicing would be faster, but pages cannot be taken back from a socket, so a
// peer could read a buffer after its cancel.
std::size_t TcpChannel::write_payload(memory::Segments segments, bool more) {
  if (full_) return 0;
  const std::size_t total = memory::total_size(segments);
  if (owed_ == 0 && total < direct_size && gathering(more)) return copy_payload(segments, total, more);
  if (!pending_control_.empty()) [[unlikely]]
    append_control_frames();
  // A lone message of middling size would only be delayed by its markers.
  if (striping_ && owed_ == 0 &&
      (total > lone_stripe_size || (total >= direct_size && sent_in_poll_ == common_.polls)))
    return stripe(segments, total);

  std::array<iovec, max_segments + 1> parts;  // NOLINT(cppcoreguidelines-pro-type-member-init)
  if (owed_ == 0) {
    owed_ = std::min(total, max_payload);
    announce_payload(segments.front());
  }
  const memory::Segments payload = memory::Cursor(segments, total).peek(std::span(parts).subspan(1), owed_);
  const std::size_t held = end_ - begin_;
  gathered_ = expects_burst_ = 0;
  parts[0] = {held > 0 ? output_->bytes.data() + begin_ : nullptr, held};
  const std::size_t sent = send(std::span(parts).first(payload.size() + 1));
  stop_holding();
  consume(std::min(sent, held));
  const std::size_t taken = sent - std::min(sent, held);
  owed_ -= taken;
  // After a short count the engine waits for a poll that reports work, even if the socket is not full.
  if ((taken < total && !full_) || !pending_control_.empty()) hold();
  return taken;
}

/// Returns how many bytes need not be offered again.
std::size_t TcpChannel::send(memory::Segments segments) {
  const std::size_t total = memory::total_size(segments);
  if (broken_) {
    dropped_ += total;
    return total;
  }
  sent_in_poll_ = common_.polling ? 0 : common_.polls;
  written_ = true;
  const ssize_t count = stream_.send(segments, total);
  if (count < 0 && count != -EAGAIN && count != -EINTR) {
    break_off(static_cast<int>(-count));
    dropped_ += total;
    return total;
  }
  const auto sent = static_cast<std::size_t>(std::max<ssize_t>(count, 0));
  if (sent < total || stream_.backlog() > 0) {
    set_full(true);
    judge_network(true);
  }
  return sent;
}

void TcpChannel::break_off(int number) {
  write_error_ = number;
  broken_ = true;
  // After an error of our own, such as a want of memory, the socket is healthy and no read would end.
  shutdown(stream_.socket(), SHUT_RDWR);
}

void TcpChannel::consume(std::size_t size) {
  begin_ += size;
  if (begin_ < end_) return;
  begin_ = end_ = 0;
  if (output_ && common_.spare_outputs.size() < common_.spare_outputs.capacity()) {
    common_.spare_outputs.push_back(std::move(output_));
  }
  output_.reset();
}

void TcpChannel::flush() {
  stop_holding();
  if (!pending_control_.empty()) [[unlikely]]
    append_control_frames();
  if (full_) return;
  if (begin_ == end_) {
    if (stream_.backlog() > 0) send({});
    return stream_.uncork();
  }
  if (expects_burst_ > 0) --expects_burst_;
  if (std::exchange(gathered_, 0) >= least_burst && common_.remembers_bursts) {
    expects_burst_ = 2;
    burst_ends_ = os::now() + burst_memory;
  }
  const iovec held{output_->bytes.data() + begin_, end_ - begin_};
  consume(send({&held, 1}));
}

std::size_t TcpChannel::undelivered() {
  // What a Unix socket holds survives this process.
  return dropped_ + end_ - begin_ + (local_ || !written_ ? 0 : unacknowledged());
}

std::size_t TcpChannel::unacknowledged() const {
  return stream_.unacknowledged() + (striping_ ? lanes_->unacknowledged() : 0);
}

/// Also ends the channel if the path is dead, and says in `check_at_` when to look again.
bool TcpChannel::needs_heartbeat(os::PathWatch& path, int socket, os::Time now) {
  if (path.is_dead(socket, now)) end(path.failure());
  common_.stalls |= path.stalled();
  // Only a later record shows the peer that one was dropped.
  const os::Time due = path.heartbeat_at(stream_.encrypted());
  check_at_ = std::min(check_at_, path.state().queued ? now : due);
  return now >= due && is_idle();
}

os::Time TcpChannel::check_paths(os::Time now) {
  if (local_ || retired()) return os::never;
  if (!written_ && now < check_at_) return check_at_;
  const bool written = written_ && unacknowledged() > 0;
  const os::Time padding_at = stream_.padding_at(now, path_.heartbeat_period());
  check_at_ = padding_at;
  if (needs_heartbeat(path_, stream_.socket(), now) || (now >= padding_at && is_idle())) {
    stream_.next_is_heartbeat(padding_at != os::never);
    tell(payload_header(0), {});
  }
  for (std::size_t lane = 0; striping_ && lane < lanes_->count() && !retired(); ++lane) {
    if (needs_heartbeat(lanes_->path(lane), lanes_->stream(lane).socket(), now)) send_lane_heartbeat(lane);
  }
  if (retired()) return os::never;
  const bool holds_frames = begin_ < end_ || owed_ > 0;
  if (!holds_frames && !pending_control_.empty()) flush();
  written_ = written;
  return check_at_;
}

// Input

bool TcpChannel::read() {
  bool drained = false;
  // A lane's marker and buffered bytes have left the socket, so no event would bring us back for them.
  for (unsigned reads = 0;
       ((reads < reads_per_poll && !drained) || lane_left_ > 0 || stream_.buffered()) && !retired();
       ++reads) {
    if (lane_left_ > 0 && reads >= 4 * reads_per_poll && !lanes_->stream(lane_).buffered()) {
      await_lane(true);
      break;
    }
    const ssize_t count = lane_left_ > 0 ? read_lane() : read_once(drained);
    if (count > 0) continue;
    if (count == -EAGAIN || count == -EINTR) return reads > 0;
    end(connection_lost(count == 0 ? write_error_ : static_cast<int>(-count)));
  }
  return true;
}

ssize_t TcpChannel::read_once(bool& drained) {
  std::byte* input = common_.input->bytes.data();
  // The end of a partial frame is read behind room for its start, which is copied in only if bytes come.
  const MutableBytes ahead(input + partial_.size(), bulk_ && payload_left_ == 0 && partial_.empty()
                                                        ? bulk_read_ahead
                                                        : buffer_size - partial_.size());
  std::array<iovec, max_segments + 1> parts;  // NOLINT(cppcoreguidelines-pro-type-member-init)
  const memory::Segments landing =
      payload_left_ > 0 && bulk_ ? receiver_->landing(std::span(parts).first(max_segments), payload_left_)
                                 : memory::Segments();
  const std::size_t direct = memory::total_size(landing);
  std::size_t wanted = ahead.size();
  ssize_t count = 0;
  if (direct == 0) {
    const iovec all{ahead.data(), ahead.size()};
    count = stream_.receive({&all, 1});
  } else {
    if (landing.data() != parts.data()) std::ranges::copy(landing, parts.begin());
    parts[landing.size()] = {input, bulk_read_ahead};
    wanted = direct + bulk_read_ahead;
    count = stream_.receive(std::span(parts).first(landing.size() + 1));
  }
  if (count <= 0) return count;

  common_.last_heard = this;
  const auto size = static_cast<std::size_t>(count);
  const std::size_t landed = std::min(size, direct);
  drained = size < wanted;
  if (landed > 0) {
    payload_left_ -= landed;
    receiver_->on_landed(landed);
  }
  copy_bytes(input, partial_.data(), partial_.size());
  if (size > landed) parse({input, partial_.size() + size - landed});
  return count;
}

void TcpChannel::parse(Bytes bytes) {
  const bool was_bulk = std::exchange(bulk_, bulk_ && payload_left_ > 0);
  const bool short_read = bytes.size() < bulk_read_ahead;
  while (!bytes.empty() && lane_left_ == 0 && !retired()) {
    if (payload_left_ > 0) {
      const std::size_t piece = std::min(payload_left_, bytes.size());
      payload_left_ -= piece;
      receiver_->on_payload(bytes.first(piece));
      bytes = bytes.subspan(piece);
      continue;
    }
    if (bytes.size() < header_size) break;
    const auto header = load<wire::Header>(bytes.data());
    if (header.type == wire::Type::payload) {
      payload_left_ = header.size;
      bulk_ = header.size >= landing_size && common_.lands;
      bytes = bytes.subspan(header_size);
    } else if (header.size > max_body) {
      end(make_error(Errc::protocol, "it sent a frame of {} bytes, over the limit of {}", header.size,
                     max_body));
    } else if (bytes.size() >= header_size + header.size) {
      if (header.type < wire::Type::first_private) [[likely]] {
        receiver_->on_frame(header, bytes.data() + header_size);
      } else if (!on_private(header, bytes.data() + header_size)) {
        end({Errc::protocol, "it sent a frame about further streams that breaks the wire format"});
      }
      bytes = bytes.subspan(header_size + header.size);
    } else {
      break;
    }
  }
  // One short frame between large messages does not mean that small ones follow.
  bulk_ = bulk_ || (was_bulk && short_read) || lane_left_ > 0;
  partial_.assign(bytes.begin(), bytes.end());
}

}  // namespace sennit::transport::tcp
