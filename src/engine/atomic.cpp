// The target's processor applies every atomic, whichever link brought it, so all of them agree.
#include "engine/devices.hpp"
#include "engine/engine.hpp"

namespace sennit::engine {
namespace {

static_assert(sizeof(wire::Access) + limit::atomic_blocks * sizeof(Block) + 2 * wire::max_atomic_size <=
              wire::guaranteed_body);

/// The blocks' total; SIZE_MAX unless each holds whole elements.
std::size_t whole_elements(std::span<const Block> blocks, Datatype datatype) {
  std::size_t total = 0;
  for (const Block& block : blocks) {
    if (block.size % size_of(datatype) != 0 || __builtin_add_overflow(total, block.size, &total))
      return SIZE_MAX;
  }
  return total;
}

std::size_t operand_size(Operator operation, std::size_t size) {
  return operation == Operator::read ? 0 : size;
}
std::size_t compare_size(Operator operation, std::size_t size) { return compares(operation) ? size : 0; }

}  // namespace

Errc Engine::atomic(const Request& request, std::span<const Block> blocks, const Atomic& atomic) {
  if (!defined(atomic.operation, atomic.datatype)) return Errc::unsupported;
  const std::size_t size = whole_elements(blocks, atomic.datatype);
  if (size == SIZE_MAX) return Errc::invalid_argument;
  if (size > wire::max_atomic_size || blocks.size() > limit::atomic_blocks) return Errc::too_large;
  const std::size_t operands = operand_size(atomic.operation, size);
  const std::size_t compared = compare_size(atomic.operation, size);
  if (request.size < operands || memory::total_size(atomic.compare) < compared ||
      (!atomic.result.empty() && memory::total_size(atomic.result) < size)) {
    return Errc::invalid_argument;
  }
  if (!can_open(request) || copied_bytes_ >= limit::copied_bytes) return Errc::again;

  Request result = request;
  result.segments = atomic.result;
  result.size = atomic.result.empty() ? 0 : size;
  Operation& operation = open_access(Role::atomic, result, blocks, operands + compared);
  Extras& extras = *operation.extras;
  extras.operation = atomic.operation;
  extras.datatype = atomic.datatype;
  std::byte* copy = extras.copy.get();
  if (!locates_) {
    memory::Cursor(request.segments, operands).gather(copy, operands);
    memory::Cursor(atomic.compare, compared).gather(copy + operands, compared);
  } else if (!devices_->gather(operation, request.segments, operands, copy) ||
             !devices_->gather(operation, atomic.compare, compared, copy + operands)) {
    return Errc::ok;
  }
  return submit(operation);
}

void Engine::on_atomic(Peer& peer, Header header, wire::Reader body) {
  const auto access = body.take<wire::Access>();
  const auto operation = static_cast<Operator>(access.operation);
  const auto datatype = static_cast<Datatype>(access.datatype);
  const bool fetches = access.fetch != 0;
  Operation& service = open_service(fetches ? Role::serve_read : Role::serve_write, peer, access, body);
  Extras& extras = *service.extras;
  service.options = header.flags & wire::flag::has_data;
  extras.atomic = true;
  const std::size_t size = service.buffer.size;
  if (!defined(operation, datatype) || whole_elements(extras.blocks, datatype) > wire::max_atomic_size ||
      body.rest().size() != operand_size(operation, size) + compare_size(operation, size)) {
    fail(Errc::protocol, "it sent an atomic that breaks the wire format");
  }
  const auto rights = static_cast<std::uint8_t>((fetches ? memory::right::read : 0) |
                                                (operation == Operator::read ? 0 : memory::right::write));
  if (!admit(service, rights == 0 ? memory::right::read : rights)) return;

  // The peer can still change the frame, and a compare-and-swap loop reads its operands more than once.
  std::array<std::byte, 2 * wire::max_atomic_size> inputs;  // NOLINT(cppcoreguidelines-pro-type-member-init)
  std::array<std::byte, wire::max_atomic_size> old;         // NOLINT(cppcoreguidelines-pro-type-member-init)
  copy_bytes(inputs.data(), body.rest().data(), body.rest().size());
  if (service.buffer.placement != nullptr) {
    if (!devices_->apply(service, operation, datatype, inputs.data(), old.data())) return;
  } else {
    std::size_t at = 0;
    for (const iovec& segment : service.buffer.segments) {
      apply(operation, datatype, static_cast<std::byte*>(segment.iov_base),
            segment.iov_len / size_of(datatype), inputs.data() + at, inputs.data() + size + at,
            old.data() + at);
      at += segment.iov_len;
    }
  }
  if (fetches && size > 0) {
    reply(peer, {0, wire::Type::data}, bytes_of(wire::Data{access.id, size}), {old.data(), size});
    extras.remote = wire::Id::none;
  }
  finish(service, Errc::ok);
}

}  // namespace sennit::engine
