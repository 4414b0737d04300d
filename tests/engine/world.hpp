// Many engines in one thread, driven by one seed. Beside each runs a naive reference: it sees every post and
// every frame just before the engine does, and says which completions must follow.
#pragma once

#include <list>
#include <map>

#include "engine/engine.hpp"
#include "engine/link.hpp"

namespace sennit::sim {

namespace option = engine::option;

class Node;
class World;
struct Chain;
struct Contact;

/// A request, and all that the reference knows of it. A send also stands for its message.
struct Task {
  enum class Kind { send, receive, peek, write, read, atomic };

  /// A message that a receive has taken, and that is still to be reported.
  struct Part {
    Task* message;
    std::size_t offset;
    std::size_t size;
  };

  [[nodiscard]] bool has(std::uint32_t bits) const { return (request.options & bits) != 0; }

  Kind kind{};
  Contact* contact = nullptr;  ///< Null for any source.
  engine::Request request;
  Buffer buffer;
  engine::OperationId id{};
  bool open = true;
  bool cancel_asked = false;
  bool aborted = false;
  std::string_view content;  ///< Of a send or a write.
  std::size_t frames = 1;    ///< How many it has yet to start.
  bool started = false;

  // A message.
  Contact* source = nullptr;  ///< Its sender, as the receiver knows it; null until its frame has arrived.
  wire::Id wire_id{};
  std::size_t missing = 0;  ///< Its bytes that have not arrived.
  bool offered = false;
  bool taken = false;
  bool retracted = false;
  bool dropped = false;    ///< The receive that had taken it was aborted.
  bool withdrawn = false;  ///< It was aborted before it started, and only keeps its place.
  bool needless = false;   ///< Nothing follows that place.
  bool returned = false;   ///< A receive has given it back.
  bool cut = false;        ///< That receive was too small for it.
  std::uint64_t arrival = 0;

  // A receive or a peek.
  std::vector<Part> parts;
  std::size_t used = 0;
  bool posted = false;
  Task* got = nullptr;  ///< The message that it has received whole, and could give back.
  std::uint64_t sequence = 0;
  Errc verdict = Errc::ok;  ///< How it must end; also of an access.

  // An access.
  Chain* chain = nullptr;
  std::string fetched;  ///< What it must get.
  bool noticed = false;
};

/// Accesses to a pair of regions of their own, each fenced behind the last so that the outcome is known.
struct Chain {
  struct Target {
    std::unique_ptr<memory::Region> region;
    Buffer memory;
    std::string shadow;
  };

  Node* node = nullptr;
  std::array<Target, 2> targets;
  std::size_t open_tasks = 0;
  bool exact = true;  ///< No access was stopped at an unknown point.
  bool whole = true;  ///< Each access has ended as planned.
  bool closed = false;
};

/// One node's handle on another.
struct Contact final : Tap {
  Contact(Node& node, Node& remote);

  Task* on_commit(wire::Header header, Bytes body) override;
  void on_frame(wire::Header header, Bytes body, Task* task) override;
  void on_payload(std::size_t size) override;

  Node& node;
  Node& remote;
  std::unique_ptr<engine::Peer> peer;
  Contact* actual = this;
  bool alias = false;
  std::unique_ptr<End> end;
  bool dialling = false;
  bool said_goodbye = false;
  bool lingering = false;
  Errc loss = Errc::ok;  ///< What its operations fail with just now.

  std::list<Task*> queue;  ///< Posted, and not yet started.
  std::size_t running = 0;
  std::size_t sends = 0;
  Task* arriving = nullptr;
  std::size_t first_grant = 0;
  std::size_t credit = 0;  ///< What the node has granted, less what has arrived.
  std::size_t held = 0;    ///< The charge for messages that nothing has taken.
};

/// An engine, the front end that drives it, and its reference.
class Node final : engine::Environment, engine::Listener {
 public:
  enum class Life { running, closing, leaving, gone };

  explicit Node(World& world);

  /// Uses up the engine's credit on other peers, so that a few messages exhaust what is left.
  void starve();

