#include "transport/ofi/ofi_link.hpp"

#include <sys/timerfd.h>

#include <algorithm>

#include "transport/ofi/discovery.hpp"
#include "transport/ofi/ofi_channel.hpp"

namespace sennit::transport {
namespace ofi {
namespace {

using namespace std::chrono_literals;

/// A token is a channel's slot under 40 random bits, which a stale or foreign packet does not have.
constexpr std::uint64_t slot_mask = (std::uint64_t{1} << 24) - 1;

/// If the provider has no descriptor to sleep on, a timer wakes the sleeper. Its period doubles while idle.
constexpr std::chrono::nanoseconds shortest_nap = 50us;
constexpr std::chrono::nanoseconds longest_nap = 4ms;

static_assert(sizeof(Inventory) <= max_inventory);

class OfiLink final : public Link, os::Watcher {
 public:
  explicit OfiLink(Host& host)
      : common_(host), alarm_(os::Descriptor::open("create a timer", [] {
          return timerfd_create(CLOCK_MONOTONIC, TFD_NONBLOCK | TFD_CLOEXEC);
        })) {}
  ~OfiLink() override { disarm(); }

  [[nodiscard]] std::string_view name() const override { return "ofi"; }

  [[nodiscard]] std::vector<std::byte> inventory() const override {
    const Bytes bytes = bytes_of(common_.nics.inventory()).first(common_.nics.inventory().size());
    return {bytes.begin(), bytes.end()};
  }

  void adopt(Connection connection) override {
    const std::size_t slot = std::find(channels_.begin(), channels_.end(), nullptr) - channels_.begin();
    if (slot == channels_.size()) channels_.emplace_back();
    const Token token{(random_word() & ~slot_mask) | slot};
    channels_[slot] = std::make_unique<OfiChannel>(common_, std::move(connection), token);
  }

  void forget(const memory::Region& region) override {
    for (Nic* nic : common_.nics.opened()) nic->registry.forget(region);
    note_cuts(common_.lessor.recall(region));
  }

  void stop_lending() override { note_cuts(common_.lessor.recall_all()); }

  bool poll() override {
    if (std::exchange(common_.cuts, false)) [[unlikely]] {
      for (const std::unique_ptr<OfiChannel>& channel : channels_) {
        if (channel) channel->report_cuts();
      }
    }
    common_.news = false;
    bool worked = false;
    // By index: a packet may open another NIC.
    // NOLINTNEXTLINE(modernize-loop-convert)
    for (std::size_t index = 0; index < common_.nics.opened().size(); ++index) {
      Nic& nic = *common_.nics.opened()[index];
      if (in_use(nic)) worked = poll(nic) || worked;
    }
    common_.waiting.for_each([&](OfiChannel& channel) {
      worked = channel.serve() || worked;
      if (channel.finished()) {
        channels_[slot_of(channel.token())].reset();
        worked = true;
      }
    });
    if (worked) nap_ = shortest_nap;
    return worked;
  }

  bool arm() override {
    if (common_.news) return false;
    // A channel may wait for room in the provider, which nothing signals.
    bool needs_alarm = !common_.waiting.empty();
    for (Nic* opened : common_.nics.opened()) {
      Nic& nic = *opened;
      if (!in_use(nic) || !nic.rail.failure().empty()) continue;
      const int result = nic.packets && nic.packets->has_arrivals() ? -FI_EAGAIN : nic.rail.try_wait();
      if (result == -FI_EAGAIN) {
        disarm();
        return false;
      }
      if (result == 0) watch(nic.rail.wait_descriptor());
      needs_alarm = needs_alarm || result != 0 || nic.rail.connecting() ||
                    (nic.packets && nic.packets->short_of_receives());
    }
    if (needs_alarm) {
      const itimerspec once{.it_value = {0, nap_.count()}};
      timerfd_settime(alarm_.get(), 0, &once, nullptr);
      watch(alarm_.get());
      nap_ = std::min(2 * nap_, longest_nap);
    }
    return true;
  }

  void disarm() override {
    for (const int descriptor : watched_) common_.host.poller().remove(descriptor, this);
    watched_.clear();
  }

  bool tick(os::Time now) override {
    bool any = false;
    for (Nic* opened : common_.nics.opened()) {
      Nic& nic = *opened;
      nic.rail.poll_events();
      nic.wanted = nic.wanted && now < nic.wanted_until;
      // A provider may have packets of its own to answer.
      if (!in_use(nic)) nic.rail.reap();
      nic.rail.sweep();
      if (nic.packets) nic.packets->trim();
      if (!nic.rail.failure().empty()) note_cuts(nic.revive(now));
      any = nic.registry.expire(now) || any;
    }
    for (const std::unique_ptr<OfiChannel>& channel : channels_) {
      if (channel) channel->tick(now);
      any = any || channel != nullptr;
    }
    return any;
  }

 private:
  static std::size_t slot_of(Token token) { return static_cast<std::uint64_t>(token) & slot_mask; }

  static bool in_use(const Nic& nic) {
    return nic.packets || nic.wanted || (nic.posts && nic.posts->busy()) || nic.rail.connecting();
  }

  void note_cuts(bool any) {
    if (!any) return;
    common_.cuts = common_.news = true;
    common_.host.poll_soon();
  }

  bool poll(Nic& nic) {
    bool worked = nic.rail.reap();
    if (nic.rail.connecting()) [[unlikely]]
      worked = nic.rail.poll_events() || worked;
    if (!nic.packets) return worked;
    while (Packet* packet = nic.packets->next_arrival()) {
      deliver({packet->data, packet->size});
      nic.packets->repost(*packet);
      worked = true;
    }
    if (nic.packets->short_of_receives() && nic.rail.failure().empty()) [[unlikely]]
      nic.packets->replenish();
    return worked;
  }

  void deliver(Bytes packet) {
    if (packet.size() < sizeof(PacketHeader)) return;
    const auto token = load<Token>(packet.data());
    OfiChannel* channel = slot_of(token) < channels_.size() ? channels_[slot_of(token)].get() : nullptr;
    if (channel != nullptr && channel->token() == token) channel->on_packet(packet);
  }

  /// Descriptors are in the poller only during a sleep, since being there slows every packet.
  void watch(int descriptor) {
    if (std::ranges::count(watched_, descriptor) > 0) return;
    common_.host.poller().add(descriptor, EPOLLIN, this);
    watched_.push_back(descriptor);
  }

  void on_ready(std::uint32_t) override {}

  Common common_;
  os::Descriptor alarm_;
  std::chrono::nanoseconds nap_ = shortest_nap;
  std::vector<int> watched_;
  std::vector<std::unique_ptr<OfiChannel>> channels_;
};

}  // namespace
}  // namespace ofi

std::unique_ptr<Link> make_ofi_link(Host& host) {
  if (host.settings().rail.empty() && !ofi::host_has_nic()) return nullptr;
  return std::make_unique<ofi::OfiLink>(host);
}

}  // namespace sennit::transport
