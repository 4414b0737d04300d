#include "engine/support.hpp"

#include <sanitizer/asan_interface.h>

#include <algorithm>
#include <bit>

namespace sennit::sim {
namespace {

constexpr std::size_t guard = 8;
constexpr char blank = '\xEE';
constexpr char gone = '\xDD';

bool all_are(std::string_view bytes, char value) {
  return bytes.empty() || (bytes[0] == value && bytes.substr(1) == bytes.substr(0, bytes.size() - 1));
}

}  // namespace

std::uint64_t Random::next() {
  std::uint64_t value = state_ += 0x9e3779b97f4a7c15;
  value = (value ^ value >> 30) * 0xbf58476d1ce4e5b9;
  value = (value ^ value >> 27) * 0x94d049bb133111eb;
  return value ^ value >> 31;
}

std::size_t Random::spread(std::size_t most) {
  const std::size_t limit = std::size_t{1} << below(std::bit_width(most) + 1);
  return std::min(most, 1 + below(limit));
}

std::vector<std::size_t> Random::split(std::size_t total, std::size_t count) {
  std::vector<std::size_t> sizes(count);
  for (std::size_t& size : sizes) {
    size = count == 1 ? total : below(std::min(total, 2 * total / count + 1) + 1);
    total -= size;
    --count;
  }
  return sizes;
}

std::string_view Random::noise(std::size_t size) {
  static const std::string pool = [] {
    std::string bytes(6 * MiB, 0);
    Random random(0);
    for (std::size_t at = 0; at < bytes.size(); at += 8) {
      store(reinterpret_cast<std::byte*>(bytes.data()) + at, random.next());
    }
    return bytes;
  }();
  return std::string_view(pool).substr(below(pool.size() - size), size);
}

std::string& failure() {
  static std::string first;
  return first;
}

void check(bool holds, std::string_view complaint) {
  if (holds || !failure().empty()) return;
  const InEngine outside(false);
  failure() = complaint;
  if (heap().failed) failure() += ", after an allocation had failed";
}

Buffer::~Buffer() {
  if (!retired_) return;
  ASAN_UNPOISON_MEMORY_REGION(storage_.data(), storage_.size());
  check(all_are(storage_, gone), "a buffer was written after its operation had ended");
}

void Buffer::allocate(const std::vector<std::size_t>& sizes) {
  for (const std::size_t size : sizes) size_ += size;
  storage_.assign(size_ + guard * (sizes.size() + 2), blank);
  char* at = storage_.data() + guard;
  for (const std::size_t size : sizes) {
    segments_.push_back({at, size});
    at += size + guard;
  }
}

void Buffer::write(std::string_view bytes) {
  for (const iovec& segment : segments_) {
    bytes.remove_prefix(bytes.copy(static_cast<char*>(segment.iov_base), segment.iov_len));
  }
}

std::string Buffer::read(std::size_t offset, std::size_t size) const {
  std::string bytes;
  for (const iovec& segment : segments_) {
    const std::size_t skipped = std::min(offset, segment.iov_len);
    offset -= skipped;
    bytes.append(static_cast<char*>(segment.iov_base) + skipped,
                 std::min(segment.iov_len - skipped, size - bytes.size()));
  }
  return bytes;
}

bool Buffer::blank_from(std::size_t offset) const { return all_are(read(offset, size_ - offset), blank); }

void Buffer::retire() {
  if (std::exchange(retired_, true)) return;
  for (const iovec& segment : segments_) {
    const char* start = static_cast<char*>(segment.iov_base);
    check(all_are({start - guard, guard}, blank) && all_are({start + segment.iov_len, guard}, blank),
          "bytes beside a buffer were written");
  }
  storage_.assign(storage_.size(), gone);
  ASAN_POISON_MEMORY_REGION(storage_.data(), storage_.size());
}

Heap& heap() {
  static constinit Heap state;
  return state;
}

}  // namespace sennit::sim
