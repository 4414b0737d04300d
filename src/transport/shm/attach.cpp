#include "transport/shm/attach.hpp"

#include <algorithm>
#include <cerrno>
#include <system_error>
#include <thread>

#include "base/log.hpp"
#include "os/clock.hpp"
#include "os/process.hpp"
#include "os/socket.hpp"

namespace sennit::transport::shm {
namespace {

using namespace std::chrono_literals;

/// Chunks from `front` up to `back` are unclaimed. Either side revokes a grant by clearing the generation.
struct Claims {
  std::uint32_t generation;
  std::uint16_t front;
  std::uint16_t back;
};

struct Helped {
  std::uint32_t generation;
  std::uint16_t chunks;
  std::uint16_t failed;
};

struct Ticket {
  std::uint32_t grant;
  std::uint32_t generation;
  std::uint64_t address;
  std::uint64_t size;
};

template <typename Fields>
Fields read(const std::atomic<std::uint64_t>& word) {
  return std::bit_cast<Fields>(word.load());
}

bool change(Grant& grant, Claims from, Claims to) {
  auto expected = std::bit_cast<std::uint64_t>(from);
  return grant.claims.compare_exchange_strong(expected, std::bit_cast<std::uint64_t>(to));
}

/// What a Copier shows while it serves a grant. Each direction has grants of its own.
std::uint64_t name_of(std::uint32_t generation, std::uint32_t grant, bool copier_is_source) {
  return std::uint64_t{generation} << 32 | grant << 1 | (copier_is_source ? 1U : 0U);
}

std::uint32_t generation_of(std::uint64_t name) { return static_cast<std::uint32_t>(name >> 32); }

/// A lone transfer is halved so that both sides work; in a stream or an exchange each takes whole ones.
std::size_t chunk_for(std::size_t size, bool alone) {
  constexpr std::size_t largest = 512 * KiB;
  return round_up(std::max(std::min(alone ? (size + 1) / 2 : size, largest), size / 32768), page);
}

}  // namespace

void await_copy(pid_t process, pid_t thread, int socket, const std::function<bool()>& copying,
                std::chrono::milliseconds patience) {
  const os::Time start = os::now();
  for (os::Time seen_blocked = start; copying() && !os::hung_up(socket);) {
    const os::Whereabouts whereabouts = os::whereabouts_of(process, thread);
    if (whereabouts == os::Whereabouts::outside) return;
    if (whereabouts == os::Whereabouts::running) {
      if (os::now() > seen_blocked + patience) return;
      std::this_thread::yield();
      continue;
    }
    std::this_thread::sleep_for(100us);
    seen_blocked = os::now();
    if (seen_blocked > start + patience) {
      warn_once("stuck copy",
                "a close or a cancel waits for a peer's copy, which waits for a page of that peer's memory. "
                "Look for a file system that has stalled, or end that peer.");
    }
  }
}

bool Attach::peer_lives() const {
  // No process ends, is reaped and leaves its id to another in less than this.
  const os::Time now = os::now();
  if (now < seen_alive_.load(std::memory_order_relaxed) + 50us) return true;
  if (os::hung_up(socket_)) return false;
  seen_alive_.store(now, std::memory_order_relaxed);
  return true;
}

std::optional<transport::ExposureId> Attach::expose(const memory::Buffer& buffer, MutableBytes& ticket) {
  if (!rights_.theirs || buffer.placement != nullptr || buffer.segments.size() != 1) return std::nullopt;
  const auto index = static_cast<std::uint32_t>(std::countr_one(exposed_));
  if (index == grant_count) return std::nullopt;
  Exposure& exposure = exposures_[index];
  exposure = {static_cast<std::byte*>(buffer.segments[0].iov_base), buffer.size,
              exposure.generation % UINT32_MAX + 1};
  exposed_ |= std::uint64_t{1} << index;
  Grant& grant = outbound_.grants[index];
  grant.helped.store(std::bit_cast<std::uint64_t>(Helped{exposure.generation}), std::memory_order_relaxed);
  grant.claims.store(std::bit_cast<std::uint64_t>(Claims{exposure.generation}), std::memory_order_release);
  store(ticket.data(),
        Ticket{index, exposure.generation, reinterpret_cast<std::uintptr_t>(exposure.address), buffer.size});
  ticket = ticket.first(sizeof(Ticket));
  return transport::ExposureId{index};
}

void Attach::withdraw(transport::ExposureId exposure) {
  const auto index = static_cast<std::uint32_t>(exposure);
  revoke(outbound_.grants[index], name_of(exposures_[index].generation, index, false));
  exposed_ &= ~(std::uint64_t{1} << index);
}

bool Attach::pull(transport::PullId id, Bytes bytes, const memory::Buffer& into) {
  if (!can_pull(into) || bytes.size() != sizeof(Ticket)) return false;
  const auto ticket = load<Ticket>(bytes.data());
  if (ticket.grant >= grant_count || ticket.generation == 0 || ticket.size < into.size) return false;
  Grant& grant = inbound_.grants[ticket.grant];
  // A grant that the source has reused since must not have its description overwritten.
  if (read<Claims>(grant.claims).generation != ticket.generation) return false;

  const std::size_t chunk = chunk_for(into.size, !active());
  const auto chunks = static_cast<std::uint16_t>((into.size + chunk - 1) / chunk);
  auto* sink = static_cast<std::byte*>(into.segments[0].iov_base);
  pulls_.push_back({id, ticket.grant, ticket.generation, ticket.address, sink, into.size, chunk, chunks});
  grant.address.store(reinterpret_cast<std::uintptr_t>(sink), std::memory_order_relaxed);
  grant.size.store(into.size, std::memory_order_relaxed);
  grant.chunk.store(chunk, std::memory_order_relaxed);
  if (change(grant, {ticket.generation}, {ticket.generation, 0, chunks})) return true;
  pulls_.pop_back();
  return false;
}

void Attach::abandon(transport::PullId id) {
  const auto pull = std::ranges::find(pulls_, id, &Pull::id);
  if (pull == pulls_.end()) return;
  revoke(inbound_.grants[pull->grant], name_of(pull->generation, pull->grant, true));
  pulls_.erase(pull);
}

Attach::Standing Attach::standing(const Pull& pull) const {
  const Grant& grant = inbound_.grants[pull.grant];
  const auto helped = read<Helped>(grant.helped);
  // Read last: a source that withdrew may have changed the bytes that were copied before this.
  const auto claims = read<Claims>(grant.claims);
  if (claims.generation != pull.generation || claims.back > pull.chunks || helped.failed != 0) {
    return Standing::failed;
  }
  if (claims.front < claims.back) return Standing::claimable;
  return helped.chunks == pull.chunks - claims.back ? Standing::finished : Standing::waiting;
}

bool Attach::has_work() const {
  return grant_to_help() ||
         std::ranges::any_of(pulls_, [&](const Pull& pull) { return standing(pull) != Standing::waiting; });
}

/// The oldest and the smallest take turns, so neither a small pull nor a huge one waits for all of the other.
std::vector<Attach::Pull>::iterator Attach::next_pull() {
  const auto can_move = [&](const Pull& pull) { return standing(pull) != Standing::waiting; };
  smallest_turn_ = !smallest_turn_;
  if (smallest_turn_ && pulls_.size() > 1) {
    const auto smallest = std::ranges::min_element(pulls_, {}, &Pull::size);
    if (can_move(*smallest)) return smallest;
  }
  return std::ranges::find_if(pulls_, can_move);
}

Attach::Step Attach::advance() {
  if (const auto pull = next_pull(); pull != pulls_.end()) {
    Standing now = standing(*pull);
    if (now == Standing::claimable) now = read_chunk(*pull) ? standing(*pull) : Standing::failed;
    const transport::PullId id = pull->id;
    if (now == Standing::failed) {
      abandon(id);
      return {true, id, false};
    }
    if (now != Standing::finished) return {true};
    const std::size_t size = pull->size;
    pulls_.erase(pull);
    return {true, id, true, size};
  }
  const auto index = grant_to_help();
  if (index) write_chunk(*index);
  return {index.has_value()};
}

bool Attach::read_chunk(const Pull& pull) {
  Grant& grant = inbound_.grants[pull.grant];
  const auto claims = read<Claims>(grant.claims);
  Claims taken = claims;
  ++taken.front;
  if (claims.generation != pull.generation || claims.back > pull.chunks || claims.front >= claims.back ||
      !change(grant, claims, taken)) {
    return true;
  }
  const std::size_t offset = claims.front * pull.chunk;
  const iovec local{pull.sink + offset, std::min(pull.chunk, pull.size - offset)};
  return copy(Direction::read, grant, name_of(pull.generation, pull.grant, false), local,
              pull.source + offset);
}

std::optional<std::uint32_t> Attach::grant_to_help() const {
  for (std::uint64_t left = rights_.ours ? exposed_ : 0; left != 0; left &= left - 1) {
    const auto index = static_cast<std::uint32_t>(std::countr_zero(left));
    const auto claims = read<Claims>(outbound_.grants[index].claims);
    if (claims.generation == exposures_[index].generation && claims.front < claims.back) return index;
  }
  return std::nullopt;
}

void Attach::write_chunk(std::uint32_t index) {
  const Exposure& exposure = exposures_[index];
  Grant& grant = outbound_.grants[index];
  const auto claims = read<Claims>(grant.claims);
  Claims taken = claims;
  --taken.back;
  if (claims.generation != exposure.generation || claims.front >= claims.back ||
      !change(grant, claims, taken)) {
    return;
  }
  const std::uint64_t size = grant.size.load(std::memory_order_relaxed);
  const std::uint64_t chunk = grant.chunk.load(std::memory_order_relaxed);
  std::uint64_t offset = 0;
  const bool inside =
      size <= exposure.size && !__builtin_mul_overflow(chunk, taken.back, &offset) && offset < size;
  auto helped = read<Helped>(grant.helped);
  if (inside && copy(Direction::write, grant, name_of(exposure.generation, index, true),
                     {exposure.address + offset, std::min(chunk, size - offset)},
                     grant.address.load(std::memory_order_relaxed) + offset)) {
    ++helped.chunks;
  } else {
    helped.failed = 1;
  }
  grant.helped.store(std::bit_cast<std::uint64_t>(helped), std::memory_order_release);
}

// Pairs with revoke(): either this sees the revocation, or the revoker sees this copy and empties its range.
bool Attach::copy(Direction direction, Grant& grant, std::uint64_t name, iovec local, std::uint64_t remote) {
  if (direction == Direction::write && !peer_lives()) return false;
  Copier& copier = outbound_.copier;
  copier.thread.store(os::this_thread(), std::memory_order_relaxed);
  ssize_t count = 0;
  // A late revoker of the previous grant may empty the range once; the copy is then made again.
  for (int attempt = 0; attempt < 2 && count == 0; ++attempt) {
    copier.remote.iov_base = reinterpret_cast<void*>(remote);  // NOLINT(performance-no-int-to-ptr)
    std::atomic_ref(copier.remote.iov_len).store(local.iov_len, std::memory_order_relaxed);
    copier.grant.store(name);
    if (read<Claims>(grant.claims).generation != generation_of(name)) break;
    count = direction == Direction::read ? os::read_process(rights_.process, local, &copier.remote)
                                         : os::write_process(rights_.process, local, &copier.remote);
  }
  copier.grant.store(0, std::memory_order_release);
  return succeeded(direction, count, local.iov_len);
}

bool Attach::read_now(const iovec& local, std::uint64_t remote) {
  const iovec range{reinterpret_cast<void*>(remote), local.iov_len};  // NOLINT(performance-no-int-to-ptr)
  return rights_.ours &&
         succeeded(Direction::read, os::read_process(rights_.process, local, &range), local.iov_len);
}

bool Attach::succeeded(Direction direction, ssize_t count, std::size_t wanted) {
  if (count == -EPERM || count == -ENOSYS || count == -EACCES) {
    rights_.ours = false;
    warn_once("attach",
              fmt::format("cross-memory attach is no longer allowed ({}), so large transfers on this "
                          "host take two copies. FI_SENNIT_ATTACH=off silences this.",
                          std::generic_category().message(static_cast<int>(-count))));
  }
  return count == static_cast<ssize_t>(wanted) && (direction == Direction::write || peer_lives());
}

void Attach::revoke(Grant& grant, std::uint64_t name) {
  for (auto claims = read<Claims>(grant.claims);
       claims.generation == generation_of(name) && !change(grant, claims, {});
       claims = read<Claims>(grant.claims)) {
  }
  Copier& copier = inbound_.copier;
  if (copier.grant.load() != name) return;
  // A copy that has not entered the kernel now moves nothing.
  std::atomic_ref(copier.remote.iov_len).store(0);
  await_copy(rights_.process, copier.thread.load(), socket_, [&] { return copier.grant.load() == name; });
}

}  // namespace sennit::transport::shm
