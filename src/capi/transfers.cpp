// The calls that read, write and change a peer's regions.
#include "capi/requests.hpp"

using namespace sennit;
using namespace sennit::capi;

/// It holds its endpoint and its peer.
struct sennit_transfer {
  sennit_endpoint* endpoint;
  engine::Peer* peer;
  engine::Plan plan;
};

namespace {

engine::Direction direction_of(sennit_direction direction) {
  if (direction != SENNIT_READ && direction != SENNIT_WRITE)
    fail(Errc::invalid_argument, "{} is neither SENNIT_READ nor SENNIT_WRITE", int{direction});
  return direction == SENNIT_READ ? engine::Direction::read : engine::Direction::write;
}

engine::Operator operator_of(sennit_operator operation) {
  using enum engine::Operator;
  constexpr std::array operators{sum,     write,  swap_if_equal, read,        min,        max,        product,
                                 bit_and, bit_or, bit_xor,       logical_and, logical_or, logical_xor};
  if (static_cast<unsigned>(operation) >= operators.size())
    fail(Errc::invalid_argument, "{} is no sennit_operator", int{operation});
  return operators[operation];
}

engine::Numbers numbers_of(const sennit_numbers& numbers) {
  return {numbers.list, numbers.first, numbers.list != nullptr && numbers.stride == 0 ? 1 : numbers.stride};
}

engine::BlockList list_of(const sennit_blocks& blocks) {
  return {{static_cast<std::byte*>(blocks.local), blocks.local_size},
          &blocks.remote->region,
          blocks.count,
          numbers_of(blocks.local_offsets),
          numbers_of(blocks.remote_offsets),
          numbers_of(blocks.sizes)};
}

const sennit_remote& remote_of(const sennit_blocks* lists) {
  return given(understood(lists, "sennit_blocks").remote, "remote");
}

/// Most of the work is done outside the lock.
engine::Plan make_plan(sennit_direction direction, const sennit_blocks* lists, std::size_t count) {
  if (count == 0) fail(Errc::invalid_argument, "a transfer needs a list of blocks, if only an empty one");
  const sennit_remote& first = remote_of(lists);
  std::vector<engine::BlockList> all;
  all.reserve(count);
  for (std::size_t i = 0; i < count; ++i) {
    const auto* blocks = reinterpret_cast<const sennit_blocks*>(reinterpret_cast<const std::byte*>(lists) +
                                                                i * lists->struct_size);
    if (remote_of(blocks).peer != first.peer)
      fail(Errc::invalid_argument, "list {} is with another peer than list 0. Make a transfer for each peer.",
           i);
    all.push_back(list_of(*blocks));
  }
  const bool mapped = [&] {
    const runtime::Worker::Entry entry(first.endpoint->worker());
    return std::ranges::all_of(all,
                               [](const engine::BlockList& list) { return bool(list.region().mapping); });
  }();
  return {direction_of(direction), all, mapped};
}

/// Calls `start(request, notification)` under the lock.
template <typename Start>
sennit_status post_access(sennit_endpoint* endpoint, engine::Peer& peer, bool mappable,
                          const sennit_notice* notice, sennit_request* request, Start&& start) {
  return post(endpoint, request, Task::Kind::transfer, [&](Task& task) {
    engine::Notification notification;
    if (notice != nullptr) {
      engine::check_pointer(notice->bytes, notice->size);
      notification = {{static_cast<const std::byte*>(notice->bytes), notice->size}, notice->tag};
    }
    // A dead peer's memory is still there to be copied.
    if (mappable) endpoint->look_around();
    request->tag = request->value = 0;
    const std::uint32_t options =
        engine::option::unordered | ((request->flags & SENNIT_SERVED) != 0 ? engine::option::served : 0);
    accept(start(engine::Request{.peer = &peer, .context = request, .options = options, .id = &task.id},
                 notice == nullptr ? nullptr : &notification));
  });
}

sennit_status post_plan(sennit_endpoint* endpoint, engine::Peer& peer, engine::Plan& plan,
                        const sennit_notice* notice, sennit_request* request) {
  return post_access(endpoint, peer, plan.mappable, notice, request,
                     [&](const engine::Request& access, const engine::Notification* notification) {
                       return endpoint->engine().access().transfer(access, plan, notification);
                     });
}

[[gnu::noinline]] sennit_status move_slowly(sennit_direction direction, const sennit_blocks* lists,
                                            size_t count, const sennit_notice* notice,
                                            sennit_request* request) try {
  if (count != 1 || understood(lists, "sennit_blocks").count != 1) {
    engine::Plan plan = make_plan(direction, lists, count);
    return post_plan(lists->remote->endpoint, *lists->remote->peer, plan, notice, request);
  }
  const sennit_remote& remote = remote_of(lists);
  return post_access(remote.endpoint, *remote.peer, remote.region->mappable, notice, request,
                     [&](const engine::Request& access, const engine::Notification* notification) {
                       return remote.endpoint->engine().access().transfer(direction_of(direction), access,
                                                                          list_of(*lists), notification);
                     });
} catch (...) {
  return failed();
}

bool is_one_block(const sennit_blocks* blocks) {
  return blocks != nullptr && blocks->struct_size == sizeof *blocks && blocks->count == 1 &&
         blocks->remote != nullptr;
}

/// Under the lock, and for a mappable region after Core::look_around(). If false, it must be posted.
bool copy_at_once(sennit_direction direction, const sennit_blocks& blocks) {
  const sennit_endpoint& endpoint = *blocks.remote->endpoint;
  if (!endpoint.usual() && (endpoint.closed() || !engine::in_host_memory(blocks.local))) return false;
  engine::Peer& peer = blocks.remote->peer->actual();
  // Each of the two is compiled knowing its direction.
  return direction == SENNIT_READ
             ? engine::RemoteAccess::try_copy(peer, engine::Direction::read, list_of(blocks))
             : direction == SENNIT_WRITE &&
                   engine::RemoteAccess::try_copy(peer, engine::Direction::write, list_of(blocks));
}

bool move_at_once(sennit_direction direction, const sennit_blocks& blocks, sennit_request& request) {
  sennit_endpoint& endpoint = *blocks.remote->endpoint;
  const runtime::Worker::Post post(endpoint.worker());
  endpoint.look_around();
  return end_within_post(endpoint, request, Task::Kind::transfer, numbers_of(blocks.sizes)[0], 0,
                         [&] { return copy_at_once(direction, blocks); });
}

}  // namespace

