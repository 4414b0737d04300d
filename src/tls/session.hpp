// One end of a TLS 1.3 connection that is keyed by a shared secret and an ephemeral exchange. It does no I/O.
#pragma once

#include <cerrno>
#include <memory>
#include <optional>
#include <vector>

#include "base/bytes.hpp"

struct ssl_st;

namespace sennit::tls {

constexpr std::size_t record_header_size = 5;
constexpr std::size_t max_plaintext = 16 * KiB;
/// What a record adds to its plaintext: the header, the type and the tag.
constexpr std::size_t record_overhead = record_header_size + 1 + 16;

/// Bytes for the other end are appended to it.
using Output = std::vector<std::byte>;

/// A call that takes `input` removes what it has used from the front.
class Session {
 public:
  enum class Role { dialer, listener };

  /// The handshake vouches for `claim`: what this end has said outside it. Throws.
  Session(Role role, Bytes key, Bytes claim);
  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;
  ~Session();

  /// Takes the handshake as far as the input allows. True once the other end has proved that it has the key.
  /// Throws Errc::denied if it has not; the output may then tell it so.
  bool shake(Bytes& input, Output& output);
  /// After the handshake: whether this is what the other end has claimed.
  [[nodiscard]] bool was_claimed(Bytes claim) const;

  /// Makes one record of 1 to max_plaintext bytes, if `padded` as long as any. False if it cannot.
  bool seal(Bytes plaintext, Output& output, bool padded = false) noexcept;
  /// Fills `room` from whole records that are genuine, and keeps the rest of the last, or its start.
  /// Returns the count, or nothing if a record was not the next one from the other end.
  std::optional<std::size_t> open(Bytes& input, MutableBytes room) noexcept;
  /// Whether open() would give a byte. If not, all the input has been used.
  std::optional<bool> can_open(Bytes& input) noexcept;
  /// Why one of those three failed, as an errno: EBADMSG for a record that was not genuine.
  [[nodiscard]] int failure() const { return failure_; }

  /// How much one key may seal, which is a fifth of what RFC 8446 allows for AES-GCM.
  std::uint64_t key_lifetime = std::uint64_t{1} << 36;

 private:
  struct Callbacks;
  struct Free {
    void operator()(ssl_st* ssl) const;
  };

  std::optional<std::size_t> read(Bytes& input, MutableBytes room, bool peeks);

  std::vector<std::byte> key_;
  std::vector<std::byte> claim_;
  std::vector<std::byte> peer_claim_;
  std::uint64_t sealed_ = 0;  ///< With the present key.
  int failure_ = ECANCELED;   ///< As it is once OpenSSL has been torn down.
  // These four belong to the call that is under way.
  Bytes* input_ = nullptr;
  Output* output_ = nullptr;
  bool starved_ = false;
  bool padded_ = false;
  std::unique_ptr<ssl_st, Free> ssl_;
};

}  // namespace sennit::tls
