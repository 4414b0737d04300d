#include <algorithm>
#include <atomic>
#include <cstring>

#include "openmpi/window.hpp"

namespace sennit::openmpi {
namespace {

/// A lock's word counts its shared holders below this.
constexpr std::uint64_t exclusive_unit = 1ULL << 32;

}  // namespace

Exposure::Exposure(const sennit_region& region) {
  sennit_region_info info{.struct_size = sizeof info};
  check(sennit_region_query(&region, &info));
  if (info.handle_size > handle.size()) throw Failure{MPI_ERR_INTERN};
  address = reinterpret_cast<std::uintptr_t>(info.memory);
  size = info.size;
  on_device = info.kind != SENNIT_HOST ? 1 : 0;
  handle_size = static_cast<std::uint32_t>(info.handle_size);
  std::memcpy(handle.data(), info.handle, info.handle_size);
}

Target::Target(Lock& lock, sennit_peer* peer, const Introduction& introduction, bool dynamic)
    : peer_(peer), introduction_(introduction) {
  network->await_connection(lock, peer);
  own_ = network->link(peer) == "self";
  if (network->link(peer) == "shm") chooser.emplace(opal_progress_yield_when_idle);
  words_ = attach(introduction.words);
  if (dynamic) {
    table_ = attach(introduction.memory);
  } else if (introduction.memory.size > 0) {
    Exposure from_zero = introduction.memory;
    from_zero.address = 0;
    pieces_.emplace(from_zero.size, Piece{from_zero});
  }
}

Remote Target::attach(const Exposure& exposure) const {
  sennit_remote* remote = nullptr;
  check(sennit_attach(network->endpoint(), peer_, exposure.handle.data(), exposure.handle_size, 0, &remote));
  return Remote(remote);
}

Place Target::locate(std::uint64_t address) {
  const auto found = pieces_.upper_bound(address);
  if (found == pieces_.end() || address < found->second.exposure.address) throw Failure{MPI_ERR_RMA_RANGE};
  auto& [exposure, remote] = found->second;
  if (!remote) remote = attach(exposure);
  // Only a dynamic window is named by its true addresses.
  const std::uint64_t here = table_ ? address : introduction_.memory.address + address;
  return {remote.get(), address - exposure.address, found->first - address, exposure.on_device != 0,
          own_ && exposure.on_device == 0 ? reinterpret_cast<char*>(here) : nullptr};
}

void Target::refresh(Lock& lock) {
  if (!table_) return;
  const auto changes = [&] { return apply(lock, SENNIT_FETCH, offsetof(Words, attachments), 0); };
  for (std::uint64_t seen = changes(); seen > attachments_;) {
    std::vector<Exposure> table(std::min<std::size_t>((seen + 1) / 2, Window::most_attachments));
    const std::size_t size = table.size() * sizeof(Exposure);
    const sennit_blocks all{sizeof all, table.data(), size, table_.get(), 1, {}, {}, {nullptr, size}};
    Awaited(lock, [&](sennit_request* request) {
      return sennit_move(SENNIT_READ, &all, 1, nullptr, request);
    }).wait(lock);
    const std::uint64_t before = std::exchange(seen, changes());
    if (before != seen || seen % 2 != 0 || seen <= attachments_) continue;
    attachments_ = seen;
    // What is still attached stays where it is, since another thread may be using it.
    std::erase_if(pieces_, [&](const auto& piece) {
      return std::ranges::count(table, piece.second.exposure.handle, &Exposure::handle) == 0;
    });
    for (const Exposure& entry : table) {
      if (entry.size > 0) pieces_.try_emplace(entry.address + entry.size, Piece{entry});
    }
  }
}

std::uint64_t Target::apply(Lock& lock, sennit_operator operation, std::size_t word, std::uint64_t operand) {
  if (own_) {
    const std::atomic_ref ours(
        *reinterpret_cast<std::uint64_t*>(introduction_.words.address + introduction_.words_offset + word));
    std::uint64_t found = 0;
    if (operation != SENNIT_COMPARE_EXCHANGE) return ours.fetch_add(operand);
    ours.compare_exchange_strong(found, operand);
    return found;
  }
  return Awaited(lock,
                 [&](sennit_request* request) {
                   return sennit_atomic(words_.get(), operation, introduction_.words_offset + word, operand,
                                        0, request);
                 })
      .wait(lock);
}

void Target::acquire(Lock& lock, std::size_t word, bool exclusive) {
  if (exclusive) {
    while (apply(lock, SENNIT_COMPARE_EXCHANGE, word, exclusive_unit) != 0) lock.pause();
    return;
  }
  while (apply(lock, SENNIT_FETCH_ADD, word, 1) >= exclusive_unit) {
    release(lock, word, false);
    while (apply(lock, SENNIT_FETCH, word, 0) >= exclusive_unit) lock.pause();
  }
}

void Target::release(Lock& lock, std::size_t word, bool exclusive) {
  apply(lock, SENNIT_FETCH_ADD, word, -(exclusive ? exclusive_unit : 1));
}

}  // namespace sennit::openmpi
