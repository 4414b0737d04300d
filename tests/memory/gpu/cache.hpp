// A KV cache as the tests and the benchmark have it: blocks that are scattered over many tensors.
#pragma once

#include <algorithm>
#include <deque>
#include <numeric>
#include <random>

#include "memory/gpu/endpoint.hpp"
#include "memory/gpu/support.hpp"

namespace sennit::test::gpu {

struct Shape {
  std::size_t tensors;
  std::size_t blocks;  ///< Of each tensor.
  std::size_t block_size;
  std::size_t tensor_size;
  Flavour flavour = Flavour::plain;

  [[nodiscard]] std::size_t bytes() const { return tensors * blocks * block_size; }
  /// Small blocks have gaps between them, and reach every piece of virtual memory while touching few pages.
  [[nodiscard]] std::size_t offset(std::size_t block) const {
    const std::size_t pieces = round_up(tensor_size, 2 * MiB) / (2 * MiB);
    return block_size >= 256 ? block * block_size : block % pieces * 2 * MiB + block / pieces * 256;
  }
};

/// The tensors of either rank, and a list that moves block i of each to a random place in its counterpart.
class Cache {
 public:
  Cache(Rank& rank, Kind kind, const Shape& shape, bool registered, int device = 0) : shape_(shape) {
    std::mt19937 random(3);
    std::vector<std::size_t> here(shape.blocks);
    std::iota(here.begin(), here.end(), 0);
    std::vector<std::size_t> there = here;
    for (std::size_t index = 0; index < shape.tensors; ++index) {
      const Memory& tensor = tensors.emplace_back(kind, shape.tensor_size, device, shape.flavour);
      if (registered) regions.push_back(&rank->enrol(tensor.data(), tensor.size()));
      std::ranges::shuffle(here, random);
      std::ranges::shuffle(there, random);
      for (std::size_t i = 0; i < shape.blocks; ++i) {
        local.segments.push_back({tensor.data() + shape.offset(here[i]), shape.block_size});
        // Both ranks have made as many regions before, so they have the same keys.
        remote.push_back(
            {registered ? regions.back()->key : index + 1, shape.offset(there[i]), shape.block_size});
      }
    }
  }

  /// These two visit every `step`th block of the list, as the first rank or as its target has it.
  void fill(bool first, unsigned seed, std::size_t step) const {
    for (std::size_t i = 0; i < remote.size(); i += step)
      tensors[i / shape_.blocks].fill(seed + i, shape_.block_size, offset(first, i));
  }
  [[nodiscard]] bool holds(bool first, unsigned seed, std::size_t step) const {
    for (std::size_t i = 0; i < remote.size(); i += step) {
      if (!tensors[i / shape_.blocks].holds(seed + i, shape_.block_size, offset(first, i))) return false;
    }
    return true;
  }

  std::deque<Memory> tensors;
  std::vector<const memory::Region*> regions;
  Local local{std::vector<iovec>()};
  std::vector<wire::Block> remote;

 private:
  [[nodiscard]] std::size_t offset(bool first, std::size_t i) const {
    const auto* address = static_cast<const std::byte*>(local.segments[i].iov_base);
    return first ? static_cast<std::size_t>(address - tensors[i / shape_.blocks].data()) : remote[i].address;
  }

  Shape shape_;
};

}  // namespace sennit::test::gpu
