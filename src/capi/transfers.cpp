// Reads, writes and atomics: by the engine, or by this process alone where the region is mapped.
#include "capi/core.hpp"

namespace sennit::native {

using Stage = Task::Stage;

/// False if the task has ended instead.
bool Core::begin_transfer(Task& task, const RemoteState& remote, std::size_t size, const Notice& notice,
                          bool mapped) {
  if (notice) task.more().notice.emplace(notice->begin(), notice->end());
  task.size = size;
  hold(task, &inner(remote.peer));
  if (!mapped) return true;
  // A dead peer's memory is still there to be copied.
  look_around();
  const auto& failure = task.peer->failure();
  if (failure) finish(task, failure->code(), failure->what());
  return !failure;
}

void Core::submit(Task& task, const Target& target, Direction direction, memory::Segments segments,
                  std::span<const engine::Block> blocks) {
  // With no bytes to move, the peer still says whether it is there.
  const engine::Block nothing{target.key, 0, 0};
  if (blocks.empty()) blocks = {&nothing, 1};
  const engine::Request request{
      .peer = task.peer, .segments = segments, .size = task.size, .context = &task, .id = &task.id};
  engine::Engine& engine = worker_->engine();
  accept(direction == Direction::read ? engine.read(request, blocks) : engine.write(request, blocks));
}

void Core::move(Task& task, const RemoteState& remote, Direction direction, Buffer local, const Piece& piece,
                const Notice& notice) {
  const Target& target = remote.target;
  const bool mapped = can_copy(target, local);
  if (!begin_transfer(task, remote, piece.size, notice, mapped)) return;
  if (mapped) {
    const Copy copy = copy_of(target, direction, local, piece);
    end_copy(task, *target.mapping, direction,
             target.mapping->while_open([&] { copy_bytes(copy.to, copy.from, copy.size); }));
    assist();
  } else {
    const iovec segment{local.data() + piece.local, piece.size};
    const engine::Block block{target.key, piece.remote, piece.size};
    submit(task, target, direction, {&segment, 1}, {&block, 1});
  }
}

void Core::move(Task& task, const RemoteState& remote, const std::shared_ptr<const Plan>& plan,
                const Notice& notice) {
  if (!begin_transfer(task, remote, plan->size, notice, plan->mapping != nullptr)) return;
  if (!plan->mapping) return submit(task, remote.target, plan->direction, plan->segments, plan->blocks);
  task.more().job = std::make_shared<Job>(plan);
  task.stage = Stage::copying;
  copying_.push_back(task);
  wanted = true;
  copier_.offer(task.extras->job);
  if (plan->size <= chunk_size) assist();
}

/// Copies one chunk, so that the lock is soon free again. Jobs take turns, so a small one need not wait.
void Core::advance_copies() {
  Task& task = *copying_.pop_front();
  Job& job = *task.extras->job;
  copying_.push_back(task);
  if (const auto& failure = task.peer->failure()) {
    job.stop();
    return finish(task, failure->code(), failure->what());
  }
  const bool copied = job.step(Job::End::front);
  if (job.finished()) {
    task.unlink();
    const SharedRegion& mapping = *job.plan().mapping;
    end_copy(task, mapping, job.plan().direction,
             !job.failed() && mapping.state() == SharedRegion::State::open);
  } else if (!copied) {
    // The other thread has the last chunk, and may need this core for it.
    std::this_thread::yield();
  }
}

void Core::end_copy(Task& task, const SharedRegion& mapping, Direction direction, bool succeeded) {
  if (succeeded) {
    engine::Engine::count_direct(*task.peer, task.size, direction == Direction::write);
    on_moved(task);
  } else if (mapping.state() == SharedRegion::State::endpoint_closed) {
    finish(task, Errc::peer_lost, "lost the peer: it closed its endpoint");
  } else {
    finish(task, Errc::bad_key, "the peer has closed this region");
  }
}

void Core::on_moved(Task& task) {
  if (!task.extras || !task.extras->notice) return finish(task);
  task.stage = Stage::moved;
  moved_.push_back(task);
  wanted = true;
}

void Core::atomic(Task& task, const RemoteState& remote, engine::Operator operation, std::uint64_t offset,
                  std::uint64_t operand, std::uint64_t compare) {
  constexpr std::size_t word = sizeof operand;
  constexpr engine::Datatype datatype = engine::Datatype::uint64;
  const Target& target = remote.target;
  check_right(target, Direction::write);
  if (target.size < word || offset > target.size - word) {
    fail(Errc::out_of_range, "the word at offset {} is not inside the remote region, which has {} bytes",
         static_cast<std::int64_t>(offset), target.size);
  }
  if (offset % word != 0)
    fail(Errc::invalid_argument, "an atomic's offset is a multiple of 8, not {}", offset);
  if (!begin_transfer(task, remote, word, {}, target.mapping != nullptr)) return;
  if (target.mapping) {
    const bool applied = target.mapping->while_open([&] {
      engine::apply(operation, datatype, target.mapping->data() + offset, 1, bytes_of(operand).data(),
                    bytes_of(compare).data(), reinterpret_cast<std::byte*>(&task.value));
    });
    return end_copy(task, *target.mapping, Direction::read, applied);
  }
  const iovec operands{&operand, word};
  const iovec compared{&compare, word};
  const iovec result{&task.value, word};
  const engine::Block block{target.key, offset, word};
  accept(worker_->engine().atomic(
      {.peer = task.peer, .segments = {&operands, 1}, .size = word, .context = &task, .id = &task.id},
      {&block, 1}, {operation, datatype, {&compared, 1}, {&result, 1}}));
}

}  // namespace sennit::native

