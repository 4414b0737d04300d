// The formats of docs/wire.md, as literal bytes. A change that fails here needs a new version number.
// The hashes were computed from that page with Python's hashlib.
#include <gtest/gtest.h>

#include <algorithm>
#include <functional>

#include "engine/front_end.hpp"
#include "transport/shm/ring.hpp"
#include "wire/greeting.hpp"

namespace sennit::sim {
namespace {

using Blob = std::vector<std::byte>;
using wire::Address;
using wire::Greeting;

std::string squeeze(std::string text) {
  std::erase(text, ' ');
  return text;
}

Blob unhex(const std::string& spaced) {
  const std::string text = squeeze(spaced);
  Blob bytes;
  for (std::size_t at = 0; at < text.size(); at += 2) {
    bytes.push_back(static_cast<std::byte>(std::stoi(text.substr(at, 2), nullptr, 16)));
  }
  return bytes;
}

std::string hex(Bytes bytes) {
  std::string text;
  for (const std::byte byte : bytes) text += fmt::format("{:02x}", std::to_integer<int>(byte));
  return text;
}

Errc error_of(const std::function<void()>& action) {
  try {
    action();
  } catch (const Error& error) {
    return error.code();
  }
  return Errc::ok;
}

wire::Secret secret_from(std::uint8_t first) {
  wire::Secret secret;
  for (std::byte& byte : secret) byte = std::byte{first++};
  return secret;
}

Ip ip(const char* text) { return Ip::parse(text).value(); }

// The address

const Address sample{.secret = secret_from(0), .port = 41213, .ips = {ip("10.0.0.7"), ip("fd00::7")}};
constexpr std::string_view sample_text = "sennit:AQD9oAABAgMEBQYHCAkKCwwNDg8CAgoAAAf9AAAAAAAAAAAAAAAAAAAHKg";

TEST(WireAddress, HasItsPinnedForms) {
  const Blob bytes = unhex(
      "01 00 fda0 000102030405060708090a0b0c0d0e0f 02 02 0a000007 fd000000000000000000000000000007"
      "0000000000000000000000000000");
  EXPECT_EQ(hex(sample.encode()), hex(bytes));
  EXPECT_EQ(sample.text(), sample_text);
  for (const Address& read : {Address::decode(bytes), Address::parse(fmt::format(" '{}'\n", sample_text))}) {
    EXPECT_TRUE(!read.keyed && read.secret == sample.secret && read.port == 41213 && read.ips == sample.ips);
  }
  EXPECT_EQ(wire::Identity::of(sample.secret).text(), "f9477b91722fe719f946834577e0e8a2");

  const Address keyed = Address::keyed_at({ip("fd00::7")}, 9);
  EXPECT_EQ(hex(keyed.encode()).substr(0, 48),
            squeeze("01 01 0900 00000000000000000000000000000000 01 01 fd00"));
  EXPECT_EQ(keyed.text(), "[fd00::7]:9");
}

TEST(WireAddress, KeepsTheBestAddressesThatFit) {
  Address address = sample;
  address.ips = {ip("fd00::1"), ip("10.0.0.1"), ip("fd00::2"), ip("10.0.0.2")};
  EXPECT_TRUE(Address::parse(address.text()).ips ==
              std::vector({ip("fd00::1"), ip("10.0.0.1"), ip("10.0.0.2")}));
  address.ips.assign(20, ip("10.0.0.0"));
  EXPECT_EQ(Address::parse(address.text()).ips.size(), 8U);
}

TEST(WireAddress, IsRefusedWhenCutOrDamaged) {
  for (std::size_t size = 0; size < sample_text.size(); ++size) {
    EXPECT_EQ(error_of([&] { Address::parse(sample_text.substr(0, size)); }), Errc::invalid_argument) << size;
  }
  const auto with = [](std::size_t at, std::uint8_t value) {
    Address::Encoded bytes = sample.encode();
    bytes[at] = std::byte{value};
    return error_of([&] { Address::decode(bytes); });
  };
  EXPECT_EQ(with(0, 2), Errc::version);
  EXPECT_EQ(with(0, 0), Errc::invalid_argument);
  EXPECT_EQ(with(1, 1), Errc::invalid_argument) << "keyed, yet with a secret";
  EXPECT_EQ(with(1, 2), Errc::invalid_argument);
  EXPECT_EQ(with(20, 6), Errc::invalid_argument) << "more addresses than fit";
  EXPECT_EQ(error_of([] { Address::decode(Bytes(sample.encode()).first(55)); }), Errc::invalid_argument);
}

// The greeting

wire::Credentials credentials(std::uint8_t first) {
  const wire::Secret secret = secret_from(first);
  return {.secret = secret,
          .identity = wire::Identity::of(secret),
          .details = {3, 30000, 41213, {ip("10.0.0.7")}, unhex("c0de"), 0x8000000000000001, "kv"}};
}

/// One end, which reads no more than its greeting wants and stops at its first error.
struct Talker {
  void hear(const Blob& bytes, std::size_t piece = SIZE_MAX) {
    unread.insert(unread.end(), bytes.begin(), bytes.end());
    while (error == Errc::ok && greeting.wanted() > 0 && !unread.empty()) {
      const std::size_t size = std::min({piece, unread.size(), greeting.wanted()});
      error = error_of([&] { greeting.feed(Bytes(unread).first(size)); });
      unread.erase(unread.begin(), unread.begin() + size);
    }
    if (greeting.stage() == Greeting::Stage::choosing) greeting.choose(chooses);
  }

