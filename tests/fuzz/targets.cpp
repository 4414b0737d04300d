// One libFuzzer program for all of Sennit's decoders; SENNIT_FUZZ names the one to feed.
// A decoder may throw Error. Any other exception, and anything that a sanitizer sees, is a fault.
#include <sodium.h>
#include <sys/socket.h>

#include "capi/handle.hpp"
#include "input.hpp"
#include "os/socket.hpp"
#include "transport/shm/ring.hpp"
#include "transport/tcp/tcp_link.hpp"
#include "wireup/key_file.hpp"

namespace sennit::fuzz {
namespace {

using Blob = std::vector<std::byte>;

void append(Blob& to, Bytes bytes) { to.insert(to.end(), bytes.begin(), bytes.end()); }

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

/// A stranger at either end, or a dialer that knows the secret and signs whatever details it likes.
void greeting(Input input) {
  const std::uint8_t role = input.number() % 4;
  const std::size_t piece = 1 + input.number();
  const wire::Address target{.secret = {std::byte{1}}};
  const wire::Credentials host{target.secret, wire::Identity::of(target.secret), wire::Key{}, true};
  const wire::Credentials guest;
  wire::Greeting listener(host);
  wire::Greeting dialer(guest, target);
  Blob transcript = dialer.take_output();
  if (role >= 2) feed(listener, transcript, piece);
  if (role < 3) {
    wire::Greeting& own = role == 0 ? dialer : listener;
    feed(own, input.rest(), piece);
    using Stage = wire::Greeting::Stage;
    const Stage stage = own.stage();
    return require(stage != Stage::choosing && stage != Stage::choice && stage != Stage::chosen,
                   "a stranger was let in");
  }
  append(transcript, listener.take_output());
  const std::size_t said = transcript.size();
  append(transcript, input.rest());
  std::array<unsigned char, crypto_auth_KEYBYTES> key{1};
  std::array<unsigned char, crypto_auth_BYTES> proof{};
  crypto_auth(proof.data(), reinterpret_cast<const unsigned char*>(transcript.data()), transcript.size(),
              key.data());
  append(transcript, bytes_of(proof));
  feed(listener, Bytes(transcript).subspan(said), piece);
}

/// The peer overwrites any word of a ring at any time. Both sides must stay inside its memory.
void ring(Input input) {
  using namespace transport::shm;
  constexpr Geometry geometry{64, 32 * KiB};
  struct alignas(page) Page {
    std::array<std::byte, page> bytes;
  };
  std::vector<Page> pages(geometry.size() / page);
  auto* memory = reinterpret_cast<std::byte*>(pages.data());
  const auto check = [&](const std::byte* body, std::size_t size) {
    require(body >= memory + Geometry::slots_offset && body + size <= memory + geometry.size(),
            "a body is outside its ring");
  };
  Reader reader(memory, geometry);
  Writer writer(memory, geometry);
  for (std::uint16_t taken = 0; !input.empty();) {
    wire::Header header{input.number<std::uint32_t>(), wire::Type::message, 0,
                        static_cast<std::uint16_t>(taken + 1)};
    switch (const std::uint8_t action = input.number(); action % 4) {
      case 0:
        store(memory + Geometry::slots_offset + taken * Geometry::stride % geometry.slots * sizeof(Slot),
              header);
        break;
      case 1:
        (action < 128 ? writer.control().slots_read : writer.control().bytes_read) =
            input.number<std::uint64_t>();
        break;
      case 2:
        header.size %= geometry.max_body() + 1;
        if (const std::byte* body = writer.reserve(header.size)) {
          check(body, header.size);
          writer.commit(header);
        }
        break;
      default:
        if (!reader.peek(header)) break;
        const std::byte* body = reader.take(header);
        if (body == nullptr) return;
        check(body, header.size);
        reader.release();
        ++taken;
    }
  }
}

/// The TCP link on a socket pair. It writes down what it is given, in the order given.
class Listener final : public transport::Host, transport::Receiver {
 public:
  [[nodiscard]] const Settings& settings() const override { return settings_; }
  os::Poller& poller() override { return poller_; }
  void poll_soon() override {}
  void on_channel(std::uint64_t /*serial*/, transport::Channel& channel) override {
    channel.attach(*this);
    max_body = channel.traits().max_body;
  }
  void on_declined(transport::Connection /*connection*/) override {}
  void on_failed(std::uint64_t /*serial*/, const Error& /*reason*/) override {}

