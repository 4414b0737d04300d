#include "wireup/refuser.hpp"

#include <fcntl.h>

#include <cerrno>

#include "os/socket.hpp"
#include "wire/greeting.hpp"

namespace sennit::wireup {

bool Refuser::restock() {
  if (!reserve_) reserve_ = os::Descriptor::try_open([] { return open("/", O_PATH | O_CLOEXEC); });
  return reserve_ || (errno != EMFILE && errno != ENFILE);
}

bool Refuser::refuse(int listener) {
  reserve_.reset();
  // The refused socket is the next reserve, so that the number is not let go a second time.
  reserve_ = os::accept_from(listener);
  if (!reserve_) {
    restock();
    return false;
  }
  os::send_bytes(reserve_.get(), wire::refusal_when_full());
  shutdown(reserve_.get(), SHUT_RDWR);
  return true;
}

}  // namespace sennit::wireup
