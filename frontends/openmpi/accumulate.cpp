// Accumulates. Sennit's own updates serve the usual numbers in host memory. For anything else the origin
// locks, reads, computes and writes. The choice depends only on the type and the memory, so no element meets
// both.
#include <algorithm>
#include <bit>
#include <cstring>

#include "openmpi/access.hpp"

// Its header includes one that Open MPI does not install.
extern "C" int ompi_osc_base_sndrcv_op(const void* origin, int32_t origin_count, ompi_datatype_t* origin_type,
                                       void* target, int32_t target_count, ompi_datatype_t* target_type,
                                       ompi_op_t* operation);

namespace sennit::openmpi {
namespace {

bool is_one_of(const ompi_datatype_t* type, std::initializer_list<const ompi_datatype_t*> types) {
  return std::ranges::find(types, type) != types.end();
}

std::optional<sennit_number> number_for(const ompi_datatype_t* type) {
  const std::size_t size = type->super.size;
  const auto integer = [&](sennit_number shortest) {
    return static_cast<sennit_number>(shortest + 2 * std::countr_zero(size));
  };
  if (is_one_of(type,
                {MPI_LONG, MPI_INT, MPI_INT64_T, MPI_INT32_T, MPI_LONG_LONG, MPI_AINT, MPI_COUNT, MPI_OFFSET,
                 MPI_INTEGER, MPI_SHORT, MPI_INT16_T, MPI_INT8_T, MPI_SIGNED_CHAR, MPI_CHAR})) {
    return integer(SENNIT_INT8);
  }
  if (is_one_of(type, {MPI_UINT64_T, MPI_UINT32_T, MPI_UNSIGNED_LONG, MPI_UNSIGNED, MPI_UNSIGNED_LONG_LONG,
                       MPI_UNSIGNED_SHORT, MPI_UINT16_T, MPI_UINT8_T, MPI_UNSIGNED_CHAR, MPI_BYTE})) {
    return integer(SENNIT_UINT8);
  }
  if (is_one_of(type, {MPI_DOUBLE, MPI_FLOAT, MPI_DOUBLE_PRECISION, MPI_REAL}) && size <= sizeof(double))
    return size == sizeof(double) ? SENNIT_DOUBLE : SENNIT_FLOAT;
  if (is_one_of(type, {MPI_C_DOUBLE_COMPLEX, MPI_C_FLOAT_COMPLEX, MPI_DOUBLE_COMPLEX, MPI_COMPLEX}) &&
      size <= 2 * sizeof(double)) {
    return size == sizeof(double) ? SENNIT_FLOAT_COMPLEX : SENNIT_DOUBLE_COMPLEX;
  }
  return std::nullopt;
}

sennit_operator operator_for(const ompi_op_t* operation) {
  const std::initializer_list<std::pair<const ompi_op_t*, sennit_operator>> all{
      {MPI_SUM, SENNIT_FETCH_ADD},
      {MPI_REPLACE, SENNIT_EXCHANGE},
      {MPI_NO_OP, SENNIT_FETCH},
      {nullptr, SENNIT_COMPARE_EXCHANGE},
      {MPI_MIN, SENNIT_FETCH_MIN},
      {MPI_MAX, SENNIT_FETCH_MAX},
      {MPI_PROD, SENNIT_FETCH_MULTIPLY},
      {MPI_BAND, SENNIT_FETCH_AND},
      {MPI_BOR, SENNIT_FETCH_OR},
      {MPI_BXOR, SENNIT_FETCH_XOR},
      {MPI_LAND, SENNIT_FETCH_LOGICAL_AND},
      {MPI_LOR, SENNIT_FETCH_LOGICAL_OR},
      {MPI_LXOR, SENNIT_FETCH_LOGICAL_XOR}};
  for (const auto& [theirs, ours] : all) {
    if (theirs == operation) return ours;
  }
  throw Failure{MPI_ERR_OP};
}

void update_at_target(Lock& lock, Access& access, Target& target, const Update& update, const Data& remote,
                      sennit_number number, std::size_t total) {
  std::array<std::uint64_t, SENNIT_UPDATE_BLOCKS> offsets;
  std::array<std::uint64_t, SENNIT_UPDATE_BLOCKS> sizes;
  sennit_update part{sizeof part, operator_for(update.operation), number, 0, offsets.data(), sizes.data()};
  const bool reads_only = update.operation == MPI_NO_OP;
  const Bytes packed = reads_only || update.operands.contiguous() ? nullptr : pack(update.operands);
  const char* operands = reads_only ? nullptr : packed ? packed.get() : update.operands.start();
  char* results = update.results.count == 0 ? nullptr : access.collect(update.results, total);
  Blocks there(remote);
  for (std::size_t done = 0; done < total;) {
    std::size_t size = 0;
    sennit_remote* region = nullptr;
    for (part.count = 0; part.count < offsets.size() && size < SENNIT_UPDATE_BYTES && done + size < total;
         ++part.count) {
      const iovec block = there.peek();
      const Place place = target.locate(reinterpret_cast<std::uintptr_t>(block.iov_base));
      if (part.count > 0 && place.remote != region) break;
      region = place.remote;
      offsets[part.count] = place.offset;
      sizes[part.count] =
          std::min({block.iov_len, place.room, SENNIT_UPDATE_BYTES - size, total - done - size});
      there.skip(sizes[part.count]);
      size += sizes[part.count];
    }
    part.operands = operands == nullptr ? nullptr : operands + done;
    part.expected = update.expected;
    part.results = results == nullptr ? nullptr : results + done;
    access.add_part(lock, [&](sennit_request* request) { return sennit_accumulate(region, &part, request); });
    done += size;
  }
}

/// `element` is what the data consists of, or MPI_BYTE if it is of several types.
void update_here(Lock& lock, Access& access, const Update& update, const Data& remote,
                 ompi_datatype_t* element, std::size_t total) {
  const std::size_t count = total / element->super.size;
  const std::size_t room = count * static_cast<std::size_t>(element->super.ub - element->super.lb);
  const Bytes storage = allocate(2 * room);
  const Data values(storage.get(), count, element);
  const Data operands(storage.get() + room, count, element);
  // In case they are the same memory as the results.
  if (update.operation != MPI_NO_OP) copy(lock, update.operands, operands);
  const Bytes expected = update.operation == nullptr ? allocate(total) : nullptr;
  if (expected) copy(lock, {update.expected, 1, element}, {expected.get(), total, MPI_BYTE});
  const auto move = [&](sennit_direction direction, const Data& data) {
    try {
      access.move(lock, direction, data, remote);
    } catch (...) {
      access.finish_parts(lock);
      throw;
    }
    access.finish_parts(lock);
  };
  move(SENNIT_READ, values);
  if (update.results.count > 0) copy(lock, values, update.results);
  if (update.operation == MPI_NO_OP || (expected && std::memcmp(expected.get(), values.address, total) != 0))
    return;
  if (expected || update.operation == MPI_REPLACE) return move(SENNIT_WRITE, operands);
  if (count > INT32_MAX) throw Failure{MPI_ERR_COUNT};
  const auto elements = static_cast<std::int32_t>(count);
  check(ompi_osc_base_sndrcv_op(operands.address, elements, element, values.address, elements, element,
                                update.operation));
  move(SENNIT_WRITE, values);
}

}  // namespace

void accumulate(Window& window, const Update& update, const Destination& destination,
                ompi_request_t** request) {
  Lock lock;
  Target& target = window.target_for_access(lock, destination.rank);
  const auto access = std::make_shared<Access>(window, target, request);
  const Data remote = data_at(target, destination);
  std::size_t total = remote.size();
  if (update.operation != MPI_NO_OP) total = std::min(total, update.operands.size());
  if (total == 0) return;
  if (update.results.count > 0 && update.results.size() < total) throw Failure{MPI_ERR_TRUNCATE};
  ompi_datatype_t* element = ompi_datatype_get_single_predefined_type_from_args(remote.type);
  const auto number = element == nullptr ? std::nullopt : number_for(element);
  if (number && !target.locate(reinterpret_cast<std::uintptr_t>(Blocks(remote).peek().iov_base)).on_device)
    return update_at_target(lock, *access, target, update, remote, *number, total);
  target.acquire(lock, offsetof(Words, update_lock), true);
  try {
    update_here(lock, *access, update, remote, element == nullptr ? MPI_BYTE : element, total);
  } catch (...) {
    target.release(lock, offsetof(Words, update_lock), true);
    throw;
  }
  target.release(lock, offsetof(Words, update_lock), true);
}

}  // namespace sennit::openmpi
