// The places that one dial tries, when it tries each, and what came of it. It does no I/O and reads no clock.
#pragma once

#include <list>
#include <span>

#include "wireup/dialer.hpp"

namespace sennit::wireup {

/// This host's Unix sockets come first, and alone. Then the IP addresses race, each with a head start.
class Itinerary {
 public:
  struct Place {
    std::optional<SocketAddress> address;  ///< Missing for this host.
    os::Time due;                          ///< When to try it; os::never if it is open or hopeless.
    bool open = false;
    bool unrouted = false;  ///< The last try found no way to its host.
    std::string outcome;
  };

  /// Why a try failed.
  enum class Setback {
    hopeless,
    passing,        ///< The next try may well work.
    unrouted,       ///< No way leads to the host, or it does not answer.
    refused_here,   ///< Nobody listens at this address, which is one of this host's.
    refused_there,  ///< Nobody listens at this address of another host's.
    full,           ///< The endpoint has no descriptor left.
  };

  /// A keyed dial waits for a server to start. The endpoint of a full address was listening already.
  Itinerary(bool keyed, os::Time start);

  /// Replaces the IP addresses. Those that stay keep their history.
  void set_addresses(std::span<const Ip> ips, std::uint16_t port);
  /// The endpoint's identity is known, so it can be looked for on this host.
  void include_this_host() { places_.front().due = {}; }
  /// Whether the IP addresses wait for a try on this host.
  [[nodiscard]] bool is_on_this_host() const;

  /// A place whose turn has come, which then counts as open; null if there is none.
  Place* open_next(os::Time now);
  [[nodiscard]] os::Time next_time() const;
  /// While a keyed dial talks to the endpoint that it has found, it tries no other place.
  void settle_on(const Place& place) { settled_ = &place; }
  /// The try was given up for no fault of the place's.
  void withdraw(Place& place);
  void fail(Place& place, Setback setback, const Error& error, os::Time now);

  /// There are places, and none is left to try.
  [[nodiscard]] bool exhausted() const;
  [[nodiscard]] bool has_addresses() const { return places_.size() > 1; }
  /// The code that explains the failures best.
  [[nodiscard]] Errc code() const { return code_; }
  /// "10.0.0.7:7000 (connection refused), ..."; empty if nothing was tried.
  [[nodiscard]] std::string outcomes() const;

 private:
  [[nodiscard]] os::Time turn_of(const Place& place) const;

  std::list<Place> places_;  ///< The first is this host.
  const Place* settled_ = nullptr;
  bool keyed_;
  bool refused_there_ = false;
  Errc code_ = Errc::unreachable;
  os::Time start_;
  os::Time head_start_ends_;
  os::Time full_since_ = os::never;
};

}  // namespace sennit::wireup
