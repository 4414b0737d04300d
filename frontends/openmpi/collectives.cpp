#include "openmpi/collectives.hpp"

#include <algorithm>
#include <bit>
#include <cstring>

// Its header includes one that Open MPI does not install.
extern "C" int mca_coll_base_reduce_local(const void* from, void* into, int count, ompi_datatype_t* type,
                                          ompi_op_t* operation, mca_coll_base_module_t* module);

namespace sennit::openmpi {
namespace {

/// As a note's terms. Others are the size that the rank expects.
constexpr std::uint64_t refusal = UINT64_MAX;

bool all_agree(const Board& board, std::uint64_t terms) {
  for (int of = 0; of < board.ranks(); ++of) {
    if (of != board.rank() && board.note(of).terms != terms) return false;
  }
  return terms != refusal;
}

/// Takes the first step with the other ranks, which then all give up too.
bool refuse(Board& board) { return barrier(board, false); }

/// Whether memcpy can move a row of such data.
bool is_plain(const Data& data) {
  return (data.type->super.flags & OPAL_DATATYPE_FLAG_NO_GAPS) != 0 && data.contiguous() &&
         sennit_memory_of(data.start()) == SENNIT_HOST;
}

template <typename Visit>
void for_others(const Board& board, Visit visit) {
  for (int of = board.rank() + 1; of < board.ranks(); ++of) visit(of);
  for (int of = 0; of < board.rank(); ++of) visit(of);
}

bool is_built_in(const ompi_op_t* operation) {
  const std::array all{MPI_SUM, MPI_MAX,  MPI_MIN,  MPI_PROD, MPI_LAND,
                       MPI_LOR, MPI_LXOR, MPI_BAND, MPI_BOR,  MPI_BXOR};
  return std::ranges::find(all, operation) != all.end();
}

using Operands = std::array<char*, Board::most_ranks>;

/// Combines one operand of each rank, grouped as Open MPI's own algorithms do, so that sums have the same
/// bits. It overwrites any operand but `kept`, and returns the one that has the result.
char* combine(Operands& operands, int ranks, const char* kept, ompi_op_t* operation, ompi_datatype_t* type,
              std::size_t count) {
  const auto join = [&](char* lower, char* higher) {
    if (higher == kept) std::swap(lower, higher);
    mca_coll_base_reduce_local(lower, higher, static_cast<int>(count), type, operation, nullptr);
    return higher;
  };
  for (int left = ranks; left > 1;) {
    const int pairs = left - static_cast<int>(std::bit_floor(left - 1U));
    for (int i = 0; i < left - pairs; ++i)
      operands[i] = i < pairs ? join(operands[2 * i], operands[2 * i + 1]) : operands[i + pairs];
    left -= pairs;
  }
  return operands[0];
}

/// For the operands of all ranks.
constexpr std::size_t room_for_few = 8192;

/// In one step: every rank combines everything.
void reduce_few(Board& board, const char* from, const Data& to, ompi_op_t* operation) {
  const std::size_t size = to.size();
  const auto place = [&](int of) {
    return size <= sizeof(Board::Note::bytes) ? board.note(of).bytes.data() : board.sheet(of);
  };
  board.begin_step();
  std::memcpy(place(board.rank()), from, size);
  board.post();
  alignas(64) std::array<char, room_for_few> room;
  Operands operands;
  for (int of = 0; of < board.ranks(); ++of) operands[of] = room.data() + of * size;
  std::memcpy(operands[board.rank()], from, size);
  board.await_all();
  for_others(board, [&](int of) { std::memcpy(operands[of], place(of), size); });
  std::memcpy(to.address, combine(operands, board.ranks(), nullptr, operation, to.type, to.count), size);
}

/// In two steps: every rank combines a share, and then shows it to the others.
void reduce_shares(Board& board, const char* from, const Data& to, ompi_op_t* operation) {
  const std::size_t size = to.size();
  const std::size_t element = to.type->super.size;
  const std::size_t share = (to.count + board.ranks() - 1) / board.ranks() * element;
  const auto start = [&](int of) { return std::min(of * share, size); };
  const auto length = [&](int of) { return start(of + 1) - start(of); };
  const int own = board.rank();
  // Of two ranks, each already has its result in the other's tray.
  const bool pair = board.ranks() == 2;

  Operands operands;
  for_others(board, [&](int of) { std::memcpy(board.tray(of), from + start(of), length(of)); });
  board.meet();
  board.swap_trays();
  for_others(board, [&](int of) { operands[of] = board.tray(of); });
  operands[own] = const_cast<char*>(from + start(own));
  const char* result =
      combine(operands, board.ranks(), from + start(own), operation, to.type, length(own) / element);
  std::memcpy(to.start() + start(own), result, length(own));
  board.begin_step();
  if (!pair) std::memcpy(board.sheet(own), result, length(own));
  board.post();
  board.await_all();
  if (pair) board.swap_trays();
  for_others(board, [&](int of) {
    std::memcpy(to.start() + start(of), pair ? board.tray(of) : board.sheet(of), length(of));
  });
}

}  // namespace

bool barrier(Board& board, bool willing) {
  const std::uint64_t terms = willing ? 0 : refusal;
  board.begin_step().terms = terms;
  board.post();
  board.await_all();
  return all_agree(board, terms);
}

bool allreduce(Board& board, const void* from, const Data& to, ompi_op_t* operation) {
  // As for its own algorithms, an Open MPI that knows the GPU has brought the data to the host.
  constexpr unsigned simple = OPAL_DATATYPE_FLAG_PREDEFINED | OPAL_DATATYPE_FLAG_NO_GAPS;
  const opal_datatype_t& type = to.type->super;
  if (!is_built_in(operation) || (type.flags & simple) != simple) return false;
  // Open MPI gives other bits for these. It passes long data of three ranks around a ring, and whether it
  // saturates a sum of short integers depends on how that is cut.
  if ((board.ranks() == 3 && to.size() >= 4096) || (operation == MPI_SUM && type.size < 4)) return false;
  const auto* bytes = static_cast<const char*>(from);
  if (to.size() * board.ranks() <= room_for_few) return reduce_few(board, bytes, to, operation), true;
  const std::size_t most = board.tray_size() / type.size * board.ranks();
  for (std::size_t done = 0; done < to.count; done += most) {
    const Data part(to.start() + done * type.size, std::min(most, to.count - done), to.type);
    reduce_shares(board, bytes + done * type.size, part, operation);
  }
  return true;
}

bool alltoall(Board& board, const Data& from, const Data& to) {
  const std::size_t each = to.size();
  if (each == 0 || from.size() != each || !is_plain(from) || !is_plain(to)) return refuse(board);
  for (std::size_t done = 0; done < each; done += board.tray_size()) {
    const std::size_t size = std::min(board.tray_size(), each - done);
    const auto source = [&](int of) { return from.start() + of * each + done; };
    const auto sink = [&](int of) { return to.start() + of * each + done; };
    for_others(board, [&](int of) { std::memcpy(board.tray(of), source(of), size); });
    board.begin_step().terms = each;
    board.post();
    if (from.start() != to.start()) std::memcpy(sink(board.rank()), source(board.rank()), size);
    board.await_all();
    if (!all_agree(board, each)) return false;
    board.swap_trays();
    for_others(board, [&](int of) { std::memcpy(sink(of), board.tray(of), size); });
  }
  return true;
}

bool broadcast(Board& board, const Data& data, int root) {
  // With less, the root need not wait for the others. To one other rank, a message takes a single copy.
  constexpr std::size_t least = 256 << 10;
  const std::size_t total = data.size();
  if (total < least || board.ranks() == 2) return false;
  if (!is_plain(data)) return refuse(board);
  const std::size_t most = board.tray_size();
  for (std::size_t done = 0; done < total; done += most) {
    const std::size_t size = std::min(most, total - done);
    board.begin_step().terms = total;
    if (board.rank() == root) std::memcpy(board.sheet(root), data.start() + done, size);
    board.post();
    board.await_all();
    if (!all_agree(board, total)) return false;
    if (board.rank() != root) std::memcpy(data.start() + done, board.sheet(root), size);
  }
  return true;
}

}  // namespace sennit::openmpi
