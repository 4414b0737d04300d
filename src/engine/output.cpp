// The order in which frames leave for one peer: announced payload, then replies, then requests in the order
// of posting, taking turns with the chunks of streams.
#include "engine/devices.hpp"
#include "engine/engine.hpp"

namespace sennit::engine {
namespace {

/// One peer gets this many steps in a row, so that a long transfer does not keep us from reading.
constexpr unsigned steps_per_pump = 64;
constexpr unsigned posts_per_pump = 16;
constexpr std::size_t max_reply_bytes = 32 * MiB;

}  // namespace

void Peer::Outgoing::copy_rest() {
  const std::size_t left = cursor.left();
  OwnedBytes copy = std::make_unique_for_overwrite<std::byte[]>(left);
  cursor.gather(copy.get(), left);
  orphan = std::move(copy);
  orphan_segment = {orphan.get(), left};
  cursor = {{&orphan_segment, 1}, left};
}

Errc Engine::submit(Operation& operation, Start start) {
  Peer& peer = *operation.peer;
  if (peer.state_ == Peer::State::ended) {
    finish(operation, peer.failure_->code(), peer.failure_->what());
    return Errc::ok;
  }
  operation.stage = Stage::queued;
  peer.backlog_.push_back(operation);
  try {
    reach(peer);
    const bool first = peer.clear_ != nullptr;
    wake(peer);
    // A program that keeps posting must not leave the link idle, but a look at a full link is not free.
    if (start == Start::in_post && (first || (peer.linked() && ++peer.unpumped_ % posts_per_pump == 0)))
      pump(peer);
  } catch (...) {
    end(peer, current_error());
  }
  if ((injections_ > 0 || start == Start::in_progress) && !waiting_.empty()) environment_.poll_soon();
  return Errc::ok;
}

void Engine::wake(Peer& peer) {
  peer.clear_ = nullptr;
  if (peer.state_ == Peer::State::connected && !peer.linked()) waiting_.push_back(peer);
}

[[gnu::noinline]] bool Engine::pump_waiting() {
  bool worked = false;
  waiting_.for_each([&](Peer& peer) {
    try {
      worked |= pump(peer);
    } catch (...) {
      end(peer, current_error());
      worked = true;
    }
  });
  if (injections_ > 0 && !waiting_.empty()) environment_.poll_soon();
  return worked;
}

bool Engine::pump(Peer& peer) {
  unsigned steps = 0;
  while (steps < steps_per_pump && pump_once(peer)) ++steps;
  return steps > 0;
}

/// False if nothing more can leave now. The peer stays in `waiting_` only if that is for want of room.
bool Engine::pump_once(Peer& peer) {
  if (peer.fault_) [[unlikely]]
    throw Error(*peer.fault_);
  if (peer.outgoing_.cursor.left() > 0) return send_payload(peer);
  if (!peer.replies_.empty()) return send_replies(peer);
  Operation* request = peer.backlog_.front();
  Operation* source = peer.streams_.front();
  if (request != nullptr && (source == nullptr || !std::exchange(peer.streams_turn_, false))) {
    const Started started = start(*request);
    peer.streams_turn_ = source != nullptr;
    if (started != Started::held) return started == Started::yes;
    if (!peer.replies_.empty()) return true;
  }
  if (source != nullptr) return send_data(*source);
  peer.unlink();
  if (request == nullptr) peer.clear_ = peer.channel_;
  return false;
}

bool Engine::held_back(Peer& peer, std::uint32_t options) {
  const auto owes = [&](Debt debt) { return peer.debts(debt) > 0; };
  // The peer handles frames in order, so only what it finishes later can be overtaken.
  return ((options & (option::after_all | option::after_writes)) != 0 && owes(Debt::offered_write)) ||
         ((options & (option::after_all | option::after_reads)) != 0 && owes(Debt::read)) ||
         ((options & option::after_all) != 0 && (owes(Debt::message) || owes(Debt::eager_write)));
}

Engine::Started Engine::start(Operation& operation) {
  if (held_back(*operation.peer, operation.options)) return Started::held;
  if (operation.buffer.placement != nullptr && !devices_->prepare(operation)) return Started::yes;
  return operation.role == Role::send ? start_send(operation) : start_access(operation);
}

/// The frame just committed announced the next `size` bytes of the operation's cursor.
void Engine::follow(Operation& operation, std::size_t size) {
  Peer& peer = *operation.peer;
  memory::Cursor& cursor = operation.extras->cursor;
  peer.outgoing_.cursor = cursor.first(size);
  peer.outgoing_.operation = &operation;
  peer.outgoing_.more = operation.has(option::more) || !peer.backlog_.empty();
  cursor.skip(size);
}

bool Engine::send_payload(Peer& peer) {
  Peer::Outgoing& outgoing = peer.outgoing_;
  std::array<iovec, wire::max_blocks> room;  // NOLINT(cppcoreguidelines-pro-type-member-init)
  const std::size_t taken = peer.channel_->write_payload(outgoing.cursor.peek(room, SIZE_MAX), outgoing.more);
  outgoing.cursor.skip(taken);
  if (outgoing.cursor.left() > 0) return taken > 0;
  outgoing.orphan.reset();
  Operation* operation = std::exchange(outgoing.operation, nullptr);
  if (operation != nullptr && operation->extras->cursor.left() == 0) on_streamed(*operation);
  return true;
}

/// Inside a catch block, where ending the peer at once would pull operations from under the caller.
void Engine::note_fault(Peer& peer) noexcept {
  if (!peer.fault_) peer.fault_ = current_error();
  wake(peer);
}

/// Operations reply as they end, when it is too late to fail.
void Engine::reply(Peer& peer, Header header, Bytes head, Bytes tail) noexcept try {
  if (peer.state_ != Peer::State::connected || peer.fault_) return;
  header.size = static_cast<std::uint32_t>(head.size() + tail.size());
  std::byte* body = peer.replies_.empty() && peer.outgoing_.cursor.left() == 0
                        ? peer.channel_->reserve(header.size)
                        : nullptr;
  if (body != nullptr) {
    copy_bytes(body, head.data(), head.size());
    copy_bytes(body + head.size(), tail.data(), tail.size());
    return peer.channel_->commit(header, false);
  }
  // A peer within the limits of the wire format cannot be owed this much.
  if (peer.replies_.size() - peer.replies_sent_ > max_reply_bytes) {
    fail(Errc::protocol, "it sends requests and does not read the answers");
  }
  for (const Bytes part : {bytes_of(header), head, tail}) {
    peer.replies_.insert(peer.replies_.end(), part.begin(), part.end());
  }
  wake(peer);
} catch (...) {
  note_fault(peer);
}

bool Engine::send_replies(Peer& peer) {
  std::vector<std::byte>& replies = peer.replies_;
  const std::size_t before = peer.replies_sent_;
  while (peer.replies_sent_ < replies.size()) {
    const auto header = load<Header>(&replies[peer.replies_sent_]);
    std::byte* body = peer.channel_->reserve(header.size);
    if (body == nullptr) break;
    copy_bytes(body, replies.data() + peer.replies_sent_ + sizeof header, header.size);
    peer.replies_sent_ += sizeof header + header.size;
    peer.channel_->commit(header, peer.replies_sent_ < replies.size());
  }
  const bool worked = peer.replies_sent_ > before;
  if (peer.replies_sent_ > replies.size() / 2) {
    replies.erase(replies.begin(), replies.begin() + static_cast<std::ptrdiff_t>(peer.replies_sent_));
    peer.replies_sent_ = 0;
  }
  return worked;
}

void Engine::send_done(Peer& peer, wire::Id id, Errc error, const char* reason) {
  const std::string_view text = error == Errc::ok || reason == nullptr ? "" : reason;
  reply(peer, {0, wire::Type::done}, bytes_of(wire::Done{id, static_cast<std::uint64_t>(error)}),
        std::as_bytes(std::span(text.substr(0, wire::max_error_text))));
}

}  // namespace sennit::engine
