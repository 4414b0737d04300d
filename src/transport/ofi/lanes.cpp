#include "transport/ofi/lanes.hpp"

#include <algorithm>

#include "base/log.hpp"

namespace sennit::transport::ofi {
namespace {

constexpr std::chrono::milliseconds shortest_lane_rest{100};
constexpr std::chrono::milliseconds longest_lane_rest{5000};
constexpr std::chrono::milliseconds patience_after_failure{1000};
/// A lane also fails when its peer exits. The warning waits this long, by when such a channel has ended.
constexpr std::chrono::milliseconds notice_of_departure{200};

}  // namespace

Lane* Lanes::between(Nic& ours, NicName theirs) {
  const auto known = std::ranges::find_if(
      lanes_, [&](const Lane& lane) { return &lane.nic == &ours && lane.theirs == theirs.number; });
  Lane& lane = known != lanes_.end() ? *known : lanes_.emplace_back(Lane{ours, theirs.number});
  advance(lane);
  if (lane.state == Lane::State::closed && os::now() >= lane.deadline) open(lane);
  return lane.state != Lane::State::closed && !lane.doubted ? &lane : nullptr;
}

bool Lanes::opening() const { return std::ranges::count(lanes_, Lane::State::proving, &Lane::state) > 0; }

void Lanes::open(Lane& lane) try {
  if (!lane.nic.posts) lane.nic.posts = std::make_unique<Posts>(lane.nic.rail);
  lane.token = Token{random_word()};
  lane.from = lane.nic.rail.route_table().address(Traffic::outgoing);
  messenger_.notify(notice::introduce,
                    bytes_of(Introduction{lane.token, lane.nic.name.number, lane.theirs, lane.from}));
  lane.state = Lane::State::introduced;
  lane.deadline = os::never;  // The target may be computing, so its welcome has no deadline.
} catch (const Error& error) {
  close(lane, error.what());
}

void Lanes::on_answer(wire::Type type, const Introduction& answer) {
  const auto found = std::ranges::find(lanes_, answer.token, &Lane::token);
  if (found == lanes_.end()) return;
  Lane& lane = *found;
  if (type == notice::cut) {
    // If it has failed meanwhile, this is why.
    if (std::exchange(lane.doubted, false) && complain_at_ != os::never) complaint_.clear();
    return reset(lane);
  }
  advance(lane);
  if (type == notice::welcome && lane.state == Lane::State::introduced) on_welcome(lane, answer);
  if (type == notice::turn_away &&
      (lane.state == Lane::State::introduced || lane.state == Lane::State::proving))
    close(lane, "the peer's NIC refused, or its process is out of descriptors");
}

void Lanes::on_welcome(Lane& lane, const Introduction& welcome) try {
  RouteTable& route_table = lane.nic.rail.route_table();
  // The endpoint may have been closed since, to end a transfer with another peer.
  if (route_table.address(Traffic::outgoing) != lane.from) return open(lane);
  lane.route = route_table.dial(Traffic::outgoing, welcome.address, lane.token);
  lane.probe = welcome.probe;
  lane.state = Lane::State::proving;
  lane.deadline = os::now() + settings_.connect_timeout;
  lane.route->start();
} catch (const Error& error) {
  close(lane, error.what());
}

void Lanes::doubt(const Nic& nic) {
  for (Lane& lane : lanes_) {
    // The fault may as well be at the peer's end of any other lane.
    reset(lane);
    lane.doubted = lane.doubted || &lane.nic == &nic;
  }
  // The one warning is that of the packets.
  complaint_.clear();
  troubled_ = true;
}

void Lanes::retry(const Nic& nic) {
  for (Lane& lane : lanes_) {
    if (&lane.nic != &nic || lane.state == Lane::State::open) continue;
    reset(lane);
    lane.doubted = false;
  }
}

void Lanes::advance() {
  for (Lane& lane : lanes_) advance(lane);
}

void Lanes::advance(Lane& lane) {
  if (!lane.route) return;
  Route& route = *lane.route;
  if (!route.rail.failure().empty()) route.stop();
  if (route.state == Route::State::broken) {
    // A lane that has worked is opened again by the next transfer: one refused access is enough to break it.
    return lane.state == Lane::State::open || route.stopped ? reset(lane)
                                                            : close(lane, std::string(route.failure));
  }
  if (lane.state != Lane::State::proving || route.state != Route::State::open) return;
  if (route.proven) {
    lane.state = Lane::State::open;
    lane.rest = {};
    lane.doubted = false;
  } else if (route.accesses == 0) {
    lane.nic.posts->read_word(route, lane.probe, sizeof(std::uint64_t), nullptr);
  }
}

void Lanes::reset(Lane& lane) {
  if (lane.route && lane.route->accesses > 0) lane.route->stop();
  // A write that was given up must not land after whatever the engine does next.
  if (lane.route) messenger_.notify(notice::leave, bytes_of(Introduction{lane.token}));
  lane.route.reset();
  lane.state = Lane::State::closed;
  lane.deadline = {};
}

void Lanes::close(Lane& lane, std::string_view reason) {
  reset(lane);
  lane.doubted = true;
  lane.rest = std::clamp(4 * lane.rest, shortest_lane_rest, longest_lane_rest);
  lane.deadline = os::now() + lane.rest;
  if (troubled_ || !complaint_.empty()) return;
  complaint_ = fmt::format(
      "the NIC {} cannot read from a peer's NIC ({}), so bulk data takes another NIC or is copied through "
      "packets.",
      lane.nic.rail.name(), reason);
  complain_at_ = os::now() + notice_of_departure;
}

void Lanes::tick(os::Time now) {
  if (now >= complain_at_) {
    if (!complaint_.empty()) warn_once("ofi-lane", complaint_);
    complain_at_ = os::never;
  }
  for (Lane& lane : lanes_) {
    advance(lane);
    if (lane.state != Lane::State::proving) continue;
    const auto waited = now - (lane.deadline - settings_.connect_timeout);
    if (troubled_ && waited >= std::min(patience_after_failure, settings_.peer_timeout / 4))
      lane.doubted = true;
    if (now >= lane.deadline) {
      close(lane, "no answer");
    } else if (waited >= shortage_patience) {
      if (const std::string shortage = descriptor_shortage(); !shortage.empty()) close(lane, shortage);
    }
  }
}

void Entrances::on_introduction(Introduction introduction) {
  report_cuts();
  std::erase_if(entrances_, [&](const Entrance& old) {
    return old.introduction.target_nic == introduction.target_nic &&
           old.introduction.initiator_nic == introduction.initiator_nic;
  });
  const bool sound = introduction.target_nic < nics_.size() && introduction.initiator_nic < max_nics;
  Nic* nic = sound ? nics_.open(introduction.target_nic) : nullptr;
  wire::Type answer = notice::turn_away;
  if (nic != nullptr) {
    try {
      // Some NICs refuse accesses from an address that they were not told.
      RouteTable& route_table = nic->rail.route_table();
      RoutePointer route = route_table.answer(Traffic::incoming, introduction.address, introduction.token);
      introduction.address = route_table.address(Traffic::incoming);
      introduction.probe = nics_.guard_on(*nic, 0);
      entrances_.push_back({introduction, std::move(route), os::now()});
      nic->wanted = true;
      nic->wanted_until = nic->rail.limits().serves ? os::now() + std::chrono::seconds(1) : os::never;
      answer = notice::welcome;
    } catch (const Error&) {
      // The initiator is turned away. It warns, and has the bytes streamed.
    }
  }
  messenger_.notify(answer, bytes_of(introduction));
}

void Entrances::on_leave(Token token) {
  std::erase_if(entrances_, [&](const Entrance& entrance) { return entrance.introduction.token == token; });
}

void Entrances::cut() {
  for (const Entrance& entrance : entrances_) entrance.route->stop();
}

void Entrances::report_cuts() {
  std::erase_if(entrances_, [&](const Entrance& entrance) {
    if (entrance.route->stopped) messenger_.notify(notice::cut, bytes_of(entrance.introduction));
    return entrance.route->stopped;
  });
}

/// A provider that lacks a descriptor to accept with reports nothing. Only the initiator knows when a lane is
/// open, and it then ignores being turned away.
void Entrances::tick(os::Time now) {
  for (Entrance& entrance : entrances_) {
    if (entrance.turned_away || now < entrance.made + shortage_patience ||
        now > entrance.made + settings_.connect_timeout || descriptor_shortage().empty()) {
      continue;
    }
    messenger_.notify(notice::turn_away, bytes_of(entrance.introduction));
    entrance.turned_away = true;
  }
}

}  // namespace sennit::transport::ofi
