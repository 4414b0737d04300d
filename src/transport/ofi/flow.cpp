#include "transport/ofi/flow.hpp"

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
/// A provider may lose a packet while it connects, so only a later knock's failure shows that it cannot.
constexpr int forgiven_knocks = 3;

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
  pool.give(packet);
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

Flow::Flow(PacketPool& pool, RoutePointer route, std::size_t packet_size)
    : pool_(pool), route_(std::move(route)), capacity_(packet_size) {
  pool_.count_peers(1);
}

Flow::~Flow() {
  if (open_ != nullptr) pool_.give(*open_);
  pool_.count_peers(-1);
}

void Flow::begin(Token peer) {
  peer_ = peer;
  route_->start();
}

bool Flow::knock() {
  if (!route_->posted.empty() || !send_control(PacketHeader::Kind::ask)) return false;
  ++knocks_;
  return true;
}

std::size_t Flow::room() const {
  const std::size_t used = open_ == nullptr ? capacity_ : open_->size + sizeof(wire::Header);
  return capacity_ - std::min(used, capacity_);
}

bool Flow::open_next() {
  if (!flush()) return false;
  open_ = pool_.take();
  starved_ = open_ == nullptr;
  if (starved_) return false;
  open_->size = sizeof(PacketHeader);
  return true;
}

bool Flow::flush() {
  if (open_ == nullptr) return true;
  if (!before(sent_, limit_) || !send(*open_, PacketHeader::Kind::frames)) return false;
  sizes_[sent_++ % max_window] = static_cast<std::uint16_t>(open_->engine_bytes);
  open_ = nullptr;
  return true;
}

std::uint32_t Flow::grant() {
  if (before(granted_, expected_ + pool_.window())) granted_ = expected_ + pool_.window();
  return granted_;
}

bool Flow::send(Packet& packet, PacketHeader::Kind kind) {
  const std::uint32_t told = granted_;
  store(packet.data, PacketHeader{peer_, kind, sent_, expected_, grant()});
  // Credit for a peer that has just closed may fail, which must not cut off the frames that it sent before.
  packet.essential = kind == PacketHeader::Kind::frames || (!heard_ && knocks_ >= forgiven_knocks);
  if (!pool_.send(*route_, packet)) {
    granted_ = told;
    return false;
  }
  if (asked_ && !before(expected_, asked_for_)) asked_ = false;
  return true;
}

bool Flow::send_control(PacketHeader::Kind kind) {
  Packet* packet = pool_.take();
  if (packet == nullptr) return false;
  packet->size = sizeof(PacketHeader);
  const bool sent = send(*packet, kind);
  if (!sent) pool_.give(*packet);
  return sent;
}

bool Flow::service() {
  bool room = open_ != nullptr && flush();
  if (starved_) {
    if (Packet* packet = pool_.take()) {
      pool_.give(*packet);
      starved_ = false;
      room = true;
    }
  }
  if (owes_ask() && send_control(PacketHeader::Kind::ask)) {
    confirmed_to_ = sent_;
    confirming_ = open_ != nullptr;
  }
  if (owes_credit()) send_control(PacketHeader::Kind::credit);
  return room;
}

bool Flow::acknowledge(std::uint32_t arrived, std::uint32_t limit) {
  if (before(sent_, arrived) || limit - arrived > max_window) return false;
  // Packets overtake each other, so older news may come later.
  if (before(acknowledged_, arrived)) acknowledged_ = arrived;
  if (before(limit_, limit)) limit_ = limit;
  return true;
}

std::size_t Flow::unconfirmed() {
  std::size_t bytes = open_bytes();
  for (std::uint32_t sequence = acknowledged_; sequence != sent_; ++sequence)
    bytes += sizes_[sequence % max_window];
  confirming_ = bytes > 0;
  return bytes;
}

bool Flow::receive(Bytes packet, Reader* reader) {
  const auto header = load<PacketHeader>(packet.data());
  const Bytes frames = packet.subspan(sizeof header);
  heard_ = true;
  if (!acknowledge(header.arrived, header.limit)) return false;
  if (header.kind != PacketHeader::Kind::frames) {
    if (header.kind != PacketHeader::Kind::ask) return header.kind == PacketHeader::Kind::credit;
    if (!asked_ || before(asked_for_, header.sequence)) asked_for_ = header.sequence;
    asked_ = true;
    return true;
  }

  if (deaf_) return true;
  const std::uint64_t bit = std::uint64_t{1} << (header.sequence % max_window);
  if (header.sequence - expected_ >= granted_ - expected_ || (early_mask_ & bit) != 0) return false;
  if (header.sequence == expected_ && reader != nullptr) [[likely]] {
    ++expected_;
    reader->on_frames(frames);
    if (early_mask_ != 0) release(*reader);
    return true;
  }
  early_.resize(max_window);
  early_[header.sequence % max_window].assign(frames.begin(), frames.end());
  early_mask_ |= bit;
  return true;
}

void Flow::release(Reader& reader) {
  for (std::uint32_t slot = expected_ % max_window; !deaf_ && (early_mask_ >> slot & 1) != 0;
       slot = expected_ % max_window) {
    early_mask_ &= ~(std::uint64_t{1} << slot);
    ++expected_;
    reader.on_frames(early_[slot]);
  }
}

}  // namespace sennit::transport::ofi
