#include "runtime/dials.hpp"

namespace sennit::runtime {

void Dials::start(Dial& dial, wireup::Target target, std::optional<os::Time> deadline) {
  dial.done = false;
  dial.peer = nullptr;
  dial.failure.reset();
  dial.id = wireup::DialId{directory_.next_serial()};
  Entry& entry = entries_.emplace(dial.id, Entry{&dial, std::move(target), deadline}).first->second;
  try {
    if (!entry.target.address.keyed) set_identity(entry, wire::Identity::of(entry.target.address.secret));
    if (record_of(entry) == nullptr) return advance(entry);
    unsettled_.insert(dial.id);
  } catch (...) {
    erase(entry);
    throw;
  }
}

void Dials::cancel(Dial& dial) {
  const auto found = entries_.find(dial.id);
  if (found == entries_.end()) return;
  if (found->second.reached != nullptr) directory_.release(*found->second.reached);
  erase(found->second);
}

void Dials::fail_all(const Error& reason) {
  for (auto& [id, entry] : entries_) {
    if (!entry.decided()) fail(entry, reason);
  }
}

Dials::Entry* Dials::find_undecided(wireup::DialId id) {
  const auto found = entries_.find(id);
  return found == entries_.end() || found->second.decided() ? nullptr : &found->second;
}

void Dials::set_identity(Entry& entry, const std::optional<wire::Identity>& identity) {
  if (entry.identity) by_identity_.erase({*entry.identity, entry.dial->id});
  entry.identity = identity;
  if (identity) by_identity_.emplace(*identity, entry.dial->id);
}

Record* Dials::record_of(const Entry& entry) const {
  return entry.identity ? directory_.find(*entry.identity) : nullptr;
}

/// Takes the peer if it has a link, waits if it is getting one, and otherwise dials.
void Dials::advance(Entry& entry) {
  Record* record = record_of(entry);
  if (record != nullptr && record->peer.state() == engine::Peer::State::connected) {
    succeed(entry, *record);
  } else if (record != nullptr && record->is_self) {
    directory_.reach(*record);
  } else if (record != nullptr && record->joining) {
    record->deadline = std::max(record->deadline, entry.deadline.value_or(os::Time{}));
  } else if (!entry.dialing) {
    if (entry.target.address.keyed) set_identity(entry, std::nullopt);
    dialer_.dial(entry.dial->id, entry.target, entry.deadline);
    entry.dialing = true;
  }
}

void Dials::succeed(Entry& entry, Record& record) {
  unsettled_.insert(entry.dial->id);
  entry.reached = &record;
  record.named = true;
  ++record.holds;
}

void Dials::fail(Entry& entry, const Error& reason) {
  unsettled_.insert(entry.dial->id);
  entry.failure = make_error(reason.code(), "cannot reach peer {}: {}", entry.target.text(), reason.what());
}

void Dials::erase(Entry& entry) {
  const wireup::DialId id = entry.dial->id;
  const bool dialing = entry.dialing;
  set_identity(entry, std::nullopt);
  unsettled_.erase(id);
  entries_.erase(id);
  try {
    if (dialing) dialer_.cancel(id);
  } catch (const std::bad_alloc&) {
    // The connector then ends it at its deadline.
  }
}

bool Dials::on_event(const wireup::Identified& event) {
  Entry* entry = find_undecided(event.dial);
  if (entry != nullptr) set_identity(*entry, event.identity);
  return entry != nullptr;
}

bool Dials::on_event(const wireup::DialRedundant& event) {
  Entry* entry = find_undecided(event.dial);
  if (entry == nullptr) return false;
  entry->dialing = false;
  unsettled_.insert(event.dial);
  return true;
}

bool Dials::on_event(const wireup::DialFailed& event) {
  Entry* entry = find_undecided(event.dial);
  if (entry == nullptr) return false;
  entry->dialing = false;
  if (const Record* record = record_of(*entry); record != nullptr && record->greeted) {
    unsettled_.insert(event.dial);
  } else if (Record* departed = entry->target.address.keyed ? nullptr : directory_.unmet(*entry->identity)) {
    succeed(*entry, *departed);
  } else {
    fail(*entry, event.reason);
  }
  return true;
}

template <typename Visitor>
void Dials::for_each_awaiting(const Record& record, Visitor&& visit) {
  if (!record.identity) return;
  for (auto next = by_identity_.lower_bound({*record.identity, {}});
       next != by_identity_.end() && next->first == *record.identity; ++next) {
    if (Entry* entry = find_undecided(next->second)) visit(*entry);
  }
}

void Dials::on_joined(Record& record) {
  for_each_awaiting(record, [&](Entry& entry) { succeed(entry, record); });
}

void Dials::on_join_failed(const Record& record) {
  for_each_awaiting(record, [&](Entry& entry) {
    unsettled_.insert(entry.dial->id);
    entry.failure = record.peer.failure();
  });
}

bool Dials::settle() {
  bool worked = false;
  // A callback may start a dial. That has a higher number, and waits for the next poll.
  const wireup::DialId end{directory_.next_serial()};
  while (unsettled() && *unsettled_.begin() < end) {
    Entry& entry = entries_.at(*unsettled_.begin());
    if (!entry.decided()) advance(entry);
    unsettled_.erase(entry.dial->id);
    if (!entry.decided()) continue;
    Dial& dial = *entry.dial;
    dial.peer = entry.reached != nullptr ? &entry.reached->peer : nullptr;
    dial.failure = std::move(entry.failure);
    erase(entry);
    dial.done = worked = true;
    if (const auto on_done = std::exchange(dial.on_done, nullptr)) on_done(dial);
  }
  return worked;
}

bool Dials::expire(os::Time now) {
  bool running = false;
  for (auto& [id, entry] : entries_) {
    if (entry.decided() || !entry.deadline) continue;
    running = true;
    if (!entry.dialing && now >= *entry.deadline && !unsettled_.contains(id))
      fail(entry, {Errc::timed_out, "it has answered, but has not set up a link yet. Wait longer."});
  }
  return running;
}

}  // namespace sennit::runtime
