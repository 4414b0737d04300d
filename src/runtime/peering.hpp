#pragma once

#include <atomic>

#include "runtime/dials.hpp"

namespace sennit::runtime {

/// Leads each peer from its dial or greeting, through a link's handshake, to its end. It makes no system call
/// and reads no clock, so the simulation runs it unchanged.
class Peering {
 public:
  /// `joining` counts the peers that are in a link's handshake.
  Peering(engine::Engine& engine, Directory& directory, Dials& dials, wireup::Dialer& dialer,
          std::chrono::milliseconds connect_timeout, std::atomic<unsigned>& joining)
      : engine_(engine),
        directory_(directory),
        dials_(dials),
        dialer_(dialer),
        connect_timeout_(connect_timeout),
        joining_(joining) {}

  /// For a peer that the program holds by an address.
  void dial(const Record& record);
  void on_event(const wireup::Identified& event);
  void on_event(const wireup::DialRedundant& event);
  /// Returns the peer that was given up, if any.
  Record* on_event(const wireup::DialFailed& event);
  /// Returns the peer whose link's handshake is to start.
  Record& on_event(const wireup::Connected& event, os::Time now);
  /// The handshake has given it a channel.
  void on_joined(Record& record, transport::Channel& channel);
  void on_ended(Record& record, os::Time now);

  /// Enforces deadlines, and forgets the peers that nothing refers to. True while a deadline is running.
  bool tend(os::Time now, const std::function<void(const Record&)>& before_forgetting);

 private:
  void set_joining(Record& record, bool joining, os::Time deadline = os::never);

  engine::Engine& engine_;
  Directory& directory_;
  Dials& dials_;
  wireup::Dialer& dialer_;
  std::chrono::milliseconds connect_timeout_;
  std::atomic<unsigned>& joining_;
};

}  // namespace sennit::runtime