[[gnu::flatten]] sennit_status sennit_move(sennit_direction direction, const sennit_blocks* lists,
                                           size_t count, const sennit_notice* notice,
                                           sennit_request* request) try {
  if (count == 1 && notice == nullptr && request != nullptr && is_one_block(lists) &&
      lists->remote->region->mappable && move_at_once(direction, *lists, *request)) {
    return SENNIT_OK;
  }
  return move_slowly(direction, lists, count, notice, request);
} catch (...) {
  return failed();
}

[[gnu::flatten]] sennit_status sennit_try_move(sennit_direction direction, const sennit_blocks* block) try {
  if (!is_one_block(block)) return SENNIT_AGAIN;
  const runtime::Worker::Post post(block->remote->endpoint->worker());
  if (block->remote->region->mappable) block->remote->endpoint->look_around();
  return copy_at_once(direction, *block) ? SENNIT_OK : SENNIT_AGAIN;
} catch (...) {
  return failed();
}

sennit_status sennit_prepare(sennit_direction direction, const sennit_blocks* lists, size_t count,
                             sennit_transfer** transfer) {
  return guarded([&] {
    given(transfer, "place for the transfer") = nullptr;
    auto* made = new sennit_transfer{nullptr, nullptr, make_plan(direction, lists, count)};
    made->endpoint = lists->remote->endpoint;
    made->peer = lists->remote->peer;
    sennit_peer_hold(made->endpoint, outer(made->peer));
    *transfer = made;
  });
}

