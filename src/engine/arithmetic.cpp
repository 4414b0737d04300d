#include "engine/arithmetic.hpp"

#include <array>
#include <atomic>
#include <complex>
#include <mutex>

#include "base/bytes.hpp"

namespace sennit::engine {
namespace {

template <typename Value>
constexpr bool is_complex = requires(Value value) {
  value.imag();
};

template <typename Value>
constexpr bool is_integer = !is_complex<Value> && !std::is_floating_point_v<Value>;

/// Gives the value that the target takes, if that is not its old one.
template <typename Value>
bool combine(Operator operation, Value& target, Value operand, Value compare) {
  const auto set = [&](auto value, bool condition = true) {
    if (condition) target = static_cast<Value>(value);
    return condition;
  };
  // Integers wrap around, whatever their sign.
  using Wide = std::conditional_t<is_integer<Value>, unsigned __int128, Value>;
  const Value zero{};
  switch (operation) {
    case Operator::sum:
      return set(static_cast<Wide>(target) + static_cast<Wide>(operand));
    case Operator::product:
      return set(static_cast<Wide>(target) * static_cast<Wide>(operand));
    case Operator::logical_or:
      return set(target != zero || operand != zero);
    case Operator::logical_and:
      return set(target != zero && operand != zero);
    case Operator::logical_xor:
      return set((target != zero) != (operand != zero));
    case Operator::write:
      return set(operand);
    case Operator::swap_if_equal:
      return set(operand, compare == target);
    case Operator::swap_if_not_equal:
      return set(operand, compare != target);
    default:
      break;
  }
  if constexpr (!is_complex<Value>) {
    switch (operation) {
      case Operator::min:
        return set(operand, operand < target);
      case Operator::max:
        return set(operand, operand > target);
      case Operator::swap_if_at_most:
        return set(operand, compare <= target);
      case Operator::swap_if_less:
        return set(operand, compare < target);
      case Operator::swap_if_at_least:
        return set(operand, compare >= target);
      case Operator::swap_if_greater:
        return set(operand, compare > target);
      default:
        break;
    }
  }
  if constexpr (is_integer<Value>) {
    switch (operation) {
      case Operator::bit_or:
        return set(target | operand);
      case Operator::bit_and:
        return set(target & operand);
      case Operator::bit_xor:
        return set(target ^ operand);
      case Operator::masked_swap:
        return set((operand & compare) | (target & ~compare));
      default:
        break;
    }
  }
  return false;
}

/// Works on bytes, so that the loops below exist once for each size and not for each type.
using Combiner = bool (*)(Operator, std::byte* value, const std::byte* operand, const std::byte* compare);

template <typename Value>
bool combine_bytes(Operator operation, std::byte* value, const std::byte* operand, const std::byte* compare) {
  auto target = load<Value>(value);
  if (!combine(operation, target, load<Value>(operand), load<Value>(compare))) return false;
  store(value, target);
  return true;
}

template <typename Value>
void combine_all(Operator operation, std::byte* target, std::size_t count, const std::byte* operands,
                 const std::byte* compare) {
  const auto run = [=](auto known) {
    for (std::size_t at = 0; at < count * sizeof(Value); at += sizeof(Value)) {
      auto value = load<Value>(target + at);
      if (combine(known, value, load<Value>(operands + at),
                  compares(known) ? load<Value>(compare + at) : Value{}))
        store(target + at, value);
    }
  };
  // Sums are most of the use, and their own loop takes vectors.
  operation == Operator::sum ? run(std::integral_constant<Operator, Operator::sum>()) : run(operation);
}

struct Kind {
  std::size_t size;
  bool integer;
  bool ordered;
  Combiner combine;
  decltype(&engine::combine_all<char>) combine_all;
};

template <typename... Values>
constexpr std::array<Kind, sizeof...(Values)> kinds_of{Kind{
    sizeof(Values), is_integer<Values>, !is_complex<Values>, combine_bytes<Values>, combine_all<Values>}...};

constexpr auto kinds =
    kinds_of<std::int8_t, std::uint8_t, std::int16_t, std::uint16_t, std::int32_t, std::uint32_t,
             std::int64_t, std::uint64_t, float, double, std::complex<float>, std::complex<double>,
             long double, std::complex<long double>, __int128, unsigned __int128>;

using Element = std::array<std::byte, sizeof(std::complex<long double>)>;

struct Update {
  Operator operation;
  const Kind& kind;
  std::byte* target;
  const std::byte* operand;
  const std::byte* compare;
  Element old{};

