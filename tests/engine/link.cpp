#include "engine/link.hpp"

#include <unistd.h>

#include <algorithm>

namespace sennit::sim {
namespace {

std::unique_ptr<std::byte[]> allocate(std::size_t size) {
  return std::make_unique_for_overwrite<std::byte[]>(size);
}

std::size_t weight(wire::Header header) { return sizeof header + header.size; }

}  // namespace

Manner Manner::choose(Random& random) {
  return {.max_body = random.among({wire::guaranteed_body, 8 * KiB, 16 * KiB, 32 * KiB + 128}),
          .eager_limit = random.among({0, 100, 4 * KiB, 20 * KiB, 20 * KiB, 128 * KiB, MiB}),
          .window = random.among({1, 300, 10 * KiB, 256 * KiB, 16 * MiB}),
          .pulls = static_cast<Pulls>(random.below(4)),
          .commit_is_arrival = random.one_in(2),
          .lands = random.one_in(2),
          .frames_payload = random.one_in(3),
          .stutters = random.one_in(2)};
}

End::End(Random& random, const Manner& manner, Tap& tap) : random_(random), manner_(manner), tap_(tap) {
  traits_ = {.link = "sim",
             .max_body = manner.max_body,
             .eager_limit = manner.eager_limit,
             .commit_is_arrival = manner.commit_is_arrival,
             .lends_descriptors = manner.one_host};
}

End::~End() {
  for (const int descriptor : borrowed_) {
    if (descriptor >= 0) ::close(descriptor);
  }
}

std::optional<std::uint32_t> End::lend_descriptor(int descriptor) {
  if (!manner_.one_host) return std::nullopt;
  far_->borrowed_.push_back(dup(descriptor));
  return far_->borrowed_.size() - 1;
}

int End::collect_descriptor(std::uint32_t number) {
  return number < borrowed_.size() ? std::exchange(borrowed_[number], -1) : -1;
}

void End::join(End& one, End& other) {
  one.far_ = &other;
  other.far_ = &one;
}

std::size_t End::room() {
  check(!closed_, "a closed channel was written to");
  check(reserved_ == nullptr, "a reserve was not followed by its commit");
  if (manner_.stutters && random_.one_in(8)) {
    owes_wakeup_ = true;
    return 0;
  }
  if (far_->inbox_bytes_ == 0) return SIZE_MAX;
  return manner_.window - std::min(manner_.window, far_->inbox_bytes_);
}

std::byte* End::reserve(std::size_t size) {
  if (random_.one_in(8)) risk_allocation();
  const InEngine outside(false);
  check(size <= manner_.max_body, "a frame is over the link's limit");
  if (room() < sizeof(wire::Header) + size) return nullptr;
  reserved_ = allocate(size);
  reserved_size_ = size;
  return reserved_.get();
}

void End::commit(wire::Header header, bool /*more*/) {
  const InEngine outside(false);
  check(reserved_ != nullptr && header.size == reserved_size_ && header.link == 0,
        "a commit does not match its reserve");
  Task* task = tap_.on_commit(header, {reserved_.get(), header.size});
  send({header, std::move(reserved_), task});
}

void End::send(Piece piece) {
  if (severed_ || far_->closed_) return;
  far_->inbox_bytes_ += weight(piece.header);
  far_->inbox_.push_back(std::move(piece));
}

std::size_t End::write_payload(memory::Segments segments, bool more) {
  if (manner_.frames_payload) return Channel::write_payload(segments, more);
  const InEngine outside(false);
  const std::size_t total = memory::total_size(segments);
  check(total > 0, "empty payload was written");
  const std::size_t most = std::min(total, room());
  if (most == 0) return 0;
  const std::size_t size = random_.one_in(2) ? most : random_.spread(most);
  Piece piece{{static_cast<std::uint32_t>(size), wire::Type::payload}, allocate(size)};
  memory::Cursor(segments, size).gather(piece.body.get(), size);
  send(std::move(piece));
  return size;
}

std::optional<transport::ExposureId> End::expose(const memory::Buffer& buffer, MutableBytes& ticket) {
  const InEngine outside(false);
  check(!closed_ && ticket.size() >= wire::max_ticket, "a buffer was exposed wrongly");
  if (manner_.pulls == Manner::Pulls::absent ||
      (manner_.pulls == Manner::Pulls::fickle && random_.one_in(4))) {
    return std::nullopt;
  }
  exposures_[++exposure_count_] = buffer;
  ticket = ticket.first(random_.among({8, 32, 33, wire::max_ticket}));
  std::memset(ticket.data(), 0, ticket.size());
  store(ticket.data(), exposure_count_);
  return transport::ExposureId{exposure_count_};
}

void End::withdraw(transport::ExposureId exposure) {
  check(exposures_.erase(static_cast<std::uint64_t>(exposure)) == 1, "an exposure was withdrawn twice");
}

bool End::pull(transport::PullId pull, Bytes ticket, const memory::Buffer& into) {
  risk_allocation();
  const InEngine outside(false);
  check(!closed_ && ticket.size() >= 8 && into.size > 0, "a pull was started wrongly");
  if (manner_.pulls == Manner::Pulls::fickle && random_.one_in(4)) return false;
  pulls_.push_back({pull, load<std::uint64_t>(ticket.data()), into});
  return true;
}

void End::abandon(transport::PullId pull) {
  std::erase_if(pulls_, [&](const Pull& open) { return open.id == pull; });
  std::erase_if(accesses_, [&](const OneSided& open) { return open.id == pull; });
}

transport::Channel::Start End::access(transport::PullId id, const transport::Access& access) {
  if (manner_.accesses == Manner::Pulls::absent ||
      (manner_.accesses == Manner::Pulls::fickle && random_.one_in(4)))
    return Start::declined;
  const InEngine outside(false);
  check(!closed_ && access.local.size > 0 && access.local.size <= access.total,
        "an access was started wrongly");
  OneSided open{id, access};
  if (access.local.size < 64 * KiB && random_.one_in(3))
    return copy(open, access.local.size) ? Start::done : Start::declined;
  accesses_.push_back(open);
  return Start::started;
}

/// Moves the next bytes. False if the access fails instead.
bool End::copy(OneSided& open, std::size_t size) {
  if (manner_.accesses == Manner::Pulls::fail ||
      (manner_.accesses == Manner::Pulls::fickle && random_.one_in(4)))
    return false;
  std::vector<iovec> ranges;
  for (const wire::Block& block : open.access.blocks) {
    const memory::Region* region = far_->lent->find_lendable(block.key);
    const auto offset =
        region == nullptr ? std::nullopt : memory::offset_in(*region, block.address, block.size);
    if (!offset || (region->rights & (open.access.writes ? memory::right::write : memory::right::read)) == 0)
      return false;
    ranges.push_back({region->memory + *offset, block.size});
  }
  memory::Cursor from(open.access.local.segments, open.access.local.size);
  memory::Cursor to(ranges, open.access.local.size);
  if (!open.access.writes) std::swap(from, to);
  const auto bytes = allocate(size);
  from.skip(open.copied);
  from.gather(bytes.get(), size);
  to.skip(open.copied);
  to.scatter(bytes.get(), size);
  open.copied += size;
  return true;
}

void End::advance_access() {
  OneSided& open = random_.pick(accesses_);
  const std::size_t left = open.access.local.size - open.copied;
  const bool copied = copy(open, random_.one_in(2) ? left : random_.spread(left));
  if (copied && open.copied < open.access.local.size) return;
  const transport::PullId id = open.id;
  abandon(id);
  const InEngine inside(true);
  receiver_->on_pulled(id, copied);
}

void End::close() {
  check(idle(), "a channel was closed with an exposure or a pull open");
  vanish();
}

void End::vanish() {
  closed_ = true;
  exposures_.clear();
  pulls_.clear();
  accesses_.clear();
}

void End::lose_tail() {
  severed_ = true;
  if (manner_.commit_is_arrival) return;
  for (std::size_t lost = random_.below(inbox_.size() + 1); lost > 0; --lost) {
    inbox_bytes_ -= weight(inbox_.back().header);
    inbox_.pop_back();
  }
}

void End::sever() {
  lose_tail();
  far_->lose_tail();
}

bool End::step() {
  if (closed_ || !attached()) return false;
  if (std::exchange(owes_wakeup_, false)) return true;
  if (!accesses_.empty() && random_.one_in(inbox_.empty() ? 1 : 2)) {
    advance_access();
  } else if (!pulls_.empty() && random_.one_in(inbox_.empty() && !far_->closed_ && !severed_ ? 1 : 2)) {
    advance_pull();
  } else if (!inbox_.empty()) {
    inbox_.front().header.type == wire::Type::payload ? deliver_payload() : deliver_frame();
  } else if (severed_ || far_->closed_) {
    const Error reason(Errc::peer_lost, "the link ended");
    const InEngine inside(true);
    receiver_->on_closed(reason);
    check(closed_, "a channel that had ended was not closed");
  } else {
    return false;
  }
  return true;
}

void End::deliver_frame() {
  const Piece piece = std::move(inbox_.front());
  inbox_.pop_front();
  inbox_bytes_ -= weight(piece.header);
  tap_.on_frame(piece.header, {piece.body.get(), piece.header.size}, piece.task);
  const InEngine inside(true);
  receiver_->on_frame(piece.header, piece.body.get());
}

void End::deliver_payload() {
  // Neighbours join, and then the whole is cut anywhere.
  std::string bytes;
  const std::size_t wanted = random_.one_in(2) ? 2 * MiB : random_.spread(2 * MiB);
  for (const Piece& piece : inbox_) {
    if (piece.header.type != wire::Type::payload || bytes.size() == wanted) break;
    bytes.append(reinterpret_cast<const char*>(piece.body.get()) + piece.delivered,
                 std::min(piece.header.size - piece.delivered, wanted - bytes.size()));
  }
  std::vector<iovec> room(random_.among({1, 2, 256}));
  const memory::Segments landing =
      manner_.lands && !random_.one_in(4) ? receiver_->landing(room, bytes.size()) : memory::Segments();
  const std::size_t direct = memory::total_size(landing);
  check(direct <= bytes.size(), "a landing is larger than its limit");
  const std::size_t size = direct == 0 ? bytes.size() : random_.one_in(2) ? direct : random_.spread(direct);
  for (std::size_t left = size; left > 0;) {
    Piece& piece = inbox_.front();
    const std::size_t share = std::min(left, piece.header.size - piece.delivered);
    left -= share;
    if ((piece.delivered += share) < piece.header.size) break;
    inbox_bytes_ -= weight(piece.header);
    inbox_.pop_front();
  }
  tap_.on_payload(size);
  const InEngine inside(true);
  if (direct == 0) return receiver_->on_payload(std::as_bytes(std::span(bytes)));
  memory::Cursor(landing, size).scatter(reinterpret_cast<const std::byte*>(bytes.data()), size);
  receiver_->on_landed(size);
}

void End::advance_pull() {
  Pull& pull = random_.pick(pulls_);
  const auto source = far_->exposures_.find(pull.exposure);
  const std::size_t left = pull.into.size - pull.copied;
  const std::size_t size = random_.one_in(2) ? left : random_.spread(left);
  const bool fails = source == far_->exposures_.end() || manner_.pulls == Manner::Pulls::fail ||
                     (manner_.pulls == Manner::Pulls::fickle && random_.one_in(4));
  // A pull that fails may leave anything in the sink.
  const auto bytes = allocate(size);
  std::memset(bytes.get(), 0x55, size);
  if (!fails) {
    check(pull.into.size <= source->second.size, "a pull is larger than its exposure");
    memory::Cursor from(source->second.segments, source->second.size);
    from.skip(pull.copied);
    from.gather(bytes.get(), size);
  }
  memory::Cursor to(pull.into.segments, pull.into.size);
  to.skip(pull.copied);
  to.scatter(bytes.get(), size);
  pull.copied += size;
  if (!fails && size < left) return;
  const transport::PullId id = pull.id;
  abandon(id);
  const InEngine inside(true);
  receiver_->on_pulled(id, !fails);
}

}  // namespace sennit::sim
