// Further connections to one peer, for networks that limit each flow. They carry payload alone, dealt out in
// turn; a marker on the main connection says where the next bytes are, so the order of frames is untouched.
#pragma once

#include <memory>
#include <vector>

#include "os/path_watch.hpp"
#include "transport/tcp/stream.hpp"

namespace sennit::transport::tcp {

/// For each connected TCP socket that is to carry data.
void choose_pacing(int socket, const Settings& settings);

class Lanes {
 public:
  static constexpr std::size_t most = 8;

  class Owner {
   public:
    virtual void on_lanes_complete() = 0;
    /// On a lane that await_input() has named.
    virtual void on_lane_input() = 0;
    /// A backlog could not be sent.
    virtual void on_lane_failure(int number) = 0;

   protected:
    ~Owner() = default;
  };

  /// An invitation is one of these for each lane. The token travels in the clear, and the key never does
  /// if it is used.
  struct Pass {
    wire::StreamToken token;
    wire::Secret key;
  };

  Lanes(Common& common, Owner& owner, Bytes invitation, bool encrypted,
        std::chrono::milliseconds peer_timeout);
  Lanes(const Lanes&) = delete;
  Lanes& operator=(const Lanes&) = delete;
  ~Lanes() { close(); }

  /// The end that dialled the main connection dials these too, since it may be behind NAT.
  void dial(const SocketAddress& address);
  /// The other end takes them. False unless the token is that of a missing lane.
  bool accept(const wire::StreamToken& token, os::Descriptor& socket);
  void close();
  /// Every lane is connected.
  [[nodiscard]] bool complete() const;
  [[nodiscard]] std::size_t count() const { return lanes_.size(); }

  struct Sent {
    std::uint8_t lane;
    ssize_t count;  ///< Or -errno.
  };
  /// Writes a prefix to the lane whose turn it is. While that leaves it full(), a poll will report room.
  Sent send(memory::Cursor& cursor);
  /// One byte. False if the lane did not take it.
  bool send_heartbeat(std::size_t lane);
  [[nodiscard]] bool full() const { return full_ > 0; }

  Stream& stream(std::size_t lane) { return lanes_[lane]->stream; }
  os::PathWatch& path(std::size_t lane) { return lanes_[lane]->path; }
  /// The owner hears of input on this lane, or with `wanted` false no longer.
  void await_input(std::size_t lane, bool wanted);
  [[nodiscard]] std::size_t unacknowledged() const;

 private:
  struct Lane final : os::Watcher {
    enum class State { missing, dialling, shaking, connected };

    Lane(Lanes& all, const Pass& own) : lanes(all), pass(own), stream(all.common_), path(all.peer_timeout_) {}
    void watch(std::uint32_t wanted);
    void set_full(bool full);
    void open(os::Descriptor socket, tls::Session::Role role);
    void set_up();
    void on_ready(std::uint32_t ready) override;

    Lanes& lanes;
    Pass pass;
    Stream stream;
    os::PathWatch path;
    std::uint32_t events = 0;
    State state = State::missing;
    bool is_full = false;
  };

  Common& common_;
  Owner& owner_;
  bool encrypted_;
  std::chrono::milliseconds peer_timeout_;
  std::vector<std::unique_ptr<Lane>> lanes_;
  std::size_t turn_ = 0;
  std::size_t sent_in_turn_ = 0;
  unsigned full_ = 0;
};

}  // namespace sennit::transport::tcp
