#include "engine/pending.hpp"

#include "engine/movers/mover.hpp"

namespace sennit::engine {
namespace {

std::string_view kind_of(const Operation& request) {
  switch (request.role) {
    case Role::receive:
      return request.space == Space::notification ? "receive of a notification" : "receive";
    case Role::send:
      return request.space == Space::notification ? "notification" : "send";
    case Role::transfer:
      return request.whole().writes ? "write" : "read";
    case Role::write:
      return "write";
    case Role::read:
      return "read";
    default:
      return "atomic";
  }
}

std::string_view obstacle_of(const Operation& request) {
  const bool notifies = request.role == Role::send && request.space == Space::notification;
  switch (request.stage) {
    case Stage::posted:
      return "a matching message";
    case Stage::queued:
      return request.peer->state() != Peer::State::connected ? "the connection"
             : notifies                                      ? "the peer to make room for the notification"
                                                             : "the peer to take what was sent before";
    case Stage::offered:
      return notifies                     ? "the peer to take its notifications"
             : request.role == Role::send ? "the peer to post a matching receive"
                                          : "the peer to take the bytes";
    case Stage::sending:
    case Stage::streaming:
      return "the peer to take the bytes";
    case Stage::copying:
      return "the copy";
    case Stage::waiting:
      return request.role == Role::receive ? "the peer's bytes"
             : notifies                    ? "the peer to confirm the notification"
                                           : "the peer's confirmation";
    default:
      return "the peer's bytes";
  }
}

std::size_t moved_of(const Operation& request) {
  const Mover* mover = request.plain ? nullptr : request.transit().mover;
  return mover == nullptr ? 0 : mover->moved(request);
}

}  // namespace

Pending describe(const OperationTable& operations, const Operation& request) {
  Pending pending{kind_of(request),    request.peer,
                  request.pattern.tag, request.plain ? request.segment.iov_len : request.buffer.size,
                  moved_of(request),   obstacle_of(request)};
  if (request.plain) return pending;
  if (const Operation* filler = request.matched().filler) pending.moved = moved_of(*filler);
  if (request.role != Role::transfer || request.whole().open_parts == 0) return pending;
  const bool notifying = request.whole().notify == Whole::Notify::started;
  pending.moved = notifying ? pending.size : request.whole().used;
  bool first = true;
  for (const wire::Id id : request.details->parts) {
    const Operation* part = operations.find(id);
    if (part == nullptr) continue;
    if (std::exchange(first, false)) pending.waits_for = obstacle_of(*part);
    if (!notifying) pending.moved += moved_of(*part);
  }
  return pending;
}

}  // namespace sennit::engine
