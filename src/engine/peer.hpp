#pragma once

#include <array>
#include <optional>

#include "engine/credit.hpp"
#include "engine/held_messages.hpp"
#include "engine/receipts.hpp"
#include "engine/send_queue.hpp"

namespace sennit::engine {

class Engine;

struct Statistics {
  std::uint64_t messages_sent = 0;  ///< Reads, writes and atomics count as messages.
  std::uint64_t messages_received = 0;
  std::uint64_t bytes_sent = 0;
  std::uint64_t bytes_received = 0;
  std::uint64_t direct_bytes = 0;  ///< Those of both directions that took one copy, and no frames.
  /// The bytes that have left or reached device memory at this end, by memory::Path.
  std::array<std::uint64_t, memory::all_paths.size()> device_bytes{};
  memory::Detour detour = memory::Detour::none;  ///< Why the last staged transfer was staged.

  void note_sent(std::size_t size) {
    ++messages_sent;
    bytes_sent += size;
  }
  void note_one_sided(std::size_t size, bool writes) {
    ++messages_sent;
    (writes ? bytes_sent : bytes_received) += size;
    direct_bytes += size;
  }
  void note_received(std::size_t size) {
    ++messages_received;
    bytes_received += size;
  }
};

/// Another endpoint, or this one, as the engine knows it. Its owner destroys it once it is unused().
class Peer final : public transport::Receiver {
 public:
  enum class State : std::uint8_t {
    unconnected,  ///< Nobody has needed it yet, or it could not be reached; the next request tries again.
    connecting,
    connected,
    ended,
  };

  Peer(Engine& engine, void* owner);

  [[nodiscard]] State state() const { return state_; }
  /// Null unless it is connected.
  [[nodiscard]] transport::Channel* channel() const { return channel_; }
  /// Why it ended, or why it could not be reached the last time.
  [[nodiscard]] const std::optional<Error>& failure() const { return failure_; }
  /// It closed its endpoint, as opposed to dying.
  [[nodiscard]] bool said_goodbye() const { return said_goodbye_; }
  /// It has ended, and receives that name it fail.
  [[nodiscard]] bool silent() const { return state_ == State::ended && !receives_outlast_; }
  [[nodiscard]] const Statistics& statistics() const { return counts; }
  /// No operation or message refers to it.
  [[nodiscard]] bool unused() const { return references == 0; }
  /// The peer that this one turned out to be; usually itself.
  [[nodiscard]] Peer& actual() const { return *actual_; }

  /// Engine::reach and Engine::end, for the engine's own parts.
  void reach();
  void end(const Error& reason);

  // The transitions, which Engine makes.
  void set_connecting();
  void set_connected(transport::Channel& channel);
  void set_unreachable(Error reason);
  /// Unless it has ended.
  void forget_failure() {
    if (state_ != State::ended) failure_.reset();
  }
  /// The channel stays until close_channel(), so that operations can still take their buffers back from it.
  void set_ended(Error reason);
  void set_alias_of(Peer& actual);
  void note_goodbye() { said_goodbye_ = true; }
  /// False if its receives had been ended before.
  bool end_receives() { return std::exchange(receives_outlast_, false); }
  void close_channel();

  /// The payload that the last frame announced. With neither a sink nor a message, it is dropped.
  struct Incoming {
    std::size_t left = 0;
    Operation* sink = nullptr;
    UnexpectedMessage* message = nullptr;
    bool wants_receipt = false;
  };

  static constexpr std::uint64_t no_label = UINT64_MAX;

  std::size_t references = 0;
  SendCredit credit;
  CreditWindow window;
  Statistics counts;
  Incoming incoming;
  SendQueue queue;
  PeerReceipts receipts;
  PeerMessages held;
  std::uint64_t label = no_label;  ///< The front end's name for it.
  void* const owner;

 private:
  void on_frame(wire::Header header, const std::byte* body) override;
  void on_any_frame(wire::Header header, const std::byte* body);
  void on_payload(Bytes bytes) override;
  memory::Segments landing(std::span<iovec> room, std::size_t limit) override;
  void on_landed(std::size_t size) override;
  void on_pulled(transport::PullId pull, bool succeeded) override;
  void on_closed(const Error& reason) override;
  /// Runs a handler. If it throws, this peer ends and the others carry on.
  template <typename Handler>
  void guarded(Handler&& handler);

  Engine& engine_;
  Peer* actual_ = this;
  transport::Channel* channel_ = nullptr;
  State state_ = State::unconnected;
  bool said_goodbye_ = false;
  bool receives_outlast_ = false;
  std::optional<Error> failure_;
};

}  // namespace sennit::engine
