#pragma once

#include "os/descriptor.hpp"

namespace sennit::wireup {

/// Tells dialers that this process has no descriptor left. Without an answer they would wait in the
/// listener's queue, and even to answer takes a descriptor, so one is kept in reserve.
class Refuser {
 public:
  Refuser() { restock(); }

  /// Takes a reserve if there is none: another thread may get the number while refuse() lets it go.
  /// False if the process has no descriptor for it.
  bool restock();
  /// Turns the listener's next connection away. False if that could not be done.
  bool refuse(int listener);

 private:
  os::Descriptor reserve_;
};

}  // namespace sennit::wireup
