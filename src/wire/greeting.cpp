#include "wire/greeting.hpp"

#include <sodium.h>

#include <algorithm>

#include "wire/frames.hpp"

namespace sennit::wire {
namespace {

using Magic = std::array<char, 6>;
constexpr Magic magic{'S', 'E', 'N', 'N', 'I', 'T'};

constexpr std::uint64_t stream_mode = 2;
constexpr std::uint64_t shown_mode = 3;

enum class Verdict : std::uint64_t { go_on, other_version, other_endpoint, no_key, full };

/// Hello and Challenge share this layout, which no later version may change.
struct Opening {
  Magic magic;
  std::uint16_t version;
  std::uint64_t mode;  ///< Hello: 1 if keyed, stream_mode or shown_mode. Challenge: a Verdict.
  Identity sender;
  Identity target;
  StreamToken token;
};
static_assert(sizeof(Opening) == 64);

struct Challenge {
  Opening opening;
  std::array<std::byte, 32> unused;
};

struct DetailsHead {
  std::uint64_t features;
  std::uint32_t peer_timeout_ms;
  std::uint16_t port;
  std::uint16_t inventory_size;
  std::uint8_t links;
  std::uint8_t ips;
  std::uint8_t name_size;
  std::uint8_t wants_encryption;
  std::array<std::uint8_t, 4> unused;
};
static_assert(sizeof(DetailsHead) == 24);

using Octets = decltype(Ip::octets);

/// More than any record of a greeting holds.
constexpr std::size_t max_record = 2304;
static_assert(sizeof(DetailsHead) + Details::max_ips * sizeof(Octets) + Details::max_inventory +
                  Details::max_name + tls::record_overhead <=
              max_record);

Challenge challenge_of(Verdict verdict, const Identity& sender = {}, const Identity& target = {}) {
  return {{magic, version, static_cast<std::uint64_t>(verdict), sender, target}};
}

/// Inlined, it draws a false warning from GCC 12.
[[gnu::noinline]] void append(std::vector<std::byte>& to, Bytes bytes) {
  to.insert(to.end(), bytes.begin(), bytes.end());
}

}  // namespace

bool same_token(const StreamToken& one, const StreamToken& other) {
  return sodium_memcmp(one.data(), other.data(), one.size()) == 0;
}

std::vector<std::byte> stream_opening(const StreamToken& token) {
  std::vector<std::byte> bytes(sizeof(Opening));
  store(bytes.data(), Opening{magic, version, stream_mode, {}, {}, token});
  return bytes;
}

std::vector<std::byte> refusal_when_full() {
  std::vector<std::byte> bytes(sizeof(Challenge));
  store(bytes.data(), challenge_of(Verdict::full));
  return bytes;
}

bool is_valid_name(std::string_view name) {
  return name.size() <= Details::max_name &&
         std::ranges::none_of(name, [](unsigned char letter) { return letter < ' ' || letter == 0x7f; });
}

Greeting::Greeting(const Credentials& own, bool wants_encryption, Path path)
    : own_(own),
      dialer_(false),
      path_(path),
      wants_encryption_(wants_encryption),
      secret_(own.secret),
      wanted_(sizeof(Opening)) {}

Greeting::Greeting(const Credentials& own, bool wants_encryption, const Address& target, Path path)
    : own_(own),
      dialer_(true),
      path_(path),
      wants_encryption_(wants_encryption),
      keyed_(target.keyed),
      secret_(target.secret),
      peer_(keyed_ ? Identity{} : Identity::of(target.secret)),
      stage_(Stage::challenge),
      wanted_(sizeof(Challenge)) {
  if (path_ == Path::local && !keyed_) {
    append(output_, bytes_of(Opening{magic, version, shown_mode, own_.identity, peer_, secret_}));
    return;
  }
  start_session(tls::Session::Role::dialer,
                bytes_of(Opening{magic, version, keyed_ ? 1U : 0U, own_.identity, peer_}));
  shake({});
}

void Greeting::start_session(tls::Session::Role role, Bytes said) {
  session_ = std::make_unique<tls::Session>(role, keyed_ ? Bytes(own_.key.value()) : Bytes(secret_), said);
  append(output_, said);
}

/// In any stage that reads at all, a record comes next.
void Greeting::expect(Stage stage) {
  stage_ = stage;
  wanted_ = stage <= Stage::details || stage == Stage::choice ? tls::record_header_size : 0;
}

void Greeting::feed(Bytes bytes) {
  append(input_, bytes);
  if (heard_.empty()) {
    const std::size_t known = std::min(input_.size(), magic.size());
    if (!std::ranges::equal(Bytes(input_).first(known), bytes_of(magic).first(known))) {
      fail(Errc::protocol, "something other than Sennit answered");
    }
  }
  if (wanted() > 0) return;
  if (heard_.empty()) return on_opening();
  if (wanted_ == tls::record_header_size) return on_record_header();
  on_record(std::exchange(input_, {}));
}

void Greeting::on_opening() {
  heard_ = std::exchange(input_, {});
  expect(stage_);
  if (dialer_) return on_challenge();
  const auto hello = load<Opening>(heard_.data());
  if (hello.version != version || hello.mode == shown_mode) {
    answer_hello();
  } else if (hello.mode == stream_mode) {
    token_ = hello.token;
    expect(Stage::stream);
  }
}

/// It comes once all that the dialer sends is here. To close with bytes unread could destroy a refusal.
void Greeting::answer_hello() {
  const auto hello = load<Opening>(heard_.data());
  keyed_ = hello.mode == 1;
  peer_ = hello.sender;
  Verdict verdict = Verdict::go_on;
  if (hello.version != version) {
    verdict = Verdict::other_version;
  } else if (keyed_ ? !own_.accepts_key : hello.target != own_.identity) {
    verdict = keyed_ ? Verdict::no_key : Verdict::other_endpoint;
  }
  if (verdict == Verdict::go_on && hello.mode == shown_mode) {
    if (path_ != Path::local || !same_token(hello.token, secret_))
      fail(Errc::denied, "it does not know the address's secret");
    append(output_, bytes_of(challenge_of(verdict, own_.identity, peer_)));
    return expect(Stage::details);
  }
  if (verdict == Verdict::go_on)
    return start_session(tls::Session::Role::listener, bytes_of(challenge_of(verdict, own_.identity, peer_)));
  append(output_, bytes_of(challenge_of(verdict, {}, peer_)));
  fail(Errc::denied, "it was turned away");
}

void Greeting::on_challenge() {
  const auto challenge = load<Opening>(heard_.data());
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
  peer_ = challenge.sender;
  if (session_) return;
  say_details();
  expect(Stage::details);
}

void Greeting::on_record_header() {
  const auto octet = [&](std::size_t at) { return std::to_integer<std::size_t>(input_[at]); };
  const std::size_t size = octet(3) << 8 | octet(4);
  // Bytes 1 and 2 are TLS's legacy version.
  if (octet(1) != 3 || octet(2) > 3 || size == 0 || size > max_record)
    fail(Errc::protocol, "its greeting is no TLS record of a sound length");
  wanted_ += size;
}

/// True once the other end is proved.
bool Greeting::shake(Bytes record) try {
  if (!session_->shake(record, output_)) return false;
  if (!session_->was_claimed(heard_)) fail(Errc::protocol, "its opening was changed on the way");
  return true;
} catch (const Error& error) {
  if (error.code() != Errc::denied || heard_.empty()) throw;
  throw Error(Errc::denied, keyed_
                                ? "it has another key: copy one key file to both hosts (FI_SENNIT_KEY_FILE)"
                                : "it does not know the address's secret");
}

void Greeting::on_record(Bytes record) {
  if (stage_ == Stage::hello) {
    answer_hello();
    shake(record);
    // Only a dialer that knows the secret, or has recorded one that does, may keep a session waiting.
    if (output_.size() == sizeof(Challenge)) fail(Errc::protocol, "its first record is no whole ClientHello");
    return expect(Stage::proof);
  }
  if (stage_ == Stage::challenge || stage_ == Stage::proof) {
    if (!shake(record)) return expect(stage_);
    if (dialer_) say_details();
    return expect(Stage::details);
  }
  std::array<std::byte, max_record> room{};
  const Bytes message = session_ ? Bytes(room).first(session_->open(record, room).value_or(0))
                                 : record.subspan(tls::record_header_size);
  if (message.empty()) fail(Errc::protocol, "its greeting was changed on the way");
  if (stage_ == Stage::details) return on_details(message);
  expect(message[0] == std::byte{1} ? Stage::chosen : Stage::passed_over);
}

void Greeting::say(Bytes message) {
  if (session_) {
    if (!session_->seal(message, output_)) throw std::bad_alloc();
    return;
  }
  append(output_, bytes_of(std::array<std::uint8_t, tls::record_header_size>{
                      23, 3, 3, static_cast<std::uint8_t>(message.size() >> 8),
                      static_cast<std::uint8_t>(message.size())}));
  append(output_, message);
}

void Greeting::say_details() {
  const Details& details = own_.details;
  const auto ips = std::span(details.ips).first(std::min(details.ips.size(), Details::max_ips));
  std::vector<std::byte> message;
  append(message, bytes_of(DetailsHead{details.features, details.peer_timeout_ms, details.port,
                                       static_cast<std::uint16_t>(details.inventory.size()), details.links,
                                       static_cast<std::uint8_t>(ips.size()),
                                       static_cast<std::uint8_t>(details.name.size()),
                                       static_cast<std::uint8_t>(wants_encryption_)}));
  for (const Ip& ip : ips) append(message, bytes_of(ip.octets));
  append(message, details.inventory);
  append(message, std::as_bytes(std::span(details.name)));
  say(message);
}

void Greeting::on_details(Bytes message) {
  Reader reader(message);
  const auto head = reader.take<DetailsHead>();
  if (head.ips > Details::max_ips || head.inventory_size > Details::max_inventory ||
      head.name_size > Details::max_name) {
    fail(Errc::protocol, "its greeting is too long");
  }
  peer_details_ = {head.links, head.peer_timeout_ms, head.port};
  for (unsigned i = 0; i < head.ips; ++i) peer_details_.ips.push_back({reader.take<Octets>()});
  append(peer_details_.inventory, reader.take(head.inventory_size));
  peer_details_.features = head.features;
  for (const std::byte letter : reader.take(head.name_size)) peer_details_.name += static_cast<char>(letter);
  peer_wants_encryption_ = head.wants_encryption != 0;
  if (!is_valid_name(peer_details_.name)) fail(Errc::protocol, "its name has a control character");
  if (peer_ == own_.identity) fail(Errc::protocol, "it claims to be this endpoint");
  if (!dialer_) say_details();
  expect(leader() ? Stage::choosing : Stage::choice);
}

void Greeting::choose(bool chosen) {
  say(bytes_of(static_cast<std::byte>(chosen)));
  expect(chosen ? Stage::chosen : Stage::passed_over);
}

std::unique_ptr<tls::Session> Greeting::take_session() {
  return wants_encryption_ || peer_wants_encryption_ ? std::move(session_) : nullptr;
}

}  // namespace sennit::wire
