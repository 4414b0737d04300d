#include "transport/contract/channel.hpp"

#include <algorithm>

namespace sennit::transport {

[[gnu::noinline]] bool Channel::send_frame(wire::Header header, std::uint64_t word, const std::byte* rest) {
  std::byte* body = reserve(header.size);
  if (body == nullptr) return false;
  copy_bytes(store(body, word), rest, header.size - sizeof word);
  commit(header, false);
  return true;
}

std::size_t Channel::write_payload(memory::Segments segments, bool more) {
  const std::size_t total = memory::total_size(segments);
  memory::Cursor cursor(segments, total);
  while (cursor.left() > 0) {
    const std::size_t piece = std::min(cursor.left(), traits_.max_body);
    std::byte* body = reserve(piece);
    if (body == nullptr) break;
    cursor.gather(body, piece);
    commit({static_cast<std::uint32_t>(piece), wire::Type::payload}, more || cursor.left() > 0);
  }
  return total - cursor.left();
}

std::optional<ExposureId> Channel::expose(const memory::Buffer&, MutableBytes&) { return std::nullopt; }
void Channel::withdraw(ExposureId) {}
bool Channel::pull(PullId, Bytes, const memory::Buffer&) { return false; }
void Channel::abandon(PullId) {}
std::optional<std::uint32_t> Channel::lend_descriptor(int) { return std::nullopt; }
int Channel::collect_descriptor(std::uint32_t) { return -1; }

}  // namespace sennit::transport
