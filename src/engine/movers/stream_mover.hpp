// Moves host memory in frames, which every link can do. The other movers with two ends fall back to it.
//
//   source                         sink
//   offered   -- ticket -->        pulling, if its mover can; it falls back to fetching if that fails
//   streaming <-- fetch --         fetching
//   waiting   -- data, payload --> fetching
//             <-- done --          ends
//
// Either end that fails sends `done` with the error instead.
#pragma once

#include "engine/movers/mover.hpp"
#include "engine/scheduler.hpp"

namespace sennit::engine {

/// Tells a sink where it can take a source's bytes from.
struct Ticket {
  using Room = std::array<std::byte, wire::max_ticket>;

  static Ticket of(std::uint8_t flags, Bytes bytes) {
    return {bytes, (flags & wire::flag::device_ticket) != 0};
  }
  [[nodiscard]] std::uint8_t flag() const { return device ? wire::flag::device_ticket : 0; }

  Bytes bytes;          ///< Empty if they can only be fetched.
  bool device = false;  ///< It is for GPU memory, and not the link's.
};

class StreamMover : public Mover {
 public:
  StreamMover(OperationTable& operations, Scheduler& scheduler)
      : operations_(operations), scheduler_(scheduler) {}

  /// The mover of a source or a sink.
  static StreamMover& of(const Operation& operation) {
    assert(operation.role != Role::transfer && operation.transit().mover != nullptr);
    return static_cast<StreamMover&>(*operation.transit().mover);
  }

  // The source's end.
  virtual Ticket expose(Operation& /*source*/, Ticket::Room& /*room*/) { return {}; }
  /// Undoes expose() for a sink that is known not to be pulling.
  virtual void release(Operation& /*source*/) {}
  /// The sink has fetched, giving that reason.
  virtual void stream(Operation& source, const wire::Fetch& fetch, Bytes reason);
  virtual Step send(Operation& source);
  /// The frame just committed announced the next `size` bytes as payload.
  static void announce(Operation& source, std::size_t size);

  // The sink's end.
  /// For a source that waits with its bytes.
  virtual void start(Operation& sink, Ticket /*ticket*/) { fetch(sink); }
  static void fetch(Operation& sink, Bytes reason = {});
  /// Takes the next bytes, which fit.
  virtual void store(Operation& sink, Bytes bytes) {
    sink.transit().cursor.scatter(bytes.data(), bytes.size());
  }
  // As in transport::Receiver.
  virtual memory::Segments landing(Operation& sink, std::span<iovec> room, std::size_t limit) {
    return sink.transit().cursor.peek(room, limit);
  }
  virtual void on_landed(Operation& sink, std::size_t size) { sink.transit().cursor.skip(size); }
  /// It has been given its last byte.
  virtual void on_filled(Operation& sink) { operations_.finish(sink, Errc::ok); }
  /// Revokes a sink that is to go on in other memory, and copies what it has got so far to `to`.
  virtual std::size_t evacuate(Operation& sink, std::byte* to);

  /// The link reads and writes a streamed buffer only inside the engine's calls.
  void revoke(Operation& /*operation*/, Errc /*outcome*/) override {}
  [[nodiscard]] std::size_t moved(const Operation& operation) const override;

 protected:
  OperationTable& operations_;
  Scheduler& scheduler_;
};

/// Shows a sink's bytes to the front end, from wherever the link has them.
class ConsumingMover final : public StreamMover {
 public:
  using StreamMover::StreamMover;

  void store(Operation& sink, Bytes bytes) override {
    sink.transit().cursor.skip(bytes.size());
    if (!bytes.empty()) operations_.listener().on_bytes(sink.context, bytes);
  }
  memory::Segments landing(Operation& /*sink*/, std::span<iovec> /*room*/, std::size_t /*limit*/) override {
    return {};
  }
};

/// Lets the link copy straight from the source's buffer to the sink's.
class PullMover : public StreamMover {
 public:
  using StreamMover::StreamMover;

  Ticket expose(Operation& source, Ticket::Room& room) override;
  void release(Operation& source) override;
  void start(Operation& sink, Ticket ticket) override;
  void revoke(Operation& operation, Errc outcome) override;

 protected:
  static bool pull(Operation& sink, Ticket ticket);
};

}  // namespace sennit::engine
