#include "wire/greeting.hpp"

#include <sodium.h>

#include <algorithm>

#include "wire/frames.hpp"

namespace sennit::wire {
namespace {

using Magic = std::array<char, 6>;
constexpr Magic magic{'S', 'E', 'N', 'N', 'I', 'T'};

constexpr std::uint64_t stream_mode = 2;

enum class Verdict : std::uint64_t { go_on, other_version, other_endpoint, no_key, full };

/// Hello and Challenge share this layout, which no later version may change.
struct Opening {
  Magic magic;
  std::uint16_t version;
  std::uint64_t mode;  ///< Hello: 1 if keyed, or stream_mode. Challenge: a Verdict.
  Identity sender;
  Identity target;
  std::array<std::byte, 16> nonce;
};
static_assert(sizeof(Opening) == 64);

struct DetailsHead {
  std::uint64_t features;
  std::uint32_t peer_timeout_ms;
  std::uint16_t port;
  std::uint16_t offer_size;
  std::uint8_t links;
  std::uint8_t ips;
  std::uint8_t name_size;
  std::array<std::uint8_t, 5> unused;
};
static_assert(sizeof(DetailsHead) == 24);

using Octets = decltype(Ip::octets);

Opening opening(std::uint64_t mode, const Identity& sender, const Identity& target) {
  Opening opening{magic, version, mode, sender, target};
  fill_random(opening.nonce);
  return opening;
}

Key key_of(const Secret& secret) {
  Key key{};
  std::ranges::copy(secret, key.begin());
  return key;
}

void append(std::vector<std::byte>& to, Bytes bytes) { to.insert(to.end(), bytes.begin(), bytes.end()); }

}  // namespace

StreamToken token_of_stream(const StreamToken& invitation, std::uint64_t stream) {
  StreamToken token{};
  crypto_generichash(reinterpret_cast<unsigned char*>(token.data()), token.size(),
                     reinterpret_cast<const unsigned char*>(&stream), sizeof stream,
                     reinterpret_cast<const unsigned char*>(invitation.data()), invitation.size());
  return token;
}

bool same_token(const StreamToken& one, const StreamToken& other) {
  return sodium_memcmp(one.data(), other.data(), one.size()) == 0;
}

std::vector<std::byte> stream_opening(const StreamToken& token) {
  std::vector<std::byte> bytes(sizeof(Opening));
  store(bytes.data(), Opening{magic, version, stream_mode, {}, {}, token});
  return bytes;
}

std::vector<std::byte> refusal_when_full() {
  std::vector<std::byte> bytes(sizeof(Opening) + crypto_auth_BYTES);
  store(bytes.data(), Opening{magic, version, static_cast<std::uint64_t>(Verdict::full)});
  return bytes;
}

bool is_valid_name(std::string_view name) {
  return name.size() <= Details::max_name &&
         std::ranges::none_of(name, [](unsigned char letter) { return letter < ' ' || letter == 0x7f; });
}

Greeting::Greeting(const Credentials& own) : own_(own), dialer_(false) {
  expect(Stage::hello, sizeof(Opening));
}

Greeting::Greeting(const Credentials& own, const Address& target)
    : own_(own),
      dialer_(true),
      keyed_(target.keyed),
      key_(keyed_ ? own.key.value() : key_of(target.secret)),
      peer_(keyed_ ? Identity{} : Identity::of(target.secret)) {
  say(bytes_of(opening(keyed_ ? 1 : 0, own_.identity, peer_)));
  expect(Stage::challenge, sizeof(Opening) + sizeof(Proof));
}

void Greeting::expect(Stage stage, std::size_t size) {
  stage_ = stage;
  wanted_ = size;
  input_.clear();
}

void Greeting::say(Bytes bytes) {
  append(output_, bytes);
  append(transcript_, bytes);
}

// Each proof covers a transcript of another length that holds both nonces, so none can stand in for another.
Greeting::Proof Greeting::prove() const {
  Proof proof{};
  crypto_auth(reinterpret_cast<unsigned char*>(proof.data()),
              reinterpret_cast<const unsigned char*>(transcript_.data()), transcript_.size(),
              reinterpret_cast<const unsigned char*>(key_.data()));
  return proof;
}

void Greeting::check(Bytes signed_bytes, Bytes proof) {
  append(transcript_, signed_bytes);
  if (sodium_memcmp(prove().data(), proof.data(), proof.size()) != 0) {
    throw Error(Errc::denied, keyed_
                                  ? "it has another key: copy one key file to both hosts (FI_SENNIT_KEY_FILE)"
                                  : "it does not know the address's secret");
  }
  append(transcript_, proof);
}

void Greeting::feed(Bytes bytes) {
  append(input_, bytes);
  if (stage_ == Stage::hello || stage_ == Stage::challenge) {
    const std::size_t known = std::min(input_.size(), magic.size());
    if (!std::ranges::equal(Bytes(input_).first(known), bytes_of(magic).first(known))) {
      fail(Errc::protocol, "something other than Sennit answered");
    }
  }
  if (wanted() > 0) return;
  switch (stage_) {
    case Stage::hello:
      return on_hello();
    case Stage::challenge:
      return on_challenge();
    case Stage::details_head:
      return on_details_head();
    case Stage::details_body:
      return on_details_body();
    case Stage::choice:
      return expect(input_[0] == std::byte{1} ? Stage::chosen : Stage::passed_over, 0);
    default:
      return;
  }
}

void Greeting::on_hello() {
  const auto hello = load<Opening>(input_.data());
  if (hello.version == version && hello.mode == stream_mode) {
    token_ = hello.nonce;
    return expect(Stage::stream, 0);
  }
  append(transcript_, input_);
  keyed_ = hello.mode == 1;
  peer_ = hello.sender;
  Verdict verdict = Verdict::go_on;
  if (hello.version != version) {
    verdict = Verdict::other_version;
  } else if (keyed_ ? !own_.accepts_key : hello.target != own_.identity) {
    verdict = keyed_ ? Verdict::no_key : Verdict::other_endpoint;
  }
  const bool welcome = verdict == Verdict::go_on;
  if (welcome) key_ = keyed_ ? own_.key.value() : key_of(own_.secret);
  say(bytes_of(opening(static_cast<std::uint64_t>(verdict), welcome ? own_.identity : Identity{}, peer_)));
  say(bytes_of(welcome ? prove() : Proof{}));
  if (!welcome) fail(Errc::denied, "it was turned away");
  expect(Stage::details_head, sizeof(DetailsHead));
}

void Greeting::on_challenge() {
  const auto challenge = load<Opening>(input_.data());
  if (challenge.version != version) {
    fail(Errc::version,
         "it speaks wire version {} and this Sennit speaks {}: run the same release at both ends",
         challenge.version, version);
  }
  if (static_cast<Verdict>(challenge.mode) == Verdict::full)
    fail(Errc::again, "it has no descriptor left: raise its limit RLIMIT_NOFILE with ulimit -n");
  if (static_cast<Verdict>(challenge.mode) == Verdict::no_key) {
    fail(Errc::denied, "it does not listen on a chosen port, so it must be reached by its full address");
  }
  if (static_cast<Verdict>(challenge.mode) != Verdict::go_on || (!keyed_ && challenge.sender != peer_)) {
    fail(Errc::unreachable, "another endpoint answered");
  }
  check(Bytes(input_).first(sizeof challenge), Bytes(input_).subspan(sizeof challenge));
  peer_ = challenge.sender;
  say_details();
  expect(Stage::details_head, sizeof(DetailsHead));
}

void Greeting::say_details() {
  const Details& details = own_.details;
  const auto ips = std::span(details.ips).first(std::min(details.ips.size(), Details::max_ips));
  say(bytes_of(DetailsHead{details.features, details.peer_timeout_ms, details.port,
                           static_cast<std::uint16_t>(details.offer.size()), details.links,
                           static_cast<std::uint8_t>(ips.size()),
                           static_cast<std::uint8_t>(details.name.size())}));
  for (const Ip& ip : ips) say(bytes_of(ip.octets));
  say(details.offer);
  say(std::as_bytes(std::span(details.name)));
  say(bytes_of(prove()));
}

void Greeting::on_details_head() {
  const auto head = load<DetailsHead>(input_.data());
  if (head.ips > Details::max_ips || head.offer_size > Details::max_offer ||
      head.name_size > Details::max_name) {
    fail(Errc::protocol, "its greeting is too long");
  }
  stage_ = Stage::details_body;
  wanted_ += head.ips * sizeof(Octets) + head.offer_size + head.name_size + sizeof(Proof);
}

void Greeting::on_details_body() {
  check(Bytes(input_).first(input_.size() - sizeof(Proof)), Bytes(input_).last(sizeof(Proof)));
  Reader reader(input_);
  const auto head = reader.take<DetailsHead>();
  peer_details_ = {head.links, head.peer_timeout_ms, head.port};
  for (unsigned i = 0; i < head.ips; ++i) peer_details_.ips.push_back({reader.take<Octets>()});
  append(peer_details_.offer, reader.take(head.offer_size));
  peer_details_.features = head.features;
  for (const std::byte letter : reader.take(head.name_size)) peer_details_.name += static_cast<char>(letter);
  if (!is_valid_name(peer_details_.name)) fail(Errc::protocol, "its name has a control character");
  if (peer_ == own_.identity) fail(Errc::protocol, "it claims to be this endpoint");
  if (!dialer_) say_details();
  expect(leader() ? Stage::choosing : Stage::choice, leader() ? 0 : 1);
}

void Greeting::choose(bool chosen) {
  output_.push_back(static_cast<std::byte>(chosen));
  stage_ = chosen ? Stage::chosen : Stage::passed_over;
}

}  // namespace sennit::wire
