#pragma once

#include "engine/movers/mover.hpp"
#include "engine/operation_table.hpp"

namespace sennit::engine {

class DeviceMover;

/// Lets the link read or write a peer's regions by itself. The peer's engine takes no part, unless that
/// fails: the access then starts again with its help, which is also how a bad key or range gets its error.
class OneSidedMover final : public Mover {
 public:
  OneSidedMover(OperationTable& operations, DeviceMover& device) : operations_(operations), device_(device) {}

  /// For a read or write whose turn has come. False if it must go to the peer's engine.
  bool start(Operation& access);
  void on_moved(Operation& access, bool succeeded);

  void revoke(Operation& access, Errc outcome) override;
  [[nodiscard]] std::size_t moved(const Operation& /*access*/) const override { return 0; }

 private:
  [[nodiscard]] bool suits(const Operation& access) const;

  OperationTable& operations_;
  DeviceMover& device_;
};

}  // namespace sennit::engine
