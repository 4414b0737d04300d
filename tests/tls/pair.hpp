// Two ends of a TLS connection that have shaken hands in memory.
#pragma once

#include <array>
#include <utility>

#include "tls/session.hpp"

namespace sennit::test {

struct SessionPair {
  using Role = tls::Session::Role;
  static constexpr std::array<std::byte, 16> key{std::byte{1}};

  explicit SessionPair(Bytes listeners_key = key)
      : listener(std::make_unique<tls::Session>(Role::listener, listeners_key, bytes_of('l'))) {
    tls::Output flight;
    for (tls::Session* end : {dialer.get(), listener.get(), dialer.get(), listener.get()}) {
      const tls::Output heard = std::exchange(flight, {});
      Bytes input = heard;
      end->shake(input, flight);
    }
  }

  std::unique_ptr<tls::Session> dialer = std::make_unique<tls::Session>(Role::dialer, key, bytes_of('d'));
  std::unique_ptr<tls::Session> listener;
};

}  // namespace sennit::test
