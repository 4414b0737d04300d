// The calls of FI_MSG and FI_TAGGED.
#include "libfabric/endpoint.hpp"

namespace sennit::provider {
namespace {

using engine::Engine;
using engine::Request;
using engine::Space;
namespace option = engine::option;

constexpr std::uint64_t kind_of(Space space) { return space == Space::tagged ? FI_TAGGED : FI_MSG; }

struct Message {
  const iovec* segments;
  std::size_t count;
  void* descriptor;
  fi_addr_t address;
  void* context = nullptr;
  std::uint64_t tag = 0;
  std::uint64_t ignore = 0;
  std::uint64_t data = 0;

  [[nodiscard]] Request request(Space space, Manner manner) const {
    return {.context = context,
            .cookie = manner.cookie,
            .tag = tag,
            .ignore = ignore,
            .data = data,
            .options = manner.options,
            .space = space,
            .placement = static_cast<const memory::Placement*>(descriptor)};
  }
};

[[gnu::always_inline]] inline ssize_t send(Endpoint& endpoint, Space space, const Message& message,
                                           Manner manner) {
  Request request = message.request(space, manner);
  if (!describe_buffers(request, message.segments, message.count)) return -FI_EINVAL;
  return endpoint.transmit(request, message.address,
                           [&](Engine& engine) { return engine.sender().send(request); });
}

[[gnu::always_inline]] inline ssize_t receive(Endpoint& endpoint, Space space, const Message& message,
                                              Manner manner) {
  Request request = message.request(space, manner);
  if (!describe_buffers(request, message.segments, message.count)) return -FI_EINVAL;
  if ((manner.options & option::multiple) != 0 && message.count != 1) return -FI_EINVAL;
  return endpoint.receive(request, message.address,
                          [&](Engine& engine) { return engine.receiver().receive(request); });
}

ssize_t probe(Endpoint& endpoint, const Message& message, std::uint64_t flags) {
  const bool peeks = (flags & FI_PEEK) != 0;
  Manner manner = endpoint.receive_manner(FI_TAGGED | FI_RECV, flags | (peeks ? FI_COMPLETION : 0));
  if (peeks || (flags & FI_DISCARD) != 0) manner.cookie |= cookie::uncounted;
  manner.options =
      ((flags & FI_CLAIM) != 0 ? option::claim : 0) | ((flags & FI_DISCARD) != 0 ? option::discard : 0);
  Request request = message.request(Space::tagged, manner);
  if (!describe_buffers(request, message.segments, message.count)) return -FI_EINVAL;
  // The context alone names a claimed message; Open MPI passes the address 0 with it.
  return endpoint.receive(request, peeks ? message.address : FI_ADDR_UNSPEC, [&](Engine& engine) {
    if (!peeks) return engine.receiver().receive_claimed(request, request.context);
    endpoint.worker().progress();
    return engine.receiver().peek(request);
  });
}

// The calls of the two tables differ only in the tag, which the untagged ones leave out of these packs.

template <Space space, typename... Tag>
struct Sends {
  static constexpr std::uint64_t kind = kind_of(space) | FI_SEND;

  static ssize_t segments(fid_ep* handle, const iovec* segments, void** descriptors, std::size_t count,
                          fi_addr_t destination, Tag... tag, void* context) {
    Endpoint& endpoint = Endpoint::of(handle);
    return send(
        endpoint, space,
        {segments, count, endpoint.first_descriptor(descriptors, count), destination, context, tag...},
        endpoint.transmit_manner(kind));
  }

  [[gnu::flatten]] static ssize_t buffer(fid_ep* handle, const void* buffer, std::size_t size,
                                         void* descriptor, fi_addr_t destination, Tag... tag, void* context) {
    return one(handle, buffer, size, {.descriptor = descriptor, .address = destination, .context = context},
               Endpoint::of(handle).transmit_manner(kind), tag...);
  }

  [[gnu::flatten]] static ssize_t with_data(fid_ep* handle, const void* buffer, std::size_t size,
                                            void* descriptor, std::uint64_t data, fi_addr_t destination,
                                            Tag... tag, void* context) {
    Manner manner = Endpoint::of(handle).transmit_manner(kind);
    manner.options |= option::has_data;
    return one(handle, buffer, size,
               {.descriptor = descriptor, .address = destination, .context = context, .data = data}, manner,
               tag...);
  }

  [[gnu::flatten]] static ssize_t inject(fid_ep* handle, const void* buffer, std::size_t size,
                                         fi_addr_t destination, Tag... tag) {
    return one(handle, buffer, size, {.address = destination}, Endpoint::of(handle).inject_manner(kind),
               tag...);
  }

  [[gnu::flatten]] static ssize_t inject_with_data(fid_ep* handle, const void* buffer, std::size_t size,
                                                   std::uint64_t data, fi_addr_t destination, Tag... tag) {
    Manner manner = Endpoint::of(handle).inject_manner(kind);
    manner.options |= option::has_data;
    return one(handle, buffer, size, {.address = destination, .data = data}, manner, tag...);
  }

