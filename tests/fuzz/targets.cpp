// One libFuzzer program for all of Sennit's decoders; SENNIT_FUZZ names the one to feed.
// A decoder may throw Error. Any other exception, and anything that a sanitizer sees, is a fault.
#include "capi/handle.hpp"
#include "input.hpp"
#include "wireup/key_file.hpp"

namespace sennit::fuzz {
namespace {

void address(Input input) {
  const bool as_text = input.number() % 2 == 0;
  const auto read = as_text ? wire::Address::parse(input.text()) : wire::Address::decode(input.rest());
  const wire::Address::Encoded bytes = read.encode();
  const std::string text = read.text();
  const auto again = read.keyed ? wire::Address::decode(bytes) : wire::Address::parse(text);
  require(again.ips == read.ips && again.encode() == bytes, "an address changed on its way through text");
}

void key_file(Input input) { wireup::parse_key(input.text(), "the file"); }

void handle(Input input) {
  const Bytes bytes = input.rest();
  require(std::ranges::equal(bytes_of(capi::Handle::read(bytes)), bytes), "a handle changed as it was read");
}

void settings(Input input) {
  const auto table = setting_table();
  const std::size_t choice = input.number() % (table.size() + 1);
  Settings read;
  if (choice == table.size()) return read.set(input.text(), "1");
  read.set(table[choice].name, input.text());
  table[choice].show(read);
}

void feed(wire::Greeting& greeting, Bytes bytes, std::size_t piece) {
  for (Input input(bytes); !input.empty() && greeting.wanted() > 0;) {
    require(greeting.wanted() <= 4 * KiB, "a greeting wants too many bytes");
    greeting.feed(input.take(std::min(piece, greeting.wanted())));
  }
}

/// A stranger at either end, or a dialer that knows the secret and says whatever it likes.
void greeting(Input input) {
  using Stage = wire::Greeting::Stage;
  const std::uint8_t role = input.number() % 4;
  const std::size_t piece = 1 + input.number();
  const wire::Address target{.secret = {std::byte{1}}};
  const wire::Credentials host{target.secret, wire::Identity::of(target.secret), wire::Key{}, true};
  const wire::Credentials guest;
  wire::Greeting listener(host, false);
  wire::Greeting dialer(guest, false, target);
  Blob said = dialer.take_output();
  if (role < 3) {
    if (role == 2) feed(listener, said, piece);
    wire::Greeting& own = role == 0 ? dialer : listener;
    feed(own, input.rest(), piece);
    return require(own.stage() < Stage::details || own.stage() == Stage::stream, "a stranger was let in");
  }
  constexpr std::size_t hello_size = 64;
  constexpr std::size_t challenge_size = 96;
  said.resize(hello_size);
  tls::Session session(tls::Session::Role::dialer, target.secret, said);
  Bytes heard;
  session.shake(heard, said);
  feed(listener, std::exchange(said, {}), piece);
  const Blob answer = listener.take_output();
  heard = Bytes(answer).subspan(challenge_size);
  require(session.shake(heard, said), "the secret did not let its holder in");
  for (Bytes message; !(message = input.take(1 + input.number<std::uint16_t>())).empty();)
    session.seal(message, said);
  feed(listener, said, piece);
}

using Target = void (*)(Input);

Target target_in_use = nullptr;

Target chosen_target() {
  constexpr std::pair<std::string_view, Target> targets[] = {
      {"frames", frames},   {"lanes", lanes},       {"shm_setup", shm_setup}, {"attach", attach},
      {"ticket", ticket},   {"tcp", tcp},           {"ring", ring},           {"greeting", greeting},
      {"address", address}, {"key_file", key_file}, {"handle", handle},       {"settings", settings},
      {"nic", nic}};
  const char* name = std::getenv("SENNIT_FUZZ");
  for (const auto& [known, target] : targets) {
    if (name != nullptr && known == name) return target;
  }
  std::fputs("Set SENNIT_FUZZ to one of:", stderr);
  for (const auto& target : targets) std::fprintf(stderr, " %s", target.first.data());
  std::fputs("\n", stderr);
  std::exit(2);
}

}  // namespace
}  // namespace sennit::fuzz

// A receive of any size asks for as much memory as the peer announces. Like a small host, we refuse the large
// requests. One that is not prepared for that, as a `new` that throws, still counts as a fault.
// NOLINTNEXTLINE(bugprone-reserved-identifier,readability-identifier-naming): the sanitizer's name for it.
extern "C" const char* __asan_default_options() {
  return "allocator_may_return_null=1:max_allocation_size_mb=64";
}

// An exit from here, unlike one during an input, leaves no file of a crash.
extern "C" int LLVMFuzzerInitialize(int* /*count*/, char*** /*arguments*/) {
  sennit::fuzz::target_in_use = sennit::fuzz::chosen_target();
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  try {
    sennit::fuzz::target_in_use(sennit::fuzz::Input(std::as_bytes(std::span(data, size))));
  } catch (const sennit::Error& error) {
    sennit::fuzz::require(*error.what() != 0, "an error has no text");
  }
  return 0;
}
