// Memory that ranks on one host map alike. Unlike a region it has no owner, so any rank may leave first.
#pragma once

#include <cstddef>
#include <cstdint>

namespace sennit::openmpi {

/// Its calls throw std::system_error.
class SharedPages {
 public:
  /// Where other processes find them.
  struct Handle {
    std::int64_t process = 0;
    std::int64_t descriptor = -1;
    std::uint64_t device = 0;
    std::uint64_t inode = 0;
  };

  SharedPages() = default;
  SharedPages(const SharedPages&) = delete;
  SharedPages& operator=(const SharedPages&) = delete;
  ~SharedPages();

  /// They start as zeros, and cost memory only once they are touched.
  Handle make(std::size_t size);
  void join(const Handle& handle, std::size_t size);
  /// No further process can join.
  void close_door();

  [[nodiscard]] char* data() const { return data_; }

 private:
  void map(std::size_t size);

  int descriptor_ = -1;
  char* data_ = nullptr;
  std::size_t size_ = 0;
};

}  // namespace sennit::openmpi
