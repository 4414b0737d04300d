// OpenSSL as part of a process that may use it too, and that may fork or exit while our threads are in it.
#pragma once

#include <openssl/types.h>

namespace sennit::tls {

/// Held around every call into OpenSSL, and never twice. A fork waits for it, so that no child inherits a
/// lock that is held, and so does the teardown that the program may have asked OpenSSL for at its exit.
class Call {
 public:
  Call();
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;
  ~Call();

  /// False once OpenSSL has been torn down.
  explicit operator bool() const;
};

/// The one configuration of this process, which `configure` completes at the first call. It has algorithms
/// and random numbers of its own, so neither the program nor openssl.cnf can replace them. Throws.
SSL_CTX* shared_context(bool (*configure)(SSL_CTX*));

/// Inside a Call that has failed: OpenSSL's reason. The thread's queue of errors is left empty.
const char* take_failure();

}  // namespace sennit::tls
