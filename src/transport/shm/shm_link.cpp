#include "transport/shm/shm_link.hpp"

#include <algorithm>
#include <list>
#include <thread>

#include "transport/shm/shm_channel.hpp"

namespace sennit::transport {
namespace shm {
namespace {

constexpr std::uint32_t polls_per_sweep = 16384;
/// How many of the later peers can earn a ring like those of the first.
constexpr unsigned most_invitations = 16;

/// The first peers get rings larger than a core's cache, since a line that the reader still holds is slow to
/// write again: a ring of 256 KiB halves the speed at 64 KiB. A thousand peers still fit in about 64 MiB.
Geometry geometry_for(std::uint32_t peers) {
  if (peers < 4) return {1024, 2 * MiB};
  if (peers < 8) return {512, 512 * KiB};
  if (peers < 32) return {256, 256 * KiB};
  if (peers < 64) return {128, 128 * KiB};
  return {64, 32 * KiB};
}

/// Where the number of peers is known, they share a few MiB alike.
Geometry geometry_for(std::uint32_t peers, std::uint64_t expected) {
  if (peers >= expected) return geometry_for(peers);
  const auto bytes =
      static_cast<std::uint32_t>(std::clamp(std::bit_floor(6 * MiB / expected), 32 * KiB, 2 * MiB));
  return {std::clamp(bytes / 1024, 64U, 1024U), bytes};
}

/// Polls the rings that are in use, and learns of the others from one doorbell.
class ShmLink final : public Link, ShmChannel::Owner {
 public:
  explicit ShmLink(Host& host) : host_(host) {
    const Settings& settings = host.settings();
    const bool cores_taken =
        settings.host_peers > 0 && settings.host_peers + 1 >= std::thread::hardware_concurrency();
    if (cores_taken || settings.forces(Force::no_copy_thread)) copy_thread_.stop();
  }

  [[nodiscard]] std::string_view name() const override { return "shm"; }

  void adopt(Connection connection) override {
    const auto bell =
        static_cast<std::uint32_t>(std::ranges::find(seats_, false, &Seat::taken) - seats_.begin());
    Handshake::Terms terms{geometry_for(bell, host_.settings().host_peers), -1, bell,
                           host_.settings().attach};
    terms.room = geometry_for(0).size();
    try {
      if (bell >= Doorbell::bells) fail(Errc::exhausted, "this endpoint has {} peers on this host", bell);
      terms.doorbell = doorbell_descriptor();
    } catch (const Error& error) {
      terms.refusal = error.what();
    }
    if (bell == seats_.size()) seats_.emplace_back();
    hot_.reserve(seats_.capacity());
    joining_.emplace_back(*this, std::move(connection), terms);
    seats_[bell].taken = true;
    chores_ = true;
  }

  void forget(const memory::Region& region) override {
    if (region.rights == 0 || region.placement.kind != memory::Kind::host) return;
    for (const Seat& seat : seats_) {
      if (seat.channel) seat.channel->forget_regions();
    }
  }

  void stop_lending() override {
    for (const Seat& seat : seats_) {
      if (seat.channel) seat.channel->stop_lending();
    }
  }

  bool poll() override {
    bool worked = false;
    if (chores_ || --polls_to_sweep_ == 0 || doorbell_->summary.load(std::memory_order_relaxed) != 0)
        [[unlikely]]
      worked = do_chores();
    // By index: a receiver that sends may heat another channel.
    // NOLINTNEXTLINE(modernize-loop-convert)
    for (std::size_t i = 0; i < hot_.size(); ++i) worked |= hot_[i]->poll();
    return worked;
  }

  bool arm() override {
    if (retirements_ || std::ranges::any_of(joining_, &Joining::ready)) return false;
    doorbell_->asleep.store(1);
    look_away(hot_);
    if (doorbell_->summary.load() == 0 && std::ranges::none_of(hot_, &ShmChannel::has_work)) return true;
    disarm();
    return false;
  }

  void disarm() override {
    doorbell_->asleep.store(0, std::memory_order_relaxed);
    for (ShmChannel* channel : hot_) channel->look_back();
  }

 private:
  /// A place in the doorbell. It is taken from the start of a handshake.
  struct Seat {
    bool taken = false;
    std::unique_ptr<ShmChannel> channel;
  };

  class Joining final : os::Watcher {
   public:
    Joining(ShmLink& link, Connection adopted, const Handshake::Terms& terms)
        : connection(std::move(adopted)),
          handshake(connection.socket.get(), terms),
          bell(terms.bell),
          ready(handshake.stalled()),
          poller_(link.host_.poller()) {
      poller_.add(connection.socket.get(), EPOLLIN, this);
    }
    ~Joining() { unwatch(); }

    Connection leave() {
      unwatch();
      return std::move(connection);
    }

    Connection connection;
    Handshake handshake;
    std::uint32_t bell;
    bool ready;

   private:
    void on_ready(std::uint32_t /*events*/) override { ready = true; }
    void unwatch() {
      if (connection.socket) poller_.remove(connection.socket.get(), this);
    }
    os::Poller& poller_;
  };

