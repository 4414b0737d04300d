#include "transport/ofi/flow.hpp"

#include <algorithm>

#include "base/error.hpp"

namespace sennit::transport::ofi {
namespace {

/// A provider may lose a packet while it connects, so only a later knock's failure shows that it cannot.
constexpr int forgiven_knocks = 3;

}  // namespace

Flow::~Flow() {
  if (open_ != nullptr) carrier_->give(*open_);
  for (std::uint32_t sequence = acknowledged_; sequence != sent_; ++sequence)
    carrier_->give(*kept_[sequence % max_window]);
}

void Flow::move_to(std::unique_ptr<Carrier> carrier) {
  std::vector<Packet**> places;
  for (std::uint32_t sequence = acknowledged_; sequence != sent_; ++sequence)
    places.push_back(&kept_[sequence % max_window]);
  if (open_ != nullptr) places.push_back(&open_);
  std::vector<Packet*> copies(places.size());
  std::ranges::generate(copies, [&] { return carrier->take(); });
  if (std::erase(copies, nullptr) > 0) {
    for (Packet* copy : copies) carrier->give(*copy);
    fail(Errc::exhausted, "there is no memory for its packets");
  }
  for (std::size_t i = 0; i < places.size(); ++i) {
    Packet& old = *std::exchange(*places[i], copies[i]);
    copy_bytes(copies[i]->data, old.data, old.size);
    copies[i]->size = old.size;
    copies[i]->engine_bytes = old.engine_bytes;
    carrier_->give(old);
  }
  carrier_ = std::move(carrier);
  // Credit, and requests for it, may have been lost too.
  next_ = confirmed_to_ = acknowledged_;
  if (!std::exchange(asked_, true)) asked_for_ = expected_;
}

bool Flow::knock() {
  if (!send_control(PacketHeader::Kind::ask)) return false;
  ++knocks_;
  return true;
}

std::size_t Flow::room() const {
  const std::size_t used = open_ == nullptr ? capacity_ : open_->size + sizeof(wire::Header);
  return capacity_ - std::min(used, capacity_);
}

bool Flow::open_next() {
  if (!flush()) return false;
  open_ = carrier_->take();
  starved_ = open_ == nullptr;
  if (starved_) return false;
  open_->size = sizeof(PacketHeader);
  return true;
}

bool Flow::flush() {
  while (next_ != sent_) {
    if (!send_frames(*kept_[next_ % max_window])) return false;
  }
  if (open_ == nullptr) return true;
  if (!before(sent_, limit_) || !send_frames(*open_)) return false;
  kept_[sent_++ % max_window] = std::exchange(open_, nullptr);
  return true;
}

std::uint32_t Flow::grant() {
  if (const std::uint32_t limit = expected_ + carrier_->window(); before(granted_, limit)) granted_ = limit;
  return granted_;
}

template <typename Send>
bool Flow::send_with(PacketHeader::Kind kind, std::uint32_t sequence, Send&& send) {
  const std::uint32_t told = granted_;
  if (!send(PacketHeader{peer_, kind, sequence, expected_, grant()})) {
    granted_ = told;
    return false;
  }
  if (asked_ && !before(expected_, asked_for_)) asked_ = false;
  return true;
}

bool Flow::send_frames(Packet& packet) {
  packet.essential = true;
  const bool sent = send_with(PacketHeader::Kind::frames, next_, [&](const PacketHeader& header) {
    store(packet.data, header);
    return carrier_->send(packet);
  });
  next_ += sent ? 1 : 0;
  return sent;
}

bool Flow::send_control(PacketHeader::Kind kind) {
  // Credit for a peer that has just closed may fail, which must not cut off the frames that it sent before.
  return send_with(kind, sent_, [&](const PacketHeader& header) {
    return carrier_->send_header(header, !heard_ && knocks_ >= forgiven_knocks);
  });
}

bool Flow::service() {
  bool room = holds_frames() && flush();
  if (starved_) {
    if (Packet* packet = carrier_->take()) {
      carrier_->give(*packet);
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
  for (; before(acknowledged_, arrived); ++acknowledged_) carrier_->give(*kept_[acknowledged_ % max_window]);
  if (before(next_, arrived)) next_ = arrived;
  if (before(limit_, limit)) limit_ = limit;
  return true;
}

std::size_t Flow::bytes_from(std::uint32_t sequence) const {
  std::size_t bytes = open_ != nullptr ? open_->engine_bytes : 0;
  for (; sequence != sent_; ++sequence) bytes += kept_[sequence % max_window]->engine_bytes;
  return bytes;
}

std::size_t Flow::unconfirmed() {
  const std::size_t bytes = bytes_from(acknowledged_);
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
  // It has come by two carriers.
  if (before(header.sequence, expected_)) return true;
  if (header.sequence - expected_ >= granted_ - expected_) return false;
  if ((early_mask_ & bit) != 0) return true;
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
