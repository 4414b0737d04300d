#include "transport/shm/shm_channel.hpp"

#include <fcntl.h>

#include <algorithm>
#include <cerrno>

#include "base/streaming.hpp"
#include "os/socket.hpp"

namespace sennit::transport::shm {
namespace {

constexpr unsigned frames_per_poll = 64;
/// Up to 32 KiB, announcing payload costs more than its pieces gain. The rest is for the head of a frame.
constexpr std::size_t largest_frame = 32 * KiB + 2 * cache_line;
/// The reader copies one piece of payload out while the writer copies the next one in.
constexpr std::size_t payload_piece = 16 * KiB;
/// The first messages of a burst are never streamed, since an answer may be waiting for them.
constexpr std::int64_t short_burst = 4;
constexpr std::size_t max_borrowed = 256;

std::optional<Way> forced_way(const Settings& settings) {
  if (settings.forces(Force::ring)) return Way::ring;
  if (settings.forces(Force::attach)) return Way::attach;
  return settings.forces(Force::streamed) ? std::optional(Way::streamed) : std::nullopt;
}

}  // namespace

ShmChannel::ShmChannel(Owner& owner, Host& host, Connection connection, Shared shared)
    : reader_(shared.inbound.data(), shared.inbound_geometry),
      writer_(shared.outbound.data(), shared.outbound_geometry),
      pauses_(!host.settings().forces(Force::no_pausing)),
      burst_start_(host.settings().forces(Force::no_prefetch) ? INT64_MIN : 0),
      owner_(owner),
      poller_(host.poller()),
      socket_(std::move(connection.socket)),
      shared_(std::move(shared)),
      attach_(reader_.control(), writer_.control(), socket_.get(), shared_.rights),
      one_sided_(reader_.control(), writer_.control(), attach_, owner.copy_thread()),
      pager_(host.pager()),
      transfers_(forced_way(host.settings())),
      paces_(forced_way(host.settings())),
      bursts_(forced_way(host.settings())) {
  traits_ = {.link = "shm",
             .reason = shared_.rights.ours
                           ? "the peer is on this host; large transfers use cross-memory attach or the ring, "
                             "whichever is measured faster"
                           : "the peer is on this host; large transfers take two copies because " +
                                 shared_.attach_remark,
             .max_body = std::min(largest_frame, writer_.geometry().max_body()),
             .eager_limit = 128 * KiB,
             .commit_is_arrival = true,
             .lends_descriptors = true};
  publish_loans_wanted();
  if (pager_ != nullptr) writer_.control().pager.store(static_cast<std::uint64_t>(pager_->number()));
  const bool lends = shared_.rights.theirs && host.lends(memory::Kind::host);
  poller_.add(socket_.get(), EPOLLIN, this);
  if (lends) writer_.control().listings.store(reinterpret_cast<std::uintptr_t>(host.regions()->listings()));
}

ShmChannel::~ShmChannel() {
  stop_lending();
  if (socket_) poller_.remove(socket_.get(), this);
}

std::byte* ShmChannel::reserve(std::size_t size) {
  std::byte* body = writer_.reserve(size);
  if (body == nullptr) [[unlikely]] {
    refused_ = size;
    unsettle();
  }
  return body;
}

void ShmChannel::commit(wire::Header header, bool /*more*/) {
  writer_.commit(header);
  notify(false);
  if (++burst_ > 1 && writer_.starts_batch() && header.type != wire::Type::payload) writer_.prepare_batch();
  if (burst_ == 1) writer_.prepare_body(header.size);
}

void ShmChannel::commit_produced(wire::Header header) {
  writer_.commit(header);
  notify(false);
  ++burst_;
}

bool ShmChannel::send_frame(wire::Header header, std::uint64_t word, const std::byte* rest) {
  if (!writer_.send_short(header, word, rest)) [[unlikely]]
    return send_long_frame(header, word, rest);
  notify(false);
  if (++burst_ > 1 && writer_.starts_batch()) writer_.prepare_batch();
  return true;
}

[[gnu::noinline]] bool ShmChannel::send_long_frame(wire::Header header, std::uint64_t word,
                                                   const std::byte* rest) {
  std::byte* body = reserve(header.size);
  if (body == nullptr) return false;
  const std::size_t size = header.size - sizeof word;
  if (header.size >= Ring::long_body && header.type == wire::Type::message && burst_ >= short_burst &&
      lender_.wanted(0) == Way::streamed) {
    stream_bytes(store(body, word), rest, size, rest);
    finish_streaming();
    header.type = streamed_message;
  } else {
    copy_bytes(store(body, word), rest, size);
  }
  commit(header, false);
  return true;
}

std::size_t ShmChannel::write_payload(memory::Segments segments, bool /*more*/) {
  const std::size_t total = memory::total_size(segments);
  if (lender_.is_open()) {
    const Lender::Outcome outcome = lender_.check(os::now());
    if (outcome == Lender::Outcome::waiting) return 0;
    mid_payload_ = outcome == Lender::Outcome::returned;
    if (!mid_payload_) return total;
  }
  // The first piece of what could have been lent names its class, so that the reader can time each way.
  const unsigned size_class =
      mid_payload_ || segments.size() > 1 || !attach_.rights().theirs ? 0 : loan_class(total);
  const Way way = size_class == 0 ? Way::ring : lender_.wanted(size_class);
  streaming_ = mid_payload_ ? streaming_ && segments.size() == 1 : way == Way::streamed;
  if (way == Way::attach) return lend(segments[0]);
  auto flags = static_cast<std::uint8_t>(size_class | (way == Way::streamed ? streamed_flag : 0));
  const std::size_t largest = std::min(payload_piece, writer_.geometry().max_body());
  memory::Cursor cursor(segments, total);
  while (cursor.left() > 0) {
    const std::size_t piece = std::min(cursor.left(), largest);
    std::byte* body = reserve(piece);
    if (body == nullptr) break;
    if (streaming_) {
      const std::byte* from = static_cast<const std::byte*>(segments[0].iov_base) + (total - cursor.left());
      stream_bytes(body, from, piece, from);
      finish_streaming();
      cursor.skip(piece);
    } else {
      cursor.gather(body, piece);
    }
    commit({static_cast<std::uint32_t>(piece), wire::Type::payload, std::exchange(flags, 0)}, true);
  }
  mid_payload_ = cursor.left() > 0 && (mid_payload_ || cursor.left() < total);
  return total - cursor.left();
}

std::size_t ShmChannel::lend(const iovec& bytes) {
  if (std::byte* body = reserve(sizeof(Loan))) {
    store(body, lender_.open(bytes, os::now()));
    commit({sizeof(Loan), lent}, false);
    unsettle();
  }
  return 0;
}

void ShmChannel::reclaim_payload() {
  lender_.end();
  mid_payload_ = true;
}

[[gnu::noinline]] void ShmChannel::on_lent(wire::Header header, const std::byte* body) {
  const Loan loan = header.size == sizeof(Loan) ? load<Loan>(body) : Loan{};
  const unsigned size_class = loan_class(loan.size);
  if (size_class == 0) return end({Errc::protocol, "it lent bytes in a way that breaks the wire format"});
  const os::Time now = os::now();
  std::array<iovec, 1> room{};
  const bool taken = take_loan(reader_.control(), attach_, loan, receiver_->landing(room, loan.size));
  taken ? paces_.note(size_class, Way::attach, now) : paces_.note_failure(size_class);
  publish_loans_wanted();
  if (taken) receiver_->on_landed(loan.size);
}

[[gnu::noinline]] void ShmChannel::note_payload(unsigned flags) {
  const unsigned size_class = flags & ~unsigned{streamed_flag};
  if (size_class == 0 || size_class > loan_classes || !attach_.rights().ours || reader_.is_fresh()) return;
  paces_.note(size_class, flags == size_class ? Way::ring : Way::streamed, os::now());
  publish_loans_wanted();
}

void ShmChannel::note_long_message(Way way, std::size_t size) {
  if (reader_.is_fresh() || !bursts_.arrived(way, size, writer_.volume())) return;
  bursts_.mark(os::now());
  publish_loans_wanted();
}

void ShmChannel::publish_loans_wanted() {
  // The writer reads this line for every frame, so it is stored to only for a change.
  auto& wanted = reader_.control().loans_wanted;
  const std::uint32_t wishes = paces_.wanted() | bursts_.wanted();
  if (wanted.load(std::memory_order_relaxed) != wishes) wanted.store(wishes, std::memory_order_relaxed);
}

void ShmChannel::sound_bell(bool only_expectant) {
  Control& control = writer_.control();
  Attention attention = Attention::cold;
  if (only_expectant && control.expectant.load() == 0) return;
  if (!control.attention.compare_exchange_strong(attention, Attention::wary)) return;
  auto& doorbell = *reinterpret_cast<Doorbell*>(shared_.doorbell.data());
  const std::uint32_t word = shared_.bell / 64;
  doorbell.words[word].fetch_or(std::uint64_t{1} << (shared_.bell % 64));
  doorbell.summary.fetch_or(std::uint64_t{1} << (word % 64));
  // A full socket already holds a wake-up, and a closed one is noticed by reading it.
  if (doorbell.asleep.load() != 0) os::send_bytes(socket_.get(), bytes_of(std::byte{}));
}

std::optional<transport::ExposureId> ShmChannel::expose(const memory::Buffer& buffer, MutableBytes& ticket) {
  unsettle();
  return attach_.expose(buffer, ticket);
}

void ShmChannel::withdraw(transport::ExposureId exposure) {
  attach_.withdraw(exposure);
  notify(true);
}

bool ShmChannel::prefers_pull(const memory::Buffer& into) {
  return attach_.can_pull(into) && transfers_.begin(into.size, os::now(), reader_.is_fresh()) == Way::attach;
}

void ShmChannel::end_stream(const memory::Buffer& into, bool arrived) {
  if (attach_.can_pull(into)) note_end(Way::ring, into.size, arrived);
}

void ShmChannel::note_end(Way way, std::size_t size, bool arrived) {
  if (!arrived) transfers_.give_up();
  if (transfers_.arrived(way, size)) transfers_.end(os::now());
}

bool ShmChannel::pull(transport::PullId pull, Bytes ticket, const memory::Buffer& into) {
  if (hung_up_ || !attach_.pull(pull, ticket, into)) {
    transfers_.give_up();
    return false;
  }
  unsettle();
  notify(true);
  return true;
}

void ShmChannel::abandon(transport::PullId pull) {
  if (one_sided_.abandon(pull)) return;
  attach_.abandon(pull);
  transfers_.give_up();
}

transport::Channel::Start ShmChannel::access(transport::PullId id, const Access& access) {
  const Start start = hung_up_ ? Start::declined : one_sided_.access(id, access);
  if (start == Start::started) unsettle();
  return start;
}

bool ShmChannel::access_now(bool writes, const wire::Block& block, void* local) {
  const iovec segment{local, block.size};
  return !hung_up_ && one_sided_.copy_block(writes, block, {&segment, 1});
}

void ShmChannel::await_answers(bool any) {
  reminder_.set(any);
  if (any) unsettle();
}

void ShmChannel::page_peer() {
  if (pager_ != nullptr) pager_->page(os::Pager::Number{reader_.control().pager.load()});
}

void ShmChannel::forget_regions() {
  if (writer_.control().listings.load() != 0)
    recall_regions(reader_.control(), writer_.control(), attach_.process(), socket_.get());
}

void ShmChannel::stop_lending() {
  if (writer_.control().listings.exchange(0) != 0)
    recall_regions(reader_.control(), writer_.control(), attach_.process(), socket_.get());
}

std::optional<std::uint32_t> ShmChannel::lend_descriptor(int descriptor) {
  std::byte carrier{};
  const iovec segment{&carrier, 1};
  if (os::send_segments(socket_.get(), {&segment, 1}, {&descriptor, 1}) != 1) return std::nullopt;
  return lent_++;
}

int ShmChannel::collect_descriptor(std::uint32_t number) {
  read_socket();
  const std::uint32_t index = number - first_borrowed_;
  if (index >= borrowed_.size() || !borrowed_[index]) return -1;
  const os::Descriptor descriptor = std::move(borrowed_[index]);
  return fcntl(descriptor.get(), F_DUPFD_CLOEXEC, 3);
}

void ShmChannel::close() {
  if (retired()) return;
  // It ends a read_frames() further up.
  std::exchange(receiver_, nullptr)->stop_polling = true;
  lender_.end();
  one_sided_.abandon_all();
  stop_lending();
  poller_.remove(socket_.get(), this);
  owner_.on_retired();
}

void ShmChannel::unsettle() {
  unsettled_ = true;
  if (!hot) owner_.heat(*this);
}

bool ShmChannel::work() {
  if (retired()) return false;
  bool worked = read_frames();
  if (!unsettled_ || retired()) [[likely]]
    return worked;
  if (hung_up_) {
    // The peer wrote its last frame before the socket closed, so an empty ring stays empty.
    if (!worked) end({Errc::peer_lost, "its process ended or closed the connection"});
    return true;
  }
  if (one_sided_.active() || reminder_.is_set()) worked |= advance_own_work(worked);
  if (retired()) return true;
  if (refused_ && writer_.reserve(*refused_) != nullptr && !accept_invitation()) {
    refused_.reset();
    worked = true;
  }
  if (attach_.active()) worked |= advance_attach();
  unsettled_ = hung_up_ || refused_ || attach_.active() || lender_.is_open() || one_sided_.active() ||
               reminder_.is_set();
  return worked;
}

[[gnu::noinline]] void ShmChannel::read_other_frame(wire::Header header) {
  const std::byte* body = reader_.take(header);
  if (body == nullptr) [[unlikely]] {
    end(make_error(Errc::protocol, "it wrote a frame of {} bytes, over the limit of {}", header.size,
                   reader_.geometry().max_body()));
  } else if (header.type == wire::Type::payload) {
    if (header.flags != 0) note_payload(header.flags);
    receiver_->on_payload({body, header.size});
  } else if (header.type == lent) [[unlikely]] {
    on_lent(header, body);
  } else if (header.type == moved && invitation_) [[unlikely]] {
    reader_.follow_to(*invitation_);
  } else {
    const Way way = header.type == streamed_message ? Way::streamed : Way::ring;
    if (way == Way::streamed) header.type = wire::Type::message;
    if (header.type == wire::Type::message && header.size >= Ring::long_body)
      note_long_message(way, header.size);
    receiver_->on_frame(header, body);
  }
  if (header.size >= page) reader_.release();
}

bool ShmChannel::read_frames() {
  wire::Header header{};
  unsigned budget = frames_per_poll;
  bool all_small = true;
  // Frames behind the message that takes the last posted receive would each be held and copied twice.
  transport::Receiver& receiver = *receiver_;
  receiver.stop_polling = false;
  for (; budget > 0 && !(receiver.stop_polling && (pauses_ || retired())); --budget) {
    if (const std::byte* body = reader_.take_small_message(header)) [[likely]] {
      receiver.on_frame(header, body);
    } else if (reader_.peek(header)) {
      read_other_frame(header);
      all_small = false;
    } else {
      break;
    }
  }
  if (budget == frames_per_poll) return false;
  const bool lone = budget == frames_per_poll - 1 && all_small;
  // After one small message each way, an answer is likely.
  if (lone && burst_ == 1) {
    writer_.prepare_answer();
    reader_.look_ahead();
  }
  reader_.release();
  // A writer that waits for a slot has filled several batches, so an answer need not wait for a fence.
  if (!lone || reader_.starts_batch()) notify(true);
  used_ = true;
  burst_ = burst_start_;
  if (reader_.volume() >= next_growth_) [[unlikely]] {
    next_growth_ = reader_.volume() + volume_to_grow;
    owner_.on_busy(*this);
  }
  return true;
}

bool ShmChannel::invite_to(Geometry geometry) {
  if (invitation_ || reader_.geometry().size() >= geometry.size()) return false;
  invitation_ = geometry;
  reader_.control().invitation.store(std::bit_cast<std::uint64_t>(geometry), std::memory_order_relaxed);
  return true;
}

/// For a ring that was full and now has a free slot.
bool ShmChannel::accept_invitation() {
  const auto geometry = std::bit_cast<Geometry>(writer_.control().invitation.load(std::memory_order_relaxed));
  if (geometry.size() <= writer_.geometry().size() || geometry.size() > shared_.outbound.size() ||
      !geometry.valid() || geometry.bytes < writer_.geometry().bytes) {
    return false;
  }
  writer_.commit({0, moved});
  writer_.move_to(geometry);
  notify(false);
  return true;
}

bool ShmChannel::advance_attach() {
  const Attach::Step step = attach_.advance();
  if (step.worked) notify(true);
  if (!step.ended) return step.worked;
  note_end(Way::attach, step.size, step.succeeded);
  receiver_->on_pulled(*step.ended, step.succeeded);
  return step.worked;
}

[[gnu::noinline]] bool ShmChannel::advance_own_work(bool heard) {
  if (heard) {
    reminder_.note_answer();
  } else if (reminder_.is_set() && reminder_.due(os::now())) {
    page_peer();
  }
  if (!one_sided_.active()) return false;
  const Attach::Step step = one_sided_.advance();
  if (step.ended) receiver_->on_pulled(*step.ended, step.succeeded);
  return true;
}

void ShmChannel::look_away() {
  if (reminder_.is_set()) page_peer();
  reader_.control().expectant.store(unsettled_ ? 1 : 0, std::memory_order_relaxed);
  reader_.control().attention.store(Attention::cold, std::memory_order_release);
}

bool ShmChannel::has_work() {
  wire::Header header{};
  return !retired() && (reader_.peek(header) || hung_up_ || attach_.has_work() || one_sided_.active() ||
                        lender_.is_open() || (refused_ && writer_.reserve(*refused_) != nullptr));
}

void ShmChannel::look_back() {
  reader_.control().attention.store(Attention::wary, std::memory_order_relaxed);
}

bool ShmChannel::idle() { return !std::exchange(used_, false) && !unsettled_; }

void ShmChannel::on_ready(std::uint32_t /*events*/) { read_socket(); }

void ShmChannel::read_socket() {
  std::array<std::byte, 256> discarded{};
  for (std::size_t reads = 0; reads < 2 * max_borrowed && !hung_up_; ++reads) {
    const std::size_t before = borrowed_.size();
    const ssize_t count = os::receive_descriptors(socket_.get(), discarded, borrowed_);
    if (count == -EAGAIN || count == -EINTR) break;
    if (count <= 0) {
      hung_up_ = true;
      unsettle();
    }
    // Only a descriptor cuts a read short of what the socket holds.
    if (borrowed_.size() == before && count < std::ssize(discarded)) break;
  }
  if (borrowed_.size() <= max_borrowed) return;
  const auto surplus = static_cast<std::uint32_t>(borrowed_.size() - max_borrowed);
  borrowed_.erase(borrowed_.begin(), borrowed_.begin() + surplus);
  first_borrowed_ += surplus;
}

void ShmChannel::end(const Error& reason) {
  receiver_->on_closed(reason);
  close();
}

}  // namespace sennit::transport::shm
