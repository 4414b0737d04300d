// The calls of FI_ATOMIC.
#include "libfabric/endpoint.hpp"

namespace sennit::provider {
namespace {

using engine::Datatype;
using engine::Operator;

static_assert(static_cast<int>(Datatype::long_double_complex) == FI_LONG_DOUBLE_COMPLEX &&
              static_cast<int>(Datatype::uint128) == FI_UINT128 &&
              static_cast<int>(Operator::read) == FI_ATOMIC_READ &&
              static_cast<int>(Operator::masked_swap) == FI_MSWAP);

enum class Family { base, fetch, compare };

constexpr std::uint64_t kind_of(Family family) {
  return FI_ATOMIC | (family == Family::base ? FI_WRITE : FI_READ);
}

/// 0 if the family has no such operation.
std::size_t element_size(Family family, fi_datatype datatype, fi_op op) {
  if (static_cast<unsigned>(datatype) > FI_UINT128 || static_cast<unsigned>(op) > FI_MSWAP) return 0;
  const auto operation = static_cast<Operator>(op);
  const bool valid = engine::defined(operation, static_cast<Datatype>(datatype)) &&
                     engine::compares(operation) == (family == Family::compare) &&
                     (operation != Operator::read || family == Family::fetch);
  return valid ? engine::size_of(static_cast<Datatype>(datatype)) : 0;
}

using Elements = std::span<const fi_ioc>;
using SegmentRoom = std::array<iovec, limit::segments>;

/// A count over the limit stays over it, and cannot overflow.
std::size_t bytes_in(std::size_t count, std::size_t size) {
  return std::min(count, limit::atomic_size + 1) * size;
}

memory::Segments to_segments(Elements elements, std::size_t size, SegmentRoom& room) {
  for (std::size_t i = 0; i < elements.size(); ++i)
    room[i] = {elements[i].addr, bytes_in(elements[i].count, size)};
  return std::span(room).first(elements.size());
}

ssize_t post(fid_ep* handle, Family family, const fi_msg_atomic& call, Elements compare, Elements result,
             Manner manner) {
  const std::size_t size = element_size(family, call.datatype, call.op);
  if (size == 0) return -FI_EOPNOTSUPP;
  const Elements operands = call.op == FI_ATOMIC_READ ? Elements() : Elements(call.msg_iov, call.iov_count);
  if (std::max({operands.size(), compare.size(), result.size(), call.rma_iov_count}) > limit::segments)
    return -FI_EINVAL;
  std::array<SegmentRoom, 3> rooms{};
  const engine::Atomic atomic{static_cast<Operator>(call.op), static_cast<Datatype>(call.datatype),
                              to_segments(compare, size, rooms[0]), to_segments(result, size, rooms[1])};
  engine::Request request{.segments = to_segments(operands, size, rooms[2]),
                          .context = call.context,
                          .cookie = manner.cookie,
                          .data = call.data,
                          .options = manner.options};
  // A fetch cannot outlive its endpoint, since it writes to the program's memory.
  if (family != Family::base) request.options &= ~engine::option::inject;
  request.size = memory::total_size(request.segments);

  std::size_t left = call.op == FI_ATOMIC_READ ? memory::total_size(atomic.result) : request.size;
  if (left > limit::atomic_size) return -FI_EMSGSIZE;
  std::array<engine::Block, limit::segments> blocks{};
  for (std::size_t i = 0; i < call.rma_iov_count; ++i) {
    blocks[i] = {call.rma_iov[i].key, call.rma_iov[i].addr,
                 std::min(left, bytes_in(call.rma_iov[i].count, size))};
    left -= blocks[i].size;
  }
  if (left > 0 && call.op != FI_ATOMIC_READ) return -FI_EINVAL;
  return Endpoint::of(handle).transmit(request, call.addr, [&](engine::Engine& engine) {
    return engine.access().atomic(request, std::span(blocks).first(call.rma_iov_count), atomic);
  });
}

struct Target {
  fi_addr_t peer;
  std::uint64_t address;
  std::uint64_t key;
  fi_datatype datatype;
  fi_op op;
  void* context;
};

ssize_t post_range(fid_ep* handle, Family family, Elements operands, Elements compare, Elements result,
                   const Target& target, bool inject = false) {
  const Endpoint& endpoint = Endpoint::of(handle);
  const fi_rma_ioc range{target.address, SIZE_MAX, target.key};
  return post(handle, family,
              {operands.data(), nullptr, operands.size(), target.peer, &range, 1, target.datatype, target.op,
               target.context},
              compare, result,
              inject ? endpoint.inject_manner(kind_of(family)) : endpoint.transmit_manner(kind_of(family)));
}

ssize_t post_message(fid_ep* handle, Family family, const fi_msg_atomic* call, Elements compare,
                     Elements result, std::uint64_t flags) {
  return post(handle, family, *call, compare, result,
              Endpoint::of(handle).transmit_manner(kind_of(family), flags));
}

std::array<fi_ioc, 1> one(const void* buffer, std::size_t count) {
  return {{{const_cast<void*>(buffer), count}}};
}

template <Family family>
int valid(fid_ep* /*endpoint*/, fi_datatype datatype, fi_op op, std::size_t* count) {
  const std::size_t size = element_size(family, datatype, op);
  if (size == 0) return -FI_EOPNOTSUPP;
  if (count != nullptr) *count = limit::atomic_size / size;
  return 0;
}

}  // namespace

int query_atomic(fid_domain* /*domain*/, fi_datatype datatype, fi_op operation, fi_atomic_attr* attributes,
                 std::uint64_t flags) {
  if ((flags & FI_TAGGED) != 0) return -FI_EOPNOTSUPP;
  if (flags != 0 && flags != FI_FETCH_ATOMIC && flags != FI_COMPARE_ATOMIC) return -FI_EBADFLAGS;
  const Family family = flags == 0                 ? Family::base
                        : flags == FI_FETCH_ATOMIC ? Family::fetch
                                                   : Family::compare;
  const std::size_t size = element_size(family, datatype, operation);
  if (size == 0) return -FI_EOPNOTSUPP;
  if (attributes != nullptr) *attributes = {limit::atomic_size / size, size};
  return 0;
}

// The last arguments of every call without a message struct are those of a Target, and `auto...` takes them.
fi_ops_atomic atomic_operations{
    .size = sizeof(fi_ops_atomic),
    .write =
        [](fid_ep* handle, const void* buffer, std::size_t count, void*, auto... target) {
          return post_range(handle, Family::base, one(buffer, count), {}, {}, {target...});
        },
    .writev =
        [](fid_ep* handle, const fi_ioc* operands, void**, std::size_t count, auto... target) {
          return post_range(handle, Family::base, {operands, count}, {}, {}, {target...});
        },
    .writemsg = [](fid_ep* handle, const fi_msg_atomic* call,
                   std::uint64_t flags) { return post_message(handle, Family::base, call, {}, {}, flags); },
    .inject =
        [](fid_ep* handle, const void* buffer, std::size_t count, auto... target) {
          return post_range(handle, Family::base, one(buffer, count), {}, {}, {target..., nullptr}, true);
        },
    .readwrite =
        [](fid_ep* handle, const void* buffer, std::size_t count, void*, void* result, void*,
           auto... target) {
          return post_range(handle, Family::fetch, one(buffer, count), {}, one(result, count), {target...});
        },
    .readwritev =
        [](fid_ep* handle, const fi_ioc* operands, void**, std::size_t count, fi_ioc* result, void**,
           std::size_t result_count, auto... target) {
          return post_range(handle, Family::fetch, {operands, count}, {}, {result, result_count},
                            {target...});
        },
    .readwritemsg =
        [](fid_ep* handle, const fi_msg_atomic* call, fi_ioc* result, void**, std::size_t result_count,
           std::uint64_t flags) {
          return post_message(handle, Family::fetch, call, {}, {result, result_count}, flags);
        },
    .compwrite =
        [](fid_ep* handle, const void* buffer, std::size_t count, void*, const void* compare, void*,
           void* result, void*, auto... target) {
          return post_range(handle, Family::compare, one(buffer, count), one(compare, count),
                            one(result, count), {target...});
        },
    .compwritev =
        [](fid_ep* handle, const fi_ioc* operands, void**, std::size_t count, const fi_ioc* compare, void**,
           std::size_t compare_count, fi_ioc* result, void**, std::size_t result_count, auto... target) {
          return post_range(handle, Family::compare, {operands, count}, {compare, compare_count},
                            {result, result_count}, {target...});
        },
    .compwritemsg =
        [](fid_ep* handle, const fi_msg_atomic* call, const fi_ioc* compare, void**,
           std::size_t compare_count, fi_ioc* result, void**, std::size_t result_count, std::uint64_t flags) {
          return post_message(handle, Family::compare, call, {compare, compare_count}, {result, result_count},
                              flags);
        },
    .writevalid = valid<Family::base>,
    .readwritevalid = valid<Family::fetch>,
    .compwritevalid = valid<Family::compare>,
};

}  // namespace sennit::provider
