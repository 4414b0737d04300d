#pragma once

#include <array>
#include <optional>
#include <vector>

#include "engine/operation.hpp"

namespace sennit::engine {

/// The order in which frames leave for one peer: announced payload, then replies, then operations. Those
/// stand in four lines that take turns, so that a small transfer never waits for the end of a large one.
class SendQueue : public ListHook<> {
 public:
  /// Sends an operation's frames for the queue.
  class Driver {
   public:
    /// The next frame of a queued request, or of a streaming source.
    virtual Step send_frame(Operation& operation) = 0;
    /// The link has taken the operation's last byte.
    virtual void on_sent(Operation& operation) = 0;

   protected:
    ~Driver() = default;
  };

  /// The queue is in `waiting` for as long as it may have something to send.
  SendQueue(Peer& owner, List<SendQueue>& waiting) : peer(owner), waiting_(waiting) {}

  void open(transport::Channel& channel);
  /// Nothing leaves from here on. Operations stay until they are detached.
  void close();

  /// The channel, if a new request may leave at once; otherwise null.
  [[nodiscard]] transport::Channel* clear() const { return clear_; }
  /// The largest message that fits one frame.
  [[nodiscard]] std::size_t inline_limit() const { return inline_limit_; }
  /// Whether another request follows the one that is starting, so that the link may gather them.
  [[nodiscard]] bool has_requests() const {
    return !lines_[requests].empty() || !lines_[bulk_requests].empty();
  }
  /// The requests that start in the order of posting.
  [[nodiscard]] const List<Operation>& ordered() const { return lines_[requests]; }
  [[nodiscard]] Operation* stream_after(const Operation& source) const;
  /// Bytes of announced payload and of replies that the link has yet to take.
  [[nodiscard]] std::size_t unsent() const { return payload_.left() + replies_.size() - replies_sent_; }

  /// True if the post should pump the queue: a program that keeps posting must not leave the link idle, but
  /// a look at a full link is not free.
  bool push_request(Operation& request);
  /// Puts a request where another, which is about to end, stands.
  void insert_request(Operation& before, Operation& request);
  /// Makes a request that has started the next to start, as if it never had.
  void return_request(Operation& request);
  void push_stream(Operation& source);
  void take_requests_of(SendQueue& other);
  /// Something that a held request waits for has happened.
  void retry_requests();
  /// Forgets an operation that is ending. Payload that it has announced is copied, since the peer expects it.
  void detach(Operation& operation);

  /// The request's first frame is leaving. Until it ends, it counts as `kind`.
  void start(Operation& request, Outstanding kind);
  /// Until the access ends, the link sees to it that the peer's engine runs.
  void await_answer(Operation& access);
  [[nodiscard]] std::uint32_t outstanding(Outstanding kind) const {
    return outstanding_[static_cast<std::size_t>(kind)];
  }
  /// Whether a request with these options must wait for earlier ones to end.
  [[nodiscard]] bool fenced(std::uint32_t options) const;

  /// The frame just committed announced these bytes. No frame leaves before they have.
  void announce(Operation& source, memory::Cursor payload, bool more);
  /// If the source has announced bytes that have not left, copies them so that their memory can go.
  void copy_announced(const Operation& source);

  /// Sends a frame that belongs to no request. It cannot fail, since operations reply as they end.
  void reply(wire::Header header, Bytes head, Bytes tail = {}, bool more = false) noexcept;
  void reply_done(wire::Id id, Errc error, const char* reason = nullptr) noexcept;
  /// Inside a catch block, where ending the peer would pull operations from under the caller: the next
  /// step throws the exception instead.
  void note_fault() noexcept;

  /// Sends the next frame or piece of payload. False if nothing can leave now.
  bool step(Driver& driver);

  Peer& peer;

 private:
  enum Line : std::uint8_t { requests, streams, bulk_requests, bulk_streams, line_count };

  List<Operation>& line_of(const Operation& request);
  void wake();
  bool send_payload(Driver& driver);
  bool send_replies();

  transport::Channel* clear_ = nullptr;
  std::size_t inline_limit_ = 0;
  transport::Channel* channel_ = nullptr;
  List<SendQueue>& waiting_;
  std::array<List<Operation>, line_count> lines_;
  unsigned turn_ = 0;
  unsigned pushes_ = 0;
  std::uint32_t awaited_answers_ = 0;
  std::array<std::uint32_t, 6> outstanding_{};

  memory::Cursor payload_;
  Operation* payload_source_ = nullptr;  ///< Null if that ended first, and the rest is in `payload_copy_`.
  bool more_after_payload_ = false;
  OwnedBytes payload_copy_;
  iovec payload_segment_{};

  std::vector<std::byte> replies_;  ///< Whole frames that found no room.
  std::size_t replies_sent_ = 0;
  std::optional<Error> fault_;
};

}  // namespace sennit::engine
