#pragma once

#include <cstdint>
#include <string_view>
#include <utility>

#include "base/error.hpp"

namespace sennit::os {

/// The error for a failed system call. Where a limit was hit, it names the limit and how to raise it.
Error system_error(std::string_view action, int number);
[[noreturn]] void throw_errno(std::string_view action);

/// RLIMIT_NOFILE.
std::uint64_t descriptor_limit() noexcept;

/// Throws if RLIMIT_FSIZE forbids a file of that size. The kernel would end the process with SIGXFSZ.
void require_file_size(std::string_view action, std::uint64_t size);

/// Grows by one in the child of each fork. An object made under an earlier number is the parent's.
std::uint32_t fork_generation() noexcept;

/// The error for a program that has closed the library's descriptors.
Error descriptors_were_closed();

/// Owns a file descriptor. A forked child does not share it, so it cannot keep a dead parent's sockets open.
/// Its number is never 0, 1 or 2, which a daemon may print to or replace after it has closed them.
class Descriptor {
 public:
  Descriptor() = default;
  Descriptor(Descriptor&& other) noexcept
      : number_(std::exchange(other.number_, -1)), serial_(other.serial_) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(number_, other.number_);
    std::swap(serial_, other.serial_);
    return *this;
  }
  ~Descriptor() { reset(); }

  /// Owns what `open()` returns, with no fork in between. Empty, with errno set, if that is negative.
  template <typename Open>
  static Descriptor try_open(Open&& open) {
    const ForkBarrier barrier;
    return Descriptor(open());
  }

  /// Like try_open, but throws "cannot ACTION: ...".
  template <typename Open>
  static Descriptor open(std::string_view action, Open&& open) {
    Descriptor descriptor = try_open(open);
    if (!descriptor) throw_errno(action);
    return descriptor;
  }

  [[nodiscard]] int get() const { return number_; }
  explicit operator bool() const { return number_ >= 0; }
  /// False if it is inherited, or if the program has closed it. The number may then be another file's.
  [[nodiscard]] bool intact() const noexcept;
  void reset() noexcept;

 private:
  struct ForkBarrier {
    ForkBarrier();
    ~ForkBarrier();
  };
  explicit Descriptor(int number);

  int number_ = -1;
  std::uint32_t serial_ = 0;  ///< Tells it from a later owner of the same number.
};

}  // namespace sennit::os