  // messages.cpp
  void send(Contact& contact, std::size_t size, std::uint32_t options);
  void receive(Contact* contact, std::size_t size, std::uint32_t options, const Task* like = nullptr);
  void peek(Contact* contact, std::uint32_t options);
  void receive_claimed(bool discards);
  /// Receives one message that waits; false if there is none.
  bool receive_waiting();
  void cancel(Task& task, bool aborts);
  void give_back(Task& receive);
  void on_message(Contact& from, Task& message);
  void on_retract(Contact& from, wire::Id id);
  void check_settled();

  // accesses.cpp
  void access(Contact& contact, std::size_t span);
  void close_regions(Chain& chain);

  // world.cpp
  /// Moves a contact one step through its life; false if it has none to take.
  bool tend(Contact& contact);
  bool progress();
  void begin_close();
  void die();
  void end(Contact& contact);
  void check_empty();

  World& world;
  memory::RegionTable regions;
  engine::Engine engine;
  Life life = Life::running;
  bool starved = false;
  std::deque<Contact> contacts;  ///< One for each node, and then the aliases.
  std::vector<Task*> tasks;

 private:
  void dial(engine::Peer& peer) override;
  void poll_soon() override {}
  std::string name_of(const engine::Peer& /*peer*/) override { return "a simulated peer"; }
  void on_ended(engine::Peer& peer) override;
  void on_complete(const engine::Completion& completion) override;
  void on_access(const engine::Access& access) override;

  Task& make_task(Task::Kind kind, Contact* contact, std::size_t size, std::uint32_t options);
  template <typename Call>
  void post(Task& task, Call&& call);
  void close(Task& task);
  void choose_pattern(Task& task, const Task* like);
  [[nodiscard]] std::list<Task*>::iterator find_unexpected(const Task& receive);
  void offer(Task& message);
  bool pair(Task& receive, Task& message);
  void take_unexpected(Task& receive);
  void unpost(Task& receive, Errc verdict);
  void fail_receives(Contact& contact);
  void on_requested(Task& task, const engine::Completion& completion);
  void on_sent(Task& task, const engine::Completion& completion);
  void on_receive_ended(Task& task, const engine::Completion& completion);
  void on_accessed(Task& task, const engine::Completion& completion);
  void post_access(Contact& contact, Chain& chain, std::size_t span);
  void resolve_dial(Contact& contact);

  Random& random_;
  std::uint64_t arrivals_ = 0;
  std::list<Task*> posted_;
  std::list<Task*> unexpected_;
  std::vector<std::pair<Task*, Task*>> claims_;  ///< A peek and its message.
  std::vector<std::uint64_t> spare_keys_;
  Drain drain_;
  std::deque<engine::Peer> ballast_;
};

/// How often each thing of interest has happened, so that a test can tell that the seeds reach it.
using Tally = std::map<std::string_view, std::size_t>;

class World {
 public:
  World(std::uint64_t seed, Tally& tally);
  /// Afterwards, and once the world has been destroyed, failure() has the outcome.
  void run();

  /// Two ends for the pair, which each side attaches when it gets to it.
  void link(Contact& contact);
  void note(std::string_view event) { ++tally_[event]; }
  std::size_t choose_size(const Contact* contact);

  Random random;
  std::deque<Task> tasks;
  std::deque<Chain> chains;
  std::deque<Node> nodes;
  std::size_t tags;
  std::size_t spaces;
  bool perilous;  ///< Peers may die, close or be unreachable.

 private:
  void act();
  void strike(Node& node, Contact& contact);
  void step_network();
  void settle();

  Tally& tally_;
  std::vector<int> menu_;  ///< Each kind of action, as often as this seed favours it.
  std::size_t large_transfers_;
};

/// A post that throws has not happened.
template <typename Call>
void Node::post(Task& task, Call&& call) {
  // The engine may keep no pointer to these.
  const std::vector<iovec> segments = task.buffer.segments();
  engine::Request request = task.request;
  request.segments = segments;
  if (task.kind != Task::Kind::receive && task.kind != Task::Kind::peek) {
    task.contact->actual->queue.push_back(&task);
  }
  try {
    const InEngine inside(true);
    expect(call(request) == Errc::ok, "a post was refused");
  } catch (const std::bad_alloc&) {
    check(task.open, "a post completed and then threw");
    close(task);
  }
  if (task.has(option::inject)) task.buffer.retire();
}

}  // namespace sennit::sim
