// The routes that carry reads and writes between two endpoints: one for each pair of NICs and initiator.
#pragma once

#include <deque>

#include "base/settings.hpp"
#include "transport/ofi/nics.hpp"

namespace sennit::transport::ofi {

/// Sends the link's own frames, in order with the engine's.
class Messenger {
 public:
  virtual void notify(wire::Type type, Bytes body) = 0;

 protected:
  ~Messenger() = default;
};

/// As its initiator keeps it.
struct Lane {
  enum class State : std::uint8_t {
    closed,
    introduced,  ///< The target has been told where accesses will come from.
    proving,     ///< The target is ready; one small read shows that the NICs reach each other.
    open,
  };

  [[nodiscard]] bool ready() const { return state == State::open && route->state == Route::State::open; }

  Nic& nic;
  std::uint32_t theirs = 0;
  State state = State::closed;
  bool doubted = false;  ///< It has failed to open, so transfers do not wait while it is tried again.
  Token token{};         ///< New for each opening.
  Address from;
  RoutePointer route;
  Place probe{};
  os::Time deadline;  ///< For opening; while closed, the time before which it is not tried again.
  std::chrono::milliseconds rest{};  ///< After its last failure to open.
};

/// The lanes that we initiate over.
class Lanes {
 public:
  Lanes(const Settings& settings, Messenger& messenger) : settings_(settings), messenger_(messenger) {}

  /// Opens it if need be. Null if it is not to be waited for.
  Lane* between(Nic& ours, NicName theirs);
  [[nodiscard]] bool opening() const;

  /// Transfers stop waiting for the lanes of a NIC that has failed, until these have been proved anew.
  void doubt(const Nic& nic);
  /// The next transfer tries them, however lately they have failed.
  void retry(const Nic& nic);

  void advance();
  void tick(os::Time now);
  /// The target's notices.
  void on_answer(wire::Type type, const Introduction& answer);

 private:
  void open(Lane& lane);
  void on_welcome(Lane& lane, const Introduction& welcome);
  void advance(Lane& lane);
  void close(Lane& lane, std::string_view reason);
  void reset(Lane& lane);

  const Settings& settings_;
  Messenger& messenger_;
  std::deque<Lane> lanes_;
  bool troubled_ = false;  ///< A NIC at either end has failed.
  std::string complaint_;
  os::Time complain_at_ = os::never;
};

/// The lanes that the peer initiates over.
class Entrances {
 public:
  Entrances(Nics& nics, const Settings& settings, Messenger& messenger)
      : nics_(nics), settings_(settings), messenger_(messenger) {}

  void on_introduction(Introduction introduction);
  void on_leave(Token token);
  /// When it returns, nothing comes over them any more. It may end those of other peers too.
  void cut();
  /// Tells the peer of those that were cut.
  void report_cuts();
  void tick(os::Time now);

 private:
  struct Entrance {
    Introduction introduction;
    RoutePointer route;
    os::Time made;
    bool turned_away = false;
  };

  Nics& nics_;
  const Settings& settings_;
  Messenger& messenger_;
  std::vector<Entrance> entrances_;
};

}  // namespace sennit::transport::ofi
