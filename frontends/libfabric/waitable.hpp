#pragma once

#include "libfabric/abi.hpp"
#include "runtime/waiting.hpp"

namespace sennit::provider {

/// The wait object of a queue or a counter.
class Waitable {
 public:
  Waitable(fi_wait_obj kind, bool shared) : set(shared), kind_(kind) {
    if (kind != FI_WAIT_NONE && kind != FI_WAIT_UNSPEC && kind != FI_WAIT_FD && kind != FI_WAIT_YIELD) {
      fail(Errc::unsupported, "this wait object is not supported. Use FI_WAIT_UNSPEC or FI_WAIT_FD.");
    }
  }

  static os::Time deadline_after(int timeout_ms) {
    return timeout_ms < 0 ? os::never : os::now() + std::chrono::milliseconds(timeout_ms);
  }

  int control(int command, void* argument) {
    if (command != FI_GETWAIT && command != FI_GETWAITOBJ) return -FI_ENOSYS;
    if (argument == nullptr) return -FI_EINVAL;
    if (kind_ == FI_WAIT_NONE || kind_ == FI_WAIT_YIELD) return -FI_ENODATA;
    if (command == FI_GETWAIT) {
      *static_cast<int*>(argument) = set.descriptor();
    } else {
      *static_cast<fi_wait_obj*>(argument) = FI_WAIT_FD;
    }
    return 0;
  }

  runtime::WaitSet set;

 private:
  fi_wait_obj kind_;
};

}  // namespace sennit::provider
