// The memory behind Endpoint::allocate, as its owner and as the peers on its host map it.
#pragma once

#include <atomic>

#include "base/bytes.hpp"
#include "os/descriptor.hpp"

namespace sennit::native {

class SharedRegion {
 public:
  /// The values are shared between processes, so they never change.
  enum class State : std::uint32_t { closed = 0, open = 1, endpoint_closed = 2 };

  /// Makes new memory.
  explicit SharedRegion(std::size_t size);
  /// Maps a peer's.
  SharedRegion(int descriptor, std::size_t size);
  SharedRegion(const SharedRegion&) = delete;
  SharedRegion& operator=(const SharedRegion&) = delete;
  ~SharedRegion();

  [[nodiscard]] std::byte* data() const { return data_; }
  [[nodiscard]] int descriptor() const { return descriptor_.get(); }
  [[nodiscard]] State state() const { return control().state.load(); }

  /// The owner's call. It waits for copies under way, though not for a peer that was stopped inside one.
  void close(State state) noexcept;

  /// Runs `access` if the region is open. False if it was not open throughout.
  template <typename Access>
  bool while_open(Access&& access) const {
    // Pairs with close(): either this sees the new state, or the owner sees this count.
    control().copiers.fetch_add(1);
    if (state() == State::open) access();
    control().copiers.fetch_sub(1);
    return state() == State::open;
  }

 private:
  /// The page after the data.
  struct Control {
    std::atomic<State> state;
    std::atomic<std::uint32_t> copiers;
  };

  [[nodiscard]] Control& control() const { return *reinterpret_cast<Control*>(data_ + data_size_); }
  void map(int descriptor);
  void populate() const;

  os::Descriptor descriptor_;  ///< Only the owner has one.
  std::byte* data_ = nullptr;
  std::size_t data_size_ = 0;  ///< In whole pages.
  const std::uint32_t generation_ = os::fork_generation();
};

}  // namespace sennit::native
