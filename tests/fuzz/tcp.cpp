// The TCP link on socket pairs, whose other ends the input plays.
#include "end.hpp"
#include "os/socket.hpp"
#include "tls/pair.hpp"
#include "transport/tcp/lanes.hpp"
#include "transport/tcp/tcp_link.hpp"

namespace sennit::fuzz {
namespace {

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

bool starts_with(const Blob& whole, const Blob& start) {
  return start.empty() ||
         (start.size() <= whole.size() && std::memcmp(start.data(), whole.data(), start.size()) == 0);
}

/// The peer's end of one stream.
struct FarStream {
  void say(Bytes bytes, bool damages = false) const {
    Blob out;
    for (Input left(bytes); !left.empty();)
      session ? static_cast<void>(session->seal(left.take(tls::max_plaintext), out))
              : append(out, left.rest());
    if (damages && session && !out.empty()) out[out.size() / 2] ^= std::byte{1};
    os::send_bytes(socket.get(), out);
  }

  [[nodiscard]] Blob arrived() const {
    Blob bytes(4 * KiB);
    bytes.resize(std::max<ssize_t>(0, os::receive_bytes(socket.get(), bytes)));
    return bytes;
  }

  void shake() const {
    const Blob bytes = arrived();
    Bytes input = bytes;
    Blob out;
    session->shake(input, out);
    os::send_bytes(socket.get(), out);
  }

  os::Descriptor socket;
  std::unique_ptr<tls::Session> session;
};

constexpr std::size_t lane_count = 2;

wire::Header private_header(std::uint8_t type, std::uint32_t size, std::size_t number) {
  return {size, static_cast<wire::Type>(type), static_cast<std::uint8_t>(number)};
}

/// Dials the listener's link, and then its lanes, which come first in the result.
std::vector<FarStream> connect_with_lanes(End& end, bool encrypted) {
  auto [ours, theirs] = socket_pair();
  FarStream main{std::move(theirs)};
  transport::Connection connection{.socket = std::move(ours)};
  if (encrypted) {
    test::SessionPair pair;
    main.session = std::move(pair.dialer);
    connection.session = std::move(pair.listener);
  }
  end.link->adopt(std::move(connection));
  main.say(bytes_of(private_header(128, 0, lane_count)));
  end.settle();
  const Blob bytes = main.arrived();
  Blob frame = bytes;
  if (Bytes records = bytes; encrypted) main.session->open(records, frame);
  Input invitation(Bytes(frame).subspan(sizeof(wire::Header)));

  std::vector<FarStream> streams;
  while (streams.size() < lane_count) {
    const auto pass = invitation.number<transport::tcp::Lanes::Pass>();
    auto [near, far] = socket_pair();
    FarStream& lane = streams.emplace_back(FarStream{std::move(far)});
    end.link->adopt_stream(pass.token, std::move(near));
    if (!encrypted) continue;
    lane.session = std::make_unique<tls::Session>(tls::Session::Role::dialer, pass.key, pass.token);
    for (int flight = 0; flight < 2; ++flight) {
      lane.shake();
      end.settle();
    }
  }
  require(end.channel->traits().reason.find("2 streams") != std::string::npos, "the lanes were not made");
  streams.push_back(std::move(main));
  return streams;
}

/// What the link delivers. If it encrypts, the step of that number is damaged on the way.
Blob play_lanes(Input input, bool encrypted, std::size_t damaged_step) {
  End end(transport::make_tcp_link);
  std::vector<FarStream> streams = connect_with_lanes(end, encrypted);
  // All of it fits in a socket.
  for (std::size_t step = 0, total = 0; step < 48 && total < 64 * KiB && !input.empty(); ++step) {
    const std::uint8_t action = input.number();
    const std::size_t stream = action % streams.size();
    const Blob bytes = input.stretch();
    total += bytes.size();
    if (stream < lane_count && action < 192) {
      streams.back().say(bytes_of(private_header(131, sizeof(std::uint32_t), stream)));
      streams.back().say(bytes_of(static_cast<std::uint32_t>(bytes.size())));
    }
    streams[stream].say(bytes, step == damaged_step);
    if (action % 2 == 0) end.settle();
  }
  streams.clear();
  end.settle();
  require(end.closed, "the end of the streams was not reported");
  return end.heard;
}

}  // namespace

void tcp(Input input) {
  std::uint32_t cuts = input.number<std::uint32_t>();
  Blob stream;
  while (!input.empty() && stream.size() < 256 * KiB) append(stream, input.stretch());
  auto [near, far] = socket_pair();
  End end(transport::make_tcp_link);
  end.link->adopt({.socket = std::move(near), .local = true, .dialled = cuts % 2 == 0});
  for (Bytes left = stream; !left.empty() && !end.closed; cuts = cuts * 69069 + 1) {
    const std::size_t piece = 1 + (cuts >> 8) % (std::size_t{1} << (cuts >> 28));
    left = left.subspan(
        std::max<ssize_t>(0, os::send_bytes(far.get(), left.first(std::min(piece, left.size())))));
    end.link->poll();
  }
  far.reset();
  end.settle();
  require(end.closed, "the end of the stream was not reported");
  const Blob meaning = parse_whole(Input(stream), end.max_body);
  require(starts_with(end.heard, meaning), "the stream was read wrongly");
}

void lanes(Input input) {
  const std::size_t damaged_step = input.number();
  const Blob clear = play_lanes(input, false, damaged_step);
  const Blob decrypted = play_lanes(input, true, damaged_step);
  require(damaged_step < 48 ? starts_with(clear, decrypted) : clear == decrypted,
          "encryption changed what was delivered");
}

}  // namespace sennit::fuzz
