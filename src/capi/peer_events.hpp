#pragma once

#include <list>
#include <unordered_map>

#include "capi/peer_waits.hpp"

namespace sennit::capi {

/// The arrivals and losses of peers that the program has yet to take. It keeps at most one for each peer, and
/// none before the program has asked.
class PeerEvents {
 public:
  explicit PeerEvents(Completions& completions) : waits(completions), completions_(completions) {}

  void take(sennit_request& request, runtime::Worker& worker);
  /// For a request that has ended with an event that the program never saw.
  void give_back(sennit_request& request);
  void on_peer(engine::Peer& peer) noexcept;
  /// Cancels the requests that wait.
  void close();

  /// It takes part in the last three calls.
  PeerWaits waits;

 private:
  /// It holds its peer.
  struct Event {
    engine::Peer* peer;
    sennit_event kind;
  };

  void serve();

  Completions& completions_;
  runtime::Worker* worker_ = nullptr;  ///< Null until the first take().
  List<Task> takers_;
  std::list<Event> events_;
  /// The peers that have arrived, and where that event is while nobody has taken it.
  std::unordered_map<const engine::Peer*, std::optional<std::list<Event>::iterator>> arrived_;
};

}  // namespace sennit::capi
