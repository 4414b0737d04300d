// Replaces operator new, so that the simulation can count what an engine takes and have it fail.
#include <malloc.h>

#include <cstdlib>
#include <new>

#include "engine/support.hpp"

namespace {

void* allocate(std::size_t size, std::size_t alignment) {
  sennit::sim::Heap& heap = sennit::sim::heap();
  if (heap.in_engine && heap.fails_in > 0 && --heap.fails_in == 0) {
    heap.failed = true;
    throw std::bad_alloc();
  }
  void* memory = nullptr;
  if (posix_memalign(&memory, alignment, size) != 0) throw std::bad_alloc();
  heap.used += malloc_usable_size(memory);
  return memory;
}

void release(void* memory) {
  if (memory != nullptr) sennit::sim::heap().used -= malloc_usable_size(memory);
  std::free(memory);
}

constexpr std::size_t usual = alignof(std::max_align_t);

}  // namespace

// A sanitizer's runtime has its own of each form, so none may be left to fall back on another.
void* operator new(std::size_t size) { return allocate(size, usual); }
void* operator new[](std::size_t size) { return allocate(size, usual); }
void* operator new[](std::size_t size, std::align_val_t to) { return allocate(size, std::size_t(to)); }
void* operator new(std::size_t size, const std::nothrow_t&) noexcept try {
  return allocate(size, usual);
} catch (const std::bad_alloc&) {
  return nullptr;
}
void* operator new[](std::size_t size, const std::nothrow_t& tag) noexcept { return operator new(size, tag); }
void operator delete(void* memory) noexcept { release(memory); }
void operator delete(void* memory, std::size_t) noexcept { release(memory); }
void operator delete[](void* memory) noexcept { release(memory); }
void operator delete[](void* memory, std::size_t) noexcept { release(memory); }
void operator delete[](void* memory, std::align_val_t) noexcept { release(memory); }
void operator delete[](void* memory, std::size_t, std::align_val_t) noexcept { release(memory); }