  Blob speak() {
    Blob bytes = greeting.take_output();
    for (std::byte& byte : bytes) {
      if (said.size() == flips) byte ^= std::byte{0x10};
      said.push_back(byte);
    }
    return bytes;
  }

  [[nodiscard]] bool agreed() const {
    return error == Errc::ok && greeting.stage() == Greeting::Stage::chosen;
  }

  Greeting greeting;
  bool chooses = true;
  std::size_t flips = SIZE_MAX;  ///< Which of its bytes is damaged on the way.
  Errc error = Errc::ok;
  Blob said;
  Blob unread;
};

class WireGreeting : public testing::Test {
 protected:
  static void talk(Talker& dialer, Talker& listener, std::size_t piece = SIZE_MAX) {
    for (int round = 0; round < 4; ++round) {
      listener.hear(dialer.speak(), piece);
      dialer.hear(listener.speak(), piece);
    }
  }

  Talker dial(const Address& address = sample) { return {Greeting(guest, false, address)}; }
  Talker listen() { return {Greeting(host, false)}; }

  wire::Credentials host = credentials(0);
  wire::Credentials guest = credentials(16);
};

// The test plays the listener, with a session of its own.
TEST_F(WireGreeting, HasItsPinnedBytes) {
  const std::string opening = "53454e4e4954 0400 0000000000000000";
  const std::string guest_name = "e8ef26e28eacd44fca3322a371e98124";
  const std::string host_name = "f9477b91722fe719f946834577e0e8a2";
  const Blob hello = unhex(opening + guest_name + host_name + std::string(32, '0'));
  const Blob challenge = unhex(opening + host_name + guest_name + std::string(96, '0'));
  const Blob details = unhex(
      "0100000000000080 30750000 fda0 0200 03 01 02 01 00000000 00000000000000000000ffff0a000007 c0de 6b76");
  Talker dialer{Greeting(guest, true, sample)};
  tls::Session session(tls::Session::Role::listener, host.secret, challenge);

  Blob said = dialer.speak();
  ASSERT_EQ(hex(Bytes(said).first(hello.size())), hex(hello));
  EXPECT_NE(hex(said).find(squeeze("002d 0002 01 01")), std::string::npos) << "psk_dhe_ke is the only mode";
  EXPECT_NE(hex(said).find(squeeze("ff53 0040") + hex(hello)), std::string::npos);
  Talker listener = listen();
  listener.hear(said);
  EXPECT_EQ(hex(Bytes(listener.speak()).first(challenge.size())), hex(challenge));

  Bytes input = Bytes(said).subspan(hello.size());
  Blob answer = challenge;
  EXPECT_FALSE(session.shake(input, answer));
  dialer.hear(std::exchange(answer, {}));
  input = said = dialer.speak();
  ASSERT_TRUE(session.shake(input, answer) && session.was_claimed(hello));
  Blob room(100);
  const auto next = [&] { return hex(Bytes(room).first(session.open(input, room).value())); };
  EXPECT_EQ(next(), hex(details));
  session.seal(details, answer);
  dialer.hear(answer);
  input = said = dialer.speak();
  EXPECT_EQ(next(), "01");
  EXPECT_TRUE(dialer.agreed() && dialer.greeting.peer_wants_encryption());
}

TEST_F(WireGreeting, KeepsItsSessionIfEitherEndWantsEncryption) {
  for (const int wishes : {0, 1, 2, 3}) {
    Talker dialer{Greeting(guest, (wishes & 1) != 0, sample)};
    Talker listener{Greeting(host, (wishes & 2) != 0)};
    talk(dialer, listener);
    ASSERT_TRUE(dialer.agreed() && listener.agreed());
    for (Talker* end : {&dialer, &listener}) EXPECT_EQ(end->greeting.take_session() != nullptr, wishes != 0);
  }
}

TEST_F(WireGreeting, TakesAShownSecretOnlyIfItIsRightAndOnAUnixSocket) {
  using Path = Greeting::Path;
  const auto agree = [&](Path path, std::size_t flips) {
    Talker dialer{.greeting = Greeting(guest, false, sample, Path::local), .flips = flips};
    Talker listener{Greeting(host, false, path)};
    talk(dialer, listener, 1);
    EXPECT_EQ(hex(Bytes(dialer.said).subspan(8, 8)), "0300000000000000");
    EXPECT_EQ(listener.said.empty(), !listener.agreed());
    return dialer.agreed() && listener.agreed() && listener.greeting.peer_details().name == "kv";
  };
  EXPECT_TRUE(agree(Path::local, SIZE_MAX));
  EXPECT_FALSE(agree(Path::open, SIZE_MAX));
  for (std::size_t at = 48; at < 64; ++at) EXPECT_FALSE(agree(Path::local, at)) << at;
}

TEST_F(WireGreeting, SucceedsInPiecesOfAnySize) {
  guest.details.inventory.assign(wire::Details::max_inventory, std::byte{7});
  guest.details.name.assign(wire::Details::max_name, 'n');
  guest.details.ips.assign(wire::Details::max_ips + 1, ip("fd00::1"));
  for (std::size_t piece = 1; piece <= 100; ++piece) {
    Talker dialer = dial();
    Talker listener = listen();
    talk(dialer, listener, piece);
    ASSERT_TRUE(dialer.agreed() && listener.agreed()) << piece;
    EXPECT_TRUE(dialer.greeting.peer() == host.identity && listener.greeting.peer() == guest.identity);
    EXPECT_TRUE(listener.greeting.peer_details().inventory == guest.details.inventory);
    EXPECT_EQ(listener.greeting.peer_details().ips.size(), wire::Details::max_ips);
    EXPECT_EQ(dialer.greeting.peer_details().peer_timeout_ms, 30000U);
    EXPECT_EQ(dialer.greeting.peer_details().features, host.details.features);
    EXPECT_EQ(listener.greeting.peer_details().name, guest.details.name);
  }
}

TEST_F(WireGreeting, TellsBothEndsOfAConnectionThatIsPassedOver) {
  Talker dialer = dial();
  Talker listener = listen();
  dialer.chooses = listener.chooses = false;
  talk(dialer, listener);
  EXPECT_TRUE(dialer.greeting.stage() == Greeting::Stage::passed_over);
  EXPECT_TRUE(listener.greeting.stage() == Greeting::Stage::passed_over);
}

TEST_F(WireGreeting, FailsIfAnyByteIsChanged) {
  Talker sound_dialer = dial();
  Talker sound_listener = listen();
  talk(sound_dialer, sound_listener);
  for (const bool dialers : {true, false}) {
    for (std::size_t at = 0; at < (dialers ? sound_dialer : sound_listener).said.size(); ++at) {
      Talker dialer = dial();
      Talker listener = listen();
      (dialers ? dialer : listener).flips = at;
      talk(dialer, listener);
      EXPECT_FALSE((dialers ? listener : dialer).agreed()) << at;
    }
  }
}

TEST_F(WireGreeting, CannotBeReplayed) {
  Talker dialer = dial();
  Talker listener = listen();
  talk(dialer, listener);
  Talker second_listener = listen();
  second_listener.hear(dialer.said);
  EXPECT_EQ(second_listener.error, Errc::denied);
  Talker second_dialer = dial();
  second_dialer.hear(listener.said);
  EXPECT_EQ(second_dialer.error, Errc::denied);
}

TEST_F(WireGreeting, NamesWhatIsWrong) {
  const auto outcome = [&](const Address& address) {
    Talker dialer = dial(address);
    Talker listener = listen();
    talk(dialer, listener);
    EXPECT_EQ(listener.agreed(), dialer.error == Errc::ok);
    return dialer.error;
  };
  EXPECT_EQ(outcome({.secret = secret_from(1)}), Errc::unreachable) << "another endpoint's address";
  const Address keyed = Address::keyed_at({ip("10.0.0.7")}, 9);
  guest.key = wire::Key{std::byte{1}};
  EXPECT_EQ(outcome(keyed), Errc::denied) << "the listener takes no key";
  host.accepts_key = true;
  host.key = wire::Key{std::byte{2}};
  EXPECT_EQ(outcome(keyed), Errc::denied) << "another key";
  host.key = guest.key;
  EXPECT_EQ(outcome(keyed), Errc::ok);
  host.secret = secret_from(1);
  EXPECT_EQ(outcome(sample), Errc::denied) << "the right name without its secret";

  Talker refused = dial();
  refused.hear(wire::refusal_when_full());
  EXPECT_EQ(refused.error, Errc::again);
  EXPECT_EQ(hex(wire::refusal_when_full()),
            squeeze("53454e4e4954 0400 0400000000000000") + std::string(160, '0'));

  Talker stranger = listen();
  stranger.hear(unhex("47"));
  EXPECT_EQ(stranger.error, Errc::protocol);
}

TEST_F(WireGreeting, RefusesANameThatIsTooLongOrCouldForgeALogLine) {
  for (const std::string& name : {std::string(wire::Details::max_name + 1, 'n'), std::string("two\nlines")}) {
    guest.details.name = name;
    Talker dialer = dial();
    Talker listener = listen();
    talk(dialer, listener);
    EXPECT_EQ(listener.error, Errc::protocol) << name;
  }
}

TEST_F(WireGreeting, TellsAnotherVersionOurs) {
  Talker dialer = dial();
  Talker listener = listen();
  dialer.flips = 6;
  listener.hear(dialer.speak());
  Blob answer = listener.speak();
  EXPECT_EQ(listener.error, Errc::denied);
  ASSERT_EQ(answer.size(), 96U);
  EXPECT_EQ(hex(answer).substr(0, 64), squeeze("53454e4e4954 0400 0100000000000000") + std::string(32, '0'));
  answer[6] = std::byte{1};
  dialer.hear(answer);
  EXPECT_EQ(dialer.error, Errc::version);
}

TEST_F(WireGreeting, ALaneHasItsPinnedOpening) {
  const Blob opening = wire::stream_opening(secret_from(0));
  const std::string token = "000102030405060708090a0b0c0d0e0f";
  EXPECT_EQ(hex(opening), squeeze("53454e4e4954 0400 0200000000000000") + std::string(64, '0') + token);
  Talker listener = listen();
  listener.hear(opening, 1);
  EXPECT_TRUE(listener.greeting.stage() == Greeting::Stage::stream && listener.speak().empty());
  EXPECT_EQ(hex(listener.greeting.token()), token);
}

// Frames

/// Plays the peer. Frames are written as on a TCP connection, and "ID" is the engine's latest id.
class WireFrames : public testing::Test, public transport::Channel {
 protected:
  WireFrames() { traits_ = {.eager_limit = 16 * KiB}; }

