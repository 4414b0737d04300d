#include "transport/tcp/tcp_link.hpp"

#include <algorithm>

#include "transport/tcp/tcp_channel.hpp"

namespace sennit::transport {
namespace tcp {
namespace {

using namespace std::chrono_literals;

/// After this many polls with no traffic, most polls skip the system call so that other links stay fast.
constexpr std::uint32_t polls_to_rest = 4096;
constexpr std::uint32_t resting_stride = 16;
/// A channel heard this often in a row, with no sleep between, is read directly, outside the poller.
constexpr std::uint32_t streak_to_favour = 16;
constexpr std::uint32_t direct_reads_per_dispatch = 4;

class TcpLink final : public Link {
 public:
  explicit TcpLink(Host& host) : common_(host) {}

  [[nodiscard]] std::string_view name() const override { return "tcp"; }

  void adopt(Connection connection) override {
    if (!common_.input) common_.input = std::make_unique_for_overwrite<Storage::element_type>();
    common_.spare_outputs.reserve(16);
    const std::uint64_t serial = connection.serial;
    TcpChannel& channel =
        *channels_.emplace_back(std::make_unique<TcpChannel>(common_, std::move(connection)));
    quiet_polls_ = 0;
    common_.host.on_channel(serial, channel);
  }

  void adopt_stream(const wire::StreamToken& token, os::Descriptor socket) override {
    for (const auto& channel : channels_) {
      if (channel->accept_lane(token, socket)) return;
    }
  }

  bool poll() override {
    ++common_.polls;
    common_.polling = true;
    bool worked = flush();
    common_.polling = false;
    if (common_.retirements) [[unlikely]]
      remove_retired();
    // Their sends may have completed, so the program has no reason to poll for them.
    if (common_.backlogs > 0) common_.host.poll_soon();
    if (worked || common_.full > 0) quiet_polls_ = 0;
    if (++quiet_polls_ > polls_to_rest && quiet_polls_ % resting_stride != 0 && rests_) return false;

    common_.polling = true;
    worked |= read();
    flush();
    common_.polling = false;
    if (worked) quiet_polls_ = 0;
    return worked;
  }

  bool arm() override {
    favour(nullptr);
    quiet_polls_ = 0;
    return common_.holding.empty() && !common_.retirements;
  }

  void disarm() override {}

  bool tick(os::Time now) override {
    if (!std::exchange(common_.stalls, false) && now - last_check_ < 150ms) return !channels_.empty();
    last_check_ = now;
    next_check_ = os::never;
    for (const auto& channel : channels_) next_check_ = std::min(next_check_, channel->check_paths(now));
    return next_check_ <= now;
  }

  [[nodiscard]] os::Time next_tick() const override { return channels_.empty() ? os::never : next_check_; }

 private:
  bool flush() {
    if (common_.holding.empty()) return false;
    while (TcpChannel* channel = common_.holding.front()) channel->flush();
    return true;
  }

  bool read() {
    common_.last_heard = nullptr;
    bool worked = favourite_ != nullptr && favourite_->read();
    if (favourite_ == nullptr || common_.full > 0 ||
        (channels_.size() > 1 && common_.polls % direct_reads_per_dispatch == 0) ||
        quiet_polls_ > polls_to_rest) {
      worked |= common_.host.poller().dispatch();
    }
    TcpChannel* heard = common_.last_heard;
    if (heard == nullptr) return worked;
    if (std::exchange(candidate_, heard) != heard) favour(nullptr);
    // A read takes the socket's lock, for which the segments of a large payload would have to queue.
    if (heard->bulk()) favour(nullptr);
    if (++streak_ == streak_to_favour && reads_directly_) favour(heard);
    return true;
  }

  void favour(TcpChannel* channel) {
    if (favourite_ != nullptr && !favourite_->retired()) favourite_->set_watched(true);
    favourite_ = channel;
    if (channel != nullptr) {
      channel->set_watched(false);
    } else {
      streak_ = 0;
    }
  }

  void remove_retired() {
    common_.retirements = false;
    favour(nullptr);
    candidate_ = nullptr;
    std::erase_if(channels_, [](const auto& channel) { return channel->retired(); });
    if (common_.spare_outputs.size() > channels_.size()) common_.spare_outputs.resize(channels_.size());
  }

  Common common_;
  const bool rests_ = !common_.host.settings().forces(Force::no_resting);
  const bool reads_directly_ = !common_.host.settings().forces(Force::no_direct_read);
  std::vector<std::unique_ptr<TcpChannel>> channels_;
  TcpChannel* favourite_ = nullptr;
  const TcpChannel* candidate_ = nullptr;
  std::uint32_t streak_ = 0;
  std::uint32_t quiet_polls_ = 0;
  os::Time last_check_;
  os::Time next_check_ = os::never;
};

}  // namespace
}  // namespace tcp

std::unique_ptr<Link> make_tcp_link(Host& host) { return std::make_unique<tcp::TcpLink>(host); }

}  // namespace sennit::transport
