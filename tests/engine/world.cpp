// The life of peers, and what a seed makes of a run.
#include "engine/world.hpp"

#include <algorithm>

#include "engine/front_end.hpp"

namespace sennit::sim {
namespace {

using State = engine::Peer::State;
using Life = Node::Life;

enum class Action {
  send,
  receive,
  receive_waiting,
  multiple,
  peek,
  claimed,
  cancel,
  abort,
  give_back,
  access,
  close_region
};

Contact& contact_of(const engine::Peer& peer) { return *static_cast<Contact*>(peer.owner); }

Contact& contact_to(Node& node, const Node& remote) {
  return *std::ranges::find(node.contacts, &remote, [](const Contact& contact) { return &contact.remote; });
}

}  // namespace

Contact::Contact(Node& node, Node& remote)
    : node(node), remote(remote), peer(std::make_unique<engine::Peer>(node.engine, this)) {}

Node::Node(World& world) : world(world), engine(*this, *this, regions), random_(world.random) {
  engine.receiver().multiple_minimum = random_.among({0, 64, 5000});
  engine.receiver().keeps_cut_messages = random_.one_in(2);
}

void Node::starve() {
  starved = true;
  const std::uint64_t none = 0;
  while (ballast_.size() < 80) {
    engine::Peer& peer = ballast_.emplace_back(engine, nullptr);
    engine.connect(peer, drain_);
    if (ballast_.size() > 2) continue;
    // The largest windows are for peers that have sent much.
    const std::array<std::uint64_t, 3> tag_id_size{0, 1, std::uint64_t{1} << 40};
    feed(peer, wire::Type::offer, wire::flag::has_id, bytes_of(tag_id_size));
    feed(peer, wire::Type::retract, 0, bytes_of(tag_id_size[1]));
    for (int ask = 0; ask < 5; ++ask)
      feed(peer, wire::Type::credit, wire::flag::credit_request, bytes_of(none));
  }
}

void Node::dial(engine::Peer& peer) {
  check(!std::exchange(contact_of(peer).dialling, true), "a peer was dialled twice");
}

void Node::on_ended(engine::Peer& peer) {
  const bool may_fail = heap().in_engine;
  const InEngine outside(false);
  Contact& contact = contact_of(peer);
  contact.loss = peer.failure()->code();
  check(contact.loss == Errc::peer_lost || (contact.loss == Errc::exhausted && heap().failed),
        peer.failure()->what());
  contact.dialling = false;
  contact.lingering = contact.said_goodbye;
  contact.queue.clear();
  if (!contact.lingering) fail_receives(contact);
  if (contact.end && !contact.end->attached()) contact.end->vanish();
  const InEngine inside(may_fail);
  risk_allocation();
}

void Node::end(Contact& contact) { engine.end(*contact.peer, {Errc::peer_lost, "it was let go"}); }

void Node::resolve_dial(Contact& contact) {
  contact.dialling = false;
  const bool refused =
      contact.remote.life == Life::gone || contact_to(contact.remote, *this).loss != Errc::ok;
  if (refused || (world.perilous && random_.one_in(6))) {
    contact.loss = Errc::unreachable;
    contact.queue.clear();
    fail_receives(contact);
    engine.give_up(*contact.peer, {Errc::unreachable, "nobody answered"});
    contact.loss = Errc::ok;
    return world.note("a dial that failed");
  }
  if (!contact.alias) return world.link(contact);
  Contact& actual = contact_to(*this, contact.remote);
  contact.actual = &actual;
  actual.queue.splice(actual.queue.end(), contact.queue);
  for (Task* receive : std::list(posted_)) take_unexpected(*receive);
  if (actual.loss != Errc::ok) fail_receives(actual);
  engine.merge(*contact.peer, *actual.peer);
  world.note("a merge");
}

bool Node::tend(Contact& contact) {
  if (life == Life::gone) return false;
  if (contact.end && !contact.end->attached() && !contact.end->closed()) {
    contact.dialling = false;
    if (contact.peer->state() == State::unconnected) {
      contact.peer->set_connecting();
    } else {
      const InEngine inside(true);
      engine.connect(*contact.peer, *contact.end);
    }
  } else if (contact.dialling) {
    // An alias takes its time, so that requests pile up behind it.
    if (!contact.alias || random_.one_in(40)) resolve_dial(contact);
  } else if (contact.lingering) {
    if (!random_.one_in(20)) return true;
    contact.lingering = false;
    fail_receives(contact);
    engine.end_receives(*contact.peer);
  } else {
    return contact.end && contact.end->step();
  }
  return true;
}

void Node::begin_close() {
  life = Life::closing;
  for (Task* message : std::exchange(unexpected_, {})) message->taken = true;
  for (const auto& [claim, message] : std::exchange(claims_, {})) message->taken = true;
  posted_.clear();
  engine.stop();
  for (Task* task : tasks) {
    if (task->chain != nullptr) task->chain->exact = false;
    if (!task->open || task->has(option::inject)) continue;
    task->aborted = true;
    task->withdrawn = task->kind == Task::Kind::send && !task->started;
    if (task->contact != nullptr && !task->withdrawn) task->contact->actual->queue.remove(task);
    close(*task);
  }
  // A place need be kept only in front of a message that will leave.
  for (Contact& contact : contacts) {
    bool last = true;
    std::for_each(contact.queue.rbegin(), contact.queue.rend(), [&](Task* task) {
      last &= task->kind != Task::Kind::send || task->withdrawn;
      task->needless = last && task->withdrawn;
    });
  }
}

bool Node::progress() {
  if (life == Life::gone) return false;
  if (const InEngine inside(true); engine.progress()) return true;
  if (life == Life::running || engine.unsent().total() > 0) return false;
  for (Contact& contact : contacts) {
    expect(std::ranges::all_of(contact.queue, &Task::needless) || contact.loss != Errc::ok,
           "close left an injected request behind");
    if (life == Life::leaving) {
      end(contact);
    } else {
      engine::Engine::goodbye(*contact.peer);
    }
  }
  if (life == Life::leaving) {
    for (const Contact& contact : contacts) {
      check(contact.peer->unused(), "something is left in an engine that has closed");
    }
    world.note("a close");
  }
  life = life == Life::closing ? Life::leaving : Life::gone;
  return true;
}

void Node::die() {
  life = Life::gone;
  for (Contact& contact : contacts) {
    if (!contact.end) continue;
    contact.end->sever();
    contact.end->vanish();
  }
  for (Task* task : tasks) close(*task);
  world.note("a death");
}

void Node::check_empty() {
  if (life == Life::gone) return;
  if (heap().failed) {
    // The reference is of no use, so everything is ended from outside.
    for (Contact& contact : contacts) end(contact);
  }
  for (Task* task : tasks) {
    if (task->open && task->kind == Task::Kind::receive) cancel(*task, false);
    check(!task->open || life != Life::running, "a request never completed");
  }
  expect(life == Life::running, "a close never ended");
  if (heap().failed) engine.stop();
  check(engine.unsent().total() == 0, "bytes are left unsent");
  for (const Contact& contact : contacts) {
    check(contact.peer->unused(), "something still refers to a peer");
    check(!contact.end || contact.end->idle(), "an exposure or a pull is left");
  }
}

World::World(std::uint64_t seed, Tally& tally)
    : random(seed),
      tags(random.among({1, 4, 16, 200})),
      spaces(random.among({1, 1, wire::space_count})),
      perilous(random.one_in(2)),
      tally_(tally),
      large_transfers_(random.one_in(8) ? 2 : 0) {
  for (std::size_t count = random.among({1, 2, 2, 2, 3, 5}); count > 0; --count) nodes.emplace_back(*this);
  for (Node& node : nodes) {
    if (random.one_in(2)) node.starve();
    for (Node& remote : nodes) node.contacts.emplace_back(node, remote);
    if (random.one_in(2)) node.contacts.emplace_back(node, random.pick(nodes)).alias = true;
  }
  // Each seed leaves some actions out and dwells on others, which reaches corners that an even mix would not.
  for (int action = 0; action <= static_cast<int>(Action::close_region); ++action) {
    const bool major = action <= static_cast<int>(Action::receive_waiting);
    menu_.insert(menu_.end(), major ? random.among({0, 4, 8, 20}) : random.among({0, 0, 1, 3}), action);
  }
  menu_.insert(menu_.end(), 2, static_cast<int>(Action::send));
  heap().failed = false;
  heap().fails_in = random.one_in(4) ? 1 + random.below(random.among({40, 150, 400})) : 0;
}

void World::link(Contact& contact) {
  Contact& back = contact_to(contact.remote, contact.node);
  const Manner manner = Manner::choose(random);
  contact.end = std::make_unique<End>(random, manner, contact);
  if (&back != &contact) back.end = std::make_unique<End>(random, manner, back);
  End::join(*contact.end, *back.end);
}

std::size_t World::choose_size(const Contact* contact) {
  if (large_transfers_ > 0 && random.one_in(30)) {
    --large_transfers_;
    return random.among({MiB, 2 * MiB, 4 * MiB}) + random.among({0, 1, 100 * KiB});
  }
  const End* end = contact == nullptr ? nullptr : contact->actual->end.get();
  if (end == nullptr || !random.one_in(5)) return random.spread(40 * KiB) - 1;
  const transport::Traits& traits = end->traits();
  const std::size_t edge =
      random.among({traits.max_body - wire::max_envelope, traits.max_body - 48,
                    std::min(traits.eager_limit, 128 * KiB), 32 * KiB - wire::message_overhead});
  return edge + 1 - std::min(edge, random.below(3));
}

void World::act() {
  Node& node = random.pick(nodes);
  Contact& contact = random.pick(node.contacts);
  if (node.life != Life::running) return;
  if (perilous && random.one_in(150)) return strike(node, contact);
  Contact* source = random.one_in(2) ? &contact : nullptr;
  switch (const auto action = static_cast<Action>(random.pick(menu_))) {
    case Action::send: {
      // The reference keeps every message of a peer that has ended, and the engine only this many for
      // certain.
      if (perilous && ++contact_to(node, contact.remote).sends > 64) return;
      std::uint32_t options = 0;
      for (const std::uint32_t bit : {option::has_data, option::inject, option::more}) {
        if (random.one_in(4)) options |= bit;
      }
      if (random.one_in(4))
        options |= random.among({option::on_arrival, option::on_delivery, option::on_match});
      if (random.one_in(40))
        options |= random.among({option::after_all, option::after_writes, option::after_reads});
      return node.send(contact, choose_size(&contact), options);
    }
    case Action::receive:
      if (random.one_in(6)) return node.receive(source, 0, option::any_size);
      return node.receive(source, random.one_in(2) ? 40 * KiB : choose_size(source), 0);
    case Action::receive_waiting:
      node.receive_waiting();
      return;
    case Action::multiple:
      return node.receive(source, random.spread(200 * KiB) - 1, option::multiple);
    case Action::peek:
      return node.peek(source,
                       random.among({0, option::claim, option::discard, option::claim | option::discard}));
    case Action::claimed:
      return node.receive_claimed(random.one_in(3));
    case Action::cancel:
    case Action::abort:
      // Mostly a recent task, which may be in the middle of its transfer.
      for (unsigned tries = 0; tries < 8 && !node.tasks.empty(); ++tries) {
        Task& task = *node.tasks[node.tasks.size() - random.spread(node.tasks.size())];
        if (task.open || tries == 7) return node.cancel(task, action == Action::abort);
      }
      return;
    case Action::give_back:
      for (unsigned tries = 0; tries < 16 && !node.tasks.empty(); ++tries) {
        Task& task = *node.tasks[node.tasks.size() - random.spread(node.tasks.size())];
        if (task.kind == Task::Kind::receive && !task.has(option::multiple) &&
            (task.open || task.got != nullptr))
          return node.give_back(task);
      }
      return;
    case Action::access:
      return node.access(contact, choose_size(&contact));
    default:
      if (chains.empty()) return;
      Chain& chain = chains[chains.size() - random.spread(chains.size())];
      chain.node->close_regions(chain);
  }
}

void World::strike(Node& node, Contact& contact) {
  switch (random.below(4)) {
    case 0:
      return node.die();
    case 1:
      return node.begin_close();
    default:
      if (!contact.end) return;
      contact.end->sever();
      if (random.one_in(2)) node.end(contact);
  }
}

void World::step_network() {
  Node& node = random.pick(nodes);
  if (random.one_in(3)) {
    node.progress();
  } else {
    node.tend(random.pick(node.contacts));
  }
}

void World::settle() {
  std::size_t rounds = 0;
  // Two idle rounds, since a request for credit leaves without counting as progress.
  for (unsigned idle = 0; idle < 2 && failure().empty();) {
    bool worked = false;
    for (Node& node : nodes) {
      worked |= node.progress();
      for (Contact& contact : node.contacts) worked |= node.tend(contact);
    }
    idle = worked ? 0 : idle + 1;
    check(++rounds < 1'000'000, "frames flow for ever");
  }
  for (Node& node : nodes) node.check_settled();
}

void World::run() {
  const std::size_t pace = random.among({1, 4, 16, 60});
  for (std::size_t left = random.among({30, 150, 400}); left > 0 && failure().empty() && !heap().failed;
       --left) {
    act();
    for (std::size_t steps = random.below(pace + 1); steps > 0; --steps) step_network();
    if (random.one_in(100)) settle();
  }
  for (bool received = true; received && failure().empty();) {
    settle();
    received = false;
    for (Node& node : nodes) {
      while (node.life == Life::running && !heap().failed && node.receive_waiting()) received = true;
    }
  }
  heap().fails_in = 0;
  if (heap().failed) note("an allocation that failed");
  for (Node& node : nodes) {
    if (failure().empty()) node.check_empty();
  }
}

}  // namespace sennit::sim
