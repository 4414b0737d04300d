#include "engine/operation_table.hpp"

#include "base/log.hpp"
#include "engine/movers/mover.hpp"

namespace sennit::engine {
namespace {

/// The limits grow after a stall, since the open requests may all wait for receives that come only later.
constexpr unsigned stalled_ticks_to_grow = 20;
/// A pool this small is searched faster than it is indexed.
constexpr std::size_t most_searched = 256;

class Deaf final : public Listener {
  void on_complete(const Completion& /*completion*/) override {}
  void on_access(const Access& /*access*/) override {}
};

bool is_cancelled_by(const Operation& operation, const void* context) {
  return operation.context == context && !operation.is_service() &&
         !operation.has(option::inject | option::silent) &&
         (operation.plain || operation.details->parent == nullptr);
}

}  // namespace

bool OperationTable::admits(const Request& request) {
  const bool admitted =
      open_requests_ < growth_ * limit::operations &&
      ((request.options & option::inject) == 0 || copied_bytes_ < growth_ * limit::copied_bytes);
  refused_ = !admitted;
  if (admitted) stalled_ticks_ = 0;
  return admitted;
}

void OperationTable::tick() {
  if (open_requests_ == 0) growth_ = least_growth_;
  if (!std::exchange(refused_, false) || ++stalled_ticks_ != stalled_ticks_to_grow) return;
  if (growth_ < limit::growth) {
    growth_ *= 2;
    return;
  }
  warn_once("limit", fmt::format("{} sends are open, which is the limit, so the next one waits until a peer "
                                 "receives some. Post the receives earlier.",
                                 open_requests_));
}

std::size_t& OperationTable::tally_of(const Operation& operation) {
  return operation.role == Role::receive ? open_receives_
         : operation.is_service()        ? services_
                                         : open_requests_;
}

Operation& OperationTable::open(Role role, Peer* peer) {
  Operation& operation = pool_.take();
  assert(operation.role == Role::none && operation.plain && !operation.linked());
  operation.role = role;
  operation.stage = Stage::waiting;
  operation.context = nullptr;
  operation.peer = peer;
  operation.data = 0;
  operation.buffer = {};
  if (peer != nullptr) ++peer->references;
  ++tally_of(operation);
  return set_up(operation, [](Operation& opened) { opened.use_details(); });
}

Operation& OperationTable::open(Role role, const Request& request) {
  Operation& operation = open(role, request.peer == nullptr ? nullptr : &request.peer->actual());
  operation.options = request.options;
  if (operation.has(option::inject | option::detached)) ++unattended_;
  operation.context = request.context;
  operation.cookie = request.cookie;
  operation.space = request.space;
  operation.pattern = {operation.peer, request.tag & ~request.ignore, request.ignore};
  operation.data = request.data;
  set_up(operation, [&](Operation& opened) { opened.set_buffer(request.segments, request.size); });
  note_context(operation);
  if (request.id != nullptr) *request.id = operation.id();
  return operation;
}

std::byte* OperationTable::keep_copy(Operation& operation, std::size_t size) {
  Details& details = *operation.details;
  details.copy = std::make_unique_for_overwrite<std::byte[]>(size);
  copied_bytes_ += size - std::exchange(details.copied, size);
  return details.copy.get();
}

void OperationTable::add_part(Operation& whole, Operation& part) {
  std::vector<wire::Id>& parts = whole.details->parts;
  if (parts.size() > 2 * std::size_t{whole.whole().open_parts} + 16)
    std::erase_if(parts, [&](wire::Id id) { return find(id) == nullptr; });
  set_up(part, [&](const Operation& opened) { parts.push_back(opened.id()); });
  part.details->parent = &whole;
  ++whole.whole().open_parts;
}

void OperationTable::finish(Operation& operation, Errc error, const char* reason) {
  assert(operation.role != Role::none && operation.stage != Stage::posted);
  operation.unlink();
  if (operation.plain) {
    protocol_of(operation).conclude(operation, error, reason);
    return close(operation);
  }
  Details& details = *operation.details;
  Peer* peer = operation.peer;
  if (peer != nullptr) {
    if (peer->incoming.sink == &operation) peer->incoming.sink = nullptr;
    peer->queue.detach(operation);
  }
  if (details.transit.mover != nullptr) details.transit.mover->revoke(operation, error);
  if (details.parent != nullptr) {
    protocol_of(*details.parent).conclude_part(*details.parent, operation, error, reason);
  } else {
    protocol_of(operation).conclude(operation, error, reason);
  }
  if (details.remote != wire::Id::none && stopped_ && error == Errc::canceled) {
    reply_gone(*peer, details.remote);
  } else if (details.remote != wire::Id::none) {
    peer->queue.reply_done(details.remote, error, reason);
  }
  const std::size_t charge = details.matched.charge;
  close(operation);
  if (charge > 0 && peer->window.refund(charge)) credit_.give_back(*peer);
}

void OperationTable::finish_whole(Operation& whole) {
  const Details& details = *whole.details;
  assert(details.whole.open_parts == 0);
  finish(whole, details.whole.error, details.reason.empty() ? nullptr : details.reason.c_str());
}

void OperationTable::report(const Operation& operation, Errc error, const char* reason) const {
  if (operation.has(option::silent)) return;
  listener_->on_complete({.context = operation.context,
                          .cookie = operation.cookie,
                          .size = error == Errc::ok ? operation.buffer.size : 0,
                          .peer = operation.peer,
                          .error = error,
                          .reason = reason});
}

void OperationTable::close(Operation& operation) {
  assert(!operation.linked() && tally_of(operation) > 0);
  if (!operation.plain) {
    assert(operation.details->outstanding == Outstanding::none && !operation.transit().exposure);
    copied_bytes_ -= operation.details->copied;
    operation.details->clear();
    operation.plain = true;
  }
  if (operation.has(option::inject | option::detached)) --unattended_;
  operation.options = 0;
  --tally_of(operation);
  recycle(operation);
}

Operation* OperationTable::find(wire::Id id) const {
  Operation* operation = pool_.at(static_cast<std::uint32_t>(id));
  return operation != nullptr && operation->id() == id && operation->role != Role::none ? operation : nullptr;
}

Operation* OperationTable::find(wire::Id id, const Peer& peer) const {
  Operation* operation = find(id);
  return operation != nullptr && operation->peer == &peer && !operation->plain ? operation : nullptr;
}

[[gnu::noinline]] void OperationTable::index_context(const Operation& operation) noexcept {
  try {
    contexts_.emplace(operation.context, operation.id());
    --context_budget_;
  } catch (const std::bad_alloc&) {
    context_budget_ = 0;
  }
  if (context_budget_ == 0) contexts_ = {};
}

bool OperationTable::cancel(const void* context) {
  if (context_budget_ == 0 && pool_.capacity() > most_searched) {
    context_budget_ = 2 * pool_.capacity();
    for_each([&](const Operation& operation) {
      if (context_budget_ > 0) index_context(operation);
    });
  }
  Operation* found = nullptr;
  if (context_budget_ == 0) {
    for_each([&](Operation& operation) {
      if (found == nullptr && is_cancelled_by(operation, context)) found = &operation;
    });
  }
  for (auto entry = contexts_.find(context); !found && entry != contexts_.end() && entry->first == context;) {
    Operation* operation = find(entry->second);
    if (operation != nullptr && is_cancelled_by(*operation, context)) {
      found = operation;
    } else {
      entry = contexts_.erase(entry);
    }
  }
  return found != nullptr && cancel(found->id());
}

/// Null also for a receive that was given back, which keeps its id but no longer belongs to the program.
Operation* OperationTable::find_request(OperationId id) const {
  Operation* operation = find(id);
  const bool given_back =
      operation != nullptr && operation->role == Role::receive && operation->has(option::silent);
  return given_back ? nullptr : operation;
}

bool OperationTable::cancel(OperationId id) {
  Operation* operation = find_request(id);
  if (operation != nullptr) protocol_of(*operation).cancel(*operation);
  return operation != nullptr;
}

void OperationTable::abort(OperationId id) {
  if (Operation* operation = find_request(id)) protocol_of(*operation).abort(*operation, Errc::canceled);
}

void OperationTable::add_options(OperationId id, std::uint32_t options) {
  Operation* operation = find(id);
  if (operation == nullptr) return;
  if (!operation->has(option::inject | option::detached) && (options & option::detached) != 0) ++unattended_;
  operation->options |= options;
}

void OperationTable::abort_parts(Operation& whole, Errc error) {
  // The list is moved out first, since ending the last part closes the operation that owns it.
  for (const wire::Id id : std::exchange(whole.details->parts, {})) {
    if (Operation* part = find(id)) protocol_of(*part).abort(*part, error);
  }
}

void OperationTable::mute() {
  static Deaf deaf;
  listener_ = &deaf;
}

void OperationTable::stop() {
  stopped_ = true;
  for_each([&](Operation& operation) {
    if (!operation.outlasts_close()) protocol_of(operation).abort(operation, Errc::canceled);
  });
}

void OperationTable::reply_gone(Peer& peer, wire::Id asker) const {
  stopped_ ? peer.queue.reply_done(asker, Errc::peer_lost, closing_text)
           : peer.queue.reply_done(asker, Errc::canceled, "its sender gave the transfer up");
}

}  // namespace sennit::engine
