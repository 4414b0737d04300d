#pragma once

#include <unordered_map>

#include "engine/movers/movers.hpp"

namespace sennit::engine {

/// Pairs receives with messages, whichever comes first.
class MessageReceiver final : public Protocol {
 public:
  MessageReceiver(OperationTable& operations, CreditPool& credit, Receipts& receipts, Movers& movers)
      : operations_(operations), held_(credit), credit_(credit), receipts_(receipts), movers_(movers) {
    operations.assign(Role::receive, *this);
  }

  /// Whether post_plain() can take a receive into one segment of host memory now. Unless it may add to an
  /// index, these two call nothing, so that a front end's post need save no registers.
  template <bool may_index>
  [[nodiscard]] bool can_post_plain(const Peer* peer, Space space) {
    return (peer == nullptr || peer->state() == Peer::State::connected) && held_.empty(space) &&
           operations_.has_room() && (may_index || !posted(space).indexes_early());
  }
  template <bool may_index>
  Operation& post_plain(Peer* peer, Space space, std::uint64_t tag, std::uint64_t ignore, iovec buffer,
                        void* context) {
    Operation& receive = open_plain(peer, space, tag, ignore, buffer, context);
    may_index ? posted(space).push_back(receive) : posted(space).append(receive);
    return receive;
  }

  Errc receive(const Request& request) {
    if (movers_.unlocated(request)) [[unlikely]]
      return locate_and_receive(request);
    if (!is_plain(request) || !can_post_plain<false>(request.peer, request.space)) [[unlikely]]
      return receive_slowly(request);
    posted(request.space).append(open_plain(request.peer, request));
    return Errc::ok;
  }
  /// Completes at once, with Errc::no_message if nothing matches. A claim is named by the context.
  Errc peek(const Request& request);
  /// Receives, or with option::discard drops, the message that a peek with the context `claim` took.
  Errc receive_claimed(const Request& request, const void* claim);
  /// The same two for a front end that keeps the message itself, until the engine stops. Null if none
  /// matches.
  UnexpectedMessage* claim(Space space, const Pattern& pattern);
  void receive_claimed(const Request& request, UnexpectedMessage& message) {
    if (!copy_at_once(request, message)) receive_this(request, message);
  }

  // A message that is given back may belong to a receive that has ended with a later one, and only the front
  // end knows of those. So these three set it aside, where no receive finds it by itself.

  /// For one that was claimed.
  void set_aside(UnexpectedMessage& message);
  /// Ends an open receive with Errc::canceled, and keeps the message that it has begun to take.
  void give_back(OperationId id);
  /// For one that has ended.
  void give_back(ReturnedMessage returned);
  /// Receives the oldest matching message that is aside, and throws if there is none.
  void receive_aside(const Request& request);
  /// Lets every receive match those that are still aside.
  void restore_aside();

  /// The sequence number of the oldest matching message that waits, or is aside; UINT64_MAX if there is none.
  std::uint64_t oldest_held(Space space, const Pattern& pattern) {
    return age_of(held_.find(space, pattern));
  }
  std::uint64_t oldest_aside(Space space, const Pattern& pattern) {
    return age_of(held_.find_aside(space, pattern));
  }

  /// A tagged message of 8 to 16 bytes for the oldest receive. False, with nothing done, for any other frame.
  /// It calls nothing but the listener, and that last.
  template <bool has_data>
  bool on_short_message(Peer& peer, wire::Header header, const std::byte* body) {
    constexpr std::size_t head = has_data ? 16 : 8;
    constexpr std::uint8_t flags =
        static_cast<std::uint8_t>(Space::tagged) | (has_data ? wire::flag::has_data : 0);
    const std::size_t size = header.size - head;
    const List<Operation>& receives = posted(Space::tagged).all();
    if (header.type != wire::Type::message || header.flags != flags || !is_short(size) || receives.empty())
      return false;
    Operation& receive = receives.first();
    const auto tag = load<std::uint64_t>(body);
    if (!receive.pattern.matches(&peer, tag) || !receive.plain || receive.indexed.next != nullptr ||
        size > receive.segment.iov_len || !peer.window.pass(size)) {
      return false;
    }
    receive.pattern.tag = tag;
    if (has_data) receive.data = load<std::uint64_t>(body + 8);
    copy_short(receive.segment.iov_base, body + head, size);
    receive.unlink();
    peer.stop_polling = receives.empty();
    finish_plain(receive, peer, size, has_data);
    return true;
  }

  void on_message(Peer& peer, wire::Header header, wire::Reader body) {
    const auto envelope = wire::Envelope::read(header.flags, body);
    const Bytes bytes = body.rest();
    PostedQueue& queue = posted(envelope.space());
    Operation* receive = queue.find(&peer, envelope.tag);
    if (receive == nullptr || !receive->plain || bytes.size() > receive->segment.iov_len || envelope.has_id())
        [[unlikely]] {
      return on_other_message(peer, envelope, wire::Type::message, body);
    }
    const std::size_t charge = peer.window.charge(bytes.size());
    if (envelope.has_data()) receive->data = envelope.data;
    copy_bytes(receive->segment.iov_base, bytes.data(), bytes.size());
    queue.remove(*receive);
    peer.stop_polling = queue.all().empty();
    receive->pattern.tag = envelope.tag;
    finish_plain(*receive, peer, bytes.size(), envelope.has_data());
    if ((envelope.flags & wire::flag::wants_receipt) != 0) receipts_.owe(peer);
    if (peer.window.refund(charge)) [[unlikely]]
      credit_.give_back(peer);
  }
  /// Any frame that starts with an envelope.
  void on_other_message(Peer& peer, wire::Envelope envelope, wire::Type type, wire::Reader body);
  /// The last byte of the payload that `incoming` described has come.
  void on_payload_end(Peer& peer, const Peer::Incoming& incoming);
  void on_retract(Peer& peer, wire::Reader body);

