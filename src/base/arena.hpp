#pragma once

#include <cstddef>
#include <memory>
#include <vector>

namespace sennit {

/// Memory in pieces that start on cache lines, all freed together. Once it is large it takes huge pages,
/// since a walk through a deep queue otherwise spends most of its time on address translation.
class Arena {
 public:
  void* take(std::size_t size);

 private:
  struct Free {
    std::align_val_t alignment;
    void operator()(void* block) const { operator delete(block, alignment); }
  };

  std::vector<std::unique_ptr<void, Free>> blocks_;
  std::size_t taken_ = 0;
  std::byte* next_ = nullptr;
  std::size_t left_ = 0;
};

}  // namespace sennit
