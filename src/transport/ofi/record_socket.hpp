// The greeting's socket, which stays open beside the NICs.
#pragma once

#include "os/path_watch.hpp"
#include "transport/ofi/carrier.hpp"

namespace sennit::transport::ofi {

class RecordSocket {
 public:
  RecordSocket(int socket, std::chrono::milliseconds timeout) : socket_(socket), path_(timeout) {}

  /// What finds no room leaves with a later call. If the socket has ended, reading finds that out, after the
  /// records that came before.
  void write(const Record& record, Bytes packet = {});
  /// True if anything left.
  bool flush();
  [[nodiscard]] std::size_t backlog() const { return outbox_.size() - flushed_; }

  /// The next record, or null. It reads nothing beyond it, since that may belong to the next link.
  const Record* read();
  /// What came with the last record.
  [[nodiscard]] Bytes packet() const { return packet_; }

  /// The kernel sends no probes while a record is unacknowledged, so a cut is detected here.
  void watch(os::Time now);
  /// Why it has ended; empty until then.
  [[nodiscard]] const std::string& failure() const { return failure_; }

 private:
  bool fill(MutableBytes room);

  int socket_;
  std::vector<std::byte> outbox_;
  std::size_t flushed_ = 0;
  Record record_;
  std::vector<std::byte> packet_;
  std::size_t filled_ = 0;
  bool in_packet_ = false;
  os::PathWatch path_;
  bool written_ = false;  ///< Since `path_` last looked.
  std::string failure_;
};

/// Stands in for a NIC.
class SocketCarrier final : public Carrier {
 public:
  explicit SocketCarrier(RecordSocket& socket) : socket_(socket) {}

  Packet* take() override;
  void give(Packet& packet) override { spare_.push_back(packet); }
  bool send(Packet& packet) override;
  [[nodiscard]] std::uint32_t window() const override { return max_window; }
  /// Only the peer's confirmation counts.
  [[nodiscard]] std::size_t in_doubt() const override { return SIZE_MAX / 2; }

 private:
  struct Buffer : Packet {
    std::array<std::byte, largest_packet> bytes;
  };

  RecordSocket& socket_;
  std::vector<std::unique_ptr<Buffer>> buffers_;
  List<Packet> spare_;
};

}  // namespace sennit::transport::ofi
