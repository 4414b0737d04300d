#include "transport/shm/one_sided.hpp"

#include <algorithm>
#include <thread>

#include "os/process.hpp"

namespace sennit::transport::shm {
namespace {

using Start = transport::Channel::Start;

constexpr std::size_t largest_chunk = 256 * KiB;
/// With no second thread to share them with, fewer system calls matter more.
constexpr std::size_t largest_lone_chunk = MiB;
constexpr std::size_t local_ranges = 64;
constexpr std::size_t most_windows = 16384;
/// Each closing of any region can cost a copy one attempt.
constexpr int copy_attempts = 16;

void* as_pointer(std::uint64_t address) {
  return reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr)
}

/// Empty unless the listing allows the access.
std::optional<std::uint64_t> address_of(const memory::Listing& listing, const wire::Block& block,
                                        bool writes) {
  const auto offset = memory::offset_in(listing, block.address, block.size);
  if (!offset || (listing.rights & (writes ? memory::right::write : memory::right::read)) == 0)
    return std::nullopt;
  return listing.address + *offset;
}

}  // namespace

void recall_regions(Control& inbound, Control& outbound, pid_t process, int socket) {
  outbound.closings.fetch_add(1);
  for (Visit& visit : inbound.visits) {
    const std::uint32_t count = visit.count.load();
    if (count % 2 == 0) continue;
    // The kernel stops at a null address. An empty range would shift the bytes into the next one.
    for (iovec& range : visit.remote) std::atomic_ref(range.iov_base).store(nullptr);
    await_copy(process, visit.thread.load(), socket, [&] { return visit.count.load() == count; });
  }
}

class OneSided::Job final : public memory::SharedJob {
 public:
  Job(const OneSided& owner, transport::PullId id, bool writes) : id(id), writes(writes), owner_(owner) {}

  void start() { set_chunks(chunks.size()); }

  bool step(End end) override {
    const Claims claims = unclaimed();
    if (claims.empty()) return false;
    if (!claim(claims, end)) return true;
    const Chunk& chunk = chunks[claims.next(end)];
    const bool copied = owner_.copy(writes, *chunk.window,
                                    std::span(ranges).subspan(chunk.first, chunk.count), chunk.local, end);
    if (!copied) failed.store(true);
    finish(copied);
    return true;
  }

  const transport::PullId id;
  const bool writes;
  std::vector<std::shared_ptr<Window>> windows;
  std::vector<iovec> ranges;
  std::vector<Chunk> chunks;
  std::atomic<bool> failed{false};

 private:
  const OneSided& owner_;
};

std::optional<memory::Listing> OneSided::look_up(std::uint64_t key) const {
  const std::uint64_t table = inbound_.listings.load();
  memory::Listing::Bucket bucket{};
  const iovec remote{as_pointer(table + memory::Listing::bucket_of(key) * sizeof bucket), sizeof bucket};
  if (table == 0 || os::read_process(attach_.process(), {&bucket, sizeof bucket}, &remote) != sizeof bucket)
    return std::nullopt;
  for (const memory::Listing& listing : bucket) {
    if (listing.key == key && listing.check == listing.sum()) return listing;
  }
  return std::nullopt;
}

const std::shared_ptr<OneSided::Window>* OneSided::window_for(std::uint64_t key) {
  const std::uint64_t closings = inbound_.closings.load();
  const auto known = windows_.find(key);
  if (known != windows_.end() && known->second->seen_at.load() == closings) return &known->second;
  if (known != windows_.end()) windows_.erase(known);
  const std::optional<memory::Listing> listing = look_up(key);
  if (!listing) return nullptr;
  if (windows_.size() == most_windows) windows_.clear();
  auto window = std::make_shared<Window>();
  window->listing = *listing;
  window->seen_at.store(closings);
  return &windows_.emplace(key, std::move(window)).first->second;
}

