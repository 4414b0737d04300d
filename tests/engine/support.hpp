// Chance, checks, guarded buffers and a metered heap for the simulation.
#pragma once

#include <initializer_list>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "memory/buffer.hpp"

namespace sennit::sim {

/// SplitMix64, so that a seed means the same run with every compiler's library.
class Random {
 public:
  explicit Random(std::uint64_t seed) : state_(seed) {}

  std::uint64_t next();
  std::size_t below(std::size_t limit) { return next() % limit; }
  bool one_in(std::size_t chances) { return below(chances) == 0; }
  /// From 1 to `most`, with each order of magnitude as likely as any other.
  std::size_t spread(std::size_t most);
  std::size_t among(std::initializer_list<std::size_t> values) {
    return values.begin()[below(values.size())];
  }
  template <typename Items>
  auto& pick(Items& items) {
    return items[below(items.size())];
  }
  /// `count` sizes, some of them 0, that add up to `total`.
  std::vector<std::size_t> split(std::size_t total, std::size_t count);
  /// Random bytes that live for ever.
  std::string_view noise(std::size_t size);

 private:
  std::uint64_t state_;
};

/// The first check that failed, or empty. Checks cannot throw, since the engine would catch that.
std::string& failure();
void check(bool holds, std::string_view complaint);

/// The caller's memory for one operation: segments with guard bytes around each.
class Buffer {
 public:
  Buffer() = default;
  Buffer(const Buffer&) = delete;
  /// Checks that nothing has touched it since retire().
  ~Buffer();

  void allocate(const std::vector<std::size_t>& sizes);
  [[nodiscard]] const std::vector<iovec>& segments() const { return segments_; }
  void write(std::string_view bytes);
  [[nodiscard]] std::string read(std::size_t offset, std::size_t size) const;
  /// Whether the bytes from `offset` on are as allocate() left them.
  [[nodiscard]] bool blank_from(std::size_t offset) const;
  /// Checks the guards and overwrites everything. Under AddressSanitizer any later access is reported.
  void retire();

 private:
  std::string storage_;
  std::vector<iovec> segments_;
  std::size_t size_ = 0;
  bool retired_ = false;
};

/// What operator new has given out, and when it will refuse.
struct Heap {
  std::size_t used = 0;
  std::size_t fails_in = 0;  ///< Counts down the allocations of engines; the one that reaches 0 fails.
  bool failed = false;
  bool in_engine = false;
};
Heap& heap();

/// Says for a scope whether allocations are an engine's, and so may fail.
class InEngine {
 public:
  explicit InEngine(bool inside) : before_(std::exchange(heap().in_engine, inside)) {}
  InEngine(const InEngine&) = delete;
  ~InEngine() { heap().in_engine = before_; }

 private:
  bool before_;
};

/// Real links and endpoints allocate in some calls, and so may throw.
inline void risk_allocation() { operator delete(operator new(1)); }

/// A check against the reference, which cannot follow an engine once an allocation has failed.
inline void expect(bool holds, std::string_view complaint) { check(holds || heap().failed, complaint); }

}  // namespace sennit::sim
