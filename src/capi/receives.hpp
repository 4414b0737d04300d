#pragma once

#include <map>

#include "capi/completions.hpp"

namespace sennit::capi {

/// Sees to it that a message stays with a receive only once the program has been handed its result.
/// Every call needs the endpoint's lock, unless it says otherwise.
class Receives {
 public:
  using Offer = engine::MessageReceiver::Offer;

  Receives(runtime::Worker& worker, Completions& completions) : worker_(worker), completions_(completions) {}

  /// Starts the receive that the request's task describes.
  void start(sennit_request& request, engine::Peer* from);
  /// For one that takes the engine's short way.
  void number(Task& task) { task.order = ++posts_; }
  /// Whether a new receive into a buffer must take start(), and not the engine's short way.
  [[nodiscard]] bool watches() const { return !watched_.empty(); }
  /// The program looks at a parked receive. True if it is back in the engine.
  bool resume(sennit_request& request);
  /// Takes it out of the engine. Its message, if it has one, goes to the next receive that matches.
  void park(sennit_request& request, Offer offer = Offer::to_posted);

  /// Whether a receive that is done may hold the wrong message. It needs no lock.
  [[nodiscard]] bool unsettled() const { return unsettled_.load(std::memory_order_relaxed); }
  /// Has a receive that is done swap its message for an older one, if one was given back meanwhile. If it is
  /// still done afterwards, the caller must hand it over.
  void settle(sennit_request& request);

  /// A wait has timed out. A program that then posts the same buffer again, and only afterwards drops this
  /// request, would overwrite a message that must still be given back. So such a post parks this receive.
  void watch(sennit_request& request);
  void unwatch(Task& task);

 private:
  void post(sennit_request& request, engine::Peer* from);
  bool repost(sennit_request& request);
  [[nodiscard]] sennit_request* overtaker_of(sennit_request& request) const;
  void swap(sennit_request& request, sennit_request& overtaker);
  void note_returns();
  void make_way(iovec buffer);
  static engine::Pattern pattern_of(sennit_request& request);

  runtime::Worker& worker_;
  Completions& completions_;
  std::multimap<const void*, Task*> watched_;
  std::uint64_t posts_ = 0;
  std::atomic<bool> unsettled_{false};
};

}  // namespace sennit::capi
