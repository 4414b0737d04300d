// The program's own requests for a connection.
#pragma once

#include <functional>

#include "runtime/directory.hpp"

namespace sennit::runtime {

/// One request for a connection, in the caller's storage. It must stay until it is done or cancelled.
struct Dial {
  /// Optional. It is called once, under the lock, from progress or Worker::close(), when `done` has been set.
  /// It may call the worker and the engine, and may destroy the dial. It must not throw.
  std::function<void(Dial&)> on_done;

  bool done = false;
  /// When it is done, one of these two is set. The peer is held once, for the caller to release.
  engine::Peer* peer = nullptr;
  std::optional<Error> failure;

  wireup::DialId id{};
};

/// The open dials. A dial has no record in the directory: it waits for the record of the endpoint that turns
/// out to answer, so one that fails leaves nothing behind.
class Dials {
 public:
  Dials(Directory& directory, wireup::Dialer& dialer) : directory_(directory), dialer_(dialer) {}

  void start(Dial& dial, wireup::Target target, std::optional<os::Time> deadline);
  /// Nothing touches the dial afterwards.
  void cancel(Dial& dial);
  /// Fails every dial that has no outcome yet.
  void fail_all(const Error& reason);

  // These three return false if the event is about no dial of ours.

  bool on_event(const wireup::Identified& event);
  bool on_event(const wireup::DialRedundant& event);
  bool on_event(const wireup::DialFailed& event);
  /// The peer has a link.
  void on_joined(Record& record);
  /// The peer has ended during its link's handshake.
  void on_join_failed(const Record& record);

  /// Whether settle() has work.
  [[nodiscard]] bool unsettled() const { return !unsettled_.empty(); }
  /// Reports outcomes. Call it after the links were polled, so that a peer that has just died is known to
  /// have.
  bool settle();
  /// Fails the dials that are overdue in a link's handshake. True while a deadline is running.
  bool expire(os::Time now);

 private:
  struct Entry {
    Dial* dial;
    wireup::Target target;
    std::optional<os::Time> deadline;
    std::optional<wire::Identity> identity;
    bool dialing = false;  ///< The connector works on it.
    Record* reached = nullptr;
    std::optional<Error> failure;

    [[nodiscard]] bool decided() const { return reached != nullptr || failure; }
  };

  Entry* find_undecided(wireup::DialId id);
  void set_identity(Entry& entry, const std::optional<wire::Identity>& identity);
  [[nodiscard]] Record* record_of(const Entry& entry) const;
  void advance(Entry& entry);
  void succeed(Entry& entry, Record& record);
  void fail(Entry& entry, const Error& reason);
  void erase(Entry& entry);
  template <typename Visitor>
  void for_each_awaiting(const Record& record, Visitor&& visit);

  Directory& directory_;
  wireup::Dialer& dialer_;
  std::map<wireup::DialId, Entry> entries_;
  std::set<std::pair<wire::Identity, wireup::DialId>> by_identity_;
  std::set<wireup::DialId> unsettled_;  ///< Those that are decided, or that settle() must look at.
};

}  // namespace sennit::runtime
