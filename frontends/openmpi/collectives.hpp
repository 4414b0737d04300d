// Collectives on a board. Those that return false have done so in all ranks, and can be done in another way.
#pragma once

#include "openmpi/board.hpp"
#include "openmpi/data.hpp"

namespace sennit::openmpi {

/// False if any rank is not `willing`.
bool barrier(Board& board, bool willing);
/// `from` may be the address of `to`.
bool allreduce(Board& board, const void* from, const Data& to, ompi_op_t* operation);
/// Each describes the data for the first rank.
bool alltoall(Board& board, const Data& from, const Data& to);
bool broadcast(Board& board, const Data& data, int root);

}  // namespace sennit::openmpi
