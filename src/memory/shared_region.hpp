// Host memory that the peers on its owner's host map, and copy to and from with no help from the owner.
//
// A peer may be stopped in the middle of a write, for any time. So a writer first names its pages in a slot,
// and an owner that closes the region replaces the pages that are still named by private copies.
#pragma once

#include <array>
#include <atomic>
#include <memory>

#include "base/bytes.hpp"

namespace sennit::memory {

class SharedRegion {
 public:
  /// The values are shared between processes, so they never change.
  enum class State : std::uint32_t { closed = 0, open = 1, endpoint_closed = 2 };
  /// Marks the slots of one peer. The owner gives it out.
  enum class Writer : std::uint32_t { none = 0 };
  /// The most ranges that one write names.
  static constexpr std::size_t max_ranges = 31;

  /// Makes new memory.
  explicit SharedRegion(std::size_t size);
  /// Maps a peer's, and closes the descriptor.
  SharedRegion(int descriptor, std::size_t size, Writer writer);
  SharedRegion(const SharedRegion&) = delete;
  SharedRegion& operator=(const SharedRegion&) = delete;
  ~SharedRegion();

  /// Closes a peer's descriptor that is no longer wanted.
  static void decline(int descriptor);

  [[nodiscard]] std::byte* data() const { return data_; }
  [[nodiscard]] int descriptor() const;
  /// A read has got the region's bytes if this is still State::open afterwards.
  [[nodiscard]] State state() const {
    std::atomic_thread_fence(std::memory_order_acquire);
    return control().state.load();
  }
  /// Runs a peer's short access to those bytes, unless the region is closed or has no free slot. True if it
  /// has run, and the region is still open.
  template <typename Action>
  bool visit(bool writes, std::size_t offset, std::size_t size, Action&& action) const {
    if (writes) {
      Write write(*this);
      if (!write) return false;
      write.name(data_ + offset, size);
      if (write.begin() == State::open) action();
    } else if (state() == State::open) {
      action();
    }
    return state() == State::open;
  }
  /// Takes the page faults now, so that no transfer does.
  void populate() const;

  // The owner's calls.
  /// When it returns, no peer changes what this process sees. It waits for a millisecond at most.
  void close(State state) noexcept;
  /// Frees the slots of a peer whose process has gone.
  void forget(Writer writer) noexcept;

 private:
  struct Slot;

 public:
  /// A peer's right to write, for as long as this lives.
  class Write {
   public:
    /// Test it: every slot may be taken.
    explicit Write(const SharedRegion& region);
    Write(const Write&) = delete;
    Write& operator=(const Write&) = delete;
    ~Write();

    explicit operator bool() const { return slot_ != nullptr; }
    void name(const std::byte* start, std::size_t size);
    /// The named bytes may be written if this gives State::open.
    State begin();

   private:
    const SharedRegion& region_;
    Slot* slot_ = nullptr;
    std::uint32_t count_ = 0;
  };

 private:
  struct alignas(8) Pages {
    std::uint32_t first;
    std::uint32_t count;
  };

  struct alignas(cache_line) Slot {
    std::atomic<Writer> writer;
    std::atomic<std::uint32_t> count;
    std::array<std::atomic<Pages>, max_ranges> ranges;
  };

  /// It follows the data.
  struct Control {
    std::atomic<State> state;
    std::array<Slot, 63> slots;
  };
  static_assert(sizeof(Control) <= 16 * KiB);

  struct Ownership;

  [[nodiscard]] Control& control() const { return *reinterpret_cast<Control*>(data_ + data_size_); }
  void map(int descriptor);
  void privatise(Pages pages) const noexcept;

  std::unique_ptr<Ownership> owned_;
  std::byte* data_ = nullptr;
  std::size_t data_size_ = 0;  ///< In whole pages.
  Writer writer_ = Writer::none;
};

}  // namespace sennit::memory
