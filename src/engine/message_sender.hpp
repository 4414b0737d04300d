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
    transport::Channel* channel = peer.queue.clear();
    const std::size_t size = bytes.size();
    if (channel == nullptr || size > peer.queue.inline_limit() || !peer.credit.covers(size)) [[unlikely]]
      return false;
    const auto body_size = static_cast<std::uint32_t>(envelope.size() + size);
    std::byte* body = channel->reserve(body_size);
    if (body == nullptr) [[unlikely]]
      return false;
    copy_bytes(envelope.write(body), bytes.data(), size);
    channel->commit({body_size, wire::Type::message, envelope.flags}, more);
    peer.credit.spend(size);
    peer.counts.note_sent(size);
    return true;
  }

  Errc send(const Request& request);
  /// Before OperationTable::stop(). Cancels the sends at the back of each queue: no message will follow them,
  /// so they need no place holder.
  void drop_last_in_line();
  /// About every 100 ms. True while a notification waits for its target to take it.
  bool tick();

 private:
  Errc locate_and_send(const Request& request);
  Errc queue(const Request& request);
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
