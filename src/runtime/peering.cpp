#include "runtime/peering.hpp"

#include "base/text.hpp"

namespace sennit::runtime {
namespace {

/// How long receives outlast a peer that closed in good order.
constexpr std::chrono::milliseconds goodbye_grace{400};

bool awaits_dial(const Record* record) {
  return record != nullptr && !record->greeted && record->peer.state() == engine::Peer::State::connecting;
}

}  // namespace

void Peering::dial(const Record& record) {
  dialer_.dial(wireup::DialId{record.serial}, {record.target.value()}, std::nullopt);
}

void Peering::on_event(const wireup::Identified& event) {
  if (dials_.on_event(event)) return;
  if (Record* record = directory_.find(static_cast<std::uint64_t>(event.dial)))
    directory_.identify(*record, event.identity);
}

void Peering::on_event(const wireup::DialRedundant& event) {
  if (dials_.on_event(event)) return;
  // If the record is still waiting, the connection that the connector knew has ended meanwhile.
  if (const Record* record = directory_.find(static_cast<std::uint64_t>(event.dial)); awaits_dial(record))
    dial(*record);
}

Record* Peering::on_event(const wireup::DialFailed& event) {
  if (dials_.on_event(event)) return nullptr;
  Record* record = directory_.find(static_cast<std::uint64_t>(event.dial));
  if (!awaits_dial(record)) return nullptr;
  engine_.give_up(record->peer, event.reason);
  directory_.watch(*record);
  return record;
}

Record& Peering::on_event(const wireup::Connected& event, os::Time now) {
  if (Record* known = directory_.find(event.identity); known != nullptr && known->greeted) {
    // The connector already counts the new connection as the pair's, so it must not be told to forget it.
    known->greeted = false;
    engine_.end(known->peer, {Errc::peer_lost, "it gave up the connection and made a new one"});
  }
  try {
    Record& record = directory_.for_connection(event);
    // On this host the socket tells of a death, so a peer that is slow to answer is only stopped.
    set_joining(record, true, event.connection.local ? os::never : now + connect_timeout_);
    return record;
  } catch (...) {
    dialer_.forget(event.identity);
    throw;
  }
}

void Peering::set_joining(Record& record, bool joining, os::Time deadline) {
  if (std::exchange(record.joining, joining) == joining) return;
  joining_ += joining ? 1 : -1;
  record.deadline = deadline;
  directory_.watch(record);
}

void Peering::on_joined(Record& record, transport::Channel& channel) {
  set_joining(record, false);
  dials_.on_joined(record);
  engine_.connect(record.peer, channel);
}

void Peering::on_ended(Record& record, os::Time now) {
  const bool was_joining = record.joining;
  set_joining(record, false);
  directory_.watch(record);
  directory_.retire(record);
  if (record.peer.said_goodbye()) record.deadline = now + goodbye_grace;
  if (!record.greeted) return;
  dialer_.forget(record.identity.value());
  if (was_joining) dials_.on_join_failed(record);
}

bool Peering::tend(os::Time now, const std::function<void(const Record&)>& before_forgetting) {
  bool waiting = false;
  directory_.for_each_watched([&](Record& record) {
    if (now >= record.deadline) {
      record.deadline = os::never;
      if (record.joining) {
        engine_.end(record.peer, make_error(Errc::unreachable, "it did not set up a link within {}",
                                            format_duration(connect_timeout_)));
      }
      engine_.end_receives(record.peer);
    }
    if (Directory::forgettable(record)) {
      before_forgetting(record);
      directory_.forget(record);
    } else if (record.deadline != os::never) {
      waiting = true;
      directory_.watch(record);
    } else if (record.holds == 0 && record.is_over()) {
      // The engine does not say when its last operation or message goes.
      directory_.watch(record);
    }
  });
  return waiting;
}

}  // namespace sennit::runtime
