// How two ends of a Unix socket come to share memory, or agree not to.
#pragma once

#include <optional>
#include <string>

#include "os/mapping.hpp"
#include "transport/contract/link.hpp"
#include "transport/shm/attach.hpp"

namespace sennit::transport::shm {

/// What a handshake that succeeded leaves behind.
struct Shared {
  os::Mapping inbound;
  os::Mapping outbound;
  os::Mapping doorbell;  ///< The peer's.
  Geometry inbound_geometry{};
  Geometry outbound_geometry{};
  std::uint32_t bell = 0;  ///< Ours, in the peer's doorbell.
  Attach::Rights rights;
  std::string attach_remark;  ///< Why we may not reach the peer's memory.
};

/// Each end sends the ring that it will read and its doorbell, and then whether it could map the other's.
class Handshake {
 public:
  struct Terms {
    Geometry geometry;
    int doorbell;  ///< Negative if this end cannot share memory.
    std::uint32_t bell;
    bool attach;
    std::string refusal;   ///< Why not.
    std::size_t room = 0;  ///< What the ring may grow to. Memory that is not touched costs nothing.
  };

  Handshake(int socket, const Terms& terms);

  enum class Outcome { waiting, agreed, declined };
  /// Reads what has arrived. Throws if the connection has failed.
  Outcome advance();

  /// advance() must be called again, though nothing may arrive.
  [[nodiscard]] bool stalled() const { return !set_up_; }

  Shared& shared() { return shared_; }
  [[nodiscard]] const std::string& refusal() const { return refusal_; }

 private:
  struct Setup;
  struct Answer;
  template <typename Message>
  std::optional<Message> receive(std::vector<os::Descriptor>& descriptors);
  bool send_setup();
  void accept(const Setup& setup, const std::vector<os::Descriptor>& descriptors);
  void probe(const Setup& setup);

  int socket_;
  bool attach_;
  int doorbell_;
  std::uint32_t bell_;
  os::Descriptor ring_;  ///< Until it has been sent.
  os::Time give_up_at_;
  bool set_up_ = false;
  bool heard_ = false;
  bool answered_ = false;
  std::string refusal_;
  Shared shared_;
};

}  // namespace sennit::transport::shm
