// The blocks of a read or write: checked, merged, and in the form that their path needs.
#pragma once

#include <memory>
#include <vector>

#include "capi/shared_region.hpp"
#include "engine/request.hpp"
#include "sennit/types.hpp"

namespace sennit::native {

enum class Direction : std::uint8_t { read, write };

/// What a peer has told us of one of its regions.
struct Target {
  std::uint64_t key = 0;
  std::uint64_t size = 0;
  std::uint8_t rights = 0;
  std::shared_ptr<const SharedRegion> mapping;
};

struct Piece {
  std::uint64_t local;
  std::uint64_t remote;
  std::uint64_t size;
};

struct Copy {
  std::byte* to;
  const std::byte* from;
  std::size_t size;
};

/// What one thread copies in one go.
constexpr std::size_t chunk_size = 256 * KiB;

struct Lists {
  // For the engine, each side merged by itself.
  std::vector<iovec> segments;
  std::vector<engine::Block> blocks;

  // Or for plain copies. Chunk i is the copies from chunks[i] up to chunks[i + 1].
  std::vector<Copy> copies;
  std::vector<std::size_t> chunks;
};

struct Plan : Lists {
  /// Throws, naming the block at fault, unless all lie inside both the buffer and the region.
  Plan(const Target& target, Direction direction, Buffer local, const Blocks& list);
  Plan(const Plan&) = delete;
  Plan& operator=(const Plan&) = delete;
  ~Plan();

  Direction direction;
  std::size_t size = 0;
  std::size_t remote_blocks = 0;
  std::shared_ptr<const SharedRegion> mapping;  ///< Set for plain copies.
};

/// Whether plain copies can move bytes between the two.
bool can_copy(const Target& target, Buffer local);
/// The block, checked as in a Plan, if there is just one.
std::optional<Piece> single_piece(const Target& target, Direction direction, Buffer local,
                                  const Blocks& list);
void check_right(const Target& target, Direction direction);
Copy copy_of(const Target& target, Direction direction, Buffer local, const Piece& piece);

}  // namespace sennit::native
