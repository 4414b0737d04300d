#include "engine/credit.hpp"

#include <algorithm>

#include "engine/peer.hpp"

namespace sennit::engine {
namespace {

constexpr std::size_t first_window_budget = 64 * MiB;
constexpr std::size_t growth_budget = 96 * MiB;
constexpr std::size_t least_window = 32 * KiB;
constexpr std::size_t ample_window = MiB;
constexpr std::size_t most_window = 64 * MiB;

}  // namespace

void SendCredit::on_grant(std::uint64_t amount, bool answers_request) {
  if (amount > most_window - balance_) fail(Errc::protocol, "it granted more credit than there can be");
  balance_ += amount;
  if (answers_request || refused()) state_ = amount == 0 ? State::refused : State::normal;
}

std::size_t CreditWindow::grant() {
  settle();
  granted_ += returnable_;
  assert(granted_ <= size_);
  return std::exchange(returnable_, 0);
}

void CreditWindow::widen(Share share) {
  settle();
  size_ += share.first + share.grown;
  returnable_ += share.first + share.grown;
  grown_ += share.grown;
  assert(size_ <= most_window);
}

CreditWindow::Share CreditWindow::shrink(bool all) {
  settle();
  const std::size_t idle = std::exchange(granted_, 0) + std::exchange(returnable_, 0);
  const std::size_t freed = all ? size_ : std::min(idle, size_);
  const std::size_t grown = std::min(freed, grown_);
  grown_ -= grown;
  size_ -= freed;
  return {freed - grown, grown};
}

void CreditPool::open(Peer& peer) {
  const std::size_t left = first_window_budget - std::min(first_window_budget, given_.first);
  const std::size_t size = std::max(least_window, left / 16);
  given_.first += size;
  peer.window.widen({.first = size});
  grant(peer, wire::flag::credit_answer);
}

void CreditPool::reclaim(Peer& peer) {
  const CreditWindow::Share freed = peer.window.shrink(peer.unused());
  assert(freed.first <= given_.first && freed.grown <= given_.grown);
  given_.first -= freed.first;
  given_.grown -= freed.grown;
}

void CreditPool::widen(CreditWindow& window, std::size_t budget) {
  if (!grows_) return;
  const std::size_t growth =
      std::min({window.size(), most_window - window.size(), budget - std::min(budget, given_.grown)});
  given_.grown += growth;
  window.widen({.grown = growth});
}

[[gnu::noinline]] void CreditPool::give_back(Peer& peer) {
  // A small window that never runs out still costs a busy peer a frame of credit for every few messages.
  const std::size_t size = peer.window.size();
  const std::size_t charged = peer.counts.messages_received * wire::message_overhead;
  if (size < ample_window && charged / 64 >= size && peer.state() == Peer::State::connected)
    widen(peer.window, growth_budget);
  grant(peer, 0);
}

void CreditPool::grant(Peer& peer, std::uint8_t flags) {
  if (peer.state() == Peer::State::ended) return reclaim(peer);
  peer.queue.reply({0, wire::Type::credit, flags}, bytes_of(std::uint64_t{peer.window.grant()}));
}

void CreditPool::on_frame(Peer& peer, wire::Header header, wire::Reader body) {
  const auto amount = body.take<std::uint64_t>();
  if ((header.flags & wire::flag::credit_request) == 0) {
    peer.credit.on_grant(amount, (header.flags & wire::flag::credit_answer) != 0);
    return peer.queue.retry_requests();
  }
  // A window never shrinks, so a crowd that sends a burst and falls silent must not get the whole budget.
  const bool busy = peer.counts.bytes_received / 16 >= peer.window.size();
  widen(peer.window, busy ? growth_budget : growth_budget / 2);
  grant(peer, wire::flag::credit_answer);
}

}  // namespace sennit::engine
