// Two processes on one GPU: IPC and a scattered cache beside the vendor's device-to-device copy, and staging
// beside its copy to pinned host memory. Each round measures Sennit and the vendor in turn, and the medians
// are compared. Then the latency of messages.
#include <fmt/core.h>

#include <algorithm>

#include "memory/gpu/cache.hpp"

namespace sennit::test::gpu {
namespace {

constexpr int no_device = 77;

constexpr const char* device_copy = "device-to-device copy";

struct Comparison {
  const char* name;
  memory::Path path;
  const char* floor;
  double target;
};

template <typename Work>
double seconds(Work&& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

/// Both ranks run `ours`, and the first runs `theirs`. Each moves `bytes`.
void compare(Rank& rank, Kind vendor, const Comparison& comparison, std::size_t bytes,
             const std::function<void()>& ours, const std::function<void()>& theirs) {
  const int rounds = real() ? 9 : 1;
  const auto mode =
      comparison.path == memory::Path::ipc ? memory::PeerToPeer::strict : memory::PeerToPeer::disabled;
  rank->with_engine([&](engine::Engine& engine) { engine.set_peer_to_peer(mode); });
  const std::uint64_t before = rank->bytes_by(comparison.path);
  std::array<std::vector<double>, 2> times;
  double first = 0;
  for (int round = -1; round < rounds; ++round) {  // The first makes the mappings, and is given apart.
    rank.meet();
    const double moved = seconds(ours);
    rank.meet();
    if (!rank.first) continue;
    const double copied = seconds(theirs);
    if (round < 0) first = moved;
    if (round < 0) continue;
    times[0].push_back(moved);
    times[1].push_back(copied);
  }
  if (!rank.first) return;
  if (rank->bytes_by(comparison.path) - before != (rounds + 1) * bytes)
    throw std::runtime_error("the bytes took another path");
  const double ratio = median(times[1]) / median(times[0]);
  const double gigabytes = static_cast<double>(bytes) / 1e9;
  fmt::print("{} {:<24} {:7.1f} GB/s (first {:6.1f}), {} {:7.1f} GB/s: {:.2f}, target {:.1f}, {}\n",
             name(vendor), comparison.name, gigabytes / median(times[0]), gigabytes / first, comparison.floor,
             gigabytes / median(times[1]), ratio, comparison.target,
             !real()                      ? "not judged: this is a double"
             : ratio >= comparison.target ? "met"
                                          : "MISSED");
  (void)std::fflush(stdout);
}

void require(bool right) {
  if (!right) throw std::runtime_error("the bytes are wrong");
}

void stream(Rank& rank, Kind vendor, const Comparison& comparison, const Memory& mine, std::byte* other) {
  const int messages = real() ? 32 : 2;
  mine.fill(rank.first ? 1 : 2, mine.size());
  const Local local(mine.data(), mine.size());
  const auto ours = [&] {
    std::vector<Ticket> tickets(messages);
    for (Ticket& ticket : tickets) ticket = rank.first ? rank->send(local) : rank->receive(local);
    for (const Ticket ticket : tickets) rank->complete(ticket);
  };
  compare(rank, vendor, comparison, messages * mine.size(), ours,
          [&] { mine.copy(other, mine.data(), mine.size(), messages); });
  require(mine.holds(1, mine.size()));
}

/// 100,000 blocks of 32 KiB over 80 tensors.
void scatter(Rank& rank, Kind vendor, Flavour flavour) {
  const std::size_t blocks = real() ? 1250 : 10;
  const Shape shape{80, blocks, 32 * KiB, blocks * 32 * KiB, flavour};
  const Cache cache(rank, vendor, shape, true);
  // Far larger than the GPU's own cache.
  constexpr int copies = 4;
  const Memory both(vendor, rank.first ? 2 * shape.bytes() / copies : 1);
  const std::size_t half = both.size() / 2;
  constexpr std::size_t step = 97;
  for (const bool writes : {false, true}) {
    cache.fill(rank.first, rank.first == writes ? 1 : 2, step);
    const auto ours = [&] {
      if (rank.first)
        rank->complete(writes ? rank->write(cache.local, cache.remote)
                              : rank->read(cache.local, cache.remote));
      // The target polls for this meanwhile, which is quicker than its look at the socket between polls.
      rank->complete(rank.first ? rank->send({nullptr, 0}) : rank->receive({nullptr, 0}));
    };
    const std::string name = fmt::format("scattered {}{}", writes ? "write" : "read",
                                         flavour == Flavour::plain ? "" : ", virtual");
    compare(rank, vendor, {name.c_str(), memory::Path::ipc, device_copy, 0.5}, shape.bytes(), ours,
            [&] { both.copy(both.data(), both.data() + half, half, copies); });
    require(cache.holds(rank.first, 1, step));
  }
  for (const memory::Region* region : cache.regions) rank->withdraw(*region);
  rank.meet();
}

void bounce(Rank& rank, Kind vendor, const Memory& mine, std::size_t size) {
  const Local local(mine.data(), size);
  std::vector<double> times(real() ? 1001 : 3);
  for (double& time : times) {
    time = seconds([&] {
      for (const bool sends : {rank.first, !rank.first})
        rank->complete(sends ? rank->send(local) : rank->receive(local));
    });
  }
  if (rank.first) fmt::print("{} latency of {} B: {:.1f} us\n", name(vendor), size, median(times) / 2 * 1e6);
}

int measure(Kind vendor, const Partner& partner) {
  if (start(vendor) == 0) return no_device;
  const std::size_t size = (real() ? 64 : 4) * MiB;
  const Memory mine(vendor, size);
  const Memory spare(vendor, size);
  const Memory host(Kind::host, size);
  Settings settings = Settings::from_environment();
  settings.links = {"shm"};
  Rank rank(partner, settings);
  stream(rank, vendor, {"ipc", memory::Path::ipc, device_copy, 0.9}, mine, spare.data());
  stream(rank, vendor, {"staged", memory::Path::staged, "copy to pinned memory", 0.8}, mine,
         mine.pin(host.data(), size));
  scatter(rank, vendor, Flavour::plain);
  if (vendor == Kind::cuda) scatter(rank, vendor, Flavour::shareable_virtual);
  for (const std::size_t bytes : {std::size_t{8}, 64 * KiB}) bounce(rank, vendor, mine, bytes);
  rank.meet();
  return 0;
}

}  // namespace
}  // namespace sennit::test::gpu

int main() try {
  namespace gpu = sennit::test::gpu;
  bool found = false;
  for (const gpu::Kind vendor : gpu::vendors()) {
    const int status =
        gpu::run_children(2, 600, [&](const auto& partner) { return gpu::measure(vendor, partner); });
    if (status != 0 && status != gpu::no_device) return 1;
    found |= status == 0;
  }
  if (!found)
    fmt::print(
        stderr,
        "Found no GPU. Check `nvidia-smi` or `rocminfo`, and that the build has the vendor's headers.\n");
  return found ? 0 : 1;
} catch (const std::exception& error) {
  (void)std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
