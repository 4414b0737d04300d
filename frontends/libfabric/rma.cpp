// The calls of FI_RMA.
#include "libfabric/endpoint.hpp"

namespace sennit::provider {
namespace {

constexpr std::uint64_t read_kind = FI_RMA | FI_READ;
constexpr std::uint64_t write_kind = FI_RMA | FI_WRITE;

ssize_t post(fid_ep* handle, const fi_msg_rma& call, Manner manner) {
  const bool writes = (manner.cookie & FI_WRITE) != 0;
  if (!writes) manner.options &= ~(engine::option::inject | engine::option::has_data);
  engine::Request request{
      .context = call.context, .cookie = manner.cookie, .data = call.data, .options = manner.options};
  if (!describe_buffers(request, call.msg_iov, call.iov_count) || call.rma_iov_count > limit::segments)
    return -FI_EINVAL;
  request.placement =
      static_cast<const memory::Placement*>(Endpoint::of(handle).first_descriptor(call.desc, call.iov_count));
  // The remote segments may have more room than is used.
  std::array<engine::Block, limit::segments> room;  // NOLINT(cppcoreguidelines-pro-type-member-init)
  std::size_t left = request.size;
  for (std::size_t i = 0; i < call.rma_iov_count; ++i) {
    room[i] = {call.rma_iov[i].key, call.rma_iov[i].addr, std::min(left, call.rma_iov[i].len)};
    left -= room[i].size;
  }
  const auto blocks = std::span(room).first(call.rma_iov_count);
  return Endpoint::of(handle).transmit(request, call.addr, [&](engine::Engine& engine) {
    return engine.access().transfer(writes ? engine::Direction::write : engine::Direction::read, request,
                                    blocks);
  });
}

ssize_t post_range(fid_ep* handle, const iovec* segments, void** descriptors, std::size_t count,
                   fi_addr_t peer, std::uint64_t address, std::uint64_t key, void* context,
                   std::uint64_t data, Manner manner) {
  const fi_rma_iov range{address, SIZE_MAX, key};
  return post(handle, {segments, descriptors, count, peer, &range, 1, context, data}, manner);
}

template <std::uint64_t kind>
ssize_t post_segments(fid_ep* handle, const iovec* segments, void** descriptors, std::size_t count,
                      fi_addr_t peer, std::uint64_t address, std::uint64_t key, void* context) {
  return post_range(handle, segments, descriptors, count, peer, address, key, context, 0,
                    Endpoint::of(handle).transmit_manner(kind));
}

template <std::uint64_t kind, typename Pointer>
ssize_t post_buffer(fid_ep* handle, Pointer buffer, std::size_t size, void* descriptor, fi_addr_t peer,
                    std::uint64_t address, std::uint64_t key, void* context) {
  const iovec segment{const_cast<void*>(buffer), size};
  return post_segments<kind>(handle, &segment, &descriptor, 1, peer, address, key, context);
}

template <std::uint64_t kind>
ssize_t post_message(fid_ep* handle, const fi_msg_rma* call, std::uint64_t flags) {
  return post(handle, *call, Endpoint::of(handle).transmit_manner(kind, flags));
}

Manner with_data(Manner manner) { return {manner.options | engine::option::has_data, manner.cookie}; }

}  // namespace

fi_ops_rma rma_operations{
    .size = sizeof(fi_ops_rma),
    .read = post_buffer<read_kind>,
    .readv = post_segments<read_kind>,
    .readmsg = post_message<read_kind>,
    .write = post_buffer<write_kind>,
    .writev = post_segments<write_kind>,
    .writemsg = post_message<write_kind>,
    .inject =
        [](fid_ep* handle, const void* buffer, std::size_t size, fi_addr_t peer, std::uint64_t address,
           std::uint64_t key) {
          const iovec segment{const_cast<void*>(buffer), size};
          return post_range(handle, &segment, nullptr, 1, peer, address, key, nullptr, 0,
                            Endpoint::of(handle).inject_manner(write_kind));
        },
    .writedata =
        [](fid_ep* handle, const void* buffer, std::size_t size, void* descriptor, std::uint64_t data,
           fi_addr_t peer, std::uint64_t address, std::uint64_t key, void* context) {
          const iovec segment{const_cast<void*>(buffer), size};
          return post_range(handle, &segment, &descriptor, 1, peer, address, key, context, data,
                            with_data(Endpoint::of(handle).transmit_manner(write_kind)));
        },
    .injectdata =
        [](fid_ep* handle, const void* buffer, std::size_t size, std::uint64_t data, fi_addr_t peer,
           std::uint64_t address, std::uint64_t key) {
          const iovec segment{const_cast<void*>(buffer), size};
          return post_range(handle, &segment, nullptr, 1, peer, address, key, nullptr, data,
                            with_data(Endpoint::of(handle).inject_manner(write_kind)));
        },
};

}  // namespace sennit::provider
