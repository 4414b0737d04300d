#include "memory/gpu/window.hpp"

#include <bit>

#include "os/mapping.hpp"

namespace sennit::memory {

struct Window::Memory {
  explicit Memory(os::Descriptor shared) : descriptor(std::move(shared)), mapping(descriptor.get()) {}
  os::Descriptor descriptor;
  os::Mapping mapping;
};

Window::Window(std::size_t chunk_size)
    : memory_(std::make_unique<Memory>(
          os::create_shared_memory("sennit-staging", StagingPool::depth * chunk_size))),
      away_(all_chunks) {
  cut();
}

Window::Window(int descriptor)
    : memory_(std::make_unique<Memory>(os::Descriptor::try_open([&] { return descriptor; }))),
      idle_(all_chunks) {
  memory_->descriptor.reset();
  const std::size_t size = memory_->mapping.size();
  if (!std::has_single_bit(size) || size < 256 * KiB || size > 64 * MiB) {
    fail(Errc::protocol, "the peer's staging window has the impossible size {}", size);
  }
  cut();
}

Window::~Window() = default;

int Window::descriptor() const { return memory_->descriptor.get(); }

Chunk* Window::take() {
  if (idle_ == 0) return nullptr;
  const int index = std::countr_zero(idle_);
  idle_ &= idle_ - 1;
  return &chunks_[index];
}

Chunk* Window::claim(unsigned index) {
  if (index >= chunks_.size() || (away_ >> index & 1) == 0) return nullptr;
  away_ &= ~(1U << index);
  return &chunks_[index];
}

bool Window::accept(ChunkSet chunks) {
  if ((chunks & ~away_) != 0) return false;
  away_ &= ~chunks;
  idle_ |= chunks;
  return true;
}

unsigned Window::hand_over(Chunk& chunk) {
  const unsigned index = index_of(chunk);
  chunk.size = 0;
  away_ |= 1U << index;
  return index;
}

void Window::cut() {
  const std::size_t size = memory_->mapping.size() / StagingPool::depth;
  for (std::size_t index = 0; index < StagingPool::depth; ++index) {
    chunks_.emplace_back(static_cast<ChunkHome&>(*this),
                         MutableBytes(memory_->mapping.data() + index * size, size));
  }
}

unsigned Window::index_of(const Chunk& chunk) const {
  return static_cast<unsigned>((chunk.memory().data() - memory_->mapping.data()) / chunk.memory().size());
}

}  // namespace sennit::memory