// Pairs with recall_regions(): either this sees the closing, or the owner sees this copy.
bool OneSided::copy(bool writes, Window& window, std::span<const iovec> remote, memory::Cursor local,
                    End end) const {
  Visit& visit = outbound_.visits[static_cast<std::size_t>(end)];
  std::array<iovec, local_ranges> room;  // NOLINT(cppcoreguidelines-pro-type-member-init)
  const memory::Segments segments = local.peek(room, local.left());
  if (writes && !attach_.peer_lives()) return false;
  visit.thread.store(os::this_thread(), std::memory_order_relaxed);
  for (int attempt = 0; attempt < copy_attempts; ++attempt) {
    if (const std::uint64_t closings = inbound_.closings.load(); window.seen_at.load() != closings) {
      if (look_up(window.listing.key) != window.listing) return false;
      window.seen_at.store(closings);
    }
    for (std::size_t i = 0; i < remote.size(); ++i) {
      visit.remote[i].iov_len = remote[i].iov_len;
      std::atomic_ref(visit.remote[i].iov_base).store(remote[i].iov_base, std::memory_order_relaxed);
    }
    visit.count.fetch_add(1);
    const ssize_t count =
        inbound_.closings.load() != window.seen_at.load()
            ? 0
            : os::copy_across(writes ? os::Copying::write : os::Copying::read, attach_.process(), segments,
                              std::span(visit.remote).first(remote.size()));
    visit.count.fetch_add(1, std::memory_order_release);
    if (count == static_cast<ssize_t>(local.left())) return writes || attach_.peer_lives();
    if (count < 0 && count != -EFAULT) break;
  }
  return false;
}

/// Checks every block, and cuts them into chunks.
bool OneSided::plan(Job& job, const Access& access) {
  memory::Cursor local(access.local.segments, access.local.size);
  std::array<iovec, local_ranges> room;  // NOLINT(cppcoreguidelines-pro-type-member-init)
  std::size_t size = 0;                  // Of the last chunk, which may grow to `limit`.
  std::size_t limit = 0;
  const auto close_chunk = [&] {
    if (size > 0) job.chunks.back().local = local.first(size);
    local.skip(std::exchange(size, 0));
    limit = 0;
  };
  job.ranges.reserve(access.blocks.size());
  for (const wire::Block& block : access.blocks) {
    if (job.windows.empty() || job.windows.back()->listing.key != block.key) {
      const std::shared_ptr<Window>* window = window_for(block.key);
      if (window == nullptr) return false;
      job.windows.push_back(*window);
      close_chunk();
    }
    const auto address = address_of(job.windows.back()->listing, block, access.writes);
    if (!address) return false;
    for (std::size_t done = 0; done < block.size;) {
      if (size == limit || job.chunks.back().count == Visit::max_ranges) {
        close_chunk();
        limit = memory::total_size(local.peek(room, helper_.may_help() ? largest_chunk : largest_lone_chunk));
        job.chunks.push_back({job.windows.back().get(), job.ranges.size(), 0, {}});
      }
      const std::size_t part = std::min(block.size - done, limit - size);
      job.ranges.push_back({as_pointer(*address + done), part});
      ++job.chunks.back().count;
      size += part;
      done += part;
    }
  }
  close_chunk();
  job.start();
  return true;
}

bool OneSided::copy_block(bool writes, const wire::Block& block, memory::Segments local) {
  if (!attach_.rights().ours || block.size > largest_chunk) return false;
  const std::shared_ptr<Window>* window = window_for(block.key);
  const auto address = window == nullptr ? std::nullopt : address_of((*window)->listing, block, writes);
  if (!address) return false;
  const iovec remote{as_pointer(*address), block.size};
  return copy(writes, **window, {&remote, 1}, {local, block.size}, End::front);
}

Start OneSided::access(transport::PullId id, const Access& access) {
  if (!attach_.rights().ours || access.local.placement != nullptr) return Start::declined;
  if (access.total <= largest_chunk && access.blocks.size() == 1 &&
      access.local.segments.size() <= local_ranges) {
    return copy_block(access.writes, access.blocks.front(), access.local.segments) ? Start::done
                                                                                   : Start::declined;
  }
  auto job = std::make_shared<Job>(*this, id, access.writes);
  if (!plan(*job, access)) return Start::declined;
  if (access.total <= largest_chunk) {
    while (job->step(End::front)) {
    }
    return job->failed.load() ? Start::declined : Start::done;
  }
  jobs_.push_back(job);
  helper_.join(job, access.total);
  return Start::started;
}

Attach::Step OneSided::advance() {
  for (auto job = jobs_.begin(); job != jobs_.end(); ++job) {
    const bool stepped = (*job)->step(End::front);
    if ((*job)->unfinished() == 0) {
      const Attach::Step ended{true, (*job)->id, !(*job)->failed.load()};
      jobs_.erase(job);
      return ended;
    }
    if (stepped) return {true};
  }
  // The other thread has the last chunk, and may need this core for it.
  std::this_thread::yield();
  return {true};
}

bool OneSided::abandon(transport::PullId id) {
  const auto job = std::ranges::find(jobs_, id, &Job::id);
  if (job == jobs_.end()) return false;
  (*job)->stop();
  jobs_.erase(job);
  return true;
}

void OneSided::abandon_all() {
  for (; !jobs_.empty(); jobs_.pop_front()) jobs_.front()->stop();
}

}  // namespace sennit::transport::shm
