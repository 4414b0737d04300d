// Device memory in the engine. The protocols call in here wherever they would touch a buffer that has a
// placement, and are otherwise the same for every kind of memory.
#pragma once

#include <unordered_map>

#include "base/pool.hpp"
#include "engine/peer.hpp"
#include "memory/gpu/pull.hpp"
#include "memory/gpu/staging.hpp"

namespace sennit::engine {

/// What an operation on device memory has besides the usual.
struct Passage : ListHook<> {
  Devices* devices = nullptr;
  Operation* operation = nullptr;
  memory::Placement placement;
  memory::Failure failure;  ///< Found where the operation could not end yet.
  std::optional<memory::Path> path;
  memory::Detour detour = memory::Detour::none;

  // Of a source.
  bool ticketed = false;  ///< The peer may be reading the buffer.
  bool windowed = false;
  iovec promised{};  ///< The bytes of `out` that a frame has announced as payload.
  std::optional<memory::Outflow> out;

  // Of a sink.
  bool asking = false;        ///< For a ticket.
  std::uint64_t recalls = 0;  ///< The source's count when the pull began.
  std::optional<memory::Pull> pull;
  std::optional<memory::Inflow> in;

  std::uint32_t slot = 0;
  Passage* next_free = nullptr;
};

class Devices {
 public:
  Devices(Engine& engine, const DeviceSettings& settings);

  // devices.cpp: the life of a passage

  /// The placement of a request's buffer: its own, `found`, or &memory::host_memory.
  static const memory::Placement* locate(const Request& request, memory::Placement& found);
  /// Gives an operation a passage if its buffer is not all in host memory.
  void adopt(Operation& operation, const Request& request);
  void adopt(Operation& operation, const memory::Placement& placement);
  /// For an admitted read, write or atomic of a peer's. False if that has ended it.
  bool adopt_service(Operation& service);
  /// Called once the operation is detached. Afterwards no copy of ours touches its buffer.
  void settle(Operation& operation, Errc error);
  void give_back(Passage& passage) noexcept;
  /// Looks after running copies. True if there were any.
  bool poll();
  void on_frame(Peer& peer, wire::Header header, wire::Reader body);
  void forget(const Peer& peer);

  // Atomics. These return false if they have ended the operation.
  bool gather(Operation& atomic, memory::Segments from, std::size_t size, std::byte* to);
  bool apply(Operation& service, Operator operation, Datatype datatype, const std::byte* inputs,
             std::byte* old);

  // device_source.cpp

  /// Replaces a buffer by a copy in host memory.
  void take_copy(Operation& source);
  /// Before an operation's first frame. False if it has ended instead.
  bool prepare(Operation& operation);
  /// Never empty: a ticket of the link's, or else one of ours, which may only say why there is none.
  Bytes expose(Operation& source, MutableBytes room);
  /// The sink has fetched, giving that reason. False if the source has ended instead.
  bool begin_stream(Operation& source, const wire::Fetch& fetch, Bytes reason);
  bool send_data(Operation& source);

  // device_sink.cpp

  void fill(Operation& sink, Bytes ticket, bool device_ticket);
  void store(Operation& sink, Bytes bytes);
  memory::Segments landing(Operation& sink, std::span<iovec> room, std::size_t limit);
  /// Every byte has arrived in host memory. The sink ends once they have landed.
  void arrived(Operation& sink);

  memory::PeerToPeer mode;

 private:
  /// What is kept for a peer that device data has gone to or come from.
  struct Neighbour {
    enum class Offer : std::uint8_t { none, made, accepted, refused };
    Offer offer = Offer::none;
    std::unique_ptr<memory::Window> outbound;
    std::unique_ptr<memory::Window> inbound;
    std::optional<memory::ProcessToken> process;  ///< Known once we have pulled from it.
    bool same_process = false;                    ///< Known once it has pulled from us.
    std::uint64_t told = 0;                       ///< A bit for each path and reason that has been printed.
  };

  static Passage& passage_of(const Operation& operation) { return *operation.extras->passage; }
  static memory::Path staged_path(std::size_t size) {
    return size <= memory::small_transfer ? memory::Path::small : memory::Path::staged;
  }
  void count(Peer& peer, memory::Path path, memory::Detour detour, std::size_t size);
  void finish(Operation& operation, const memory::Failure& failure);
  void watch(Passage& passage);
  void say(Peer& peer, wire::DeviceFrame frame, Bytes head = {}, Bytes tail = {});

  Bytes write_ticket(Operation& source, std::size_t position, bool descriptors, MutableBytes room);
  void on_ask(Peer& peer, wire::Reader body);
  void offer_window(Peer& peer);
  void on_window_answer(Peer& peer, std::optional<memory::ChunkSet> chunks);
  bool open_outflow(Operation& source);
  static void keep_promise(Passage& passage);

  void follow(Operation& sink, Bytes ticket);
  void ask(Operation& sink, bool descriptors);
  void restart(Operation& sink);
  void on_ticket(Peer& peer, wire::Reader body);
  void stage(Operation& sink, memory::Detour detour, const std::string& detail = {});
  memory::Inflow* inflow(Operation& sink, std::string_view detail = {});
  void on_window(Peer& peer, wire::Reader body);
  void on_filled(Peer& peer, wire::Reader body);
  void return_chunks(Peer& peer);
  void poll_sink(Operation& sink);

  Engine& engine_;
  bool verbose_;
  // In this order, since each refers to those before it.
  memory::Stage stage_;
  memory::Exporter exporter_;
  memory::Importer importer_;
  std::unordered_map<const Peer*, Neighbour> neighbours_;
  List<Passage> copying_;
  Pool<Passage> passages_;
};

}  // namespace sennit::engine
