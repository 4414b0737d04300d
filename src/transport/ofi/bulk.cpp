#include "transport/ofi/bulk.hpp"

#include <algorithm>
#include <atomic>

#include "base/log.hpp"

namespace sennit::transport::ofi {
namespace {

using namespace std::chrono_literals;

/// Each further NIC costs a registration, which pays off only if it carries about this much.
constexpr std::size_t stripe_size = 512 * KiB;
/// Small enough that a slow network still shows progress.
constexpr std::size_t largest_piece = 16 * MiB;
constexpr std::uint32_t reads_in_lane = 16;
/// Pulls beyond these wait their turn, which bounds the work of one poll.
constexpr std::size_t active_pulls = 32;
/// How long an abandoned pull waits for its reads before their endpoint is closed.
constexpr auto patience = 20ms;
constexpr auto retry_lane_after = 30s;
/// A lane also fails when its peer exits. The warning waits this long, by when such a channel has ended.
constexpr auto notice_of_departure = 200ms;

/// Device memory is registered by allocation, so its segments must lie in one.
bool one_kind(const memory::Buffer& buffer) {
  return buffer.placement == nullptr || buffer.placement->holds(buffer.segments);
}

void warn_of_copies(const Nic& nic, const memory::Placement* placement, std::string_view reason) {
  if (placement == nullptr) {
    warn_once("ofi-host",
              fmt::format("the NIC {} cannot register a buffer ({}), so it is copied through packets.",
                          nic.rail.name(), reason));
  } else {
    warn_once("ofi-device",
              fmt::format("the NIC {} cannot register {} memory ({}), so it cannot move it directly.",
                          nic.rail.name(), memory::name(placement->kind), reason));
  }
}

/// Unless the last guard read succeeded, the source may have stored these bytes after withdrawing the buffer.
void erase_what_was_read(const Pull& pull) {
  std::size_t left = pull.into.size - pull.unposted;
  for (const iovec& segment : pull.into.segments) {
    const std::size_t size = std::min(left, segment.iov_len);
    if (size > 0) std::memset(segment.iov_base, 0, size);
    left -= size;
  }
}

bool can_read(const Nic& nic, const memory::Placement* placement) {
  const Rail::Limits& limits = nic.rail.limits();
  return limits.read > 0 && nic.rail.failure().empty() && (placement == nullptr || limits.device);
}

}  // namespace

std::optional<transport::ExposureId> Exposures::expose(const memory::Buffer& buffer, MutableBytes& ticket) {
  std::array<iovec, max_segments> room;
  const memory::Segments segments = memory::Cursor(buffer.segments, buffer.size).peek(room, buffer.size);
  if (buffer.size == 0 || memory::total_size(segments) < buffer.size || !one_kind(buffer))
    return std::nullopt;

  Exposure& exposure = pool_.take();
  const std::size_t wanted =
      exposure.slot < Nics::max_exposures ? std::max<std::size_t>(buffer.size / stripe_size, 1) : 0;
  TicketHead head{++last_serial_, exposure.slot, static_cast<std::uint8_t>(segments.size()), 0,
                  buffer.placement != nullptr};
  for (const std::uint8_t rail : nics_.by_distance(buffer.placement)) {
    if (head.rails == wanted || ticket_size(head.segments, head.rails + 1) > ticket.size()) break;
    if (!can_read(nics_[rail], buffer.placement)) continue;
    try {
      offer_on(rail, exposure, segments, buffer.placement,
               ticket.data() + ticket_size(head.segments, head.rails));
      ++head.rails;
    } catch (const Error& error) {
      warn_of_copies(nics_[rail], buffer.placement, error.what());
      exposure.regions.resize(std::size_t{head.rails} * head.segments);
    }
  }
  if (head.rails == 0) {
    pool_.give(exposure);
    return std::nullopt;
  }

  std::byte* next = store(ticket.data(), head);
  for (const iovec& segment : segments) next = store(next, std::uint64_t{segment.iov_len});
  ticket = ticket.first(ticket_size(head.segments, head.rails));
  std::atomic_ref(nics_.guards()[exposure.slot]).store(head.serial);
  exposure.finished = false;
  ++nics_.transfers;
  return transport::ExposureId{exposure.slot};
}

void Exposures::offer_on(std::uint8_t rail, Exposure& exposure, memory::Segments segments,
                         const memory::Placement* placement, std::byte* part) {
  Nic& nic = nics_[rail];
  if (!nic.guards) {
    nic.guards = nic.rail.enrol(std::as_writable_bytes(std::span(nics_.guards(), Nics::max_exposures)),
                                Access::source);
  }
  part = store(part, TicketRail{rail, nic.guards->place(nics_.guards() + exposure.slot)});
  for (const iovec& segment : segments) {
    auto region = nic.registry.acquire({static_cast<std::byte*>(segment.iov_base), segment.iov_len},
                                       Access::source, placement);
    part = store(part, region->place(segment.iov_base));
    exposure.regions.push_back({&nic, std::move(region)});
  }
}

void Exposures::withdraw(transport::ExposureId id) {
  Exposure& exposure = *pool_.at(static_cast<std::uint32_t>(id));
  // Sequentially consistent: the word must be clear before the program's next store to the buffer.
  std::atomic_ref(nics_.guards()[exposure.slot]).store(0);
  if (!exposure.finished) {
    // The peer may still be reading, and a kept registration would let it.
    for (const Held& held : exposure.regions) held.nic->registry.forget(*held.region);
  }
  exposure.regions.clear();
  pool_.give(exposure);
  --nics_.transfers;
}

void Exposures::on_finished(const TicketHead& head) {
  Exposure* exposure = pool_.at(head.slot);
  if (exposure != nullptr && head.slot < Nics::max_exposures && nics_.guards()[head.slot] == head.serial) {
    exposure->finished = true;
  }
}

Reads::Reads(Rail& rail) : rail_(rail) {
  for (std::size_t index = 0; index < reads_.size(); ++index) {
    reads_[index].owner = this;
    reads_[index].word = &words_[index];
    spare_.push_back(reads_[index]);
  }
}

Read* Reads::read(Route& route, MutableBytes into, void* descriptor, Place from) {
  Read* read = spare_.front();
  if (read == nullptr) return nullptr;
  const ssize_t result = fi_read(route.endpoint, into.data(), into.size(), descriptor, route.address,
                                 from.address, from.key, static_cast<fi_context2*>(read));
  if (result != 0) {
    if (result != -FI_EAGAIN) route.mark_broken(fmt::format("fi_read: {}", explain(result)));
    return nullptr;
  }
  spare_.pop_front();
  read->pull = nullptr;
  read->guard = false;
  route.track(*read);
  ++route.reads;
  return read;
}

Read* Reads::read_word(Route& route, Place from) {
  if (spare_.empty()) return nullptr;
  if (rail_.registers_sinks() && (!words_region_ || !words_region_->usable())) {
    try {
      words_region_ = rail_.enrol(std::as_writable_bytes(std::span(words_)), Access::sink);
    } catch (const Error& error) {
      route.mark_broken(error.what());
      return nullptr;
    }
  }
  const MutableBytes word = std::as_writable_bytes(std::span(spare_.front()->word, 1));
  Read* posted = read(route, word, words_region_ ? words_region_->descriptor() : nullptr, from);
  if (posted != nullptr) posted->guard = true;
  return posted;
}

void Reads::on_done(Operation& operation, std::size_t, int error) {
  auto& read = static_cast<Read&>(operation);
  --read.route->reads;
  if (error != 0) {
    read.route->mark_broken(fmt::format("reading: {}", explain(error)));
  } else {
    read.route->proven = true;
  }
  if (Pull* pull = read.pull) {
    List<Read, Pull>::remove(read);
    pull->moved = true;
    if (error != 0 || (read.guard && *read.word != pull->head.serial)) {
      pull->failed = true;
    } else if (read.guard) {
      (pull->unposted > 0 ? pull->admitted : pull->confirmed) = true;
    }
  }
  spare_.push_back(read);
}

bool Bulk::pull(transport::PullId id, Bytes ticket, const memory::Buffer& into) {
  if (!one_kind(into)) return false;
  Pull& pull = pool_.take();
  pull.id = id;
  pull.into = into;
  if (!read_ticket(pull, ticket)) {
    pool_.give(pull);
    return false;
  }
  pull.source = pull.sink = {};
  pull.unposted = into.size;
  pull.admitted = pull.confirmed = pull.failed = pull.moved = false;
  // If other pulls are ahead, it starts at the next poll, so that it cannot use up the NIC's reads first.
  const bool its_turn = pulls_.empty();
  pulls_.push_back(pull);
  ++nics_.transfers;
  if (its_turn) feed(pull);
  return true;
}

bool Bulk::read_ticket(Pull& pull, Bytes ticket) {
  if (ticket.size() < sizeof(TicketHead)) return false;
  const auto head = pull.head = load<TicketHead>(ticket.data());
  if (head.serial == 0 || ticket.size() != ticket_size(head.segments, head.rails)) return false;

  const std::byte* next = ticket.data() + sizeof head;
  pull.sizes.resize(head.segments);
  std::size_t missing = pull.into.size;
  for (std::uint64_t& size : pull.sizes) {
    size = load<std::uint64_t>(next);
    next += sizeof size;
    missing -= std::min<std::uint64_t>(size, missing);
  }
  if (missing > 0) return false;

  pull.stripe_count = 0;
  for (std::size_t index = 0; index < head.rails; ++index) {
    const std::byte* part = ticket.data() + ticket_size(head.segments, index);
    const auto rail = load<TicketRail>(part);
    if (rail.rail >= peer_.rail_count) return false;
    Lane* lane = choose_lane(pull, rail);
    if (lane == nullptr) continue;

    if (pull.stripes.size() == pull.stripe_count) pull.stripes.emplace_back();
    Pull::Stripe& stripe = pull.stripes[pull.stripe_count++];
    stripe.lane = lane;
    stripe.guard = rail.guard;
    stripe.places.resize(head.segments);
    copy_bytes(stripe.places.data(), part + sizeof rail, head.segments * sizeof(Place));
    stripe.regions.resize(pull.into.segments.size());
  }
  return pull.stripe_count > 0;
}

/// Our nearest NIC that reaches theirs and that this pull does not use yet.
Lane* Bulk::choose_lane(const Pull& pull, const TicketRail& source) {
  const auto theirs = static_cast<std::uint8_t>(source.rail);
  const auto chosen = std::span(pull.stripes).first(pull.stripe_count);
  for (const std::uint8_t ours : nics_.by_distance(pull.into.placement)) {
    if (!can_read(nics_[ours], pull.into.placement) || !pairs_with(nics_.offer(), ours, peer_, theirs) ||
        std::ranges::any_of(chosen, [&](const Pull::Stripe& stripe) { return stripe.lane->ours == ours; })) {
      continue;
    }
    Lane& lane = lane_between(ours, theirs);
    lane.probe = source.guard;
    advance(lane);
    if (lane.state == Lane::State::closed && os::now() >= lane.deadline) open(lane);
    if (lane.state != Lane::State::closed && !lane.doubted) return &lane;
  }
  return nullptr;
}

Lane& Bulk::lane_between(std::uint8_t ours, std::uint8_t theirs) {
  for (Lane& lane : lanes_) {
    if (lane.ours == ours && lane.theirs == theirs) return lane;
  }
  return lanes_.emplace_back(Lane{ours, theirs});
}

void Bulk::open(Lane& lane) try {
  Nic& nic = nics_[lane.ours];
  if (!nic.reads) nic.reads = std::make_unique<Reads>(nic.rail);
  RouteTable& route_table = nic.rail.route_table();
  lane.token = Token{random_word()};
  lane.route = route_table.dial(Traffic::reads, peer_.rails[lane.theirs].address, lane.token);
  const Introduction introduction{lane.token, lane.ours, lane.theirs, route_table.address(Traffic::reads)};
  messenger_.notify(notice::introduce, bytes_of(introduction));
  lane.state = Lane::State::introduced;
  lane.deadline = os::never;  // The source may be computing, so its welcome has no deadline.
} catch (const Error& error) {
  close(lane, error.what());
}

void Bulk::on_introduction(wire::Type type, const Introduction& introduction) {
  if (type != notice::introduce) {
    for (Lane& lane : lanes_) {
      if (lane.token != introduction.token || lane.state == Lane::State::closed) continue;
      advance(lane);
      if (type == notice::turn_away && lane.state != Lane::State::open)
        return give_up(lane, "the peer's NIC refused, or its process is out of descriptors");
      if (lane.state != Lane::State::introduced) return;
      lane.state = Lane::State::proving;
      lane.deadline = os::now() + settings_.connect_timeout;
      lane.route->start();
      shortage_check_ = std::min(shortage_check_, os::now() + shortage_patience);
    }
    return;
  }
  const std::uint16_t ours = introduction.source_rail;
  const std::uint16_t theirs = introduction.sink_rail;
  std::erase_if(answered_, [&](const Answered& old) {
    return old.introduction.source_rail == ours && old.introduction.sink_rail == theirs;
  });
  wire::Type answer = notice::turn_away;
  if (ours < nics_.size() && theirs < peer_.rail_count &&
      introduction.address.size <= introduction.address.bytes.size()) {
    try {
      // Some NICs refuse reads from an address that they were not told.
      answered_.push_back({introduction,
                           nics_[ours].rail.route_table().answer(introduction.address, introduction.token),
                           os::now() + settings_.connect_timeout});
      shortage_check_ = std::min(shortage_check_, os::now() + shortage_patience);
      answer = notice::welcome;
    } catch (const Error&) {
      // The sink is turned away. It warns, and has the bytes streamed.
    }
  }
  messenger_.notify(answer, bytes_of(introduction));
}

void Bulk::advance(Lane& lane) {
  if (lane.state == Lane::State::closed) return;
  Route& route = *lane.route;
  if (!route.rail.failure().empty()) route.stop();
  if (route.state == Route::State::broken) return close(lane, std::string(route.failure));
  if (lane.state != Lane::State::proving || route.state != Route::State::open) return;
  if (route.proven) {
    lane.state = Lane::State::open;
    lane.doubted = false;
  } else if (route.reads == 0) {
    nics_[lane.ours].reads->read_word(route, lane.probe);
  }
}

void Bulk::close(Lane& lane, std::string_view reason) {
  // A lane that has worked is opened again by the next pull: a read of a withdrawn buffer is enough to break
  // it.
  const bool unreachable = lane.state != Lane::State::open && !(lane.route && lane.route->stopped);
  if (unreachable) {
    lane.doubted = true;
    if (complaint_.empty()) {
      complaint_ = fmt::format(
          "the NIC {} cannot read from a peer's NIC ({}), so bulk data takes another NIC or is "
          "copied through packets.",
          nics_[lane.ours].rail.name(), reason);
      complain_at_ = os::now() + notice_of_departure;
    }
  }
  lane.deadline = unreachable ? os::now() + retry_lane_after : os::Time();
  lane.state = Lane::State::closed;
  lane.route.reset();
}

void Bulk::give_up(Lane& lane, std::string_view reason) {
  if (lane.state == Lane::State::closed) return;
  lane.route->mark_broken(reason);
  if (lane.route->reads > 0) lane.route->stop();
  advance(lane);
}

/// Ends the wait, at either end, for lanes that may never open because this process has no descriptor.
void Bulk::check_for_shortage(os::Time now) {
  const std::string shortage = descriptor_shortage();
  bool waiting = false;
  for (Lane& lane : lanes_) {
    if (lane.state == Lane::State::proving && !shortage.empty()) give_up(lane, shortage);
    waiting = waiting || lane.state == Lane::State::proving;
  }
  for (Answered& answered : answered_) {
    if (now < answered.opens_by && !shortage.empty()) {
      messenger_.notify(notice::turn_away, bytes_of(answered.introduction));
      answered.opens_by = now;
    }
    waiting = waiting || now < answered.opens_by;
  }
  shortage_check_ = waiting ? now + shortage_patience : os::never;
}

void Bulk::feed(Pull& pull) {
  const auto stripes = std::span(pull.stripes).first(pull.stripe_count);
  if (std::ranges::all_of(stripes,
                          [](const auto& stripe) { return stripe.lane->state == Lane::State::closed; })) {
    pull.failed = pull.failed || !pull.confirmed;
  }
  while (!pull.failed && !pull.confirmed) {
    const bool guard_is_next = !pull.admitted || pull.unposted == 0;
    if (guard_is_next && !pull.reads.empty()) return;
    Pull::Stripe* idlest = nullptr;
    for (Pull::Stripe& stripe : stripes) {
      const Lane& lane = *stripe.lane;
      if (lane.state == Lane::State::open && lane.route->state == Route::State::open &&
          (idlest == nullptr || lane.route->reads < idlest->lane->route->reads)) {
        idlest = &stripe;
      }
    }
    if (idlest == nullptr) return;
    Route& route = *idlest->lane->route;
    if (guard_is_next) {
      Read* read = nics_[idlest->lane->ours].reads->read_word(route, idlest->guard);
      if (read == nullptr) return;
      read->pull = &pull;
      pull.reads.push_back(*read);
    } else if (route.reads >= reads_in_lane || !post_piece(pull, *idlest)) {
      return;
    }
  }
}

bool Bulk::post_piece(Pull& pull, Pull::Stripe& stripe) {
  while (pull.source.offset == pull.sizes[pull.source.segment]) pull.source = {pull.source.segment + 1, 0};
  while (pull.sink.offset == pull.into.segments[pull.sink.segment].iov_len)
    pull.sink = {pull.sink.segment + 1, 0};
  const iovec& segment = pull.into.segments[pull.sink.segment];
  auto* start = static_cast<std::byte*>(segment.iov_base);
  const std::size_t wanted = std::min(segment.iov_len - pull.sink.offset, pull.unposted);

  Nic& nic = nics_[stripe.lane->ours];
  std::shared_ptr<Region>& region = stripe.regions[pull.sink.segment];
  if ((nic.rail.registers_sinks() || pull.into.placement != nullptr) && (!region || !region->usable())) {
    try {
      region = nic.registry.acquire({start, pull.sink.offset + wanted}, Access::sink, pull.into.placement);
    } catch (const Error& error) {
      warn_of_copies(nic, pull.into.placement, error.what());
      pull.failed = true;
      return false;
    }
  }

  const std::size_t size =
      std::min({wanted, pull.sizes[pull.source.segment] - pull.source.offset, nic.rail.limits().read,
                pull.stripe_count > 1 ? stripe_size : largest_piece});
  Place from = stripe.places[pull.source.segment];
  from.address += pull.source.offset;
  Read* read = nic.reads->read(*stripe.lane->route, {start + pull.sink.offset, size},
                               region ? region->descriptor() : nullptr, from);
  if (read == nullptr) return false;
  read->pull = &pull;
  pull.reads.push_back(*read);
  pull.source.offset += size;
  pull.sink.offset += size;
  pull.unposted -= size;
  return true;
}

bool Bulk::advance(transport::Receiver& receiver) {
  for (Lane& lane : lanes_) advance(lane);
  Pull* ended = nullptr;
  std::size_t seen = 0;
  for (Pull* pull = pulls_.front(); pull != nullptr && seen++ < active_pulls; pull = pulls_.after(*pull)) {
    feed(*pull);
    if (ended == nullptr && (pull->failed || pull->confirmed) && pull->reads.empty()) ended = pull;
  }
  if (ended == nullptr) return false;

  // One at a time, since the receiver may start and abandon others.
  const transport::PullId id = ended->id;
  const memory::Placement* placement = ended->into.placement;
  const bool succeeded = !ended->failed && (placement == nullptr || memory::flush_nic_writes(*placement));
  if (ended->head.wants_finished != 0) messenger_.notify(notice::finished, bytes_of(ended->head));
  release(*ended);
  still_since_ = os::never;
  receiver.on_pulled(id, succeeded);
  return true;
}

void Bulk::tick(os::Time now) {
  if (now >= complain_at_) {
    warn_once("ofi-lane", complaint_);
    complain_at_ = os::never;
  }

  for (Lane& lane : lanes_) {
    advance(lane);
    if (lane.state == Lane::State::proving && now >= lane.deadline) give_up(lane, "no answer");
  }
  if (now >= shortage_check_) check_for_shortage(now);

  // A failed NIC may never end its reads. Giving up is safe with a slow peer too: the bytes are streamed.
  bool moving = pulls_.empty();
  pulls_.for_each([&](Pull& pull) { moving = std::exchange(pull.moved, false) || moving; });
  still_since_ = moving ? os::never : std::min(still_since_, now);
  if (still_since_ < now - settings_.peer_timeout) {
    pulls_.for_each([&](Pull& pull) {
      while (const Read* read = pull.reads.front()) read->route->stop();
      pull.failed = pull.failed || !pull.confirmed;
    });
  }
}

void Bulk::end_reads(Pull& pull) {
  const os::Time deadline = pull.reads.empty() ? os::Time() : os::now() + patience;
  while (const Read* read = pull.reads.front()) {
    if (os::now() < deadline) {
      read->route->rail.reap();
    } else {
      read->route->stop();
    }
  }
}

void Bulk::release(Pull& pull) {
  end_reads(pull);
  if (!pull.confirmed && pull.into.erasable && pull.into.placement == nullptr) erase_what_was_read(pull);
  for (Pull::Stripe& stripe : pull.stripes) stripe.regions.clear();
  pull.unlink();
  pool_.give(pull);
  --nics_.transfers;
}

void Bulk::abandon(transport::PullId id) {
  for (Pull* pull = pulls_.front(); pull != nullptr; pull = pulls_.after(*pull)) {
    if (pull->id == id) return release(*pull);
  }
}

void Bulk::abandon_all() {
  while (Pull* pull = pulls_.front()) release(*pull);
}

}  // namespace sennit::transport::ofi