  int doorbell_descriptor() {
    if (!doorbell_memory_) {
      os::Descriptor memory = os::create_shared_memory("sennit-doorbell", page);
      doorbell_mapping_ = os::Mapping(memory.get());
      doorbell_memory_ = std::move(memory);
      doorbell_ = reinterpret_cast<Doorbell*>(doorbell_mapping_.data());
    }
    return doorbell_memory_.get();
  }

  void heat(ShmChannel& channel) override {
    channel.hot = true;
    channel.look_back();
    hot_.push_back(&channel);
  }

  void on_busy(ShmChannel& channel) override {
    if (host_.settings().forces(Force::no_ring_growth)) return;
    if (invitations_ < most_invitations && channel.invite_to(geometry_for(0))) ++invitations_;
  }

  void on_retired() override { chores_ = retirements_ = true; }
  memory::CopyThread& copy_thread() override { return copy_thread_; }

  [[gnu::noinline]] bool do_chores() {
    bool worked = false;
    if (!joining_.empty()) {
      worked = host_.poller().dispatch();
      joining_.remove_if(
          [&](Joining& joining) { return std::exchange(joining.ready, false) && join(joining); });
    }
    if (std::exchange(retirements_, false)) remove_retired();
    chores_ = !joining_.empty();
    answer_doorbell();
    if (polls_to_sweep_ == 0) sweep();
    return worked;
  }

  /// True if the handshake has ended.
  bool join(Joining& joining) {
    const std::uint64_t serial = joining.connection.serial;
    Seat& seat = seats_[joining.bell];
    try {
      const Handshake::Outcome outcome = joining.handshake.advance();
      joining.ready = joining.handshake.stalled();
      if (outcome == Handshake::Outcome::waiting) return false;
      if (outcome == Handshake::Outcome::declined) {
        seat = {};
        Connection connection = joining.leave();
        connection.remarks = "shared memory failed: " + joining.handshake.refusal();
        host_.on_declined(std::move(connection));
        return true;
      }
      Owner& owner = *this;
      seat.channel =
          std::make_unique<ShmChannel>(owner, host_, joining.leave(), std::move(joining.handshake.shared()));
    } catch (...) {
      seat = {};
      host_.on_failed(serial, current_error());
      return true;
    }
    heat(*seat.channel);
    host_.on_channel(serial, *seat.channel);
    return true;
  }

  void remove_retired() {
    std::erase_if(hot_, [](const ShmChannel* channel) { return channel->retired(); });
    for (Seat& seat : seats_) {
      if (!seat.channel || !seat.channel->retired()) continue;
      if (seat.channel->invited()) --invitations_;
      seat = {};
    }
  }

  void answer_doorbell() {
    if (doorbell_->summary.load(std::memory_order_relaxed) == 0) return;
    for (std::uint64_t groups = doorbell_->summary.exchange(0); groups != 0; groups &= groups - 1) {
      for (std::size_t word = std::countr_zero(groups);
           word * 64 < seats_.size() && word < doorbell_->words.size(); word += 64) {
        for (std::uint64_t bits = doorbell_->words[word].exchange(0); bits != 0; bits &= bits - 1) {
          const std::size_t bell = word * 64 + std::countr_zero(bits);
          ShmChannel* channel = bell < seats_.size() ? seats_[bell].channel.get() : nullptr;
          if (channel != nullptr && !channel->hot) heat(*channel);
        }
      }
    }
  }

  static void look_away(std::span<ShmChannel* const> channels) {
    for (ShmChannel* channel : channels) channel->look_away();
    std::atomic_thread_fence(std::memory_order_seq_cst);
  }

  /// Stops polling the rings that have been idle since the last sweep.
  void sweep() {
    polls_to_sweep_ = std::max<std::uint32_t>(64, polls_per_sweep / (1 + hot_.size() / 16));
    if (hot_.size() <= 2 || host_.settings().forces(Force::no_sweep)) return;
    const auto busy = [](ShmChannel* channel) { return !channel->idle(); };
    const std::span idle(std::partition(hot_.begin(), hot_.end(), busy), hot_.end());
    look_away(idle);
    for (ShmChannel* channel : idle) {
      channel->hot = channel->has_work();
      if (channel->hot) channel->look_back();
    }
    std::erase_if(hot_, [](const ShmChannel* channel) { return !channel->hot; });
  }

  static inline Doorbell silent_doorbell;  ///< Never rung. It is used until a real one is made.

  bool chores_ = false;
  bool retirements_ = false;
  std::uint32_t polls_to_sweep_ = polls_per_sweep;
  Doorbell* doorbell_ = &silent_doorbell;
  std::vector<ShmChannel*> hot_;
  unsigned invitations_ = 0;
  Host& host_;
  os::Descriptor doorbell_memory_;
  os::Mapping doorbell_mapping_;
  memory::CopyThread copy_thread_;
  std::vector<Seat> seats_;
  std::list<Joining> joining_;
};

}  // namespace
}  // namespace shm

std::unique_ptr<Link> make_shm_link(Host& host) { return std::make_unique<shm::ShmLink>(host); }

}  // namespace sennit::transport
