#pragma once

#include <memory>
#include <vector>

#include "transport/tcp/lanes.hpp"

namespace sennit::transport::tcp {

constexpr std::size_t max_body = 16 * KiB;

/// Frames on a stream socket. The first frame after a poll leaves at once; the rest of a burst is gathered.
class TcpChannel final : public transport::Channel, public ListHook<>, os::Watcher, Lanes::Owner {
 public:
  TcpChannel(Common& common, Connection connection);
  ~TcpChannel() override;

  std::byte* reserve(std::size_t size) override;
  void commit(wire::Header header, bool more) override;
  std::size_t write_payload(memory::Segments segments, bool more) override;
  [[nodiscard]] std::size_t undelivered() override;
  void close() override;

  /// Reads the socket and delivers what it held. True if it held anything.
  bool read();
  void flush();
  [[nodiscard]] bool bulk() const { return bulk_; }

  /// A socket that is read at every poll is faster outside the poller, which each arrival would have to mark.
  void set_watched(bool watched);

  /// Takes the socket if the token is that of a lane that this channel has invited.
  bool accept_lane(const wire::StreamToken& token, os::Descriptor& socket);

  /// Ends the channel if a path is dead, and sends heartbeats on idle ones. Returns when to call it again.
  os::Time check_paths(os::Time now);
  [[nodiscard]] bool retired() const { return receiver_ == nullptr; }

 private:
  void on_ready(std::uint32_t events) override;
  void update_events();
  void set_full(bool full);
  [[nodiscard]] bool gathering(bool more) const;
  void hold();
  void stop_holding();
  void write_receipt(bool more);
  std::byte* room(std::size_t size);
  std::size_t send(memory::Segments segments);
  void consume(std::size_t size);
  void announce_payload(const iovec& first);
  std::size_t copy_payload(memory::Segments segments, std::size_t total, bool more);
  ssize_t read_once(bool& drained);
  void parse(Bytes bytes);
  void break_off(int number);
  [[nodiscard]] bool is_idle() const { return begin_ == end_ && owed_ == 0 && !full_ && !broken_; }
  bool needs_heartbeat(os::PathWatch& path, int socket, os::Time now);
  void end(const Error& reason);
  [[nodiscard]] std::size_t unacknowledged() const;

  // tcp_channel_lanes.cpp
  void on_lanes_complete() override;
  void on_lane_input() override { read(); }
  void on_lane_failure(int number) override { break_off(number); }
  void judge_network(bool full);
  [[nodiscard]] std::size_t lanes_allowed() const;
  void make_lanes(Bytes invitation);
  void drop_lanes();
  void invite_lanes(std::size_t most);
  void start_striping();
  void tell(wire::Header header, Bytes body);
  void append_control_frames();
  bool on_private(wire::Header header, const std::byte* body);
  std::size_t stripe(memory::Segments segments, std::size_t total);
  void send_lane_heartbeat(std::size_t lane);
  ssize_t read_lane();
  void await_lane(bool waiting);

  Common& common_;
  Stream stream_{common_};
  bool local_;
  bool dialled_;
  bool watched_ = true;
  bool full_ = false;
  bool asked_ = false;   ///< We hold bytes, and have asked for a poll.
  bool broken_ = false;  ///< A write failed. Output is dropped, and reading finds the end.
  std::uint32_t events_ = EPOLLIN;

  Storage output_;
  std::size_t begin_ = 0;
  std::size_t end_ = 0;
  std::size_t owed_ = 0;     ///< Payload that a header has announced, but that the socket has not taken.
  std::size_t dropped_ = 0;  ///< Output that came after a write had failed.
  std::uint64_t sent_in_poll_ = 0;
  unsigned gathered_ = 0;       ///< Frames since the last write.
  unsigned expects_burst_ = 0;  ///< For this many more writes, until the time below.
  os::Time burst_ends_;

  std::vector<std::byte> partial_;  ///< The start of a frame whose end has not arrived.
  std::size_t payload_left_ = 0;
  bool bulk_ = false;  ///< The last frames were large, so reading far ahead would only add a copy.

  std::unique_ptr<Lanes> lanes_;
  std::vector<std::byte> pending_control_;  ///< Frames of our own that have yet to join the output.
  bool striping_ = false;
  bool awaiting_lane_ = false;
  std::size_t lane_ = 0;
  std::size_t lane_left_ = 0;              ///< The next bytes, which are on that lane.
  bool lane_heartbeat_ = false;            ///< Those bytes are no payload.
  std::size_t invited_ = Lanes::most + 1;  ///< The number in the last invitation.
  bool wanted_lanes_ = false;
  unsigned waits_ = 0;  ///< In a row, for which the network was to blame.
  std::chrono::nanoseconds waited_{};
  os::Time full_since_;
  os::Time room_since_;

  os::PathWatch path_;
  os::Time check_at_;
  bool written_ = false;  ///< More than heartbeats has been written since all was last seen acknowledged.
  int write_error_ = 0;
};

}  // namespace sennit::transport::tcp
