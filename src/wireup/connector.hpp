// Turns addresses and strangers into authenticated connections, exactly one for each pair of endpoints.
#pragma once

#include <functional>
#include <list>
#include <mutex>
#include <set>
#include <variant>

#include "os/resolver.hpp"
#include "wireup/itinerary.hpp"
#include "wireup/listeners.hpp"
#include "wireup/refuser.hpp"

namespace sennit::wireup {

/// One thread calls run(), and events come from inside it.
class Connector final : public Dialer {
 public:
  struct Plan {
    std::optional<Chosen> chosen;  ///< Set for an endpoint that is reached with the user's key.
    wire::Details details;         ///< The connector adds the port, the IP addresses and the peer timeout.
  };

  Connector(const Settings& settings, Plan plan, std::function<void(ConnectorEvent)> report);
  ~Connector();

  [[nodiscard]] const wire::Address& address() const { return address_; }
  [[nodiscard]] const wire::Identity& identity() const { return own_.identity; }

  void dial(DialId id, Target target, std::optional<os::Time> deadline) override;
  void cancel(DialId id) override;
  void forget(const wire::Identity& identity) override;

  /// Readable when run() has work before the time that it last returned.
  [[nodiscard]] int descriptor() const { return poller_.descriptor(); }
  os::Time run(os::Time now);

 private:
  using Place = Itinerary::Place;

  struct Dial {
    DialId id{};
    Target target;
    os::Time start;
    os::Time deadline;
    bool callers_deadline = false;  ///< Nothing extends it.
    bool was_stopped = false;       ///< The peer was, at the last look.
    Itinerary itinerary;
    std::optional<wire::Identity> identity;
    std::shared_ptr<const os::Resolver::Lookup> lookup;
    os::Time lookup_at;
    std::string lookup_failure;
  };
  using Command = std::variant<Dial, DialId, wire::Identity>;  ///< Dial, cancel or forget.

  class Attempt;
  class Acceptor;

  void command(Command command);
  void take_commands();
  void restart_deadlines(os::Time now);
  bool step(Dial& dial, os::Time now);
  bool extend_deadline(Dial& dial, os::Time now);
  void look_up(Dial& dial, os::Time now);
  void try_local(Dial& dial, Place& place, os::Time now);
  void try_remote(Dial& dial, Place& place, os::Time now);
  void fail_dial(Dial& dial, os::Time now);
  void drop_attempts(Dial& dial, const Attempt* kept = nullptr);
  void accept(const Listeners::Socket& listener);
  bool drop_stranger();
  void set_accepting(bool accepting);
  void advance(Attempt& attempt);
  bool identify(Attempt& attempt);
  void conclude(Attempt& attempt);

  const Settings& settings_;
  std::function<void(ConnectorEvent)> report_;
  wire::Credentials own_;
  Listeners listeners_;
  wire::Address address_;
  os::Poller poller_;
  os::Signal signal_;
  os::Resolver resolver_{signal_};
  Refuser refuser_;
  std::list<Acceptor> acceptors_;
  std::list<Dial> dials_;
  std::list<Attempt> attempts_;
  std::set<wire::Identity> connected_;
  os::Time due_ = os::never;        ///< When run() should have been called again at the latest.
  os::Time accept_at_ = os::never;  ///< Set while new connections are left in the kernel's queue.

  std::mutex mutex_;
  std::vector<Command> commands_;
};

}  // namespace sennit::wireup
