// Copies straight from a peer's device memory: in place within one process, and through a mapping on one
// host.
#pragma once

#include <list>
#include <map>
#include <mutex>
#include <string>
#include <tuple>

#include "base/list.hpp"
#include "memory/gpu/ticket.hpp"

namespace sennit::memory {

class Pull;

/// Takes the descriptor that the source lent under a number. Negative if there is none.
using Collect = std::function<int(std::uint32_t loan)>;

/// Guards the pulls of the whole process, so that one endpoint can wait for those of another.
[[nodiscard]] std::unique_lock<std::recursive_mutex> lock_pulls();
/// Returns once no copy reads a source in this process. No mapping keeps such memory alive.
void settle_local_pulls() noexcept;

/// An endpoint's mappings of other processes' device memory. The least recently used is evicted first.
class Importer {
 public:
  explicit Importer(std::size_t limit) : limit_(limit) {}
  Importer(const Importer&) = delete;
  Importer& operator=(const Importer&) = delete;
  ~Importer();

  /// Unmaps a process's memory, which its GPU cannot reuse until then.
  void forget(ProcessToken process) noexcept;
  /// Closes the descriptors that came with a ticket that nobody is going to use.
  static void discard(Bytes ticket, const Collect& collect);

 private:
  friend class Pull;
  using Key = std::tuple<ProcessToken, std::uint64_t, void*>;  ///< Owner, address there, reading context.

  struct Mapping {
    Key key;
    Extent extent;
    Placement placement;
    Failure refusal;  ///< Kept for a while, since asking the driver is slow and mostly gets the same answer.
    unsigned refusals = 0;
    unsigned uses_to_retry = 0;
  };
  using Position = std::list<Mapping>::iterator;

  /// Null if the grant needs a descriptor and none was lent. Throws if the driver refuses.
  const Placement* map(ProcessToken process, const Grant& grant, int descriptor, const Placement& reader);
  void drop_stale(ProcessToken process, const Extent& extent) noexcept;
  void drop(Position mapping) noexcept;

  std::size_t limit_;
  std::list<Mapping> by_age_;
  std::map<Key, Position> by_key_;
};

/// Fills a buffer from the places that tickets name. Once it is destroyed, nothing touches either buffer.
class Pull : public ListHook<> {
 public:
  enum class Need : std::uint8_t {
    nothing,      ///< Every copy has been started, or there is a failure.
    ticket,       ///< One that starts at position().
    descriptors,  ///< The same, with descriptors lent.
    staging,      ///< The bytes cannot come this way, for the reason in detour().
  };

  Pull(Queues& queues, Importer& importer, const Buffer& into);
  ~Pull();

  /// Starts the copies that a ticket allows. The ticket comes from the peer, so it is checked.
  Need follow(Bytes ticket, const Collect& collect) noexcept;
  bool idle() noexcept;
  void wait() noexcept;

  [[nodiscard]] std::size_t position() const { return pieces_.position(); }
  [[nodiscard]] ProcessToken source() const { return source_; }
  [[nodiscard]] Detour detour() const { return detour_; }
  [[nodiscard]] const std::string& detail() const { return detail_; }
  [[nodiscard]] const Failure& failure() const { return failure_; }

 private:
  friend class Importer;
  Need copy(const Grant& grant, int descriptor, Span span);
  Need stage(Detour detour) {
    detour_ = detour;
    return Need::staging;
  }

  Queues& queues_;
  Importer& importer_;
  Pieces pieces_;
  Copies copies_;
  ProcessToken source_{};
  Detour detour_ = Detour::none;
  std::string detail_;
  Failure failure_;
};

}  // namespace sennit::memory
