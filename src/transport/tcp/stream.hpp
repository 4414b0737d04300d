#pragma once

#include "os/clock.hpp"
#include "os/socket.hpp"
#include "transport/tcp/common.hpp"

namespace sennit::transport::tcp {

/// A socket whose bytes travel in the clear, or as the records of a TLS session. Counts are of plaintext, and
/// an error is -errno, as in os/socket.hpp. EBADMSG means that a record was not genuine.
class Stream {
 public:
  explicit Stream(Common& common) : common_(common) {}
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;
  ~Stream() { close(); }

  /// The session may be null.
  void open(os::Descriptor socket, std::unique_ptr<tls::Session> session);
  void close();
  [[nodiscard]] int socket() const { return socket_.get(); }
  [[nodiscard]] bool is_open() const { return static_cast<bool>(socket_); }
  [[nodiscard]] bool encrypted() const { return session_ != nullptr; }

  /// For a session that is new: takes its handshake as far as it can. True once the other end has proved
  /// itself, with that claim. Throws if it fails.
  bool shake(Bytes claim);

  /// The backlog leaves first, also if there are no segments.
  ssize_t send(memory::Segments segments, std::size_t total) {
    if (session_) return send_records(segments, total);
    return segments.size() == 1
               ? os::send_bytes(socket(), {static_cast<const std::byte*>(segments[0].iov_base), total})
               : os::send_segments(socket(), segments);
  }
  /// Bytes of records that count as sent, but for which the socket has had no room yet.
  [[nodiscard]] std::size_t backlog() const { return backlog_.size() - backlog_begin_; }
  [[nodiscard]] std::size_t unacknowledged() const { return backlog() + os::unacknowledged(socket()); }
  void next_is_heartbeat(bool padded) { next_ = padded ? Next::padded_heartbeat : Next::heartbeat; }
  /// An encrypted stream's next bytes wait in the kernel for the send after them, or for uncork().
  void next_is_corked() { next_ = Next::corked_data; }
  void uncork() {
    if (std::exchange(corked_, false)) os::uncork(socket());
  }
  /// A record whose length was raised on the way would wait for bytes that a slow stream does not bring. This
  /// says when padded heartbeats are to bring them, which is `patience` after it has first seen the need.
  os::Time padding_at(os::Time now, std::chrono::milliseconds patience);

  ssize_t receive(memory::Segments segments) {
    if (session_) return receive_records(segments);
    return segments.size() == 1 ? os::receive_bytes(socket(), {static_cast<std::byte*>(segments[0].iov_base),
                                                               segments[0].iov_len})
                                : os::receive_segments(socket(), segments);
  }
  /// The next receive has bytes that have left the socket already, so no event will tell of them.
  [[nodiscard]] bool buffered() const { return buffered_; }

 private:
  enum class Next : std::uint8_t { data, corked_data, heartbeat, padded_heartbeat };

  ssize_t send_records(memory::Segments segments, std::size_t total);
  bool seal(memory::Cursor& cursor, bool padded);
  ssize_t send_backlog();
  void drop_backlog();
  ssize_t receive_records(memory::Segments segments);

  Common& common_;
  os::Descriptor socket_;
  std::unique_ptr<tls::Session> session_;
  bool buffered_ = false;
  bool corked_ = false;
  Next next_ = Next::data;
  std::uint64_t sealed_ = 0;      ///< Bytes of records so far.
  std::uint64_t data_reach_ = 0;  ///< How far a record of data could claim to go.
  std::uint64_t goal_ = 0;        ///< An earlier value of that, which is to be sealed by `goal_at_`.
  os::Time goal_at_;
  std::vector<std::byte> backlog_;
  std::size_t backlog_begin_ = 0;
  std::vector<std::byte> unread_;  ///< Records that came behind those for which a receive had room.
};

}  // namespace sennit::transport::tcp
