#pragma once

#include "engine/movers/mapped_mover.hpp"
#include "engine/movers/one_sided_mover.hpp"
#include "engine/movers/stream_mover.hpp"

namespace sennit::engine {

class DeviceMover;

/// An endpoint's movers. It chooses among them, and checks the frames that they exchange.
class Movers {
 public:
  Movers(Environment& environment, OperationTable& operations, Scheduler& scheduler,
         const DeviceSettings& devices);
  ~Movers();

  /// Whether a GPU's driver must be asked where the request's buffer is.
  [[nodiscard]] bool unlocated(const Request& request) const {
    return locates_ && request.placement != &memory::host_memory;
  }
  [[nodiscard]] bool locates() const { return locates_; }
  [[nodiscard]] bool shares_device_memory() const;
  /// Asks, and gives a copy of the request that has the answer. That may point to `found`.
  static Request locate(Request request, memory::Placement& found);
  /// Opens an operation on the request's buffer, or with option::inject on a copy of it.
  Operation& open(Role role, const Request& request);

  /// Before a request's first frame. False if it has ended instead.
  bool prepare(Operation& request);
  /// For an operation whose peer and size are known. A sink passes the ticket that it was offered.
  StreamMover& choose(Operation& operation, std::optional<Ticket> offered = {});

  /// Starts to fill a sink from the peer's source, which waits with its bytes.
  void fill(Operation& sink, wire::Id source, Ticket ticket);
  /// Gives a sink, if there is one, these bytes and the `following` bytes of payload. It drops what does not
  /// fit, and ends once it is full.
  void deliver(Peer& peer, Operation* sink, Bytes bytes, std::size_t following);
  /// Has a sink go on into `to`, which gets all its bytes. Nothing touches its own buffer afterwards.
  void redirect(Operation& sink, std::byte* to);
  /// Copies from any memory to host memory, for a transfer with that peer. Throws if a device fails.
  void copy_out(Peer& peer, memory::Segments from, std::size_t size, std::byte* to);

  void on_fetch(Peer& peer, wire::Reader body);
  void on_data(Peer& peer, wire::Header header, wire::Reader body);
  void on_exposed(Peer& peer, wire::Header header, wire::Reader body);
  void on_done(Peer& peer, wire::Reader body);
  void on_pulled(Peer& peer, wire::Id id, bool succeeded);

  /// True if anything happened, or a device is copying, which wakes no sleeper.
  bool progress() { return busy_ && poll(); }
  /// A mover has work that no frame drives.
  void set_busy();

  DeviceMover& device() { return *device_; }
  MappedMover& mapped() { return mapped_; }
  OneSidedMover& one_sided() { return one_sided_; }

 private:
  bool poll();

  const bool locates_;
  bool busy_ = false;
  Environment& environment_;
  OperationTable& operations_;
  StreamMover stream_;
  ConsumingMover consuming_;
  PullMover pull_;
  MappedMover mapped_;
  std::unique_ptr<DeviceMover> device_;
  OneSidedMover one_sided_;
};

}  // namespace sennit::engine
