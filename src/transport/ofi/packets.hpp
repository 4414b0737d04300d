// Packets over a NIC, from and into registered buffers.
#pragma once

#include "transport/ofi/carrier.hpp"

namespace sennit::transport::ofi {

/// A rail's packet buffers, shared by all of its peers.
class PacketPool {
 public:
  /// Registers the buffers and posts the receives, or throws.
  explicit PacketPool(Rail& rail);

  /// Null if no more memory can be registered.
  Packet* take();
  /// It is reused once its send has ended.
  void give(Packet& packet) {
    packet.taken = false;
    if (!List<Operation, Route>::holds(packet)) spare_.push_back(packet);
  }
  /// False if the NIC is busy, or the route is not open.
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
  [[nodiscard]] bool unused() const { return peers_ == 0; }
  /// Once the last peer has gone, frees the buffers that its sends have added.
  void trim();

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

class NicCarrier final : public Carrier {
 public:
  NicCarrier(PacketPool& pool, RoutePointer route) : pool_(pool), route_(std::move(route)) {
    pool_.count_peers(1);
  }
  ~NicCarrier() override { pool_.count_peers(-1); }

  Packet* take() override { return pool_.take(); }
  void give(Packet& packet) override { pool_.give(packet); }
  bool send(Packet& packet) override { return pool_.send(*route_, packet); }
  [[nodiscard]] std::uint32_t window() const override { return pool_.window(); }
  [[nodiscard]] std::size_t in_doubt() const override { return route_->bytes_in_doubt; }

  [[nodiscard]] Route& route() const { return *route_; }
  /// Empty while it works.
  [[nodiscard]] const std::string& failure() const {
    return route_->rail.failure().empty() ? route_->failure : route_->rail.failure();
  }

 private:
  PacketPool& pool_;
  RoutePointer route_;
};

}  // namespace sennit::transport::ofi
