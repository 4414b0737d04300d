#include "tls/session.hpp"

#include <openssl/ssl.h>

#include <algorithm>
#include <array>
#include <utility>

#include "base/error.hpp"
#include "tls/library.hpp"

namespace sennit::tls {
namespace {

constexpr std::array<unsigned char, 6> key_name{'s', 'e', 'n', 'n', 'i', 't'};
constexpr std::array<unsigned char, 2> aes_128_gcm_sha256{0x13, 0x01};
/// From the range for private use.
constexpr unsigned claim_extension = 0xff53;
constexpr std::size_t max_claim = 256;

const unsigned char* octets(Bytes bytes) { return reinterpret_cast<const unsigned char*>(bytes.data()); }

bool append(std::vector<std::byte>& to, const void* from, std::size_t size) noexcept try {
  const auto* bytes = static_cast<const std::byte*>(from);
  to.insert(to.end(), bytes, bytes + size);
  return true;
} catch (const std::exception&) {
  return false;
}

}  // namespace

struct Session::Callbacks {
  static inline BIO_METHOD* memory = nullptr;

  static Session& of(SSL* ssl) { return *static_cast<Session*>(SSL_get_app_data(ssl)); }
  static Session& of(BIO* bio) { return *static_cast<Session*>(BIO_get_data(bio)); }

  static int read(BIO* bio, char* to, std::size_t size, std::size_t* count) {
    Session& session = of(bio);
    BIO_clear_retry_flags(bio);
    session.starved_ = session.input_ == nullptr || session.input_->empty();
    if (session.starved_) {
      BIO_set_retry_read(bio);
      return 0;
    }
    *count = std::min(size, session.input_->size());
    std::memcpy(to, session.input_->data(), *count);
    *session.input_ = session.input_->subspan(*count);
    return 1;
  }

  /// While records are opened there is no output, and an alert is dropped: the socket is about to close.
  static int write(BIO* bio, const char* from, std::size_t size, std::size_t* count) {
    *count = size;
    return of(bio).output_ == nullptr || append(*of(bio).output_, from, size) ? 1 : 0;
  }

  static long control(BIO* /*bio*/, int command, long /*number*/, void* /*pointer*/) {
    return command == BIO_CTRL_FLUSH ? 1 : 0;
  }

  static int give_key(SSL* ssl, SSL_SESSION** given) {
    const Bytes key = of(ssl).key_;
    SSL_SESSION* made = SSL_SESSION_new();
    if (made == nullptr || SSL_SESSION_set1_master_key(made, octets(key), key.size()) != 1 ||
        SSL_SESSION_set_cipher(made, SSL_CIPHER_find(ssl, aes_128_gcm_sha256.data())) != 1 ||
        SSL_SESSION_set_protocol_version(made, TLS1_3_VERSION) != 1) {
      SSL_SESSION_free(made);
      return 0;
    }
    *given = made;
    return 1;
  }

  static int offer_key(SSL* ssl, const EVP_MD* /*hash*/, const unsigned char** name, std::size_t* size,
                       SSL_SESSION** given) {
    *name = key_name.data();
    *size = key_name.size();
    return give_key(ssl, given);
  }

  static int find_key(SSL* ssl, const unsigned char* /*name*/, std::size_t /*size*/, SSL_SESSION** given) {
    return give_key(ssl, given);
  }

  static int say_claim(SSL* ssl, unsigned /*type*/, unsigned /*place*/, const unsigned char** claim,
                       std::size_t* size, X509* /*certificate*/, std::size_t /*index*/, int* /*alert*/,
                       void* /*argument*/) {
    *claim = octets(of(ssl).claim_);
    *size = of(ssl).claim_.size();
    return 1;
  }

  static int hear_claim(SSL* ssl, unsigned /*type*/, unsigned /*place*/, const unsigned char* claim,
                        std::size_t size, X509* /*certificate*/, std::size_t /*index*/, int* alert,
                        void* /*argument*/) {
    *alert = SSL_AD_ILLEGAL_PARAMETER;
    return size <= max_claim && append(of(ssl).peer_claim_, claim, size) ? 1 : 0;
  }

  /// OpenSSL cuts it down to what fits.
  static std::size_t padding(SSL* ssl, int /*type*/, std::size_t /*size*/, void* /*argument*/) {
    return of(ssl).padded_ ? max_plaintext : 0;
  }

