#include "transport/ofi/transfers.hpp"

#include <algorithm>

#include "transport/ofi/exposures.hpp"

namespace sennit::transport::ofi {
namespace {

/// Transfers beyond these wait their turn, which bounds the work of one poll.
constexpr std::array<std::size_t, 2> most_active{128, 16};
/// How long an abandoned transfer waits for its posts before their endpoint is closed.
constexpr std::chrono::milliseconds patience{20};
/// Up to here an access through packets costs less than a lease.
constexpr std::size_t least_to_lease = 64 * KiB;
/// Registering this many bytes costs about as much as copying one through packets.
constexpr std::size_t most_sparse = 16;

}  // namespace

bool Transfers::pull(transport::PullId id, Bytes ticket, const memory::Buffer& into) {
  Transfer& transfer = pool_.take();
  if (transfer.start(ticket, into)) return launch(id, transfer);
  discard(transfer);
  return false;
}

void Transfers::on_ticket(Bytes ticket) {
  for (const auto& [id, transfer] : by_id_) {
    if (transfer->renew(ticket)) return;
  }
}

bool Transfers::worth_registering(const Access& access) const {
  const Rail& rail = means_.nics.opened().front()->rail;
  if (access.local.placement == nullptr && !rail.registers_local()) return true;
  const iovec& first = access.local.segments.front();
  return Extent::around({static_cast<std::byte*>(first.iov_base), first.iov_len}, access.local.placement,
                        means_.regions)
             .lasts() ||
         (access.total >= (access.local.placement == nullptr ? least_to_register(rail) : least_to_lease) &&
          memory::total_size(access.extents) / most_sparse <= access.total);
}

bool Transfers::access(transport::PullId id, const Access& access) {
  if (!means_.nics.opened().front()->reaches(access.local.placement) || !worth_registering(access) ||
      (access.total <= least_to_lease && !means_.leases.seen_before(access.blocks.front().key))) {
    return false;
  }
  Transfer& transfer = pool_.take();
  transfer.start(access);
  return launch(id, transfer);
}

bool Transfers::launch(transport::PullId id, Transfer& transfer) {
  transfer.id = id;
  List<Transfer>& line = lines_[transfer.small() ? 0 : 1];
  by_id_.emplace(id, &transfer);
  line.push_back(transfer);
  // A large one behind others starts at the next poll, so that it cannot use up the NIC's posts first.
  if (line.front() == &transfer || (transfer.small() && by_id_.size() <= most_active[0]))
    transfer.feed(means_);
  if (!transfer.ended()) return true;
  release(transfer);
  return false;
}

bool Transfers::prepare_access(std::uint64_t key) {
  if (!means_.nics.opened().front()->reaches(nullptr)) return true;
  const Window* known = means_.leases.find(key);
  const Window& window = known != nullptr ? *known : *means_.leases.window(key);
  if (window.state != Window::State::open) return window.state != Window::State::asked;
  // The NICs for device memory depend on the local GPU, which the first transfer names.
  if (window.lease.in_host == 0) return true;
  const NicName theirs = window.lease.ways[0].nic;
  const Lane* lane = nullptr;
  means_.nics.choose(
      nullptr, 1, [&](NicName ours) { return means_.nics.pair(ours, theirs); },
      [&](Nic& nic) { return (lane = means_.lanes.between(nic, theirs)) != nullptr; });
  return lane == nullptr || lane->state == Lane::State::open;
}

bool Transfers::advance(transport::Receiver& receiver) {
  Transfer* ended = nullptr;
  for (std::size_t index = 0; index < lines_.size() && ended == nullptr; ++index) {
    const List<Transfer>& line = lines_[index];
    std::size_t left = most_active[index];
    for (Transfer* next = line.front(); next != nullptr && left > 0 && ended == nullptr;
         next = line.after(*next), --left) {
      next->feed(means_);
      if (next->ended()) ended = next;
    }
  }
  if (ended == nullptr) return false;
  // One at a time, since the receiver may start and abandon others.
  const transport::PullId id = ended->id;
  const bool succeeded = ended->succeeded();
  release(*ended);
  still_since_ = os::never;
  receiver.on_pulled(id, succeeded);
  return true;
}

/// A failed NIC may never end its posts. Giving up is safe with a slow peer too: the bytes are streamed.
void Transfers::tick(os::Time now) {
  bool moving = by_id_.empty();
  for (const auto& [id, transfer] : by_id_) moving = moving || transfer->moved();
  still_since_ = moving ? os::never : std::min(still_since_, now);
  std::vector<Transfer*> stuck;
  for (const auto& [id, transfer] : by_id_) {
    if (std::min(transfer->still_since(now), still_since_) < now - settings_.peer_timeout &&
        !transfer->ended())
      stuck.push_back(transfer);
  }
  for (Transfer* transfer : stuck) transfer->fail();
  for (const Transfer* transfer : stuck) {
    while (const Post* post = transfer->posts.front()) post->route->stop();
  }
}

void Transfers::release(Transfer& transfer) {
  const os::Time deadline = transfer.posts.empty() ? os::Time() : os::now() + patience;
  while (const Post* post = transfer.posts.front()) {
    os::now() < deadline ? void(post->route->rail.reap()) : post->route->stop();
  }
  by_id_.erase(transfer.id);
  transfer.unlink();
  discard(transfer);
}

void Transfers::discard(Transfer& transfer) {
  transfer.clear();
  pool_.give(transfer);
}

void Transfers::abandon(transport::PullId id) {
  const auto found = by_id_.find(id);
  if (found == by_id_.end()) return;
  release(*found->second);
  means_.lanes.advance();
}

void Transfers::abandon_all() {
  while (!by_id_.empty()) release(*by_id_.begin()->second);
}

}  // namespace sennit::transport::ofi
