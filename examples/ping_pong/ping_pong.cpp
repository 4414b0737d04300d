// Bounces a counter between two processes.
//
//   ping_pong            prints its address, and answers
//   ping_pong ADDRESS    sends, on this host or another
#include <array>
#include <iostream>
#include <sennit/sennit.hpp>

namespace {

using namespace std::chrono_literals;

constexpr std::uint64_t rounds = 10'000;
constexpr std::uint64_t tag = 7;

void answer(const sennit::Endpoint& endpoint) {
  std::cout << endpoint.address() << '\n' << std::flush;
  std::array<std::uint64_t, 1> counter{};
  const sennit::Peer peer = endpoint.recv(counter, {tag}).wait().value().source;
  for (;;) {
    ++counter[0];
    peer.send(counter, tag).wait().value();
    if (counter[0] == rounds) return;
    // Unlike a receive from any peer, this one fails if that peer dies.
    peer.recv(counter, {tag}).wait().value();
  }
}

void ask(const sennit::Endpoint& endpoint, const char* address) {
  const sennit::Peer peer = endpoint.connect(address).value();
  std::array<std::uint64_t, 1> counter{};
  const auto start = std::chrono::steady_clock::now();
  for (std::uint64_t round = 0; round < rounds; ++round) {
    peer.send(counter, tag).wait().value();
    peer.recv(counter, {tag}).wait(30s).value();
  }
  const std::chrono::duration<double, std::micro> time = std::chrono::steady_clock::now() - start;
  std::cout << counter[0] << " round trips over " << peer.path().link << ", " << time.count() / rounds
            << " us each\n";
}

}  // namespace

int main(int count, char** arguments) {
  // Calls return a Result, which can be tested. Its value() throws the error instead.
  try {
    const sennit::Endpoint endpoint = sennit::Endpoint::open().value();
    count > 1 ? ask(endpoint, arguments[1]) : answer(endpoint);
  } catch (const std::exception& error) {
    std::cerr << "ping_pong: " << error.what() << '\n';
    return 1;
  }
}
