#include "base/arena.hpp"

#include <sys/mman.h>

#include "base/bytes.hpp"

namespace sennit {

void* Arena::take(std::size_t size) {
  constexpr std::size_t huge_page = 2 * MiB;
  size = round_up(size, cache_line);
  if (size > left_) {
    const std::size_t unit = taken_ + size >= huge_page / 4 ? huge_page : cache_line;
    const std::size_t block_size = round_up(size, unit);
    std::unique_ptr<void, Free> block(operator new (block_size, std::align_val_t{unit}),
                                      {std::align_val_t{unit}});
    if (unit == huge_page) madvise(block.get(), block_size, MADV_HUGEPAGE);
    next_ = static_cast<std::byte*>(blocks_.emplace_back(std::move(block)).get());
    left_ = block_size;
  }
  taken_ += size;
  left_ -= size;
  next_ += size;
  return next_ - size;
}

}  // namespace sennit
