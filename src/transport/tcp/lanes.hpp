// Further connections to one peer, for networks that limit each flow. They carry payload alone, dealt out in
// turn; a marker on the main connection says where the next bytes are, so the order of frames is untouched.
#pragma once

#include <memory>
#include <vector>

#include "os/path_watch.hpp"
#include "transport/contract/link.hpp"

namespace sennit::transport::tcp {

/// For each connected TCP socket that is to carry data.
void choose_pacing(int socket, const Settings& settings);

class Lanes {
 public:
  static constexpr std::size_t most = 8;

  /// `watcher` hears of the events that await_input() and send() ask for.
  Lanes(Host& host, os::Watcher& watcher, const wire::StreamToken& token, std::size_t count,
        std::chrono::milliseconds peer_timeout);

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
  /// Writes a prefix to the lane whose turn it is. After a short count, the watcher hears when there is room.
  Sent send(memory::Cursor& cursor);
  [[nodiscard]] bool full() const { return full_; }
  void on_room();

  [[nodiscard]] int socket(std::size_t lane) const { return lanes_[lane]->socket.get(); }
  os::PathWatch& path(std::size_t lane) { return lanes_[lane]->path; }
  /// The watcher hears of input on this lane, or with `wanted` false no longer.
  void await_input(std::size_t lane, bool wanted);
  [[nodiscard]] std::size_t unacknowledged() const;

 private:
  struct Lane final : os::Watcher {
    Lane(Lanes& all, const wire::StreamToken& own) : lanes(all), token(own), path(all.peer_timeout_) {}
    ~Lane() { watch(0); }
    void watch(std::uint32_t wanted);
    void on_ready(std::uint32_t ready) override;

    Lanes& lanes;
    wire::StreamToken token;
    os::Descriptor socket;
    os::PathWatch path;
    std::uint32_t events = 0;
    bool connected = false;
  };

  void tune(int socket) const;

  Host& host_;
  std::chrono::milliseconds peer_timeout_;
  os::Watcher& watcher_;
  std::vector<std::unique_ptr<Lane>> lanes_;
  std::size_t turn_ = 0;
  std::size_t sent_in_turn_ = 0;
  bool full_ = false;
};

}  // namespace sennit::transport::tcp
