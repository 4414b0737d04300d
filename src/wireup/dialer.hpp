// What the owner of the peers asks of the connector, and what it hears back.
#pragma once

#include <optional>
#include <string>
#include <variant>

#include "transport/contract/link.hpp"
#include "wire/greeting.hpp"

namespace sennit::wireup {

/// Whom to dial.
struct Target {
  wire::Address address;
  /// If set, the address is keyed and has only a port, and this name gives its IP addresses.
  std::string host;

  /// For error texts. It never shows the secret.
  [[nodiscard]] std::string text() const;
};

enum class DialId : std::uint64_t {};

/// A keyed dial has learnt who listens there.
struct Identified {
  DialId dial;
  wire::Identity identity;
};

/// The pair's one connection has been made, by either end.
struct Connected {
  wire::Identity identity;
  wire::Details details;
  std::optional<SocketAddress> remote;  ///< Missing for a Unix socket.
  transport::Connection connection;
  bool same_network = false;  ///< It shares our network namespace.
  std::string privacy;        ///< Whether it is encrypted, and why. Empty for a Unix socket.
};

/// The dial has ended because its endpoint has been reported as Connected, and not been forgotten since.
struct DialRedundant {
  DialId dial;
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

using ConnectorEvent = std::variant<Identified, Connected, DialRedundant, DialFailed, StreamOffered>;

/// Any thread may call these. They take effect later, in the order of the calls.
class Dialer {
 public:
  /// Ends in DialRedundant or DialFailed. With no deadline, the connect timeout counts.
  virtual void dial(DialId id, Target target, std::optional<os::Time> deadline) = 0;
  virtual void cancel(DialId id) = 0;
  /// The pair's connection has ended, so another may be made.
  virtual void forget(const wire::Identity& identity) = 0;

 protected:
  ~Dialer() = default;
};

}  // namespace sennit::wireup
