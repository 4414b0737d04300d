#include "os/pager.hpp"

#include <sys/random.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <cinttypes>
#include <cstdio>

namespace sennit::os {
namespace {

/// In the abstract name space.
sockaddr_un pager_address(Pager::Number number) {
  sockaddr_un address{.sun_family = AF_UNIX};
  // Clang cannot link fmt::format_to() against a libfmt 9 that GCC has built.
  (void)std::snprintf(address.sun_path + 1, sizeof address.sun_path - 1, "sennit-pager-%" PRIx64,
                      static_cast<std::uint64_t>(number));
  return address;
}

}  // namespace

Pager::Pager()
    : socket_(Descriptor::try_open(
          [] { return socket(AF_UNIX, SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0); })) {
  Number number{};
  const bool drawn = socket_ && getrandom(&number, sizeof number, GRND_NONBLOCK) == sizeof number;
  const sockaddr_un address = pager_address(number);
  if (drawn && bind(socket_.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) == 0) {
    number_ = number;
  } else {
    socket_.reset();
  }
}

void Pager::clear() const {
  for (int taken = 0; taken < 64 && recv(socket_.get(), nullptr, 0, MSG_DONTWAIT) >= 0; ++taken) {
  }
}

void Pager::page(Number other) const {
  if (!socket_ || other == Number::none) return;
  const sockaddr_un address = pager_address(other);
  // A full queue already holds a page.
  sendto(socket_.get(), nullptr, 0, MSG_DONTWAIT | MSG_NOSIGNAL, reinterpret_cast<const sockaddr*>(&address),
         sizeof address);
}

}  // namespace sennit::os
