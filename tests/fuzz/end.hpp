// One end of a real link, with no engine.
#pragma once

#include <sys/socket.h>

#include <array>
#include <vector>

#include "input.hpp"
#include "transport/contract/link.hpp"

namespace sennit::fuzz {

inline std::array<os::Descriptor, 2> socket_pair() {
  std::array<int, 2> pair{};
  require(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, pair.data()) == 0, "no socket pair");
  return {os::Descriptor::try_open([&] { return pair[0]; }),
          os::Descriptor::try_open([&] { return pair[1]; })};
}

/// It writes down what it is given, in the order given.
class End final : public transport::Host, transport::Receiver {
 public:
  explicit End(std::unique_ptr<transport::Link> (*make)(transport::Host&), Settings settings = {})
      : settings_(std::move(settings)), link(make(*this)) {}

  [[nodiscard]] const Settings& settings() const override { return settings_; }
  os::Poller& poller() override { return poller_; }
  void poll_soon() override {}
  [[nodiscard]] const memory::RegionTable* regions() const override { return &table; }
  [[nodiscard]] bool lends(memory::Kind /*kind*/) const override { return true; }
  void on_channel(std::uint64_t /*serial*/, transport::Channel& made) override {
    made.attach(*this);
    channel = &made;
    max_body = made.traits().max_body;
  }
  void on_declined(transport::Connection /*connection*/) override { closed = true; }
  void on_failed(std::uint64_t /*serial*/, const Error& /*reason*/) override { closed = true; }

  /// Polls until nothing more happens.
  void settle() {
    for (int polls = 0; polls < 1000 && (static_cast<int>(poller_.dispatch()) + link->poll()) > 0; ++polls) {
    }
  }

  transport::Channel* channel = nullptr;
  memory::RegionTable table;
  Blob heard;
  std::size_t max_body = 0;
  bool closed = false;

 private:
  void on_frame(wire::Header header, const std::byte* body) override {
    require(header.size <= max_body, "a frame over the limit was delivered");
    append(heard, bytes_of(header.type));
    append(heard, {body, header.size});
  }
  void on_payload(Bytes bytes) override { append(heard, bytes); }
  memory::Segments landing(std::span<iovec> room, std::size_t limit) override {
    landing_ = Blob(std::min<std::size_t>(limit, heard.size() % 5 * 9000));
    room[0] = {landing_.data(), landing_.size()};
    return room.first(landing_.empty() ? 0 : 1);
  }
  void on_landed(std::size_t size) override { append(heard, Bytes(landing_).first(size)); }
  void on_pulled(transport::PullId /*pull*/, bool /*succeeded*/) override {}
  void on_closed(const Error& /*reason*/) override {
    require(!std::exchange(closed, true), "a channel ended twice");
    channel = nullptr;
  }

  Settings settings_;
  os::Poller poller_;
  Blob landing_;

 public:
  const std::unique_ptr<transport::Link> link;  ///< Last, since it uses the rest.
};

}  // namespace sennit::fuzz