namespace sennit {
namespace {

using native::Core;
using native::Direction;
using native::Plan;
using native::RemoteState;
using native::Task;

Core* core_of(const RemoteState* remote) { return remote == nullptr ? nullptr : Core::of(remote->peer); }

/// A write only reads through it.
Buffer as_local(ConstBuffer buffer) { return {const_cast<std::byte*>(buffer.data()), buffer.size()}; }

Request post_plan(const RemoteState* remote, const std::shared_ptr<const Plan>& plan, const Notice& notice) {
  return Core::post(core_of(remote), Task::Kind::transfer,
                    [&](Core& core, Task& task) { core.move(task, *remote, plan, notice); });
}

Request post_blocks(const RemoteState* remote, Direction direction, Buffer local, const Blocks& blocks,
                    const Notice& notice) noexcept {
  try {
    Core::usable(core_of(remote));
    const auto piece = single_piece(remote->target, direction, local, blocks);
    if (!piece || (remote->target.mapping && piece->size > native::chunk_size))
      return post_plan(remote, std::make_shared<Plan>(remote->target, direction, local, blocks), notice);
    return Core::post(core_of(remote), Task::Kind::transfer, [&](Core& core, Task& task) {
      core.move(task, *remote, direction, local, *piece, notice);
    });
  } catch (...) {
    return Core::refuse(current_error());
  }
}

Request post_atomic(const RemoteState* remote, engine::Operator operation, std::uint64_t offset,
                    std::uint64_t operand, std::uint64_t compare = 0) {
  return Core::post(core_of(remote), Task::Kind::atomic, [&](Core& core, Task& task) {
    core.atomic(task, *remote, operation, offset, operand, compare);
  });
}

std::shared_ptr<const Plan> make_plan(const RemoteState* remote, Direction direction, Buffer local,
                                      const Blocks& blocks) {
  Core::usable(core_of(remote));
  return std::make_shared<Plan>(remote->target, direction, local, blocks);
}

}  // namespace

Request Remote::read(Buffer local, const Blocks& blocks, Notice notify) const noexcept {
  return post_blocks(state_.get(), Direction::read, local, blocks, notify);
}

Request Remote::write(ConstBuffer local, const Blocks& blocks, Notice notify) const noexcept {
  return post_blocks(state_.get(), Direction::write, as_local(local), blocks, notify);
}

Result<Transfer> Remote::prepare_read(Buffer local, const Blocks& blocks) const noexcept {
  try {
    Transfer transfer;
    transfer.plan_ = make_plan(state_.get(), Direction::read, local, blocks);
    transfer.remote_ = state_;
    return transfer;
  } catch (...) {
    return current_error();
  }
}

Result<Transfer> Remote::prepare_write(ConstBuffer local, const Blocks& blocks) const noexcept {
  try {
    Transfer transfer;
    transfer.plan_ = make_plan(state_.get(), Direction::write, as_local(local), blocks);
    transfer.remote_ = state_;
    return transfer;
  } catch (...) {
    return current_error();
  }
}

Request Remote::fetch_add(std::uint64_t offset, std::uint64_t amount) const noexcept {
  return post_atomic(state_.get(), engine::Operator::sum, offset, amount);
}

Request Remote::exchange(std::uint64_t offset, std::uint64_t value) const noexcept {
  return post_atomic(state_.get(), engine::Operator::write, offset, value);
}

Request Remote::compare_exchange(std::uint64_t offset, std::uint64_t expected,
                                 std::uint64_t value) const noexcept {
  return post_atomic(state_.get(), engine::Operator::swap_if_equal, offset, value, expected);
}

std::size_t Remote::size() const noexcept { return state_ ? state_->target.size : 0; }
bool Remote::mapped() const noexcept { return state_ && state_->target.mapping; }

Request Transfer::post(Notice notify) const noexcept { return post_plan(remote_.get(), plan_, notify); }
std::size_t Transfer::size() const noexcept { return plan_ ? plan_->size : 0; }
std::size_t Transfer::blocks() const noexcept { return plan_ ? plan_->remote_blocks : 0; }

}  // namespace sennit
