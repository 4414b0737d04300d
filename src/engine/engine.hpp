// The protocols, each written once for every link and both faces. The engine makes no system call, has no
// thread and no clock, and is used by one caller at a time.
#pragma once

#include <unordered_map>

#include "base/pool.hpp"
#include "engine/matcher.hpp"
#include "engine/peer.hpp"
#include "engine/spares.hpp"

namespace sennit::engine {

/// What the engine needs from the endpoint around it.
class Environment {
 public:
  /// Starts to reach the peer. Engine::connect or Engine::give_up follows, but not inside this call.
  virtual void dial(Peer& peer) = 0;
  /// Has progress() called within a millisecond, even if the program never calls again.
  virtual void poll_soon() = 0;
  /// "peer 3", for error texts.
  virtual std::string name_of(const Peer& peer) = 0;
  /// The peer has just ended; its channel is still open.
  virtual void on_ended(Peer& peer) = 0;

 protected:
  ~Environment() = default;
};

class Engine {
 public:
  Engine(Environment& environment, Listener& listener, const memory::RegionTable& regions,
         const DeviceSettings& devices = {});
  ~Engine();
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;

  // Posts. Errc::ok promises a completion, which also carries any failure of the peer. Any other answer
  // means that nothing happened. They throw only std::bad_alloc.

  Errc send(const Request& request);
  Errc receive(const Request& request);
  /// Completes at once, with Errc::no_message if nothing matches. A claim is named by the context.
  Errc peek(const Request& request);
  /// Receives, or with option::discard drops, the message that a peek with this context claimed.
  Errc receive_claimed(const Request& request);
  /// The blocks, of which there may be any number, must add up to the request's size.
  Errc write(const Request& request, std::span<const Block> blocks);
  Errc read(const Request& request, std::span<const Block> blocks);
  Errc atomic(const Request& request, std::span<const Block> blocks, const Atomic& atomic);

  /// Ends a request with Errc::canceled if no message is lost by that: a receive that nothing has matched,
  /// a request that has not started, or, once the peer agrees, an offered send. False if none is open.
  bool cancel(const void* context);
  bool cancel(OperationId id);
  /// Ends it now, however far it has come. Afterwards nothing touches its buffer.
  void abort(OperationId id);

  /// Sends what had to wait. True if anything happened, or a device is copying, which wakes no sleeper.
  bool progress() {
    const bool worked = !waiting_.empty() && pump_waiting();
    return (copying_ && poll_devices()) || worked;
  }

  /// For transfers that start from here on.
  void set_peer_to_peer(memory::PeerToPeer mode);

  /// Ends every access to a region that has left the table.
  void forget(const memory::Region& region);

  /// A multiple receive ends when less than this is left of its buffer.
  std::size_t multiple_minimum = 64;
  /// Grows whenever a peek could find something new.
  [[nodiscard]] std::uint64_t arrivals() const { return arrival_count_; }

  /// Counts a transfer that the face made by itself, to or from a peer's memory that it has mapped.
  static void count_direct(Peer& peer, std::size_t size, bool sent) {
    ++peer.statistics_.messages_sent;
    (sent ? peer.statistics_.bytes_sent : peer.statistics_.bytes_received) += size;
    peer.statistics_.direct_bytes += size;
  }

  // The life of a peer.

  /// Dials an unconnected peer.
  void reach(Peer& peer);
  /// The peer is being connected without our having dialled.
  static void expect(Peer& peer) { peer.state_ = Peer::State::connecting; }
  void connect(Peer& peer, transport::Channel& channel);
  /// It could not be reached: its operations fail, and the next one tries again.
  void give_up(Peer& peer, const Error& reason);
  /// Fails its operations. The receives of a peer that said goodbye stay until end_receives(), so that a
  /// program whose ranks close together gets no error for those that it leaves posted.
  void end(Peer& peer, const Error& reason);
  void end_receives(Peer& peer);
  /// `alias`, which was never connected, turned out to be `actual`.
  void merge(Peer& alias, Peer& actual);

  // Closing: stop(), then progress until unsent() is 0, then goodbye() and end() for each peer.

  /// Drops every operation but injected ones, and reports nothing from here on.
  void stop();
  /// A measure of the bytes that count as sent but that no link has taken.
  [[nodiscard]] std::size_t unsent() const;
  void goodbye(Peer& peer);

