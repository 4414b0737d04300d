#include "base/error.hpp"

#include <atomic>
#include <cstdlib>
#include <new>

namespace sennit {
namespace {

// Made in advance, because there may be no memory left to make it when it is needed.
const Error out_of_memory(Errc::exhausted,
                          "out of memory. Raise the limit (ulimit -v, or the container's memory limit).");

// It is never touched, so it takes address space only.
constexpr std::size_t reserve_size = 1 << 20;
std::atomic<void*> reserve{nullptr};

}  // namespace

void reserve_memory_for_errors() noexcept {
  if (reserve.load() == nullptr) std::free(reserve.exchange(std::malloc(reserve_size)));
}

const char* describe(Errc code) noexcept {
  switch (code) {
    case Errc::ok:
      return "success";
    case Errc::again:
      return "too many operations are unfinished. Wait for some, then retry.";
    case Errc::invalid_argument:
      return "invalid argument";
    case Errc::truncated:
      return "the message is longer than the buffer. Post a larger one.";
    case Errc::canceled:
      return "the operation was canceled";
    case Errc::no_message:
      return "no matching message has arrived";
    case Errc::unreachable:
      return "the peer cannot be reached";
    case Errc::peer_lost:
      return "the peer closed or died";
    case Errc::protocol:
      return "the peer broke the wire format";
    case Errc::version:
      return "format versions differ. Run the same Sennit release on both sides.";
    case Errc::bad_key:
      return "the peer has no open region with that key. Ask it for a current one.";
    case Errc::out_of_range:
      return "the range is not inside the peer's region. Check offset and size.";
    case Errc::denied:
      return "the peer's region does not grant that access. Register it with that right.";
    case Errc::key_in_use:
      return "another open region has that key. Choose a different one.";
    case Errc::too_large:
      return "the size is over the limit that `sennit info` shows";
    case Errc::exhausted:
      return "out of memory or another resource";
    case Errc::device:
      return "a GPU driver or a NIC reported an error";
    case Errc::unsupported:
      return "not supported";
    case Errc::timed_out:
      return "timed out";
    case Errc::system:
      return "a system call failed";
    case Errc::address_in_use:
      return "the port is in use. Choose another.";
  }
  return "unknown error";
}

Error current_error() noexcept {
  try {
    try {
      throw;
    } catch (const Error& error) {
      return error;
    } catch (const std::bad_alloc&) {
      std::free(reserve.exchange(nullptr));
      return out_of_memory;
    } catch (const std::exception& error) {
      return {Errc::system, error.what()};
    }
  } catch (...) {
    return out_of_memory;
  }
}

}  // namespace sennit
