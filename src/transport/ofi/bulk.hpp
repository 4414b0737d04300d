// Bulk data: the source registers its buffer, and the sink's NICs read it in pieces.
//
// Closing a registration does not stop a read on every provider: some cache it, and some have already queued
// the answer. So each exposure has a guard word that withdrawal clears, and the sink reads that word twice:
// before the data, so that a buffer already withdrawn leaves the sink untouched, and after it, so that a pull
// succeeds only if the source held still throughout.
#pragma once

#include <deque>
#include <memory>
#include <vector>

#include "base/pool.hpp"
#include "base/settings.hpp"
#include "transport/contract/channel.hpp"
#include "transport/ofi/nics.hpp"

namespace sennit::transport::ofi {

/// How the two ends of bulk data reach each other: by the link's own frames, in order with the engine's.
class Messenger {
 public:
  virtual void notify(wire::Type type, Bytes body) = 0;

 protected:
  ~Messenger() = default;
};

/// The buffers that an endpoint has exposed, to all of its peers.
class Exposures {
 public:
  explicit Exposures(Nics& nics) : nics_(nics) {}

  std::optional<transport::ExposureId> expose(const memory::Buffer& buffer, MutableBytes& ticket);
  void withdraw(transport::ExposureId id);
  void on_finished(const TicketHead& head);

 private:
  struct Held {
    Nic* nic;
    std::shared_ptr<Region> region;
  };
  struct Exposure {
    std::uint32_t slot = 0;
    Exposure* next_free = nullptr;
    bool finished = false;
    std::vector<Held> regions;
  };

  /// Registers the segments with one NIC and writes that part of the ticket, or throws.
  void offer_on(std::uint8_t rail, Exposure& exposure, memory::Segments segments,
                const memory::Placement* placement, std::byte* part);

  Nics& nics_;
  Pool<Exposure> pool_;
  std::uint64_t last_serial_ = 0;
};

/// The route for one pair of rails, as the sink keeps it.
struct Lane {
  enum class State : std::uint8_t {
    closed,
    introduced,  ///< The source has been told where reads will come from.
    proving,     ///< The source is ready; one small read shows that the rails reach each other.
    open,
  };
  std::uint8_t ours = 0;
  std::uint8_t theirs = 0;
  State state = State::closed;
  bool doubted = false;  ///< It has failed to open, so pulls do not wait while it is tried again.
  Token token{};
  RoutePointer route;
  Place probe{};
  os::Time deadline;  ///< For opening; while closed, the time before which it is not tried again.
};

struct Pull : ListHook<> {
  /// What this pull needs to read over one lane.
  struct Stripe {
    Lane* lane = nullptr;
    Place guard{};
    std::vector<Place> places;                     ///< Of the source's segments.
    std::vector<std::shared_ptr<Region>> regions;  ///< Of our segments, each made on first use.
  };

  std::uint32_t slot = 0;
  Pull* next_free = nullptr;

  transport::PullId id{};
  TicketHead head{};
  memory::Buffer into;
  std::vector<std::uint64_t> sizes;  ///< Of the source's segments.
  std::vector<Stripe> stripes;  ///< Only the first `stripe_count` are in use; the rest keep their memory.
  std::size_t stripe_count = 0;

  struct Position {
    std::size_t segment = 0;
    std::size_t offset = 0;
  };
  Position source;
  Position sink;
  std::size_t unposted = 0;
  List<Read, Pull> reads;
  bool admitted = false;   ///< The guard word was set before the data was read.
  bool confirmed = false;  ///< It was still set afterwards.
  bool failed = false;
  bool moved = false;  ///< A read has ended since the last tick.
};

/// One peer's part in bulk data: our pulls from it, and the routes that its pulls come over.
class Bulk {
 public:
  Bulk(Nics& nics, const Offer& peer, const Settings& settings, Messenger& messenger)
      : nics_(nics), peer_(peer), settings_(settings), messenger_(messenger) {}
  ~Bulk() { abandon_all(); }

  bool pull(transport::PullId id, Bytes ticket, const memory::Buffer& into);
  void abandon(transport::PullId id);
  void abandon_all();

  [[nodiscard]] bool busy() const { return !pulls_.empty(); }
  /// Posts reads and reports the pulls that have ended. True if any did.
  bool advance(transport::Receiver& receiver);
  void tick(os::Time now);

  void on_introduction(wire::Type type, const Introduction& introduction);

 private:
  struct Answered {
    Introduction introduction;
    RoutePointer route;
    os::Time opens_by;  ///< Only the sink knows when the lane is open. By this time it is, or is given up.
  };

  bool read_ticket(Pull& pull, Bytes ticket);
  Lane* choose_lane(const Pull& pull, const TicketRail& source);
  Lane& lane_between(std::uint8_t ours, std::uint8_t theirs);
  void open(Lane& lane);
  void advance(Lane& lane);
  void close(Lane& lane, std::string_view reason);
  void give_up(Lane& lane, std::string_view reason);
  void check_for_shortage(os::Time now);

  void feed(Pull& pull);
  bool post_piece(Pull& pull, Pull::Stripe& stripe);
  void end_reads(Pull& pull);
  void release(Pull& pull);

  Nics& nics_;
  const Offer& peer_;
  const Settings& settings_;
  Messenger& messenger_;
  std::deque<Lane> lanes_;
  std::vector<Answered> answered_;
  Pool<Pull> pool_;
  List<Pull> pulls_;
  os::Time still_since_ = os::never;
  os::Time shortage_check_ = os::never;
  std::string complaint_;
  os::Time complain_at_ = os::never;
};

}  // namespace sennit::transport::ofi
