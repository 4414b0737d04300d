// How a worker's peers get a link, and how they go.
#include <algorithm>

#include "base/log.hpp"
#include "base/text.hpp"
#include "runtime/worker.hpp"

namespace sennit::runtime {
namespace {

using State = engine::Peer::State;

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
    peering_->dial(record);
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

void Worker::on_event(wireup::DialFailed& event) {
  const Record* record = peering_->on_event(event);
  if (record == nullptr) return;
  inform(record->peer.failure()->what(), settings_.verbose);
  if (on_lost_) on_lost_(record->peer.failure().value());
}

void Worker::on_event(wireup::StreamOffered& event) {
  if (tcp_) tcp_->adopt_stream(event.token, std::move(event.socket));
}

void Worker::on_event(wireup::Connected& event) {
  if (event.identity == connector_->identity()) {
    const Record* self = directory_.find(event.identity);
    if (self == nullptr) return;
    activate(*self_);
    return self_->adopt({.serial = self->serial});
  }
  Record& record = peering_->on_event(event, os::now());
  record.links = event.details.links;
  record.privacy = std::move(event.privacy);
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
    } else if (event.connection.session) {
      event.connection.remarks += "; the NIC link cannot encrypt";
      if (settings_.encrypt != Encrypt::on && settings_.allows("tcp")) {
        warn_once("nic-privacy",
                  fmt::format("using TCP in place of the NIC for {}, which is {}. On a trusted "
                              "network, set FI_SENNIT_ENCRYPT=off at both ends.",
                              name_of(record.peer), record.privacy));
      }
    }
  }
  adopt(record, std::move(event.connection));
}

/// Both ends try the links that they share in the same order.
void Worker::adopt(Record& record, transport::Connection connection) {
  const bool clear = !connection.session;
  const std::array<std::pair<std::uint8_t, transport::Link*>, 3> order{
      {{wire::link_bit::shm, connection.local && clear ? shm_.get() : nullptr},
       {wire::link_bit::ofi, clear ? ofi_.get() : nullptr},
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

void Worker::on_channel(std::uint64_t serial, transport::Channel& channel) {
  Record* record = directory_.find(serial);
  if (record == nullptr || record->peer.state() == State::ended) return channel.close();
  record->link = channel.traits().link;
  record->reason = record->reason_for(channel);
  record->encrypted = channel.traits().encrypted;
  if (settings_.verbose || has_log()) {
    inform(fmt::format("{} uses {}: {}", name_of(record->peer), record->link, record->reason).c_str(),
           settings_.verbose);
  }
  peering_->on_joined(*record, channel);
  if (dials_->unsettled()) request_chore(Chore::read_inbox);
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
  if (peer.channel() != nullptr) record.reason = record.reason_for(*peer.channel());
  if (!peering_) return;
  peering_->on_ended(record, os::now());
  if (dials_->unsettled()) request_chore(Chore::read_inbox);
  if (!closed_) inform(peer.failure()->what(), settings_.verbose);
  if (on_lost_ && !closed_ && !peer.said_goodbye()) on_lost_(peer.failure().value());
}

/// True if a deadline is still running.
bool Worker::tend_peers(os::Time now) {
  return peering_ && peering_->tend(now, [this](const Record& record) { note_statistics(record); });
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
