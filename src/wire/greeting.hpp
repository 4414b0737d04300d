// The greeting, by which two ends of a new connection prove that they share a secret. It does no I/O.
//
//   dialer                         listener
//   Hello             ->
//                     <-           Challenge, with the listener's proof
//   Details and proof ->
//                     <-           Details and proof
//   the end with the lower identity sends one byte: whether this is the pair's connection
#pragma once

#include <optional>
#include <utility>
#include <vector>

#include "wire/address.hpp"

namespace sennit::wire {

/// Of everything that two endpoints exchange: greeting, frames and shared memory.
constexpr std::uint16_t version = 2;

using Key = std::array<std::byte, 32>;

namespace link_bit {
constexpr std::uint8_t shm = 1;
constexpr std::uint8_t tcp = 2;
constexpr std::uint8_t ofi = 4;
}  // namespace link_bit

/// What an endpoint tells a peer that has proved itself.
struct Details {
  static constexpr std::size_t max_ips = 64;
  static constexpr std::size_t max_offer = 1024;
  static constexpr std::size_t max_name = 63;

  std::uint8_t links = 0;
  std::uint32_t peer_timeout_ms = 0;
  std::uint16_t port = 0;
  std::vector<Ip> ips;
  std::vector<std::byte> offer;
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
/// The token of one of several streams that were invited together.
StreamToken token_of_stream(const StreamToken& invitation, std::uint64_t stream);
bool same_token(const StreamToken& one, const StreamToken& other);
/// All that such a connection says in place of a greeting.
std::vector<std::byte> stream_opening(const StreamToken& token);

/// All that a listener says when it has no descriptor left. The dialer's feed() throws Errc::again.
std::vector<std::byte> refusal_when_full();

class Greeting {
 public:
  /// Listens.
  explicit Greeting(const Credentials& own);
  /// Dials.
  Greeting(const Credentials& own, const Address& target);

  enum class Stage {
    hello,
    challenge,
    details_head,
    details_body,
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

 private:
  using Proof = std::array<std::byte, 32>;

  void expect(Stage stage, std::size_t size);
  void say(Bytes bytes);
  [[nodiscard]] Proof prove() const;
  void check(Bytes signed_bytes, Bytes proof);
  void on_hello();
  void on_challenge();
  void say_details();
  void on_details_head();
  void on_details_body();

  const Credentials& own_;
  bool dialer_;
  bool keyed_ = false;
  Key key_{};
  Identity peer_;
  Details peer_details_;
  StreamToken token_{};
  Stage stage_ = Stage::hello;
  std::size_t wanted_ = 0;
  std::vector<std::byte> input_;
  std::vector<std::byte> output_;
  std::vector<std::byte> transcript_;  ///< All that both ends have said; each proof covers it.
};

}  // namespace sennit::wire