  template <typename Word>
  void by_instruction() {
    const std::atomic_ref<Word> word(*reinterpret_cast<Word*>(target));
    Word seen = word.load();
    for (Word value = seen; kind.combine(operation, reinterpret_cast<std::byte*>(&value), operand, compare) &&
                            !word.compare_exchange_weak(seen, value);) {
      value = seen;
    }
    store(old.data(), seen);
  }

  void under_lock() {
    static std::array<std::mutex, 16> stripes;
    const std::lock_guard lock(
        stripes[reinterpret_cast<std::uintptr_t>(target) / cache_line % stripes.size()]);
    std::memcpy(old.data(), target, kind.size);
    kind.combine(operation, target, operand, compare);
  }

  void run() {
    switch (reinterpret_cast<std::uintptr_t>(target) % kind.size == 0 ? kind.size : 0) {
      case 1:
        return by_instruction<std::uint8_t>();
      case 2:
        return by_instruction<std::uint16_t>();
      case 4:
        return by_instruction<std::uint32_t>();
      case 8:
        return by_instruction<std::uint64_t>();
      default:
        return under_lock();
    }
  }
};

}  // namespace

std::size_t size_of(Datatype datatype) {
  const auto index = static_cast<std::size_t>(datatype);
  return index < kinds.size() ? kinds[index].size : 0;
}

std::size_t whole_elements(std::span<const wire::Block> blocks, Datatype datatype) {
  std::size_t total = 0;
  for (const wire::Block& block : blocks) {
    if (block.size % size_of(datatype) != 0 || __builtin_add_overflow(total, block.size, &total))
      return SIZE_MAX;
  }
  return total;
}

bool defined(Operator operation, Datatype datatype) {
  if (size_of(datatype) == 0 || operation > Operator::masked_swap) return false;
  const Kind& kind = kinds[static_cast<std::size_t>(datatype)];
  switch (operation) {
    case Operator::bit_or:
    case Operator::bit_and:
    case Operator::bit_xor:
    case Operator::masked_swap:
      return kind.integer;
    case Operator::min:
    case Operator::max:
      return kind.ordered;
    default:
      return operation < Operator::swap_if_at_most || kind.ordered;
  }
}

void apply(Operator operation, Datatype datatype, std::byte* target, std::size_t count,
           const std::byte* operands, const std::byte* compare, std::byte* old) {
  static constexpr Element absent{};
  const Kind& kind = kinds[static_cast<std::size_t>(datatype)];
  for (std::size_t at = 0; at < count * kind.size; at += kind.size) {
    Update update{operation, kind, target + at, operation == Operator::read ? absent.data() : operands + at,
                  compares(operation) ? compare + at : absent.data()};
    update.run();
    if (old != nullptr) std::memcpy(old + at, update.old.data(), kind.size);
  }
}

void apply_alone(Operator operation, Datatype datatype, std::byte* target, std::size_t count,
                 const std::byte* operands, const std::byte* compare, std::byte* old) {
  const Kind& kind = kinds[static_cast<std::size_t>(datatype)];
  if (old != nullptr) copy_bytes(old, target, count * kind.size);
  if (operation == Operator::write) return copy_bytes(target, operands, count * kind.size);
  if (operation != Operator::read) kind.combine_all(operation, target, count, operands, compare);
}

}  // namespace sennit::engine
