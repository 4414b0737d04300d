// The life of an operation: how it opens, and its one exit.
#include "engine/devices.hpp"
#include "engine/engine.hpp"

namespace sennit::engine {
namespace {

bool is_service(Role role) { return role == Role::serve_read || role == Role::serve_write; }

}  // namespace

Operation& Engine::open(Role role, Peer* peer) {
  Operation& operation = operations_.take();
  operation.role = role;
  operation.stage = Stage::waiting;
  operation.options = 0;
  operation.peer = peer;
  operation.data = 0;
  operation.buffer = {};
  if (peer != nullptr) ++peer->references_;
  ++(role == Role::receive ? open_receives_ : is_service(role) ? services_ : open_requests_);
  return operation;
}

Operation& Engine::open(Role role, const Request& request) {
  Operation& operation = open(role, request.peer == nullptr ? nullptr : request.peer->actual_);
  operation.options = request.options;
  if (operation.has(option::inject)) ++injections_;
  operation.context = request.context;
  operation.cookie = request.cookie;
  operation.space = request.space;
  operation.pattern = {operation.peer, request.tag & ~request.ignore, request.ignore};
  operation.data = request.data;
  try {
    operation.more();
    set_buffer(operation, request.segments, request.size);
    if (unlocated(request)) devices_->adopt(operation, request);
    if (operation.has(option::inject) && (role == Role::send || role == Role::write))
      inject(operation, request);
  } catch (...) {
    recycle(operation);
    throw;
  }
  if (request.id != nullptr) *request.id = operation.id();
  return operation;
}

void Engine::set_buffer(Operation& operation, memory::Segments segments, std::size_t size) {
  operation.segment = segments.empty() ? iovec{} : segments.front();
  if (segments.size() <= 1) {
    operation.buffer = {{&operation.segment, 1}, size};
    return;
  }
  std::vector<iovec>& kept = operation.more().segments;
  if (kept.data() != segments.data()) kept.assign(segments.begin(), segments.end());
  operation.buffer = {kept, size};
}

std::byte* Engine::keep_copy(Operation& operation, std::size_t size) {
  Extras& extras = operation.more();
  extras.copy = std::make_unique_for_overwrite<std::byte[]>(size);
  extras.copied = size;
  copied_bytes_ += size;
  return extras.copy.get();
}

void Engine::inject(Operation& operation, const Request& request) {
  if (operation.buffer.placement != nullptr) return devices_->take_copy(operation);
  const iovec copy{keep_copy(operation, request.size), request.size};
  memory::Cursor(request.segments, request.size).gather(static_cast<std::byte*>(copy.iov_base), request.size);
  set_buffer(operation, {&copy, 1}, request.size);
}

bool Engine::can_open(const Request& request) const {
  return open_requests_ < limit::operations &&
         ((request.options & option::inject) == 0 || copied_bytes_ < limit::copied_bytes);
}

Operation* Engine::find(wire::Id id) const {
  Operation* operation = operations_.at(static_cast<std::uint32_t>(id));
  return operation != nullptr && operation->id() == id && operation->role != Role::none ? operation : nullptr;
}

/// Null for an operation that has ended, as one that was aborted may have while the peer's frame travelled.
Operation* Engine::find(wire::Id id, const Peer& peer) const {
  Operation* operation = find(id);
  return operation != nullptr && operation->peer == &peer && !operation->plain ? operation : nullptr;
}

void Engine::owe(Operation& operation, Debt debt) {
  operation.more().debt = debt;
  ++operation.peer->debts(debt);
}

void Engine::finish(Operation& operation, Errc error, const char* reason) {
  detach(operation);
  if (operation.plain) {
    report(operation, error, reason, false);
    return recycle(operation);
  }
  Extras& extras = *operation.extras;
  if (extras.passage) [[unlikely]]
    devices_->settle(operation, error);
  Peer* peer = operation.peer;
  const std::size_t charge = extras.charge;
  const wire::Id remote = extras.remote;
  const Errc verdict = error;
  if (error == Errc::ok && extras.overflow > 0) error = Errc::truncated;
  if (extras.parent != nullptr) {
    finish_part(operation, error, reason);
  } else {
    report(operation, error, reason, operation.has(option::multiple));
  }
  if (remote != wire::Id::none && stopped_ && verdict == Errc::canceled) {
    send_done(*peer, remote, Errc::peer_lost, closing_text);
  } else if (remote != wire::Id::none) {
    send_done(*peer, remote, verdict, reason);
  }
  recycle(operation);
  if (charge > 0) refund(*peer, charge);
}

/// Takes it out of every queue, and makes sure that neither a link nor the peer touches its buffer again.
void Engine::detach(Operation& operation) {
  if (operation.stage == Stage::posted) return posted(operation.space).remove(operation);
  operation.unlink();
  Peer* peer = operation.peer;
  if (operation.plain || peer == nullptr) return;
  if (operation.stage == Stage::pulling)
    peer->channel_->abandon(static_cast<transport::PullId>(operation.id()));
  if (operation.extras->streamed_by_choice)
    peer->channel_->end_stream(operation.buffer, operation.extras->cursor.left() == 0);
  withdraw(operation);
  if (peer->incoming_.operation == &operation) peer->incoming_.operation = nullptr;

  Peer::Outgoing& outgoing = peer->outgoing_;
  if (outgoing.operation == &operation) peer->channel_->reclaim_payload();
  if (outgoing.operation == &operation && peer->state_ != Peer::State::ended) {
    // The peer has been promised these bytes.
    try {
      outgoing.copy_rest();
    } catch (const std::bad_alloc&) {
      outgoing.cursor = {};
      note_fault(*peer);
    }
    outgoing.operation = nullptr;
  }

  const Debt debt = std::exchange(operation.extras->debt, Debt::none);
  if (debt != Debt::none) --peer->debts(debt);
  if (!peer->backlog_.empty() || operation.stage == Stage::queued) wake(*peer);
}

void Engine::report(const Operation& operation, Errc error, const char* reason, bool released) {
  if (is_service(operation.role)) {
    if (error != Errc::ok) return;
    return listener_->on_access({operation.peer, operation.extras->region, operation.buffer.size,
                                 operation.data, operation.has(option::has_data),
                                 operation.role == Role::serve_read, operation.extras->atomic});
  }
  const bool moved = error == Errc::ok || error == Errc::truncated;
  Completion completion{.context = operation.context,
                        .cookie = operation.cookie,
                        .size = moved ? operation.buffer.size : 0,
                        .peer = operation.peer,
                        .error = error,
                        .released = released,
                        .reason = reason};
  if (operation.role == Role::receive) {
    completion.buffer = operation.segment.iov_base;
    completion.tag = operation.pattern.tag;
    completion.has_data = operation.has(option::has_data);
    completion.data = completion.has_data ? operation.data : 0;
    completion.overflow = error == Errc::truncated ? operation.extras->overflow : 0;
    completion.has_message = !operation.has(option::multiple);
    if (!completion.has_message) completion.size = 0;
  }
  listener_->on_complete(completion);
}

void Engine::finish_part(Operation& part, Errc error, const char* reason) {
  Operation& parent = *part.extras->parent;
  Extras& whole = *parent.extras;
  const bool last = --whole.parts == 0 && parent.stage == Stage::waiting;
  if (parent.role == Role::receive) {
    const bool releases = last && whole.error == Errc::ok;
    report(part, error, reason, releases);
    if (releases) return recycle(parent);
  } else if (whole.error == Errc::ok && error != Errc::ok) {
    whole.set_error(error, reason);
  }
  if (last) finish_whole(parent);
}

void Engine::finish_whole(Operation& parent) {
  const Extras& whole = *parent.extras;
  finish(parent, whole.error, whole.reason.empty() ? nullptr : whole.reason.c_str());
}

void Engine::recycle(Operation& operation) {
  if (!operation.plain) {
    Extras& extras = *operation.extras;
    copied_bytes_ -= extras.copied;
    extras.clear();
    operation.plain = true;
  }
  if (operation.has(option::inject)) --injections_;
  if (operation.peer != nullptr) --operation.peer->references_;
  --(operation.role == Role::receive ? open_receives_
     : is_service(operation.role)    ? services_
                                     : open_requests_);
  operation.role = Role::none;
  operation.generation = operation.generation % UINT32_MAX + 1;
  operations_.give(operation);
}

bool Engine::cancel(const void* context) {
  // Receives are what programs cancel, and mostly the oldest.
  for (PostedQueue& queue : posted_) {
    for (Operation* receive = queue.all().front(); receive != nullptr;
         receive = queue.all().after(*receive)) {
      if (receive->context == context) return cancel(receive->id());
    }
  }
  OperationId found = OperationId::none;
  for_each_operation([&](const Operation& operation) {
    if (!is_service(operation.role) && !operation.has(option::inject) && operation.context == context &&
        (operation.plain || operation.extras->parent == nullptr)) {
      found = operation.id();
    }
  });
  return cancel(found);
}

bool Engine::cancel(OperationId id) {
  Operation* operation = find(id);
  if (operation != nullptr) cancel(*operation);
  return operation != nullptr;
}

void Engine::cancel(Operation& operation) {
  if (operation.stage == Stage::posted) {
    retire(operation, Errc::canceled);
  } else if (operation.stage == Stage::queued) {
    finish(operation, Errc::canceled);
  } else if (operation.role == Role::send && operation.stage == Stage::offered &&
             !std::exchange(operation.extras->retracted, true)) {
    reply(*operation.peer, {0, wire::Type::retract}, bytes_of(operation.id()));
  }
}

void Engine::abort(OperationId id) {
  if (Operation* operation = find(id)) abort(*operation, Errc::canceled);
}

void Engine::abort(Operation& operation, Errc error) {
  const wire::Id id = operation.id();
  if (operation.stage == Stage::posted) retire(operation, error);
  if (find(id) == nullptr) return;
  if (operation.extras->parts > 0) {
    return for_each_operation([&](Operation& part) {
      if (!part.plain && part.extras->parent == &operation) abort(part, error);
    });
  }
  // The peer drops an offer that nothing has matched. Otherwise it fetches, and learns of our end then.
  if (operation.role == Role::send && operation.stage == Stage::offered) {
    reply(*operation.peer, {0, wire::Type::retract}, bytes_of(id));
  }
  finish(operation, error);
}

}  // namespace sennit::engine
