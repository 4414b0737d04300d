// One call that reads or changes a window. It has ended once the last of its parts has let go of it.
#pragma once

#include "openmpi/window.hpp"

namespace sennit::openmpi {

/// Every call needs the lock, and so does its end.
class Access : public std::enable_shared_from_this<Access> {
 public:
  Access(Window& window, Target& target, ompi_request_t** request);
  Access(const Access&) = delete;
  Access& operator=(const Access&) = delete;
  ~Access();

  /// Calls `post` with a request of Sennit's.
  template <typename Post>
  void add_part(Lock& lock, Post&& post) {
    constexpr std::size_t most_open = 4096;
    while (parts_ >= most_open) lock.pause();
    std::unique_ptr<Part> part(target_.spare ? static_cast<Part*>(target_.spare.release()) : new Part);
    post_patiently(lock, [&] { return post(part.get()); });
    part.release()->access = shared_from_this();
    ++parts_;
  }
  /// Posts the parts that move bytes between local data and the target's addresses.
  void move(Lock& lock, sennit_direction direction, const Data& local, const Data& remote);
  void move(Lock& lock, sennit_direction direction, const sennit_blocks& blocks, WayChooser::Way way);
  /// Waits for the parts so far.
  void finish_parts(Lock& lock);
  /// Room for results, which are unpacked at its end.
  char* collect(const Data& results, std::size_t size);

 private:
  struct Part final : Operation {
    void on_end() noexcept override;
    std::shared_ptr<Access> access;
  };

  Window& window_;
  Target& target_;
  ompi_request_t* request_ = nullptr;
  std::size_t parts_ = 0;
  int error_ = MPI_SUCCESS;
  WayChooser* asked_ = nullptr;
  Bytes collected_;
  std::size_t collected_size_ = 0;
  Data results_{nullptr, 0, nullptr};
};

inline Data data_at(const Target& target, const Destination& destination) {
  return {reinterpret_cast<void*>(target.address_of(destination.displacement)),
          static_cast<std::size_t>(destination.count), destination.type};
}

}  // namespace sennit::openmpi