  [[gnu::always_inline]] static ssize_t one(fid_ep* handle, const void* buffer, std::size_t size,
                                            Message message, Manner manner, std::uint64_t tag = 0) {
    const iovec segment{const_cast<void*>(buffer), size};
    message.segments = &segment;
    message.count = 1;
    message.tag = tag;
    return send(Endpoint::of(handle), space, message, manner);
  }
};

template <Space space, typename... TagAndIgnore>
struct Receives {
  static constexpr std::uint64_t kind = kind_of(space) | FI_RECV;

  [[gnu::always_inline]] static inline ssize_t segments(fid_ep* handle, const iovec* segments,
                                                        void** descriptors, std::size_t count,
                                                        fi_addr_t source, TagAndIgnore... match,
                                                        void* context) {
    Endpoint& endpoint = Endpoint::of(handle);
    return receive(
        endpoint, space,
        {segments, count, endpoint.first_descriptor(descriptors, count), source, context, match...},
        endpoint.receive_manner(kind));
  }

  [[gnu::flatten]] static ssize_t buffer(fid_ep* handle, void* buffer, std::size_t size, void* descriptor,
                                         fi_addr_t source, TagAndIgnore... match, void* context) {
    const iovec segment{buffer, size};
    return segments(handle, &segment, &descriptor, 1, source, match..., context);
  }
};

using UntaggedSends = Sends<Space::untagged>;
using TaggedSends = Sends<Space::tagged, std::uint64_t>;
using UntaggedReceives = Receives<Space::untagged>;
using TaggedReceives = Receives<Space::tagged, std::uint64_t, std::uint64_t>;

}  // namespace

fi_ops_msg message_operations{
    .size = sizeof(fi_ops_msg),
    .recv = UntaggedReceives::buffer,
    .recvv = UntaggedReceives::segments,
    .recvmsg = [](fid_ep* handle, const fi_msg* call, std::uint64_t flags) -> ssize_t {
      if ((flags & (FI_PEEK | FI_CLAIM | FI_DISCARD)) != 0) return -FI_EBADFLAGS;
      Endpoint& endpoint = Endpoint::of(handle);
      return receive(endpoint, Space::untagged,
                     {call->msg_iov, call->iov_count, endpoint.first_descriptor(call->desc, call->iov_count),
                      call->addr, call->context},
                     endpoint.receive_manner(UntaggedReceives::kind, flags));
    },
    .send = UntaggedSends::buffer,
    .sendv = UntaggedSends::segments,
    .sendmsg =
        [](fid_ep* handle, const fi_msg* call, std::uint64_t flags) {
          Endpoint& endpoint = Endpoint::of(handle);
          return send(endpoint, Space::untagged,
                      {call->msg_iov, call->iov_count, endpoint.first_descriptor(call->desc, call->iov_count),
                       call->addr, call->context, 0, 0, call->data},
                      endpoint.transmit_manner(UntaggedSends::kind, flags));
        },
    .inject = UntaggedSends::inject,
    .senddata = UntaggedSends::with_data,
    .injectdata = UntaggedSends::inject_with_data,
};

fi_ops_tagged tagged_operations{
    .size = sizeof(fi_ops_tagged),
    .recv = TaggedReceives::buffer,
    .recvv = TaggedReceives::segments,
    .recvmsg = [](fid_ep* handle, const fi_msg_tagged* call, std::uint64_t flags) -> ssize_t {
      Endpoint& endpoint = Endpoint::of(handle);
      const Message message{
          call->msg_iov, call->iov_count, endpoint.first_descriptor(call->desc, call->iov_count),
          call->addr,    call->context,   call->tag,
          call->ignore};
      if ((flags & (FI_PEEK | FI_CLAIM)) != 0) return probe(endpoint, message, flags);
      if ((flags & (FI_DISCARD | FI_MULTI_RECV)) != 0) return -FI_EBADFLAGS;
      return receive(endpoint, Space::tagged, message, endpoint.receive_manner(TaggedReceives::kind, flags));
    },
    .send = TaggedSends::buffer,
    .sendv = TaggedSends::segments,
    .sendmsg =
        [](fid_ep* handle, const fi_msg_tagged* call, std::uint64_t flags) {
          Endpoint& endpoint = Endpoint::of(handle);
          return send(endpoint, Space::tagged,
                      {call->msg_iov, call->iov_count, endpoint.first_descriptor(call->desc, call->iov_count),
                       call->addr, call->context, call->tag, 0, call->data},
                      endpoint.transmit_manner(TaggedSends::kind, flags));
        },
    .inject = TaggedSends::inject,
    .senddata = TaggedSends::with_data,
    .injectdata = TaggedSends::inject_with_data,
};

}  // namespace sennit::provider
