#include "tls/library.hpp"

#include <openssl/err.h>
#include <openssl/ssl.h>
#include <pthread.h>

#include <atomic>

#include "base/error.hpp"

namespace sennit::tls {
namespace {

// ThreadSanitizer cannot see how OpenSSL orders its own threads, so there they take turns.
#ifdef __SANITIZE_THREAD__
constexpr bool one_at_a_time = true;
#else
constexpr bool one_at_a_time = false;
#endif

const pthread_rwlock_t open_gate = PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP;
pthread_rwlock_t gate = open_gate;
bool torn_down = false;
std::atomic<SSL_CTX*> context{nullptr};

void shut_gate() { pthread_rwlock_wrlock(&gate); }
void leave_gate() { pthread_rwlock_unlock(&gate); }

/// The child's thread is not the owner that the lock knows, so unlocking is not enough there.
void renew_gate() {
  leave_gate();
  gate = open_gate;
}

[[maybe_unused]] const int fork_handlers = pthread_atfork(shut_gate, leave_gate, renew_gate);

/// Endpoints may be open until the process has gone, so we ask for no teardown, and never free the context.
SSL_CTX* make_context(bool (*configure)(SSL_CTX*)) {
  // A copy that is linked in would look for its configuration in a folder of the machine that built it.
  constexpr std::uint64_t options =
      OPENSSL_INIT_NO_ATEXIT | (SENNIT_OWN_OPENSSL != 0 ? OPENSSL_INIT_NO_LOAD_CONFIG : 0);
  if (OPENSSL_init_ssl(options, nullptr) != 1) return nullptr;
#if OPENSSL_VERSION_MAJOR == 3
  OPENSSL_atexit([] {
    shut_gate();
    torn_down = true;
    leave_gate();
  });
#endif
  OSSL_LIB_CTX* algorithms = OSSL_LIB_CTX_new();
  SSL_CTX* made = algorithms == nullptr ? nullptr : SSL_CTX_new_ex(algorithms, nullptr, TLS_method());
  if (made != nullptr && configure(made)) return made;
  SSL_CTX_free(made);
  OSSL_LIB_CTX_free(algorithms);
  return nullptr;
}

}  // namespace

Call::Call() { one_at_a_time ? pthread_rwlock_wrlock(&gate) : pthread_rwlock_rdlock(&gate); }

Call::~Call() { leave_gate(); }

Call::operator bool() const { return !torn_down; }

SSL_CTX* shared_context(bool (*configure)(SSL_CTX*)) {
  if (SSL_CTX* made = context.load()) return made;
  shut_gate();
  if (context.load() == nullptr) context = make_context(configure);
  const char* failure = context.load() == nullptr ? take_failure() : nullptr;
  leave_gate();
  if (failure != nullptr) fail(Errc::system, "cannot start {}: {}", OPENSSL_VERSION_TEXT, failure);
  return context.load();
}

const char* take_failure() {
  const char* reason = ERR_reason_error_string(ERR_peek_last_error());
  ERR_clear_error();
  return reason != nullptr ? reason : "no reason was given";
}

}  // namespace sennit::tls
