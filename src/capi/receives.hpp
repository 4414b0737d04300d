#pragma once

#include "capi/completions.hpp"
#include "capi/heirs.hpp"

/// A message that a probe has taken. It holds the endpoint and the sender.
struct sennit_message {
  sennit_endpoint* endpoint = nullptr;
  sennit::engine::Peer* sender = nullptr;
  sennit::engine::UnexpectedMessage* claimed = nullptr;  ///< Null once it has been received.
  std::uint64_t order = 0;                               ///< Of the probe, among receives.
  sennit_message* next_free = nullptr;
  std::uint32_t slot = 0;
};

namespace sennit::capi {

/// The receive that the request's task describes.
engine::Request request_for(sennit_request& request, engine::Peer* from);

/// Sees to it that a message stays with a receive only once the program has been handed its result, so that
/// receives match as if those that were given up had never been posted.
///
/// A message that is given back waits aside in the engine. Its heirs are then asked in the order of posting.
/// One that has a newer message, or none, takes it, and gives its own back in turn. That goes only as far as
/// a hand-over needs, and a little further with each, so a run of drops moves every message once.
///
/// Every call needs the endpoint's lock, unless it says otherwise.
class Receives {
 public:
  Receives(runtime::Worker& worker, Completions& completions, bool shared)
      : worker_(worker), completions_(completions), shared_(shared), needs_care_(shared) {}

  /// Starts the receive that the request's task describes.
  void start(sennit_request& request, engine::Peer* from);
  void number(Task& task) { task.order = ++posts_; }

  /// Whether a receive into host memory may take the engine's short way. In place of start(), it is then
  /// numbered, and enrolled unless it still is.
  [[nodiscard]] bool usual() const { return usual_; }
  [[nodiscard]] bool can_enrol() const { return heirs_.has_room(); }
  void enrol(Task& task) { heirs_.add(task); }

  /// The program looks at a parked receive. True if it is back in the engine.
  bool resume(sennit_request& request);
  /// Takes it out of the engine. Its message, if it has one, goes to the next receive that matches.
  void park(sennit_request& request);
  /// Null if no message matches.
  sennit_message* claim(const engine::Pattern& pattern);
  /// Ends the handle, and gives its message back unless that has been received.
  void unclaim(sennit_message& message) noexcept;
  /// It takes no other message from here on.
  void forget(Task& task) noexcept;

  // These two need no lock.
  /// Whether any receive may have the wrong message, or lack one.
  [[nodiscard]] bool unsettled() const { return unsettled_.load(std::memory_order_acquire); }
  /// If not, a plain store can hand a request over: none is unsettled or watched, and no other thread may
  /// change that.
  [[nodiscard]] bool needs_care() const { return needs_care_.load(std::memory_order_relaxed); }

  /// Gives their right messages to the receives that were posted up to `order`, and to `more` others.
  void settle(std::uint64_t order = UINT64_MAX, unsigned more = 0) noexcept;
  /// Before the engine stops.
  void close() noexcept;

  /// A wait has timed out. A program that then posts the same buffer again, and only afterwards drops this
  /// request, would overwrite a message that must still be given back. So such a post parks this receive.
  void watch(sennit_request& request);
  void unwatch(Task& task);

 private:
  void post(sennit_request& request, engine::Peer* from);
  void give_back(sennit_request& request, bool open);
  void inherit(sennit_request& request);
  template <typename Action>
  void reorder(Action&& action) noexcept;
  void note_usual();
  void make_way(iovec buffer);

  runtime::Worker& worker_;
  Completions& completions_;
  Heirs heirs_{worker_};
  Pool<sennit_message> messages_;
  std::multimap<const void*, Task*> watched_;
  std::uint64_t posts_ = 0;
  const bool shared_;
  std::atomic<bool> needs_care_;
  std::atomic<bool> unsettled_{false};
  bool closed_ = false;
  bool has_consumers_ = false;  ///< These cannot exchange a message, so from the first on, none stays aside.
  bool usual_ = false;          ///< Set by the first start().
};

}  // namespace sennit::capi
