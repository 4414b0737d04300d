// How a worker's peers get a link, and how they go.
#include <algorithm>

#include "base/log.hpp"
#include "base/text.hpp"
#include "runtime/worker.hpp"

namespace sennit::runtime {
namespace {

using namespace std::chrono_literals;
using State = engine::Peer::State;

/// How long receives outlast a peer that closed in good order.
constexpr auto goodbye_grace = 400ms;
constexpr std::size_t most_held_statistics = 256;

std::string device_text(const engine::Statistics& counts) {
  std::vector<std::string> parts;
  for (const memory::Path path : memory::all_paths) {
    const std::uint64_t bytes = counts.device_bytes[static_cast<std::size_t>(path)];
    if (bytes > 0) parts.push_back(fmt::format("{} {}", name(path), bytes));
  }
  return parts.empty() ? "" : "; GPU bytes: " + join(parts, ", ");
}

}  // namespace

engine::Peer& Worker::hold(const wire::Address& address) {
  Record& record = directory_.for_address(address);
  ++record.holds;
  return record.peer;
}

void Worker::release(const engine::Peer& peer) { directory_.release(Record::of(peer)); }

void Worker::connect(Dial& dial, wireup::Target target, std::optional<os::Time> deadline) {
  if (closed_) fail(Errc::canceled, "this endpoint was closed");
  if (!thread_.signal().intact()) throw os::descriptors_were_closed();
  dials_->start(dial, std::move(target), deadline);
  if (!dials_->unsettled()) return;
  request_chore(Chore::read_inbox);
  poll_soon();
}

/// Also wakes whoever sleeps on the worker.
void Worker::request_chore(Chore chore) {
  chores_.fetch_or(chore);
  inbox_signal_.raise();
}

std::string Worker::name_of(const engine::Peer& peer) {
  const Record& record = Record::of(peer);
  const std::uint64_t label = peer.label != engine::Peer::no_label ? peer.label : record.last_label;
  if (label != engine::Peer::no_label) return fmt::format("peer {}", label);
  if (!record.name.empty()) return "peer " + record.name;
  if (!record.ips.empty()) return "peer " + SocketAddress{record.ips.front(), record.port}.text();
  if (record.target && record.target->keyed) return "peer " + record.target->text();
  return "peer " + record.identity.value_or(wire::Identity{}).text().substr(0, 8);
}

void Worker::dial(engine::Peer& peer) {
  if (!thread_.signal().intact()) throw os::descriptors_were_closed();
  const Record& record = Record::of(peer);
  if (record.identity == connector_->identity()) {
    post(wireup::Connected{*record.identity});
  } else {
    connector_->dial(wireup::DialId{record.serial}, {record.target.value()}, std::nullopt);
  }
}

void Worker::post(wireup::ConnectorEvent event) {
  const std::lock_guard lock(inbox_mutex_);
  // Anyone can offer a stream, and each holds a descriptor until its token has been checked.
  if (std::holds_alternative<wireup::StreamOffered>(event) && inbox_.size() > os::descriptor_limit() / 8)
    return;
  inbox_.push_back(std::move(event));
  ++thread_.joining;
  request_chore(Chore::read_inbox);
}

bool Worker::read_events() {
  std::unique_lock lock(inbox_mutex_);
  inbox_signal_.clear();
  auto events = std::exchange(inbox_, {});
  lock.unlock();
  thread_.joining -= static_cast<unsigned>(events.size());
  // Each event is some peer's only word, so one that fails must not lose the others.
  std::exception_ptr failure;
  for (wireup::ConnectorEvent& event : events) {
    try {
      std::visit([this](auto& kind) { on_event(kind); }, event);
    } catch (...) {
      failure = std::current_exception();
    }
  }
  if (failure) std::rethrow_exception(failure);
  return !events.empty();
}

void Worker::on_event(const wireup::Identified& event) {
  if (dials_->on_event(event)) return;
  if (Record* record = directory_.find(static_cast<std::uint64_t>(event.dial))) {
    directory_.identify(*record, event.identity);
  }
}

void Worker::on_event(const wireup::DialRedundant& event) {
  if (dials_->on_event(event)) return;
  // If the record is still waiting, the connection that the connector knew has ended meanwhile.
  Record* record = directory_.find(static_cast<std::uint64_t>(event.dial));
  if (record != nullptr && !record->greeted && record->peer.state() == State::connecting) dial(record->peer);
}

void Worker::on_event(const wireup::DialFailed& event) {
  if (dials_->on_event(event)) return;
  Record* record = directory_.find(static_cast<std::uint64_t>(event.dial));
  if (record == nullptr || record->greeted || record->peer.state() != State::connecting) return;
  engine_.give_up(record->peer, event.reason);
  directory_.untidy = true;
  if (settings_.verbose) print_line(record->peer.failure()->what());
  if (on_lost_) on_lost_(record->peer.failure().value());
}

void Worker::on_event(wireup::StreamOffered& event) {
  if (tcp_) tcp_->adopt_stream(event.token, std::move(event.socket));
}

void Worker::on_event(wireup::Connected& event) {
  Record* known = directory_.find(event.identity);
  if (event.identity == connector_->identity()) {
    if (known == nullptr) return;
    activate(*self_);
    return self_->adopt({.serial = known->serial});
  }
  if (known != nullptr && known->greeted) {
    // The connector already counts the new connection as the pair's.
    known->greeted = false;
    engine_.end(known->peer, {Errc::peer_lost, "it gave up the connection and made a new one"});
  }
  Record* found = nullptr;
  try {
    found = &directory_.for_connection(event);
  } catch (...) {
    connector_->forget(event.identity);
    throw;
  }
  Record& record = *found;
  record.links = event.details.links;
  set_joining(record, true);
  // On this host the socket tells of a death, so a peer that is slow to answer is only stopped.
  if (event.connection.local) record.deadline = os::never;
  reserve_memory_for_errors();
  event.connection.serial = record.serial;
  if (!event.connection.local) {
    event.connection.remarks =
        !shm_ ? "FI_SENNIT_LINKS leaves out shm"
        : (record.links & wire::link_bit::shm) == 0
            ? "the peer's FI_SENNIT_LINKS leaves out shm"
            : "the peer is on another host, or in another network namespace with no common "
              "FI_SENNIT_RUNTIME_DIR";
    if (!ofi_ || (record.links & wire::link_bit::ofi) == 0) {
      event.connection.remarks += "; " + (ofi_ ? "the peer has no RDMA NIC in use" : ofi_remark_);
    }
  }
  adopt(record, std::move(event.connection));
}

/// Both ends try the links that they share in the same order.
void Worker::adopt(Record& record, transport::Connection connection) {
  const std::array<std::pair<std::uint8_t, transport::Link*>, 3> order{
      {{wire::link_bit::shm, connection.local ? shm_.get() : nullptr},
       {wire::link_bit::ofi, ofi_.get()},
       {wire::link_bit::tcp, tcp_.get()}}};
  try {
    for (const auto& [bit, link] : order) {
      if (link == nullptr || (record.links & bit) == 0) continue;
      record.links &= ~bit;
      activate(*link);
      return link->adopt(std::move(connection));
    }
    fail(Errc::unreachable,
         "no link that both ends allow can reach it ({}). Add tcp to FI_SENNIT_LINKS at both ends.",
         connection.remarks);
  } catch (...) {
    on_failed(record.serial, current_error());
  }
}

void Worker::activate(transport::Link& link) {
  if (std::ranges::count(active_, &link) == 0) active_[active_count_++] = &link;
}

void Worker::set_joining(Record& record, bool joining) {
  if (std::exchange(record.joining, joining) == joining) return;
  thread_.joining += joining ? 1 : -1;
  record.deadline = joining ? os::now() + settings_.connect_timeout : os::never;
  directory_.untidy = true;
}

void Worker::on_channel(std::uint64_t serial, transport::Channel& channel) {
  Record* record = directory_.find(serial);
  if (record == nullptr || record->peer.state() == State::ended) return channel.close();
  set_joining(*record, false);
  record->link = channel.traits().link;
  record->reason = channel.traits().reason;
  if (settings_.verbose)
    print_line(fmt::format("{} uses {}: {}", name_of(record->peer), record->link, record->reason));
  dials_->on_joined(*record);
  if (dials_->unsettled()) request_chore(Chore::read_inbox);
  engine_.connect(record->peer, channel);
}

void Worker::on_declined(transport::Connection connection) {
  Record* record = directory_.find(connection.serial);
  if (record == nullptr || record->peer.state() == State::ended) return;
  if (connection.local)
    warn_once("shm", fmt::format("using a slower link on this host: {}", connection.remarks));
  adopt(*record, std::move(connection));
}

void Worker::on_failed(std::uint64_t serial, const Error& reason) {
  if (Record* record = directory_.find(serial)) engine_.end(record->peer, reason);
}

void Worker::on_ended(engine::Peer& peer) {
  Record& record = Record::of(peer);
  if (peer.channel() != nullptr) record.reason = peer.channel()->traits().reason;
  const bool was_joining = record.joining;
  set_joining(record, false);
  directory_.retire(record);
  directory_.untidy = true;
  if (peer.said_goodbye()) record.deadline = os::now() + goodbye_grace;
  if (!connector_) return;
  if (record.greeted) connector_->forget(record.identity.value());
  if (record.greeted && was_joining) dials_->on_join_failed(record);
  if (dials_->unsettled()) request_chore(Chore::read_inbox);
  if (settings_.verbose && !closed_) print_line(peer.failure()->what());
  if (on_lost_ && !closed_ && !peer.said_goodbye()) on_lost_(peer.failure().value());
}

/// True if a deadline is still running.
bool Worker::tend_peers(os::Time now) {
  if (!std::exchange(directory_.untidy, false)) return false;
  bool waiting = false;
  auto& records = directory_.all();
  for (auto next = records.begin(); next != records.end();) {
    Record& record = (next++)->second;
    if (now >= record.deadline) {
      record.deadline = os::never;
      if (record.joining) {
        engine_.end(record.peer, make_error(Errc::unreachable, "it did not set up a link within {}",
                                            format_duration(settings_.connect_timeout)));
      }
      engine_.end_receives(record.peer);
    }
    waiting |= record.deadline != os::never;
    const bool over = record.peer.state() == State::ended || record.peer.state() == State::unconnected;
    if (Directory::forgettable(record)) {
      note_statistics(record);
      directory_.untidy |= &record.peer.actual() != &record.peer;
      directory_.forget(record);
    } else if (over && record.holds == 0) {
      directory_.untidy = true;
    }
  }
  directory_.untidy |= waiting;
  return waiting;
}

void Worker::note_statistics(const Record& record) {
  if (!settings_.stats || record.link.empty()) return;
  const engine::Statistics& counts = record.peer.statistics();
  statistics_.push_back(fmt::format(
      "{} link {} messages {} bytes {} (sent {} and {}, received {} and {}, direct bytes {}{}): {}",
      name_of(record.peer), record.link, counts.messages_sent + counts.messages_received,
      counts.bytes_sent + counts.bytes_received, counts.messages_sent, counts.bytes_sent,
      counts.messages_received, counts.bytes_received, counts.direct_bytes, device_text(counts),
      record.reason));
  // A server whose clients come and go cannot keep every line until it closes.
  if (statistics_.size() < most_held_statistics) return;
  for (const std::string& line : std::exchange(statistics_, {})) print_line(line);
}

}  // namespace sennit::runtime
