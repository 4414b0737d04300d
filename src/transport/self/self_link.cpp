#include "transport/self/self_link.hpp"

#include <algorithm>
#include <unordered_map>

namespace sennit::transport {
namespace {

using transport::ExposureId;
using transport::PullId;

/// Frames wait in a queue until the next poll; large transfers are one copy between the two buffers.
class SelfLink final : public Link, transport::Channel {
 public:
  explicit SelfLink(Host& host) : host_(host) {
    traits_ = {.link = "self",
               .reason = "the peer is this endpoint",
               .max_body = 8 * KiB,
               .eager_limit = 64 * KiB,
               .commit_is_arrival = true};
  }

  [[nodiscard]] std::string_view name() const override { return traits_.link; }

  void adopt(Connection connection) override {
    filling_.resize(capacity);
    draining_.resize(capacity);
    host_.on_channel(connection.serial, *this);
  }

  bool poll() override {
    if (arm()) return false;
    std::swap(filling_, draining_);
    const std::size_t end = std::exchange(filled_, 0);
    for (std::size_t at = 0; at < end && receiver_ != nullptr;) {
      const auto header = load<wire::Header>(&draining_[at]);
      const std::byte* body = draining_.data() + at + sizeof header;
      at += sizeof header + header.size;
      if (header.type == wire::Type::payload) {
        receiver_->on_payload({body, header.size});
      } else {
        receiver_->on_frame(header, body);
      }
    }
    while (!pulled_.empty() && receiver_ != nullptr) {
      const PullId pull = pulled_.front();
      pulled_.erase(pulled_.begin());
      receiver_->on_pulled(pull, true);
    }
    return true;
  }

  bool arm() override { return filled_ == 0 && pulled_.empty(); }
  void disarm() override {}

 private:
  static constexpr std::size_t capacity = 128 * KiB;

  std::byte* reserve(std::size_t size) override {
    const std::size_t start = filled_ + sizeof(wire::Header);
    return start + size <= capacity ? filling_.data() + start : nullptr;
  }

  void commit(wire::Header header, bool /*more*/) override {
    store(&filling_[filled_], header);
    filled_ += sizeof header + header.size;
  }

  std::optional<ExposureId> expose(const memory::Buffer& buffer, MutableBytes& ticket) override {
    if (buffer.placement != nullptr) return std::nullopt;
    const auto exposure = ExposureId{++exposures_};
    exposed_.emplace(exposure, buffer);
    store(ticket.data(), exposure);
    ticket = ticket.first(sizeof exposure);
    return exposure;
  }

  void withdraw(ExposureId exposure) override { exposed_.erase(exposure); }

  bool pull(PullId pull, Bytes ticket, const memory::Buffer& into) override {
    if (ticket.size() != sizeof(ExposureId) || into.placement != nullptr) return false;
    const auto found = exposed_.find(load<ExposureId>(ticket.data()));
    if (found == exposed_.end() || found->second.size < into.size) return false;
    pulled_.push_back(pull);
    memory::Cursor sink(into.segments, into.size);
    for (const iovec& segment : found->second.segments) {
      sink.scatter(static_cast<const std::byte*>(segment.iov_base), std::min(segment.iov_len, sink.left()));
    }
    return true;
  }

  void abandon(PullId pull) override { std::erase(pulled_, pull); }

  std::atomic<std::uint64_t>* recalls(End /*end*/) override { return &recalls_; }

  void close() override {
    receiver_ = nullptr;
    filled_ = 0;
  }

  Host& host_;
  std::vector<std::byte> filling_;
  std::vector<std::byte> draining_;
  std::size_t filled_ = 0;
  std::unordered_map<ExposureId, memory::Buffer> exposed_;
  std::uint64_t exposures_ = 0;
  std::vector<PullId> pulled_;
  std::atomic<std::uint64_t> recalls_{0};
};

}  // namespace

std::unique_ptr<Link> make_self_link(Host& host) { return std::make_unique<SelfLink>(host); }

}  // namespace sennit::transport
