// Moves bytes to and from GPU memory: by a copy between devices, by the link, or staged through host memory.
#pragma once

#include <unordered_map>

#include "base/pool.hpp"
#include "engine/movers/stream_mover.hpp"
#include "memory/gpu/exporter.hpp"
#include "memory/gpu/gates.hpp"
#include "memory/gpu/pull.hpp"
#include "memory/gpu/staging.hpp"

namespace sennit::engine {

class DeviceMover;
class Movers;

/// The further state of an operation on device memory.
struct DeviceState : ListHook<> {
  DeviceMover* mover = nullptr;
  Operation* operation = nullptr;
  memory::Placement placement;
  std::optional<memory::Places> places;
  memory::GateSet gates;
  memory::Failure failure;  ///< Found where the operation could not end yet.
  std::optional<memory::Path> path;
  memory::Detour detour = memory::Detour::none;

  // Of a source.
  bool ticketed = false;  ///< The peer may be reading the buffer.
  bool windowed = false;
  iovec promised{};  ///< The bytes of `out` that a frame has announced as payload.
  std::optional<memory::Outflow> out;

  // Of a sink.
  bool asking = false;  ///< For a ticket.
  bool more = false;    ///< Further parts of its list follow.
  /// While its gates are shut: the bytes that have come, or in Stage::pulling the ticket.
  std::vector<std::byte> parked;
  bool parked_device_ticket = false;
  std::uint64_t recalls = 0;  ///< The source's count when the pull began.
  std::optional<memory::Pull> pull;
  std::optional<memory::Inflow> in;

  std::uint32_t slot = 0;
  DeviceState* next_free = nullptr;
};

class DeviceMover final : public PullMover {
 public:
  DeviceMover(Environment& environment, OperationTable& operations, Scheduler& scheduler, Movers& movers,
              const DeviceSettings& settings);

  /// The placement of a request's buffer: its own, `found`, or &memory::host_memory.
  static const memory::Placement* locate(const Request& request, memory::Placement& found);
  /// Gives an operation a DeviceState if the request's buffer is not all in host memory.
  void adopt(Operation& operation, const Request& request);
  /// For each region of a service, with a block in it.
  void adopt(Operation& service, const memory::Region& region, const iovec& segment);
  /// Gives an operation in host memory a DeviceState if a GPU can copy straight to and from that.
  bool adopt_pinned(Operation& operation);
  void give_back(DeviceState& state) noexcept;
  /// Replaces a source's buffer by a copy in host memory.
  void take_copy(Operation& source);
  /// Before an operation's first frame. False if it has ended instead.
  bool prepare(Operation& operation);
  /// Copies from any memory to host memory, for a transfer with that peer.
  memory::Failure download(Peer& peer, memory::Segments from, std::size_t size, std::byte* to);
  /// A peer's atomic. False if that has ended the service.
  bool apply(Operation& service, Operator operation, Datatype datatype, const std::byte* inputs,
             std::byte* old);
  void on_frame(Peer& peer, wire::Header header, wire::Reader body);
  void forget(Peer& peer);
  void count(Peer& peer, memory::Path path, memory::Detour detour, std::size_t size);
  /// Before the operations are destroyed: their peers may be gone already.
  void forget_all() { exporter_.forget(nullptr); }

  /// For a region whose memory is sure to outlive it. Buffers inside it then cost no question to the driver.
  void open(const memory::Region& region);
  /// For every region. Peers unmap it once the operations on it have ended.
  void close(const memory::Region& region);
  /// Frees the memory of a closed region once they have.
  void dispose(memory::DeviceMemory memory) { exporter_.dispose(std::move(memory)); }

  /// Requests on that memory that are opened from here on touch it only once the stream has passed the mark.
  void hold_back(Bytes memory, std::unique_ptr<memory::StreamMark> mark);
  /// About every 100 ms. True while it wants to be called again.
  bool tick() { return atlas_.tick(); }

  bool progress() override;
  void revoke(Operation& operation, Errc error) override;

