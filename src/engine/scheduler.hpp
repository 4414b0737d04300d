#pragma once

#include "engine/operation_table.hpp"

namespace sennit::engine {

/// Gives each peer's send queue its turn at the link.
class Scheduler final : SendQueue::Driver {
 public:
  Scheduler(Environment& environment, OperationTable& operations, Receipts& receipts)
      : environment_(environment), operations_(operations), receipts_(receipts) {}

  /// A long list, or a request that is posted from inside the engine, starts at the next poll.
  enum class Start { now, later };
  /// Queues a request for its peer, or fails it if that has ended.
  void submit(Operation& request, Start start = Start::now);

  /// Sends what had to wait. True if anything happened.
  bool progress() { return !waiting_.empty() && pump_waiting(); }
  void on_sent(Operation& source) override;

  List<SendQueue>& waiting() { return waiting_; }
  [[nodiscard]] const List<SendQueue>& waiting() const { return waiting_; }

 private:
  bool pump_waiting();
  bool pump(SendQueue& queue);
  Step send_frame(Operation& operation) override;

  List<SendQueue> waiting_;
  Environment& environment_;
  OperationTable& operations_;
  Receipts& receipts_;
};

}  // namespace sennit::engine
