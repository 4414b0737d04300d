#include "transport/ofi/record_socket.hpp"

#include <cerrno>

#include "os/socket.hpp"

namespace sennit::transport::ofi {
namespace {

/// Packets wait in their flow while this much does here.
constexpr std::size_t backlog_for_packets = 64 * KiB;
constexpr std::size_t longest_backlog = MiB;

}  // namespace

void RecordSocket::write(const Record& record, Bytes packet) {
  if (backlog() > longest_backlog && failure_.empty()) failure_ = "the peer does not read its connection";
  if (!failure_.empty()) return;
  for (const Bytes part : {bytes_of(record), packet}) outbox_.insert(outbox_.end(), part.begin(), part.end());
  flush();
}

bool RecordSocket::flush() {
  if (backlog() == 0) return false;
  const ssize_t count = os::send_bytes(socket_, Bytes(outbox_).subspan(flushed_));
  if (count == -EAGAIN || count == -EINTR) return false;
  written_ = true;
  flushed_ += count < 0 ? backlog() : static_cast<std::size_t>(count);
  if (flushed_ > outbox_.size() / 2) {
    outbox_.erase(outbox_.begin(), outbox_.begin() + static_cast<std::ptrdiff_t>(std::exchange(flushed_, 0)));
  }
  return true;
}

/// True once the room is full.
bool RecordSocket::fill(MutableBytes room) {
  while (failure_.empty() && filled_ < room.size()) {
    const ssize_t count = os::receive_bytes(socket_, room.subspan(filled_));
    if (count == -EAGAIN || count == -EINTR) return false;
    if (count > 0) {
      filled_ += count;
    } else if (count == 0) {
      failure_ = "the peer closed its connection or died";
    } else if (count == -ETIMEDOUT || count == -EHOSTUNREACH || count == -ENETUNREACH) {
      failure_ = "the network to it is cut. If it is only slow, raise FI_SENNIT_PEER_TIMEOUT.";
    } else {
      failure_ = os::system_error("hear from the peer", static_cast<int>(-count)).what();
    }
  }
  filled_ = 0;
  return failure_.empty();
}

const Record* RecordSocket::read() {
  if (!in_packet_) {
    if (!fill(std::as_writable_bytes(std::span(&record_, 1)))) return nullptr;
    in_packet_ = record_.kind == Record::Kind::packet;
    if (record_.address.size > record_.address.bytes.size() ||
        (in_packet_ && (record_.sent < sizeof(PacketHeader) || record_.sent > largest_packet))) {
      failure_ = "the peer sent a malformed record";
      return nullptr;
    }
    packet_.resize(in_packet_ ? record_.sent : 0);
  }
  if (in_packet_ && !fill(packet_)) return nullptr;
  in_packet_ = false;
  return &record_;
}

void RecordSocket::watch(os::Time now) {
  if (!std::exchange(written_, false) && !path_.state().queued && now < path_.heartbeat_at()) return;
  if (path_.is_dead(socket_, now) && failure_.empty()) failure_ = path_.failure().what();
  if (now >= path_.heartbeat_at()) write({.kind = Record::Kind::heartbeat});
}

Packet* SocketCarrier::take() try {
  Packet* packet = spare_.pop_front();
  if (packet == nullptr) {
    Buffer& buffer = *buffers_.emplace_back(std::make_unique<Buffer>());
    buffer.data = buffer.bytes.data();
    packet = &buffer;
  }
  packet->engine_bytes = 0;
  return packet;
} catch (const std::bad_alloc&) {
  return nullptr;
}

bool SocketCarrier::send(Packet& packet) {
  if (socket_.backlog() > backlog_for_packets) return false;
  socket_.write({.kind = Record::Kind::packet, .sent = static_cast<std::uint32_t>(packet.size)},
                {packet.data, packet.size});
  return true;
}

}  // namespace sennit::transport::ofi
