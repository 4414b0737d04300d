// A seeded simulation of one endpoint's peers. The directory, the dials and the engine are the shipped ones.
// The connector, the links and the clock are played, and a seed chooses the order of everything that they do.
#include "runtime/peering.hpp"

#include <gtest/gtest.h>

#include <deque>
#include <list>
#include <random>

#include "base/text.hpp"

namespace sennit::runtime {
namespace {

using namespace std::chrono_literals;
using State = engine::Peer::State;
using Tally = std::set<std::string>;

constexpr auto connect_timeout = 2s;
constexpr std::uint16_t port = 7000;
constexpr unsigned places = 3;
/// Its servers are behind NAT, and advertise the address of place 0.
constexpr unsigned behind_nat = places - 1;

Ip ip_of(unsigned place) { return Ip::parse(fmt::format("10.0.0.{}", place + 1)).value(); }

/// One life of a remote endpoint.
struct Server {
  wire::Address address;
  wire::Identity identity;
  unsigned place;
  std::uint64_t died_at = UINT64_MAX;  ///< A step of the simulation.

  [[nodiscard]] bool alive() const { return died_at == UINT64_MAX; }
};

/// A connection, from its greeting on.
struct Wire final : transport::Channel {
  Wire(const Server& other, std::uint64_t record) : server(other), serial(record) {}
  std::byte* reserve(std::size_t /*size*/) override { return room.data(); }
  void commit(wire::Header /*header*/, bool /*more*/) override {}
  void close() override {}

  const Server& server;
  std::uint64_t serial;
  std::array<std::byte, wire::guaranteed_body> room{};
};

class World final : engine::Environment, engine::Listener, wireup::Dialer {
 public:
  World(std::uint64_t seed, Tally& tally) : random_(seed), tally_(tally) {}

  void run() {
    for (unsigned place = 0; place < places; ++place) start_server(place);
    for (unsigned steps = 50 + pick(400); steps > 0; --steps) {
      pick(3) == 0 ? act() : work(true);
      expect_right_places();
    }
    settle();
    for (const Call& call : calls_) EXPECT_TRUE(call.dial.done) << "a dial hangs";
    for (const Held& held : held_)
      EXPECT_NE(held.peer->actual().state(), State::connecting) << "a peer hangs";
    expect_right_places();
    expect_agreement();

    // Whatever has happened, each server can be reached now.
    for (unsigned place = 0; place < places; ++place) {
      if (listener_at(place) == nullptr) start_server(place);
      const Call& call = connect(place, nullptr, std::nullopt);
      settle();
      EXPECT_FALSE(call.dial.failure) << call.dial.failure->what();
    }

    for (Server& server : servers_) server.died_at = std::min(server.died_at, step_);
    while (!held_.empty()) release();
    settle();
    EXPECT_EQ(directory_.all().size(), 0U) << "dead peers are kept";
    EXPECT_EQ(joining_, 0U);
  }

 private:
  struct Call {
    Dial dial;
    unsigned place = 0;
    const Server* named = nullptr;  ///< Null for HOST:PORT.
    std::set<std::uint64_t> lost;   ///< The records that had ended when it began.
    std::uint64_t began_at = 0;
  };
  struct Held {
    engine::Peer* peer;
    unsigned place;
  };
  struct Attempt {
    wireup::DialId id{};
    wireup::Target target;
    os::Time deadline;
    std::optional<wire::Identity> identity;
  };

  unsigned pick(std::size_t count) { return static_cast<unsigned>(random_() % count); }
  template <typename Container>
  auto any_of(Container& all) {
    return std::next(all.begin(), pick(all.size()));
  }

  // The other hosts.

  void start_server(unsigned place) {
    wire::Address address{.port = port, .ips = {ip_of(place == behind_nat ? 0 : place)}};
    store(address.secret.data(), servers_.size());
    servers_.push_back({address, wire::Identity::of(address.secret), place});
  }

  Server* listener_at(unsigned place) {
    const auto found = std::ranges::find_if(
        servers_, [&](const Server& server) { return server.place == place && server.alive(); });
    return found == servers_.end() ? nullptr : &*found;
  }

  const Server& server_of(const wire::Identity& identity) {
    return *std::ranges::find(servers_, identity, &Server::identity);
  }

  // The program.

  Call& connect(unsigned place, const Server* named, std::optional<os::Time> deadline) {
    Call& call = calls_.emplace_back(Call{.place = place, .named = named, .began_at = step_});
    for (const auto& [serial, record] : directory_.all()) {
      if (record.peer.state() == State::ended) call.lost.insert(serial);
    }
    call.dial.on_done = [this, &call](Dial&) { judge(call); };
    dials_.start(call.dial, {address_of(place, named)}, deadline);
    return call;
  }