  void SetUp() override {
    side.regions.add(region);
    peer = &side.add_peer(*this);
    expect("08000000 02 02 0000 0000400000000000");
    say("08000000 02 02 0000 0000100000000000");
  }

  std::byte* reserve(std::size_t /*size*/) override { return room_.data(); }
  void commit(wire::Header header, bool /*more*/) override {
    heard_ += hex(bytes_of(header)) + hex(Bytes(room_).first(header.size));
  }
  std::optional<transport::ExposureId> expose(const memory::Buffer& /*buffer*/,
                                              MutableBytes& ticket) override {
    ticket = ticket.first(1);
    ticket[0] = std::byte{0x77};
    return transport::ExposureId{};
  }
  void close() override {}

  void say(std::string frame) {
    if (const std::size_t at = frame.find("ID"); at != std::string::npos) frame.replace(at, 2, id_);
    const Blob bytes = unhex(frame);
    const auto header = load<wire::Header>(bytes.data());
    ASSERT_EQ(header.size, bytes.size() - sizeof header);
    feed(*peer, header.type, header.flags, Bytes(bytes).subspan(sizeof header));
  }

  void expect(const std::string& frames) {
    side.engine.progress();
    std::string wanted = squeeze(frames);
    if (const std::size_t at = wanted.find("ID"); at != std::string::npos && at + 16 <= heard_.size()) {
      wanted.replace(at, 2, id_ = heard_.substr(at, 16));
    }
    EXPECT_EQ(std::exchange(heard_, ""), wanted);
  }

