#pragma once

#include <unordered_map>

#include "base/pool.hpp"
#include "engine/peer.hpp"

namespace sennit::engine {

/// The code that owns the operations of some roles.
class Protocol {
 public:
  /// Sends the first frame of a queued request.
  virtual Step start(Operation& /*request*/) { return Step::held; }
  /// The link has taken the last byte of a source, which is now in Stage::waiting.
  virtual void on_sent(Operation& /*source*/) {}
  /// Reports an operation that is ending. Nothing touches its buffer any more.
  virtual void conclude(Operation& operation, Errc error, const char* reason) = 0;
  /// The same for a part of one of this protocol's operations.
  virtual void conclude_part(Operation& /*whole*/, Operation& /*part*/, Errc /*error*/,
                             const char* /*reason*/) {}
  /// Ends it if no message is lost by that.
  virtual void cancel(Operation& operation) = 0;
  /// Ends it now, however far it has come.
  virtual void abort(Operation& operation, Errc error) = 0;

 protected:
  ~Protocol() = default;
};

/// Every open operation: its name, the limits on their number, and its one exit.
class OperationTable {
 public:
  OperationTable(Listener& listener, CreditPool& credit) : listener_(&listener), credit_(credit) {}

  void assign(Role role, Protocol& protocol) { protocols_[static_cast<std::size_t>(role)] = &protocol; }
  [[nodiscard]] Protocol& protocol_of(const Operation& operation) const {
    return *protocols_[static_cast<std::size_t>(operation.role)];
  }
  [[nodiscard]] Listener& listener() const { return *listener_; }

  /// Whether a send or an access may be opened now.
  bool admits(const Request& request);
  [[nodiscard]] bool admits_receive() const { return open_receives_ < limit::receives; }
  /// For a front end that reports Errc::again to its program, and does not retry.
  void raise_limits() { least_growth_ = growth_ = limit::growth; }
  /// About every 100 ms. Raises the limits if refusals are all that has happened for a while.
  void tick();

  Operation& open(Role role, Peer* peer);
  Operation& open(Role role, const Request& request);
  /// Runs the rest of an operation's set-up, and closes it if that throws.
  template <typename SetUp>
  Operation& set_up(Operation& operation, SetUp&& rest) {
    try {
      rest(operation);
    } catch (...) {
      close(operation);
      throw;
    }
    return operation;
  }
  /// Room that the operation owns, which counts towards the limit on copied bytes.
  std::byte* keep_copy(Operation& operation, std::size_t size);
  void add_part(Operation& whole, Operation& part);

  /// Whether open_plain() may be called by itself. Otherwise make_room() precedes it and note_context()
  /// follows.
  [[nodiscard]] bool has_room() const { return pool_.has_room() && context_budget_ == 0; }
  void make_room() { pool_.make_room(); }
  void note_context(const Operation& operation) {
    if (context_budget_ > 0) index_context(operation);
  }
  /// A posted receive that stays Operation::plain. The caller fills in what it asks for.
  Operation& open_plain(Peer* peer, void* context) {
    Operation& receive = pool_.take_free();
    receive.role = Role::receive;
    receive.stage = Stage::posted;
    receive.context = context;
    receive.peer = peer;
    if (peer != nullptr) ++peer->references;
    ++open_receives_;
    return receive;
  }
  void close_plain(Operation& receive) {
    --open_receives_;
    recycle(receive);
  }

  /// Takes its buffer back, reports it, answers the peer and closes it. Success, cancel and failure all do.
  void finish(Operation& operation, Errc error, const char* reason = nullptr);
  /// For an operation whose last part has ended.
  void finish_whole(Operation& whole);
  /// Gives the listener the completion of anything but a receive.
  void report(const Operation& operation, Errc error, const char* reason) const;
  /// Closes it with no report.
  void close(Operation& operation);

  [[nodiscard]] Operation* find(wire::Id id) const;
  [[nodiscard]] Operation* find_request(OperationId id) const;
  /// Null for one that has ended, as one that was aborted may have while the peer's frame travelled.
  [[nodiscard]] Operation* find(wire::Id id, const Peer& peer) const;

  /// Ends a request with Errc::canceled if no message is lost by that: a receive that nothing has matched,
  /// a request that has not started, or, once the peer agrees, an offered send. False if none is open.
  bool cancel(OperationId id);
  bool cancel(const void* context);
  /// Ends it now, however far it has come. Afterwards nothing touches its buffer. The receive that matches an
  /// aborted send gets all of its bytes as they were, or fails.
  void abort(OperationId id);
  /// Adds option::detached or option::silent to an open request.
  void add_options(OperationId id, std::uint32_t options);
  void abort_parts(Operation& whole, Errc error);

  /// The visitor may end any operation.
  template <typename Visitor>
  void for_each(Visitor&& visit) {
    for (std::uint32_t slot = 0; slot < pool_.capacity(); ++slot) {
      Operation& operation = *pool_.at(slot);
      if (operation.role != Role::none) visit(operation);
    }
  }

  /// Aborts every operation that does not outlast a close.
  void stop();
  /// Reports nothing from here on.
  void mute();
  [[nodiscard]] bool stopped() const { return stopped_; }
  /// Tells the peer that its request names an operation of ours that has ended.
  void reply_gone(Peer& peer, wire::Id asker) const;
  /// The requests that nobody waits for: those with option::inject or option::detached.
  [[nodiscard]] std::size_t unattended() const { return unattended_; }
  [[nodiscard]] std::size_t requests() const { return open_requests_; }
  [[nodiscard]] std::size_t services() const { return services_; }

  static constexpr const char* closing_text = "its endpoint is closing";

 private:
  void recycle(Operation& operation) {
    if (operation.peer != nullptr) --operation.peer->references;
    operation.role = Role::none;
    operation.generation += 2;  // It stays odd, so no id is wire::Id::none.
    pool_.give(operation);
  }
  std::size_t& tally_of(const Operation& operation);
  void index_context(const Operation& operation) noexcept;

  Listener* listener_;
  Pool<Operation> pool_;
  std::size_t open_receives_ = 0;
  /// While this is not 0, `contexts_` has every open operation, and some that have ended. A cancel by context
  /// builds it, and it is dropped once keeping it has cost as much as building it again.
  std::size_t context_budget_ = 0;
  std::unordered_multimap<const void*, wire::Id> contexts_;
  CreditPool& credit_;
  std::array<Protocol*, static_cast<std::size_t>(Role::serve_read) + 1> protocols_{};
  std::size_t open_requests_ = 0;
  std::size_t services_ = 0;
  std::size_t unattended_ = 0;
  std::size_t copied_bytes_ = 0;
  std::size_t growth_ = 1;
  std::size_t least_growth_ = 1;
  bool refused_ = false;        ///< Since the last tick.
  unsigned stalled_ticks_ = 0;  ///< With refusals, since a request was last admitted.
  bool stopped_ = false;
};

}  // namespace sennit::engine
