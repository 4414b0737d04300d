// A link on its own, with no engine or worker: the least Host that can drive one, and a Receiver that keeps
// what it is given. One thread plays every side.
#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <ostream>
#include <string>
#include <vector>

#include "transport/contract/link.hpp"

namespace sennit::test {

using transport::Connection;

/// Bytes that differ for each seed and do not repeat.
std::string noise(std::size_t size, std::uint64_t seed);

/// A link under test.
struct Rig {
  std::string name;
  std::function<std::unique_ptr<transport::Link>(transport::Host&)> make;
  bool local = false;  ///< It wants Unix sockets.
  bool self = false;   ///< It has one connection, with no socket, to itself.
  bool pulls = false;  ///< It must offer direct transfers of host memory. Other links may.
  std::string rail;
  bool one_sided = false;     ///< It must read and write regions by itself.
  bool needs_target = false;  ///< Its provider is software, which does that only while the target polls.
  bool encrypted = false;

  friend void PrintTo(const Rig& rig, std::ostream* out) { *out << rig.name; }
};

class Site;

/// One end of a connection. It fails the test when it is called at a time that the contract forbids.
struct End final : transport::Receiver {
  struct Frame {
    wire::Type type;
    std::uint8_t flags;
    std::string body;
    std::size_t payload_before;
  };

  void on_frame(wire::Header header, const std::byte* body) override;
  void on_payload(Bytes bytes) override;
  memory::Segments landing(std::span<iovec> room, std::size_t limit) override;
  void on_landed(std::size_t size) override;
  void on_pulled(transport::PullId pull, bool succeeded) override;
  void on_closed(const Error& reason) override;

  /// False if there is no room.
  bool try_send(std::string_view body, bool more = false, std::uint8_t flags = 0) const;
  void send(std::string_view body, bool more = false, std::uint8_t flags = 0) const;
  void send_payload(std::string_view bytes) const;
  void close();
  /// Polls until the pull has ended. True if it succeeded.
  bool outcome(transport::PullId pull);

  Site* site = nullptr;
  transport::Channel* channel = nullptr;  ///< Null before the link has made it, and once it has closed.
  std::optional<Connection> declined;
  std::optional<Error> failed;

  std::vector<Frame> frames;
  std::string payload;
  std::string landing_zone;  ///< If not empty, it is offered to links that put payload in place themselves.
  std::map<transport::PullId, bool> pulled;
  std::optional<Error> closed;
  std::function<void()> after_frame;
  std::function<void()> at_end;  ///< Called from inside on_closed.

 private:
  void check_call() const;
};

/// An endpoint's stand-in.
class Site final : public transport::Host {
 public:
  explicit Site(const Rig& rig, Settings settings = {});
  ~Site();

  [[nodiscard]] const Settings& settings() const override { return settings_; }
  os::Poller& poller() override { return poller_; }
  void poll_soon() override { poll_requested = true; }
  [[nodiscard]] const memory::RegionTable* regions() const override { return &table; }
  [[nodiscard]] bool lends(memory::Kind /*kind*/) const override { return true; }
  void on_channel(std::uint64_t serial, transport::Channel& channel) override;
  void on_declined(Connection connection) override;
  void on_failed(std::uint64_t serial, const Error& reason) override;

  End& adopt(Connection connection);
  /// Dispatches events, ticks when it is time, and polls. True if anything happened.
  bool poll();
  /// Arms the link and sleeps on the poller. False if nothing woke it in that time.
  bool sleep(int milliseconds, const std::function<void()>& meanwhile);

  memory::RegionTable table;
  std::unique_ptr<transport::Link> link;
  bool paused = false;   ///< until() leaves it out, like a process that computes.
  bool polling = false;  ///< The link may call receivers now.
  bool poll_requested = false;
  const bool encrypts;

 private:
  Settings settings_;
  os::Poller poller_;
  std::map<std::uint64_t, End> ends_;
  os::Time next_tick_;
};

/// Polls every site that is not paused until `done`. Throws if that takes too long.
void until(const std::function<bool()>& done, const char* what);
/// Polls every site that is not paused for that long, to show that something does not happen.
void idle(std::chrono::milliseconds time);

struct Sockets {
  Connection leader;
  Connection follower;
};
/// What a greeting between the two would leave: a socket pair, or a connection over loopback.
Sockets greet(Site& leader, Site& follower, bool local);

struct Ends {
  End& near;
  End& far;
};
/// Waits until the link has answered at both ends, in whichever way.
Ends adopt(Site& leader, Site& follower, Sockets sockets);
/// Throws unless both ends get a channel.
Ends connect(Site& leader, Site& follower, bool local = false);

/// An exposure of contiguous or scattered memory, which ends at the latest when it goes.
class Exposed {
 public:
  Exposed(End& source, std::vector<iovec> segments, const memory::Placement* placement = nullptr);
  Exposed(End& source, std::string& bytes) : Exposed(source, {{bytes.data(), bytes.size()}}) {}
  Exposed(const Exposed&) = delete;
  Exposed& operator=(const Exposed&) = delete;
  ~Exposed();

  explicit operator bool() const { return id_.has_value(); }
  void withdraw();
  [[nodiscard]] void* start() const { return segments_.front().iov_base; }

  std::vector<std::byte> ticket;

 private:
  End& source_;
  std::vector<iovec> segments_;
  std::optional<transport::ExposureId> id_;
};

/// Host memory for a pull to fill, which starts as dots.
struct Sink {
  explicit Sink(std::size_t size) : bytes(size, '.'), segment{bytes.data(), size} {}
  [[nodiscard]] memory::Buffer buffer() const { return {{&segment, 1}, bytes.size()}; }

  std::string bytes;
  iovec segment;
};

/// An open region of noise.
class Lent {
 public:
  Lent(Site& owner, std::uint64_t key, std::size_t size, std::uint8_t rights = 3);
  Lent(const Lent&) = delete;
  Lent& operator=(const Lent&) = delete;
  ~Lent() { close(); }

  void close();

  std::string bytes;
  memory::Region region;

 private:
  Site* owner_;
};

/// An access between a region of its own and scattered blocks of a peer's.
class Scatter {
 public:
  Scatter(Site& site, const Lent& target, bool writes, std::size_t count = 300);

  /// Gives the local blocks new contents.
  void refill();
  /// False if the link declines.
  bool start(End& end);
  bool outcome(End& end);
  bool run(End& end) { return start(end) && outcome(end); }
  /// Whether each block is the same at both ends.
  [[nodiscard]] bool moved() const;

  static constexpr transport::PullId id{77};
  Lent local;
  std::vector<wire::Block> blocks;

 private:
  const Lent& target_;
  bool writes_;
  std::vector<iovec> segments_;
};

/// The cases of the link contract. A program instantiates them for its rigs.
class LinkContract : public testing::TestWithParam<Rig> {
 protected:
  void SetUp() override;
  void TearDown() override;

  std::unique_ptr<Site> here_;
  std::unique_ptr<Site> there_;  ///< Null for a link to oneself.
  End* near_ = nullptr;
  End* far_ = nullptr;
};

}  // namespace sennit::test
