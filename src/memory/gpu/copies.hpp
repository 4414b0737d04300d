// Asynchronous copies to, from and between devices.
#pragma once

#include <map>
#include <memory>
#include <thread>
#include <vector>

#include "memory/gpu/path.hpp"

namespace sennit::memory {

/// One copy. CUDA's kernel reads a list of these as it is.
struct Move {
  std::byte* to;
  const std::byte* from;
  std::size_t size;
};

/// The two ends that the copies of one list have in common.
struct Route {
  /// A null end is an address that Driver::pin returned. At least one end is device memory.
  Route(const Placement* destination, const Placement* source);
  auto operator<=>(const Route&) const = default;  // NOLINT(modernize-use-nullptr)

  /// Whose queue runs the copies.
  [[nodiscard]] void* context() const { return to != nullptr ? to : from; }

  Driver* driver;
  void* to;  ///< This and the next are contexts, and null for host memory.
  void* from;
  bool staged;  ///< The end in host memory is Sennit's own.
};

enum class CopyId : std::uint64_t {};

/// Asynchronous copies on one route, used by one thread at a time. They may end in any order.
class CopyQueue {
 public:
  virtual ~CopyQueue() = default;
  /// Does now whatever the first list would have to wait for the program's kernels for.
  virtual void prepare() {}
  /// Takes a few calls of the driver, however long the list. If it throws, none of them is running.
  virtual CopyId start(std::span<const Move> moves) = 0;
  /// Once this has returned true or thrown, the copies touch no memory and their id is no longer valid.
  virtual bool finished(CopyId copies) = 0;
};

/// An endpoint's queues: one for each route, so that the directions overlap.
class Queues {
 public:
  CopyQueue& on(const Route& route);

 private:
  std::map<Route, std::unique_ptr<CopyQueue>> queues_;
};

/// Copies that are gathered, and then started together. Their memory must stay until finished() or wait()
/// says that they have ended.
class Copies {
 public:
  /// Where to add those of a route. It is valid until the next call.
  std::vector<Move>& on(const Route& route);
  void start(Queues& queues, Failure& failure) noexcept;
  /// These two drop what has not been started.
  bool finished(Failure& failure) noexcept;
  void wait(Failure& failure) noexcept;

 private:
  std::vector<std::pair<Route, std::vector<Move>>> gathered_;
  std::vector<std::pair<CopyQueue*, CopyId>> running_;
};

/// Yields now and then, until `done()`.
template <typename Done>
void spin_until(Done&& done) {
  for (unsigned tries = 1; !done(); ++tries) {
    if (tries % 64 == 0) std::this_thread::yield();
  }
}

}  // namespace sennit::memory
