#include "transport/ofi/failover.hpp"

#include <algorithm>

#include "base/log.hpp"

namespace sennit::transport::ofi {
namespace {

using namespace std::chrono_literals;

/// Each NIC that is tried gets its buffers, so only the nearest few are.
constexpr std::size_t most_tried = 4;
/// Later rounds wait a multiple of this, in case the hosts are only slow to connect.
constexpr auto trial_length = 1s;
constexpr unsigned longest_trials = 8;
constexpr auto probe_pause = 100ms;
constexpr auto shortest_rest = 50ms;
constexpr unsigned most_doublings = 6;
/// A path that fails sooner than this is not tried again any sooner than the last.
constexpr auto long_enough = 30s;

}  // namespace

void Failover::detour(std::string_view reason) {
  if (carrier_ == nullptr) return;
  story_ = fmt::format("the NIC {} failed ({}), so the pair's socket stands in", nic_->rail.name(), reason);
  Record record{.kind = Record::Kind::detour};
  record.with(reason);
  flow_.move_to(std::make_unique<SocketCarrier>(socket_));
  carrier_ = nullptr;
  socket_.write(record);
  lanes_.doubt(*nic_);
  if (os::now() > resumed_ + long_enough) attempts_ = 0;
  cause_size_ = story_.size();
  give_up_trial({});
}

unsigned Failover::rounds() const { return attempts_ / std::min(nics_.size(), most_tried); }

void Failover::give_up_trial(std::string_view reason) {
  if (!reason.empty())
    story_ = fmt::format("{}; a NIC was last tried in vain: {}", story_.substr(0, cause_size_), reason);
  trial_.reset();
  next_trial_ = os::now() + shortest_rest * (1U << std::min(rounds(), most_doublings));
}

bool Failover::on_record(const Record& record) {
  const bool detoured = carrier_ == nullptr;
  if (record.kind == Record::Kind::detour) {
    detour(fmt::format("at the peer: {}", record.text()));
    // Only now is it known that the peer has not simply gone.
    warn_once("ofi-detour", story_ + " until a NIC works again.");
  } else if (record.kind == Record::Kind::propose && detoured && !terms_.leader) {
    on_proposal(record);
  } else if (record.kind == Record::Kind::accept && detoured && terms_.leader) {
    if (trial_ && record.sent == trial_number_) on_accept(record);
  } else if (record.kind == Record::Kind::resume && detoured && !terms_.leader) {
    resume();
    if (carrier_ == nullptr)
      socket_.write(Record{.kind = Record::Kind::detour}.with("it failed again at once"));
  } else {
    return false;
  }
  return true;
}

/// Null unless that NIC can carry this flow's packets.
Nic* Failover::usable(std::size_t number) {
  Nic* nic = nics_.open(number);
  if (nic == nullptr || !nic->rail.failure().empty() || nic->rail.limits().packet < flow_.packet_size())
    return nullptr;
  nic->open_packets();
  return nic;
}

void Failover::propose() try {
  // The first trial takes other NICs at both ends, and later ones go through all pairs.
  const std::size_t count = std::min(nics_.size(), most_tried);
  const std::uint32_t attempt = attempts_++;
  Nic* nic = usable((nic_->name.number + 1 + attempt) % count);
  if (nic == nullptr) return give_up_trial("it does not open");
  trial_.emplace(Trial{nic});
  socket_.write({.kind = Record::Kind::propose,
                 .arrived = static_cast<std::uint32_t>(attempt % count + attempt / count),
                 .sent = ++trial_number_,
                 .nic = nic->name,
                 .address = nic->rail.route_table().address(Traffic::packets)});
} catch (const Error& error) {
  give_up_trial(error.what());
}

void Failover::on_proposal(const Record& record) {
  trial_.reset();
  trial_number_ = record.sent;
  Record answer{.kind = Record::Kind::accept, .refused = 1, .sent = record.sent};
  std::vector<std::size_t> candidates;
  for (std::size_t number = 0; number < nics_.size() && candidates.size() < most_tried; ++number) {
    if (nics_.pair(nics_.name_of(number), record.nic)) candidates.push_back(number);
  }
  try {
    const std::size_t turn = std::size_t{nic_->name.number} + 1 + record.arrived;
    if (Nic* nic = candidates.empty() ? nullptr : usable(candidates[turn % candidates.size()])) {
      RouteTable& route_table = nic->rail.route_table();
      answer.address = route_table.address(Traffic::packets);
      trial_.emplace(
          Trial{nic, std::make_unique<NicCarrier>(
                         *nic->packets, route_table.answer(Traffic::packets, record.address, terms_.token))});
      answer.refused = 0;
    }
  } catch (const Error&) {
    // The leader goes on to the next pair.
  }
  socket_.write(answer);
}

void Failover::on_accept(const Record& record) try {
  Nic* nic = record.refused == 0 ? usable(trial_->nic->name.number) : nullptr;
  if (nic == nullptr) return give_up_trial("the peer has none to pair it with");
  trial_->carrier = std::make_unique<NicCarrier>(
      *nic->packets, nic->rail.route_table().dial(Traffic::packets, record.address, flow_.peer()));
  trial_->carrier->route().start();
  trial_->next_probe = os::now();
  trial_->deadline = trial_->next_probe + trial_length * std::min(rounds() + 1, longest_trials);
} catch (const Error& error) {
  give_up_trial(error.what());
}

void Failover::on_probe(std::uint32_t trial) {
  if (!trial_ || !trial_->carrier || trial != trial_number_) return;
  trial_->heard = true;
  if (!terms_.leader) trial_->next_probe = {};
}

void Failover::advance(os::Time now) {
  if (!trial_) {
    if (terms_.leader && now >= next_trial_) propose();
    return;
  }
  if (!trial_->carrier) return;
  if (!trial_->carrier->failure().empty()) return give_up_trial(trial_->carrier->failure());
  if (now >= trial_->deadline && !trial_->heard) return give_up_trial("no packet came through");
  if (terms_.leader && trial_->heard) {
    resume();
    if (carrier_ != nullptr) socket_.write({.kind = Record::Kind::resume});
  } else if (now >= trial_->next_probe &&
             trial_->carrier->send_header({flow_.peer(), PacketHeader::Kind::probe, trial_number_}, false)) {
    trial_->next_probe = terms_.leader ? now + probe_pause : os::never;
  }
}

void Failover::resume() try {
  if (!trial_ || !trial_->carrier) return;
  NicCarrier* carrier = trial_->carrier.get();
  flow_.move_to(std::move(trial_->carrier));
  carrier_ = carrier;
  const Nic* failed = std::exchange(nic_, trial_->nic);
  trial_.reset();
  resumed_ = os::now();
  lanes_.retry(*nic_);
  story_ = failed == nic_ ? fmt::format("the NIC {} failed, and works again", nic_->rail.name())
                          : fmt::format("the NIC {} failed, so {} has taken over", failed->rail.name(),
                                        nic_->rail.name());
} catch (const Error& error) {
  give_up_trial(error.what());
}

}  // namespace sennit::transport::ofi
