#pragma once

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <string_view>
#include <vector>

#include "base/bytes.hpp"

namespace sennit::fuzz {

using Blob = std::vector<std::byte>;

inline void append(Blob& to, Bytes bytes) { to.insert(to.end(), bytes.begin(), bytes.end()); }

/// The fuzzer's bytes, taken from the front. After their end come zeros.
class Input {
 public:
  explicit Input(Bytes bytes) : bytes_(bytes) {}

  [[nodiscard]] bool empty() const { return bytes_.empty(); }

  Bytes take(std::size_t most) {
    const Bytes taken = bytes_.first(std::min(most, bytes_.size()));
    bytes_ = bytes_.subspan(taken.size());
    return taken;
  }

  template <typename Number = std::uint8_t>
  Number number() {
    Number value{};
    const Bytes taken = take(sizeof value);
    copy_bytes(&value, taken.data(), taken.size());
    return value;
  }

  /// A few bytes and perhaps a run of filler, which lets a short input hold large frames.
  Blob stretch() {
    Blob bytes;
    append(bytes, take(number() % 32));
    if (number() % 4 == 0) bytes.resize(bytes.size() + number<std::uint16_t>(), std::byte{0x5a});
    return bytes;
  }

  Bytes rest() { return take(SIZE_MAX); }

  std::string_view text() {
    const Bytes bytes = rest();
    return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
  }

 private:
  Bytes bytes_;
};

/// Something sound, of which the input changes and adds some bytes.
inline Blob changed(std::initializer_list<Bytes> parts, Input& input) {
  Blob bytes;
  for (const Bytes part : parts) append(bytes, part);
  append(bytes, input.take(input.number() % 8 * 16));
  for (unsigned changes = input.number() % 8; changes > 0; --changes)
    bytes[input.number() % bytes.size()] = input.number<std::byte>();
  bytes.resize(bytes.size() - std::min<std::size_t>(bytes.size(), input.number() / 128 * input.number()));
  return bytes;
}

inline void require(bool holds, const char* complaint) {
  if (holds) return;
  std::fprintf(stderr, "%s\n", complaint);
  std::abort();
}

void frames(Input input);
void tcp(Input input);
void lanes(Input input);
void ring(Input input);
void shm_setup(Input input);
void attach(Input input);
void ticket(Input input);
void nic(Input input);

}  // namespace sennit::fuzz
