#include "transport/ofi/packets.hpp"

#include <algorithm>

#include "base/error.hpp"

namespace sennit::transport::ofi {
namespace {

constexpr std::size_t sends_in_slab = 32;
constexpr std::size_t least_window = 4;
/// Receives are added a slab at a time, while peers would have less than this window and the NIC has room.
constexpr std::size_t receives_in_slab = 256;
constexpr std::size_t wanted_window = 16;
/// Credit packets and requests for them need receives too.
constexpr std::size_t control_allowance = 4;

}  // namespace

PacketPool::PacketPool(Rail& rail) : rail_(rail), inbox_(rail.route_table().inbox()) {
  grow(sends_in_slab, sends_, spare_);
  add_receives();
}

void PacketPool::add_receives() {
  const std::size_t count = std::min(receives_in_slab, rail_.limits().receives - receive_count_);
  grow(count, receives_, unposted_);
  receive_count_ += count;
  replenish();
}

void PacketPool::grow(std::size_t count, Operation::Owner& owner, List<Packet>& list) {
  const std::size_t stride = round_up(rail_.limits().packet, cache_line);
  Slab slab;
  slab.memory = std::make_unique_for_overwrite<std::byte[]>(count * stride);
  slab.region = rail_.enrol({slab.memory.get(), count * stride}, FI_SEND | FI_RECV);
  slab.packets = std::make_unique<Packet[]>(count);
  const Slab& kept = slabs_.emplace_back(std::move(slab));
  for (std::size_t index = 0; index < count; ++index) {
    Packet& packet = kept.packets[index];
    packet.owner = &owner;
    packet.data = kept.memory.get() + index * stride;
    packet.descriptor = kept.region->descriptor();
    list.push_back(packet);
  }
}

Packet* PacketPool::take() {
  // Each peer holds at most its window, so a peer that stalls cannot take the buffers of the others.
  if (spare_.empty()) [[unlikely]] {
    try {
      grow(sends_in_slab, sends_, spare_);
    } catch (const std::exception&) {
      return nullptr;
    }
  }
  Packet* warmest = spare_.back();
  List<Packet>::remove(*warmest);
  warmest->engine_bytes = 0;
  warmest->taken = true;
  return warmest;
}

bool PacketPool::send(Route& route, Packet& packet) {
  if (route.state != Route::State::open || sending_ == Rail::max_sends) return false;
  const ssize_t result = fi_send(route.endpoint, packet.data, packet.size, packet.descriptor, route.address,
                                 static_cast<fi_context2*>(&packet));
  if (result != 0) [[unlikely]] {
    if (result != -FI_EAGAIN) route.mark_broken(fmt::format("fi_send: {}", explain(result)));
    return false;
  }
  ++sending_;
  route.bytes_in_doubt += packet.engine_bytes;
  route.track(packet);
  return true;
}

void PacketPool::Sends::on_done(Operation& operation, std::size_t, int error) {
  auto& packet = static_cast<Packet&>(operation);
  if (error != 0 && packet.essential) packet.route->mark_broken(fmt::format("sending: {}", explain(error)));
  if (error == 0) packet.route->bytes_in_doubt -= packet.engine_bytes;
  --pool.sending_;
  if (!packet.taken) pool.give(packet);
}

void PacketPool::Receives::on_done(Operation& operation, std::size_t received, int error) {
  auto& packet = static_cast<Packet&>(operation);
  packet.size = received;
  (error == 0 ? pool.arrived_ : pool.unposted_).push_back(packet);
}

bool PacketPool::post_receive(Packet& packet) {
  return fi_recv(inbox_, packet.data, rail_.limits().packet, packet.descriptor, FI_ADDR_UNSPEC,
                 static_cast<fi_context2*>(&packet)) == 0;
}

void PacketPool::repost(Packet& packet) {
  if (!post_receive(packet)) unposted_.push_back(packet);
}

void PacketPool::replenish() {
  while (!unposted_.empty() && post_receive(*unposted_.front())) unposted_.pop_front();
}

void PacketPool::trim() {
  if (peers_ > 0 || sending_ > 0) return;
  const auto added = [&](const Slab& slab) {
    return slab.packets[0].owner == &sends_ && &slab != slabs_.data();
  };
  for (const Slab& slab : slabs_) {
    for (std::size_t index = 0; added(slab) && index < sends_in_slab; ++index)
      List<Packet>::remove(slab.packets[index]);
  }
  std::erase_if(slabs_, added);
}

void PacketPool::count_peers(int change) {
  peers_ += change;
  if (change > 0 && peers_ * (wanted_window + control_allowance) > receive_count_ &&
      receive_count_ < rail_.limits().receives) {
    try {
      add_receives();
    } catch (const std::exception&) {
      // The peers share what there is.
    }
  }
  const std::size_t share = receive_count_ / std::max<std::size_t>(peers_, 1);
  window_ = std::clamp<std::size_t>(share - std::min(share, control_allowance), least_window, max_window);
}

}  // namespace sennit::transport::ofi
