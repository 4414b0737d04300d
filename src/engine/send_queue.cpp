#include "engine/send_queue.hpp"

#include <algorithm>

namespace sennit::engine {
namespace {

constexpr unsigned posts_per_pump = 16;
/// A peer within the limits of the wire format cannot be owed this much.
constexpr std::size_t max_reply_bytes = 256 * MiB;

}  // namespace

void SendQueue::open(transport::Channel& channel) {
  channel_ = &channel;
  inline_limit_ = std::min(channel.traits().max_body - wire::max_envelope, channel.traits().eager_limit);
  wake();
}

void SendQueue::close() {
  if (payload_source_ != nullptr) channel_->reclaim_payload();
  channel_ = clear_ = nullptr;
  unlink();
  payload_ = {};
  payload_source_ = nullptr;
  payload_copy_.reset();
  replies_ = std::vector<std::byte>();
  replies_sent_ = 0;
}

void SendQueue::wake() {
  clear_ = nullptr;
  if (channel_ != nullptr && !linked()) waiting_.push_back(*this);
}

Operation* SendQueue::stream_after(const Operation& source) const {
  return lines_[source.details->bulk ? bulk_streams : streams].after(source);
}

List<Operation>& SendQueue::line_of(const Operation& request) {
  return lines_[request.details->bulk && request.has(option::unordered) ? bulk_requests : requests];
}

bool SendQueue::push_request(Operation& request) {
  const bool first = clear_ != nullptr;
  request.stage = Stage::queued;
  line_of(request).push_back(request);
  wake();
  return first || (linked() && ++pushes_ % posts_per_pump == 0);
}

void SendQueue::insert_request(Operation& before, Operation& request) {
  request.stage = Stage::queued;
  lines_[requests].insert(&before, request);
}

void SendQueue::return_request(Operation& request) {
  request.stage = Stage::queued;
  detach(request);
  line_of(request).insert(line_of(request).front(), request);
}

void SendQueue::push_stream(Operation& source) {
  source.stage = Stage::streaming;
  lines_[source.details->bulk ? bulk_streams : streams].push_back(source);
  wake();
}

void SendQueue::take_requests_of(SendQueue& other) {
  for (const Line line : {requests, bulk_requests}) {
    while (Operation* request = other.lines_[line].pop_front()) lines_[line].push_back(*request);
  }
  wake();
}

void SendQueue::retry_requests() {
  if (has_requests()) wake();
}

void SendQueue::detach(Operation& operation) {
  try {
    copy_announced(operation);
  } catch (const std::bad_alloc&) {
    payload_ = {};
    note_fault();
  }
  if (payload_source_ == &operation) payload_source_ = nullptr;
  const Outstanding kind = std::exchange(operation.details->outstanding, Outstanding::none);
  if (kind != Outstanding::none) {
    assert(outstanding(kind) > 0);
    --outstanding_[static_cast<std::size_t>(kind)];
  }
  if (std::exchange(operation.details->awaits_answer, false) && --awaited_answers_ == 0 &&
      channel_ != nullptr)
    channel_->await_answers(false);
  if (has_requests() || operation.stage == Stage::queued) wake();
}

void SendQueue::start(Operation& request, Outstanding kind) {
  assert(request.details->outstanding == Outstanding::none);
  request.unlink();
  request.details->outstanding = kind;
  if (kind != Outstanding::none) ++outstanding_[static_cast<std::size_t>(kind)];
}

void SendQueue::await_answer(Operation& access) {
  access.details->awaits_answer = true;
  if (awaited_answers_++ == 0) channel_->await_answers(true);
}

bool SendQueue::fenced(std::uint32_t options) const {
  const auto any = [&](Outstanding kind) { return outstanding(kind) > 0; };
  // The peer handles frames in order, so only what it finishes later can be overtaken.
  return ((options & (option::after_all | option::after_writes)) != 0 && any(Outstanding::offered_write)) ||
         ((options & (option::after_all | option::after_reads)) != 0 && any(Outstanding::read)) ||
         ((options & option::after_all) != 0 && (any(Outstanding::message) || any(Outstanding::eager_write)));
}

void SendQueue::announce(Operation& source, memory::Cursor payload, bool more) {
  assert(payload_.left() == 0 && linked());
  payload_ = payload;
  payload_source_ = &source;
  more_after_payload_ = more;
}

void SendQueue::copy_announced(const Operation& source) {
  if (payload_source_ != &source) return;
  channel_->reclaim_payload();
  const std::size_t left = payload_.left();
  OwnedBytes copy = std::make_unique_for_overwrite<std::byte[]>(left);
  payload_.gather(copy.get(), left);
  payload_copy_ = std::move(copy);
  payload_segment_ = {payload_copy_.get(), left};
  payload_ = {{&payload_segment_, 1}, left};
}

void SendQueue::reply(wire::Header header, Bytes head, Bytes tail, bool more) noexcept try {
  if (channel_ == nullptr || fault_) return;
  header.size = static_cast<std::uint32_t>(head.size() + tail.size());
  if (std::byte* body = unsent() == 0 ? channel_->reserve(header.size) : nullptr) {
    copy_bytes(body, head.data(), head.size());
    copy_bytes(body + head.size(), tail.data(), tail.size());
    return channel_->commit(header, more);
  }
  if (unsent() > max_reply_bytes) fail(Errc::protocol, "it sends requests and does not read the answers");
  for (const Bytes part : {bytes_of(header), head, tail})
    replies_.insert(replies_.end(), part.begin(), part.end());
  wake();
} catch (...) {
  note_fault();
}

void SendQueue::reply_done(wire::Id id, Errc error, const char* reason) noexcept {
  const std::string_view text = error == Errc::ok || reason == nullptr ? "" : reason;
  reply({0, wire::Type::done}, bytes_of(wire::Done{id, static_cast<std::uint64_t>(error)}),
        std::as_bytes(std::span(text.substr(0, wire::max_error_text))));
}

void SendQueue::note_fault() noexcept {
  if (!fault_) fault_ = current_error();
  wake();
}

bool SendQueue::step(Driver& driver) {
  if (channel_ == nullptr) return false;
  assert(linked() && clear_ == nullptr);
  if (fault_) [[unlikely]]
    throw Error(*fault_);
  if (payload_.left() > 0) return send_payload(driver);
  if (!replies_.empty()) return send_replies();
  bool pending = false;
  for (unsigned tried = 0; tried < line_count; ++tried) {
    const unsigned line = (turn_ + tried) % line_count;
    if (lines_[line].empty()) continue;
    const Step step = driver.send_frame(*lines_[line].front());
    if (step == Step::no_room) return false;
    if (step == Step::done) turn_ = line + 1;
    if (step == Step::done || !replies_.empty()) return true;
    pending |= step == Step::pending;
  }
  if (pending) return false;
  unlink();
  if (lines_[requests].empty()) clear_ = channel_;
  return false;
}

bool SendQueue::send_payload(Driver& driver) {
  std::array<iovec, wire::max_blocks> room;  // NOLINT(cppcoreguidelines-pro-type-member-init)
  const std::size_t taken = channel_->write_payload(payload_.peek(room, SIZE_MAX), more_after_payload_);
  payload_.skip(taken);
  if (payload_.left() > 0) return taken > 0;
  payload_copy_.reset();
  Operation* source = std::exchange(payload_source_, nullptr);
  if (source != nullptr && source->transit().cursor.left() == 0) driver.on_sent(*source);
  return true;
}

bool SendQueue::send_replies() {
  const std::size_t before = replies_sent_;
  while (replies_sent_ < replies_.size()) {
    const auto header = load<wire::Header>(&replies_[replies_sent_]);
    std::byte* body = channel_->reserve(header.size);
    if (body == nullptr) break;
    copy_bytes(body, replies_.data() + replies_sent_ + sizeof header, header.size);
    replies_sent_ += sizeof header + header.size;
    channel_->commit(header, replies_sent_ < replies_.size());
  }
  const bool worked = replies_sent_ > before;
  if (replies_sent_ > replies_.size() / 2) {
    replies_.erase(replies_.begin(), replies_.begin() + static_cast<std::ptrdiff_t>(replies_sent_));
    replies_sent_ = 0;
  }
  return worked;
}

}  // namespace sennit::engine
