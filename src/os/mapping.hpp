#pragma once

#include <cstddef>
#include <utility>

#include "os/descriptor.hpp"

namespace sennit::os {

/// Shared memory that has no name and whose size is sealed: it needs no /dev/shm and leaves nothing behind.
Descriptor create_shared_memory(const char* label, std::size_t size);

/// Owns a readable and writable mapping of a whole piece of shared memory.
class Mapping {
 public:
  Mapping() = default;
  /// Throws unless the size is sealed, since memory that a peer could shrink would fault on access.
  explicit Mapping(int descriptor);
  Mapping(Mapping&& other) noexcept { swap(other); }
  Mapping& operator=(Mapping&& other) noexcept {
    swap(other);
    return *this;
  }
  ~Mapping();

  [[nodiscard]] std::byte* data() const { return data_; }
  [[nodiscard]] std::size_t size() const { return size_; }

 private:
  void swap(Mapping& other) noexcept {
    std::swap(data_, other.data_);
    std::swap(size_, other.size_);
  }

  std::byte* data_ = nullptr;
  std::size_t size_ = 0;
};

}  // namespace sennit::os
