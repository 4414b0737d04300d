// Reads, writes and atomics, checked against a shadow of each region.
#include <algorithm>

#include "engine/world.hpp"

namespace sennit::sim {
namespace {

using engine::Operator;
using Kind = Task::Kind;

constexpr std::size_t slack = 1024;

std::uint64_t word_at(std::string_view bytes, std::size_t at, std::size_t width) {
  std::uint64_t word = 0;
  std::memcpy(&word, bytes.data() + at, width);
  return word;
}

std::uint64_t compute(Operator operation, std::uint64_t old, std::uint64_t operand, std::uint64_t compare) {
  switch (operation) {
    case Operator::sum:
      return old + operand;
    case Operator::max:
      return std::max(old, operand);
    case Operator::write:
      return operand;
    case Operator::swap_if_less:
      return compare < old ? operand : old;
    case Operator::masked_swap:
      return old ^ ((old ^ operand) & compare);
    default:
      return old;
  }
}

Chain::Target& target_of(Chain& chain, const wire::Block& block) {
  return chain.targets[block.key == chain.targets[0].region->key ? 0 : 1];
}

/// Blocks of whole elements that do not overlap, spread over both regions.
std::vector<wire::Block> choose_blocks(Random& random, Chain& chain, std::size_t elements, std::size_t width,
                                       std::size_t count) {
  std::vector<wire::Block> blocks;
  std::array<std::size_t, 2> next{};
  for (const std::size_t length : random.split(elements, count)) {
    const std::size_t which = random.below(2);
    const memory::Region& region = *chain.targets[which].region;
    next[which] += random.below(slack / count + 1);
    blocks.push_back({region.key, region.origin + next[which], length * width});
    next[which] += length * width;
  }
  if (random.one_in(2)) std::ranges::reverse(blocks);
  return blocks;
}

/// An access of no bytes succeeds under a key that names nothing.
bool needs_no_region(const Task& task) { return task.content.empty() && task.chain->closed; }

/// Makes one block wrong, and says how the target must answer.
Errc spoil(Random& random, Chain& chain, wire::Block& block) {
  const memory::Region& region = *target_of(chain, block).region;
  switch (random.below(4)) {
    case 0:
      block.key = random.next();
      return Errc::bad_key;
    case 1:
      block.address = region.origin + region.size - block.size + 1;
      break;
    case 2:
      block.address = region.origin - 1;
      break;
    default:
      block.address = region.origin - block.size;
  }
  return Errc::out_of_range;
}

}  // namespace

void Node::access(Contact& contact, std::size_t span) {
  Node& owner = contact.remote;
  if (owner.life == Life::gone) return;
  Chain& chain = world.chains.emplace_back();
  chain.node = &owner;
  const auto rights = static_cast<std::uint8_t>(random_.one_in(8) ? 1 + random_.below(2) : 3);
  for (Chain::Target& target : chain.targets) {
    target.shadow = random_.noise(span + slack);
    target.memory.allocate({target.shadow.size()});
    target.memory.write(target.shadow);
    std::uint64_t key = random_.next();
    if (!owner.spare_keys_.empty()) {
      key = owner.spare_keys_.back();
      owner.spare_keys_.pop_back();
    }
    target.region = std::make_unique<memory::Region>(
        memory::Region{.key = key,
                       .memory = static_cast<std::byte*>(target.memory.segments()[0].iov_base),
                       .size = target.shadow.size(),
                       .origin = random_.among({0, 4096, SIZE_MAX - target.shadow.size()}),
                       .rights = rights});
    owner.regions.add(*target.region);
  }
  const std::size_t count = 1 + random_.below(4);
  chain.open_tasks = count;
  for (std::size_t i = 0; i < count && !heap().failed; ++i) post_access(contact, chain, span);
}

void Node::post_access(Contact& contact, Chain& chain, std::size_t span) {
  const Kind kind =
      std::array{Kind::write, Kind::write, Kind::read, Kind::read, Kind::atomic}[random_.below(5)];
  const bool is_atomic = kind == Kind::atomic;
  const std::size_t width = is_atomic ? random_.among({4, 8}) : 1;
  const std::size_t most = is_atomic ? std::min(span, wire::max_atomic_size) : span;
  const std::size_t size = (random_.one_in(2) ? most : random_.below(most + 1)) / width * width;
  const std::size_t count = !random_.one_in(8) ? random_.among({1, 1, 2, 4})
                            : is_atomic        ? engine::limit::atomic_blocks
                                               : random_.among({wire::max_blocks, wire::max_blocks + 1, 900});
  std::vector<wire::Block> blocks = choose_blocks(random_, chain, size / width, width, count);
  const bool grouped = count > wire::max_blocks;
  const Operator operation =
      std::array{Operator::sum,          Operator::max,         Operator::write,
                 Operator::swap_if_less, Operator::masked_swap, Operator::read}[random_.below(6)];
  const bool fetches =
      kind == Kind::read || (is_atomic && (operation == Operator::read || random_.one_in(2)));
  const bool changes = kind == Kind::write || (is_atomic && operation != Operator::read);

  std::uint32_t options = random_.one_in(8) ? option::after_all
                          : changes         ? option::after_writes | option::after_reads
                                            : option::after_writes;
  if (random_.one_in(4)) options |= option::more;
  if (kind != Kind::read && !grouped && random_.one_in(2)) options |= option::has_data;
  if (kind == Kind::write && !grouped && random_.one_in(4)) options |= option::inject;
  Task& task = make_task(kind, &contact, is_atomic && !fetches ? 0 : size, options);
  task.chain = &chain;
  task.frames = (count + wire::max_blocks - 1) / wire::max_blocks;
  task.request.data = reinterpret_cast<std::uintptr_t>(&task);
  task.content = random_.noise(size);
  if (kind == Kind::write) task.buffer.write(task.content);
  if (grouped) world.note("an access of several frames");

  // An atomic of no bytes fetches nothing, so it needs only the right that its operator does.
  const bool needs_read = (fetches && !(is_atomic && size == 0)) || !changes;
  const unsigned needed = (needs_read ? memory::right::read : 0) | (changes ? memory::right::write : 0);
  if ((chain.targets[0].region->rights & needed) != needed) {
    task.verdict = Errc::denied;
  } else if (wire::Block& block = random_.pick(blocks); block.size > 0 && random_.one_in(10)) {
    task.verdict = spoil(random_, chain, block);
    // The frames of one access are checked one by one.
    if (grouped && changes) chain.exact = false;
  }

  const std::string_view compare = random_.noise(size);
  std::size_t done = 0;
  for (const wire::Block& block : task.verdict == Errc::ok ? blocks : std::vector<wire::Block>()) {
    Chain::Target& target = target_of(chain, block);
    const std::size_t offset = block.address - target.region->origin;
    if (fetches) task.fetched.append(target.shadow, offset, block.size);
    if (kind == Kind::write) task.content.copy(&target.shadow[offset], block.size, done);
    for (std::size_t at = 0; is_atomic && at < block.size; at += width) {
      const std::uint64_t value =
          compute(operation, word_at(target.shadow, offset + at, width),
                  word_at(task.content, done + at, width), word_at(compare, done + at, width));
      std::memcpy(&target.shadow[offset + at], &value, width);
    }
    done += block.size;
  }

  Buffer operands;
  Buffer compared;
  if (is_atomic) {
    operands.allocate(random_.split(size, 2));
    operands.write(task.content);
    compared.allocate(random_.split(size, 3));
    compared.write(compare);
  }
  post(task, [&](engine::Request request) {
    if (!is_atomic)
      return kind == Kind::write ? engine.access().transfer(engine::Direction::write, request, blocks)
                                 : engine.access().transfer(engine::Direction::read, request, blocks);
    const memory::Segments result = std::exchange(request.segments, operands.segments());
    request.size = size;
    return engine.access().atomic(
        request, blocks,
        {operation, width == 4 ? engine::Datatype::uint32 : engine::Datatype::uint64, compared.segments(),
         fetches ? result : memory::Segments()});
  });
}

void Node::on_access(const engine::Access& access) {
  if (!access.has_data || heap().failed) return;
  Task& task = *reinterpret_cast<Task*>(access.data);
  check(!std::exchange(task.noticed, true) && (task.verdict == Errc::ok || needs_no_region(task)) &&
            &access.peer->actual() == access.peer && access.size == task.content.size() &&
            access.atomic == (task.kind == Kind::atomic),
        "an access was reported wrongly at its target");
}

void Node::on_accessed(Task& task, const engine::Completion& completion) {
  Chain& chain = *task.chain;
  const Errc error = completion.error;
  if (error == Errc::ok && needs_no_region(task)) task.verdict = Errc::ok;
  if (error != task.verdict) {
    chain.whole = false;
    const bool closing = chain.node->life != Life::running;
    check(error != Errc::ok &&
              (error == task.contact->actual->loss || (error == Errc::bad_key && chain.closed) ||
               (error == Errc::canceled && (task.aborted || task.cancel_asked)) ||
               (error == Errc::peer_lost && closing)),
          "an access did not end as the reference says");
    if (error == Errc::bad_key && task.started) world.note("a region closed under an access");
  } else if (error == Errc::ok) {
    check(!chain.exact || task.kind == Kind::write || task.buffer.read(0, task.request.size) == task.fetched,
          "an access fetched the wrong bytes");
    check(task.noticed == task.has(option::has_data), "an access ended before its target was told");
    world.note(task.kind == Kind::write ? "a write" : task.kind == Kind::read ? "a read" : "an atomic");
  } else {
    check(completion.reason != nullptr, "a refusal does not say why");
    world.note("an access refused");
  }
  if (--chain.open_tasks > 0 || !chain.exact || !chain.whole || chain.closed) return;
  for (const Chain::Target& target : chain.targets) {
    check(target.memory.read(0, target.shadow.size()) == target.shadow, "a region holds the wrong bytes");
  }
}

void Node::close_regions(Chain& chain) {
  if (std::exchange(chain.closed, true)) return;
  for (Chain::Target& target : chain.targets) {
    regions.remove(*target.region);
    if (life != Life::gone) {
      const InEngine inside(true);
      engine.server().forget(*target.region);
    }
    // A key is used again only once no access to it can be in flight.
    if (chain.open_tasks == 0 && chain.exact && chain.whole) spare_keys_.push_back(target.region->key);
    target.region.reset();
    target.memory.retire();
  }
}

}  // namespace sennit::sim
