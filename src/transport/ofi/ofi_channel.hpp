// One peer: the agreement to use the NICs, the frames, and the end.
//
// The greeting's socket stays open beside the NICs. It settles the agreement, shows that the peer is alive,
// and tells a peer that is only slow from a NIC that has lost packets. It also stands in for such a NIC.
#pragma once

#include <deque>
#include <optional>
#include <string>

#include "transport/contract/link.hpp"
#include "transport/ofi/bulk.hpp"
#include "transport/ofi/failover.hpp"

namespace sennit::transport::ofi {

class OfiChannel;

/// What the channels of one link share.
struct Common {
  explicit Common(Host& owner) : host(owner), nics(owner.settings().rail) {}

  Host& host;
  Nics nics;
  Exposures exposures{nics, host.regions()};
  Lessor lessor{nics, host};
  List<OfiChannel> waiting;  ///< Channels that the next poll must serve.
  bool news = false;         ///< Something has happened that no poll has seen.
  bool cuts = false;         ///< Lanes have been cut, and their peers not told.
};

class OfiChannel final : public transport::Channel, public ListHook<>, os::Watcher, Flow::Reader, Messenger {
 public:
  OfiChannel(Common& common, Connection connection, Token token);
  ~OfiChannel() override;

  [[nodiscard]] Token token() const { return token_; }
  /// Nothing refers to it any more.
  [[nodiscard]] bool finished() const { return state_ == State::finished; }

  void on_packet(Bytes packet);
  /// Does what waits, and leaves Common::waiting if nothing is left. True if anything happened.
  bool serve();
  void tick(os::Time now);
  void report_cuts() { bulk_.entrances().report_cuts(); }

  std::byte* reserve(std::size_t size) override;
  void commit(wire::Header header, bool more) override;
  std::size_t write_payload(memory::Segments segments, bool more) override;
  std::optional<transport::ExposureId> expose(const memory::Buffer& buffer, MutableBytes& ticket) override;
  void withdraw(transport::ExposureId exposure) override;
  void release(transport::ExposureId exposure) override;
  bool prefers_exposure(const memory::Buffer& buffer) override {
    return common_.exposures.worth_exposing(buffer);
  }
  Start access(transport::PullId id, const Access& access) override;
  bool prepare_access(std::uint64_t key) override;
  bool pull(transport::PullId pull, Bytes ticket, const memory::Buffer& into) override;
  void abandon(transport::PullId pull) override;
  std::size_t undelivered() override;
  void close() override;

 private:
  // agreeing -> open       both verdicts are for the NICs
  // agreeing -> finished   a verdict is against them, or the socket failed
  // open     -> ending     the peer said farewell, the socket ended, or the NIC failed with no way round
  // ending   -> finished   every frame that will come has come, or the engine closed it
  // open     -> lingering  the engine closed it
  // lingering -> finished    the peer has every frame, is gone, or takes none
  enum class State : std::uint8_t { agreeing, open, ending, lingering, finished };

  struct Notice {
    wire::Type type;
    std::vector<std::byte> body;
  };

  void on_ready(std::uint32_t events) override;
  void on_frames(Bytes frames) override;
  void notify(wire::Type type, Bytes body) override;

  [[nodiscard]] bool detoured() const { return failover_ && failover_->carrier() == nullptr; }
  [[nodiscard]] bool nic_failed() const { return !detoured() && !failover_->carrier()->failure().empty(); }

  void prepare();
  void open_flow(RoutePointer route);
  void on_hello(const Record& record);
  void make_contact();
  bool agree();
  void refuse(std::string_view reason);
  void conclude();

  bool read_socket();
  void on_record(const Record& record);
  void on_status(const Record& record);
  void write(const Record& record);
  void on_failure(const std::string& failure);
  void describe_path();
  void lose_socket(std::string_view reason);
  void unwatch();

  void send_notices();
  void watch_packets(os::Time now);
  void end(std::string_view reason);
  void break_off(std::string_view what);
  bool settle();
  void wake();
  void wait_for_poll();

  Common& common_;
  Connection connection_;
  const Token token_;
  State state_ = State::agreeing;
  Inventory peer_;
  Nic* nic_ = nullptr;  ///< That of the agreement.
  Address address_;
  std::size_t peer_rail_ = 0;
  RecordSocket socket_{connection_.socket.get(), connection_.peer_timeout};
  std::optional<Flow> flow_;
  NicCarrier* first_carrier_ = nullptr;  ///< The flow's, until the channel is open.
  Bulk bulk_;
  std::optional<Failover> failover_;  ///< From then on.
  bool detours_ = false;              ///< Both ends allow that.
  std::string first_reason_;
  std::deque<Notice> notices_;

  bool watched_ = false;
  std::optional<Error> socket_failure_;

  os::Time next_knock_;
  std::chrono::milliseconds knock_pause_{50};
  bool peer_greeted_ = false;
  bool peer_decided_ = false;
  bool decided_ = false;
  std::string refusal_;  ///< Why either end is against the NICs.

  os::Time now_;       ///< Of the last tick.
  os::Time deadline_;  ///< Of the state.
  os::Time next_shortage_check_;
  std::optional<Error> reason_;
  std::optional<std::uint32_t> farewell_;
  bool broken_off_ = false;
  std::uint32_t last_arrived_ = 0;

  std::uint32_t last_acknowledged_ = 0;
  os::Time unconfirmed_since_ = os::never;
  os::Time stalled_since_ = os::never;
  int stalled_answers_ = 0;
  bool query_sent_ = false;
  bool status_due_ = false;
};

}  // namespace sennit::transport::ofi