  static bool configure(SSL_CTX* context) {
    SSL_CTX_clear_options(context, SSL_CTX_get_options(context));
    SSL_CTX_set_options(context, SSL_OP_NO_TICKET | SSL_OP_NO_COMPRESSION);
    SSL_CTX_set_security_level(context, 2);  // A stricter openssl.cnf would forbid our one suite.
    SSL_CTX_set_read_ahead(context, 1);
    SSL_CTX_set_session_cache_mode(context, SSL_SESS_CACHE_OFF);
    SSL_CTX_set_psk_use_session_callback(context, offer_key);
    SSL_CTX_set_psk_find_session_callback(context, find_key);
    SSL_CTX_set_record_padding_callback(context, padding);
    if (memory == nullptr) memory = BIO_meth_new(BIO_TYPE_SOURCE_SINK, "sennit");
    return memory != nullptr && BIO_meth_set_read_ex(memory, read) == 1 &&
           BIO_meth_set_write_ex(memory, write) == 1 && BIO_meth_set_ctrl(memory, control) == 1 &&
           SSL_CTX_set_min_proto_version(context, TLS1_3_VERSION) == 1 &&
           SSL_CTX_set_max_proto_version(context, TLS1_3_VERSION) == 1 &&
           SSL_CTX_set_ciphersuites(context, "TLS_AES_128_GCM_SHA256") == 1 &&
           SSL_CTX_set1_groups_list(context, "X25519") == 1 &&
           SSL_CTX_set1_sigalgs_list(context, "ed25519") == 1 &&
           // A ticket would be a record that nobody waits for.
           SSL_CTX_set_num_tickets(context, 0) == 1 &&
           SSL_CTX_add_custom_ext(context, claim_extension,
                                  SSL_EXT_CLIENT_HELLO | SSL_EXT_TLS1_3_ENCRYPTED_EXTENSIONS, say_claim,
                                  nullptr, nullptr, hear_claim, nullptr) == 1;
  }
};

void Session::Free::operator()(SSL* ssl) const {
  if (const Call call; call) SSL_free(ssl);
}

Session::Session(Role role, Bytes key, Bytes claim)
    : key_(key.begin(), key.end()), claim_(claim.begin(), claim.end()) {
  SSL_CTX* context = shared_context(Callbacks::configure);
  const Call call;
  if (!call) fail(Errc::canceled, "this process is exiting");
  ssl_.reset(SSL_new(context));
  BIO* bio = ssl_ && SSL_set_app_data(ssl_.get(), this) == 1 ? BIO_new(Callbacks::memory) : nullptr;
  if (bio == nullptr) fail(Errc::exhausted, "cannot start a TLS connection: {}", take_failure());
  BIO_set_data(bio, this);
  BIO_set_init(bio, 1);
  SSL_set_bio(ssl_.get(), bio, bio);
  role == Role::dialer ? SSL_set_connect_state(ssl_.get()) : SSL_set_accept_state(ssl_.get());
}

Session::~Session() = default;

bool Session::shake(Bytes& input, Output& output) {
  const Call call;
  if (!call) fail(Errc::canceled, "this process is exiting");
  const std::size_t said = output.size();
  input_ = &input;
  output_ = &output;
  starved_ = false;
  const bool ended = SSL_do_handshake(ssl_.get()) == 1;
  input_ = nullptr;
  output_ = nullptr;
  if (!ended && !starved_) fail(Errc::denied, "the TLS handshake failed: {}", take_failure());
  // TLS would also accept a listener that ignores the key and shows a certificate.
  const bool answered = SSL_is_server(ssl_.get()) == 1 && output.size() > said;
  if ((ended || answered) && SSL_session_reused(ssl_.get()) != 1)
    fail(Errc::denied, "the TLS handshake did not use the key");
  if (ended) OPENSSL_cleanse(key_.data(), key_.size());
  return ended;
}

bool Session::was_claimed(Bytes claim) const { return std::ranges::equal(claim, peer_claim_); }

bool Session::seal(Bytes plaintext, Output& output, bool padded) noexcept {
  const Call call;
  if (!call) return false;
  sealed_ += (padded ? max_plaintext : plaintext.size()) + record_overhead;
  const bool renews = sealed_ > key_lifetime;
  if (renews) sealed_ = 0;
  output_ = &output;
  padded_ = padded;
  std::size_t count = 0;
  const bool done = (!renews || SSL_key_update(ssl_.get(), SSL_KEY_UPDATE_NOT_REQUESTED) == 1) &&
                    SSL_write_ex(ssl_.get(), plaintext.data(), plaintext.size(), &count) == 1;
  output_ = nullptr;
  if (done) return true;
  failure_ = ENOMEM;
  take_failure();
  return false;
}

std::optional<std::size_t> Session::read(Bytes& input, MutableBytes room, bool peeks) {
  const Call call;
  if (!call) return std::nullopt;
  input_ = &input;
  starved_ = false;
  errno = 0;
  std::size_t total = 0;
  bool genuine = true;
  while (genuine && total < room.size() && (!input.empty() || SSL_has_pending(ssl_.get()) == 1)) {
    std::size_t count = 0;
    // The thread's queue of errors may hold the program's, so SSL_get_error() could not be trusted.
    genuine =
        (peeks ? SSL_peek_ex : SSL_read_ex)(ssl_.get(), &room[total], room.size() - total, &count) == 1 ||
        starved_;
    total += count;
    if (starved_) break;
  }
  input_ = nullptr;
  if (genuine) return total;
  failure_ = errno == ENOMEM ? ENOMEM : EBADMSG;
  take_failure();
  return std::nullopt;
}

std::optional<std::size_t> Session::open(Bytes& input, MutableBytes room) noexcept {
  return read(input, room, false);
}

std::optional<bool> Session::can_open(Bytes& input) noexcept {
  std::byte next{};
  const auto count = read(input, {&next, 1}, true);
  return count ? std::optional(*count > 0) : std::nullopt;
}

}  // namespace sennit::tls
