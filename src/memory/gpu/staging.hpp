// The two staging pipelines. Each keeps several chunks under way, so that copy and transfer overlap.
//
// Neither throws. After a failure no more bytes move, and failure() has the cause. Once one is destroyed,
// nothing touches its buffer.
#pragma once

#include <functional>

#include "memory/gpu/atlas.hpp"
#include "memory/gpu/staging_pool.hpp"
#include "memory/gpu/window.hpp"

namespace sennit::memory {

/// What an endpoint's pipelines share.
struct Stage {
  Stage(Atlas& known, std::size_t limit) : atlas(known), pool(limit) {}
  Atlas& atlas;
  Queues queues;
  StagingPool pool;
};

/// Brings a buffer's bytes to host memory, in order.
class Outflow final : ChunkHolder {
 public:
  /// With a window the chunks are that window's, and leave by hand_over(). Otherwise they leave by consume().
  Outflow(Stage& stage, const Buffer& from, Window* window = nullptr);
  ~Outflow() { release(); }

  /// Called before another pipeline takes the chunks away, so that the user can stop reading from ready().
  std::function<void()> before_surrender;

  /// Starts copies into whatever chunks are free.
  void prefetch() noexcept;

  /// The next bytes, or none if they have not arrived yet. They stay until another pipeline is called.
  Bytes ready() noexcept;
  void consume(std::size_t size) noexcept;
  /// Gives all of ready() to the window's other end, and returns the index of its chunk.
  unsigned hand_over() noexcept;

  [[nodiscard]] std::size_t left() const { return size_ - sent_; }
  [[nodiscard]] bool all_started() const { return pieces_.left() == 0; }
  /// Whether ready() will have more without a message from the peer.
  [[nodiscard]] bool copying() const { return !chunks_.empty(); }
  [[nodiscard]] const Failure& failure() const { return failure_; }

 private:
  void surrender() override;
  void release() noexcept;
  void fill(Chunk& chunk);

  Stage& stage_;
  Window* window_;
  Places places_;
  Pieces pieces_;
  std::size_t size_;
  std::size_t sent_ = 0;
  std::size_t sent_of_front_ = 0;
  std::size_t held_ = 0;
  List<Chunk> chunks_;
  Failure failure_;
};

/// Puts bytes that arrive in host memory into a buffer, in order. It always takes what it is given, waiting
/// for the device if it must, so a link is never left undrained.
class Inflow final : ChunkHolder {
 public:
  Inflow(Stage& stage, const Buffer& into);
  ~Inflow();

  // These take at most left() bytes.
  void write(Bytes bytes) noexcept;
  /// Pinned memory for the next bytes, which stays until another pipeline is called. Empty after a failure.
  MutableBytes room() noexcept;
  void filled(std::size_t size) noexcept;
  /// The next bytes are in a window's chunk, which returns to its window once they are copied.
  void adopt(Chunk& chunk, std::size_t size) noexcept;

  /// Whether no copy is running. Once left() is 0 too, every byte has landed or there is a failure.
  bool idle() noexcept;
  void wait() noexcept { surrender(); }

  [[nodiscard]] std::size_t left() const { return left_; }
  [[nodiscard]] const Failure& failure() const { return failure_; }

 private:
  void surrender() noexcept override;
  void flush() noexcept;
  void empty(Chunk& chunk) noexcept;

  Stage& stage_;
  Places places_;
  Pieces pieces_;
  std::size_t step_;
  std::size_t left_;
  std::size_t held_ = 0;
  Chunk* open_ = nullptr;
  List<Chunk> chunks_;
  Failure failure_;
};

/// For the few bytes that travel inside a frame. These return when the bytes have landed.
Failure download(Stage& stage, const Buffer& from, std::byte* to) noexcept;
Failure upload(Stage& stage, const Buffer& into, const std::byte* from) noexcept;

}  // namespace sennit::memory
