// An endpoint's peers: who each one is, under whichever names it is known, and when it can be forgotten.
#pragma once

#include <functional>
#include <map>
#include <set>

#include "base/list.hpp"
#include "engine/engine.hpp"
#include "wireup/dialer.hpp"

namespace sennit::runtime {

struct Record : ListHook<> {
  Record(engine::Engine& engine, std::uint64_t number) : peer(engine, this), serial(number) {}

  engine::Peer peer;
  std::uint64_t serial;                 ///< Names its dials and connections.
  std::optional<wire::Address> target;  ///< Missing while it is known only because it dialled us.
  std::optional<wire::Identity> identity;
  std::vector<Ip> ips;  ///< This and the port are where it says that it listens.
  std::uint16_t port = 0;
  std::string name;  ///< This and the feature bits are what it said in its greeting.
  std::uint64_t features = 0;
  /// What it says may hold only in a network of its own, as behind NAT. These lead to it from here.
  std::vector<SocketAddress> proven;
  bool is_self = false;
  bool named = false;      ///< The program has asked for it by an address.
  bool joining = false;    ///< A link's handshake with it is under way.
  bool greeted = false;    ///< The connector has made its one connection.
  std::uint8_t links = 0;  ///< Those that both ends have and that are still to be tried.
  std::string_view link;   ///< This and the reason outlive the channel.
  std::string reason;
  std::string privacy;  ///< The end of the reason, for a peer that is not reached by a Unix socket.
  bool encrypted = false;
  os::Time deadline = os::never;  ///< For a link's handshake, or for the receives of a peer that has closed.
  std::uint64_t last_label = engine::Peer::no_label;  ///< For errors, once the front end has let go.
  unsigned holds = 0;

  /// It has no connection, and none is being made.
  [[nodiscard]] bool is_over() const {
    return peer.state() == engine::Peer::State::ended || peer.state() == engine::Peer::State::unconnected;
  }
  [[nodiscard]] std::string reason_for(const transport::Channel& channel) const {
    return channel.traits().reason + (privacy.empty() ? "" : "; " + privacy);
  }
  static Record& of(const engine::Peer& peer) { return *static_cast<Record*>(peer.owner); }
};

class Directory {
 public:
  /// `is_own` tells whether an IP address is this host's.
  Directory(engine::Engine& engine, bool (*is_own)(const Ip&)) : engine_(engine), is_own_(is_own) {}

  Record& add();
  /// Records and dials are numbered from one count.
  std::uint64_t next_serial() { return ++serials_; }
  void reach(Record& record) { engine_.reach(record.peer); }
  void release(Record& record) {
    if (--record.holds == 0) watch(record);
  }
  /// A peer that ended before the program named it, while messages from it wait; otherwise null.
  [[nodiscard]] Record* unmet(const wire::Identity& identity) const;
  /// The living peer that an address names, new if need be. A peer that ended before anyone named it stands
  /// for as long as messages from it wait.
  Record& for_address(const wire::Address& address);
  /// The peer at the other end of a new connection. Records that turn out to name it become its aliases.
  Record& for_connection(const wireup::Connected& connected);
  /// A keyed dial has learnt whom it reached.
  void identify(Record& record, const wire::Identity& identity);
  /// It has ended, so its identity and its addresses are free for a new peer.
  void retire(Record& record);

  [[nodiscard]] Record* find(std::uint64_t serial);
  [[nodiscard]] Record* find(const wire::Identity& identity) const;
  std::map<std::uint64_t, Record>& all() { return records_; }
  /// Over every peer that there has been.
  [[nodiscard]] engine::Statistics totals() const;

  /// Whether nothing can refer to it again.
  [[nodiscard]] static bool forgettable(const Record& record);
  void forget(Record& record);

  /// It has a deadline, or may be forgettable.
  void watch(Record& record) {
    if (!record.linked()) watched_.push_back(record);
  }
  /// Stops watching each record, and then visits it.
  void for_each_watched(const std::function<void(Record&)>& visit);

 private:
  [[nodiscard]] std::vector<SocketAddress> proven_by(const wireup::Connected& connected) const;
  Record& for_keyed(const wire::Address& address);
  void make_alias(Record& alias, Record& actual);

  engine::Engine& engine_;
  bool (*is_own_)(const Ip&);
  List<Record> watched_;
  std::map<std::uint64_t, Record> records_;
  std::map<wire::Identity, Record*> living_;
  std::map<wire::Identity, Record*> departed_;  ///< The last of each identity that has ended.
  engine::Statistics forgotten_;
  std::uint64_t serials_ = 0;
  bool keyed_targets_ = false;
};

}  // namespace sennit::runtime
