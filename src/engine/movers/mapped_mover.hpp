#pragma once

#include "engine/movers/mover.hpp"
#include "engine/operation_table.hpp"
#include "memory/copy_job.hpp"

namespace sennit::engine {

/// Copies to and from the regions of a peer that this process has mapped. The peer takes no part.
class MappedMover final : public Mover {
 public:
  explicit MappedMover(OperationTable& operations) : operations_(operations) {}

  /// The transfer's protocol hears of its success through on_sent().
  void start(Operation& transfer, std::shared_ptr<const memory::CopyList> copies);
  /// Copies one chunk, so that the endpoint's lock is soon free again. Transfers take turns.
  bool progress() override;
  void revoke(Operation& transfer, Errc outcome) override;
  [[nodiscard]] std::size_t moved(const Operation& transfer) const override;

  /// Ends the second thread. Open transfers go on without it.
  void stop() noexcept { helper_.stop(); }

  /// What a copy fails with if it finds the region in this state.
  static Error closed(memory::SharedRegion::State state);

 private:
  void advance(Operation& transfer);

  OperationTable& operations_;
  List<Operation> copying_;
  memory::CopyThread helper_;
};

}  // namespace sennit::engine
