// Turns addresses and strangers into authenticated connections, exactly one for each pair of endpoints.
#pragma once

#include <functional>
#include <list>
#include <mutex>
#include <set>
#include <variant>

#include "transport/contract/link.hpp"
#include "wire/greeting.hpp"
#include "wireup/listeners.hpp"

namespace sennit::wireup {

enum class DialId : std::uint64_t {};

/// A keyed dial has learnt who listens there.
struct Identified {
  DialId dial;
  wire::Identity identity;
};

/// Whoever dialled. Every dial to that identity has ended.
struct Connected {
  wire::Identity identity;
  wire::Details details;
  transport::Connection connection;
};

struct DialFailed {
  DialId dial;
  Error reason;
};

/// A connection that claims to be a further stream of a pair's; only the link can tell whether it is.
struct StreamOffered {
  wire::StreamToken token;
  os::Descriptor socket;
};

using ConnectorEvent = std::variant<Identified, Connected, DialFailed, StreamOffered>;

/// One thread calls run(), and events come from inside it. Any thread may call dial() and forget().
class Connector {
 public:
  struct Plan {
    std::optional<SocketAddress> chosen;  ///< Set for an endpoint that is reached with the user's key.
    std::uint8_t links = 0;
    std::vector<std::byte> offer;
  };

  Connector(const Settings& settings, Plan plan, std::function<void(ConnectorEvent)> report);
  ~Connector();

  [[nodiscard]] const wire::Address& address() const { return address_; }
  [[nodiscard]] const wire::Identity& identity() const { return own_.identity; }

  void dial(DialId id, wire::Address target);
  /// The pair's connection has ended, so another may be made.
  void forget(const wire::Identity& identity);

  /// Readable when run() has work before the time that it last returned.
  [[nodiscard]] int descriptor() const { return poller_.descriptor(); }
  os::Time run(os::Time now);

 private:
  struct Dial {
    DialId id{};
    wire::Address target;
    std::optional<wire::Identity> identity;
    os::Time deadline;
    os::Time next_step;
    std::size_t next_local = 0;
    std::size_t next_ip = 0;
    bool again = false;  ///< Something that was tried may work later.
    Errc code = Errc::unreachable;
    std::vector<std::pair<std::string, std::string>> outcomes;  ///< For each place tried.
  };

  class Attempt;
  class Acceptor;

  void take_commands(os::Time now);
  void restart_deadlines(os::Time now);
  bool step(Dial& dial, os::Time now);
  bool try_local(Dial& dial);
  void try_remote(Dial& dial);
  static void note(Dial& dial, const std::string& where, const std::string& outcome, Errc code);
  void fail_dial(Dial& dial);
  void drop_attempts(const Dial& dial);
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
  os::Descriptor reserve_;  ///< Given up for a moment to turn a connection away when descriptors run out.
  std::list<Acceptor> acceptors_;
  std::list<Dial> dials_;
  std::list<Attempt> attempts_;
  std::set<wire::Identity> connected_;
  os::Time due_ = os::never;        ///< When run() should have been called again at the latest.
  os::Time accept_at_ = os::never;  ///< Set while new connections are left in the kernel's queue.

  std::mutex mutex_;
  std::vector<std::variant<Dial, wire::Identity>> commands_;
};

}  // namespace sennit::wireup