 private:
  friend class Devices;
  friend class Peer;
  using Header = wire::Header;
  static constexpr const char* closing_text = "its endpoint is closing";

  // operation.cpp
  Operation& open(Role role, Peer* peer);
  Operation& open(Role role, const Request& request);
  void set_buffer(Operation& operation, memory::Segments segments, std::size_t size);
  std::byte* keep_copy(Operation& operation, std::size_t size);
  void inject(Operation& operation, const Request& request);
  [[nodiscard]] bool can_open(const Request& request) const;
  [[nodiscard]] Operation* find(wire::Id id) const;
  [[nodiscard]] Operation* find(wire::Id id, const Peer& peer) const;
  static void owe(Operation& operation, Debt debt);
  void finish(Operation& operation, Errc error, const char* reason = nullptr);
  void detach(Operation& operation);
  void report(const Operation& operation, Errc error, const char* reason, bool released);
  void finish_part(Operation& part, Errc error, const char* reason);
  void finish_whole(Operation& parent);
  void recycle(Operation& operation);
  void cancel(Operation& operation);
  void abort(Operation& operation, Errc error);
  template <typename Visitor>
  void for_each_operation(Visitor&& visit) {
    for (std::uint32_t slot = 0; slot < operations_.capacity(); ++slot) {
      Operation& operation = *operations_.at(slot);
      if (operation.role != Role::none) visit(operation);
    }
  }

  // output.cpp: the order in which frames leave
  enum class Started { yes, no_room, held };
  /// A long list is left to progress, so that its post returns soon.
  enum class Start { in_post, in_progress };
  Errc submit(Operation& operation, Start start = Start::in_post);
  void wake(Peer& peer);
  bool pump_waiting();
  bool pump(Peer& peer);
  bool pump_once(Peer& peer);
  Started start(Operation& operation);
  [[nodiscard]] static bool held_back(Peer& peer, std::uint32_t options);
  static void follow(Operation& operation, std::size_t size);
  bool send_payload(Peer& peer);
  void reply(Peer& peer, Header header, Bytes head, Bytes tail = {}) noexcept;
  void note_fault(Peer& peer) noexcept;
  static bool send_replies(Peer& peer);
  void send_done(Peer& peer, wire::Id id, Errc error, const char* reason = nullptr);

  // credit.cpp
  void welcome(Peer& peer);
  void reclaim_window(Peer& peer);
  Started seek_credit(Peer& peer);
  void on_credit(Peer& peer, Header header, wire::Reader body);
  static std::size_t charge(Peer& peer, std::size_t size) {
    if (size >= peer.granted_ || size + wire::message_overhead > peer.granted_) [[unlikely]]
      fail(Errc::protocol, "it sent more than its credit allows");
    peer.granted_ -= size + wire::message_overhead;
    return size + wire::message_overhead;
  }
  void refund(Peer& peer, std::size_t charge) {
    peer.returnable_ += charge;
    if (peer.returnable_ >= peer.window_ / 4) [[unlikely]]
      return_credit(peer);
  }
  void return_credit(Peer& peer);
  void widen(Peer& peer, std::size_t pool);
  void grant(Peer& peer, std::uint8_t flags);

  // devices.cpp
  [[nodiscard]] bool unlocated(const Request& request) const {
    return locates_ && request.placement != &memory::host_memory;
  }
  Errc locate_and_send(Request request);
  Errc locate_and_receive(Request request, const Pattern& pattern);
  bool poll_devices();

  // send.cpp
  Errc send_slowly(const Request& request);
  Started start_send(Operation& operation);
  Started offer(Operation& operation, wire::Envelope envelope);

