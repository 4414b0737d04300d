// Receipts tell a sender that its eager messages no longer depend on its process.
//
// A socket's buffer is not enough for that: when a process ends with input unread, or input comes afterwards,
// the kernel resets the connection and drops what the peer's host has not acknowledged.
#pragma once

#include "engine/operation.hpp"

namespace sennit::engine {

class OperationTable;

/// One peer's receipts. Only the class below uses them.
struct PeerReceipts {
  /// For the peer's messages.
  struct Owed : ListHook<> {
    Peer* peer;
    std::uint64_t arrived = 0;
    std::uint64_t reported = 0;
    bool handed_over = false;  ///< The poll that brought them has ended, so the program may have seen them.
    bool answers = false;      ///< Last time, the program wrote to the peer before it polled again.
  } owed;

  /// For ours.
  struct Awaited : ListHook<> {
    Peer* peer;
    std::uint64_t asked = 0;
    std::uint64_t confirmed = 0;
    List<Operation> sends;
  } awaited;
};

class Receipts {
 public:
  Receipts(Environment& environment, OperationTable& operations)
      : environment_(environment), operations_(operations) {}

  /// A message that wants a receipt has arrived whole.
  void owe(Peer& peer);
  /// A request to the peer follows at once, so a receipt can leave in the same packet.
  void before_request(Peer& peer);
  /// Sends what is owed now.
  static void flush(Peer& peer) { send(peer, true); }
  /// At the end of each poll. True if it did anything.
  bool progress() { return !owing_.empty() && send_due(); }

  /// The send's first frame, which asks for a receipt, is leaving.
  static void ask(Operation& send);
  /// Its last byte has left too.
  void await(Operation& send);
  void on_frame(Peer& peer, wire::Reader body);
  /// Ends the sends that the peer's host has acknowledged, for a peer that is stopped or has just ended.
  void settle(Peer& peer);
  /// Settles every peer. True while some send still waits.
  bool tick();
  static void forget(Peer& peer);

 private:
  bool send_due();
  static void send(Peer& peer, bool more);
  void finish_up_to(Peer& peer, std::uint64_t count);

  Environment& environment_;
  OperationTable& operations_;
  List<PeerReceipts::Owed> owing_;
  List<PeerReceipts::Awaited> awaiting_;
};

}  // namespace sennit::engine