sennit_status sennit_transfer_post(sennit_transfer* transfer, const sennit_notice* notice,
                                   sennit_request* request) try {
  sennit_transfer& prepared = given(transfer, "transfer");
  return post_plan(prepared.endpoint, *prepared.peer, prepared.plan, notice, request);
} catch (...) {
  return failed();
}

size_t sennit_transfer_size(const sennit_transfer* transfer) {
  return transfer == nullptr ? 0 : transfer->plan.size;
}

size_t sennit_transfer_blocks(const sennit_transfer* transfer) {
  return transfer == nullptr ? 0 : transfer->plan.remote_blocks;
}

void sennit_transfer_free(sennit_transfer* transfer) {
  const std::unique_ptr<sennit_transfer> owned(transfer);
  if (transfer != nullptr) sennit_peer_release(transfer->endpoint, outer(transfer->peer));
}

sennit_status sennit_atomic(const sennit_remote* remote, sennit_operator operation, uint64_t offset,
                            uint64_t operand, uint64_t expected, sennit_request* request) try {
  const engine::Operator chosen = operator_of(operation);
  const engine::RemoteRegion& region = *given(remote, "remote").region;
  return post_access(remote->endpoint, *remote->peer, region.mappable, nullptr, request,
                     [&](engine::Request access, const engine::Notification* /*none*/) {
                       const iovec operands{&operand, sizeof operand};
                       const iovec compared{&expected, sizeof expected};
                       const iovec result{&request->value, sizeof request->value};
                       access.segments = {&operands, 1};
                       access.size = sizeof operand;
                       // One that has left may have been applied, so a cancel must not end it.
                       access.options = 0;
                       return remote->endpoint->engine().access().atomic(
                           access, region, offset,
                           {chosen, engine::Datatype::uint64, {&compared, 1}, {&result, 1}});
                     });
} catch (...) {
  return failed();
}

sennit_status sennit_accumulate(const sennit_remote* remote, const sennit_update* update,
                                sennit_request* request) try {
  static_assert(SENNIT_UPDATE_BYTES == wire::max_atomic_size &&
                SENNIT_UPDATE_BLOCKS == engine::limit::atomic_blocks &&
                SENNIT_DOUBLE_COMPLEX == static_cast<int>(engine::Datatype::complex128));
  const engine::Operator operation = operator_of(understood(update, "sennit_update").operation);
  if (static_cast<unsigned>(update->number) > SENNIT_DOUBLE_COMPLEX)
    fail(Errc::invalid_argument, "{} is no sennit_number", int{update->number});
  const engine::RemoteRegion& region = *given(remote, "remote").region;
  engine::check_pointer(update->offsets, update->count);
  engine::check_pointer(update->sizes, update->count);
  std::array<engine::Block, SENNIT_UPDATE_BLOCKS> blocks;
  std::size_t size = 0;
  for (std::size_t i = 0; i < update->count; ++i) {
    if (i == blocks.size() || update->sizes[i] > SENNIT_UPDATE_BYTES - size) {
      fail(Errc::too_large, "an update has at most {} blocks and {} bytes. Split it.", blocks.size(),
           wire::max_atomic_size);
    }
    blocks[i] = {region.key, update->offsets[i], update->sizes[i]};
    size += update->sizes[i];
  }
  const iovec operands{const_cast<void*>(update->operands), engine::operand_size(operation, size)};
  const iovec expected{const_cast<void*>(update->expected), engine::compare_size(operation, size)};
  const iovec results{update->results, size};
  engine::check_pointer(operands.iov_base, operands.iov_len);
  engine::check_pointer(expected.iov_base, expected.iov_len);
  return post_access(remote->endpoint, *remote->peer, false, nullptr, request,
                     [&](engine::Request access, const engine::Notification* /*none*/) {
                       access.segments = {&operands, 1};
                       access.size = operands.iov_len;
                       access.options = 0;
                       return remote->endpoint->engine().access().atomic(
                           access, {blocks.data(), update->count},
                           {operation,
                            static_cast<engine::Datatype>(update->number),
                            {&expected, 1},
                            {&results, update->results == nullptr ? 0U : 1U}});
                     });
} catch (...) {
  return failed();
}
