// Atomics, against the definitions of fi_atomic(3).
#include <complex>
#include <cstring>
#include <thread>

#include "frontends/libfabric/fixture.hpp"

namespace sennit::test {
namespace {

using Atomics = Pair;
ON_EACH_LINK(Atomics);

template <typename Number>
constexpr bool is_complex = requires(Number number) {
  number.imag();
};
template <typename Number>
constexpr bool has_bits = requires(Number number) {
  ~number;
};

/// What fi_atomic(3) says that the target becomes; nothing if the type has no such operation.
template <typename Number>
std::optional<Number> outcome(fi_op op, Number target, Number operand, Number compare) {
  const auto swapped = [&](bool swap) { return swap ? operand : target; };
  const bool left = target != Number{};
  const bool right = operand != Number{};
  if (op == FI_SUM) return target + operand;
  if (op == FI_PROD) return target * operand;
  if (op == FI_LOR) return Number(left || right);
  if (op == FI_LAND) return Number(left && right);
  if (op == FI_LXOR) return Number(left != right);
  if (op == FI_ATOMIC_READ) return target;
  if (op == FI_ATOMIC_WRITE) return operand;
  if (op == FI_CSWAP) return swapped(compare == target);
  if (op == FI_CSWAP_NE) return swapped(compare != target);
  if constexpr (!is_complex<Number>) {
    if (op == FI_MIN) return swapped(operand < target);
    if (op == FI_MAX) return swapped(operand > target);
    if (op == FI_CSWAP_LE) return swapped(compare <= target);
    if (op == FI_CSWAP_LT) return swapped(compare < target);
    if (op == FI_CSWAP_GE) return swapped(compare >= target);
    if (op == FI_CSWAP_GT) return swapped(compare > target);
  }
  if constexpr (has_bits<Number>) {
    if (op == FI_BOR) return target | operand;
    if (op == FI_BAND) return target & operand;
    if (op == FI_BXOR) return target ^ operand;
    if (op == FI_MSWAP) return (operand & compare) | (target & ~compare);
  }
  return std::nullopt;
}

/// A datatype with its C++ type erased, so that the test is compiled once.
struct Datatype {
  fi_datatype code;
  std::size_t size;
  void (*make)(int value, char* to);
  bool (*apply)(fi_op op, char* target, const char* operand, const char* compare);
  bool (*equal)(const char* left, const char* right);
};

template <typename Number>
Datatype datatype(fi_datatype code) {
  static constexpr auto at = [](const char* bytes) {
    Number number;
    std::memcpy(&number, bytes, sizeof number);
    return number;
  };
  return {code, sizeof(Number),
          [](int value, char* to) {
            auto number = static_cast<Number>(value);
            if constexpr (is_complex<Number>) number.imag(value % 2);
            std::memcpy(to, &number, sizeof number);
          },
          [](fi_op op, char* target, const char* operand, const char* compare) {
            const std::optional<Number> result = outcome(op, at(target), at(operand), at(compare));
            if (result) std::memcpy(target, &*result, sizeof(Number));
            return result.has_value();
          },
          [](const char* left, const char* right) { return at(left) == at(right); }};
}

TEST_P(Atomics, EveryAtomicTypeAndOperationGivesTheDefinedResult) {
  open();
  const std::array types{datatype<std::int8_t>(FI_INT8),
                         datatype<std::uint8_t>(FI_UINT8),
                         datatype<std::int16_t>(FI_INT16),
                         datatype<std::uint16_t>(FI_UINT16),
                         datatype<std::int32_t>(FI_INT32),
                         datatype<std::uint32_t>(FI_UINT32),
                         datatype<std::int64_t>(FI_INT64),
                         datatype<std::uint64_t>(FI_UINT64),
                         datatype<__int128>(FI_INT128),
                         datatype<unsigned __int128>(FI_UINT128),
                         datatype<float>(FI_FLOAT),
                         datatype<double>(FI_DOUBLE),
                         datatype<long double>(FI_LONG_DOUBLE),
                         datatype<std::complex<float>>(FI_FLOAT_COMPLEX),
                         datatype<std::complex<double>>(FI_DOUBLE_COMPLEX),
                         datatype<std::complex<long double>>(FI_LONG_DOUBLE_COMPLEX)};
  // Target, operand and comparand: zeros, signs, and each of less, equal and greater.
  constexpr std::array<std::array<int, 3>, 7> values{
      {{0, 0, 0}, {0, 5, 1}, {6, 0, 6}, {-3, 7, 2}, {9, -2, 4}, {11, 3, -1}, {5, 12, 5}}};
  constexpr std::size_t count = values.size();
  fid_ep* from = a->endpoint.get();
  enum Family { base, fetch, compare };
  for (const Datatype& type : types) {
    Region region(*b, count * type.size, key);
    for (int code = FI_MIN; code <= FI_MSWAP; ++code) {
      for (const Family family : {base, fetch, compare}) {
        const auto op = static_cast<fi_op>(code);
        SCOPED_TRACE(testing::Message()
                     << "datatype " << type.code << ", op " << op << ", family " << family);
        std::array<std::string, 3> given;
        for (std::size_t role = 0; role < given.size(); ++role) {
          given[role].resize(region.bytes.size());
          for (std::size_t i = 0; i < count; ++i) type.make(values[i][role], &given[role][i * type.size]);
        }
        const char* operand = op == FI_ATOMIC_READ ? nullptr : given[1].data();
        given[0].copy(region.bytes.data(), given[0].size());
        std::string expected = given[0];
        std::string result(expected.size(), '-');
        bool defined = (family == compare) == (op >= FI_CSWAP) && (family != base || op != FI_ATOMIC_READ);
        for (std::size_t at = 0; at < expected.size(); at += type.size) {
          defined = type.apply(op, &expected[at], &given[1][at], &given[2][at]) && defined;
        }
        std::size_t most = 0;
        const auto valid = std::array{fi_atomicvalid, fi_fetch_atomicvalid, fi_compare_atomicvalid}[family];
        ASSERT_EQ(valid(from, type.code, op, &most), defined ? 0 : -FI_EOPNOTSUPP);
        fi_atomic_attr attr{};
        const std::uint64_t flags = std::array{0ULL, FI_FETCH_ATOMIC, FI_COMPARE_ATOMIC}[family];
        ASSERT_EQ(fi_query_atomic(a->domain.get(), type.code, op, &attr, flags) == 0, defined);
        if (!defined) continue;
        EXPECT_EQ(attr.size, type.size);
        ASSERT_GE(most, count);

        a->post([&] {
          if (family == base)
            return fi_atomic(from, operand, count, nullptr, to_b, 0, key, type.code, op, nullptr);
          if (family == fetch) {
            return fi_fetch_atomic(from, operand, count, nullptr, result.data(), nullptr, to_b, 0, key,
                                   type.code, op, nullptr);
          }
          return fi_compare_atomic(from, operand, count, nullptr, given[2].data(), nullptr, result.data(),
                                   nullptr, to_b, 0, key, type.code, op, nullptr);
        });
        ASSERT_EQ(a->next().flags & ~FI_COMPLETION, FI_ATOMIC | (family == base ? FI_WRITE : FI_READ));
        catch_up();
        for (std::size_t at = 0; at < expected.size(); at += type.size) {
          ASSERT_TRUE(type.equal(&region.bytes[at], &expected[at])) << at / type.size;
          ASSERT_TRUE(family == base || type.equal(&result[at], &given[0][at])) << at / type.size;
        }
      }
    }
  }
}

TEST_P(Atomics, AnAtomicTakesItsAdvertisedCountInSegmentsAndNoMore) {
  options.caps |= FI_RMA_EVENT;
  options.counted = FI_REMOTE_WRITE;
  open();
  fid_ep* from = a->endpoint.get();
  std::size_t most = 0;
  check(fi_compare_atomicvalid(from, FI_UINT8, FI_CSWAP, &most), "fi_compare_atomicvalid");
  const Region region(*b, most + 1, key);
  std::string operand = pattern(most + 1);
  const std::string dots(most + 1, '.');
  std::string result(most + 1, '-');
  const std::array<fi_ioc, 2> operands{{{&operand[0], 1}, {&operand[1], most - 1}}};
  const std::array<fi_ioc, 1> compares{{{const_cast<char*>(dots.data()), most}}};
  std::array<fi_ioc, 2> results{{{&result[0], most - 2}, {&result[most - 2], 2}}};
  a->post([&] {
    return fi_compare_atomicv(from, operands.data(), nullptr, 2, compares.data(), nullptr, 1, results.data(),
                              nullptr, 2, to_b, 0, key, FI_UINT8, FI_CSWAP, nullptr);
  });
  a->complete();
  EXPECT_TRUE(region.bytes == operand.substr(0, most) + ".");
  EXPECT_TRUE(result == dots.substr(1) + "-");
  EXPECT_EQ(fi_compare_atomic(from, operand.data(), most + 1, nullptr, dots.data(), nullptr, result.data(),
                              nullptr, to_b, 0, key, FI_UINT8, FI_CSWAP, nullptr),
            -FI_EMSGSIZE);
  EXPECT_EQ(fi_atomic(from, operand.data(), 1, nullptr, to_b, 0, key, FI_FLOAT, FI_BOR, nullptr),
            -FI_EOPNOTSUPP);

  a->post([&] { return fi_inject_atomic(from, "!", 1, to_b, most, key, FI_UINT8, FI_ATOMIC_WRITE); });
  b->until([&] { return fi_cntr_read(b->counter.get()) == 1; }, "waiting for an injected atomic");
  EXPECT_EQ(region.bytes.back(), '!');
}

TEST(SharedWord, StaysAtomicAcrossLinksAndThreads) {
  constexpr std::uint64_t rounds = 1000;
  // Each target has its own domain and progress thread, so nothing but the word is shared.
  alignas(16) std::array<unsigned __int128, 2> words{};
  std::deque<Node> nodes;
  std::vector<Owned<fid_mr>> regions;
  for (const char* links : {"shm", "tcp"}) {
    Node& target = nodes.emplace_back(Options{.links = links, .progress = FI_PROGRESS_AUTO});
    fid_mr* region = nullptr;
    check(fi_mr_reg(target.domain.get(), &words, sizeof words, remote_access, 0, key, 0, &region, nullptr),
          "fi_mr_reg");
    regions.emplace_back(region);
    target.detach();
    nodes.emplace_back(Options{.links = links}).detach();
  }
  const auto add = [](Node& node, const Node& target) {
    const fi_addr_t to = node.insert(target);
    const unsigned __int128 one = 1;
    for (std::uint64_t i = 0; i < 2 * rounds; ++i) {
      node.post([&] {
        return fi_atomic(node.endpoint.get(), &one, 1, nullptr, to, i % 2 * sizeof one, key,
                         i % 2 == 0 ? FI_UINT64 : FI_UINT128, FI_SUM, nullptr);
      });
    }
    node.complete(2 * rounds);
  };
  std::thread other(add, std::ref(nodes[1]), std::cref(nodes[0]));
  add(nodes[3], nodes[2]);
  other.join();
  regions.clear();
  EXPECT_TRUE(words[0] == 2 * rounds && words[1] == 2 * rounds);
}

}  // namespace
}  // namespace sennit::test
