#pragma once

#include <algorithm>
#include <array>
#include <cstddef>

#include "os/clock.hpp"

namespace sennit::transport::shm {

/// Chooses how a large transfer reaches this process, by timing both ways.
///
/// Two copies through the ring beat cross-memory attach where the cores share a cache and the sender is
/// polling. They lose between distant cores, and stall while the sender computes. All of that can change
/// during a run, so the slower way is tried again now and then.
class Chooser {
 public:
  enum class Way { attach, ring };

  /// The way for a transfer that starts now. Transfers that overlap go the same way and are timed as one.
  /// A `fresh` ring has pages that are still to be touched, and is not judged by them.
  Way begin(std::size_t size, os::Time now, bool fresh = false);
  /// Bytes have arrived that way. True if that ends the timed transfers, and end() must be called.
  bool arrived(Way way, std::size_t size) {
    if (way != way_ || left_ == 0) return false;
    left_ -= std::min(left_, size);
    return left_ == 0;
  }
  void end(os::Time now);
  /// A timed transfer will not arrive.
  void give_up() { left_ = 0; }

 private:
  /// What is known of transfers of about one size.
  struct Class {
    std::array<double, 2> cost{};  ///< Nanoseconds a byte for each way; 0 until it has been tried.
    unsigned runs = 0;             ///< Since the last trial.
    unsigned trials_left = 0;
    Way tried = Way::ring;
    double wait = 0;  ///< Nanoseconds of traffic before the next trial. Pauses do not count.
  };

  std::array<Class, 3> classes_;
  Class* class_ = nullptr;
  Way way_ = Way::attach;
  bool fresh_ = false;
  std::size_t total_ = 0;
  std::size_t left_ = 0;
  os::Time started_;
};

}  // namespace sennit::transport::shm
