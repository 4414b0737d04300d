// The link contract, as an endpoint's worker sees it: how channels come to be, and how they are driven.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "base/settings.hpp"
#include "memory/region.hpp"
#include "os/clock.hpp"
#include "os/pager.hpp"
#include "os/poller.hpp"
#include "transport/contract/channel.hpp"
#include "wire/greeting.hpp"

namespace sennit::transport {

/// A non-blocking stream socket over which both ends have authenticated. No byte of the greeting is left in
/// it.
struct Connection {
  os::Descriptor socket;
  std::uint64_t serial = 0;               ///< The host's name for it.
  bool local = false;                     ///< A Unix socket, so the peer is on this host. Otherwise TCP.
  bool leader = false;                    ///< True at exactly one of the two ends.
  bool dialled = false;                   ///< This end made it.
  std::vector<std::byte> peer_inventory;  ///< What the ofi link at the other end returned from inventory().
  std::string remarks;                    ///< Why better links were passed over; part of Traits::reason.
  /// The shorter of the two ends' settings, since each end's probes are the other's sign of life.
  std::chrono::milliseconds peer_timeout = Settings().peer_timeout;
  /// Set if all further bytes are to be its records. Only the tcp link gets such a connection.
  std::unique_ptr<tls::Session> session;
};

/// What a link may ask of the endpoint that it serves.
class Host {
 public:
  [[nodiscard]] virtual const Settings& settings() const = 0;

  /// The descriptors that a sleeping endpoint waits on. While it is awake and polled, their events are
  /// dispatched at least every 100 ms; a link that needs them sooner calls dispatch() from its poll().
  virtual os::Poller& poller() = 0;

  /// Has the link polled within a millisecond, even if the program never calls again.
  virtual void poll_soon() = 0;
  /// Takes back one poll_soon() made since the last poll, because the held bytes have left after all.
  virtual void cancel_poll_soon() {}

  /// The open regions. Link::forget precedes the end of each.
  [[nodiscard]] virtual const memory::RegionTable* regions() const { return nullptr; }
  /// Whether peers may reach lendable regions of that kind of memory by themselves.
  [[nodiscard]] virtual bool lends(memory::Kind /*kind*/) const { return false; }
  /// Whoever pages it has this endpoint polled within a millisecond.
  [[nodiscard]] virtual const os::Pager* pager() const { return nullptr; }

  // Each connection given to adopt() ends in one of these three, during that call or a later poll.

  /// The host attaches a receiver before it returns. The link owns the channel.
  virtual void on_channel(std::uint64_t serial, transport::Channel& channel) = 0;
  /// Both ends agreed to pass the connection to the next link, and none of this link's bytes is left in it.
  virtual void on_declined(Connection connection) = 0;
  virtual void on_failed(std::uint64_t serial, const Error& reason) = 0;

 protected:
  ~Host() = default;
};

/// The most that a link may say about itself in the greeting.
constexpr std::size_t max_inventory = 1024;

class Link {
 public:
  virtual ~Link();

  [[nodiscard]] virtual std::string_view name() const = 0;

  /// What a peer must know to reach this link, such as NIC addresses. It is asked once, at the start.
  [[nodiscard]] virtual std::vector<std::byte> inventory() const { return {}; }

  /// Both ends call this on the same link. If it throws, the connection has failed.
  virtual void adopt(Connection connection) = 0;

  /// Takes a further connection that one of its channels has invited. Any other is closed.
  virtual void adopt_stream(const wire::StreamToken& token, os::Descriptor socket);

  /// The region is no longer lendable. When this returns, no peer touches it through this link.
  virtual void forget(const memory::Region& /*region*/) {}
  /// The same for all regions, once Host::lends has turned false.
  virtual void stop_lending() {}

  /// Sends what was held back and delivers what has arrived, within a budget. True if anything happened.
  /// It is called only from the first adopt() on, so a link that serves no peer costs nothing.
  virtual bool poll() = 0;

  /// The endpoint wants to sleep on the poller. False if there is work now; otherwise, from here until
  /// disarm(), whatever gives poll() work makes the poller readable. Deadlines need no wake-up: see tick().
  virtual bool arm() = 0;
  virtual void disarm() = 0;

  /// For deadlines. Called about every 100 ms while it returns true, and after each adopt() or wake-up.
  virtual bool tick(os::Time now);
  /// After tick() has returned false: when to call it again even if nothing wakes the endpoint.
  [[nodiscard]] virtual os::Time next_tick() const { return os::never; }
};

}  // namespace sennit::transport
