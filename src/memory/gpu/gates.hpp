// Holds operations back until the program's streams have done their earlier work on the same memory.
#pragma once

#include <list>
#include <vector>

#include "memory/gpu/arrays.hpp"
#include "memory/gpu/path.hpp"

namespace sennit::memory {

struct Gate {
  Bytes memory;
  std::unique_ptr<StreamMark> mark;  ///< Null once the stream has passed it, or has failed.
  Failure failure;
};

/// The gates that one operation waits at.
class GateSet {
 public:
  /// Whether all are open. A stream that has failed fails the operation.
  bool open(Failure& failure) noexcept;

 private:
  friend class Gates;
  std::vector<std::shared_ptr<const Gate>> gates_;
};

/// An endpoint's gates that are still shut.
class Gates {
 public:
  void add(Bytes memory, std::unique_ptr<StreamMark> mark);
  /// Has an operation wait at those that may cover any of the segments.
  void join(Segments segments, GateSet& set) const;
  /// Opens those whose streams have passed. True if there were any to look at.
  bool progress() noexcept;

 private:
  std::list<std::shared_ptr<Gate>> shut_;
};

}  // namespace sennit::memory
