// Credit bounds what a receiver holds for messages that nobody has asked for. A sender that runs out asks
// for more, and if there is none it sends offers, whose bytes stay with it. The link is always drained.
#pragma once

#include <algorithm>
#include <cassert>
#include <cstddef>

#include "wire/frames.hpp"

namespace sennit::engine {

class Peer;

/// What we may still send to one peer unasked.
class SendCredit {
 public:
  [[nodiscard]] bool covers(std::size_t size) const { return size + wire::message_overhead <= balance_; }
  void spend(std::size_t size) {
    assert(covers(size));
    balance_ -= size + wire::message_overhead;
  }

  /// The peer has no more to give, so a message that lacks credit goes as an offer.
  [[nodiscard]] bool refused() const { return state_ == State::refused; }
  /// True if a request for more must be sent now, and false if one is on its way.
  bool start_request() { return std::exchange(state_, State::requested) != State::requested; }
  void on_grant(std::uint64_t amount, bool answers_request);

 private:
  enum class State : std::uint8_t { normal, requested, refused };

  std::size_t balance_ = 0;
  State state_ = State::requested;  ///< The peer's first grant answers a request that nobody sends.
};

/// What one peer may send to us unasked. Its size is what is granted, what is returnable and what is held.
class CreditWindow {
 public:
  /// For a message that has arrived. Returns the charge, and throws if the peer had no credit for it.
  std::size_t charge(std::size_t size) {
    settle();
    if (size >= granted_ || size + wire::message_overhead > granted_) [[unlikely]]
      fail(Errc::protocol, "it sent more than its credit allows");
    granted_ -= size + wire::message_overhead;
    return size + wire::message_overhead;
  }

  /// For a message that is no longer held. True if enough has gathered to tell the peer.
  bool refund(std::size_t charge) {
    settle();
    returnable_ += charge;
    if (returnable_ >= size_ / 4) return true;
    passable_ = allowance_ = std::min(granted_, size_ / 4 - returnable_ - 1);
    return false;
  }

  /// charge() and refund() at once, for a short message that is not held. False, with nothing done, unless
  /// the first is known to pass and the second to return false.
  bool pass(std::size_t size) {
    passable_ -= size + wire::message_overhead;
    if (static_cast<std::ptrdiff_t>(passable_) >= 0) [[likely]]
      return true;
    passable_ += size + wire::message_overhead;
    return false;
  }

  /// Moves the returnable credit to the peer, and returns its amount.
  std::size_t grant();

  /// The parts of a window that come from each of the pool's two budgets.
  struct Share {
    std::size_t first = 0;
    std::size_t grown = 0;
  };
  void widen(Share share);
  /// For a peer that has ended: gives up all but what its messages still hold, or with `all` that too.
  Share shrink(bool all);
  [[nodiscard]] std::size_t size() const { return size_; }

 private:
  /// Books what pass() has used of its allowance, and ends that.
  void settle() {
    const std::size_t passed = std::exchange(allowance_, 0) - std::exchange(passable_, 0);
    granted_ -= passed;
    returnable_ += passed;
  }

  std::size_t passable_ = 0;
  std::size_t allowance_ = 0;
  std::size_t granted_ = 0;
  std::size_t returnable_ = 0;
  std::size_t size_ = 0;
  std::size_t grown_ = 0;
};

/// Sizes the windows of an endpoint's peers so that their sum stays within a budget, and tells the peers.
class CreditPool {
 public:
  void open(Peer& peer);
  /// The messages of a peer that has ended stay to be received, and keep their part of its window until then.
  void reclaim(Peer& peer);
  /// After CreditWindow::refund has returned true.
  void give_back(Peer& peer);
  void on_frame(Peer& peer, wire::Header header, wire::Reader body);
  void never_grow() { grows_ = false; }

 private:
  void widen(CreditWindow& window, std::size_t budget);
  void grant(Peer& peer, std::uint8_t flags);

  CreditWindow::Share given_;
  bool grows_ = true;
};

}  // namespace sennit::engine
