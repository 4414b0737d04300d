// Frames in packets. Sequence numbers restore their order, credits bound how many travel, and each is kept
// until the peer has it, so that another carrier can take over at any point.
#pragma once

#include <array>
#include <memory>
#include <vector>

#include "transport/ofi/carrier.hpp"

namespace sennit::transport::ofi {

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

  Flow(std::unique_ptr<Carrier> carrier, std::size_t packet_size)
      : carrier_(std::move(carrier)), capacity_(packet_size) {}
  ~Flow();

  /// Sends again, by that carrier, all that the peer has not confirmed. If it throws, nothing has changed.
  void move_to(std::unique_ptr<Carrier> carrier);
  [[nodiscard]] std::size_t packet_size() const { return capacity_; }
  [[nodiscard]] std::size_t max_body() const { return capacity_ - packet_overhead; }

  /// Takes the token that our packets must carry.
  void begin(Token peer) { peer_ = peer; }
  [[nodiscard]] Token peer() const { return peer_; }
  /// Asks the other end for its first packet. False if the NIC is busy.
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
    return holds_frames() || starved_ || owes_credit() || owes_ask();
  }

  [[nodiscard]] bool holds_frames() const { return open_ != nullptr || next_ != sent_; }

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
  [[nodiscard]] std::size_t unsent() const { return bytes_from(next_) + carrier_->in_doubt(); }

 private:
  static bool before(std::uint32_t first, std::uint32_t second) {
    return static_cast<std::int32_t>(first - second) < 0;
  }

  [[nodiscard]] std::size_t bytes_from(std::uint32_t sequence) const;
  [[nodiscard]] bool owes_credit() const {
    return granted_ - expected_ <= carrier_->window() / 2 || (asked_ && !before(expected_, asked_for_));
  }
  [[nodiscard]] bool owes_ask() const { return confirming_ && confirmed_to_ != sent_; }

  bool open_next();
  template <typename Send>
  bool send_with(PacketHeader::Kind kind, std::uint32_t sequence, Send&& send);
  bool send_frames(Packet& packet);
  bool send_control(PacketHeader::Kind kind);

  std::unique_ptr<Carrier> carrier_;
  const std::size_t capacity_;
  Token peer_{};

  Packet* open_ = nullptr;
  std::uint32_t sent_ = 0;
  std::uint32_t next_ = 0;  ///< For the carrier. It is behind `sent_` after a move.
  std::uint32_t acknowledged_ = 0;
  std::uint32_t limit_ = 0;
  std::uint32_t confirmed_to_ = 0;  ///< The last count that the peer was asked about.
  bool confirming_ = false;
  bool starved_ = false;
  int knocks_ = 0;
  std::array<Packet*, max_window> kept_{};  ///< From `acknowledged_` to `sent_`.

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
