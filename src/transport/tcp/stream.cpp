#include "transport/tcp/stream.hpp"

#include <algorithm>
#include <cerrno>

namespace sennit::transport::tcp {
namespace {

constexpr std::size_t max_record = tls::max_plaintext + tls::record_overhead;
/// Records leave in batches of this size, so that the peer opens one while we seal the next.
constexpr std::size_t batch_size = 15 * max_record;
/// TLS refuses a header that claims more.
constexpr std::size_t longest_claim = tls::max_plaintext + 256;

bool is_failure(ssize_t count) { return count < 0 && count != -EAGAIN && count != -EINTR; }

}  // namespace

void Stream::open(os::Descriptor socket, std::unique_ptr<tls::Session> session) {
  if (session && !common_.scratch) {
    common_.records.reserve(batch_size + 2 * max_record);
    common_.scratch = std::make_unique_for_overwrite<Storage::element_type>();
  }
  socket_ = std::move(socket);
  session_ = std::move(session);
}

void Stream::close() {
  drop_backlog();
  buffered_ = false;
  socket_.reset();
  session_.reset();
}

// Nothing follows a handshake until both ends have finished it, and an empty socket has room for all of it.
bool Stream::shake(Bytes claim) {
  const ssize_t count = os::receive_bytes(socket(), common_.scratch->bytes);
  if (count == 0 || is_failure(count)) fail(Errc::peer_lost, "it hung up during the TLS handshake");
  Bytes input = Bytes(common_.scratch->bytes).first(static_cast<std::size_t>(std::max<ssize_t>(count, 0)));
  tls::Output& output = common_.records;
  output.clear();
  const bool ended = session_->shake(input, output);
  if (!input.empty() || (ended && !session_->was_claimed(claim)) ||
      (!output.empty() && os::send_bytes(socket(), output) != std::ssize(output))) {
    fail(Errc::denied, "the TLS handshake was disturbed");
  }
  return ended;
}

os::Time Stream::padding_at(os::Time now, std::chrono::milliseconds patience) {
  if (sealed_ >= goal_) {
    goal_ = data_reach_;
    goal_at_ = now + patience;
  }
  return sealed_ < goal_ ? goal_at_ : os::never;
}

void Stream::drop_backlog() {
  if (backlog() > 0) --common_.backlogs;
  backlog_ = std::vector<std::byte>();
  backlog_begin_ = 0;
}

/// 0 if none is left.
ssize_t Stream::send_backlog() {
  if (backlog() == 0) return 0;
  const ssize_t count = os::send_bytes(socket(), Bytes(backlog_).subspan(backlog_begin_));
  if (count < 0) return count;
  if (static_cast<std::size_t>(count) < backlog()) {
    backlog_begin_ += static_cast<std::size_t>(count);
    return -EAGAIN;
  }
  drop_backlog();
  return 0;
}

/// Short segments share a record.
bool Stream::seal(memory::Cursor& cursor, bool padded) {
  const std::size_t size = std::min(cursor.left(), tls::max_plaintext);
  iovec room{};
  const iovec next = cursor.peek({&room, 1}, size).front();
  if (next.iov_len == size) {
    cursor.skip(size);
    return session_->seal({static_cast<const std::byte*>(next.iov_base), size}, common_.records, padded);
  }
  cursor.gather(common_.scratch->bytes.data(), size);
  return session_->seal(Bytes(common_.scratch->bytes).first(size), common_.records, padded);
}

[[gnu::noinline]] ssize_t Stream::send_records(memory::Segments segments, std::size_t total) try {
  const Next kind = std::exchange(next_, Next::data);
  if (const ssize_t failure = send_backlog(); failure < 0 || total == 0) return failure;
  tls::Output& records = common_.records;
  memory::Cursor cursor(segments, total);
  while (cursor.left() > 0 && backlog() == 0) {
    records.clear();
    // The last record does not travel alone.
    while (cursor.left() > 0 && (records.size() < batch_size || cursor.left() <= tls::max_plaintext)) {
      if (!seal(cursor, kind == Next::padded_heartbeat)) return -session_->failure();
    }
    sealed_ += records.size();
    corked_ = kind == Next::corked_data;
    if (kind == Next::data || corked_) data_reach_ = sealed_ + longest_claim;
    const ssize_t count = os::send_bytes(socket(), records, corked_);
    if (is_failure(count)) return count;
    if (count == std::ssize(records)) continue;
    backlog_.assign(records.begin() + std::max<ssize_t>(count, 0), records.end());
    ++common_.backlogs;
    common_.host.poll_soon();
  }
  return static_cast<ssize_t>(total - cursor.left());
} catch (const std::bad_alloc&) {
  return -ENOMEM;
}

[[gnu::noinline]] ssize_t Stream::receive_records(memory::Segments segments) try {
  const std::size_t room = memory::total_size(segments);
  Bytes input = unread_;
  if (!buffered_) {
    // Whatever has no room must be copied aside, so little more is read than fits.
    const std::size_t wanted = std::min((room / tls::max_plaintext + 1) * max_record, buffer_size);
    const ssize_t count = os::receive_bytes(socket(), MutableBytes(common_.scratch->bytes).first(wanted));
    if (count <= 0) return count;
    input = Bytes(common_.scratch->bytes).first(static_cast<std::size_t>(count));
  }
  std::size_t total = 0;
  for (const iovec& segment : segments) {
    const auto count = session_->open(input, {static_cast<std::byte*>(segment.iov_base), segment.iov_len});
    if (!count) return -session_->failure();
    total += *count;
    if (*count < segment.iov_len) break;
  }
  const std::optional<bool> more = total == room ? session_->can_open(input) : false;
  if (!more) return -session_->failure();
  buffered_ = *more;
  if (!input.empty() || !unread_.empty()) unread_ = std::vector(input.begin(), input.end());
  return total > 0 ? static_cast<ssize_t>(total) : -EAGAIN;
} catch (const std::bad_alloc&) {
  return -ENOMEM;
}

}  // namespace sennit::transport::tcp
