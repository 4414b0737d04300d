#include <gtest/gtest.h>
#include <openssl/err.h>
#include <openssl/ssl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <thread>

#include "base/error.hpp"
#include "tls/pair.hpp"

namespace sennit::test {
namespace {

using tls::Output;
using tls::Session;

Output sealed(Session& session, std::string_view text, bool padded = false) {
  Output record;
  EXPECT_TRUE(session.seal(std::as_bytes(std::span(text)), record, padded));
  return record;
}

/// "refused" if the records are not genuine.
std::string opened(Session& session, Bytes records) {
  std::string text(64, 0);
  const auto size = session.open(records, std::as_writable_bytes(std::span(text)));
  return size ? text.substr(0, *size) : "refused";
}

TEST(Session, NeedsTheKeyAndVouchesForTheClaims) {
  const SessionPair pair;
  EXPECT_TRUE(pair.dialer->was_claimed(bytes_of('l')) && pair.listener->was_claimed(bytes_of('d')));
  EXPECT_FALSE(pair.dialer->was_claimed(bytes_of('d')));
  EXPECT_THROW(SessionPair(bytes_of(std::array<char, 16>{2})), Error);
}

TEST(Session, HasKeysOfItsOwnForEachConnectionAndDirection) {
  const SessionPair one;
  const SessionPair other;
  const Output record = sealed(*one.dialer, "text");
  EXPECT_EQ(record.size(), 4 + tls::record_overhead);
  EXPECT_EQ(opened(*other.listener, record), "refused");
  EXPECT_EQ(opened(*one.dialer, record), "refused");
  EXPECT_EQ(opened(*one.listener, record), "text");
  EXPECT_EQ(opened(*one.listener, record), "refused");
  EXPECT_EQ(one.listener->failure(), EBADMSG);
}

TEST(Session, GivesNothingOfARecordBeforeItsLastByte) {
  const SessionPair pair;
  const Output record = sealed(*pair.dialer, "text", true);
  EXPECT_GT(record.size(), tls::max_plaintext);
  for (std::size_t at = 0; at < record.size(); ++at)
    ASSERT_EQ(opened(*pair.listener, Bytes(record).subspan(at, 1)), at + 1 < record.size() ? "" : "text");
}

TEST(Session, RenewsAKeyThatHasServedItsTime) {
  const SessionPair pair;
  pair.dialer->key_lifetime = 100;
  unsigned renewals = 0;
  for (int i = 0; i < 20; ++i) {
    const Output records = sealed(*pair.dialer, "text");
    renewals += records.size() > 4 + tls::record_overhead ? 1 : 0;
    EXPECT_EQ(opened(*pair.listener, records), "text");
    EXPECT_EQ(opened(*pair.dialer, sealed(*pair.listener, "back")), "back");
  }
  EXPECT_EQ(renewals, 5U);
}

TEST(Session, IsNotMisledByErrorsThatTheProgramHasLeftInOpenSsl) {
  const SessionPair pair;
  const Output record = sealed(*pair.dialer, "text");
  ERR_raise(ERR_LIB_SSL, ERR_R_INTERNAL_ERROR);
  EXPECT_EQ(opened(*pair.listener, Bytes(record).first(9)), "");
  EXPECT_EQ(opened(*pair.listener, Bytes(record).subspan(9)), "text");
  ERR_clear_error();
}

template <typename Object>
using Owned = std::unique_ptr<Object, void (*)(Object*)>;

TEST(Session, RefusesAListenerThatShowsACertificateInPlaceOfTheKey) {
  const Owned<EVP_PKEY> key(EVP_PKEY_Q_keygen(nullptr, nullptr, "ED25519"), EVP_PKEY_free);
  const Owned<X509> certificate(X509_new(), X509_free);
  X509_gmtime_adj(X509_getm_notBefore(certificate.get()), 0);
  X509_gmtime_adj(X509_getm_notAfter(certificate.get()), 60);
  X509_set_pubkey(certificate.get(), key.get());
  X509_sign(certificate.get(), key.get(), nullptr);
  const Owned<SSL_CTX> context(SSL_CTX_new(TLS_server_method()), SSL_CTX_free);
  ASSERT_EQ(SSL_CTX_use_cert_and_key(context.get(), certificate.get(), key.get(), nullptr, 1), 1);
  const Owned<SSL> server(SSL_new(context.get()), SSL_free);
  SSL_set_bio(server.get(), BIO_new(BIO_s_mem()), BIO_new(BIO_s_mem()));

  Session dialer(Session::Role::dialer, SessionPair::key, bytes_of('d'));
  Output hello;
  Bytes input;
  dialer.shake(input, hello);
  BIO_write(SSL_get_rbio(server.get()), hello.data(), static_cast<int>(hello.size()));
  SSL_accept(server.get());
  Output answer(BIO_ctrl_pending(SSL_get_wbio(server.get())));
  BIO_read(SSL_get_wbio(server.get()), answer.data(), static_cast<int>(answer.size()));
  input = answer;
  try {
    dialer.shake(input, hello);
    ADD_FAILURE() << "it was accepted";
  } catch (const Error& error) {
    EXPECT_STREQ(error.what(), "the TLS handshake did not use the key");
  }
}

/// Runs it in a forked child. True if that says so in time.
bool in_child(bool (*body)(), int forks = 1) {
  for (; forks > 0; --forks) {
    const pid_t child = fork();
    if (child == 0) {
      alarm(30);
      _exit(body() ? 0 : 1);
    }
    int status = 0;
    if (waitpid(child, &status, 0) != child || status != 0) return false;
  }
  return true;
}

TEST(Session, WorksInAChildThatWasForkedWhileAnotherThreadShookHands) {
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
  GTEST_SKIP() << "a sanitizer's own locks do not survive such a fork";
#endif
  const std::jthread busy([](const std::stop_token& stop) {
    while (!stop.stop_requested()) SessionPair();
  });
  EXPECT_TRUE(in_child([] { return SessionPair().dialer->was_claimed(bytes_of('l')); }, 50));
}

TEST(Session, FailsCleanlyOnceTheProgramHasTornOpenSslDown) {
  EXPECT_TRUE(in_child([] {
    const SessionPair pair;
    OPENSSL_cleanup();
    Output record;
    return !pair.dialer->seal(bytes_of('x'), record) && opened(*pair.listener, bytes_of('x')) == "refused" &&
           pair.listener->failure() == ECANCELED;
  }));
}

}  // namespace
}  // namespace sennit::test
