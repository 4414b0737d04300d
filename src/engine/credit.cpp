// Credit bounds what a receiver holds for messages that nobody has asked for. A sender that runs out asks
// for more, and if there is none it sends offers, whose bytes stay with it. The link is always drained.
#include <algorithm>

#include "engine/engine.hpp"

namespace sennit::engine {
namespace {

constexpr std::size_t first_window_pool = 64 * MiB;
constexpr std::size_t growth_pool = 96 * MiB;
constexpr std::size_t least_window = 32 * KiB;
constexpr std::size_t ample_window = MiB;
constexpr std::size_t most_window = 64 * MiB;

}  // namespace

void Engine::welcome(Peer& peer) {
  const std::size_t left = first_window_pool - std::min(first_window_pool, first_windows_);
  peer.window_ = peer.returnable_ = std::max(least_window, left / 16);
  first_windows_ += peer.window_;
  // The peer's own welcome answers a request that we need not send.
  peer.credit_state_ = Peer::Credit::requested;
  grant(peer, wire::flag::credit_answer);
  wake(peer);
}

/// The messages of a peer that has ended stay to be received, and keep their part of its window until then.
void Engine::reclaim_window(Peer& peer) {
  const std::size_t idle = std::exchange(peer.granted_, 0) + std::exchange(peer.returnable_, 0);
  const std::size_t freed = peer.unused() ? peer.window_ : std::min(idle, peer.window_);
  const std::size_t grown = std::min(freed, peer.grown_);
  grown_windows_ -= grown;
  first_windows_ -= freed - grown;
  peer.grown_ -= grown;
  peer.window_ -= freed;
}

void Engine::widen(Peer& peer, std::size_t pool) {
  const std::size_t growth =
      std::min({peer.window_, most_window - peer.window_, pool - std::min(pool, grown_windows_)});
  grown_windows_ += growth;
  peer.grown_ += growth;
  peer.window_ += growth;
  peer.returnable_ += growth;
}

/// A small window that never runs out still costs a busy peer a frame of credit for every few messages.
[[gnu::noinline]] void Engine::return_credit(Peer& peer) {
  const std::size_t charged = peer.statistics_.messages_received * wire::message_overhead;
  if (peer.window_ < ample_window && charged / 64 >= peer.window_ && peer.state_ == Peer::State::connected)
    widen(peer, growth_pool);
  grant(peer, 0);
}

[[gnu::noinline]] void Engine::grant(Peer& peer, std::uint8_t flags) {
  if (peer.state_ == Peer::State::ended) return reclaim_window(peer);
  const std::uint64_t amount = std::exchange(peer.returnable_, 0);
  peer.granted_ += amount;
  reply(peer, {0, wire::Type::credit, flags}, bytes_of(amount));
}

/// For a send that lacks credit: whether it may go as an offer, or is held until the peer has answered.
Engine::Started Engine::seek_credit(Peer& peer) {
  if (peer.credit_state_ == Peer::Credit::refused) return Started::yes;
  if (peer.credit_state_ == Peer::Credit::normal) {
    peer.credit_state_ = Peer::Credit::requested;
    reply(peer, {0, wire::Type::credit, wire::flag::credit_request}, bytes_of(std::uint64_t{0}));
  }
  return Started::held;
}

void Engine::on_credit(Peer& peer, Header header, wire::Reader body) {
  const auto amount = body.take<std::uint64_t>();
  if ((header.flags & wire::flag::credit_request) != 0) {
    // A window never shrinks, so a crowd that sends a burst and falls silent must not get the whole pool.
    const std::size_t pool =
        peer.statistics_.bytes_received / 16 >= peer.window_ ? growth_pool : growth_pool / 2;
    widen(peer, pool);
    return grant(peer, wire::flag::credit_answer);
  }
  if (amount > most_window - peer.credit_) fail(Errc::protocol, "it granted more credit than there can be");
  peer.credit_ += amount;
  if ((header.flags & wire::flag::credit_answer) != 0 || peer.credit_state_ == Peer::Credit::refused) {
    peer.credit_state_ = amount == 0 ? Peer::Credit::refused : Peer::Credit::normal;
  }
  if (!peer.backlog_.empty()) wake(peer);
}

}  // namespace sennit::engine