  /// Never empty: a ticket of the link's, or else one of ours, which may only say why there is none.
  Ticket expose(Operation& source, Ticket::Room& room) override;
  void stream(Operation& source, const wire::Fetch& fetch, Bytes reason) override;
  Step send(Operation& source) override;

  void start(Operation& sink, Ticket ticket) override;
  void store(Operation& sink, Bytes bytes) override;
  memory::Segments landing(Operation& sink, std::span<iovec> room, std::size_t limit) override;
  void on_landed(Operation& sink, std::size_t size) override;
  /// The sink ends once its bytes have reached the device.
  void on_filled(Operation& sink) override;
  std::size_t evacuate(Operation& sink, std::byte* to) override;

  memory::PeerToPeer mode;

 private:
  /// What is kept for a peer that device data has gone to or come from.
  struct Neighbour {
    enum class Offer : std::uint8_t { none, made, accepted, refused };
    Offer offer = Offer::none;
    std::unique_ptr<memory::Window> outbound;
    std::unique_ptr<memory::Window> inbound;
    std::optional<memory::Importer> importer;
    bool same_process = false;  ///< Known once it has pulled from us.
    bool told_same_process = false;
    std::uint64_t told = 0;  ///< A bit for each path and reason that has been printed.
  };

  static DeviceState& state_of(const Operation& operation) { return *operation.transit().device; }
  static memory::Path staged_path(std::size_t size) {
    return size <= memory::small_transfer ? memory::Path::small : memory::Path::staged;
  }
  DeviceState& attach(Operation& operation, const memory::Placement& placement);
  void finish(Operation& operation, const memory::Failure& failure);
  void watch(DeviceState& state);
  void say(Peer& peer, wire::DeviceFrame frame, Bytes head = {}, Bytes tail = {});

  Bytes write_ticket(Operation& source, std::size_t position, MutableBytes room);
  void on_ask(Peer& peer, wire::Reader body);
  void on_describe(Peer& peer, wire::Reader body);
  void offer_window(Peer& peer);
  void on_window_answer(Peer& peer, std::optional<memory::ChunkSet> chunks);
  bool open_outflow(Operation& source);
  static void keep_promise(DeviceState& state);

  memory::Importer& importer_of(const Peer& peer);
  void begin_pull(Operation& sink);
  void follow(Operation& sink, Bytes ticket);
  /// Whether a later part of the same list is about to take the same path.
  [[nodiscard]] bool has_later_part(const Operation& part) const;
  void ask(Operation& sink);
  void restart(Operation& sink);
  void on_ticket(Peer& peer, wire::Reader body);
  void ask_for_layout(Peer& peer);
  void on_layout(Peer& peer, wire::Reader body);
  void on_unmap(Peer& peer, wire::Reader body);
  bool poll_pulls();

  /// False while the sink's gates are shut. Then it passes on the bytes that have come meanwhile.
  bool unpark(Operation& sink);
  void stage(Operation& sink, memory::Detour detour, const std::string& detail = {});
  memory::Inflow* inflow(Operation& sink, std::string_view detail = {});
  void on_window(Peer& peer, wire::Reader body);
  void on_chunk(Peer& peer, wire::Reader body);
  void return_chunks(Peer& peer);
  void poll_sink(Operation& sink);

  Environment& environment_;
  Movers& movers_;
  bool verbose_;
  // In this order, since each refers to those before it.
  memory::Exporter exporter_;
  memory::Atlas atlas_;
  memory::Stage stage_;
  memory::Puller puller_;
  memory::Gates gates_;
  std::unordered_map<const Peer*, Neighbour> neighbours_;
  // A state is in one of these at most.
  List<DeviceState> copying_;   ///< Through host memory, or waiting at a gate.
  List<DeviceState> asking_;    ///< For a ticket.
  List<DeviceState> unmapped_;  ///< Waiting for a layout.
  List<DeviceState> pulled_;    ///< Waiting for its batches.
  bool parts_coming_ = false;   ///< The pull that began last has further parts behind it.
  Pool<DeviceState> states_;
};

}  // namespace sennit::engine