  static wire::Address address_of(unsigned place, const Server* named) {
    return named != nullptr ? named->address : wire::Address::keyed_at({ip_of(place)}, port);
  }

  void judge(const Call& call) {
    if (call.dial.failure) {
      tally_.insert(call.dial.failure->code() == Errc::timed_out ? "dial timed out" : "dial failed");
      return;
    }
    const Record& record = Record::of(*call.dial.peer);
    const Server& server = server_of(record.identity.value());
    EXPECT_FALSE(call.lost.contains(record.serial)) << "a dial gave a lost peer";
    if (call.named != nullptr) {
      EXPECT_EQ(&server, call.named) << "a dial gave another peer";
    } else {
      EXPECT_EQ(server.place, call.place) << "a dial gave a peer that listens elsewhere";
      EXPECT_GE(server.died_at, call.began_at) << "a dial gave a peer that had died before it";
    }
    held_.push_back({call.dial.peer, call.place});
  }

  void release() {
    const auto held = any_of(held_);
    directory_.release(Record::of(*held->peer));
    held_.erase(held);
  }

  void act() {
    ++step_;
    const Server* named = &*any_of(servers_);
    const unsigned place = named->place;
    if (place == behind_nat || pick(2) == 0) named = nullptr;
    Server* listener = listener_at(place);
    switch (pick(8)) {
      case 0:
      case 1:
        connect(place, named, pick(2) == 0 ? std::optional(now_ + pick(3000) * 1ms) : std::nullopt);
        return;
      case 2:
        if (calls_.empty()) return;
        dials_.cancel(calls_.back().dial);
        return calls_.pop_back();
      case 3: {
        wire::Address address = address_of(place, named);
        // The socket address that a connected server gives for itself names it, even behind NAT.
        const Record* met = listener == nullptr ? nullptr : directory_.find(listener->identity);
        if (met != nullptr && met->greeted && pick(2) == 0) {
          address = wire::Address::keyed_at(listener->address.ips, port);
          address.mark = listener->identity.mark();
        }
        Record& record = directory_.for_address(address);
        ++record.holds;
        return held_.push_back({&record.peer, place});
      }
      case 4:
        return held_.empty() ? void() : engine_.reach(any_of(held_)->peer->actual());
      case 5:
        return held_.empty() ? void() : release();
      case 6:
        if (listener == nullptr) return start_server(place);
        listener->died_at = step_;
        return;
      default:
        if (listener != nullptr && !connected_.contains(listener->identity)) greet(*listener, false);
    }
  }

  // The connector, as wireup/dialer.hpp specifies it.

  void dial(wireup::DialId id, wireup::Target target, std::optional<os::Time> deadline) override {
    Attempt attempt{id, std::move(target), deadline.value_or(now_ + connect_timeout)};
    if (!attempt.target.address.keyed) attempt.identity = wire::Identity::of(attempt.target.address.secret);
    commands_.emplace_back([this, attempt] { attempts_.push_back(attempt); });
  }
  void cancel(wireup::DialId id) override {
    commands_.emplace_back(
        [this, id] { attempts_.remove_if([&](const Attempt& attempt) { return attempt.id == id; }); });
  }
  void forget(const wire::Identity& identity) override {
    commands_.emplace_back([this, identity] { connected_.erase(identity); });
  }

  void greet(const Server& server, bool dialled) {
    connected_.insert(server.identity);
    inbox_.emplace_back(wireup::Connected{server.identity,
                                          {.port = port, .ips = server.address.ips},
                                          SocketAddress{ip_of(server.place), port},
                                          {.dialled = dialled}});
  }

  void advance(std::list<Attempt>::iterator attempt) {
    const wire::Address& address = attempt->target.address;
    const Server* server = listener_at(address.ips.front().octets.back() - 1);
    if (server != nullptr && !address.keyed && server->identity != attempt->identity) server = nullptr;
    if (attempt->identity && connected_.contains(*attempt->identity)) {
      inbox_.emplace_back(wireup::DialRedundant{attempt->id});
    } else if (now_ >= attempt->deadline || (server == nullptr && !address.keyed)) {
      inbox_.emplace_back(wireup::DialFailed{attempt->id, {Errc::unreachable, "nobody answers"}});
    } else if (server != nullptr && server->identity != attempt->identity) {
      if (attempt->identity) tally_.insert("a successor answered a dial");
      attempt->identity = server->identity;
      inbox_.emplace_back(wireup::Identified{attempt->id, server->identity});
      return;
    } else {
      if (server != nullptr) greet(*server, true);
      return;
    }
    attempts_.erase(attempt);
  }

  // The worker and its links.

  void dial(engine::Peer& peer) override { peering_.dial(Record::of(peer)); }
  void poll_soon() override {}
  std::string name_of(const engine::Peer& /*peer*/) override { return "peer"; }
  void on_ended(engine::Peer& peer) override { peering_.on_ended(Record::of(peer), now_); }
  void on_complete(const engine::Completion& /*completion*/) override {}
  void on_access(const engine::Access& /*access*/) override {}

