#pragma once

#include "engine/plan.hpp"

namespace sennit::engine {

/// Throws if two blocks, all of which are in range, share a byte at their destination. Which of them would
/// win depends on the link.
void refuse_overlap(Direction direction, std::span<const BlockList> lists);

}  // namespace sennit::engine
