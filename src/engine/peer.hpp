#pragma once

#include <optional>
#include <string>

#include "engine/operation.hpp"

namespace sennit::engine {

class Devices;
class Engine;

struct Statistics {
  std::uint64_t messages_sent = 0;  ///< Reads, writes and atomics count as messages, at both ends.
  std::uint64_t messages_received = 0;
  std::uint64_t bytes_sent = 0;
  std::uint64_t bytes_received = 0;
  std::uint64_t direct_bytes = 0;  ///< Those of both directions that went by a pull, not in frames.
  /// The bytes that have left or reached device memory at this end, by memory::Path.
  std::array<std::uint64_t, memory::all_paths.size()> device_bytes{};
  memory::Detour detour = memory::Detour::none;  ///< Why the last staged transfer was staged.
};

/// Another endpoint, or this one, as the engine knows it. Its owner destroys it once it is unused().
class Peer final : public transport::Receiver, public ListHook<> {
 public:
  enum class State : std::uint8_t {
    unconnected,  ///< Nobody has needed it yet, or it could not be reached; the next request tries again.
    connecting,
    connected,
    ended,
  };

  Peer(Engine& engine, void* owner) : owner(owner), engine_(engine) {}

  [[nodiscard]] State state() const { return state_; }
  /// Null unless it is connected.
  [[nodiscard]] transport::Channel* channel() const { return channel_; }
  /// Why it ended, or why it could not be reached the last time.
  [[nodiscard]] const std::optional<Error>& failure() const { return failure_; }
  /// It closed its endpoint, as opposed to dying.
  [[nodiscard]] bool said_goodbye() const { return said_goodbye_; }
  [[nodiscard]] const Statistics& statistics() const { return statistics_; }
  /// No operation or message refers to it.
  [[nodiscard]] bool unused() const { return references_ == 0; }
  /// The peer that this one turned out to be; usually itself.
  [[nodiscard]] Peer& actual() const { return *actual_; }

  static constexpr std::uint64_t no_label = UINT64_MAX;
  std::uint64_t label = no_label;  ///< The face's name for it.
  void* const owner;

 private:
  friend class Devices;
  friend class Engine;

  void on_frame(wire::Header header, const std::byte* body) override;
  void on_payload(Bytes bytes) override;
  memory::Segments landing(std::span<iovec> room, std::size_t limit) override;
  void on_landed(std::size_t size) override;
  void on_pulled(transport::PullId pull, bool succeeded) override;
  void on_closed(const Error& reason) override;

  /// Runs a handler. If it throws, this peer ends and the others carry on.
  template <typename Handler>
  void guarded(Handler&& handler);

  /// The payload that the last frame announced. What neither field has room for is dropped.
  struct Incoming {
    std::size_t left = 0;
    Operation* operation = nullptr;
    UnexpectedMessage* arrival = nullptr;
  };

  /// The payload that our last frame announced. No frame may leave before it has.
  struct Outgoing {
    memory::Cursor cursor;
    Operation* operation = nullptr;  ///< Null if that ended first, and the rest is in `orphan`.
    bool more = false;
    OwnedBytes orphan;
    iovec orphan_segment{};

    /// Moves the rest to `orphan`, so that the memory it was in can go.
    void copy_rest();
  };

  std::uint32_t& debts(Debt debt) { return debts_[static_cast<std::size_t>(debt)]; }

  enum class Credit : std::uint8_t { normal, requested, refused };

  transport::Channel* clear_ =
      nullptr;  ///< The channel, while nothing waits to be sent before a new request.
  Engine& engine_;
  Peer* actual_ = this;
  std::size_t references_ = 0;
  std::size_t inline_limit_ = 0;  ///< The largest message that fits one frame.
  std::size_t credit_ = 0;        ///< What we may still send unasked.
  std::size_t granted_ = 0;       ///< What it may still send unasked.
  std::size_t returnable_ = 0;    ///< Credit for messages that are no longer held.
  std::size_t window_ = 0;
  Statistics statistics_;
  Incoming incoming_;

  transport::Channel* channel_ = nullptr;
  State state_ = State::unconnected;
  Credit credit_state_ = Credit::normal;
  bool said_goodbye_ = false;
  bool lingering_ = false;  ///< It has ended, but receives that name it do not fail yet.
  bool streams_turn_ = false;
  std::array<std::uint32_t, 6> debts_{};  ///< How many operations of each Debt have started and not ended.
  std::uint32_t unpumped_ = 0;            ///< Counts the requests that joined a backlog.
  std::uint32_t held_offers_ = 0;
  std::size_t grown_ = 0;  ///< The part of the window that it asked for.
  Outgoing outgoing_;
  List<Operation> backlog_;
  List<Operation> streams_;
  std::vector<std::byte> replies_;  ///< Whole frames that found no room; they may overtake the backlog.
  std::size_t replies_sent_ = 0;
  std::optional<Error> failure_;
  std::optional<Error> fault_;  ///< Something that it is owed could not be kept, so the next pump ends it.
};

}  // namespace sennit::engine
