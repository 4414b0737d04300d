#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <type_traits>

#include "base/processor.hpp"

namespace sennit {

using Bytes = std::span<const std::byte>;
using MutableBytes = std::span<std::byte>;

constexpr std::size_t KiB = 1024;
constexpr std::size_t MiB = 1024 * KiB;

constexpr std::size_t round_up(std::size_t size, std::size_t unit) { return (size + unit - 1) / unit * unit; }

/// Copies a value out of bytes that may be unaligned, or that another process may still change.
template <typename Value>
Value load(const std::byte* from) {
  static_assert(std::is_trivially_copyable_v<Value>);
  Value value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

/// Returns the byte after the value.
template <typename Value>
std::byte* store(std::byte* to, const Value& value) {
  static_assert(std::is_trivially_copyable_v<Value>);
  std::memcpy(to, &value, sizeof value);
  return to + sizeof value;
}

template <typename Value>
Bytes bytes_of(const Value& value) {
  return std::as_bytes(std::span(&value, 1));
}

/// The sizes that copy_short() takes, which are those of most small messages.
constexpr bool is_short(std::size_t size) { return size - 8 <= 8; }

inline void copy_short(void* to, const void* from, std::size_t size) {
  const auto first = load<std::uint64_t>(static_cast<const std::byte*>(from));
  const auto last = load<std::uint64_t>(static_cast<const std::byte*>(from) + size - 8);
  store(static_cast<std::byte*>(to), first);
  store(static_cast<std::byte*>(to) + size - 8, last);
}

/// memcpy without the call for the smallest sizes. With size 0 the pointers may be null.
inline void copy_bytes(void* to, const void* from, std::size_t size) {
  auto* out = static_cast<std::byte*>(to);
  const auto* in = static_cast<const std::byte*>(from);
  if (size > 16) {
    if (!copy_lines(out, in, size)) std::memcpy(out, in, size);
  } else if (size >= 8) {
    copy_short(out, in, size);
  } else if (size >= 4) {
    store(out, load<std::uint32_t>(in));
    store(out + size - 4, load<std::uint32_t>(in + size - 4));
  } else if (size > 0) {
    out[0] = in[0];
    out[size / 2] = in[size / 2];
    out[size - 1] = in[size - 1];
  }
}

}  // namespace sennit
