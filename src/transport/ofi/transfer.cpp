#include "transport/ofi/transfer.hpp"

#include <algorithm>

namespace sennit::transport::ofi {
namespace {

/// Small enough that a slow network still shows progress.
constexpr std::size_t largest_piece = 4 * MiB;
/// What a lane has under way. 192 blocks of 8 KiB fill 30 us at 400 Gbit/s. Small transfers get some more.
constexpr std::uint32_t lane_depth = 192;
constexpr std::uint32_t small_lane_depth = 256;
constexpr std::size_t lane_bytes = 32 * MiB;
/// Pieces are posted in batches, each with one ring of the NIC's doorbell.
constexpr std::size_t batch_size = 16;
/// Closing any region, or ending any transfer, may cut the lanes of another that has nothing to do with it.
constexpr unsigned most_starts = 8;

}  // namespace

void Transfer::start(const Access& access) {
  access_ = access;
  serial_ = 0;
  state_ = State::asking;
}

bool Transfer::start(Bytes ticket, const memory::Buffer& into) {
  if (ticket.size() < sizeof(TicketHead)) return false;
  const auto head = load<TicketHead>(ticket.data());
  if (head.serial == 0 || head.segments > max_segments || head.rails > max_rails ||
      ticket.size() != ticket_size(head.segments, head.rails)) {
    return false;
  }
  access_ = {.local = into, .total = into.size};
  serial_ = head.serial;
  guard_slot_ = head.slot;
  std::size_t missing = into.size;
  for (std::size_t segment = 0; segment < head.segments && missing > 0; ++segment) {
    Window& window = *windows_.emplace_back(std::make_shared<Window>(Window{Window::State::open}));
    const auto size = load<std::uint64_t>(ticket.data() + sizeof head + segment * sizeof(std::uint64_t));
    missing -= spans_.emplace_back(Span{&window, 0, std::min<std::uint64_t>(size, missing)}).size;
    for (std::size_t rail = 0; rail < head.rails; ++rail) {
      const std::byte* part = ticket.data() + ticket_size(head.segments, rail);
      const auto guard = load<Way>(part);
      window.lease.ways[window.lease.way_count++] = {
          guard.nic, load<Place>(part + sizeof guard + segment * sizeof(Place))};
      if (segment == 0) guards_.push_back(guard.place);
    }
  }
  rewind();
  return missing == 0;
}

bool Transfer::renew(Bytes ticket) {
  if (state_ != State::asking || serial_ == 0 || load<TicketHead>(ticket.data()).serial != serial_)
    return false;
  if (const memory::Buffer into = access_.local; !start(ticket, into)) fail();
  return true;
}

void Transfer::rewind() {
  state_ = State::moving;
  local_ = remote_ = {};
  unposted_ = access_.local.size;
  window_ = nullptr;
}

void Transfer::clear() {
  starts_ = 1;
  still_since_ = os::never;
  let_go();
}

void Transfer::let_go() {
  guards_.clear();
  windows_.clear();
  spans_.clear();
  checks_.clear();
  held_.clear();
  devices_.clear();
}

void Transfer::restart(const Means& means) {
  if (++starts_ > most_starts) return fail();
  if (serial_ != 0) {
    means.messenger.notify(notice::ask_ticket, bytes_of(TicketHead{serial_, guard_slot_}));
  } else {
    for (const auto& window : windows_) means.leases.end(*window);
  }
  let_go();
  state_ = State::asking;
}

/// Checks every block before any byte moves.
void Transfer::resolve(Leases& leases) {
  const auto is = [](Window::State state) {
    return [=](const auto& window) { return window->state == state; };
  };
  if (std::ranges::any_of(windows_, is(Window::State::ended))) windows_.clear();
  if (windows_.empty()) {
    for (const wire::Block& block : access_.blocks) {
      if (windows_.empty() || windows_.back()->lease.key != block.key)
        windows_.push_back(leases.window(block.key));
    }
  }
  if (std::ranges::any_of(windows_, is(Window::State::refused))) return fail();
  if (std::ranges::any_of(windows_, is(Window::State::asked))) return;
  auto window = windows_.begin();
  for (const wire::Block& block : access_.blocks) {
    if ((*window)->lease.key != block.key) ++window;
    const Lease& lease = (*window)->lease;
    const auto offset = memory::offset_in(lease, block.address, block.size);
    if (!offset || (lease.rights & (access_.writes ? memory::right::write : memory::right::read)) == 0)
      return fail();
    spans_.push_back({window->get(), *offset, block.size});
  }
  rewind();
}

void Transfer::feed(const Means& means) {
  if (state_ == State::broken && posts.empty()) restart(means);
  if (state_ == State::asking && serial_ == 0) resolve(means.leases);
  while (state_ == State::moving && unposted_ > 0) {
    skip_empty();
    if (!aimed()) aim(means);
    const Stripe* stripe = state_ == State::moving ? idlest() : nullptr;
    if (stripe == nullptr || !post_batch(*stripe)) return;
  }
  if (state_ == State::moving && post_checks()) state_ = State::posted;
}

void Transfer::skip_empty() {
  while (remote_.offset == spans_[remote_.index].size) remote_ = {remote_.index + 1, 0};
  while (local_.offset == access_.local.segments[local_.index].iov_len) local_ = {local_.index + 1, 0};
}

MutableBytes Transfer::next_local() const {
  const iovec& segment = access_.local.segments[local_.index];
  return {static_cast<std::byte*>(segment.iov_base) + local_.offset,
          std::min(segment.iov_len - local_.offset, unposted_)};
}

bool Transfer::aimed() const {
  const MutableBytes local = next_local();
  return spans_[remote_.index].window == window_ && window_->state == Window::State::open &&
         extent_.holds(local.data(), local.size()) && std::ranges::all_of(stripes_, [](const Stripe& stripe) {
           return stripe.lane->state != Lane::State::closed && !stripe.lane->doubted &&
                  (stripe.local == nullptr || stripe.local->usable());
         });
}

/// Finds the lanes and registrations for the next bytes.
void Transfer::aim(const Means& means) {
  if (std::exchange(window_, spans_[remote_.index].window) != window_) first_check_ = checks_.size();
  if (window_->state != Window::State::open) {
    state_ = State::broken;
    return;
  }
  const MutableBytes local = next_local();
  extent_ = Extent::around(local, access_.local.placement, means.regions, access_.extents, access_.family);
  const memory::Placement* device = extent_.device();
  // Pinning pages is slower than one NIC, so a second would gain nothing there.
  const bool pins =
      device == nullptr && !extent_.lasts() && means.nics.opened().front()->rail.limits().costly;
  const std::size_t wanted = pins ? 1 : std::max<std::size_t>(access_.total / stripe_size, 1);
  stripes_.clear();
  for (std::size_t way = 0; way < window_->lease.way_count && stripes_.size() < wanted; ++way) {
    const NicName theirs = window_->lease.ways[way].nic;
    const auto free = [&](NicName ours) {
      const auto uses_it = [&](const Stripe& stripe) { return stripe.lane->nic.name.number == ours.number; };
      return means.nics.pair(ours, theirs) && (stripes_.empty() || (means.nics.is_near(device, ours) &&
                                                                    std::ranges::none_of(stripes_, uses_it)));
    };
    means.nics.choose(device, 1, free, [&](Nic& nic) {
      Lane* lane = means.lanes.between(nic, theirs);
      try {
        if (lane != nullptr) stripes_.push_back({lane, way, register_local(nic, local)});
      } catch (const Error& error) {
        warn_of_copies(nic.rail, device, error.what());
        return false;
      }
      return lane != nullptr;
    });
  }
  if (stripes_.empty()) return fail();
  const auto same_device = [&](const memory::Placement& known) { return known.context == device->context; };
  if (device != nullptr && !access_.writes && std::ranges::none_of(devices_, same_device))
    devices_.push_back(*device);
}

Region* Transfer::register_local(Nic& nic, MutableBytes bytes) {
  if (extent_.device() == nullptr && !nic.rail.registers_local()) return nullptr;
  const Use use = access_.writes ? FI_WRITE : FI_READ;
  // A registration for each of many blocks would be slower than packets.
  std::shared_ptr<Region> region = access_.local.segments.size() > max_segments
                                       ? nic.registry.acquire(extent_, use)
                                       : nic.registry.acquire(extent_, bytes, use);
  return held_.emplace_back(std::move(region)).get();
}

/// Null if no lane has room.
Transfer::Stripe* Transfer::idlest() {
  Stripe* best = nullptr;
  for (Stripe& stripe : stripes_) {
    if (!stripe.lane->ready() || !admitted(stripe)) continue;
    const Route& route = *stripe.lane->route;
    const bool full = small() ? route.accesses >= small_lane_depth
                              : route.accesses + batch_size > lane_depth || route.access_bytes >= lane_bytes;
    // A lane takes at most half of the posts that others leave, so peers that stall cannot hold them all.
    if (route.accesses > stripe.lane->nic.posts->room()) continue;
    if (!full && (best == nullptr || route.access_bytes < best->lane->route->access_bytes)) best = &stripe;
  }
  return best;
}

bool Transfer::admitted(const Stripe& stripe) {
  if (serial_ == 0) return true;
  Lane& lane = *stripe.lane;
  auto check = std::ranges::find(checks_, lane.token, &Check::token);
  if (check == checks_.end()) check = checks_.insert(check, {&lane, lane.token, guards_[stripe.way]});
  Post* post =
      check->posted ? nullptr : lane.nic.posts->read_word(*lane.route, check->place, sizeof serial_, this);
  if (post != nullptr) {
    check->posted = true;
    post->mark = check - checks_.begin() + 1;
  }
  return check->passed;
}

bool Transfer::post_batch(const Stripe& stripe) {
  Nic& nic = stripe.lane->nic;
  const Place base = window_->lease.ways[stripe.way].place;
  const std::size_t most = stripes_.size() > 1 ? stripe_size : largest_piece;
  std::size_t bytes = 0;
  for (std::size_t left = std::min(batch_size, nic.posts->room()); left > 0; --left) {
    const Position local_before = local_;
    const Position remote_before = remote_;
    const Span& span = spans_[remote_.index];
    const MutableBytes local = next_local();
    const std::size_t size =
        std::min({local.size(), span.size - remote_.offset, nic.rail.limits().access, most});
    const Place remote{base.address + span.offset + remote_.offset, base.key};
    local_.offset += size;
    remote_.offset += size;
    unposted_ -= size;
    bytes += size;
    bool more = unposted_ > 0 && left > 1 && bytes < most;
    if (more) {
      skip_empty();
      const MutableBytes next = next_local();
      more = spans_[remote_.index].window == window_ && extent_.holds(next.data(), next.size());
    }
    void* descriptor = stripe.local == nullptr ? nullptr : stripe.local->descriptor();
    if (nic.posts->post(*stripe.lane->route, {access_.writes, local.first(size), descriptor, remote, more},
                        this) == nullptr) {
      local_ = local_before;
      remote_ = remote_before;
      unposted_ += size;
      return false;
    }
    if (access_.writes && nic.rail.connected()) note_write(stripe, {remote.address + size - 1, remote.key});
    if (!more) return true;
  }
  return false;
}

/// Each region is read behind its writes, since only a read of the same device shows that they have reached
/// it.
void Transfer::note_write(const Stripe& stripe, Place last_byte) {
  Lane& lane = *stripe.lane;
  if (std::ranges::count(std::span(checks_).subspan(first_check_), lane.token, &Check::token) > 0) return;
  checks_.push_back(
      {&lane, lane.token, (window_->lease.rights & memory::right::read) != 0 ? last_byte : lane.probe});
}

bool Transfer::post_checks() {
  if (serial_ != 0) return true;
  for (; !checks_.empty(); checks_.pop_back()) {
    const Check& check = checks_.back();
    if (check.lane->token != check.token || !check.lane->ready()) {
      state_ = State::broken;
      return false;
    }
    if (check.lane->nic.posts->read_word(*check.lane->route, check.place, 1, this) == nullptr) return false;
  }
  return true;
}

void Transfer::on_done(const Post& post, bool succeeded, std::uint64_t word) {
  moved_ = true;
  if (post.mark != 0 && succeeded) {
    checks_[post.mark - 1].passed = word == serial_;
    if (word != serial_) fail();
  }
  if (!succeeded && state_ != State::failed) state_ = State::broken;
}

os::Time Transfer::still_since(os::Time now) {
  still_since_ = std::exchange(moved_, false) || posts.empty() ? os::never : std::min(still_since_, now);
  return still_since_;
}

bool Transfer::succeeded() const {
  return state_ == State::posted && std::ranges::all_of(devices_, memory::flush_nic_writes);
}

}  // namespace sennit::transport::ofi
