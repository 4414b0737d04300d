#pragma once

#include "transport/ofi/rail.hpp"

namespace sennit::transport::ofi {

struct Packet : Operation, ListHook<> {
  std::byte* data = nullptr;
  void* descriptor = nullptr;
  std::size_t size = 0;
  std::size_t engine_bytes = 0;  ///< The part of `size` that is the engine's frames.
  bool essential = false;        ///< If sending it fails, the carrier has failed.
  bool taken = false;
};

/// Takes packets to one peer. It may lose them when it fails, and need not keep their order.
class Carrier {
 public:
  virtual ~Carrier() = default;

  /// Null if there is no memory for one.
  virtual Packet* take() = 0;
  /// It may still be on its way.
  virtual void give(Packet& packet) = 0;
  /// False if it has to wait. A packet that has been sent must not change.
  virtual bool send(Packet& packet) = 0;

  /// How many packets the peer may have on their way to us.
  [[nodiscard]] virtual std::uint32_t window() const = 0;
  /// The engine's bytes that it has been given and that the peer's host may not have.
  [[nodiscard]] virtual std::size_t in_doubt() const = 0;

  /// A packet that is only a header. False if it has to wait.
  bool send_header(const PacketHeader& header, bool essential) {
    Packet* packet = take();
    if (packet == nullptr) return false;
    packet->size = sizeof header;
    packet->essential = essential;
    store(packet->data, header);
    const bool sent = send(*packet);
    give(*packet);
    return sent;
  }
};

}  // namespace sennit::transport::ofi