  // receive.cpp
  void on_message(Peer& peer, Header header, wire::Reader body);
  void on_other_message(Peer& peer, const wire::Envelope& envelope, wire::Type type, wire::Reader body);
  void on_retract(Peer& peer, wire::Reader body);
  Errc receive_slowly(const Request& request, const Pattern& pattern);
  Operation* match(Peer& peer, const wire::Envelope& envelope, std::size_t size);
  Operation* take(Operation& receive, Peer& peer, const wire::Envelope& envelope, std::size_t size);
  Operation* carve(Operation& receive, std::size_t size);
  void retire(Operation& receive, Errc error, const char* reason = nullptr);
  bool take_arrivals(Operation& receive);
  UnexpectedMessage& hold(Peer& peer, const wire::Envelope& envelope, std::size_t size, std::size_t room);
  void deliver(UnexpectedMessage& arrival, Operation& receive);
  void complete_whole(void* context, std::uint64_t cookie, void* buffer, Peer& peer,
                      const wire::Envelope& envelope, std::size_t size);
  void acknowledge(UnexpectedMessage& arrival);
  void discard(UnexpectedMessage& arrival);
  void release(UnexpectedMessage& arrival);
  PostedQueue& posted(Space space) { return posted_[static_cast<std::size_t>(space)]; }
  UnexpectedQueue& unexpected(Space space) { return unexpected_[static_cast<std::size_t>(space)]; }

  // mover.cpp: the bytes of rendezvous, reads and writes
  using Ticket = std::array<std::byte, wire::max_ticket>;
  Bytes expose(Operation& source, Ticket& room);
  static std::uint8_t ticket_flag(const Operation& source);
  static void withdraw(Operation& source);
  void stream(Operation& source, wire::Id sink, std::size_t size);
  bool send_data(Operation& source);
  void on_streamed(Operation& source);
  void fill(Operation& sink, wire::Id source, Bytes ticket, std::uint8_t flags);
  void fetch(Operation& sink, Bytes reason = {});
  void expect_payload(Peer& peer, Operation* sink, std::size_t size);
  void store_bytes(Operation& sink, Bytes bytes);
  void on_payload(Peer& peer, Bytes bytes);
  memory::Segments landing(Peer& peer, std::span<iovec> room, std::size_t limit);
  void on_landed(Peer& peer, std::size_t size);
  void on_payload_moved(Peer& peer, std::size_t size);
  void on_pulled(Peer& peer, wire::Id id, bool succeeded);
  void on_fetch(Peer& peer, wire::Reader body);
  void on_data(Peer& peer, Header header, wire::Reader body);
  void on_exposed(Peer& peer, Header header, wire::Reader body);
  void on_done(Peer& peer, wire::Reader body);

  // rma.cpp
  Errc post_access(Role role, const Request& request, std::span<const Block> blocks);
  Operation& open_access(Role role, const Request& request, std::span<const Block> blocks,
                         std::size_t copy_size = 0);
  Errc post_group(Role role, const Request& request, std::span<const Block> blocks);
  Started start_access(Operation& operation);
  const memory::Region* find_region(std::uint64_t key);
  Operation& open_service(Role role, Peer& peer, const wire::Access& access, wire::Reader& body);
  bool admit(Operation& service, std::uint8_t rights);
  void on_write(Peer& peer, Header header, wire::Reader body);
  void on_read(Peer& peer, wire::Reader body);

  // atomic.cpp
  void on_atomic(Peer& peer, Header header, wire::Reader body);

  // engine.cpp
  void on_frame(Peer& peer, Header header, const std::byte* body);
  void on_other_frame(Peer& peer, Header header, wire::Reader body);
  void fail_operations(Peer& peer, bool receives);

  Listener* listener_;
  bool locates_;
  bool copying_ = false;              ///< Some copy of a device's is running.
  std::unique_ptr<Devices> devices_;  ///< Before the operations, whose passages go back to it.
  Pool<Operation> operations_;
  std::size_t open_receives_ = 0;
  std::size_t open_requests_ = 0;
  List<Peer> waiting_;  ///< Peers with something to send.
  std::array<PostedQueue, wire::space_count> posted_;
  std::array<UnexpectedQueue, wire::space_count> unexpected_;

  Environment& environment_;
  Pool<UnexpectedMessage> arrivals_;
  Spares spares_;
  std::uint64_t arrival_count_ = 0;
  std::unordered_multimap<const void*, UnexpectedMessage*> claims_;
  std::size_t copied_bytes_ = 0;
  std::size_t injections_ = 0;  ///< Open operations with option::inject.
  std::size_t services_ = 0;
  std::size_t first_windows_ = 0;  ///< The credit given to peers unasked, and on request.
  std::size_t grown_windows_ = 0;
  bool stopped_ = false;
  const memory::RegionTable& regions_;
  const memory::Region* last_region_ = nullptr;
  std::unordered_map<std::uint64_t, const memory::Region*> known_regions_;
};

}  // namespace sennit::engine
