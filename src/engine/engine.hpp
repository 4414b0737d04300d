// The protocols, each written once for every link and every front end. The engine has no clock, and is used
// by one caller at a time.
//
// A post that answers Errc::ok promises a completion, which also carries any failure of the peer. Any other
// answer, or an exception, means that nothing happened.
#pragma once

#include "engine/access_server.hpp"
#include "engine/message_receiver.hpp"
#include "engine/message_sender.hpp"
#include "engine/remote_access.hpp"

namespace sennit::engine {

/// Holds the parts together: it gives each frame to the one that owns it, and leads peers through their life.
class Engine {
 public:
  Engine(Environment& environment, Listener& listener, const memory::RegionTable& regions,
         const DeviceSettings& devices = {});
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;

  OperationTable& operations() { return operations_; }
  CreditPool& credit() { return credit_; }
  MessageSender& sender() { return sender_; }
  MessageReceiver& receiver() { return receiver_; }
  RemoteAccess& access() { return access_; }
  AccessServer& server() { return server_; }
  DeviceMover& devices() { return movers_.device(); }
  /// Whether a buffer may be device memory.
  [[nodiscard]] bool locates() const { return movers_.locates(); }
  /// Whether peers may reach device memory with no stop in host memory.
  [[nodiscard]] bool shares_device_memory() const;
  /// No second thread helps with mapped regions from here on.
  void copy_alone() { movers_.mapped().stop(); }
  /// For transfers that start from here on.
  void set_peer_to_peer(memory::PeerToPeer mode);

  /// Sends what had to wait. True if anything happened, or a copy is running, which wakes no sleeper.
  bool progress() {
    bool worked = movers_.progress();
    worked |= scheduler_.progress();
    return receipts_.progress() || worked;
  }
  /// About every 100 ms. True while it wants to be called again.
  bool tick();
  /// Grows whenever a peer ends, or a tick ends a request.
  [[nodiscard]] std::uint64_t changes() const { return changes_; }

  // The life of a peer.

  /// Dials an unconnected peer.
  void reach(Peer& peer);
  void connect(Peer& peer, transport::Channel& channel);
  /// It could not be reached: its operations fail, and the next one tries again.
  void give_up(Peer& peer, const Error& reason);
  /// Fails its operations. The receives of a peer that said goodbye stay until end_receives(), so that a
  /// program whose ranks close together gets no error for those that it leaves posted.
  void end(Peer& peer, const Error& reason);
  void end_receives(Peer& peer);
  /// `alias`, which was never connected, turned out to be `actual`.
  void merge(Peer& alias, Peer& actual);

  // Closing: stop(), then progress until unsent() is empty, then goodbye() and end() for each peer.

  /// Aborts every operation that does not outlast a close, and drops the messages that nobody has taken.
  /// Only the first call counts.
  enum class Reports : std::uint8_t { end, go_on };
  void stop(Reports reports = Reports::end);
  /// What counts as sent, or as left to the engine, but has not reached a link.
  struct Unsent {
    std::size_t bytes = 0;  ///< The program's.
    std::size_t other = 0;  ///< A measure of the rest.
    [[nodiscard]] std::size_t total() const { return bytes + other; }
  };
  [[nodiscard]] Unsent unsent();
  static void goodbye(Peer& peer);

  // For Peer, as in transport::Receiver.

  List<SendQueue>& waiting_queues() { return scheduler_.waiting(); }
  void on_frame(Peer& peer, wire::Header header, const std::byte* body) {
    if (header.type != wire::Type::message || peer.incoming.left > 0) [[unlikely]]
      return on_other_frame(peer, header, body);
    receiver_.on_message(peer, header, wire::Reader({body, header.size}));
  }
  void on_payload(Peer& peer, Bytes bytes);
  static memory::Segments landing(Peer& peer, std::span<iovec> room, std::size_t limit);
  void on_landed(Peer& peer, std::size_t size);
  void on_pulled(Peer& peer, wire::Id id, bool succeeded) { movers_.on_pulled(peer, id, succeeded); }

 private:
  void on_other_frame(Peer& peer, wire::Header header, const std::byte* bytes);
  void on_payload_moved(Peer& peer, std::size_t size);
  void fail_operations(Peer& peer, bool receives);
  void announce(Peer& peer);

  Environment& environment_;
  CreditPool credit_;
  OperationTable operations_;
  Receipts receipts_;
  Scheduler scheduler_;
  Movers movers_;
  MessageSender sender_;
  MessageReceiver receiver_;
  RemoteAccess access_;
  AccessServer server_;
  std::uint64_t changes_ = 0;
};

}  // namespace sennit::engine
