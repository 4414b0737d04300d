#include "runtime/directory.hpp"

#include <algorithm>

namespace sennit::runtime {

using State = engine::Peer::State;

Record& Directory::add() {
  const std::uint64_t serial = ++serials_;
  return records_.try_emplace(serial, engine_, serial).first->second;
}

Record* Directory::find(std::uint64_t serial) {
  const auto found = records_.find(serial);
  return found == records_.end() ? nullptr : &found->second;
}

Record* Directory::find(const wire::Identity& identity) const {
  const auto found = living_.find(identity);
  return found == living_.end() ? nullptr : found->second;
}

Record* Directory::unmet(const wire::Identity& identity) const {
  const auto found = departed_.find(identity);
  return found == departed_.end() || found->second->named || found->second->peer.unused() ? nullptr
                                                                                          : found->second;
}

/// An address that this host has too, such as a container bridge's, names only a peer on this host.
bool Directory::listens_at(const Record& record, const wire::Address& keyed) const {
  return record.port == keyed.port && std::ranges::any_of(keyed.ips, [&](const Ip& ip) {
           return std::ranges::count(record.ips, ip) > 0 && (record.same_host || !is_own_(ip));
         });
}

Record& Directory::for_address(const wire::Address& address) {
  Record* record = nullptr;
  if (address.keyed) {
    keyed_targets_ = true;
    for (auto& [serial, known] : records_) {
      const bool same = known.target && known.target->keyed && known.target->port == address.port &&
                        known.target->ips == address.ips;
      if (known.peer.state() != State::ended && (same || listens_at(known, address))) return known;
    }
    record = &add();
  } else {
    const auto identity = wire::Identity::of(address.secret);
    record = find(identity);
    if (record == nullptr) record = unmet(identity);
    if (record == nullptr) identify(*(record = &add()), identity);
  }
  record->target = address;
  record->named = true;
  return *record;
}

Record& Directory::for_connection(const wireup::Connected& connected) {
  Record* record = find(connected.identity);
  if (record == nullptr) identify(*(record = &add()), connected.identity);
  record->greeted = true;
  record->port = connected.details.port;
  record->ips = connected.details.ips;
  record->name = connected.details.name;
  record->features = connected.details.features;
  const std::optional<SocketAddress>& remote = connected.remote;
  record->same_host = !remote;
  // It is behind NAT, so here its own addresses lead to somebody else.
  if (connected.connection.dialled && remote &&
      std::ranges::count(record->ips, remote->ip.octets, &Ip::octets) == 0) {
    record->ips = {remote->ip};
    record->port = remote->port;
  }
  record->peer.set_connecting();
  if (!keyed_targets_) return *record;
  for (auto& [serial, other] : records_) {
    if (!other.identity && other.peer.state() != State::ended && other.target &&
        listens_at(*record, *other.target)) {
      make_alias(other, *record);
    }
  }
  return *record;
}

void Directory::identify(Record& record, const wire::Identity& identity) {
  if (record.peer.state() == State::ended || record.greeted || record.identity == identity) return;
  if (record.identity && find(*record.identity) == &record) living_.erase(*record.identity);
  if (Record* actual = find(identity)) return make_alias(record, *actual);
  record.identity = identity;
  living_.emplace(identity, &record);
}

void Directory::make_alias(Record& alias, Record& actual) {
  // Aliases of the alias would be two steps from the peer.
  for (auto& [serial, other] : records_) {
    if (&other == &alias || &other.peer.actual() != &alias.peer) continue;
    --alias.holds;
    ++actual.holds;
    engine_.merge(other.peer, actual.peer);
  }
  ++actual.holds;
  watch(alias);
  if (actual.peer.label == engine::Peer::no_label) actual.peer.label = alias.peer.label;
  if (!actual.target) actual.target = alias.target;
  engine_.merge(alias.peer, actual.peer);
}

void Directory::retire(Record& record) {
  if (!record.identity || find(*record.identity) != &record) return;
  living_.erase(*record.identity);
  departed_[*record.identity] = &record;
}

bool Directory::forgettable(const Record& record) {
  return record.holds == 0 && record.peer.unused() && record.is_over();
}

void Directory::for_each_watched(const std::function<void(Record&)>& visit) {
  List<Record> due;
  while (Record* record = watched_.pop_front()) due.push_back(*record);
  try {
    while (Record* record = due.pop_front()) visit(*record);
  } catch (...) {
    while (Record* record = due.pop_front()) watch(*record);
    throw;
  }
}

void Directory::forget(Record& record) {
  for (auto* names : {&living_, &departed_}) {
    const auto found = record.identity ? names->find(*record.identity) : names->end();
    if (found != names->end() && found->second == &record) names->erase(found);
  }
  if (&record.peer.actual() != &record.peer) release(Record::of(record.peer.actual()));
  record.unlink();
  records_.erase(record.serial);
}

}  // namespace sennit::runtime