  engine::Request request(std::size_t size, std::uint32_t options = 0) {
    segment_ = {bytes.data(), size};
    return {.peer = peer,
            .segments = {&segment_, 1},
            .size = size,
            .context = this,
            .tag = 0x1122,
            .data = 0x3344,
            .options = options,
            .space = wire::Space::tagged};
  }

  Errc outcome() {
    const auto all = std::exchange(side.completions, {});
    return all.size() == 1 ? all[0].error : Errc::again;
  }

  Blob bytes = Blob(20000, std::byte{0xb0});
  Blob target = Blob(20000);
  memory::Region region{.key = 0x55, .memory = target.data(), .size = 20000, .origin = 0x1000, .rights = 3};
  const std::array<wire::Block, 1> blocks{{{0x55, 0x1002, 2}}};
  FrontEnd side;
  engine::Peer* peer = nullptr;

 private:
  std::array<std::byte, wire::guaranteed_body> room_{};
  iovec segment_{};
  std::string heard_;
  std::string id_;
};

std::string times(std::size_t count, const char* text) {
  std::string all;
  while (count-- > 0) all += text;
  return all;
}

TEST_F(WireFrames, Messages) {
  side.engine.sender().send(request(2));
  expect("0a000000 03 01 0000 2211000000000000 b0b0");
  EXPECT_EQ(outcome(), Errc::ok);
  side.engine.sender().send(request(1, engine::option::has_data | engine::option::on_delivery));
  expect("19000000 03 0d 0000 2211000000000000 4433000000000000 ID b0");
  say("10000000 09 00 0000 ID 0000000000000000");
  EXPECT_EQ(outcome(), Errc::ok);
  side.engine.sender().send(request(7168));
  expect("10000000 04 01 0000 2211000000000000 001c000000000000  001c0000 01 00 0000" + times(7168, "b0"));
  side.engine.goodbye(*peer);
  expect("00000000 0e 00 0000");
}

TEST_F(WireFrames, Rendezvous) {
  side.engine.sender().send(request(20000));
  expect("19000000 05 09 0000 2211000000000000 ID 204e000000000000 77");
  side.engine.operations().cancel(this);
  expect("08000000 0a 00 0000 ID");
  say("18000000 06 00 0000 ID 0900000000000000 0200000000000000");
  expect("12000000 07 00 0000 0900000000000000 0200000000000000 b0b0");
  say("10000000 09 00 0000 ID 0000000000000000");
  EXPECT_EQ(outcome(), Errc::ok);

  side.engine.receiver().receive(request(2));
  say("18000000 05 09 0000 2211000000000000 0900000000000000 0300000000000000");
  expect("18000000 06 00 0000 0900000000000000 ID 0200000000000000");
  say("10000000 07 10 0000 ID 0200000000000000");
  static_cast<transport::Receiver*>(peer)->on_payload(unhex("c1c2"));
  expect("10000000 09 00 0000 0900000000000000 0000000000000000");
  EXPECT_EQ(outcome(), Errc::truncated);
  EXPECT_EQ(hex(Bytes(bytes).first(3)), "c1c2b0");
}

TEST_F(WireFrames, Accesses) {
  const std::string block = "5500000000000000 0210000000000000 0200000000000000";
  side.engine.access().transfer(engine::Direction::write, request(2, engine::option::has_data), blocks);
  expect("32000000 0b 04 0000 ID 4433000000000000 01000000 00000000" + block + "b0b0");
  say("12000000 09 00 0000 ID 0a00000000000000 6e6f");
  EXPECT_EQ(outcome(), Errc::bad_key);
  side.engine.access().transfer(engine::Direction::write, request(20000),
                                std::array{wire::Block{0x55, 0, 20000}});
  expect(
      "31000000 0b 20 0000 ID 4433000000000000 01000000 00000000 5500000000000000 0000000000000000 "
      "204e000000000000 77");
  side.engine.access().transfer(engine::Direction::read, request(2), blocks);
  expect("30000000 0c 00 0000 ID 4433000000000000 01000000 00000100" + block);
  const engine::Request atomic = request(2);
  side.engine.access().atomic(
      atomic, blocks,
      {engine::Operator::masked_swap, engine::Datatype::uint16, atomic.segments, atomic.segments});
  expect("34000000 0d 00 0000 ID 4433000000000000 01000000 12030100" + block + "b0b0 b0b0");

  const std::string access = "0900000000000000 0000000000000000 01000000";
  say("32000000 0b 00 0000" + access + "00000000" + block + "0102");
  expect("10000000 09 00 0000 0900000000000000 0000000000000000");
  say("32000000 0d 00 0000" + access + "02030100" + block + "1010");
  expect("12000000 07 00 0000 0900000000000000 0200000000000000 0102");
  EXPECT_EQ(hex(Bytes(target).first(5)), "0000111200");
  say("30000000 0c 00 0000" + access + "00000100 5500000000000000 0010000000000000 204e000000000000");
  expect("11000000 08 00 0000 0900000000000000 ID 77");
}

TEST_F(WireFrames, Credit) {
  say("08000000 02 01 0000 0000000000000000");
  expect("08000000 02 02 0000 0000400000000000");
  say("10000000 04 00 0000 0000000000000000 01ff7f0000000000");
  ASSERT_TRUE(peer->failure()) << "one byte more than the credit, with the charge of 256 for a message";
  EXPECT_EQ(peer->failure()->code(), Errc::protocol);
}

template <typename Enumeration>
bool count_from_zero(std::initializer_list<Enumeration> values) {
  return std::ranges::all_of(values, [next = 0](Enumeration value) mutable { return int(value) == next++; });
}

TEST(WireNumbers, NeverChange) {
  using enum engine::Datatype;
  EXPECT_TRUE(count_from_zero({int8, uint8, int16, uint16, int32, uint32, int64, uint64, float32, float64,
                               complex64, complex128, long_double, long_double_complex, int128, uint128}));
  using enum engine::Operator;
  EXPECT_TRUE(count_from_zero({min, max, sum, product, logical_or, logical_and, bit_or, bit_and, logical_xor,
                               bit_xor, read, write, swap_if_equal, swap_if_not_equal, swap_if_at_most,
                               swap_if_less, swap_if_at_least, swap_if_greater, masked_swap}));
  using enum Errc;
  EXPECT_TRUE(count_from_zero({ok,          again,      invalid_argument, truncated, canceled, no_message,
                               unreachable, peer_lost,  protocol,         version,   bad_key,  out_of_range,
                               denied,      key_in_use, too_large,        exhausted, device,   unsupported,
                               timed_out,   system,     address_in_use}));
  using enum wire::Space;
  EXPECT_TRUE(count_from_zero({untagged, tagged, notification, collective}));
}

// Shared memory

TEST(WireSharedMemory, HasItsPinnedLayout) {
  using namespace transport::shm;
  EXPECT_EQ(
      std::vector({offsetof(Control, slots_read), offsetof(Control, bytes_read), offsetof(Control, attention),
                   offsetof(Control, expectant), offsetof(Control, copier), offsetof(Copier, thread),
                   offsetof(Copier, remote), offsetof(Control, grants), sizeof(Grant),
                   offsetof(Control, recalls), offsetof(Doorbell, asleep), offsetof(Doorbell, words)}),
      std::vector<std::size_t>({0, 8, 128, 132, 256, 8, 16, 384, 64, 4480, 128, 256}));
  EXPECT_EQ(offsetof(Control, invitation), 136U);
  EXPECT_EQ(offsetof(Control, loans_wanted), 144U);
  EXPECT_EQ(offsetof(Control, visits), 4608U);
  EXPECT_EQ(offsetof(Control, loan), 5888U);
  EXPECT_EQ(static_cast<int>(moved), 128);
  EXPECT_EQ(static_cast<int>(lent), 129);
  EXPECT_EQ(static_cast<int>(streamed_message), 130);
  EXPECT_TRUE(count_from_zero({Attention::cold, Attention::wary}));

  constexpr Geometry geometry{64, 32 * KiB};
  alignas(page) static std::array<std::byte, 8192 + 8192 + 32 * KiB> memory{};
  ASSERT_EQ(geometry.size(), memory.size());
  Writer writer(memory.data(), geometry);
  for (const std::uint32_t size : {120, 121, 121}) {
    std::memset(writer.reserve(size), static_cast<int>(size), size);
    writer.commit({size, wire::Type::message, 1});
  }
  const auto at = [](std::size_t offset, std::size_t size) {
    return hex(Bytes(memory).subspan(offset, size));
  };
  EXPECT_EQ(at(6144, 128), squeeze("78000000 03 01 0100" + times(120, "78")));
  EXPECT_EQ(at(6144 + 397 % 64 * 128, 8), squeeze("79000000 03 01 0200"));
  EXPECT_EQ(at(14336, 129), times(7, "00") + times(121, "79") + "00");
}

}  // namespace
}  // namespace sennit::sim
