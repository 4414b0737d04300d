#include "capi/names.hpp"

#include "base/text.hpp"

namespace sennit::capi {
namespace {

struct HostAndPort {
  std::string host;
  std::uint16_t port;
};

std::optional<HostAndPort> split(std::string_view text) {
  text = trim(text);
  const std::size_t colon = text.rfind(':');
  std::string_view host = colon == std::string_view::npos ? "" : text.substr(0, colon);
  if (host.starts_with('[') && host.ends_with(']')) host = host.substr(1, host.size() - 2);
  const auto port = parse_count(colon == std::string_view::npos ? text : text.substr(colon + 1));
  if (!port || *port > UINT16_MAX) return std::nullopt;
  return HostAndPort{std::string(host), static_cast<std::uint16_t>(*port)};
}

}  // namespace

wireup::Chosen parse_listening_address(std::string_view text, const Settings& settings) {
  const auto parts = split(text);
  if (!parts)
    fail(Errc::invalid_argument, "cannot listen on '{}'. Give PORT or HOST:PORT, such as 7000.", text);
  return {
      parts->host.empty() ? std::vector{Ip{}} : wireup::listening_ips(parts->host, settings.connect_timeout),
      parts->port};
}

wireup::Target parse_peer_address(std::string_view text) {
  const auto parts = split(text);
  if (parts && !parts->host.empty() && parts->port != 0 &&
      parts->host.find_first_of(" /") == std::string::npos) {
    if (const auto ip = Ip::parse(parts->host)) return {wire::Address::keyed_at({*ip}, parts->port)};
    return {wire::Address::keyed_at({}, parts->port), parts->host};
  }
  if (trim(text).starts_with(wire::Address::scheme)) return {wire::Address::parse(text)};
  fail(Errc::invalid_argument,
       "'{}' is not an address. Give an endpoint's address, which starts with 'sennit:', or HOST:PORT.",
       text.substr(0, 100));
}

}  // namespace sennit::capi
