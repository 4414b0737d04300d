// The greeting, by which two ends of a new connection prove that they share a secret. It does no I/O.
// It is a TLS 1.3 handshake, behind an opening that says which secret is meant.
//
//   dialer                         listener
//   Opening, ClientHello ->
//                        <-        Opening, ServerHello to Finished
//   Finished, Details    ->
//                        <-        Details
//   the end with the lower identity sends one byte: whether this is the pair's connection
//
// Where the kernel vouches for the socket, the dialer shows the secret in its opening, and TLS is left out.
#pragma once

#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "tls/session.hpp"
#include "wire/address.hpp"

namespace sennit::wire {

/// Of everything that two endpoints exchange: greeting, frames and shared memory.
constexpr std::uint16_t version = 4;

using Key = std::array<std::byte, 32>;

namespace link_bit {
constexpr std::uint8_t shm = 1;
constexpr std::uint8_t tcp = 2;
constexpr std::uint8_t ofi = 4;
}  // namespace link_bit

/// What an endpoint tells a peer that has proved itself.
struct Details {
  static constexpr std::size_t max_ips = 64;
  static constexpr std::size_t max_inventory = 1024;
  static constexpr std::size_t max_name = 63;

  std::uint8_t links = 0;
  std::uint32_t peer_timeout_ms = 0;
  std::uint16_t port = 0;
  std::vector<Ip> ips;
  std::vector<std::byte> inventory;
  std::uint64_t features = 0;  ///< What it can do beyond its version. A bit that is not known is ignored.
  std::string name;            ///< For people; it may be empty.
};

/// Whether it fits Details::name and has no control character.
bool is_valid_name(std::string_view name);

struct Credentials {
  Secret secret{};
  Identity identity;
  std::optional<Key> key;  ///< Present if this endpoint accepts or makes keyed connections.
  bool accepts_key = false;
  Details details;
};

/// Lets one further connection join a pair's. The listener makes it up and sends it on the main connection.
using StreamToken = std::array<std::byte, 16>;
bool same_token(const StreamToken& one, const StreamToken& other);
/// What such a connection says first, in place of a greeting.
std::vector<std::byte> stream_opening(const StreamToken& token);

/// All that a listener says when it has no descriptor left. The dialer's feed() throws Errc::again.
std::vector<std::byte> refusal_when_full();

class Greeting {
 public:
  enum class Path : std::uint8_t {
    open,
    local,  ///< For a listener: a Unix socket. For a dialer: one whose other end may be shown the secret.
  };
  /// Listens.
  Greeting(const Credentials& own, bool wants_encryption, Path path = Path::open);
  /// Dials.
  Greeting(const Credentials& own, bool wants_encryption, const Address& target, Path path = Path::open);

  enum class Stage {
    hello,
    challenge,
    proof,
    details,
    choosing,  ///< Both ends are proved, and this one must call choose().
    choice,
    chosen,
    passed_over,
    stream,  ///< It was no greeting, but a stream's opening.
  };

  [[nodiscard]] Stage stage() const { return stage_; }
  /// How many bytes feed() wants next. Nothing after them may be read: it belongs to a link.
  [[nodiscard]] std::size_t wanted() const { return wanted_ - input_.size(); }
  /// Takes at most wanted() bytes. Throws if the other end fails; take_output() may then hold the reason.
  void feed(Bytes bytes);
  std::vector<std::byte> take_output() { return std::exchange(output_, {}); }
  void choose(bool chosen);

  /// A dialer has it from the end of the challenge stage; for a listener it is proved from `choosing` on.
  [[nodiscard]] const Identity& peer() const { return peer_; }
  [[nodiscard]] const Details& peer_details() const { return peer_details_; }
  [[nodiscard]] const StreamToken& token() const { return token_; }
  [[nodiscard]] bool leader() const { return own_.identity < peer_; }
  [[nodiscard]] bool wants_encryption() const { return wants_encryption_; }
  [[nodiscard]] bool peer_wants_encryption() const { return peer_wants_encryption_; }
  /// Once it is chosen: the session with which to go on, or null if both ends are content with the clear.
  std::unique_ptr<tls::Session> take_session();

 private:
  void expect(Stage stage);
  void on_opening();
  void on_challenge();
  void on_record_header();
  void on_record(Bytes record);
  void answer_hello();
  void start_session(tls::Session::Role role, Bytes said);
  bool shake(Bytes record);
  void say(Bytes message);
  void say_details();
  void on_details(Bytes message);

  const Credentials& own_;
  bool dialer_;
  Path path_;
  bool wants_encryption_;
  bool peer_wants_encryption_ = false;
  bool keyed_ = false;
  Secret secret_;  ///< The listener's, unless it is keyed.
  Identity peer_;
  Details peer_details_;
  StreamToken token_{};
  Stage stage_ = Stage::hello;
  std::size_t wanted_ = 0;
  std::vector<std::byte> heard_;  ///< The other end's opening, once it is whole.
  std::vector<std::byte> input_;
  std::vector<std::byte> output_;
  std::unique_ptr<tls::Session> session_;  ///< Null if the secret is shown.
};

}  // namespace sennit::wire
