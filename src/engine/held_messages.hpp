#pragma once

#include <deque>
#include <map>

#include "base/pool.hpp"
#include "engine/matcher.hpp"
#include "engine/spares.hpp"

namespace sennit::engine {

class CreditPool;

/// One peer's unexpected messages. Only the class below changes this, but for `unwanted`.
struct PeerMessages {
  List<UnexpectedMessage, Peer> all;  ///< In the order of arrival, except for those that were given back.
  std::size_t uncharged = 0;          ///< Those that no credit bounds.
  std::size_t deliverable = 0;        ///< Those that have not failed.
  bool unwanted = false;              ///< The program has had all of them dropped, so none is given back.
};

/// The messages that no receive has taken: their memory, their order, and how long they outlast their sender.
class HeldMessages {
 public:
  using Kind = UnexpectedMessage::Kind;

  explicit HeldMessages(CreditPool& credit) : credit_(credit) {}

  /// A new message in no queue, with `room` bytes.
  UnexpectedMessage& open(Peer& peer, const wire::Envelope& envelope, std::uint64_t sequence, Kind kind,
                          std::size_t size, std::size_t room);
  /// Puts it where its sequence number belongs, among those that find() searches or those that are aside.
  void enqueue(UnexpectedMessage& message, bool aside = false);
  void dequeue(UnexpectedMessage& message);
  /// Frees one that is in no queue. With `refund`, the credit of an eager one goes back to its sender.
  void close(UnexpectedMessage& message, bool refund);
  /// From here on it only fails the receive that takes it. With no reason, that is its sender's end.
  void set_failed(UnexpectedMessage& message, Errc error, std::string_view reason = {}) noexcept;

  UnexpectedMessage* find(Space space, const Pattern& pattern) { return queue(space).find(pattern); }
  UnexpectedMessage* find_aside(Space space, const Pattern& pattern) {
    return queue(space, true).find(pattern);
  }
  /// Any of those that are aside, or null.
  UnexpectedMessage* any_aside();
  [[nodiscard]] bool empty(Space space) { return queue(space).all().empty(); }
  /// An offer that is still in its queue, or null.
  UnexpectedMessage* find_offer(const Peer& peer, wire::Id id);

  /// Whole messages stay to be received, and the others fail.
  void on_ended(Peer& peer);

  template <typename Visitor>
  void for_each(Visitor&& visit) {
    for (std::uint32_t slot = 0; slot < pool_.capacity(); ++slot) {
      if (pool_.at(slot)->peer != nullptr) visit(*pool_.at(slot));
    }
  }

 private:
  UnexpectedQueue& queue(Space space, bool aside = false) {
    return queues_[static_cast<std::size_t>(space) + (aside ? wire::space_count : 0)];
  }
  void count(UnexpectedMessage& message, int step);
  void free_bytes(UnexpectedMessage& message, bool refund) noexcept;
  void trim(Peer& peer) noexcept;
  void drop_failed(UnexpectedMessage& message);

  std::array<UnexpectedQueue, 2 * wire::space_count> queues_;
  Pool<UnexpectedMessage> pool_;
  Spares spares_;
  CreditPool& credit_;
  std::size_t offers_ = 0;
  /// Made when a peer first retracts an offer, and kept until no offer is left.
  std::optional<std::map<std::pair<const Peer*, wire::Id>, UnexpectedMessage*>> offer_index_;
  /// Those with UnexpectedMessage::expires and their sequence numbers, oldest first. Some may have gone.
  std::deque<std::pair<UnexpectedMessage*, std::uint64_t>> expiring_;
};

}  // namespace sennit::engine
