#include "wire/address.hpp"

#include <sodium.h>

#include <algorithm>
#include <bit>

#include "base/error.hpp"
#include "base/text.hpp"

namespace sennit::wire {
namespace {

struct Layout {
  std::uint8_t version;
  std::uint8_t flags;
  std::uint16_t port;
  Secret secret;
  std::uint8_t count;
  std::uint8_t v6;  ///< Bit n: address n takes 16 bytes, not 4.
  std::array<std::byte, 34> ips;
};
static_assert(sizeof(Layout) == Address::size);

constexpr std::uint8_t keyed_flag = 1;
constexpr int base64 = sodium_base64_VARIANT_URLSAFE_NO_PADDING;

const unsigned char* octets(const std::byte* bytes) { return reinterpret_cast<const unsigned char*>(bytes); }
unsigned char* octets(std::byte* bytes) { return reinterpret_cast<unsigned char*>(bytes); }

[[noreturn]] void reject() {
  fail(Errc::invalid_argument,
       "this is not a Sennit address. Pass the whole address that the peer reported.");
}

}  // namespace

void fill_random(MutableBytes bytes) {
  if (sodium_init() < 0) fail(Errc::system, "cannot start libsodium");
  randombytes_buf(bytes.data(), bytes.size());
}

Identity Identity::of(const Secret& secret) {
  Identity identity;
  crypto_generichash(octets(identity.bytes.data()), identity.bytes.size(), octets(secret.data()),
                     secret.size(), nullptr, 0);
  return identity;
}

std::string Identity::text() const {
  std::array<char, 2 * sizeof bytes + 1> hex{};
  return sodium_bin2hex(hex.data(), hex.size(), octets(bytes.data()), bytes.size());
}

Address Address::keyed_at(std::vector<Ip> ips, std::uint16_t port) {
  return {.keyed = true, .port = port, .ips = std::move(ips)};
}

Address::Encoded Address::encode() const {
  Layout layout{version, keyed ? keyed_flag : std::uint8_t{0}, port, secret};
  std::size_t used = 0;
  for (const Ip& ip : ips) {
    const Bytes bytes = ip.bytes();
    if (used + bytes.size() > layout.ips.size()) continue;
    std::ranges::copy(bytes, layout.ips.begin() + used);
    used += bytes.size();
    if (!ip.is_v4()) layout.v6 |= 1U << layout.count;
    ++layout.count;
  }
  return std::bit_cast<Encoded>(layout);
}

Address Address::decode(Bytes bytes) {
  if (bytes.empty() || bytes[0] == std::byte{0}) reject();
  if (bytes[0] != std::byte{version}) {
    fail(Errc::version,
         "this address has format version {}, and this Sennit reads version {}. Run the same "
         "release at both ends, and pass the address unchanged.",
         std::to_integer<int>(bytes[0]), version);
  }
  if (bytes.size() != size) reject();
  const auto layout = load<Layout>(bytes.data());
  if ((layout.flags & ~keyed_flag) != 0 || layout.count > 8) reject();
  Address address{layout.flags == keyed_flag, layout.secret, layout.port};
  Bytes left = layout.ips;
  for (unsigned i = 0; i < layout.count; ++i) {
    const std::size_t length = (layout.v6 >> i & 1) != 0 ? 16 : 4;
    if (length > left.size()) reject();
    address.ips.push_back(Ip::from(left.first(length)));
    left = left.subspan(length);
  }
  if (address.keyed && (address.ips.empty() || address.secret != Secret{})) reject();
  return address;
}

std::string Address::text() const {
  if (keyed) return SocketAddress{ips.front(), port}.text();
  const Encoded encoded = encode();
  std::size_t length = size;
  while (encoded[length - 1] == std::byte{0}) --length;
  // The last byte is the length, so that text which was cut short is noticed.
  std::vector<std::byte> bytes(encoded.begin(), encoded.begin() + length);
  bytes.push_back(static_cast<std::byte>(length));
  std::array<char, sodium_base64_ENCODED_LEN(size + 1, base64)> digits{};
  return std::string(scheme) +
         sodium_bin2base64(digits.data(), digits.size(), octets(bytes.data()), bytes.size(), base64);
}

Address Address::parse(std::string_view text) {
  text = trim(text);
  if (!text.starts_with(scheme)) reject();
  text.remove_prefix(scheme.size());
  std::array<std::byte, 4 * size> bytes{};
  std::size_t length = 0;
  if (sodium_base642bin(octets(bytes.data()), bytes.size(), text.data(), text.size(), nullptr, &length,
                        nullptr, base64) != 0 ||
      length < 2 || std::to_integer<std::size_t>(bytes[length - 1]) != length - 1) {
    reject();
  }
  bytes[--length] = std::byte{0};
  return decode(Bytes(bytes).first(std::max(length, size)));
}

}  // namespace sennit::wire