  /// Ends a posted receive. A multiple one lasts until the messages that it has taken have arrived.
  void retire(Operation& receive, Errc error, const char* reason = nullptr);
  /// Call these two around a change of the peer that posted receives name.
  void before_merge();
  void after_merge(const Peer& actual);
  void on_ended(Peer& peer) { held_.on_ended(peer); }
  /// Drops the messages of one peer, or of all.
  void discard_all(Peer* from);

  /// A multiple receive ends when less than this is left of its buffer.
  std::size_t multiple_minimum = 64;
  /// For a front end that gives messages back: one that does not fit its receive is fetched whole all the
  /// same, up to limit::uncut, and comes with the completion.
  bool keeps_cut_messages = false;

 private:
  using Kind = UnexpectedMessage::Kind;

  PostedQueue& posted(Space space) { return posted_[static_cast<std::size_t>(space)]; }
  static std::uint64_t age_of(const UnexpectedMessage* message) {
    return message == nullptr ? UINT64_MAX : message->sequence;
  }
  static Pattern pattern_of(const Request& request) {
    return {request.peer == nullptr ? nullptr : &request.peer->actual(), request.tag & ~request.ignore,
            request.ignore};
  }
  static bool is_plain(const Request& request) {
    return request.segments.size() == 1 && request.options == 0;
  }
  Operation& open_plain(Peer* peer, Space space, std::uint64_t tag, std::uint64_t ignore, iovec buffer,
                        void* context) {
    Operation& receive = operations_.open_plain(peer, context);
    // Field by field: a copy of a whole struct would load in wide words what was just stored in narrow ones.
    receive.pattern.source = peer;
    receive.pattern.tag = tag & ~ignore;
    receive.pattern.ignore = ignore;
    receive.segment.iov_base = buffer.iov_base;
    receive.segment.iov_len = buffer.iov_len;
    receive.space = space;
    return receive;
  }
  Operation& open_plain(Peer* peer, const Request& request) {
    Operation& receive = open_plain(peer, request.space, request.tag, request.ignore,
                                    {request.segments[0].iov_base, request.size}, request.context);
    receive.cookie = request.cookie;
    if (request.id != nullptr) *request.id = receive.id();
    return receive;
  }
  void finish_plain(Operation& receive, Peer& peer, std::size_t size, bool has_data) {
    peer.counts.note_received(size);
    Listener& listener = operations_.listener();
    operations_.close_plain(receive);
    listener.on_received(receive, peer, size, ++sequence_, has_data);
  }
  void report(Operation& receive, Errc error, const char* reason, bool released);

  Errc locate_and_receive(const Request& request);
  Errc receive_slowly(const Request& request);
  bool copy_at_once(const Request& request, UnexpectedMessage& message);
  bool take_held(Operation& receive);
  Operation* match(Peer& peer, const wire::Envelope& envelope, std::size_t size, std::uint64_t sequence);
  Operation* take(Operation& receive, Peer& peer, const wire::Envelope& envelope, std::size_t size,
                  std::uint64_t sequence);
  Operation* carve(Operation& receive, std::size_t size);
  void start_sink(Operation& receive, const wire::Envelope& envelope, Kind kind, Bytes bytes,
                  std::size_t size);
  [[nodiscard]] bool keeps_whole(const Operation& receive) const {
    return keeps_cut_messages && receive.matched().overflow > 0 && !receive.has(option::consumed);
  }
  Operation* open_filler(Operation& receive, std::size_t size);
  bool provide_buffer(Operation& receive);
  void deliver(UnexpectedMessage& message, Operation& receive);
  void deliver_whole(Operation& receive, OwnedBytes& owned, Bytes bytes);
  void acknowledge(UnexpectedMessage& message);
  void discard(UnexpectedMessage& message);
  void receive_this(const Request& request, UnexpectedMessage& message);
  void on_refilled(Operation& filler, Errc error, const char* reason);

  void conclude(Operation& receive, Errc error, const char* reason) override;
  void conclude_part(Operation& whole, Operation& part, Errc error, const char* reason) override;
  void cancel(Operation& receive) override;
  void abort(Operation& receive, Errc error) override;

  OperationTable& operations_;
  std::uint64_t sequence_ = 0;
  std::array<PostedQueue, wire::space_count> posted_;
  HeldMessages held_;
  std::unordered_multimap<const void*, UnexpectedMessage*> claims_;
  CreditPool& credit_;
  Receipts& receipts_;
  Movers& movers_;
};

}  // namespace sennit::engine
