// Asynchronous copies to, from and between devices.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "base/error.hpp"
#include "memory/placement.hpp"

namespace sennit::memory {

/// One end of a copy. Without a placement it is an address that Driver::pin returned.
struct Side {
  std::byte* address = nullptr;
  const Placement* placement = nullptr;
};

enum class CopyId : std::uint64_t {};

/// Asynchronous copies in one context, used by one thread at a time. They may end in any order.
class CopyQueue {
 public:
  virtual ~CopyQueue() = default;
  virtual CopyId start(Side to, Side from, std::size_t size) = 0;
  /// Once this has returned true or thrown, the copy touches no memory and its id is no longer valid.
  virtual bool finished(CopyId copy) = 0;
};

/// An endpoint's queues: one for each context and direction, so that the directions overlap.
class Queues {
 public:
  CopyQueue& between(Side to, Side from);

 private:
  std::map<std::pair<void*, int>, std::unique_ptr<CopyQueue>> queues_;
};

/// The first failure of a transfer.
using Failure = std::optional<Error>;

/// Inside a catch block: keeps the exception in flight, unless an earlier one is kept.
inline void note(Failure& failure) noexcept {
  if (!failure) failure = current_error();
}

/// Copies that have been started. Their memory must stay until finished() or wait() says that they have
/// ended.
class Copies {
 public:
  void start(Queues& queues, Side to, Side from, std::size_t size);
  bool finished(Failure& failure) noexcept;
  void wait(Failure& failure) noexcept;
  [[nodiscard]] std::size_t count() const { return running_.size() - ended_; }

 private:
  std::vector<std::pair<CopyQueue*, CopyId>> running_;
  std::size_t ended_ = 0;
};

/// A run of bytes that lies in one allocation, or in host memory.
struct Piece : Side {
  std::size_t size = 0;
};

/// A position in a buffer whose segments may each be in any memory.
class Pieces {
 public:
  explicit Pieces(const Buffer& buffer);

  [[nodiscard]] std::size_t left() const { return cursor_.left(); }
  [[nodiscard]] std::size_t position() const { return buffer_.size - left(); }

  /// Up to `limit` of the next bytes, without moving. The placement is valid until the next call.
  /// Throws if a segment runs past the end of its allocation.
  Piece peek(std::size_t limit);
  void skip(std::size_t size) { cursor_.skip(size); }
  void seek(std::size_t position);

 private:
  Buffer buffer_;
  Cursor cursor_;
  Placement known_;
};

}  // namespace sennit::memory
