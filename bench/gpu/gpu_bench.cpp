// Two processes on one GPU: IPC beside the vendor's device-to-device copy, and staging beside its copy to
// pinned host memory. Each round measures Sennit and the vendor in turn, and the medians are compared.
#include <fmt/core.h>

#include <algorithm>

#include "memory/gpu/endpoint.hpp"
#include "memory/gpu/support.hpp"

namespace sennit::test::gpu {
namespace {

constexpr int no_device = 77;

struct Comparison {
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

void compare(Rank& rank, Kind vendor, const Comparison& comparison, const Memory& mine, std::byte* other) {
  const int rounds = real() ? 9 : 1;
  const int messages = real() ? 32 : 2;
  const auto mode =
      comparison.path == memory::Path::ipc ? memory::PeerToPeer::strict : memory::PeerToPeer::disabled;
  rank->with_engine([&](engine::Engine& engine) { engine.set_peer_to_peer(mode); });
  mine.fill(rank.first ? 1 : 2, mine.size());
  const Local local(mine.data(), mine.size());
  const auto stream = [&] {
    std::vector<Ticket> tickets(messages);
    for (Ticket& ticket : tickets) ticket = rank.first ? rank->send(local) : rank->receive(local);
    for (const Ticket ticket : tickets) rank->complete(ticket);
  };
  std::vector<double> ours;
  std::vector<double> theirs;
  for (int round = -1; round < rounds; ++round) {  // The first makes the mappings, and is not counted.
    rank.meet();
    const double streamed = seconds(stream);
    rank.meet();
    if (!rank.first) continue;
    const double copied = seconds([&] { mine.copy(other, mine.data(), mine.size(), messages); });
    if (round < 0) continue;
    ours.push_back(streamed);
    theirs.push_back(copied);
  }
  const std::size_t bytes = messages * mine.size();
  if (!mine.holds(1, mine.size()) || rank->bytes_by(comparison.path) != (rounds + 1) * bytes) {
    throw std::runtime_error("the bytes are wrong, or took another path");
  }
  if (!rank.first) return;
  const double ratio = median(theirs) / median(ours);
  const double gigabytes = static_cast<double>(bytes) / 1e9;
  fmt::print("{} {:<6} {:7.1f} GB/s, {} {:7.1f} GB/s: {:.2f}, target {:.1f}, {}\n", name(vendor),
             name(comparison.path), gigabytes / median(ours), comparison.floor, gigabytes / median(theirs),
             ratio, comparison.target,
             !real()                      ? "not judged: this is a double"
             : ratio >= comparison.target ? "met"
                                          : "MISSED");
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
  compare(rank, vendor, {memory::Path::ipc, "device-to-device copy", 0.9}, mine, spare.data());
  compare(rank, vendor, {memory::Path::staged, "copy to pinned memory", 0.8}, mine,
          mine.pin(host.data(), size));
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
