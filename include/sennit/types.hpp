// The plain values that the calls in sennit.hpp take and give.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <ranges>
#include <span>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

namespace sennit {

using Timeout = std::chrono::nanoseconds;
constexpr Timeout forever = Timeout::max();

template <typename Range>
concept PlainRange = std::ranges::contiguous_range<Range> && std::ranges::sized_range<Range> &&
    std::is_trivially_copyable_v<std::ranges::range_value_t<Range>>;

/// A view of host or device memory: a span, vector, array or string, or a pointer and a number of bytes.
template <typename Byte>
class BasicBuffer : public std::span<Byte> {
  using Pointer = std::conditional_t<std::is_const_v<Byte>, const void*, void*>;

 public:
  BasicBuffer() = default;
  BasicBuffer(Pointer data, std::size_t size) : std::span<Byte>(static_cast<Byte*>(data), size) {}

  /// A string literal would bring its final zero along. Pass a std::string_view.
  template <std::size_t Size>
  BasicBuffer(const char (&)[Size]) = delete;

  /// A temporary container is refused, since it would be gone before a request had used it.
  template <PlainRange Range>
  requires std::is_convertible_v<decltype(std::ranges::data(std::declval<Range&>())), Pointer> &&
      std::ranges::borrowed_range<Range>
      BasicBuffer(Range&& range)  // NOLINT(bugprone-forwarding-reference-overload)
      : BasicBuffer(std::ranges::data(range),
                    std::ranges::size(range) * sizeof(std::ranges::range_value_t<Range>)) {}
};

}  // namespace sennit

template <typename Byte>
inline constexpr bool std::ranges::enable_borrowed_range<sennit::BasicBuffer<Byte>> = true;

namespace sennit {

using Buffer = BasicBuffer<std::byte>;
using ConstBuffer = BasicBuffer<const std::byte>;

struct Options {
  /// "PORT" or "HOST:PORT". Peers that share the user's key file can then connect to "HOST:PORT".
  std::string listen;
  /// Names and values as `sennit info` lists them, such as {"links", "tcp"}. They override FI_SENNIT_*.
  std::vector<std::pair<std::string, std::string>> settings;
  /// Several threads may use the endpoint, and all that came from it, at once.
  bool thread_safe = false;
  /// Peers are served promptly while the program makes no call.
  bool automatic_progress = true;
  /// Asked by every call that waits, twenty times a second. True ends that wait with Errc::timed_out.
  std::function<bool()> interrupted;
  /// Peers learn it on connecting, and it stands in their error texts. At most 63 bytes.
  std::string name;
};

/// A receive takes messages whose tag equals `tag` in every bit that `ignore` leaves clear.
struct Match {
  std::uint64_t tag = 0;
  std::uint64_t ignore = 0;
};
constexpr Match any_tag{0, UINT64_MAX};

struct Path {
  std::string link;     ///< "self", "shm", "ofi" or "tcp".
  std::string reason;   ///< Why that link, for people.
  std::string staging;  ///< Why device memory last went through host memory; empty if it never has.
  bool encrypted = false;
};

/// Reads, writes and atomics count as messages. The owner of mapped memory is not told of them.
struct Statistics {
  std::uint64_t messages_sent = 0;
  std::uint64_t messages_received = 0;
  std::uint64_t bytes_sent = 0;
  std::uint64_t bytes_received = 0;
  std::uint64_t direct_bytes = 0;  ///< Those of both directions that took a single copy, or a NIC's DMA.
  /// Bytes that left or reached device memory at this end: with no stop in host memory, and with one.
  std::uint64_t device_direct_bytes = 0;
  std::uint64_t device_staged_bytes = 0;
};

enum class MemoryKind : std::uint8_t { host, cuda, rocm };

struct Device {
  MemoryKind kind = MemoryKind::host;
  int index = 0;
};

/// One number, or a view of a list of them. Like a std::span, it must not outlive the list.
class Numbers {
 public:
  Numbers(std::uint64_t number) : one_(number) {}
  template <PlainRange Range>
  requires std::is_same_v<std::ranges::range_value_t<Range>, std::uint64_t> Numbers(const Range& range)
      : list_(range), is_list_(true) {}

  [[nodiscard]] bool is_list() const { return is_list_; }
  [[nodiscard]] std::span<const std::uint64_t> all() const { return is_list_ ? list_ : std::span(&one_, 1); }

 private:
  std::uint64_t one_ = 0;
  std::span<const std::uint64_t> list_;
  bool is_list_ = false;
};

/// Which bytes a read or write moves. The lists are read during the call only.
struct Blocks {
  Numbers local_offsets = 0;
  Numbers remote_offsets = 0;
  /// One size for each block, or one for all. Without it, a single block runs to the local buffer's end.
  std::optional<Numbers> sizes;
};

/// What the peer is told once a transfer has succeeded. It is copied during the call.
using Notice = std::optional<ConstBuffer>;

}  // namespace sennit