  void deliver() {
    std::visit(
        [&]<typename Event>(const Event& event) {
          if constexpr (std::is_same_v<Event, wireup::Connected>) {
            wires_.emplace_back(server_of(event.identity), peering_.on_event(event, now_).serial);
          } else if constexpr (!std::is_same_v<Event, wireup::StreamOffered>) {
            peering_.on_event(event);
          }
        },
        inbox_.front());
    inbox_.pop_front();
  }

  void poll(std::list<Wire>::iterator wire, bool faulty) {
    Record* record = directory_.find(wire->serial);
    if (record == nullptr || record->peer.state() == State::ended) {
      wires_.erase(wire);
    } else if (!wire->server.alive() || (faulty && pick(8) == 0)) {
      tally_.insert(record->joining ? "lost while joining" : "lost");
      engine_.end(record->peer, {Errc::peer_lost, "reset"});
    } else if (record->joining) {
      peering_.on_joined(*record, *wire);
    }
  }

  void tick(std::chrono::milliseconds time) {
    now_ += time;
    peering_.tend(now_, [&](const Record& record) {
      EXPECT_EQ(std::ranges::count(held_, &record.peer, &Held::peer), 0) << "a held peer was forgotten";
    });
    dials_.expire(now_);
  }

  void work(bool faulty) {
    ++step_;
    const unsigned choice = pick(faulty ? 6 : 5);
    if (choice == 0 && !commands_.empty()) {
      commands_.front()();
      commands_.pop_front();
    }
    if (choice == 1 && !attempts_.empty()) advance(any_of(attempts_));
    if (choice == 2 && !inbox_.empty()) deliver();
    if (choice == 3 && !wires_.empty()) poll(any_of(wires_), faulty);
    if (choice == 4) dials_.settle();
    if (choice == 5) tick(pick(8) == 0 ? 1s : 20ms);
  }

  void expect_right_places() {
    for (const Held& held : held_) {
      const Record& record = Record::of(held.peer->actual());
      if (&record.peer != held.peer) tally_.insert("an alias");
      if (!record.greeted) continue;
      EXPECT_EQ(server_of(record.identity.value()).place, held.place) << "an address names another peer";
    }
  }

  /// Nothing fails any more, and every deadline passes.
  void settle() {
    for (unsigned round = 0; round < 5; ++round) {
      for (std::size_t steps =
               100 + 30 * (attempts_.size() + commands_.size() + inbox_.size() + wires_.size());
           steps > 0; --steps)
        work(false);
      tick(1s);
    }
  }

  void expect_agreement() {
    std::set<wire::Identity> living;
    for (const auto& [serial, record] : directory_.all()) {
      if (record.peer.state() != State::connected) continue;
      EXPECT_TRUE(living.insert(record.identity.value()).second) << "one endpoint is two peers";
    }
    EXPECT_TRUE(living == connected_) << "the connector counts other connections than the directory";
  }

  std::mt19937_64 random_;
  Tally& tally_;
  std::uint64_t step_ = 0;
  os::Time now_;
  std::list<Server> servers_;
  std::list<Wire> wires_;
  std::list<Call> calls_;
  std::vector<Held> held_;

  std::deque<std::function<void()>> commands_;
  std::list<Attempt> attempts_;
  std::set<wire::Identity> connected_;
  std::deque<wireup::ConnectorEvent> inbox_;

  std::atomic<unsigned> joining_{0};
  memory::RegionTable regions_;
  engine::Engine engine_{*this, *this, regions_};
  Directory directory_{engine_, [](const Ip&) { return false; }};
  Dials dials_{directory_, *this};
  Peering peering_{engine_, directory_, dials_, *this, connect_timeout, joining_};
};

std::uint64_t number_in(const char* variable, std::uint64_t otherwise) {
  const char* text = std::getenv(variable);
  return text == nullptr ? otherwise : parse_count(text).value();
}

TEST(Peering, HoldsUnderEverySeed) {
  constexpr std::uint64_t usual_seeds = 500;
  const std::uint64_t first = number_in("SENNIT_SIM_SEED", 1);
  const std::uint64_t count = number_in("SENNIT_SIM_SEEDS", usual_seeds);
  Tally tally;
  for (std::uint64_t seed = first; seed < first + count && !HasFailure(); ++seed) {
    SCOPED_TRACE(testing::Message() << "SENNIT_SIM_SEED=" << seed << " SENNIT_SIM_SEEDS=1");
    World(seed, tally).run();
  }
  if (count >= usual_seeds && !HasFailure()) {
    EXPECT_EQ(tally.size(), 6U) << "The seeds no longer reach every kind of event.";
  }
}

}  // namespace
}  // namespace sennit::runtime
