#pragma once

#include "engine/movers/movers.hpp"

namespace sennit::engine {

/// Sends messages and notifications: in one frame, as a frame and payload, or as an offer that waits for its
/// receive.
class MessageSender final : public Protocol {
 public:
  MessageSender(OperationTable& operations, Scheduler& scheduler, Receipts& receipts, Movers& movers)
      : operations_(operations), scheduler_(scheduler), receipts_(receipts), movers_(movers) {
    operations.assign(Role::send, *this);
  }

  /// Sends host memory in one frame, with no operation. False, and nothing has happened, if it would wait.
  static bool try_send(Peer& peer, const wire::Envelope& envelope, Bytes bytes, bool more = false) {
    return try_frame(peer, envelope, bytes.size(), [&](transport::Channel& channel, wire::Header header) {
      // A link that holds nothing back has no use for `more`.
      if (envelope.size() == sizeof envelope.tag && channel.traits().commit_is_arrival)
        return channel.send_frame(header, envelope.tag, bytes.data());
      const auto copy = [&](std::byte* room) { copy_bytes(room, bytes.data(), bytes.size()); };
      const bool filled = fill_frame(channel, header, envelope, copy);
      if (filled) channel.commit(header, more);
      return filled;
    });
  }
  /// The same for bytes that `produce(room)` writes where the link takes them from.
  template <typename Produce>
  static bool try_produce(Peer& peer, const wire::Envelope& envelope, std::size_t size, Produce&& produce) {
    return try_frame(peer, envelope, size, [&](transport::Channel& channel, wire::Header header) {
      const bool filled = fill_frame(channel, header, envelope, produce);
      if (filled) channel.commit_produced(header);
      return filled;
    });
  }

  Errc send(const Request& request) {
    if (movers_.unlocated(request)) [[unlikely]]
      return locate_and_send(request);
    Peer& peer = *request.peer;
    if (request.segments.size() != 1 || !ends_at_commit(peer, request.options) ||
        !try_send(peer, {flags_of(request.space, request.options), request.tag, request.data},
                  {static_cast<const std::byte*>(request.segments[0].iov_base), request.size},
                  (request.options & option::more) != 0)) [[unlikely]] {
      return queue(request);
    }
    if ((request.options & option::silent) == 0) {
      operations_.listener().on_complete(
          {.context = request.context, .cookie = request.cookie, .size = request.size, .peer = &peer});
    }
    return Errc::ok;
  }

  /// Before OperationTable::stop(). Cancels the sends at the back of each queue: no message will follow them,
  /// so they need no place holder.
  void drop_last_in_line();
  /// About every 100 ms. True while a notification waits for its target to take it.
  bool tick();

 private:
  template <typename Write>
  static bool try_frame(Peer& peer, const wire::Envelope& envelope, std::size_t size, Write&& write) {
    transport::Channel* channel = peer.queue.clear();
    if (channel == nullptr || size > peer.queue.inline_limit() || !peer.credit.covers(size)) [[unlikely]]
      return false;
    const auto body_size = static_cast<std::uint32_t>(envelope.size() + size);
    if (!write(*channel, {body_size, wire::Type::message, envelope.flags})) [[unlikely]]
      return false;
    peer.credit.spend(size);
    peer.counts.note_sent(size);
    return true;
  }
  template <typename Produce>
  static bool fill_frame(transport::Channel& channel, wire::Header header, const wire::Envelope& envelope,
                         Produce&& produce) {
    std::byte* body = channel.reserve(header.size);
    if (body == nullptr) [[unlikely]]
      return false;
    produce(envelope.write(body));
    return true;
  }

  static std::uint8_t flags_of(Space space, std::uint32_t options) {
    return static_cast<std::uint8_t>(static_cast<std::uint32_t>(space) | (options & option::has_data));
  }

  /// What an eager message asks of its receiver, as a flag of its frame.
  static std::uint8_t answer_for(std::uint32_t options, const transport::Traits& traits) {
    if ((options & option::on_delivery) != 0) return wire::flag::has_id;
    return (options & option::on_arrival) != 0 && !traits.commit_is_arrival ? wire::flag::wants_receipt : 0;
  }

  /// Whether the send's own options let it end as soon as its frame is committed.
  static bool ends_at_commit(const Peer& peer, std::uint32_t options) {
    constexpr std::uint32_t special = option::on_arrival | option::on_delivery | option::on_match |
                                      option::after_all | option::after_writes | option::after_reads;
    return (options & special) == 0 ||
           ((options & option::on_match) == 0 && peer.queue.clear() != nullptr &&
            answer_for(options, peer.channel()->traits()) == 0 && !peer.queue.fenced(options));
  }

  Errc locate_and_send(const Request& request);
  Errc queue(const Request& request);
  bool send_for_receipt(Operation& send);
  Step start(Operation& send) override;
  Step send_eagerly(Operation& send, wire::Envelope envelope);
  Step offer(Operation& send, wire::Envelope envelope);
  bool prepare(Operation& send);
  static void send_withdrawal(const Operation& send, Errc error, std::string_view reason);
  void keep_place(Operation& send, Errc error);
  void on_sent(Operation& send) override;
  void conclude(Operation& send, Errc error, const char* reason) override;
  void cancel(Operation& send) override;
  void abort(Operation& send, Errc error) override;

  OperationTable& operations_;
  Scheduler& scheduler_;
  Receipts& receipts_;
  Movers& movers_;
  OperationId preparing_ = OperationId::none;
  OperationId stalled_ = OperationId::none;  ///< A notification that waits as an offer.
  unsigned stalled_ticks_ = 0;
};

}  // namespace sennit::engine
