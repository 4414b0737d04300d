#pragma once

#include <set>
#include <unordered_map>

#include "capi/task.hpp"

namespace sennit::capi {

class Completions;

/// What a request of Task::Kind::event waits for. Its task's tag holds this.
enum class Awaited : std::uint8_t { any_event, caller, loss };

/// The requests that wait for the next peer to connect here, or for one peer's end. It holds no peer.
class PeerWaits {
 public:
  explicit PeerWaits(Completions& completions) : completions_(completions) {}

  void accept(sennit_request& request, runtime::Worker& worker);
  void await_loss(sennit_request& request, engine::Peer& peer);
  /// For an accept that has ended with a peer that the program never saw.
  void give_back(sennit_request& request);
  void on_peer(engine::Peer& peer);
  /// Cancels the requests that wait.
  void close();

 private:
  void serve();

  Completions& completions_;
  runtime::Worker* worker_ = nullptr;  ///< Null until the first accept().
  List<Task> acceptors_;
  std::set<std::uint64_t> unaccepted_;  ///< The serials of records, some of which may have gone.
  std::unordered_map<const engine::Peer*, List<Task>> watchers_;
};

}  // namespace sennit::capi