  Blob heard;
  std::size_t max_body = 0;
  bool closed = false;

 private:
  void on_frame(wire::Header header, const std::byte* body) override {
    require(header.size <= max_body, "a frame over the limit was delivered");
    append(heard, bytes_of(header.type));
    append(heard, {body, header.size});
  }
  void on_payload(Bytes bytes) override { append(heard, bytes); }
  memory::Segments landing(std::span<iovec> room, std::size_t limit) override {
    landing_ = Blob(std::min<std::size_t>(limit, heard.size() % 5 * 9000));
    room[0] = {landing_.data(), landing_.size()};
    return room.first(landing_.empty() ? 0 : 1);
  }
  void on_landed(std::size_t size) override { append(heard, Bytes(landing_).first(size)); }
  void on_pulled(transport::PullId /*pull*/, bool /*succeeded*/) override {}
  void on_closed(const Error& /*reason*/) override {
    require(!std::exchange(closed, true), "a channel ended twice");
  }

  Settings settings_;
  os::Poller poller_;
  Blob landing_;
};

/// What the stream means, read in one piece, as far as the first frame that belongs to the link.
Blob parse_whole(Input stream, std::size_t max_body) {
  Blob meaning;
  for (Bytes head; (head = stream.take(sizeof(wire::Header))).size() == sizeof(wire::Header);) {
    const auto header = load<wire::Header>(head.data());
    const Bytes body = stream.take(header.size);
    if (header.type != wire::Type::payload) {
      if (header.type >= wire::Type::first_private || header.size > max_body || body.size() < header.size)
        break;
      append(meaning, bytes_of(header.type));
    }
    append(meaning, body);
  }
  return meaning;
}

void tcp(Input input) {
  std::uint32_t cuts = input.number<std::uint32_t>();
  // Runs of filler let a short input hold large frames.
  Blob stream;
  while (!input.empty() && stream.size() < 256 * KiB) {
    append(stream, input.take(input.number() % 32));
    if (input.number() % 4 == 0)
      stream.resize(stream.size() + input.number<std::uint16_t>(), std::byte{0x5a});
  }
  std::array<int, 2> pair{};
  require(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, pair.data()) == 0, "no socket pair");
  os::Descriptor far = os::Descriptor::try_open([&] { return pair[0]; });
  Listener listener;
  const auto link = transport::make_tcp_link(listener);
  link->adopt(
      {.socket = os::Descriptor::try_open([&] { return pair[1]; }), .local = true, .dialled = cuts % 2 == 0});
  for (Bytes left = stream; !left.empty() && !listener.closed; cuts = cuts * 69069 + 1) {
    const std::size_t piece = 1 + (cuts >> 8) % (std::size_t{1} << (cuts >> 28));
    left = left.subspan(
        std::max<ssize_t>(0, os::send_bytes(far.get(), left.first(std::min(piece, left.size())))));
    link->poll();
  }
  far.reset();
  for (int polls = 0; polls < 1000 && !listener.closed; ++polls) link->poll();
  require(listener.closed, "the end of the stream was not reported");
  const Blob meaning = parse_whole(Input(stream), listener.max_body);
  require(meaning.size() <= listener.heard.size() &&
              (meaning.empty() || std::memcmp(meaning.data(), listener.heard.data(), meaning.size()) == 0),
          "the stream was read wrongly");
}

using Target = void (*)(Input);

Target target_in_use = nullptr;

Target chosen_target() {
  constexpr std::pair<std::string_view, Target> targets[] = {
      {"frames", frames},   {"tcp", tcp},           {"ring", ring},     {"greeting", greeting},
      {"address", address}, {"key_file", key_file}, {"handle", handle}, {"settings", settings}};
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
