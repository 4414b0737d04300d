#include "engine/movers/one_sided_mover.hpp"

#include "engine/movers/device_mover.hpp"

namespace sennit::engine {

bool OneSidedMover::suits(const Operation& access) const {
  if (access.role == Role::atomic || access.buffer.size == 0 || access.details->two_sided ||
      access.has(option::has_data | option::served)) {
    return false;
  }
  if (access.buffer.placement != nullptr &&
      (device_.mode == memory::PeerToPeer::disabled || access.transit().device->failure)) {
    return false;
  }
  if (!access.has(option::after_writes | option::after_reads)) return true;
  // Frames keep their order at no cost. Across a network, a small access would otherwise wait a round trip
  // for each write before it.
  const transport::Traits& traits = access.peer->channel()->traits();
  return access.peer->queue.outstanding(Outstanding::eager_write) == 0 &&
         (access.role == Role::read || traits.commit_is_arrival || access.buffer.size > traits.eager_limit);
}

bool OneSidedMover::start(Operation& access) {
  using Start = transport::Channel::Start;
  if (!suits(access)) return false;
  const bool writes = access.role == Role::write;
  const Operation& whole = access.details->parent != nullptr ? *access.details->parent : access;
  const Start start =
      access.peer->channel()->access(static_cast<transport::PullId>(access.id()),
                                     {writes, access.buffer, access.details->blocks, whole.details->extents,
                                      static_cast<std::uint64_t>(whole.id()), whole.buffer.size});
  if (start == Start::declined) return false;
  access.peer->queue.start(access, writes ? Outstanding::offered_write : Outstanding::read);
  access.transit().mover = this;
  access.stage = Stage::copying;
  if (start == Start::done) on_moved(access, true);
  return true;
}

void OneSidedMover::on_moved(Operation& access, bool succeeded) {
  Peer& peer = *access.peer;
  if (!succeeded) {
    access.transit().mover = nullptr;
    access.details->two_sided = true;
    // It has passed its fence, and what is outstanding now came after it.
    access.options &= ~(option::after_all | option::after_writes | option::after_reads);
    return peer.queue.return_request(access);
  }
  access.stage = Stage::waiting;
  peer.counts.note_one_sided(access.buffer.size, access.role == Role::write);
  if (access.buffer.placement != nullptr)
    device_.count(peer, memory::Path::nic, memory::Detour::none, access.buffer.size);
  operations_.finish(access, Errc::ok);
}

void OneSidedMover::revoke(Operation& access, Errc /*outcome*/) {
  if (access.stage == Stage::copying)
    access.peer->channel()->abandon(static_cast<transport::PullId>(access.id()));
}

}  // namespace sennit::engine
