// Frames in registered packets: sequence numbers restore their order, and credits bound how many travel.
#pragma once

#include <array>
#include <memory>
#include <vector>

#include "transport/ofi/rail.hpp"

namespace sennit::transport::ofi {

struct Packet : Operation, ListHook<> {
  std::byte* data = nullptr;
  void* descriptor = nullptr;
  std::size_t size = 0;
  std::size_t engine_bytes = 0;  ///< The part of `size` that is the engine's frames.
  bool essential = false;        ///< If sending it fails, the route is broken.
};

/// A rail's packet buffers, shared by all of its peers.
class PacketPool {
 public:
  /// Registers the buffers and posts the receives, or throws.
  explicit PacketPool(Rail& rail);

  /// Null if no more memory can be registered.
  Packet* take();
  void give(Packet& packet) { spare_.push_back(packet); }
  /// False if the packet is still the caller's: the NIC is busy, or the route is not open.
  bool send(Route& route, Packet& packet);

  /// The next packet that came in, to be handed back to repost().
  Packet* next_arrival() { return arrived_.pop_front(); }
  void repost(Packet& packet);
  /// Posts the receives that failed or that the provider had no room for.
  void replenish();
  [[nodiscard]] bool has_arrivals() const { return !arrived_.empty(); }
  [[nodiscard]] bool short_of_receives() const { return !unposted_.empty(); }

  /// One peer's share of the receives, in packets.
  [[nodiscard]] std::uint32_t window() const { return window_; }
  void count_peers(int change);

 private:
  struct Slab {
    std::unique_ptr<std::byte[]> memory;
    std::unique_ptr<Region> region;
    std::unique_ptr<Packet[]> packets;
  };
  struct Sends final : Operation::Owner {
    explicit Sends(PacketPool& owner) : pool(owner) {}
    void on_done(Operation& operation, std::size_t received, int error) override;
    PacketPool& pool;
  };
  struct Receives final : Operation::Owner {
    explicit Receives(PacketPool& owner) : pool(owner) {}
    void on_done(Operation& operation, std::size_t received, int error) override;
    PacketPool& pool;
  };

  void grow(std::size_t count, Operation::Owner& owner, List<Packet>& list);
  void add_receives();
  bool post_receive(Packet& packet);

  Rail& rail_;
  fid_ep* inbox_;
  Sends sends_{*this};
  Receives receives_{*this};
  std::vector<Slab> slabs_;
  List<Packet> spare_;
  List<Packet> arrived_;
  List<Packet> unposted_;
  std::size_t receive_count_ = 0;
  std::size_t sending_ = 0;
  std::size_t peers_ = 0;
  std::uint32_t window_ = 0;
};

/// Both directions of the packets between two ends.
class Flow {
 public:
  class Reader {
   public:
    /// The frames of one packet, in their turn.
    virtual void on_frames(Bytes frames) = 0;

   protected:
    ~Reader() = default;
  };

  Flow(PacketPool& pool, RoutePointer route, std::size_t packet_size);
  ~Flow();

  [[nodiscard]] Route& route() const { return *route_; }
  [[nodiscard]] std::size_t max_body() const { return capacity_ - packet_overhead; }

  /// Takes the token that our packets must carry, and lets the route connect.
  void begin(Token peer);
  /// Asks the other end for its first packet. False if the NIC is busy, or has not yet sent the last request.
  bool knock();
  /// A packet has come from the other end, so the NIC reaches us.
  [[nodiscard]] bool heard() const { return heard_; }

  std::byte* reserve(std::size_t size) {
    const std::size_t needed = sizeof(wire::Header) + round_up(size, 8);
    if ((open_ == nullptr || open_->size + needed > capacity_) && !open_next()) return nullptr;
    std::byte* frame = open_->data + open_->size;
    store(frame + needed - 8, std::uint64_t{0});  // The padding would hold bytes meant for another peer.
    return frame + sizeof(wire::Header);
  }
  void commit(wire::Header header) {
    store(open_->data + open_->size, header);
    const std::size_t size = sizeof header + round_up(header.size, 8);
    open_->size += size;
    if (header.type < wire::Type::first_private) open_->engine_bytes += size;
  }
  /// The largest body that fits in the packet being filled; 0 if there is none.
  [[nodiscard]] std::size_t room() const;
  /// Sends the packet being filled. False if it has to wait.
  bool flush();

  /// Takes a packet of this flow. Frames go to `reader` in order, or are kept if it is null. False if the
  /// packet breaks the rules.
  bool receive(Bytes packet, Reader* reader);
  /// Hands over the frames that were kept and whose turn has come.
  void release(Reader& reader);
  /// Nobody will read further frames, so the peer is never told that they arrived.
  void stop_receiving() { deaf_ = true; }

  /// Sends whatever waits: frames, credit, a request for credit. True if a blocked writer can go on.
  bool service();
  [[nodiscard]] bool needs_service() const {
    return open_ != nullptr || starved_ || owes_credit() || owes_ask();
  }

  [[nodiscard]] bool holds_frames() const { return open_ != nullptr; }

  /// Records the peer's count of arrived packets and its limit for sending. False if they are impossible.
  bool acknowledge(std::uint32_t arrived, std::uint32_t limit);
  /// Raises the limit for the peer as far as its share allows, and returns it.
  std::uint32_t grant();

  [[nodiscard]] std::uint32_t arrived() const { return expected_; }
  [[nodiscard]] std::uint32_t acknowledged() const { return acknowledged_; }
  /// Packets sent or being filled.
  [[nodiscard]] std::uint32_t committed() const { return sent_ + (open_ != nullptr ? 1 : 0); }
  /// The bytes of the engine's frames that the peer has not confirmed. service() then asks it to.
  std::size_t unconfirmed();
  /// The bytes of the engine's frames that are not in a send that has succeeded.
  [[nodiscard]] std::size_t unsent() const { return open_bytes() + route_->bytes_in_doubt; }

 private:
  static bool before(std::uint32_t first, std::uint32_t second) {
    return static_cast<std::int32_t>(first - second) < 0;
  }

  [[nodiscard]] std::size_t open_bytes() const { return open_ != nullptr ? open_->engine_bytes : 0; }
  [[nodiscard]] bool owes_credit() const {
    return granted_ - expected_ <= pool_.window() / 2 || (asked_ && !before(expected_, asked_for_));
  }
  [[nodiscard]] bool owes_ask() const { return confirming_ && confirmed_to_ != sent_; }

  bool open_next();
  bool send(Packet& packet, PacketHeader::Kind kind);
  bool send_control(PacketHeader::Kind kind);

  PacketPool& pool_;
  RoutePointer route_;
  const std::size_t capacity_;
  Token peer_{};

  Packet* open_ = nullptr;
  std::uint32_t sent_ = 0;
  std::uint32_t acknowledged_ = 0;
  std::uint32_t limit_ = 0;
  std::uint32_t confirmed_to_ = 0;  ///< The last count that the peer was asked about.
  bool confirming_ = false;
  bool starved_ = false;
  int knocks_ = 0;
  std::array<std::uint16_t, max_window> sizes_{};  ///< The engine_bytes of each packet that was sent.

  std::uint32_t expected_ = 0;
  std::uint32_t granted_ = 0;
  std::uint32_t asked_for_ = 0;
  bool asked_ = false;
  bool deaf_ = false;
  bool heard_ = false;
  /// Packets that came before their turn are copied, so that they hold up no other peer's receives.
  std::vector<std::vector<std::byte>> early_;
  std::uint64_t early_mask_ = 0;
};

}  // namespace sennit::transport::ofi
