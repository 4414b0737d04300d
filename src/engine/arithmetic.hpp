// What an atomic does to memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "wire/frames.hpp"

namespace sennit::engine {

// The values of both enumerations travel on the wire, so they never change.

enum class Datatype : std::uint8_t {
  int8,
  uint8,
  int16,
  uint16,
  int32,
  uint32,
  int64,
  uint64,
  float32,
  float64,
  complex64,
  complex128,
  long_double,
  long_double_complex,
  int128,
  uint128,
};

enum class Operator : std::uint8_t {
  min,
  max,
  sum,
  product,
  logical_or,
  logical_and,
  bit_or,
  bit_and,
  logical_xor,
  bit_xor,
  read,
  write,
  // These store the operand if "compare OP target" holds.
  swap_if_equal,
  swap_if_not_equal,
  swap_if_at_most,
  swap_if_less,
  swap_if_at_least,
  swap_if_greater,
  /// Takes the operand's bits where `compare` has ones.
  masked_swap,
};

constexpr bool compares(Operator operation) { return operation >= Operator::swap_if_equal; }

/// The bytes of operands, and of values to compare with, that an atomic on `size` bytes carries.
constexpr std::size_t operand_size(Operator operation, std::size_t size) {
  return operation == Operator::read ? 0 : size;
}
constexpr std::size_t compare_size(Operator operation, std::size_t size) {
  return compares(operation) ? size : 0;
}
/// The blocks' total; SIZE_MAX unless each holds whole elements.
std::size_t whole_elements(std::span<const wire::Block> blocks, Datatype datatype);

/// 0 if there is no such type.
std::size_t size_of(Datatype datatype);
/// Complex numbers have no order, and only integers have bits.
bool defined(Operator operation, Datatype datatype);

/// Updates `count` elements, each atomically with respect to every other call in this process. Aligned
/// elements of up to 8 bytes are also atomic with respect to the processor's own atomic instructions.
/// `operands` and `compare` are read only if the operation has them; `old` may be null.
void apply(Operator operation, Datatype datatype, std::byte* target, std::size_t count,
           const std::byte* operands, const std::byte* compare, std::byte* old);
/// The same for memory that nothing else updates meanwhile, which is many times as fast.
void apply_alone(Operator operation, Datatype datatype, std::byte* target, std::size_t count,
                 const std::byte* operands, const std::byte* compare, std::byte* old);

}  // namespace sennit::engine
