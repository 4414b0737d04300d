#pragma once

#include <optional>

#include "transport/shm/handshake.hpp"
#include "transport/shm/one_sided.hpp"
#include "transport/shm/reminder.hpp"
#include "transport/shm/ring.hpp"
#include "transport/shm/samplers.hpp"

namespace sennit::transport::shm {

/// A pair of rings, and the socket that carries wake-ups, descriptors and the news of the peer's death.
class ShmChannel final : public transport::Channel, os::Watcher {
 public:
  /// The link that polls the channel.
  class Owner {
   public:
    /// The channel must be polled from now on, until cool() succeeds.
    virtual void heat(ShmChannel& channel) = 0;
    /// Its inbound ring has carried another few MiB.
    virtual void on_busy(ShmChannel& channel) = 0;
    virtual void on_retired() = 0;
    virtual memory::CopyThread& copy_thread() = 0;

   protected:
    ~Owner() = default;
  };

  ShmChannel(Owner& owner, Host& host, Connection connection, Shared shared);
  ~ShmChannel() override;

  std::byte* reserve(std::size_t size) override;
  void commit(wire::Header header, bool more) override;
  void commit_produced(wire::Header header) override;
  bool send_frame(wire::Header header, std::uint64_t word, const std::byte* rest) override;
  std::size_t write_payload(memory::Segments segments, bool more) override;
  void reclaim_payload() override;
  std::optional<transport::ExposureId> expose(const memory::Buffer& buffer, MutableBytes& ticket) override;
  void withdraw(transport::ExposureId exposure) override;
  bool prefers_pull(const memory::Buffer& into) override;
  void end_stream(const memory::Buffer& into, bool arrived) override;
  bool pull(transport::PullId pull, Bytes ticket, const memory::Buffer& into) override;
  void abandon(transport::PullId pull) override;
  Start access(transport::PullId id, const Access& access) override;
  bool access_now(bool writes, const wire::Block& block, void* local) override;
  void await_answers(bool any) override;
  std::optional<std::uint32_t> lend_descriptor(int descriptor) override;
  int collect_descriptor(std::uint32_t number) override;
  std::atomic<std::uint64_t>* recalls(End end) override {
    return &(end == End::ours ? writer_.control() : reader_.control()).recalls;
  }
  void close() override;

  /// As in Link.
  void forget_regions();
  void stop_lending();

  bool poll() {
    wire::Header header{};
    if (reader_.peek(header)) return work();
    reader_.note_caught_up();
    return unsettled_ && work();
  }

  // A reader stops watching in three steps: look_away(), one fence for all channels, and has_work().

  void look_away();
  [[nodiscard]] bool has_work();
  void look_back();

  /// Whether it carried nothing since the last call and waits for nothing.
  bool idle();
  [[nodiscard]] bool retired() const { return receiver_ == nullptr; }

  /// Lets the peer move to a larger ring, if its own is smaller. True if it did.
  bool invite_to(Geometry geometry);
  [[nodiscard]] bool invited() const { return invitation_.has_value(); }

  bool hot = false;  ///< The owner's mark.

 private:
  static constexpr std::uint64_t volume_to_grow = 4 * MiB;

  bool work();
  bool read_frames();
  void read_other_frame(wire::Header header);
  std::size_t lend(const iovec& bytes);
  void on_lent(wire::Header header, const std::byte* body);
  void note_payload(unsigned flags);
  void note_long_message(Way way, std::size_t size);
  bool send_long_frame(wire::Header header, std::uint64_t word, const std::byte* rest);
  void publish_loans_wanted();
  bool advance_attach();
  bool advance_own_work(bool heard);
  void page_peer();
  void note_end(Way way, std::size_t size, bool arrived);
  bool accept_invitation();
  void on_ready(std::uint32_t events) override;
  void read_socket();
  void unsettle();
  void end(const Error& reason);

  /// After publishing a frame, or something that only an expectant peer waits for.
  void notify(bool only_expectant) {
    std::atomic_thread_fence(std::memory_order_seq_cst);
    if (writer_.control().attention.load() == Attention::cold) [[unlikely]]
      sound_bell(only_expectant);
  }
  [[gnu::noinline]] void sound_bell(bool only_expectant);

  Reader reader_;
  Writer writer_;
  bool unsettled_ = false;  ///< More than new frames can give poll() work.
  bool hung_up_ = false;
  bool used_ = false;
  bool streaming_ = false;              ///< This payload goes around our cache.
  bool mid_payload_ = false;            ///< The rest of this payload takes the ring.
  bool pauses_;                         ///< It heeds Receiver::stop_polling.
  std::int64_t burst_start_;            ///< 0, or so low that burst_ never asks for a prefetch.
  std::int64_t burst_ = burst_start_;   ///< Frames written since the last one was read.
  std::optional<std::size_t> refused_;  ///< The size for which the ring had no room.
  std::uint64_t next_growth_ = volume_to_grow;
  Owner& owner_;
  os::Poller& poller_;
  os::Descriptor socket_;
  Shared shared_;
  Attach attach_;
  OneSided one_sided_;
  const os::Pager* pager_;
  Reminder reminder_;
  std::optional<Geometry> invitation_;
  TransferSampler transfers_;
  Lender lender_{writer_.control()};
  PaceSampler paces_;
  BurstSampler bursts_;
  std::uint32_t lent_ = 0;
  std::uint32_t first_borrowed_ = 0;  ///< The number of borrowed_[0].
  std::vector<os::Descriptor> borrowed_;
};

}  // namespace sennit::transport::shm
