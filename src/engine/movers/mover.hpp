#pragma once

#include "engine/operation.hpp"

namespace sennit::engine {

/// Whether an operation on device memory must not touch it yet, since a stream of the program's is at work
/// there.
bool awaits_stream(const Operation& operation);

/// One way to move the bytes of a message, read or write. Movers::choose picks one for each end of a
/// transfer, once. How it starts depends on the end; every way ends alike.
class Mover {
 public:
  /// Goes on with work that no frame drives. True if there was any.
  virtual bool progress() { return false; }

  /// Called once, as the operation ends with `outcome`. When it returns, the buffer is the program's again:
  /// nothing writes to it, and no peer gets later contents of it as a success. That holds while the peer is
  /// stopped. tests/engine/revocation_test.cpp holds every mover to it.
  virtual void revoke(Operation& operation, Errc outcome) = 0;

  /// How many bytes are known to have moved, for people.
  [[nodiscard]] virtual std::size_t moved(const Operation& operation) const = 0;

 protected:
  ~Mover() = default;
};

}  // namespace sennit::engine
