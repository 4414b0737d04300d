// Messages, and the reference matcher: two lists, searched from the front.
#include <algorithm>

#include "engine/world.hpp"

namespace sennit::sim {
namespace {

using Kind = Task::Kind;

bool matches(const Task& receive, const Task& message) {
  return receive.request.space == message.request.space &&
         ((receive.request.tag ^ message.request.tag) & ~receive.request.ignore) == 0 &&
         (receive.contact == nullptr || receive.contact->actual == message.source);
}

std::size_t charge_of(const Task& message) {
  return message.offered || message.returned ? 0 : message.request.size + wire::message_overhead;
}

void take(Task& message) {
  message.taken = true;
  message.source->held -= charge_of(message);
}

bool describes(const engine::Completion& completion, const Task& message) {
  return completion.tag == message.request.tag && completion.peer == message.source->peer.get() &&
         completion.has_data == message.has(option::has_data) &&
         completion.data == (completion.has_data ? message.request.data : 0);
}

std::optional<Kind> kind_started_by(wire::Type type) {
  switch (type) {
    case wire::Type::message:
    case wire::Type::long_message:
    case wire::Type::offer:
      return Kind::send;
    case wire::Type::write:
      return Kind::write;
    case wire::Type::read:
      return Kind::read;
    case wire::Type::atomic:
      return Kind::atomic;
    default:
      return std::nullopt;
  }
}

}  // namespace

// What the link shows

Task* Contact::on_commit(wire::Header header, Bytes body) {
  wire::Reader reader(body);
  if (header.type == wire::Type::credit) {
    credit += reader.take<std::uint64_t>();
    if (first_grant == 0) first_grant = credit;
    expect(!node.starved || node.life != Node::Life::running || credit + held <= first_grant,
           "more credit was granted than the window holds");
  }
  const auto kind = kind_started_by(header.type);
  if (!kind || heap().failed) return nullptr;
  const bool withdrawal = header.type == wire::Type::offer && (header.flags & wire::flag::withdrawn) != 0;
  // The link shows a withdrawal later than the engine makes it, so a needless place may still be kept. After
  // a merge, one that is needed may follow.
  if (!withdrawal ||
      std::ranges::any_of(queue, [](const Task* task) { return task->withdrawn && !task->needless; })) {
    while (!queue.empty() && queue.front()->needless) queue.pop_front();
  }
  Task* task = queue.empty() ? nullptr : queue.front();
  check(task != nullptr && task->kind == kind, "requests started out of order");
  if (!failure().empty()) return nullptr;
  if (!std::exchange(task->started, true) && !task->withdrawn) {
    check(!task->has(option::after_all) || running == 0 || node.life != Node::Life::running,
          "a request passed its fence");
    ++running;
  }
  if (--task->frames == 0) queue.pop_front();
  if (kind != Kind::send) return nullptr;
  const auto envelope = wire::Envelope::read(header.flags, reader);
  check(envelope.tag == task->request.tag, "messages left out of order");
  task->wire_id = envelope.id;
  task->offered = header.type == wire::Type::offer;
  task->missing = header.type == wire::Type::message ? 0 : task->request.size;
  check(task->withdrawn == withdrawal, "an aborted send did not keep its place");
  if (task->withdrawn) {
    task->request.options &= ~option::has_data;
    node.world.note("a place kept");
  } else if (task->offered && !task->has(option::on_match) &&
             task->request.size <= end->traits().eager_limit) {
    node.world.note("an offer for want of credit");
  }
  return task;
}

void Contact::on_frame(wire::Header header, Bytes body, Task* task) {
  said_goodbye |= header.type == wire::Type::goodbye;
  arriving = task;
  if (heap().failed) return;
  if (header.type == wire::Type::retract) node.on_retract(*this, load<wire::Id>(body.data()));
  if (task == nullptr) return;
  check(charge_of(*task) <= credit, "a message was sent without credit");
  credit -= charge_of(*task);
  held += charge_of(*task);
  node.on_message(*this, *task);
}

void Contact::on_payload(std::size_t size) {
  if (arriving != nullptr) arriving->missing -= size;
}

// The reference

void Node::on_message(Contact& from, Task& message) {
  message.source = &from;
  message.arrival = ++arrivals_;
  life == Life::running ? offer(message) : take(message);
}

void Node::offer(Task& message) {
  for (auto next = posted_.begin(); next != posted_.end();) {
    Task& receive = **next++;
    if (matches(receive, message) && pair(receive, message)) return;
  }
  unexpected_.insert(std::ranges::upper_bound(unexpected_, message.arrival, {}, &Task::arrival), &message);
  if (unexpected_.size() > 20) world.note("a deep unexpected queue");
}

void Node::on_retract(Contact& from, wire::Id id) {
  unexpected_.remove_if([&](Task* message) {
    return message->retracted =
               message->source == &from && message->offered && !message->returned && message->wire_id == id;
  });
}

std::list<Task*>::iterator Node::find_unexpected(const Task& receive) {
  return std::ranges::find_if(unexpected_, [&](const Task* message) { return matches(receive, *message); });
}

/// False if a multiple receive ends instead.
bool Node::pair(Task& receive, Task& message) {
  const std::size_t left = receive.has(option::any_size) ? SIZE_MAX : receive.request.size - receive.used;
  const bool fits = message.request.size <= left || receive.used == 0;
  const std::size_t size = std::min(left, message.request.size);
  if (fits) {
    take(message);
    receive.parts.push_back({&message, receive.used, size});
    receive.used += size;
  }
  if (!fits || !receive.has(option::multiple) || left == size ||
      left - size < engine.receiver().multiple_minimum) {
    unpost(receive, Errc::ok);
  }
  return fits;
}

void Node::take_unexpected(Task& receive) {
  while (receive.posted) {
    const auto message = find_unexpected(receive);
    if (message == unexpected_.end()) return;
    if (pair(receive, **message)) unexpected_.erase(message);
  }
}

void Node::unpost(Task& receive, Errc verdict) {
  if (!std::exchange(receive.posted, false)) return;
  posted_.remove(&receive);
  receive.verdict = verdict;
}

void Node::fail_receives(Contact& contact) {
  for (Task* receive : std::list(posted_)) {
    if (receive->contact != nullptr && receive->contact->actual == &contact) unpost(*receive, contact.loss);
  }
}

// Posts

Task& Node::make_task(Kind kind, Contact* contact, std::size_t size, std::uint32_t options) {
  Task& task = world.tasks.emplace_back();
  tasks.push_back(&task);
  task.kind = kind;
  task.contact = contact;
  task.request = {.peer = contact == nullptr ? nullptr : contact->peer.get(),
                  .size = size,
                  .context = &task,
                  .cookie = random_.next(),
                  .options = options,
                  .id = &task.id};
  const std::size_t pieces = task.has(option::multiple)       ? 1
                             : size == 0 && random_.one_in(2) ? 0
                             : random_.one_in(40)             ? 300
                                                              : random_.among({1, 1, 1, 1, 2, 5});
  task.buffer.allocate(random_.split(size, pieces));
  return task;
}

void Node::send(Contact& contact, std::size_t size, std::uint32_t options) {
  Task& task = make_task(Kind::send, &contact, size, options);
  task.request.tag = random_.below(world.tags);
  task.request.space = static_cast<wire::Space>(random_.below(world.spaces));
  task.request.data = random_.next();
  task.content = random_.noise(size);
  task.buffer.write(task.content);
  post(task, [&](const engine::Request& request) { return engine.sender().send(request); });
}

void Node::choose_pattern(Task& task, const Task* like) {
  engine::Request& request = task.request;
  request.space =
      like != nullptr ? like->request.space : static_cast<wire::Space>(random_.below(world.spaces));
  // More shapes than the unexpected queue keeps indexes for.
  request.ignore = random_.among({0, 0, 0, 0, 1, 6, std::size_t{1} << 63, 9, SIZE_MAX});
  request.tag = like != nullptr ? like->request.tag : random_.below(world.tags);
  request.tag ^= random_.next() & request.ignore;
}

void Node::receive(Contact* contact, std::size_t size, std::uint32_t options, const Task* like) {
  Task& task = make_task(Kind::receive, contact, size, options);
  choose_pattern(task, like);
  task.posted = true;
  posted_.push_back(&task);
  if (posted_.size() > 20) world.note("a deep posted queue");
  take_unexpected(task);
  if (contact != nullptr && contact->actual->loss != Errc::ok && !contact->actual->lingering) {
    unpost(task, contact->actual->loss);
  }
  post(task, [&](const engine::Request& request) { return engine.receiver().receive(request); });
}

bool Node::receive_waiting() {
  if (!claims_.empty()) {
    receive_claimed(random_.one_in(4));
    return true;
  }
  if (unexpected_.empty()) return false;
  const Task& message = **std::next(unexpected_.begin(), random_.below(unexpected_.size()));
  const std::size_t size = message.request.size;
  if (random_.one_in(6)) {
    receive(nullptr, 0, option::any_size, &message);
    return true;
  }
  receive(random_.one_in(2) ? message.source : nullptr,
          random_.one_in(6) ? random_.below(size + 1) : size + random_.below(3), 0, &message);
  return true;
}

void Node::peek(Contact* contact, std::uint32_t options) {
  Task& task = make_task(Kind::peek, contact, 0, options);
  choose_pattern(task, unexpected_.empty() || random_.one_in(2) ? nullptr : unexpected_.back());
  if (const auto found = find_unexpected(task); found != unexpected_.end()) {
    Task& message = **found;
    task.parts.push_back({&message, 0, message.request.size});
    if (task.has(option::discard)) {
      take(message);
    } else if (task.has(option::claim)) {
      claims_.emplace_back(&task, &message);
    }
    if (task.has(option::claim | option::discard)) unexpected_.erase(found);
  }
  post(task, [&](const engine::Request& request) { return engine.receiver().peek(request); });
  check(!task.open, "a peek did not complete at once");
}

void Node::receive_claimed(bool discards) {
  if (claims_.empty()) return;
  std::swap(random_.pick(claims_), claims_.back());
  const auto [claim, message] = claims_.back();
  claims_.pop_back();
  const std::size_t size = discards            ? 0
                           : random_.one_in(4) ? random_.below(message->request.size + 1)
                                               : message->request.size;
  Task& task =
      make_task(discards ? Kind::peek : Kind::receive, nullptr, size, discards ? option::discard : 0);
  // The claim's context names the new task from here on.
  task.request.context = claim;
  claim->parts = {{&task, 0, 0}};
  pair(task, *message);
  world.note(discards ? "a claim discarded" : "a claim received");
  post(task, [&](const engine::Request& request) {
    return engine.receiver().receive_claimed(request, request.context);
  });
}

void Node::cancel(Task& task, bool aborts) {
  const bool was_open = task.open;
  const bool at_once = aborts || (task.kind == Kind::receive ? task.posted && task.parts.empty()
                                                             : !task.started && task.frames == 1);
  if (was_open) {
    (aborts ? task.aborted : task.cancel_asked) = true;
    if (task.chain != nullptr && (aborts || !task.started)) task.chain->exact = false;
    task.withdrawn = aborts && task.kind == Kind::send && !task.started;
    unpost(task, Errc::canceled);
  }
  const InEngine inside(true);
  if (aborts) {
    engine.operations().abort(task.id);
  } else if (was_open && !task.has(option::inject) && random_.one_in(2)) {
    check(engine.operations().cancel(task.request.context), "a cancel did not find its context");
  } else {
    check(engine.operations().cancel(task.id) == was_open,
          "a cancel is wrong about whether its request is open");
  }
  expect(!at_once || !task.open, "a cancel or an abort did not take effect at once");
}

void Node::give_back(Task& receive) {
  if (receive.open && receive.parts.empty()) {
    unpost(receive, Errc::canceled);
    const InEngine inside(true);
    return engine.receiver().give_back(receive.id);
  }
  Task& message = receive.open ? *receive.parts.front().message : *std::exchange(receive.got, nullptr);
  // One that waits for an earlier receive's transfer has cut nothing yet.
  const bool waits = receive.open && engine.operations().find(receive.id)->stage == engine::Stage::waiting;
  if (receive.open && !waits && receive.parts.front().size < message.request.size &&
      !engine.receiver().keeps_cut_messages)
    message.cut = message.dropped = true;
  message.returned = true;
  receive.parts.clear();
  receive.verdict = Errc::canceled;
  const bool was_open = receive.open;
  world.note(was_open ? "a receive given back in transfer" : "a receive given back afterwards");
  offer(message);
  std::string bytes(message.content);
  const iovec segment{bytes.data(), bytes.size()};
  try {
    const InEngine inside(true);
    was_open ? engine.receiver().give_back(receive.id)
             : engine.receiver().give_back(
                   {*message.source->peer,
                    message.request.space,
                    message.request.tag,
                    message.has(option::has_data) ? std::optional(message.request.data) : std::nullopt,
                    receive.sequence,
                    bytes.size(),
                    {&segment, 1}});
    engine.receiver().restore_aside();
  } catch (const std::bad_alloc&) {
    engine.operations().abort(receive.id);
  }
  check(!receive.open, "a receive that was given back is still open");
}

// Completions

void Node::close(Task& task) {
  task.open = false;
  task.buffer.retire();
}

void Node::on_complete(const engine::Completion& completion) {
  const InEngine outside(false);
  auto* task = static_cast<Task*>(completion.context);
  check(task != nullptr && life == Life::running, "a completion came for no request");
  if (task == nullptr) return;
  if (task->kind == Kind::peek && !task->open && !task->parts.empty()) task = task->parts.front().message;
  check(task->open && completion.cookie == task->request.cookie, "a request completed twice");
  if (!failure().empty()) return;
  if (heap().failed) {
    if (!task->has(option::multiple) || completion.released) close(*task);
  } else if (task->kind == Kind::receive) {
    on_receive_ended(*task, completion);
  } else if (task->kind != Kind::peek) {
    on_requested(*task, completion);
  } else {
    if (task->parts.empty()) {
      check(completion.error == Errc::no_message ||
                (task->contact != nullptr && completion.error != Errc::ok && completion.peer->failure()),
            "a peek found a message that is not there");
    } else {
      check(completion.error == Errc::ok && completion.size == task->parts.front().size &&
                describes(completion, *task->parts.front().message),
            "a peek did not find the oldest message that matches");
      task->parts.clear();
    }
    close(*task);
  }
}

void Node::on_requested(Task& task, const engine::Completion& completion) {
  Contact& contact = *task.contact->actual;
  if (task.started) --contact.running;
  if (task.frames > 0 && !task.withdrawn) contact.queue.remove(&task);
  check(completion.peer == contact.peer.get(), "a completion names the wrong peer");
  check(completion.error != Errc::ok || (task.frames == 0 && completion.size == task.request.size),
        "a request succeeded that has not been sent");
  task.kind == Kind::send ? on_sent(task, completion) : on_accessed(task, completion);
  close(task);
}

void Node::on_sent(Task& task, const engine::Completion& completion) {
  const Contact& contact = *task.contact->actual;
  if (completion.error == Errc::ok) {
    const bool answered = task.has(option::on_delivery) ||
                          (task.has(option::on_arrival) && !contact.end->traits().commit_is_arrival);
    check(task.taken || !(task.offered || task.has(option::on_match)), "a send ended before its match");
    check(task.taken || !answered || (task.source != nullptr && task.missing == 0),
          "a send ended before its delivery");
  } else if (completion.error == Errc::canceled) {
    check(task.aborted || task.dropped || (task.cancel_asked && (!task.started || task.retracted)),
          "a send was canceled although its message may be received");
    if (task.retracted) world.note("an offer retracted");
  } else {
    const bool refused = completion.error == Errc::peer_lost && contact.remote.life != Life::running;
    check((completion.error == contact.loss || refused) && completion.reason != nullptr,
          "a send failed for no reason");
  }
}

void Node::on_receive_ended(Task& task, const engine::Completion& completion) {
  const bool multiple = task.has(option::multiple);
  const std::vector<iovec>& segments = task.buffer.segments();
  const auto part = std::ranges::find_if(task.parts, [&](const Task::Part& candidate) {
    return !multiple || completion.buffer == static_cast<char*>(segments[0].iov_base) + candidate.offset;
  });
  if (!completion.has_message || part == task.parts.end()) {
    check(!task.posted && task.parts.empty() && completion.error == task.verdict && completion.size == 0 &&
              (multiple ? !completion.has_message && completion.released : completion.error != Errc::ok),
          "a receive ended that the reference has not ended");
  } else {
    const Task& message = *part->message;
    check(describes(completion, message), "a receive got another message than the reference gave it");
    if (message.cut) {
      check(completion.error == Errc::truncated && completion.size == 0,
            "a message that was cut is passed off as whole");
    } else if (completion.error == Errc::ok || completion.error == Errc::truncated) {
      const std::string bytes =
          task.has(option::any_size)
              ? std::string(reinterpret_cast<const char*>(completion.bytes->get()), completion.size)
              : task.buffer.read(part->offset, part->size);
      const bool kept = completion.error == Errc::truncated && engine.receiver().keeps_cut_messages;
      check(!kept ||
                (completion.bytes != nullptr &&
                 message.content == std::string_view(reinterpret_cast<const char*>(completion.bytes->get()),
                                                     message.request.size)),
            "a message that was cut has not been kept whole");
      task.got = completion.error == Errc::ok || kept ? part->message : nullptr;
      task.sequence = completion.sequence;
      if (task.has(option::any_size)) world.note("a receive of any size");
      const std::size_t overflow = message.request.size - part->size;
      check(completion.size == part->size && completion.overflow == overflow &&
                (completion.error == Errc::truncated) == (overflow > 0),
            "a receive reports the wrong size");
      check(!message.withdrawn && bytes == message.content.substr(0, part->size),
            "a receive got the wrong bytes");
      world.note(overflow > 0 ? "a truncation" : multiple ? "a part of a multiple receive" : "a receive");
    } else {
      const bool given_up = message.offered && message.aborted;
      const bool cut = (message.offered || message.missing > 0) && message.source->end->severed();
      const bool closing =
          completion.error == Errc::peer_lost && message.source->remote.life != Life::running;
      check(completion.error == Errc::canceled
                ? task.aborted || given_up
                : (completion.error == message.source->loss && (cut || given_up)) || (closing && given_up),
            "a message was lost");
      part->message->dropped |= task.aborted;
      world.note(task.aborted ? "a receive aborted in transfer" : "a sender lost in transfer");
    }
    task.parts.erase(part);
    check(
        !completion.released || (multiple && !task.posted && task.parts.empty() && task.verdict == Errc::ok),
        "a multiple receive was released too early");
  }
  if (multiple && !completion.released) return;
  check(task.has(option::any_size) || task.buffer.blank_from(task.used), "a receive wrote past its message");
  close(task);
}

/// Nothing is in flight, so whatever is open must be waiting for the program.
void Node::check_settled() {
  if (life != Life::running) return;
  for (const Task* task : tasks) {
    if (!task->open) continue;
    if (task->kind == Kind::receive) {
      expect(task->posted && task->parts.empty(), "a receive has stalled");
    } else if (task->started) {
      expect(task->offered && task->source != nullptr && !task->taken && !task->retracted,
             "a request has stalled after its start");
    } else {
      const Contact& contact = *task->contact->actual;
      expect(contact.running > 0 && !contact.queue.empty() && contact.queue.front()->has(option::after_all),
             "a request has stalled before its start");
    }
  }
  for (const Contact& contact : contacts) {
    const bool ready = contact.end && !contact.end->closed() && contact.end->attached();
    expect(!ready || contact.credit + contact.held > contact.first_grant / 4 * 3, "credit has leaked");
  }
}

}  // namespace sennit::sim
