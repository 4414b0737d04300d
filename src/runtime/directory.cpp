#include "runtime/directory.hpp"

#include <algorithm>

namespace sennit::runtime {

namespace {

using State = engine::Peer::State;

bool names(const wire::Address& keyed, const Ip& ip, std::uint16_t port) {
  return port == keyed.port && std::ranges::count(keyed.ips, ip.octets, &Ip::octets) > 0;
}

bool claims(const Record& record, const wire::Address& keyed) {
  return std::ranges::any_of(record.ips, [&](const Ip& ip) { return names(keyed, ip, record.port); });
}

/// The peer gave this address for itself, so it is meant even if the address leads elsewhere from here.
bool is_marked_in(const Record& record, const wire::Address& keyed) {
  return record.identity && record.identity->mark() == keyed.mark && claims(record, keyed);
}

bool listens_at(const Record& record, const wire::Address& keyed) {
  return std::ranges::any_of(record.proven, [&](const SocketAddress& place) {
    return place.port == keyed.port && std::ranges::count(keyed.ips, place.ip) > 0;
  });
}

void add_counts(engine::Statistics& sum, const engine::Statistics& counts) {
  sum.messages_sent += counts.messages_sent;
  sum.messages_received += counts.messages_received;
  sum.bytes_sent += counts.bytes_sent;
  sum.bytes_received += counts.bytes_received;
  sum.direct_bytes += counts.direct_bytes;
  std::ranges::transform(sum.device_bytes, counts.device_bytes, sum.device_bytes.begin(), std::plus());
}

}  // namespace

engine::Statistics Directory::totals() const {
  engine::Statistics sum = forgotten_;
  for (const auto& [serial, record] : records_) add_counts(sum, record.peer.statistics());
  return sum;
}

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

/// If it is not known who listens there, only a dial can tell.
Record& Directory::for_keyed(const wire::Address& address) {
  keyed_targets_ = true;
  Record* likeliest = nullptr;
  bool claimed = false;
  for (auto& [serial, known] : records_) {
    if (known.peer.state() == State::ended) continue;
    if (is_marked_in(known, address)) return known;
    const bool same = known.target && known.target->keyed && known.target->port == address.port &&
                      known.target->ips == address.ips && known.target->mark == address.mark;
    if (likeliest == nullptr && (same || listens_at(known, address))) likeliest = &known;
    claimed |= claims(known, address);
  }
  if (likeliest != nullptr) return *likeliest;
  Record& record = add();
  record.target = address;
  record.named = true;
  watch(record);
  if (claimed) reach(record);
  return record;
}

Record& Directory::for_address(const wire::Address& address) {
  if (address.keyed) return for_keyed(address);
  const auto identity = wire::Identity::of(address.secret);
  Record* record = find(identity);
  if (record == nullptr) record = unmet(identity);
  if (record == nullptr) identify(*(record = &add()), identity);
  record->target = address;
  record->named = true;
  return *record;
}

std::vector<SocketAddress> Directory::proven_by(const wireup::Connected& connected) const {
  const std::optional<SocketAddress>& remote = connected.remote;
  if (remote && connected.connection.dialled) return {*remote};
  std::vector<SocketAddress> proven;
  for (const Ip& ip : connected.details.ips) {
    // A connection from an address of this host's has come through a proxy.
    if (connected.same_network || (remote && remote->ip.octets == ip.octets && !is_own_(ip)))
      proven.push_back({ip, connected.details.port});
  }
  return proven;
}

Record& Directory::for_connection(const wireup::Connected& connected) {
  Record* record = find(connected.identity);
  if (record == nullptr) identify(*(record = &add()), connected.identity);
  record->greeted = true;
  record->port = connected.details.port;
  record->ips = connected.details.ips;
  record->name = connected.details.name;
  record->features = connected.details.features;
  record->proven = proven_by(connected);
  record->peer.set_connecting();
  if (!keyed_targets_) return *record;
  for (auto& [serial, other] : records_) {
    if (other.identity || other.peer.state() == State::ended || !other.target) continue;
    if (is_marked_in(*record, *other.target) || listens_at(*record, *other.target)) {
      make_alias(other, *record);
    } else if (claims(*record, *other.target)) {
      reach(other);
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
  for (auto* index : {&living_, &departed_}) {
    const auto found = record.identity ? index->find(*record.identity) : index->end();
    if (found != index->end() && found->second == &record) index->erase(found);
  }
  if (&record.peer.actual() != &record.peer) release(Record::of(record.peer.actual()));
  add_counts(forgotten_, record.peer.statistics());
  record.unlink();
  records_.erase(record.serial);
}

}  // namespace sennit::runtime
